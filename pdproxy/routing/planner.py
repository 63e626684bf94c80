"""From prices to claims: when a job may leave the line, as a slice or in full, and with which decode."""

import math
from collections import deque
from collections.abc import Sequence

from msgspec import Struct

from pdproxy.routing.claims import Candidate, Claim, Role
from pdproxy.routing.decode import rank_decodes
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.fleet import Fleet
from pdproxy.routing.homes import open_decodes
from pdproxy.routing.jobs import Job, Reason
from pdproxy.routing.line import Line
from pdproxy.routing.pricing import STUCK, Choice, Pricing, Quote
from pdproxy.routing.settings import RoutingSettings
from pdproxy.routing.simple import Simple

# In TTFT targets:
WINDOW = 0.25  # the work that may be sent to an endpoint ahead of time
LEAD = 0.03  # how early longer work leaves, to be tokenized before the endpoint is free
SLICE = 0.3  # the work in one slice
SLICE_FROM = 0.9  # shorter work could meet the target, which the gaps between slices would spoil

BATCH_TOKENS = 8192  # this much may always be in flight, so that engines can fill a batch
BUSY = 0.05  # other requests expected during a prefill, from which it is sliced
MAX_CANDIDATES = 4
_SHORTEST_SLICE = 1024


class Plan(Struct):
    job: Job
    endpoint: Endpoint
    """The one that computes the prompt."""
    claims: list[Claim]
    reason: Reason
    cached: int
    slice_tokens: int | None = None


