"""Restarts are not a request's fault, ranks do not vouch for each other, and requests eject nobody."""

import asyncio

import pytest

from pdsim.engine import expected_text
from tests.sim.legs import CHAT, MESSAGES, body_for
from tests.support.rig import Rig, until

IN_TURN = {"prefill_policy": "round_robin", "decode_policy": "round_robin", "disaggregate": "always"}
IMAGE = "https://pictures.example/cat.png"
ENGINES = pytest.mark.parametrize("engine", ["vllm", "sglang"])


@ENGINES
@pytest.mark.parametrize(
    ("role", "stream", "after_tokens"),
    [("decodes", True, 3), ("decodes", True, None), ("decodes", False, None), ("prefills", False, None)],
)
async def test_a_rolling_restart_that_follows_a_request_does_not_cost_it(engine, role, stream, after_tokens):
    body = body_for(CHAT, tokens=40, stream=stream, temperature=0)
    async with Rig(engine, **{role: 3}, probe_interval_s=0.01, **IN_TURN) as rig:
        engines = getattr(rig, role)
        holds = {"times": None, "after_tokens": after_tokens, "streams_only": stream}
        faults = {each: each.inject("hold", **holds) for each in engines}
        request = rig.start(CHAT, body)
        for _ in range(6):
            await until(lambda: any(fault.reached.is_set() for fault in faults.values()))
            victim = next(each for each in engines if faults[each].reached.is_set())
            await victim.kill()
            faults[victim].reached.clear()
            await until(lambda victim=victim: not rig.state_of(victim)["healthy"])
            await victim.restart()
            await until(lambda victim=victim: rig.state_of(victim)["healthy"])
        for each in engines:
            each.heal()
        assert (await request).text == expected_text(CHAT, body)
        assert not rig.pool.monitor.ejections


@pytest.mark.parametrize(("deaths", "is_served"), [(2, True), (3, False)])
async def test_a_stream_that_goes_on_after_each_death_may_see_two_engines_down(deaths, is_served):
    body = body_for(CHAT, tokens=40, stream=True, temperature=0)
    async with Rig("vllm", 1, 4, **IN_TURN) as rig:
        holds = {e: e.inject("hold", after_tokens=3, streams_only=True) for e in rig.decodes}
        request, open_requests = rig.start(CHAT, body), rig.app.clients.drain.open
        for _ in range(deaths):
            await until(lambda: any(hold.reached.is_set() for hold in holds.values()))
            victim = next(each for each in holds if holds[each].reached.is_set())
            await until(lambda: next(iter(open_requests.values())).progress.attempts[-1].first_token_at)
            del holds[victim]
            await victim.kill()
        for each in holds:
            each.heal()
        answer = await request
        assert (b"engines_died" not in answer.raw) == is_served
        assert not is_served or answer.text == expected_text(CHAT, body)


@ENGINES
@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("status", [400, 500])
async def test_a_broken_servers_ranks_do_not_confirm_each_other(engine, role, status):
    async with Rig(engine, 2, 2, sim={"ranks": 4}, disaggregate="always") as rig:
        await until(lambda: len(rig.pool.endpoints) == 16 and len(rig.pool.usable["decode"]) == 8)
        getattr(rig, role).inject("refuse", status=status, containing="question", times=None)
        bodies = [body_for(path, f"question {n}") for n in range(16) for path in (CHAT, MESSAGES)]
        answers = await asyncio.gather(*map(rig.post, (CHAT, MESSAGES) * 16, bodies))
        assert {answer.status for answer in answers} == {200}
        assert max(len(record.attempts) for record in rig.reports) == 2
        sound = [each for each in rig.pool.endpoints.values() if each.server.url != getattr(rig, role).url]
        assert {each.health.state for each in sound} == {"up"}


async def test_a_lone_servers_refusal_is_passed_on_after_one_more_rank():
    async with Rig("vllm", 1, 1, sim={"ranks": 4}, disaggregate="always") as rig:
        await until(lambda: len(rig.pool.usable["prefill"]) == 4)
        rig.prefill.inject("refuse", status=400, times=None)
        assert (await rig.post(CHAT, body_for(CHAT))).status == 400
        assert len(rig.prefill.requests) == 2


@ENGINES
@pytest.mark.parametrize("slow_on", ["engines", "decodes"])
async def test_clients_that_give_up_on_their_own_slow_requests_eject_nobody(engine, slow_on):
    async with Rig(engine, 2, 2, hang_timeout_s=2, **IN_TURN) as rig:
        for each in getattr(rig, slow_on):
            each.inject("stall", containing=IMAGE, times=None)
        slow = [rig.start(CHAT, body_for(CHAT, f"{n} {IMAGE}", stream=True)) for n in range(7)]
        await until(lambda: sum(each.open_requests for each in rig.engines) >= 7)
        assert (await rig.post(CHAT, body_for(CHAT))).status == 200
        await asyncio.sleep(0.3)
        for each in slow:
            each.cancel()
        await rig.idle()
        assert (await rig.post(CHAT, body_for(CHAT))).status == 200
        assert not (rig.pool.monitor.ejections or rig.pool.monitor.pairs)
        assert not any(each.health.breaker.strikes for each in rig.pool.endpoints.values())


@pytest.mark.parametrize("kind", ["error", "reset"])
async def test_a_request_that_breaks_its_own_stream_ejects_nobody(kind):
    async with Rig("vllm", 1, 2, **IN_TURN) as rig:
        for each in rig.decodes:
            each.inject(kind, after_tokens=2, containing="broken", streams_only=True, times=None)
        for _ in range(4):
            answer = await rig.post(CHAT, body_for(CHAT, "broken", tokens=40, stream=True))
            assert "error" in answer.events[-1]
        assert not rig.pool.monitor.ejections


async def test_an_engine_that_breaks_streams_which_its_peer_completes_is_ejected(logged):
    body = body_for(CHAT, tokens=8, stream=True, temperature=0)
    async with Rig("vllm", 1, 2, **IN_TURN) as rig:
        rig.decode.inject("reset", after_tokens=2, streams_only=True, times=None)
        for _ in range(10):
            answers = await asyncio.gather(*(rig.post(CHAT, body) for _ in range(4)))
            assert {answer.text for answer in answers} == {expected_text(CHAT, body)}
        assert rig.pool.monitor.ejections["peers"]
    assert {(line["endpoint"], line["cause"]) for line in logged("endpoint_ejected")} == {
        (rig.decode.url, "peers")
    }


async def test_a_transfer_that_stalls_is_found_although_every_client_gives_up(logged):
    async with Rig("vllm", 1, 2, hang_timeout_s=0.5, **IN_TURN) as rig:
        rig.decode.inject("stall", containing="remote_block_ids", times=None)
        async with asyncio.timeout(15):
            while not rig.app.state()["pools"][0]["avoided_pairs"]:
                request = rig.start(CHAT, body_for(CHAT, stream=True))
                await asyncio.wait([request], timeout=0.15)
                request.cancel()
        assert rig.app.state()["pools"][0]["avoided_pairs"] == [(rig.prefill.url, rig.decode.url)]
    assert logged("pair_avoided")[0]["decode"] == rig.decode.url
