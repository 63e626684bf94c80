"""Endpoints are taken out for their own faults only, and come back."""

import asyncio

import pytest

from pdsim.engine import expected_text
from tests.sim.legs import CHAT, body_for
from tests.support.rig import Rig, until

BODY = body_for(CHAT)
RIGHT = expected_text(CHAT, BODY)
IN_TURN = {"prefill_policy": "round_robin", "decode_policy": "round_robin"}


@pytest.mark.parametrize("status", [400, 401, 429, 503])
async def test_refusals_and_busy_replies_eject_nobody(status):
    async with Rig(max_attempts=1) as rig:
        rig.prefill.inject("refuse", status=status, times=50)
        assert {(await rig.post(CHAT, BODY)).status for _ in range(50)} == {status}
        assert (await rig.post(CHAT, BODY)).text == RIGHT
        assert (await rig.report()).mode == "split"


async def test_refusals_do_not_hide_a_streak_of_resets():
    async with Rig() as rig:
        for _ in range(20):
            rig.prefill.inject("reset")
            rig.prefill.inject("refuse", status=400)
        for _ in range(3):
            await rig.post(CHAT, BODY)
        await until(lambda: rig.state_of(rig.prefill)["state"] == "ejected")


async def test_the_only_prefill_leaves_no_decode_waiting_while_it_fails_and_serves_again_at_once():
    async with Rig("sglang") as rig:
        rig.prefill.sicken("errors")
        while rig.state_of(rig.prefill)["state"] != "failing":
            assert (await rig.post(CHAT, BODY)).status == 502
        await until(lambda: not rig.decode.open_requests)
        rig.prefill.heal()
        stall = rig.prefill.inject("stall", path=CHAT)
        trial = rig.start(CHAT, BODY)
        await stall.reached.wait()
        trial.cancel()
        assert (await rig.post(CHAT, BODY)).text == RIGHT
        assert rig.state_of(rig.prefill)["healthy"]


async def test_a_prefill_that_dies_before_the_transfer_is_not_blamed_on_decode():
    async with Rig(prefills=4, probe_interval_s=60) as rig:
        for _ in range(3):
            hold = rig.decode.inject("hold")
            counts = [len(each.requests) for each in rig.prefills]
            request = rig.start(CHAT, BODY)
            await hold.reached.wait()
            await next(
                e for e, count in zip(rig.prefills, counts, strict=True) if len(e.requests) > count
            ).kill()
            hold.release.set()
            assert (await request).text == RIGHT
        assert rig.state_of(rig.decode)["healthy"]
        assert sum(rig.state_of(each)["healthy"] for each in rig.prefills) == 1


async def test_a_pair_whose_transfers_keep_failing_is_avoided_as_a_pair():
    async with Rig(decodes=2, **IN_TURN) as rig:
        rig.decode.inject("error", after_tokens=0, containing="remote_block_ids", times=None)

        def transfers():
            return sum("kv_transfer_params" in each.body for each in rig.decode.requests)

        while transfers() < 3:
            assert (await rig.post(CHAT, BODY)).text == RIGHT
        await until(lambda: rig.app.state()["pools"][0]["avoided_pairs"])
        assert rig.app.state()["pools"][0]["avoided_pairs"] == [(rig.prefill.url, rig.decode.url)]
        await asyncio.gather(*(rig.post(CHAT, BODY) for _ in range(4)))
        assert transfers() == 3
        assert all(rig.state_of(each)["healthy"] for each in rig.engines)


@pytest.mark.parametrize("fault", [{"kind": "refuse", "status": 503}, {"kind": "stall", "times": None}])
async def test_one_failed_probe_or_a_slow_health_route_ejects_nothing(fault):
    async with Rig(probe_timeout_s=0.2, probe_interval_s=0.01) as rig:
        hold = rig.decode.inject("hold", after_tokens=2)
        request = rig.start(CHAT, BODY | {"stream": True})
        await hold.reached.wait()
        rig.decode.inject(path="/health", **fault)
        rig.decode.probes.clear()

        def probed_often():
            assert rig.state_of(rig.decode)["healthy"]
            return sum(probe.path == "/health" for probe in rig.decode.probes) > 4

        await until(probed_often)
        rig.decode.heal()
        hold.release.set()
        assert (await request).text == RIGHT


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_a_frozen_engine_costs_no_request(engine, stream, role):
    async with Rig(engine, 2, 2, probe_timeout_s=0.2, probe_interval_s=0.01, **IN_TURN) as rig:
        frozen = getattr(rig, role)
        frozen.freeze()
        answers = await asyncio.gather(*(rig.post(CHAT, BODY | {"stream": stream}) for _ in range(4)))
        assert {answer.text for answer in answers} == {RIGHT}
        assert rig.state_of(frozen)["state"] == "silent"
        frozen.thaw()
        await until(lambda: rig.state_of(frozen)["healthy"])


async def test_the_only_decode_keeps_its_streams_while_it_is_silent():
    async with Rig(probe_timeout_s=0.1, probe_interval_s=0.01) as rig:
        hold = rig.decode.inject("hold", after_tokens=2)
        request = rig.start(CHAT, BODY | {"stream": True})
        await hold.reached.wait()
        rig.decode.freeze()
        await until(lambda: rig.state_of(rig.decode)["state"] == "silent")
        rig.decode.thaw()
        hold.release.set()
        assert (await request).text == RIGHT
        assert not (await rig.report()).retries


async def test_a_restarted_engine_loses_credit_for_its_cache():
    async with Rig(disaggregate="always") as rig:
        for _ in range(2):
            await rig.post(CHAT, body_for(CHAT, "long " * 1000))
        assert (await rig.report()).expected_cached_tokens > 1000
        await rig.prefill.kill()
        await until(lambda: not rig.state_of(rig.prefill)["healthy"])
        await rig.prefill.restart()
        await until(lambda: rig.state_of(rig.prefill)["healthy"])
        await rig.post(CHAT, body_for(CHAT, "long " * 1000))
        assert (await rig.report()).expected_cached_tokens == 0


async def test_a_drained_endpoint_finishes_its_work_and_gets_no_more():
    async with Rig(decodes=2, **IN_TURN) as rig:
        hold = rig.decode.inject("hold", after_tokens=2)
        requests = [rig.start(CHAT, BODY) for _ in range(2)]
        await hold.reached.wait()
        async with rig.http.post(
            rig.admin_url + "/admin/drain", json={"url": rig.decode.url + "/"}
        ) as response:
            assert response.status == 200
        await asyncio.gather(*(rig.post(CHAT, BODY) for _ in range(4)))
        hold.release.set()
        assert {answer.text for answer in await asyncio.gather(*requests)} == {RIGHT}
        assert len(rig.decode.requests) == 1
