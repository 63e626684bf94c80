"""Runs one pool's scheduler on the event loop: it supplies the clock, the ledger and the waiting requests."""

import asyncio
import math
from collections.abc import Callable, Collection
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from msgspec import Struct

from pdproxy.apis.errors import Refusal, busy
from pdproxy.apis.usage import UNKNOWN, Usage
from pdproxy.common.repeat import repeat, wait_for_event
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.listener import PoolListener
from pdproxy.fleet.pairing import Pairing, choose
from pdproxy.fleet.pool import Pool
from pdproxy.flow.engine_queues import EngineQueues
from pdproxy.flow.failure import ChoiceOutdated
from pdproxy.flow.likeness import Likeness
from pdproxy.flow.pulls import Pulls
from pdproxy.flow.settings import FlowSettings
from pdproxy.flow.slots import Slots
from pdproxy.flow.specs import usable_specs
from pdproxy.ledger.memory import Ledger
from pdproxy.routing.claims import Role
from pdproxy.routing.jobs import Job, Placement, Spec
from pdproxy.routing.limits import Refuse
from pdproxy.routing.ratio import Ratio
from pdproxy.routing.scheduler import Scheduler, Start

if TYPE_CHECKING:  # It needs the optional pyzmq.
    from pdproxy.fleet.kv_events.follower import KvEvents

_BUSY_S = 0.005
"""After this much scheduling, the event loop gets a turn before any more is done."""
_PAIRED_PER_TURN = 64


class _Waiter(Struct):
    """A request inside `place`, with what it asked for."""

    split: bool
    model: str
    """Empty unless the pool listed it."""
    is_outdated: Callable[[], bool]
    group: str | None
    excluded: frozenset[str]
    wait_s: float
    lacking: Role | None = None
    """The role of which no usable endpoint can serve it."""
    queued: bool = True
    answer: Start | Exception | None = None
    woken: asyncio.Future[None] | None = None

    def wake(self, answer: Start | Exception) -> None:
        self.answer, self.queued = answer, False
        if self.woken is not None and not self.woken.done():
            self.woken.set_result(None)


