"""One pool's router: jobs wait in its line, leave with booked endpoints, and report back."""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

from pdproxy.routing.binding import Binder
from pdproxy.routing.claims import Booking, CachedPrompt, Claim, Waiting
from pdproxy.routing.fleet import Fleet
from pdproxy.routing.jobs import Job, Placement, Reason, Spec
from pdproxy.routing.mirror import Mirror
from pdproxy.routing.planner import Plan
from pdproxy.routing.settings import RoutingSettings

__all__ = ["Job", "Ledger", "Placement", "Reason", "Router", "Spec"]


class Ledger(Protocol):
    @property
    def mirror(self) -> Mirror: ...
    def hold(self, claims: Sequence[Claim]) -> list[Booking]: ...
    def update(self, booking: Booking, tokens: int, work: int) -> None: ...
    def release(self, booking: Booking) -> None: ...
    def remember(self, prompt: CachedPrompt) -> None: ...
    def forget(self, endpoint: str) -> None: ...
    def announce(self, waiting: Mapping[str, Waiting]) -> None: ...


class Router:
    """After any change, call `next_placement` until it returns None, and again at `wake_at`."""

    def __init__(self, settings: RoutingSettings, ledger: Ledger) -> None:
        self.settings = settings
        self.ledger = ledger
        self.fleet = Fleet(settings, ledger.mirror)
        self._binder = Binder(settings, self.fleet)
        self._line = self._binder.line
        self._announced: dict[str, tuple[int, int]] = {}

    @property
    def avoid_pairs(self) -> set[tuple[str, str]]:
        """Prefill and decode endpoints that are paired only if nothing else is left."""
        return self.fleet.avoid_pairs

    @avoid_pairs.setter
    def avoid_pairs(self, pairs: set[tuple[str, str]]) -> None:
        self.fleet.avoid_pairs = pairs

    @property
    def queued_requests(self) -> int:
        return len(self._binder.waiting)

    @property
    def idle(self) -> bool:
        """Nothing waits, and the other replicas know it, so `next_placement` has nothing to do."""
        return not (self._binder.waiting or self._line.lanes or self._announced)

    def waiting(self, now: float) -> dict[str, Waiting]:
        """What waits in this replica, by the endpoint that it waits for."""
        return self._line.summary(now)

    def longest_wait_s(self, now: float) -> float:
        return self._binder.longest_wait_s(now)

    def set_endpoints(self, specs: Sequence[Spec], now: float) -> None:
        """Name the endpoints that are usable from now on."""
        self.fleet.set_endpoints(specs)
        self._binder.fleet_changed()

    def restarted(self, endpoint: str) -> None:
        self.ledger.forget(endpoint)

    def submit(self, job: Job, now: float) -> None:
        """Queue a job. One that was here before keeps its age."""
        if job.arrived_at is None:
            job.arrived_at = now
            self._binder.planner.note_arrival(now)
        self._binder.add(job)

    def withdraw(self, job: Job) -> None:
        self._binder.remove(job)

    def wake_at(self) -> float | None:
        return self._binder.wake_at if self._binder.wake_at < math.inf else None

    def next_placement(self, now: float) -> Placement | None:
        if plan := self._binder.next_plan(now):
            return self._book(plan, now)
        sizes = {name: (lane.requests, lane.work) for name, lane in self._line.lanes.items()}
        if sizes != self._announced:
            self._announced = sizes
            self.ledger.announce(self._line.summary(now))
        return None

    def _book(self, plan: Plan, now: float) -> Placement:
        job, endpoint = plan.job, plan.endpoint
        ahead = endpoint.backlog_s(now) * endpoint.tokens_per_s
        bookings = self.ledger.hold(plan.claims)
        endpoint.observe(now)
        endpoint.room_since = None
        self._binder.tenants.served(job, bookings[0].work / endpoint.tokens_per_s, now)
        if plan.slice_tokens is not None:
            self._line.join(job, endpoint, job.prompt.tokens - plan.slice_tokens, now, running=True)
        return Placement(job, plan.claims, bookings, plan.reason, now, plan.cached, plan.slice_tokens, ahead)

    def retract(self, placement: Placement, now: float) -> None:
        """Take back a placement that the ledger refused. Its job keeps its place."""
        self.finished(placement, now)
        self.submit(placement.job, now)

    def prefilled(
        self, placement: Placement, prompt_tokens: int | None, cached_tokens: int | None, now: float
    ) -> None:
        """The prefill leg or the slice has answered, or a whole request has given its first token."""
        if placement.done or placement.prefilled_at is not None:
            return
        placement.prefilled_at = now
        job, booking = placement.job, placement.bookings[0]
        if placement.prefill is None:
            self.ledger.update(booking, booking.tokens, 0)
        else:
            self._learn(placement, prompt_tokens, cached_tokens, now - placement.placed_at)
            self.ledger.release(booking)
        if endpoint := self.fleet.endpoints.get(booking.endpoint):
            endpoint.observe(now)
        if placement.slice_tokens is not None:
            job.warmed = booking.endpoint, placement.slice_tokens
            self._remember(
                booking.endpoint, job.prompt.chain_of(placement.slice_tokens), placement.slice_tokens
            )
            self.finished(placement, now)
            return
        for each in placement.bookings:
            self._remember(each.endpoint, job.prompt.chain, prompt_tokens or job.prompt.tokens)
        if prompt_tokens and placement.decode is not None:
            decode = placement.bookings[-1]
            self.ledger.update(decode, prompt_tokens + placement.output_tokens, 0)

    def decoded(self, placement: Placement, output_tokens: int, now: float) -> None:
        """`output_tokens` have been streamed so far."""
        booking, grown = placement.bookings[-1], output_tokens - placement.output_tokens
        if placement.done or placement.decode is None or grown <= 0:
            return
        self.ledger.update(booking, booking.tokens + grown, booking.work)
        endpoint = self.fleet.endpoints.get(booking.endpoint)
        if endpoint and placement.decoded_at is not None:
            endpoint.learn_tpot((now - placement.decoded_at) / grown)
        placement.decoded_at, placement.output_tokens = now, output_tokens

    def finished(
        self,
        placement: Placement,
        now: float,
        *,
        prompt_tokens: int | None = None,
        cached_tokens: int | None = None,
        output_tokens: int | None = None,
    ) -> None:
        """Release whatever is left, on any exit. The counts are decode's, given on success."""
        if placement.done:
            return
        if placement.prefill is None and prompt_tokens:
            self.prefilled(placement, None, None, now)
            if placement.decoded_at is not None and placement.prefilled_at is not None:
                seconds = placement.prefilled_at - placement.placed_at
                self._learn(placement, prompt_tokens, cached_tokens, seconds)
        placement.done = True
        for booking in placement.bookings:
            self.ledger.release(booking)
        if placement.slice_tokens is not None and placement.job not in self._binder.waiting:
            self._line.leave(placement.job)

    def _learn(self, placement: Placement, prompt: int | None, cached: int | None, seconds: float) -> None:
        job, booking = placement.job, placement.bookings[0]
        endpoint = self.fleet.endpoints.get(booking.endpoint)
        if endpoint is None:
            return
        if job.warmed and job.warmed[0] == endpoint.name:
            lost = (cached or 0) - placement.expected_cached < -0.5 * job.warmed[1]
            endpoint.keeps_slices = not lost
            job.sliceable &= not lost
        elif cached:
            endpoint.keeps_slices = True
        work = booking.work
        if prompt and cached is not None and not self.settings.shared_store:
            work = prompt - cached
            if endpoint.spec.role is self.fleet.computing[0].spec.role and not job.warmed:
                share = (placement.slice_tokens or job.prompt.tokens) / job.prompt.tokens
                self.fleet.learn_capacity(endpoint, job, share * cached / prompt, share)
        self.fleet.learn_speed(endpoint, placement, work, seconds)

    def _remember(self, name: str, chain: bytes, tokens: int) -> None:
        endpoint = self.fleet.endpoints.get(name)
        if chain and endpoint and endpoint.spec.caches:
            self.ledger.remember(CachedPrompt(name, chain, tokens))
