"""The whole proxy keeps its counts through bursts and hang-ups when Redis is 20 ms away."""

import asyncio

import pytest

from tests.replicas.processes import CHAT, chat
from tests.support.redis import RedisServer, Relay
from tests.support.rig import Rig, until


@pytest.fixture
async def shared():
    with RedisServer() as server:
        async with Relay(server.port) as relay:
            relay.delay_s = 0.02
            yield Shared(server, relay)


class Shared:
    def __init__(self, server, relay):
        self.rig = lambda **options: Rig(redis_url=relay.url, redis_wait_s=10, **options)
        self._client = server.client

    def booked_endpoints(self):
        fields = self._client.hkeys("pdproxy:v1:{pool/default}:state")
        assert b"leases" in fields
        return sum(field.startswith(b"load ") for field in fields)


async def test_40_prompts_at_once_spread_over_4_prefill_endpoints(shared):
    async with shared.rig(prefills=4, prefill_policy="least_tokens") as rig:
        holds = [engine.inject("hold", times=None, path=CHAT) for engine in rig.prefills]
        requests = [rig.start(CHAT, chat(f"{number:03} " * 1000)) for number in range(40)]
        await until(lambda: sum(engine.open_requests for engine in rig.prefills) == 40)
        assert all(8 <= engine.open_requests <= 12 for engine in rig.prefills)
        assert shared.booked_endpoints() == 5
        for hold in holds:
            hold.release.set()
        assert {answer.status for answer in await asyncio.gather(*requests)} == {200}
        await until(lambda: not shared.booked_endpoints())


async def test_200_hang_ups_at_every_stage_leave_nothing_in_redis(shared):
    async with shared.rig(prefills=2, decodes=2) as rig:
        for engine in rig.decodes:
            engine.inject("stall", times=None, path=CHAT)
        requests = []
        for number in range(200):
            requests.append(rig.start(CHAT, chat(f"question {number}", stream=number % 2 == 0)))
            asyncio.get_running_loop().call_later(number % 20 * 0.01, requests[-1].cancel)
            await asyncio.sleep(0.001)
        await asyncio.wait(requests)
        await rig.idle()
        assert rig.app.ledgers.counters.confirms > 0
        await until(lambda: not shared.booked_endpoints())


async def test_half_an_emoji_in_a_session_is_shared_like_any_other(shared):
    async with shared.rig() as rig:
        await rig.post(CHAT, chat("hello " * 100 + "\ud83d", prompt_cache_key="key \ud83d"))
        counters = rig.app.ledgers.counters
        assert (counters.confirms, counters.unconfirmed, counters.errors) == (1, 0, 0)
        assert len(rig.prefill.requests) == 1