class Planner:
    def __init__(self, settings: RoutingSettings, fleet: Fleet, line: Line) -> None:
        self.settings = settings
        self.fleet = fleet
        self.pins = fleet.mirror.pins
        self.pricing = Pricing(settings, fleet, line)
        self.binds_late = settings.prefill_policy == "kv_aware"
        self.overloaded = False
        self._tenants = line.tenants
        self._prefill = Simple(settings.prefill_policy)
        self._decode = Simple(settings.decode_policy)
        self._arrivals: deque[float] = deque(maxlen=16)

    def _open_to(self, job: Job) -> list[Endpoint]:
        return self.fleet.prefills(job) if job.split else self.fleet.wholes(job)

    def choose(self, job: Job, now: float) -> Choice | None:
        endpoints = self._open_to(job)
        if kept := self._tenants.kept_from_floods(len(endpoints), now):
            endpoints = sorted(endpoints, key=lambda each: each.name)  # the same on every replica
            if self._tenants.floods(job):
                return self._choose_among(job, endpoints[kept:], now)
            # A session leaves the flood's endpoints as soon as it can do so within its target.
            sheltered = None if job.warmed else self._choose_among(job, endpoints[:kept], now)
            if sheltered and self.pricing.is_safe(job, sheltered.quotes[0], now):
                return sheltered
        return self._choose_among(job, endpoints, now)

    def _choose_among(self, job: Job, endpoints: list[Endpoint], now: float) -> Choice | None:
        if not job.split:
            endpoints = [each for each in endpoints if self._has_seat(job, each)] or endpoints
        return self.pricing.choose(job, endpoints, now) if endpoints else None

    def _has_seat(self, job: Job, decode: Endpoint) -> bool:
        """Under sustained overload a bigger batch would only make every stream miss its target."""
        crowded = self.overloaded and decode.is_crowded(self.settings.tpot_target)
        return decode.fits(job.prompt.tokens) and not crowded

    def delay_s(self, endpoint: Endpoint, work: int, now: float) -> float:
        """How long until the endpoint has room for this much work.

        Short work may queue there, which fills the engine's batches. Long work would block whatever
        comes after it, so it leaves just in time.
        """
        backlog_s = endpoint.backlog_s(now)
        if endpoint.load.work + work <= BATCH_TOKENS or not endpoint.load.work:
            return 0.0
        target_s = self.settings.ttft_target
        room_s = max(LEAD * target_s, WINDOW * target_s - work / endpoint.tokens_per_s)
        if endpoint.overdue_s(now) > STUCK * target_s:
            return target_s
        return backlog_s - room_s - 2 * max(0.0, endpoint.latency_s - LEAD * target_s)

    def plan(self, job: Job, choice: Choice, now: float) -> Plan | None:
        """None if no decode endpoint has KV for the job yet."""
        best = choice.quotes[0]
        endpoint = best.endpoint
        role = endpoint.spec.role
        if role is Role.DECODE:
            if not self._has_seat(job, endpoint):
                return None
            return Plan(job, endpoint, [self._claim(job, choice.quotes, now)], choice.reason, best.cached)
        if step := self._slice_tokens(job, best, now):
            end = best.cached + step
            claim = Claim(
                role, "work", [Candidate(endpoint.name, end, step, self._ceiling(best, math.inf, now))]
            )
            return Plan(job, endpoint, [claim], choice.reason, best.cached, end)
        decode = self._decode_claim(job, endpoint, choice.hits, now)
        if decode is None:
            return None
        return Plan(job, endpoint, [self._claim(job, choice.quotes, now), decode], choice.reason, best.cached)

    def _slice_tokens(self, job: Job, quote: Quote, now: float) -> int | None:
        endpoint, target_s = quote.endpoint, self.settings.ttft_target
        spec = endpoint.spec
        if not (self.settings.slicing and job.sliceable and spec.serves_whole and spec.caches):
            return None
        if job.prompt.tokens - quote.cached < _SHORTEST_SLICE:
            return None
        step = max(
            _SHORTEST_SLICE, round(max(SLICE * target_s, 4 * endpoint.latency_s) * endpoint.tokens_per_s)
        )
        enough = 1.5 * step if job.warmed else max(2 * step, SLICE_FROM * target_s * endpoint.tokens_per_s)
        if job.prompt.tokens - quote.cached < enough or not endpoint.keeps_slices:
            return None
        return step if self._is_busy(quote, now) else None

    def note_arrival(self, now: float) -> None:
        self._arrivals.append(now)

    def _is_busy(self, quote: Quote, now: float) -> bool:
        """Whether, at the recent rate, other work is likely to want the endpoint before this is done."""
        others = len(self._arrivals) - 1
        if others <= 0:
            return False
        work_s = quote.work / quote.endpoint.tokens_per_s
        per_endpoint = others / len(self.fleet.by_role[Role.PREFILL])
        return per_endpoint * work_s >= BUSY * (now - self._arrivals[0])

    def _claim(self, job: Job, quotes: Sequence[Quote], now: float) -> Claim:
        """The best endpoint, and those of its group that could stand in for it at once."""
        first = quotes[0].endpoint
        candidates = []
        for at, quote in enumerate(quotes[:MAX_CANDIDATES]):
            endpoint = quote.endpoint
            if at and (
                not self._can_stand_in(job, endpoint, first) or self.delay_s(endpoint, quote.work, now) > 0
            ):
                break
            margin_s = quotes[at + 1].cost_s - quote.cost_s if at + 1 < len(quotes) else math.inf
            candidates.append(
                Candidate(endpoint.name, job.prompt.tokens, quote.work, self._ceiling(quote, margin_s, now))
            )
        role = first.spec.role
        return Claim(role, "work", candidates, job.session, self._pin(role, job))

    def _can_stand_in(self, job: Job, endpoint: Endpoint, first: Endpoint) -> bool:
        same_group = endpoint.spec.group == first.spec.group
        return (
            same_group
            and not self.fleet.avoid_pairs
            and not job.warmed
            and (job.split or endpoint.fits(job.prompt.tokens))
        )

    def _ceiling(self, quote: Quote, margin_s: float, now: float) -> float:
        """The booked work up to which an endpoint has room, and is within `margin_s` of its price."""
        endpoint = quote.endpoint
        spare_s = WINDOW * self.settings.ttft_target - endpoint.backlog_s(now)
        spare = max(
            0.0, spare_s * endpoint.tokens_per_s - quote.work, BATCH_TOKENS - endpoint.load.work - quote.work
        )
        return endpoint.load.work + min(spare, margin_s * endpoint.tokens_per_s + 0.1 * endpoint.load.work)

    def _pin(self, role: Role, job: Job) -> str | None:
        return None if job.session is None else self.pins.get(role, job.session)

    def _decode_claim(self, job: Job, prefill: Endpoint, hits: dict[str, int], now: float) -> Claim | None:
        partners, pin = self.fleet.partners(job, prefill), self._pin(Role.DECODE, job)
        if aware := self.settings.decode_policy == "kv_aware":
            seated = [each for each in partners if self._has_seat(job, each)]
            target_s, gap_s = self.settings.tpot_target, self.fleet.mirror.index.reuse_gap_s
            if self.settings.disaggregate == "auto" and self.binds_late and gap_s:
                seated = open_decodes(job, prefill, seated, hits, target_s, gap_s, now)
            ranked = rank_decodes(job, seated, hits, pin, target_s)
            if not ranked and not self.binds_late:
                ranked = [min(partners, key=lambda each: each.load.tokens)]
        else:
            ranked, _ = self._decode.rank(job, partners)
        if not ranked:
            return None
        candidates = _by_tokens(ranked, job.prompt.tokens, 0, capped=aware)
        if aware and ranked[0].spec.caches:
            return Claim(Role.DECODE, "tokens", candidates, job.session, pin)
        return Claim(Role.DECODE, "tokens", candidates)

    def plan_simply(self, job: Job, now: float) -> Plan | None:
        """Place a job at once by a simple prefill policy. None if no endpoint is open to it."""
        if not (endpoints := self._open_to(job)):
            return None
        role, ask = endpoints[0].spec.role, self.pricing.ask(job)
        ranked, reason = self._prefill.rank(job, endpoints)
        session, pin = (job.session, self._pin(role, job)) if self._prefill.pins else (None, None)
        if (pinned := self.fleet.endpoints.get(pin or "")) and pinned in ranked:
            stay, move = (self.pricing.quote(ask, each, now) for each in (pinned, ranked[0]))
            if self.pricing.is_safe(job, stay, now) or stay.ttft_s <= move.ttft_s:
                ranked, reason = [pinned], Reason.SESSION
        first = ranked[0]
        ranked = [each for each in ranked if each is first or self._can_stand_in(job, each, first)]
        quote = self.pricing.quote(ask, first, now)
        claims = [Claim(role, "tokens", _by_tokens(ranked, job.prompt.tokens, quote.work), session, pin)]
        if job.split and (decode := self._decode_claim(job, first, ask.hits, now)):
            claims.append(decode)
        return Plan(job, first, claims, reason, quote.cached)


def _by_tokens(
    ranked: Sequence[Endpoint], tokens: int, work: int, *, capped: bool = False
) -> list[Candidate]:
    """An endpoint will do while it holds no more than the runner-up and, if `capped`, is not full."""
    candidates = []
    level = ranked[1].load.tokens * 1.05 if len(ranked) > 1 else math.inf
    for endpoint in ranked[:MAX_CANDIDATES]:
        ceiling = level
        if capped and (capacity := endpoint.spec.capacity_tokens):
            ceiling = min(ceiling, capacity - tokens)
        if endpoint is ranked[0]:
            ceiling = max(ceiling, endpoint.load.tokens)
        candidates.append(Candidate(endpoint.name, tokens, work, ceiling))
    return candidates
