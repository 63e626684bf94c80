"""The scheduler at fleet scale: CPU for an arrival, the longest stall of the event loop, and memory.

The real dispatcher runs on a real event loop, over a pool that only lists endpoints. So the figures cover
scheduling and the waking of requests, and leave out HTTP. Times are CPU time, which a busy machine does
not inflate.
"""

import asyncio
import gc
import random
import time
from bisect import bisect_right
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from pdproxy.apis.errors import Refusal
from pdproxy.apis.usage import UNKNOWN
from pdproxy.engines.base import Facts
from pdproxy.fleet.listener import PoolListener
from pdproxy.fleet.pairing import Pairing
from pdproxy.fleet.settings import PoolSettings
from pdproxy.flow import dispatch
from pdproxy.flow.settings import FlowSettings
from pdproxy.ledger.memory import Ledger
from pdproxy.routing.claims import Role
from pdproxy.routing.jobs import Job, Spec
from pdproxy.routing.mirror import Mirror
from pdproxy.routing.prompts import OFFSETS, Estimator, Prompt
from pdproxy.routing.scheduler import Scheduler
from pdproxy.routing.settings import RoutingSettings

SIZES = [(16, 5_000), (512, 5_000), (5_120, 5_000), (512, 50_000)]
"""Endpoints, of which half are prefill, and waiting requests."""
PER_TURN = 100
"""How many clients arrive, or hang up, in one turn of the event loop."""

rng = random.Random(1)
SYSTEM = rng.randbytes(8 * 30)


def prompt(tokens):
    blocks = bisect_right(OFFSETS, 4 * tokens) - 1
    return Prompt(tokens, (SYSTEM + rng.randbytes(8 * blocks))[: 8 * blocks], 4 * tokens)


def fleet(endpoints, label=""):
    return [
        Spec(f"{role}{label}-{at}", role, 1, 2_000_000, 10_000, server=f"{role}-{at // 8}")
        for at in range(endpoints // 2)
        for role in Role
    ]


class ListedPool(SimpleNamespace):
    def __init__(self):
        super().__init__(
            settings=PoolSettings.model_construct(),
            can_fall_back=False,
            is_changing=False,
            paused=(),
            models={},
            lacking={},
            endpoints_lacking=lambda model: (),
            paused_until=0.0,
            usable={role: [] for role in Role},
            refresh_soon=None,
            specs=[],
            listener=PoolListener(),
        )
        self.name, self.access = "bench", SimpleNamespace(tasks=SimpleNamespace(keep_running=lambda *_: None))
        self.monitor = SimpleNamespace(avoided_pairs=lambda now: set())

    def use(self, specs):
        names = {role: {each.name for each in specs if each.role is role} for role in Role}
        without_tiers = SimpleNamespace(facts=Facts())
        self.specs, self.endpoints = specs, {each.name: without_tiers for each in specs}
        self.pairings = [Pairing("", "", names[Role.PREFILL], names[Role.DECODE])]
        self.listener.endpoints_changed()


async def longest_turn(action, is_over):
    """The longest turn of the event loop, from the start of `action` until it has ended and `is_over`."""
    longest, began = 0.0, time.thread_time()
    task = asyncio.ensure_future(action())
    while not (task.done() and is_over()):
        await asyncio.sleep(0)
        longest, began = max(longest, time.thread_time() - began), time.thread_time()
    await task
    return f"{1000 * longest:.0f} ms"


async def one_size(endpoints, waiting):
    pool, specs, tasks = ListedPool(), fleet(endpoints), []
    pool.use(specs)
    limits = FlowSettings(max_queued_requests=10**6, max_queued_bytes=10**12, outage_wait_s=3600)
    dispatcher = dispatch.Dispatcher(pool, Ledger(Mirror()), limits, None)
    for _ in range(2 * endpoints):  # Every endpoint has the system prompt, and some conversations.
        placement = await dispatcher.place(Job(prompt(20_000)), split=True, wait_s=60)
        dispatcher.prefilled(placement, UNKNOWN)
        dispatcher.finish(placement)

    async def request(job):
        with suppress(Refusal):
            placement = await dispatcher.place(job, split=True, wait_s=3600)
            try:
                await asyncio.Future()
            finally:
                dispatcher.finish(placement)

    async def in_turns(action, items):
        for at, item in enumerate(items, 1):
            action(item)
            if at % PER_TURN == 0:
                await asyncio.sleep(0)

    def arrive(job):
        tasks.append(asyncio.ensure_future(request(job)))

    async def use(usable):
        pool.use(usable)
        await asyncio.sleep(0)

    def has_caught_up():
        return dispatcher.scheduler.wake_at > time.monotonic() and not dispatcher._unpaired

    # An endpoint takes minutes for one of these, so all but the first on each of them wait.
    jobs = [Job(prompt(rng.randint(900_000, 1_000_000)), str(at)) for at in range(endpoints // 2)]
    await longest_turn(lambda: in_turns(arrive, jobs), has_caught_up)
    jobs = [Job(prompt(rng.randint(80_000, 140_000)), f"s{at}") for at in range(waiting)]
    began = time.thread_time()
    row = [await longest_turn(lambda: in_turns(arrive, jobs), has_caught_up)]
    arrival_us = 1e6 * (time.thread_time() - began) / waiting
    queued = len(dispatcher.scheduler.limits.waits)
    for usable in (specs[len(specs) // 2 :], [], specs):
        row.append(await longest_turn(lambda usable=usable: use(usable), has_caught_up))
    row.append(await longest_turn(lambda: in_turns(asyncio.Task.cancel, tasks), lambda: tasks[-1].done()))
    dispatcher.close()
    assert not dispatcher.ledger.bookings
    print(f"| {endpoints:,} | {queued:,} | {arrival_us:.0f} µs |", " | ".join(row), "|", flush=True)


async def stalls():
    print(
        "| Endpoints | Waiting | CPU an arrival | Longest stall: arrivals | Half drained | All lost", end=""
    )
    print(" | All back | All hang up |")
    with patch.object(dispatch, "usable_specs", lambda pool, *_: pool.specs):
        for endpoints, waiting in SIZES:
            await one_size(endpoints, waiting)
            gc.collect()


async def memory(requests=1_500_000):
    """Each request has a new session, model name and prompt, and the endpoints are replaced all the time."""
    now, estimator = 0.0, Estimator()
    before_mb = resident_mb()
    scheduler = Scheduler(RoutingSettings(), Ledger(Mirror(), lambda: now))
    for at in range(1, requests + 1):
        now += 0.002
        if at % 1000 == 1:
            scheduler.set_endpoints(fleet(4, at), now)
        job = Job(estimator.read(f"model-{at}", b"", rng.randbytes(2000)), f"{at:016x}")
        scheduler.submit(job, now, 60)
        placement = scheduler.commands(now)[0].placement
        scheduler.prefilled(placement, 500, 0, now)
        scheduler.finished(placement, now)
        estimator.learn(job.prompt, 500)
        if at % (requests // 10) == 0:
            size_mb = resident_mb() - before_mb
            print(f"Routing's memory after {at:,} new sessions: {size_mb:.0f} MB", flush=True)


def resident_mb():
    return int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]) * 1024 / 1e6
