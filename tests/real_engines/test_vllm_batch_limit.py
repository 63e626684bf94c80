"""With a real decode whose batch is full, the excess waits in the proxy, by priority. The model is timed."""

import asyncio

from bench.agentx import servers
from bench.agentx.fleets import Fleet, Timing
from pdproxy.flow.engine_queues import READ_EVERY_S
from tests.real_engines.launches import MODEL
from tests.sim.legs import CHAT, body_for
from tests.support.rig import Rig, until

PLACES, STREAMS = 8, 24
STANDING_READY = 1
"""Left in the engine's own queue, so that a place is never empty. It gives way to a higher priority."""
FLEET = Fleet((Timing(20_000, 200_000),), (Timing(20_000, 200_000, step_s=0.05, max_requests=PLACES),), 0)
TENANTS = {"batch": {"keys": ["batch"], "priority": -10}, "urgent": {"keys": ["urgent"], "priority": 10}}


async def test_the_highest_priority_passes_all_that_wait_in_the_proxy_for_decodes_batch(tmp_path):
    async with servers.started(FLEET, tmp_path) as (prefill, decode):
        addresses = {
            "prefill": [prefill.url],
            "decode": [decode.url],
            "probe_interval_s": 1,
            "lend_prefill": "never",
        }
        async with Rig(prefills=0, decodes=0, tenants=TENANTS, **addresses) as rig:
            begun = {}

            async def stream(key, number):
                text = f"Stream {number} of {key}. " * 1000
                body = body_for(CHAT, text, 20_000, model=MODEL, stream=True, ignore_eos=True)
                async with rig.http.post(rig.url + CHAT, json=body, headers={"x-api-key": key}) as response:
                    async for line in response.content:
                        if line.startswith(b"data:"):
                            assert b'"error"' not in line
                            begun.setdefault(asyncio.current_task(), key)

            def queued():
                return rig.app.state()["queued_requests"]

            tasks = [asyncio.create_task(stream("batch", number)) for number in range(STREAMS)]
            try:
                await until(lambda: (len(begun), queued()) == (PLACES, STREAMS - PLACES), 120)
                await until(lambda: rig.state_of(decode)["inflight_requests"] == PLACES + STANDING_READY, 60)
                assert await rig.metric("pdproxy_saturation_ratio", role="decode") > 1
                tasks.append(asyncio.create_task(stream("urgent", 0)))
                in_line = STREAMS - PLACES + 1
                await until(lambda: queued() == in_line, 60)
                await asyncio.sleep(4 * READ_EVERY_S)  # The stream that stood ready is taken back meanwhile.
                next(iter(begun)).cancel()
                await until(lambda: len(begun) > PLACES, 60)
                assert "urgent" in begun.values()
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
