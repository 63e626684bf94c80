"""One pool's router, joined to the clock, the ledger and the requests that wait on it."""

import asyncio
import math
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING

from pdproxy.apis.errors import busy
from pdproxy.apis.usage import Usage
from pdproxy.fleet.pool import Pool
from pdproxy.flow.settings import FlowSettings
from pdproxy.ledger.memory import Ledger
from pdproxy.routing.claims import Role
from pdproxy.routing.prompts import Estimator
from pdproxy.routing.router import Job, Placement, Router, Target

if TYPE_CHECKING:  # It needs the optional pyzmq.
    from pdproxy.fleet.kv_events import KvEvents

_CHOICES_BEFORE_INSISTING = 8


@dataclass(slots=True)
class _Waiter:
    placement: Placement | None = None
    woken: asyncio.Future[None] | None = None

    def wake(self) -> None:
        if self.woken is not None and not self.woken.done():
            self.woken.set_result(None)


class Dispatcher:
    def __init__(self, pool: Pool, ledger: Ledger, settings: FlowSettings, events: "KvEvents | None") -> None:
        self.pool = pool
        self.events = events
        self.ledger = ledger
        self.router = Router(pool.settings, ledger)
        self.estimator = Estimator()
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._waiters: dict[Job, _Waiter] = {}
        self._queued_bytes = 0
        self._targets: list[Target] = []
        self._staffed: set[Role] = set()
        self._short_since = monotonic()
        """When a role last lost its last usable endpoint."""
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf
        pool.on_change = self._retarget
        pool.on_restart = self.router.restarted
        ledger.on_room = self._pump

    async def place(self, job: Job, *, split: bool, wait_s: float) -> Placement:
        """Wait for endpoints and book them. The caller must `finish` the placement."""
        deadline, admitted = monotonic() + wait_s, job.arrived_at is not None
        choices = 0
        while True:
            placement = await self._wait(job, split, deadline, admitted or choices > 0)
            choices += 1
            insist = choices >= _CHOICES_BEFORE_INSISTING
            try:
                if await self.ledger.confirm(placement.claims, placement.bookings, insist=insist):
                    return placement
            except BaseException:
                self.finish(placement)
                raise
            self.router.retract(placement, monotonic())

    def prefilled(self, placement: Placement, usage: Usage) -> None:
        self.router.prefilled(placement, usage.prompt, usage.cached, monotonic())
        self._pump()

    def decoded(self, placement: Placement, output_tokens: int) -> None:
        self.router.decoded(placement, output_tokens, monotonic())

    def finish(self, placement: Placement, usage: Usage | None = None) -> None:
        prompt, cached, _, output = usage or Usage()
        self.router.finished(
            placement, monotonic(), prompt_tokens=prompt, cached_tokens=cached, output_tokens=output
        )
        self._pump()

    def close(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()

    async def _wait(self, job: Job, split: bool, deadline: float, admitted: bool) -> Placement:
        waiter = self._waiters[job] = _Waiter()
        self._queued_bytes += job.prompt.size_bytes
        try:
            while waiter.placement is None:
                job.split = split and (Role.PREFILL in self._staffed or not self.pool.can_fall_back)
                self.router.submit(job, monotonic())
                self._pump()
                if waiter.placement is None:
                    await self._sleep(job, waiter, deadline, admitted)
                    admitted = True
            return waiter.placement
        except BaseException:
            self.router.withdraw(job)
            if waiter.placement is not None:
                self.finish(waiter.placement)
            raise
        finally:
            del self._waiters[job]
            self._queued_bytes -= job.prompt.size_bytes

    async def _sleep(self, job: Job, waiter: _Waiter, deadline: float, admitted: bool) -> None:
        """Until the job is placed, the pool gains or loses a role, or time is up."""
        settings, now = self._settings, monotonic()
        full = (
            self.router.queued_requests > settings.max_queued_requests
            or self._queued_bytes > settings.max_queued_bytes
        )
        if full and not admitted:
            raise busy(429, "line_full", "Too many requests are waiting. Try again shortly.")
        lacking = Role.DECODE not in self._staffed or (job.split and Role.PREFILL not in self._staffed)
        if lacking:
            deadline = min(deadline, self._short_since + settings.outage_wait_s)
            if now >= deadline:
                role = Role.PREFILL if Role.DECODE in self._staffed else Role.DECODE
                raise busy(503, "no_endpoint", f"No {role} engine is available for this model.", 2)
        if now >= deadline:
            raise busy(503, "wait_too_long", "The engines are too busy to take this request now.", 5)
        waiter.woken = self._loop.create_future()
        timer = self._loop.call_later(deadline - now + 0.001, waiter.wake)
        try:
            await waiter.woken
        finally:
            timer.cancel()

    def _pump(self) -> None:
        now = monotonic()
        while placement := self.router.next_placement(now):
            waiter = self._waiters[placement.job]
            waiter.placement = placement
            waiter.wake()
        wake_at = self.router.wake_at()
        if wake_at is not None and wake_at < self._alarm_at:
            self.close()
            self._alarm_at = wake_at
            self._alarm = self._loop.call_later(max(0.001, wake_at - now), self._ring)

    def _ring(self) -> None:
        self._alarm, self._alarm_at = None, math.inf
        self._pump()

    def _retarget(self) -> None:
        pool, now = self.pool, monotonic()
        self.router.avoid_pairs = pool.avoided_pairs(now)
        if self.events is not None:
            for endpoint in pool.usable[Role.PREFILL]:
                ask = pool.prober(endpoint).get_json
                self.events.follow(endpoint.name, endpoint.settings.url, 0, self.ledger.mirror.index, ask)
        targets = [
            Target(
                endpoint.name,
                endpoint.role,
                endpoint.health.weight(now),
                endpoint.settings.capacity_tokens or endpoint.facts.capacity_tokens,
                endpoint.settings.tokens_per_s,
                endpoint.facts.caches,
                pool.handshake.serves_whole,
            )
            for usable in pool.usable.values()
            for endpoint in usable
        ]
        if targets == self._targets:
            return
        self._targets = targets
        self.router.set_targets(targets, now)
        staffed = {target.role for target in targets}
        if staffed != self._staffed:
            if self._staffed - staffed:
                self._short_since = now
            self._staffed = staffed
            for waiter in self._waiters.values():
                waiter.wake()
        self._pump()
