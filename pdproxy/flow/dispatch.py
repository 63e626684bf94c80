"""One pool's router, joined to the clock, the ledger and the requests that wait on it."""

import asyncio
import math
from time import monotonic
from typing import TYPE_CHECKING

from msgspec import Struct

from pdproxy.apis.errors import busy
from pdproxy.apis.usage import UNKNOWN, Usage
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.pairing import Pairing, choose
from pdproxy.fleet.pool import Pool
from pdproxy.flow.settings import FlowSettings
from pdproxy.flow.slots import Slots
from pdproxy.ledger.memory import Ledger
from pdproxy.routing.claims import Role
from pdproxy.routing.prompts import Estimator
from pdproxy.routing.router import Job, Placement, Router, Spec

if TYPE_CHECKING:  # It needs the optional pyzmq.
    from pdproxy.fleet.kv_events.follower import KvEvents

_CHOICES_BEFORE_INSISTING = 8


class _Waiter(Struct):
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
        self.slots = Slots(ledger)
        self.router = Router(pool.settings, ledger)
        self.estimator = Estimator()
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._waiters: dict[Job, _Waiter] = {}
        self._queued_bytes = 0
        self._specs: list[Spec] = []
        self._staffed: set[tuple[str, Role]] = set()
        self._short_since = monotonic()
        """When a pairing last lost its last usable endpoint of a role."""
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf
        pool.on_change = self._update_router
        pool.on_restart = self.router.restarted
        pool.on_left.append(self._forget)
        pool.is_booked = lambda name: any(each.endpoint == name for each in ledger.bookings.values())
        ledger.on_room = self._pump
        self._update_router()

    @property
    def overloaded(self) -> bool:
        """A request has waited in line for longer than the whole target."""
        oldest = next(iter(self._waiters), None)
        return oldest is not None and oldest.waited_s(monotonic()) > self.pool.settings.ttft_target

    async def place(self, job: Job, *, split: bool, wait_s: float) -> Placement:
        """Wait for endpoints and book them. The caller must `finish` the placement."""
        deadline, admitted = monotonic() + wait_s, job.arrived_at is not None
        choices = 0
        while True:
            placement = await self._wait(job, split, deadline, admitted or choices > 0)
            choices += 1
            insist = choices >= _CHOICES_BEFORE_INSISTING
            try:
                confirmed = await self.ledger.confirm(placement.claims, placement.bookings, insist=insist)
                # The ledger may have moved a booking to an endpoint that has left meanwhile.
                if confirmed and all(each.endpoint in self.pool.endpoints for each in placement.bookings):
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
        prompt, cached, _, output = usage or UNKNOWN
        self.router.finished(
            placement, monotonic(), prompt_tokens=prompt, cached_tokens=cached, output_tokens=output
        )
        self._pump()

    def stop_following(self) -> None:
        if self.events is not None:
            for name in self.pool.endpoints:
                self.events.unfollow(name)
            self.events = None

    def close(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()

    async def _wait(self, job: Job, split: bool, deadline: float, admitted: bool) -> Placement:
        waiter = self._waiters[job] = _Waiter()
        self._queued_bytes += job.prompt.size_bytes
        group = job.group
        try:
            while waiter.placement is None:
                lacking = self._aim(job, split, group)
                self.router.submit(job, monotonic())
                self._pump()
                if waiter.placement is None:
                    await self._sleep(job, waiter, deadline, admitted, lacking)
                    admitted = True
            return waiter.placement
        except BaseException:
            self.router.withdraw(job)
            if waiter.placement is not None:
                self.finish(waiter.placement)
            raise
        finally:
            job.group = group
            del self._waiters[job]
            self._queued_bytes -= job.prompt.size_bytes

    def _aim(self, job: Job, split: bool, group: str | None) -> Role | None:
        """Decide whether a job is split, and in which pairing. Returns the role that it lacks, if any."""
        pool = self.pool
        pairings = [each for each in pool.pairings if group in (None, each.group, each.name)]
        # A sidecar's other prefill endpoints are not its to choose.
        barred = job.avoid if pool.settings.allowed_prefills else ()
        job.split = split and (any(each.serves(True, barred) for each in pairings) or not pool.can_fall_back)
        able = [each for each in pairings if each.serves(job.split)]
        job.group = self._choose(job, able) if able and (group is not None or pool.settings.groups) else group
        if able:
            return None
        return Role.PREFILL if any(each.decodes for each in pairings) else Role.DECODE

    def _choose(self, job: Job, pairings: list[Pairing]) -> str:
        pairings = [each for each in pairings if each.serves(job.split, job.avoid)] or pairings
        warm = [each for each in pairings if job.warmed and job.warmed[0] in each.prefills]
        return choose(warm or pairings, self.pool.settings.groups, job.session).name

    async def _sleep(
        self, job: Job, waiter: _Waiter, deadline: float, admitted: bool, lacking: Role | None
    ) -> None:
        """Until the job is placed, the pool gains or loses a role, or time is up."""
        settings, now = self._settings, monotonic()
        full = (
            self.router.queued_requests > settings.max_queued_requests
            or self._queued_bytes > settings.max_queued_bytes
        )
        if full and not admitted:
            raise busy(429, "line_full", "Too many requests are waiting. Try again shortly.")
        if lacking:
            deadline = min(deadline, self._short_since + settings.outage_wait_s)
            if now >= deadline:
                raise busy(503, "no_endpoint", f"No {lacking} engine is available for this model.", 2)
        if now >= deadline:
            raise busy(503, "wait_too_long", "The engines are too busy to take this request now.", 5)
        waiter.woken = self._loop.create_future()
        timer = self._loop.call_later(deadline - now + 0.001, waiter.wake)
        try:
            await waiter.woken
        finally:
            timer.cancel()

    def _pump(self) -> None:
        if self.router.idle:
            return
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

    def _forget(self, endpoint: Endpoint) -> None:
        if endpoint.server.url not in self.pool.roster.offered:
            self.router.restarted(endpoint.name)
        if self.events is not None:
            self.events.unfollow(endpoint.name)

    def _follow(self, events: "KvEvents") -> None:
        index = self.ledger.mirror.index
        for each in self.pool.usable[Role.PREFILL]:
            events.follow(each.name, each.server.url, each.rank or 0, index, self.pool.prober(each).get_json)

    def _update_router(self) -> None:
        pool, now = self.pool, monotonic()
        self.router.avoid_pairs = pool.avoided_pairs(now)
        if self.events is not None:
            self._follow(self.events)
        specs = [
            Spec(
                endpoint.name,
                endpoint.role,
                endpoint.health.weight(now),
                endpoint.settings.capacity_tokens or endpoint.facts.capacity_tokens,
                endpoint.settings.tokens_per_s,
                endpoint.facts.caches,
                pool.handshake.serves_whole,
                endpoint.pairing,
            )
            for usable in pool.usable.values()
            for endpoint in usable
        ]
        if specs == self._specs:
            return
        self._specs = specs
        self.router.set_endpoints(specs, now)
        staffed = {(spec.group, spec.role) for spec in specs}
        if staffed != self._staffed:
            if self._staffed - staffed:
                self._short_since = now
            self._staffed = staffed
            for waiter in self._waiters.values():
                waiter.wake()
        self._pump()
