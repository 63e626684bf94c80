"""The real routing policy over the shared ledger, on mirrors that lag by different amounts."""

import asyncio
import random
from collections import Counter

import pytest

from pdproxy.routing.claims import Role
from pdproxy.routing.jobs import Job, Spec
from pdproxy.routing.prompts import Prompt
from pdproxy.routing.scheduler import Scheduler
from pdproxy.routing.settings import RoutingSettings
from tests.ledger.rig import A, B, book, on, until
from tests.support.redis import Relay


async def request(scheduler, ledger, after_s):
    await asyncio.sleep(after_s)
    job = Job(Prompt(100))
    while True:
        scheduler.submit(job, 0.0, 60)
        placement = scheduler.commands(0.0)[0].placement
        if await ledger.confirm(placement.claims, placement.bookings, force=False):
            return placement.decode
        scheduler.rejected(placement, 0.0)


@pytest.mark.parametrize("seed", range(6))
async def test_a_burst_of_16_over_4_replicas_gives_8_decode_endpoints_2_each(replicas, redis_server, seed):
    chance = random.Random(seed)
    specs = [Spec(f"{role}{number}", role) for role in Role for number in range(8)]
    schedulers, relays = [], [await replicas.enter_async_context(Relay(redis_server.port)) for _ in range(4)]
    for relay in relays:
        ledger = await replicas.start(relay.url)
        scheduler = Scheduler(RoutingSettings(), ledger)
        scheduler.set_endpoints(chance.sample(specs, 16) if seed % 2 else specs, 0.0)
        schedulers.append((scheduler, ledger))
    for relay in relays:
        relay.delay_s = chance.uniform(0, 0.02)
    decodes = await asyncio.gather(*(request(*each, chance.uniform(0, 0.015)) for each in schedulers * 4))
    assert sorted(Counter(decodes).values()) == [2] * 8


async def test_a_waiting_job_leaves_when_another_replicas_prefill_ends(replicas):
    busy, ledger = await replicas.start(), await replicas.start()
    scheduler = Scheduler(RoutingSettings(), ledger)
    scheduler.set_endpoints([Spec(A, Role.PREFILL), Spec(B, Role.DECODE)], 0.0)
    booking = await book(busy, on(A, work=100_000))
    await until(lambda: ledger.work_elsewhere(A))
    scheduler.submit(Job(Prompt(50_000)), 0.0, 60)
    assert scheduler.commands(0.0) == []
    busy.release(booking)
    await until(lambda: not ledger.work_elsewhere(A))
    assert scheduler.commands(0.0)[0].placement.prefill == A
