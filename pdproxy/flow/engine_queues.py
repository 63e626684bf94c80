"""Reads the engines' own queues, and takes back the streams that wait in decode's.

Routing learns from these readings how large a decode batch can be. Until it has, a burst ends up in the
engine's queue, where priorities and shares do not apply and no other endpoint can take it.
"""

import asyncio
import math
from collections.abc import Callable
from time import monotonic

from pdproxy.engines.vitals import of_rank
from pdproxy.fleet.endpoint import Server
from pdproxy.fleet.pool import Pool
from pdproxy.routing.jobs import Placement
from pdproxy.routing.scheduler import Scheduler

READ_EVERY_S = 1.0
_SERVERS_IN_A_ROUND = 64


class EngineQueues:
    def __init__(self, pool: Pool, scheduler: Scheduler, on_read: Callable[[], None]) -> None:
        self.unstarted: dict[Placement, tuple[float, Callable[[], None]]] = {}
        """The streams that decode has yet to begin, oldest first: since when, and how to take one back."""
        self._pool = pool
        self._scheduler = scheduler
        self._on_read = on_read
        self._reading: set[Server] = set()
        self._read_at: dict[Server, float] = {}
        pool.access.tasks.keep_running(self._run, f"engine queues {pool.name}")

    async def _run(self) -> None:
        while True:
            await asyncio.sleep(READ_EVERY_S)
            endpoints = self._pool.endpoints
            self._read_at = {
                (server := endpoints[name].server): self._read_at.get(server, 0.0)
                for name, each in self._scheduler.fleet.endpoints.items()
                if each.is_batch_in_question and name in endpoints
            }
            due = sorted(self._read_at.keys() - self._reading, key=self._read_at.__getitem__)
            for server in due[:_SERVERS_IN_A_ROUND]:
                self._reading.add(server)
                self._read_at[server] = monotonic()
                self._pool.access.tasks.spawn(self._read(server), f"engine queue {server.url}")

    async def _read(self, server: Server) -> None:
        try:
            readings = await server.counters.read()
        finally:
            self._reading.remove(server)
        now, excess = monotonic(), dict[str | None, int]()
        for endpoint in server.endpoints.values():
            vitals = of_rank(readings, endpoint.rank)
            queued = vitals.waiting - vitals.paired if vitals else 0
            running = vitals.requests - queued if vitals else 0
            if 0 <= running + queued < 2**31:  # An engine can report NaN.
                too_many = self._scheduler.queue_read(endpoint.name, int(running), int(queued), now)
                excess |= {endpoint.name: too_many} if queued else {}
        if excess:
            self._take_back(excess, now)
        self._on_read()

    def _take_back(self, excess: dict[str | None, int], now: float) -> None:
        """The newest streams beyond an endpoint's places, and those that stand before a higher priority."""
        streams = [each for each in self.unstarted if each.decode in excess]
        lines = self._scheduler.queue.lines.values()
        behind = [line.head().job for line in lines if line.endpoint is None or line.endpoint in excess]
        highest = max((job.priority for job in behind), default=-math.inf)
        for placement in reversed(streams):
            since, take_back = self.unstarted[placement]
            is_in_the_way = placement.job.priority < highest or excess[placement.decode] > 0
            # One that was there at both readings is not just waiting for its KV to arrive.
            if is_in_the_way and now - since > READ_EVERY_S:
                excess[placement.decode] -= 1
                take_back()
            highest = max(highest, placement.job.priority)
