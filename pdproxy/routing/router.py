"""One pool's router: jobs wait in its queue, leave with booked endpoints, and report back."""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

from pdproxy.routing.claims import ADMISSION_QUEUE, Booking, CachedPrompt, Claim, Waiting
from pdproxy.routing.fleet import Fleet
from pdproxy.routing.jobs import Job, Placement, Reason, Spec
from pdproxy.routing.learning import Learning
from pdproxy.routing.mirror import Mirror
from pdproxy.routing.planner import Plan
from pdproxy.routing.release import Releaser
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
        self.fleet = Fleet(ledger.mirror)
        self.learning = Learning(settings, self.fleet)
        # A ledger that cannot share places with other replicas keeps them in its mirror.
        self._releaser = Releaser(self.learning, getattr(ledger, "keep_place", ledger.mirror.places.set))
        self.admission = self._releaser.admission
        self.pacing = self._releaser.pacing
        self.places = self._releaser.places
        self._queue = self._releaser.queue
        self._announced: dict[str, Waiting] = {}

    @property
    def avoid_pairs(self) -> set[tuple[str, str]]:
        """Prefill and decode endpoints that are paired only if nothing else is left."""
        return self.fleet.avoid_pairs

    @avoid_pairs.setter
    def avoid_pairs(self, pairs: set[tuple[str, str]]) -> None:
        self.fleet.avoid_pairs = pairs

    @property
    def queued_requests(self) -> int:
        """The requests that wait in this replica, those held by admission included."""
        return len(self._releaser.waiting) + len(self.admission)

    @property
    def idle(self) -> bool:
        """Nothing waits, and the other replicas know it, so `next_placement` has nothing to do."""
        return not (self._releaser.waiting or self.admission.jobs or self._queue.entries or self._announced)

    def waiting(self, now: float) -> dict[str, Waiting]:
        """What waits in this replica, by the endpoint that it waits for."""
        return {name: self._queue.summary(name, now) for name in self._queue.by_endpoint}

    def longest_wait_s(self, now: float) -> float:
        firsts = (next(iter(self._releaser.waiting), None), self.admission.first())
        return max((job.waited_s(now) for job in firsts if job), default=0.0)

    def set_endpoints(self, specs: Sequence[Spec], now: float) -> None:
        """Name the endpoints that are usable from now on."""
        gained = any(spec.name not in self.fleet.endpoints for spec in specs)
        self.fleet.set_endpoints(specs, self.learning.usual_tokens_per_s, now)
        self.learning.fleet_changed(now)
        self._releaser.fleet_changed(gained, now)

    def restarted(self, endpoint: str) -> None:
        self.ledger.forget(endpoint)
        if known := self.fleet.known.get(endpoint):
            self.learning.restarted(known)

    def submit(self, job: Job, now: float) -> None:
        """Queue a job. One that was here before keeps its age."""
        self._releaser.add(job, now)

    def withdraw(self, job: Job) -> None:
        self._releaser.withdraw(job)

    def wake_at(self) -> float | None:
        return self._releaser.wake_at if self._releaser.wake_at < math.inf else None

    def next_placement(self, now: float, *, max_choices: float = math.inf) -> Placement | None:
        """`max_choices` bounds the work of this call. If it is not enough, `wake_at` is `now`."""
        if plan := self._releaser.next_plan(now, max_choices):
            return self._book(plan, now)
        self._announce(now)
        return None

    def confirmed(self, placement: Placement) -> None:
        """The ledger has accepted a placement, perhaps on another of its candidates."""
        claim, booking = placement.claims[0], placement.bookings[0]
        if booking.endpoint != claim.candidates[0].endpoint:
            cached = max(0, placement.job.prompt.tokens - booking.work)
            if placement.reason in (Reason.SESSION, Reason.CACHE, Reason.LOAD):
                placement.reason = Reason.SPILL if cached < placement.expected_cached else Reason.LOAD
            placement.expected_cached, placement.sighting = cached, None

    def retract(self, placement: Placement, now: float) -> None:
        """Take back a placement that the ledger refused. Its job keeps its place."""
        reason = placement.job.reason
        self.finished(placement, now)
        placement.job.reason = reason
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
            self.learning.answered(placement, prompt_tokens, cached_tokens)
            self.ledger.release(booking)
        self._load_changed(booking, now)
        if (end := placement.slice_tokens) is not None:
            job.warmed, job.reason = (booking.endpoint, end), placement.reason
            if placement.sighting and prompt_tokens and (cached_tokens or 0) > 0.9 * prompt_tokens:
                end = max(end, placement.sighting.here)  # The prompt had not been evicted after all.
            self._remember(booking.endpoint, job.prompt.chain_of(end), end)
            if placement.decode is None:
                self.finished(placement, now)
            return
        job.warmed = None
        for each in placement.bookings:
            self._remember(each.endpoint, job.prompt.chain, prompt_tokens or job.prompt.tokens)
        if prompt_tokens and placement.decode is not None:
            self.ledger.update(placement.bookings[-1], prompt_tokens + placement.output_tokens, 0)

    def decoded(self, placement: Placement, output_tokens: int, now: float) -> None:
        """`output_tokens` have been streamed so far."""
        booking, grown = placement.bookings[-1], output_tokens - placement.output_tokens
        if placement.done or placement.decode is None or grown <= 0:
            return
        self.ledger.update(booking, booking.tokens + grown, booking.work)
        endpoint = self.fleet.endpoints.get(booking.endpoint)
        if endpoint and placement.decoded_at is not None:
            endpoint.decode_speed.learn((now - placement.decoded_at) / grown, endpoint.load.requests)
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
        """Release whatever is left, however the attempt ended. The counts are decode's, given on success."""
        if placement.done:
            return
        if prompt_tokens and placement.prefill is None:
            self.prefilled(placement, None, None, now)
            was_timed = placement.decoded_at is not None  # Only a stream shows when the prompt was done.
            self.learning.answered(placement, prompt_tokens, cached_tokens, timed=was_timed)
        placement.done, placement.job.reason = True, placement.reason
        for booking in placement.bookings:
            self.ledger.release(booking)
            self._load_changed(booking, now)
        if placement.slice_tokens is not None:
            self._releaser.slice_ended(placement, now)

    def _book(self, plan: Plan, now: float) -> Placement:
        job, endpoint = plan.job, plan.endpoint
        ahead = endpoint.backlog_s(now) * endpoint.tokens_per_s
        bookings = self.ledger.hold(plan.claims)
        endpoint.observe(now)
        endpoint.yielding_since = None
        self._releaser.tenants.served(job, bookings[0].work / endpoint.tokens_per_s, now)
        placement = Placement(
            job, plan.claims, bookings, plan.reason, now, plan.cached, plan.slice_tokens, ahead
        )
        placement.done_before = endpoint.done_tokens
        if not job.warmed:
            placement.sighting = self.learning.sighting(endpoint, job.prompt, plan.match)
        self._releaser.started(placement, endpoint, now)
        return placement

    def _load_changed(self, booking: Booking, now: float) -> None:
        if endpoint := self.fleet.endpoints.get(booking.endpoint):
            self._releaser.load_changed(endpoint, now)

    def _announce(self, now: float) -> None:
        """Tell the other replicas what waits here, if that has changed."""
        queue, announced, changed = self._queue, self._announced, False
        for name in self._releaser.take_changed_queues():
            before = announced.pop(name, None)
            if name in queue.by_endpoint:
                announced[name] = queue.summary(name, now)
            changed |= _differs(before, announced.get(name), math.inf)
        before, held = announced.get(ADMISSION_QUEUE), self.admission.summary(now)
        if _differs(before, held, self.settings.ttft_target / 2):
            changed = True
            announced.pop(ADMISSION_QUEUE, None)
            announced.update({ADMISSION_QUEUE: held} if held else {})
        if changed:
            self.ledger.announce(dict(announced))

    def _remember(self, name: str, chain: bytes, tokens: int) -> None:
        endpoint = self.fleet.endpoints.get(name)
        if chain and endpoint and endpoint.spec.caches:
            self.ledger.remember(CachedPrompt(name, chain, tokens))


def _differs(one: Waiting | None, other: Waiting | None, rank_tolerance: float) -> bool:
    if one is None or other is None:
        return one is not other
    return one[:2] != other[:2] or abs(one.best_rank - other.best_rank) > rank_tolerance
