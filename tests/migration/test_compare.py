"""A share of the sessions goes to pdproxy's own pool, and both sides are shown together."""

import asyncio
import random
from functools import partial

import pytest

from pdproxy.app import App
from pdproxy.cli import main
from pdproxy.flow.record import OLD_ROUTER, AccessRecord
from pdproxy.observe.sides import compare
from pdproxy.observe.tally import Tally
from pdproxy.settings import Settings
from pdproxy.stored.chain import new_id, region_tag
from tests.fleet.site import QUICK
from tests.observe.traffic import CHAT, chat, once, read
from tests.sim.legs import RESPONSES, body_for
from tests.support.rig import until


async def both_sides(site, **old_engine):
    old, (prefill, decode) = await site.engine("whole", **old_engine), await site.pair()
    return old, {
        "old_router": old.url,
        "old_router_servers": 1,
        "prefill": [prefill.url],
        "decode": [decode.url],
    }


async def in_pool(replica, sessions):
    reports = await asyncio.gather(*(replica.chat(str(session)) for session in sessions))
    return {session for session, report in zip(sessions, reports, strict=True) if report.pool != OLD_ROUTER}


async def command(replica, *words):
    return await asyncio.to_thread(main, ["compare", *words, "--admin-port", str(replica.app.admin_port)])


async def test_a_higher_share_only_adds_sessions_on_every_replica_and_zero_gives_them_back(
    site, shared, capsys
):
    _, settings = await both_sides(site)
    one, other = [await site.replica(**settings, **shared) for _ in range(2)]
    await until(lambda: one.app.pools.ready and other.app.pools.ready)
    sessions, before = range(80), set()
    for percent, least, most in ((20, 8, 26), (50, 30, 50), (100, 80, 80), (0, 0, 0)):
        assert await command(one, f"{percent}%") == 0
        await until(lambda: other.app.old_router.percent == percent)  # noqa: B023
        now = await in_pool(other, sessions)
        assert least <= len(now) <= most and (now >= before or not percent)
        before = now
        if percent == 50:
            assert await in_pool(one, sessions) == now
            capsys.readouterr()
            assert await command(other) == 0
            shown = capsys.readouterr().out
            assert all(words in shown for words in ("get 50%", "old router", "pool default", "give or take"))


async def test_both_sides_have_their_own_figures(site):
    old, settings = await both_sides(site)
    replica = await site.replica(**settings, pool_percent=50)
    await until(lambda: replica.app.pools.ready)
    old.inject("refuse", status=500, path=CHAT, times=2)
    for turn in range(2):
        for session in range(10):
            await replica.call(
                "POST", CHAT, chat(f"{session} " * 1000 + "x" * 50 * turn), {"x-session-id": str(session)}
            )
    await until(lambda: len(replica.reports) == 20)
    comparison = (await read(replica, "/admin/activity"))["comparison"]
    theirs, ours = comparison["sides"]
    assert (theirs["requests"], ours["requests"]) == (len(old.requests), 20 - len(old.requests))
    assert [(side["servers"], side["failures"]) for side in (theirs, ours)] == [
        (1, {"old_router_error": 2}),
        (2, {}),
    ]
    assert ours["output_tokens_per_server_s"] == pytest.approx(
        8 * ours["requests"] / 2 / comparison["seconds"]
    )
    assert 0.4 < ours["hit_ratio"] < 0.5 and theirs["hit_ratio"] > 0 and theirs["wait_mean_s"] > 0
    assert "not enough traffic" in comparison["notes"][0]


async def test_a_conversation_without_a_session_stays_on_its_side(site):
    replica = await site.replica(**(await both_sides(site))[1], pool_percent=50)
    await until(lambda: replica.app.pools.ready)
    sides = []
    for number in range(12):
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Task {number}"}]
        later = [*messages, {"role": "assistant", "content": "Done."}, {"role": "user", "content": "More."}]
        sides.append({(await replica.chat(messages=each)).pool for each in (messages, later)})
    assert {len(each) for each in sides} == {1} and len(set.union(*sides)) == 2


async def test_the_old_router_keeps_what_the_pool_cannot_serve_and_each_side_its_stored_responses(site):
    _, settings = await both_sides(site)
    replica = await site.replica(**settings, pool_percent=100, store_responses=True)
    await until(lambda: replica.app.pools.ready)
    ours = (await replica.call("POST", RESPONSES, body_for(RESPONSES))).json["id"]
    await replica.post(model="only-behind-the-old-router")
    await replica.call("POST", RESPONSES, body_for(RESPONSES, previous_response_id="resp_theirs"))
    assert await command(replica, "0") == 0
    assert (
        await replica.call("POST", RESPONSES, body_for(RESPONSES, previous_response_id=ours))
    ).status == 200
    assert (await replica.call("GET", f"{RESPONSES}/{ours}")).status == 200
    await until(lambda: len(replica.reports) == 5)
    assert [each.pool for each in replica.reports] == ["default", OLD_ROUTER, OLD_ROUTER, "default", ""]