class Dispatcher(PoolListener):
    def __init__(self, pool: Pool, ledger: Ledger, settings: FlowSettings, events: "KvEvents | None") -> None:
        self.pool = pool
        self.events = events
        self.ledger = ledger
        self.slots = Slots(ledger)
        self.pulls = Pulls(pool)
        self.scheduler = Scheduler(pool.settings, ledger)
        self.engine_queues = EngineQueues(pool, self.scheduler, self._run)
        self.likeness = Likeness(pool, pool.refresh_soon)
        self.scheduler.lending.on_unproven = self.likeness.want
        self.ratio = Ratio(self.scheduler)
        sampling = partial(repeat, self._sample_ratio, pool.settings.ttft_target)
        pool.access.tasks.keep_running(sampling, f"ratio {pool.name}")
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._waiters: dict[Job, _Waiter] = {}
        self._specs: list[Spec] = []
        self._models, self._lacking = frozenset(pool.models), pool.lacking
        self._staffed: set[tuple[str, Role]] = set()
        self._outage_ends_at = monotonic() + settings.outage_wait_s
        """Until when requests wait for a role that has lost its last usable endpoint."""
        self._paused_until = pool.paused_until
        self._has_endpoints = asyncio.Event()
        self._unpaired: list[Job] = []
        self._pairing_timer: asyncio.Handle | None = None
        self._alarm: asyncio.Handle | None = None
        self._alarm_at = math.inf
        self._busy_s = 0.0
        pool.listener = self
        ledger.on_room = self._run
        self.endpoints_changed()

    @property
    def overloaded(self) -> bool:
        """A request that is not flex has waited in the queue for longer than the whole TTFT target."""
        oldest = next((job for job in self._waiters if not job.flex), None)
        return oldest is not None and oldest.waited_s(monotonic()) > self.pool.settings.ttft_target

    # What a request calls

    async def place(
        self,
        job: Job,
        *,
        split: bool,
        wait_s: float,
        model: str = "",
        is_outdated: Callable[[], bool] = lambda: False,
    ) -> Placement:
        """Wait for endpoints and book them. The caller must `finish` the placement.

        `wait_s` limits the job's waits in sum, over all the calls that are made with it. `is_outdated` is
        asked whenever the pool changes, and ends the wait with ChoiceOutdated.
        """
        waiter = self._waiters[job] = _Waiter(split, model, is_outdated, job.group, job.excluded, wait_s)
        try:
            self._enqueue(job, waiter)
            while True:
                self._run()
                if waiter.answer is None:
                    waiter.woken = self._loop.create_future()
                    await waiter.woken
                if not isinstance(start := waiter.answer, Start):
                    assert start is not None
                    raise start
                placement = start.placement
                booked = await self.ledger.confirm(placement.claims, placement.bookings, force=start.force)
                # The ledger may have moved a booking to an endpoint that has left meanwhile.
                legs, present = placement.legs, self.pool.endpoints
                if booked and legs[0].endpoint in present and legs[-1].endpoint in present:
                    self.scheduler.confirmed(placement)
                    return placement
                waiter.answer, waiter.queued = None, True
                self.scheduler.rejected(placement, monotonic())
                self._enqueue(job, waiter)
        except BaseException:
            if isinstance(waiter.answer, Start):
                self.scheduler.finished(waiter.answer.placement, monotonic())
            self.scheduler.withdraw(job, monotonic())
            self._set_alarm(-math.inf)  # When many clients hang up at once, one look at the queue serves all.
            raise
        finally:
            job.group, job.excluded = waiter.group, waiter.excluded
            waiter.answer = None
            del self._waiters[job]

    def refuse(self, job: Job, refusal: Refusal) -> None:
        """End a job's wait. One whose booking is being confirmed goes on, but will not wait again."""
        if (waiter := self._waiters.get(job)) is not None:
            waiter.wait_s = 0.0
            if waiter.queued:
                self.scheduler.withdraw(job, monotonic())
                waiter.wake(refusal)

    async def wait_out_outage(self, wait_s: float) -> None:
        """For a request that books nothing, and that any endpoint can serve."""
        await wait_for_event(self._has_endpoints, min(wait_s, self._outage_ends_at - monotonic()))

    def withdraw(self, job: Job) -> None:
        """Give up the place that a job keeps between its slices."""
        self.scheduler.withdraw(job, monotonic())
        self._run()

    def prefilled(self, placement: Placement, usage: Usage) -> None:
        self.scheduler.prefilled(placement, usage.prompt, usage.cached, monotonic())
        self._run()

    def decoded(self, placement: Placement, output_tokens: int) -> None:
        self.engine_queues.unstarted.pop(placement, None)
        self.scheduler.decoded(placement, output_tokens, monotonic())

    def finish(self, placement: Placement, usage: Usage | None = None, output: int | None = None) -> None:
        prompt, cached, _, _ = usage or UNKNOWN
        self.engine_queues.unstarted.pop(placement, None)
        self.scheduler.finished(placement, monotonic(), prompt, cached, output)
        self._run()

    def backlog_s(self, endpoint: Endpoint) -> float:
        """How long the prompts that are booked on an endpoint should still take."""
        routed = self.scheduler.fleet.endpoints.get(endpoint.name)
        return routed.backlog_s(monotonic()) if routed else 0.0

    # What the pool calls

    def endpoints_changed(self) -> None:
        pool, now = self.pool, monotonic()
        self.scheduler.fleet.avoid_pairs = pool.monitor.avoided_pairs(now)
        self.scheduler.fleet.sources = self.pulls.sources()
        if self.events is not None:
            self._follow(self.events)
        specs, paused_until = usable_specs(pool, now, self.likeness.alike()), pool.paused_until
        models_changed = (frozenset(pool.models), pool.lacking) != (self._models, self._lacking)
        if (specs, paused_until) == (self._specs, self._paused_until) and not models_changed:
            return
        self._models, self._lacking = frozenset(pool.models), pool.lacking
        self._specs = specs
        (self._has_endpoints.set if specs or pool.paused else self._has_endpoints.clear)()
        self.scheduler.set_endpoints(specs, now)
        staffed = {(spec.group, spec.role) for spec in specs}
        if (staffed, paused_until) != (self._staffed, self._paused_until) or models_changed:
            if self._staffed - staffed or paused_until != self._paused_until:
                self._outage_ends_at = max(now + self._settings.outage_wait_s, paused_until)
            self._staffed, self._paused_until = staffed, paused_until
            self._pair_all_again()
        self._run()

    def endpoint_restarted(self, name: str) -> None:
        self.scheduler.restarted(name)
        if endpoint := self.pool.endpoints.get(name):
            self.likeness.forget(endpoint.server)

    def cache_voided(self, name: str) -> None:
        self.ledger.forget(name)

    def endpoint_left(self, endpoint: Endpoint) -> None:
        self.likeness.forget(endpoint.server)
        # An endpoint that is still listed has only been replaced, and its engine keeps its cache.
        if endpoint.server.url not in self.pool.registry.listed:
            self.scheduler.restarted(endpoint.name)
            self.scheduler.fleet.left(endpoint.name)
            self.slots.forget(endpoint)
        if self.events is not None:
            self.events.unfollow(endpoint.name)

    def booked_endpoints(self) -> Collection[str]:
        """The endpoints on which this replica has a request."""
        return {booking.endpoint for booking in self.ledger.bookings.values()}

    def prefill_tokens_per_s(self, role: Role) -> float | None:
        return self.scheduler.learning.measured_tokens_per_s(role)

    def prefill_tokens_elsewhere(self, name: str) -> int:
        """The prompt tokens that other replicas have booked on an endpoint and it has yet to compute."""
        return self.ledger.work_elsewhere(name)

    def retire(self) -> None:
        """A reload has replaced or removed the pool."""
        self.scheduler.fleet.prunes_mirror = False
        self._pair_all_again()

    def stop_following(self) -> None:
        if self.events is not None:
            for name in self.pool.endpoints:
                self.events.unfollow(name)
            self.events = None

    def close(self) -> None:
        for timer in (self._alarm, self._pairing_timer):
            if timer is not None:
                timer.cancel()

    def _follow(self, events: "KvEvents") -> None:
        index = self.ledger.mirror.index
        for each in self.pool.usable[Role.PREFILL]:
            events.follow(each.name, each.server.url, each.rank or 0, index, each.server.routes.get_json)

    # Running the scheduler

    def _run(self) -> None:
        if self.scheduler.idle:
            return
        if self._busy_s > _BUSY_S:
            self._set_alarm(-math.inf)
            return
        now, limits, settings = monotonic(), self.scheduler.limits, self._settings  # A reload changes these.
        limits.max_requests, limits.max_bytes = settings.max_queued_requests, settings.max_queued_bytes
        for command in self.scheduler.commands(now):
            if isinstance(command, Start):
                self._waiters[command.placement.job].wake(command)
            else:
                waiter = self._waiters[command.job]
                waiter.wake(_refusal(command, waiter.lacking))
        wake_at = self.scheduler.wake_at
        if wake_at < math.inf:
            self._set_alarm(-math.inf if wake_at <= now else wake_at)
        self._busy_s += monotonic() - now

    async def _sample_ratio(self) -> None:
        self.ratio.sample(monotonic())

    def _set_alarm(self, at: float) -> None:
        if at < self._alarm_at:
            if self._alarm is not None:
                self._alarm.cancel()
            self._alarm_at, loop = at, self._loop
            if at == -math.inf:
                self._alarm = loop.call_soon(self._ring)
            else:
                self._alarm = loop.call_later(max(0.001, at - monotonic()), self._ring)

    def _ring(self) -> None:
        self._alarm, self._alarm_at, self._busy_s = None, math.inf, 0.0
        self._run()

    # Choosing the pairing: the set of endpoints that can hand KV to each other

    def _enqueue(self, job: Job, waiter: _Waiter) -> None:
        now = monotonic()
        if waiter.is_outdated():
            self.scheduler.withdraw(job, now)
            waiter.wake(ChoiceOutdated())
            return
        self._pair(job, waiter)
        if waiter.lacking and now >= self._outage_ends_at:
            self.scheduler.withdraw(job, now)
            waiter.wake(_no_endpoint(waiter.lacking))
            return
        self.scheduler.submit(job, now, waiter.wait_s)
        if waiter.lacking and self._pairing_timer is None:
            delay_s = self._outage_ends_at - now + 0.002
            self._pairing_timer = self._loop.call_later(delay_s, self._pair_all_again)

    def _pair(self, job: Job, waiter: _Waiter) -> None:
        """Decide whether a job is split and in which pairing, or which role it lacks."""
        pool, group = self.pool, waiter.group
        pairings = pool.pairings
        # An endpoint may load or lose an adapter while the job waits.
        job.excluded = waiter.excluded.union(pool.endpoints_lacking(waiter.model))
        if group is not None:
            pairings = [each for each in pairings if group in (each.group, each.name)]
        # A sidecar may use only the prefill endpoint that it was told to use.
        barred = job.avoid | job.excluded if pool.settings.allowed_prefills else job.excluded
        can_split = waiter.split and _any_serves(pairings, True, barred)
        job.split = can_split or (waiter.split and not pool.can_fall_back)
        job.group, waiter.lacking = group, None
        if not (can_split or _any_serves(pairings, job.split, job.excluded)):
            waiter.lacking = Role.PREFILL if _any_serves(pairings, False, job.excluded) else Role.DECODE
        elif group is not None or pool.settings.groups or pool.is_changing:
            chosen = self._choose(job, pairings)
            job.group, job.split = chosen.name, job.split and chosen.serves(True, job.excluded)

    def _choose(self, job: Job, pairings: list[Pairing]) -> Pairing:
        """In a rollout, decodes whose prefills have gone still take their share of the load."""

        def serves(pairing: Pairing, barred: Collection[str]) -> bool:
            may_be_alone = pairing.is_changing and self.pool.can_fall_back
            return pairing.serves(job.split and not may_be_alone, barred)

        pairings = [each for each in pairings if serves(each, job.excluded)]
        pairings = [each for each in pairings if serves(each, job.avoid | job.excluded)] or pairings
        warm = [each for each in pairings if job.warmed and job.warmed[0] in each.prefills]
        return choose(warm or pairings, self.pool.settings.groups, job.session)

    def _pair_all_again(self) -> None:
        """A pairing has gained or lost a role or a model, or the wait for an outage is over."""
        if self._pairing_timer is not None:
            self._pairing_timer.cancel()
        self._unpaired = list(reversed(self._waiters))
        self._pair_some()

    def _pair_some(self) -> None:
        self._pairing_timer = None
        for _ in range(min(_PAIRED_PER_TURN, len(self._unpaired))):
            job = self._unpaired.pop()
            if (waiter := self._waiters.get(job)) and waiter.queued:
                self._enqueue(job, waiter)
        if self._unpaired:
            if self._pairing_timer is not None:
                self._pairing_timer.cancel()
            self._pairing_timer = self._loop.call_soon(self._pair_some)
        elif (
            self._pairing_timer is None
            and self._waiters
            and (left_s := self._outage_ends_at - monotonic()) > 0
        ):
            self._pairing_timer = self._loop.call_later(left_s + 0.002, self._pair_all_again)
        self._run()


def _any_serves(pairings: list[Pairing], split: bool, barred: Collection[str]) -> bool:
    for pairing in pairings:  # noqa: SIM110 (`any` takes three times as long.)
        if pairing.serves(split, barred):
            return True
    return False


def _refusal(refuse: Refuse, lacking: Role | None) -> Refusal:
    if refuse.code == "line_full":
        return busy(
            429, "line_full", "Too many requests are waiting. Try again shortly.", refuse.retry_after_s
        )
    if lacking:
        return _no_endpoint(lacking)
    return busy(
        503, "wait_too_long", "The engines are too busy to take this request now.", refuse.retry_after_s
    )


def _no_endpoint(role: Role) -> Refusal:
    return busy(503, "no_endpoint", f"No {role} engine is available for this model.", 2)
