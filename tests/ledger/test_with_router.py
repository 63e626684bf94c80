"""The real routing policy over the shared ledger, on mirrors that lag by different amounts."""

import asyncio
import random
from collections import Counter

import pytest

from pdproxy.routing.claims import Role
from pdproxy.routing.prompts import Prompt
from pdproxy.routing.router import Job, Router, Spec
from pdproxy.routing.settings import RoutingSettings
from tests.support.redis import Relay


async def request(router, after_s):
    await asyncio.sleep(after_s)
    router.submit(Job(Prompt(100)), 0.0)
    while True:
        placement = router.next_placement(0.0)
        if await router.ledger.confirm(placement.claims, placement.bookings, insist=False):
            return placement.decode
        router.retract(placement, 0.0)


@pytest.mark.parametrize("seed", range(6))
async def test_a_burst_of_16_over_4_replicas_gives_8_decode_endpoints_2_each(replicas, redis_server, seed):
    chance = random.Random(seed)
    specs = [Spec(f"{role}{number}", role) for role in Role for number in range(8)]
    routers, relays = [], [await replicas.enter_async_context(Relay(redis_server.port)) for _ in range(4)]
    for relay in relays:
        routers.append(Router(RoutingSettings(), await replicas.start(relay.url)))
        routers[-1].set_endpoints(chance.sample(specs, 16) if seed % 2 else specs, 0.0)
    for relay in relays:
        relay.delay_s = chance.uniform(0, 0.02)
    decodes = await asyncio.gather(*(request(router, chance.uniform(0, 0.015)) for router in routers * 4))
    assert sorted(Counter(decodes).values()) == [2] * 8