async def test_a_reference_goes_to_the_side_that_stored_its_item(site):
    _, settings = await both_sides(site)
    replica = await site.replica(**settings, pool_percent=100, store_responses=True)
    await until(lambda: replica.app.pools.ready)
    (item,) = (await replica.post(path=RESPONSES)).json["output"]
    for percent, item_id in (("0", item["id"]), ("100", "msg_theirs")):
        assert await command(replica, percent) == 0
        await replica.post(path=RESPONSES, input=[{"type": "item_reference", "id": item_id}])
    await until(lambda: len(replica.reports) == 3)
    assert [each.pool for each in replica.reports] == ["default", "default", OLD_ROUTER]


async def test_a_session_can_be_finished_once_the_pool_has_them_all(site):
    old, settings = await both_sides(site)
    replica = await site.replica(**settings, pool_percent=100)
    await until(lambda: replica.app.pools.ready)
    for query, body in (("?session_id=a", None), ("", {"session_id": "a"})):
        assert (await replica.call("POST", "/finish_session" + query, body)).status == 200
    assert not old.requests


async def test_a_worker_that_starts_on_an_outdated_share_does_not_undo_a_rollback(site, shared):
    _, settings = await both_sides(site)
    replica = await site.replica(**settings, **shared, pool_percent=50)
    assert await command(replica, "0") == 0
    restarted = App(Settings(**QUICK | settings | shared))
    restarted.before_listening = partial(restarted.reload, replica.app.settings)
    async with restarted:
        assert restarted.old_router.percent == 0


async def test_the_setting_is_a_way_back_too(site):
    _, settings = await both_sides(site)
    replica = await site.replica(**settings, pool_percent=10)
    await until(lambda: replica.app.pools.ready)
    assert await command(replica, "100") == 0
    for percent in (0, 10):
        await replica.reload(**settings, pool_percent=percent)
        assert replica.app.old_router.percent == percent


async def test_the_pool_does_not_serve_without_a_key_what_the_old_router_would_refuse(site, capsys):
    _, settings = await both_sides(site, api_key="theirs")
    replica = await site.replica(**settings, pool_percent=100)
    await until(lambda: replica.app.pools.ready)
    assert ((await replica.post()).status, await command(replica, "50")) == (401, 2)
    assert "Set api_keys" in capsys.readouterr().err
    await replica.reload(**settings, pool_percent=100, api_keys=["theirs"])
    assert (await replica.chat(headers={"Authorization": "Bearer theirs"})).pool == "default"


async def test_a_response_id_on_another_api_does_not_open_the_pool(site):
    _, settings = await both_sides(site, api_key="theirs")
    replica = await site.replica(**settings, store_responses=True)
    await until(lambda: replica.app.pools.ready)
    assert (await replica.post(previous_response_id=new_id(region_tag("")))).status == 401


async def test_the_pool_waits_to_learn_whether_the_old_router_wants_a_key(site):
    old, settings = await both_sides(site, api_key="theirs")
    await old.kill()
    replica = await site.replica(**settings, pool_percent=100)
    await until(lambda: replica.app.pools.ready)
    assert (await replica.post()).status == 502


@pytest.mark.parametrize("percent", [-1, 101, "5", True, None])
async def test_a_share_that_is_no_percentage_is_refused(site, percent):
    replica = await site.replica(old_router=(await site.engine("whole")).url)
    assert (await replica.admin("POST", "/admin/pool_percent", {"percent": percent})).status == 400


async def test_a_pools_groups_are_shown_in_the_same_table(site):
    groups = {"stable": await site.pair(), "canary": await site.pair()}
    endpoints = {
        role: [{"url": pair[at].url, "group": name} for name, pair in groups.items()]
        for at, role in enumerate(("prefill", "decode"))
    }
    replica = await site.replica(**endpoints, groups={"stable": 100, "canary": 0})
    await replica.chat(stream=True)
    activity = await once(replica, "/admin/activity", lambda answer: answer["summary"]["requests"])
    assert [
        (side["group"], side["servers"], side["requests"]) for side in activity["comparison"]["sides"]
    ] == [("stable", 2, 1), ("canary", 2, 0)]


@pytest.mark.parametrize(("gain_s", "least", "most"), [(0, 0, 10), (2, 95, 100)])
def test_a_difference_is_called_real_only_if_conversations_do_not_explain_it(gain_s, least, most):
    """Each conversation has a usual wait of its own, and five turns, which are no more evidence than one."""
    state = {
        "old_router": {"servers": 1},
        "endpoints": [{"pool": "p", "group": "", "rank": None, "draining": False, "version": ""}],
    }
    rng, told = random.Random(1), 0
    for _ in range(100):
        tallies = {f"{OLD_ROUTER}\n": Tally(), "p\n": Tally()}
        for tally, mean_s in zip(tallies.values(), (8, 8 - gain_s), strict=True):
            for _ in range(40):
                record = AccessRecord(
                    "", CHAT, 0, session=str(rng.random()), first_token_at=rng.gauss(mean_s, 1.5)
                )
                record.work_out_times()
                for _ in range(5):
                    tally.count_for_comparison(record)
        told += "That is enough traffic" in compare(state, tallies, 60)["notes"][0]
    assert least <= told <= most
