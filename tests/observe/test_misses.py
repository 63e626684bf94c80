"""Every prompt token that was computed has a cause."""

import asyncio

import pytest

from pdproxy.cli import main
from tests.observe.traffic import CHAT, admin, once, read, two_replicas
from tests.sim.legs import MESSAGES, RESPONSES
from tests.support.rig import Rig, until
from tests.tenants.test_auth import bearing, tenants

SESSION = {"x-session-id": "private-name"}


def turn(
    path=CHAT, turns=1, tool="Reads a file. ", system="You are careful. ", first="Alpha beta. ", flip=False
):
    """Each of the tools, the system prompt and the first turn has about 1,000 tokens."""
    history = [{"role": "user", "content": "Begin. " * 20}, {"role": "assistant", "content": first * 300}]
    for number in range(turns):
        history += [
            {"role": "user", "content": f"Step {number}. " * 50},
            {"role": "assistant", "content": "Done."},
        ]
    function, system = {"name": "read", "description": tool * 300, "parameters": {}}, system * 250
    if path == MESSAGES:
        fields = {"tools": [function | {"input_schema": {}}], "system": system, "messages": history[:-1]}
    elif path == RESPONSES:
        return {
            "model": "sim",
            "tools": [function | {"type": "function"}],
            "instructions": system,
            "input": history[:-1],
            "max_output_tokens": 4,
        }
    else:
        messages = [{"role": "system", "content": system}, *history[:-1]]
        messages = [dict(reversed(each.items())) for each in messages] if flip else messages
        fields = {"tools": [{"type": "function", "function": function}], "messages": messages}
    return {"model": "sim", "max_tokens": 4, **fields}


async def main_cause(rig, body, path=CHAT, headers=SESSION):
    assert (await rig.post(path, body, headers)).status == 200
    report = await rig.report()
    assert sum(report.misses.values()) == report.usage.prompt - report.found_tokens
    return max(report.misses, key=report.misses.get)


@pytest.mark.parametrize("headers", [SESSION, {}], ids=["session", "no session"])
@pytest.mark.parametrize(
    ("path", "flip"), [(CHAT, False), (CHAT, True), (MESSAGES, False), (RESPONSES, False)]
)
async def test_a_changed_prompt_names_its_part(path, flip, headers):
    async with Rig(disaggregate="always") as rig:
        changes = {}
        for turns, (change, cause) in enumerate(
            [
                ({}, "new_conversation"),
                ({}, "new_turn"),
                ({"first": "Gamma delta. "}, "history_changed"),
                ({"system": "You are bold. "}, "system_prompt_changed"),
                ({"tool": "Writes a file. "}, "tools_changed"),
                ({}, "new_turn"),
            ],
            1,
        ):
            changes |= change
            assert await main_cause(rig, turn(path, turns, flip=flip, **changes), path, headers) == cause


async def test_sub_agents_that_share_a_session_are_no_change_to_each_other():
    async with Rig(disaggregate="always") as rig:
        for first in ("Main. ", "Helper. "):
            await rig.post(CHAT, turn(first=first), SESSION)
        for first in ("Main. ", "Helper. "):
            await main_cause(rig, turn(turns=2, first=first))
            assert list(rig.reports[-1].misses) == ["new_turn"]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("cause", ["flushed", "restarted", "moved", "evicted"])
async def test_a_lost_cache_names_what_lost_it(engine, cause):
    async with Rig(engine, 1 + (cause == "moved"), sim={"kv_tokens": 20_000}, disaggregate="always") as rig:
        await main_cause(rig, turn())
        (holder,) = [each for each in rig.prefills if each.url == rig.reports[0].prefill]
        if cause == "flushed":
            holder.dialect.gpu.caches[0].gpu._blocks.clear()
        elif cause == "restarted":
            boot_id = rig.pool.endpoints[holder.url].facts.boot_id
            await holder.restart()
            await until(
                lambda: (
                    rig.pool.endpoints[holder.url].facts.boot_id != boot_id
                    and rig.state_of(holder)["healthy"]
                )
            )
        elif cause == "moved":
            await rig.app.pool_manager.edits.drain(holder.url, True)
        else:
            for number in range(8):
                await rig.post(CHAT, turn(tool=f"Other tool {number}. "), {"x-session-id": str(number)})
        assert await main_cause(rig, turn(turns=2)) == cause


async def test_the_cause_is_in_the_log_in_explain_and_for_each_tenant_in_the_figures(capsys):
    async with Rig(tenants=tenants(a={}, b={}), disaggregate="always") as rig:
        for key, body in (("a", turn()), ("b", turn()), ("b", turn(turns=2, system="You are bold. "))):
            await rig.post(
                CHAT, body, SESSION | bearing(key) | {"x-request-id": body["messages"][0]["content"][:12]}
            )
        lost = (await rig.report()).misses["system_prompt_changed"]
        assert f"'system_prompt_changed': {lost}" in capsys.readouterr().out
        await asyncio.to_thread(main, ["explain", "You are bold", "--admin-port", str(rig.app.admin_port)])
        assert f"{lost:,} tokens: the system prompt changed" in capsys.readouterr().out
        shown = (await admin(rig, "/admin/activity"))["summary"]["misses"]
        for tenant, tokens in (("a", 0), ("b", lost)):
            assert shown[tenant].get("system_prompt_changed", 0) == tokens
            assert (
                await rig.metric("pdproxy_missed_tokens_total", tenant=tenant, cause="system_prompt_changed")
                == tokens
            )


async def test_a_replica_knows_the_turn_that_another_served(site, shared):
    one, other, *_ = await two_replicas(site, **shared)
    await one.call("POST", CHAT, turn(), SESSION)
    await once(other, "/admin/activity", lambda answer: answer["requests"])
    await other.call("POST", CHAT, turn(turns=2, tool="Writes a file. "), SESSION)
    assert "tools_changed" in (await read(one, "/admin/activity"))["requests"][0]["misses"]


@pytest.mark.parametrize("roles", [(2, 1, None, 0), (0, 0, None, 2)], ids=["split", "unsplit"])
async def test_a_retry_on_a_cold_engine_shows_its_real_hit_beside_the_billed_one(roles):
    async with Rig("vllm", *roles, disaggregate="always", prices={"*": {"input": 1, "output": 1}}) as rig:
        await main_cause(rig, turn())
        first = rig.reports[0]
        next(each for each in rig.engines if each.url == (first.prefill or first.decode)).inject(
            "refuse", status=500, path=CHAT
        )
        assert await main_cause(rig, turn(turns=2)) == "moved"
        activity = await admin(rig, "/admin/activity")
        row = activity["requests"][0]
        assert (row["cached_tokens"], activity["summary"]["hit_ratio"]) == (0, 0)
        assert row["billed_cached_tokens"] > 0.9 * first.usage.prompt


async def test_a_miss_has_its_cause_where_the_engine_leaves_out_a_count_of_zero():
    async with Rig("sglang", 0, 0, wholes=1) as rig:
        for turns in (1, 2):
            await rig.post(MESSAGES, turn(MESSAGES, turns), SESSION)
        assert await main_cause(rig, turn(MESSAGES, 3, tool="Writes a file. "), MESSAGES) == "tools_changed"
        assert rig.reports[-1].usage.cached is None
