"""One pool's router: jobs wait in its line, leave with booked endpoints, and report back."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Protocol

from pdproxy.routing.claims import Booking, CachedPrompt, Claim, Waiting
from pdproxy.routing.fleet import Fleet
from pdproxy.routing.jobs import Job, Placement, Reason, Target
from pdproxy.routing.line import Line, Ticket, shared_rank
from pdproxy.routing.mirror import Mirror
from pdproxy.routing.planner import Plan, Planner
from pdproxy.routing.pricing import Choice
from pdproxy.routing.prompts import FINGERPRINT_BYTES
from pdproxy.routing.settings import RoutingSettings

__all__ = ["Job", "Ledger", "Placement", "Reason", "Router", "Target"]

REPRICE = 0.1
OVERLOAD = 4.0
PATIENCE = 0.02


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
    def __init__(self, settings: RoutingSettings, ledger: Ledger) -> None:
        self.settings = settings
        self.ledger = ledger
        self.fleet = Fleet(settings, ledger.mirror)
        self._line = Line()
        self._planner = Planner(settings, self.fleet, self._line)
        self._unpriced: dict[Job, None] = {}
        self._stranded: dict[Job, None] = {}
        """Jobs that no endpoint is open to."""
        self._slices: dict[Placement, tuple[str, int]] = {}
        """For each running slice, where the rest of its job is expected, and how much that is."""
        self._announced: dict[str, tuple[int, int]] = {}
        self._wake_at = math.inf

    @property
    def avoid_pairs(self) -> set[tuple[str, str]]:
        """Prefill and decode endpoints that are paired only if nothing else is left."""
        return self.fleet.avoid_pairs

    @avoid_pairs.setter
    def avoid_pairs(self, pairs: set[tuple[str, str]]) -> None:
        self.fleet.avoid_pairs = pairs

    @property
    def queued_requests(self) -> int:
        return len(self._unpriced) + len(self._stranded) + len(self._line.tickets)

    def set_targets(self, targets: Sequence[Target], now: float) -> None:
        """Name the endpoints that are usable from now on."""
        self.fleet.set_targets(targets)
        for job, ticket in list(self._line.tickets.items()):
            if ticket.endpoint not in self.fleet.endpoints:
                self._line.leave(job)
                self._unpriced[job] = None
        self._unpriced |= self._stranded
        self._stranded = {}

    def restarted(self, endpoint: str) -> None:
        self.ledger.forget(endpoint)

    def submit(self, job: Job, now: float) -> None:
        """Queue a job. One that was here before keeps its age."""
        self.withdraw(job)
        if job.arrived_at is None:
            job.arrived_at = now
            self._planner.note_arrival(now)
        self._unpriced[job] = None

    def withdraw(self, job: Job) -> None:
        self._unpriced.pop(job, None)
        self._stranded.pop(job, None)
        self._line.leave(job)

    def wake_at(self) -> float | None:
        """When to call `next_placement` again, once it has returned None, if nothing else happens."""
        return self._wake_at if self._wake_at < math.inf else None

    def next_placement(self, now: float) -> Placement | None:
        self._wake_at = math.inf
        fresh: dict[Job, Choice] = {}
        while self._unpriced:
            job = next(iter(self._unpriced))
            del self._unpriced[job]
            if not self._planner.binds_late:
                if plan := self._planner.plan_simply(job, now):
                    return self._book(plan, now)
                self._stranded[job] = None
            elif choice := self._price(job, now):
                fresh = {job: choice}
        if self._line.tickets and (plan := self._release(fresh, now) or self._reprice_oldest(now)):
            return self._book(plan, now)
        self._announce(now)
        return None

    def _price(self, job: Job, now: float, *, late: bool = False) -> Choice | None:
        """Put a job in the lane of the endpoint that is now its best."""
        ticket = self._line.leave(job)
        choice = self._planner.choose(job, now)
        if choice is None:
            self._stranded[job] = None
            return None
        best = choice.quotes[0]
        late = late or (ticket is not None and ticket.order[0])
        self._line.join(
            job, best.endpoint.name, best.work, best.work / best.endpoint.tokens_per_s, now, late=late
        )
        return choice

    def _release(self, fresh: dict[Job, Choice], now: float) -> Plan | None:
        """The plan for the best-ranked job that is first in its lane and whose endpoint has room."""
        blocked: set[str] = set()
        while ready := [
            head for head in self._heads() if head.endpoint not in blocked and self._is_due(head, now)
        ]:
            ticket = min(ready, key=lambda head: head.order)
            job = ticket.job
            if job not in fresh:
                if choice := self._price(job, now):
                    fresh[job] = choice
                continue
            if self._gives_up(ticket, fresh[job], now):
                self._price(job, now, late=True)
                del fresh[job]
                continue
            if plan := self._planner.plan(job, fresh[job], now):
                self._line.leave(job)
                return plan
            blocked.add(ticket.endpoint)
        return None

    def _heads(self) -> list[Ticket]:
        return [head for name in self._line.lanes if (head := self._line.head(name))]

    def _is_due(self, ticket: Ticket, now: float) -> bool:
        endpoint = self.fleet.endpoints[ticket.endpoint]
        delay_s = self._planner.delay_s(ticket.job, endpoint, ticket.work, now)
        if delay_s > 0:
            endpoint.room_since = None
            self._wake_at = min(self._wake_at, now + delay_s + 1e-4 * self.settings.ttft_target)
            return False
        rival = self.ledger.mirror.waiting_elsewhere.get(ticket.endpoint)
        if rival and rival.best_rank < shared_rank(ticket, now):
            # Another replica's job is ahead, but that replica may be stuck: yield only briefly.
            if endpoint.room_since is None:
                endpoint.room_since = now
            until = endpoint.room_since + PATIENCE * self.settings.ttft_target
            if now < until:
                self._wake_at = min(self._wake_at, until)
                return False
        return True

    def _gives_up(self, ticket: Ticket, choice: Choice, now: float) -> bool:
        """Under sustained overload, a job that will miss its target anyway lets the others go first."""
        target_s, job = self.settings.ttft_target, ticket.job
        if ticket.order[0] or job.warmed or self._line.longest_wait_s(now) < OVERLOAD * target_s:
            return False
        endpoint = choice.quotes[0].endpoint
        needs_s = endpoint.backlog_s(now) + ticket.work / endpoint.tokens_per_s
        return job.waited_s(now) + needs_s > 0.8 * target_s

    def _reprice_oldest(self, now: float) -> Plan | None:
        """Let a few jobs change lanes, so that no endpoint idles beside a queue that it could shorten."""
        interval_s = REPRICE * self.settings.ttft_target
        stale = [t.job for t in islice(self._line.tickets.values(), 2) if t.priced_at + interval_s <= now]
        fresh = {job: choice for job in stale if (choice := self._price(job, now))}
        self._wake_at = min(self._wake_at, now + interval_s)
        return self._release(fresh, now) if fresh else None

    def _announce(self, now: float) -> None:
        sizes = {name: (lane.requests, lane.work) for name, lane in self._line.lanes.items()}
        if sizes != self._announced:
            self._announced = sizes
            self.ledger.announce(self._line.summary(now))

    def _book(self, plan: Plan, now: float) -> Placement:
        job, endpoint = plan.job, plan.endpoint
        ahead = endpoint.backlog_s(now) * endpoint.tokens_per_s
        bookings = self.ledger.hold(plan.claims)
        endpoint.backlog_s(now)
        endpoint.room_since = None
        placement = Placement(job, plan.claims, bookings, plan.reason, now, plan.slice_tokens, ahead)
        placement.expected_cached = plan.cached
        if plan.slice_tokens is not None:
            rest = self._slices[placement] = endpoint.name, job.prompt.tokens - plan.slice_tokens
            self._line.expect(rest[0], 1, rest[1])
        return placement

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
            endpoint.backlog_s(now)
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
        if rest := self._slices.pop(placement, None):
            self._line.expect(rest[0], -1, -rest[1])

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
            if placement.prefill is not None and not job.warmed:
                share = (placement.slice_tokens or job.prompt.tokens) / job.prompt.tokens
                self.fleet.learn_capacity(endpoint, job, share * cached / prompt, share)
        self.fleet.learn_speed(endpoint, placement, work, seconds)

    def _remember(self, name: str, chain: bytes, tokens: int) -> None:
        endpoint = self.fleet.endpoints.get(name)
        if chain and endpoint and endpoint.target.caches:
            last = self.ledger.mirror.index.last_use(name, chain)
            end = last[1] * FINGERPRINT_BYTES if last else 0
            self.ledger.remember(
                CachedPrompt(name, chain, tokens, chain[max(0, end - FINGERPRINT_BYTES) : end])
            )
