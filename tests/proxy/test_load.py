"""Bookings cover exactly the work that is open, whenever and however a request ends."""

import asyncio

import pytest

from tests.sim.legs import CHAT, body_for
from tests.support.rig import Rig, until

ENGINES = pytest.mark.parametrize("engine", ["vllm", "sglang"])
AT_ONCE = {"prefill_policy": "least_tokens"}


def loads(rig):
    return [
        (state["inflight_requests"], state["inflight_tokens"]) for state in map(rig.state_of, rig.engines)
    ]


@ENGINES
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["prefill", "decode", "tokens", "retry"])
async def test_a_hang_up_closes_its_own_legs_and_releases_its_own_load_once(engine, stream, stage):
    async with Rig(engine) as rig:
        other = rig.decode.inject("hold", after_tokens=1)
        background = rig.start(CHAT, body_for(CHAT, "other " * 50), {"x-request-id": "r10"})
        await other.reached.wait()
        await until(lambda: loads(rig)[0] == (0, 0))
        before = loads(rig)
        if stage == "retry":
            rig.decode.inject("error", after_tokens=0)
        engine_at_stage = rig.prefill if stage == "prefill" else rig.decode
        stall = engine_at_stage.inject("stall", after_tokens=2 if stage == "tokens" else None)
        request = rig.start(CHAT, body_for(CHAT, stream=stream), {"x-request-id": "r1"})
        await stall.reached.wait()
        request.cancel()
        await until(lambda: rig.reports and (rig.prefill.open_requests, rig.decode.open_requests) == (0, 1))
        assert (rig.reports[0].outcome, loads(rig)) == ("client_closed", before)
        assert before[1][0] == 1
        other.release.set()
        assert (await background).status == 200


async def test_hang_ups_at_any_moment_leak_nothing_and_blame_nobody():
    async with Rig(prefills=2, decodes=2, sim={"speed": 5}) as rig:
        requests = [rig.start(CHAT, body_for(CHAT, f"{n} " * 300, stream=n % 2 == 0)) for n in range(200)]
        for request in requests:
            await asyncio.sleep(0.002)
            request.cancel()
        await rig.idle()
        assert any(report.outcome == "client_closed" for report in rig.reports)
        assert all(rig.state_of(engine)["healthy"] for engine in rig.engines)


@pytest.mark.parametrize("policy", ["kv_aware", "least_tokens"])
async def test_a_burst_is_spread_before_any_engine_has_answered(policy):
    async with Rig(prefills=4, prefill_policy=policy) as rig:
        holds = [each.inject("hold", times=None) for each in rig.prefills]
        requests = [rig.start(CHAT, body_for(CHAT, f"{n:02} " * 100)) for n in range(40)]
        await until(lambda: sum(each.open_requests for each in rig.prefills) == 40)
        assert all(8 <= rig.state_of(each)["inflight_requests"] <= 12 for each in rig.prefills)
        for hold in holds:
            hold.release.set()
        await asyncio.gather(*requests)


@ENGINES
@pytest.mark.parametrize("tokens_per_step", [1, 4])
async def test_prefill_load_ends_with_its_answer_and_decode_load_grows(engine, tokens_per_step):
    async with Rig(
        engine, sim={"answer_tokens": 1000, "tokens_per_step": tokens_per_step, "speed": 50}
    ) as rig:
        hold = rig.decode.inject("hold", after_tokens=400)
        request = rig.start(CHAT, body_for(CHAT, "four" * 1000, tokens=1000, stream=True))
        await hold.reached.wait()
        await until(lambda: loads(rig)[1][1] > 1300)
        assert loads(rig)[0] == (0, 0)
        assert loads(rig)[1][1] < 1500
        request.cancel()


async def test_the_estimate_is_calibrated_by_what_the_engines_report():
    async with Rig() as rig:
        for _ in range(5):
            for each in rig.engines:
                each.inject("misreport", prompt_tokens=4000)
            await rig.post(CHAT, body_for(CHAT, "four" * 2000))
        estimates = [report.prompt.tokens for report in rig.reports]
        assert estimates[0] < 2100 and 3800 < estimates[-1] < 4200


@pytest.mark.parametrize(
    "identity",
    [
        lambda name: ({"x-session-affinity": name, "x-session-id": "all"}, {}),
        lambda name: ({"x-claude-code-session-id": "all", "x-claude-code-agent-id": name}, {}),
        lambda name: ({"thread-id": name, "session-id": "all"}, {}),
        lambda name: ({"session_id": name}, {"prompt_cache_key": "all"}),
        lambda name: ({"x-smg-routing-key": name}, {}),
        lambda name: ({}, {"prompt_cache_key": name}),
    ],
)
@pytest.mark.parametrize("policy", ["kv_aware", "least_tokens"])
async def test_a_session_stays_on_its_prefill_until_that_is_gone(identity, policy):
    async with Rig(prefills=3, prefill_policy=policy) as rig:

        async def turn(name, text):
            headers, fields = identity(name)
            await rig.post(CHAT, body_for(CHAT, text, **fields), headers)
            report = await rig.report()
            return report.session, report.prefill

        homes = {await turn(name, f"{number} {name}") for number in range(3) for name in "ab"}
        assert len(homes) == len(dict(homes)) == 2
        _, home = await turn("a", "again")
        await next(each for each in rig.prefills if each.url == home).kill()
        moved = {await turn("a", text) for text in ("x", "y")}
        assert len(moved) == 1 and moved.pop()[1] != home


@pytest.mark.parametrize(
    ("limit", "status"),
    [({"max_queued_requests": 2}, 429), ({"max_queued_bytes": 1000}, 429), ({"max_wait_s": 0.2}, 503)],
)
async def test_a_full_or_slow_line_refuses_before_any_gpu_work(limit, status):
    async with Rig(**limit) as rig:
        await rig.decode.kill()
        await until(lambda: not rig.state_of(rig.decode)["healthy"])
        requests = [rig.start(CHAT, body_for(CHAT, "x" * 400)) for _ in range(3)]
        refused, waiting = await asyncio.wait(requests, return_when=asyncio.FIRST_COMPLETED)
        answer = refused.pop().result()
        assert (answer.status, int(answer.headers["retry-after"]) > 0) == (status, True)
        assert not rig.prefill.requests
        for request in waiting:
            request.cancel()
