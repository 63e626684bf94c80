"""Waiting in the proxy, over real sockets."""

import asyncio

import pytest

from pdproxy.flow import engine_queues
from tests.sim.legs import CHAT, body_for
from tests.support.rig import Rig, until

TENANTS = {"batch": {"keys": ["batch"], "priority": -10}, "urgent": {"keys": ["urgent"], "priority": 10}}


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_streams_beyond_decodes_batch_wait_in_the_proxy_and_by_priority(engine, monkeypatch):
    monkeypatch.setattr(engine_queues, "READ_EVERY_S", 0.1)
    async with Rig(engine, tenants=TENANTS, disaggregate="always") as rig:
        rig.decode.settings.max_requests = 2
        holds = [rig.decode.inject("hold", after_tokens=1) for _ in range(2)]

        def start(key, number):
            return rig.start(CHAT, body_for(CHAT, f"{number} " * 50, stream=True), {"x-api-key": key})

        requests = [start("batch", number) for number in range(8)]
        await until(lambda: rig.decode.open_requests == 3 and rig.app.state()["queued_requests"] == 6)
        assert await rig.metric("pdproxy_saturation_ratio", role="decode") >= 4
        requests.append(start("urgent", "urgent"))
        await until(lambda: "urgent" in str(rig.decode.requests[-1].body) and rig.decode.open_requests == 3)
        holds[0].release.set()
        await until(lambda: len(rig.reports) > 1)
        assert [report.tenant for report in rig.reports[:2]] == ["batch", "urgent"]
        holds[1].release.set()
        answers = await asyncio.gather(*requests)
        assert all(answer.status == 200 and b"error" not in answer.raw for answer in answers)
        await until(lambda: len(rig.reports) == 9)
        assert not any(report.usage.cached for report in rig.reports), "a second prefill is no discount"
        assert all(rig.state_of(each)["state"] == "up" for each in rig.engines)


async def test_a_changed_limit_on_the_queue_applies_at_once():
    async with Rig(sim={"kv_tokens": 1000}, lend_prefill="never") as rig:
        hold = rig.decode.inject("hold", after_tokens=1)
        requests = [rig.start(CHAT, body_for(CHAT, "first " * 500))]
        await hold.reached.wait()
        requests.append(rig.start(CHAT, body_for(CHAT, "later " * 500)))
        await until(lambda: rig.app.state()["queued_requests"] == 1)
        await rig.app.pool_manager.configure(rig.app.settings.model_copy(update={"max_queued_requests": 1}))
        assert (await rig.post(CHAT, body_for(CHAT, "third " * 500))).status == 429
        hold.release.set()
        assert [answer.status for answer in await asyncio.gather(*requests)] == [200, 200]
