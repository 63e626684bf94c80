"""The real routing policy over the shared ledger, on mirrors that lag by different amounts."""

import asyncio
import random
from collections import Counter

import pytest

from pdproxy.routing.claims import Role
from pdproxy.routing.prompts import Prompt
from pdproxy.routing.router import Job, Router, Spec
from pdproxy.routing.settings import RoutingSettings
from tests.ledger.rig import A, B, book, on, until
from tests.support.redis import Relay


async def request(router, after_s):
    await asyncio.sleep(after_s)
    router.submit(Job(Prompt(100)), 0.0)
    while True:
        placement = router.next_placement(0.0)
        if await router.ledger.confirm(placement.claims, placement.bookings, force=False):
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


async def test_a_conversations_place_reaches_the_other_replicas_without_a_common_clock(replicas):
    one, other = await replicas.start(), await replicas.start()
    other.clock = lambda: 1000.0
    await until(lambda: one.replicas == 2)
    one.keep_place("conversation", one.clock() - 100)
    await until(lambda: other.mirror.places.get("conversation") is not None)
    assert other.mirror.places.get("conversation") == pytest.approx(900, abs=0.5)
    assert len(other.mirror.pins) == 0
    one.keep_place("conversation", None)
    await until(lambda: other.mirror.places.get("conversation") is None)


async def test_a_waiting_job_leaves_when_another_replicas_prefill_ends(replicas):
    busy, ledger = await replicas.start(), await replicas.start()
    router = Router(RoutingSettings(), ledger)
    router.set_endpoints([Spec(A, Role.PREFILL), Spec(B, Role.DECODE)], 0.0)
    booking = await book(busy, on(A, work=100_000))
    await until(lambda: ledger.work_elsewhere(A))
    router.submit(Job(Prompt(50_000)), 0.0)
    assert router.next_placement(0.0) is None
    busy.release(booking)
    await until(lambda: not ledger.work_elsewhere(A))
    assert router.next_placement(0.0).prefill == A
