"""A paused engine is not a sick one."""

import asyncio

import pytest

from tests.fleet.trainer import SIM, pause, resume, trained_fleet, written_by
from tests.sim.legs import CHAT, MESSAGES, body_for
from tests.support.rig import Rig, until

pytestmark = pytest.mark.parametrize("engine", ["vllm", "sglang"])
SHORT = {"hang_timeout_s": 0.4, "first_token_timeout_s": 0.5, "silence_timeout_s": 0.4, "outage_wait_s": 0.1}
BODY = body_for(CHAT, temperature=0)
RIGHT = written_by("default", CHAT, BODY)


async def is_in(rig, state, *engines):
    await until(lambda: {rig.state_of(each)["state"] for each in engines} == {state})


async def held_on_decode(rig, stream):
    hold = rig.decode.inject("hold", after_tokens=2)
    request = rig.start(CHAT, BODY | {"stream": stream})
    await hold.reached.wait()
    return request, hold


async def test_open_and_new_requests_outlast_every_deadline_and_hang_detection_resumes(engine):
    async with trained_fleet(engine, probe_interval_s=0.02, **SHORT) as rig:
        begun = [await held_on_decode(rig, stream) for stream in (True, False)]
        await pause(*rig.engines)
        requests = [*(request for request, _ in begun), rig.start(CHAT, BODY | {"stream": True})]
        await is_in(rig, "paused", *rig.engines)
        requests.append(rig.start(CHAT, BODY))
        rig.decode.heal()
        await asyncio.sleep(1.5)
        assert (await rig.get("/ready")).status == 200
        assert (await rig.post("/v1/messages/count_tokens", body_for(MESSAGES))).status == 200
        async with rig.http.get(rig.admin_url + "/admin/activity") as response:
            assert (await response.json())["headline"] == {"level": "warn", "text": "Engines are paused"}
        assert not any(each.done() for each in requests)
        await resume(*rig.engines)
        assert [each.text for each in await asyncio.gather(*requests)] == [RIGHT] * 4
        assert not rig.pool.monitor.ejections and not any(each.retries for each in rig.reports)
        rig.decode.sicken("stopped")
        request = rig.start(CHAT, BODY)
        await is_in(rig, "hung", rig.decode)
        request.cancel()
        rig.decode.heal()


async def test_new_requests_go_to_its_peers_and_open_ones_move_when_the_pause_is_too_long(engine):
    async with trained_fleet(engine, 1, 2, pause_timeout_s=2.5, hang_timeout_s=2) as rig:
        holds = [each.inject("hold", after_tokens=2) for each in rig.decodes]
        request = rig.start(CHAT, BODY | {"stream": True})
        await until(lambda: any(hold.reached.is_set() for hold in holds))
        paused, peer = sorted(rig.decodes, key=lambda each: -each.open_requests)
        peer.heal()
        await pause(paused)
        await is_in(rig, "paused", paused)
        assert (await rig.post(CHAT, BODY)).text == RIGHT and not request.done()
        assert (await request).text == RIGHT
        assert rig.state_of(paused)["state"] == "paused" and not rig.pool.monitor.ejections


async def test_a_pause_without_end_holds_nothing_for_ever(engine):
    async with trained_fleet(engine, pause_timeout_s=0.5, **SHORT) as rig:
        request, _ = await held_on_decode(rig, stream=False)
        await pause(*rig.engines)
        await is_in(rig, "paused", *rig.engines)
        answers = await asyncio.gather(request, rig.post(CHAT, BODY))
        assert [each.status for each in answers] == [503, 503]
        assert (await rig.get("/ready")).status == 503


@pytest.mark.parametrize("stream", [False, True])
async def test_pauses_that_abort_an_ordinary_request_do_not_cost_it(engine, stream):
    body = body_for(CHAT, tokens=40, temperature=0, stream=stream)
    async with trained_fleet(engine, probe_interval_s=0.02, max_attempts=2) as rig:
        hold = rig.decode.inject("hold", after_tokens=2, times=None, streams_only=stream)
        request = rig.start(CHAT, body)
        for last in (False, False, True):
            await hold.reached.wait()
            hold.reached.clear()
            await pause(*rig.engines, keep=False)
            await is_in(rig, "paused", *rig.engines)
            if last:
                rig.decode.heal()
            await resume(*rig.engines)
        assert (await request).text == written_by("default", CHAT, body)
        assert not any(each.health.breaker.strikes for each in rig.pool.endpoints.values())


async def test_an_unsplit_engine_can_be_paused_too(engine):
    async with Rig(engine, 0, 0, SIM, wholes=1, probe_interval_s=0.02, **SHORT) as rig:
        await pause(rig.decode)
        request = rig.start(CHAT, BODY)
        await is_in(rig, "paused", rig.decode)
        await asyncio.sleep(0.6)
        await resume(rig.decode)
        assert (await request).text == RIGHT and not rig.pool.monitor.ejections
