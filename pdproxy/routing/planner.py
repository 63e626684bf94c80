"""From a choice to claims on the ledger: a slice or the whole prompt, with which decode endpoint.

Another replica may book the same endpoint first. So a claim names a few candidates, each with the load up
to which it is still the right one.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import chain

from msgspec import Struct

from pdproxy.routing.choice import Choice, Chooser
from pdproxy.routing.claims import DECODE, PREFILL, Candidate, Claim, Role
from pdproxy.routing.costs import Estimate
from pdproxy.routing.decode import Seats, rank_decodes
from pdproxy.routing.decode_affinity import open_decodes
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.fleet import SHORTLIST
from pdproxy.routing.index import Match
from pdproxy.routing.jobs import Job, Reason, Slicing
from pdproxy.routing.learning import Learning
from pdproxy.routing.pacing import Pacing
from pdproxy.routing.simple import Simple

MAX_CANDIDATES = 4


class Plan(Struct, gc=False):
    job: Job
    endpoint: Endpoint
    """The one that computes the prompt."""
    claims: list[Claim]
    reason: Reason
    cached: int
    match: Match
    slice_tokens: int | None = None


class Planner:
    def __init__(self, learning: Learning, chooser: Chooser, pacing: Pacing, seats: Seats) -> None:
        self._settings = settings = learning.settings
        self._fleet = learning.fleet
        self._reuse = learning.reuse
        self._chooser = chooser
        self._pacing = pacing
        self._seats = seats
        self._prefill = Simple(settings.prefill_policy)
        self._decode = Simple(settings.decode_policy)

    def plan(self, job: Job, choice: Choice, now: float) -> Plan | None:
        """None if no decode endpoint has room for the job yet."""
        best = choice.estimates[0]
        endpoint = best.endpoint
        plan = Plan(job, endpoint, [], choice.reason, best.cached, choice.match)
        if endpoint.spec.role is DECODE:
            plan.claims = [self._claim(job, choice.estimates, now)]
            return plan if self._seats.has_seat(job, endpoint) else None
        if end := self._pacing.slice_end(job, best, now):
            work = max(1, end - best.cached)
            ceiling = endpoint.load.work + self._pacing.spare_tokens(endpoint, best.work, now)
            plan.claims = [Claim(PREFILL, "work", [Candidate(endpoint.name, end, work, ceiling)])]
            plan.slice_tokens = end
            if endpoint.spec.slicing is Slicing.PREFILL_ONLY:
                return plan
        else:
            plan.claims = [self._claim(job, choice.estimates, now)]
        if not (decode := self._decode_claim(job, endpoint, choice.match, end or job.prompt.tokens, now)):
            return None
        plan.claims.append(decode)
        return plan

    def plan_simply(self, job: Job, match: Match, now: float) -> Plan | None:
        """Place a job at once by a simple prefill policy. None if no endpoint may serve it."""
        if not (endpoints := self._fleet.computing_for(job).all):
            return None
        role, costs = endpoints[0].spec.role, self._chooser.costs
        demand = costs.demand(job, match)
        ranked, reason = self._prefill.rank(job, endpoints)
        session, pin = (job.session, self._pin(role, job)) if self._prefill.pins else (None, None)
        if (pinned := self._fleet.endpoints.get(pin or "")) and pinned in ranked:
            stay, move = (costs.estimate(demand, each, now) for each in (pinned, ranked[0]))
            if self._chooser.is_safe(job, stay, now) or stay.ttft_s <= move.ttft_s:
                ranked, reason = [pinned], Reason.SESSION
        first = ranked[0]
        ranked = [each for each in ranked if each is first or self._can_stand_in(job, each, first)]
        estimate, tokens = costs.estimate(demand, first, now), job.prompt.tokens
        claims = [Claim(role, "tokens", _by_tokens(ranked, tokens, estimate.work), session, pin)]
        if job.split and (decode := self._decode_claim(job, first, match, tokens, now)):
            claims.append(decode)
        reason = Reason.RETRY if job.reason and job.avoid else reason
        return Plan(job, first, claims, reason, estimate.cached, match)

    def _claim(self, job: Job, estimates: Sequence[Estimate], now: float) -> Claim:
        """The best endpoint, and those of its group that could stand in for it at once."""
        first, pacing, candidates = estimates[0].endpoint, self._pacing, []
        for at, estimate in enumerate(estimates[:MAX_CANDIDATES]):
            endpoint, work = estimate.endpoint, estimate.work
            if at and not (
                self._can_stand_in(job, endpoint, first)
                and pacing.delay_s(job, endpoint, work, now) <= 0
                and pacing.slice_end(job, estimate, now) is None
            ):
                break
            margin_s = estimates[at + 1].cost_s - estimate.cost_s if at + 1 < len(estimates) else math.inf
            still_best = margin_s * endpoint.tokens_per_s + 0.1 * endpoint.load.work
            ceiling = endpoint.load.work + min(pacing.spare_tokens(endpoint, work, now), still_best)
            candidates.append(Candidate(endpoint.name, job.prompt.tokens, work, ceiling))
        role = first.spec.role
        return Claim(role, "work", candidates, job.session, self._pin(role, job))

    def _can_stand_in(self, job: Job, endpoint: Endpoint, first: Endpoint) -> bool:
        return (
            endpoint.spec.group == first.spec.group
            and not self._fleet.avoid_pairs
            and not job.warmed
            and (job.split or endpoint.fits(job.prompt.tokens))
        )

    def _pin(self, role: Role, job: Job) -> str | None:
        return None if job.session is None else self._fleet.mirror.pins.get(role, job.session)

    def _decode_claim(
        self, job: Job, prefill: Endpoint, match: Match, tokens: int, now: float
    ) -> Claim | None:
        settings, partners = self._settings, self._fleet.partners(job, prefill)
        if not partners.all:
            return None
        if settings.decode_policy != "kv_aware":
            return Claim(DECODE, "tokens", _by_tokens(self._decode.rank(job, partners.all)[0], tokens, 0))
        pin, waits = self._pin(DECODE, job), settings.prefill_policy == "kv_aware"
        named = chain([pin or ""], match.holders(SHORTLIST))
        seated = self._fleet.shortlist(partners, named, partial(self._seats.has_seat, job))
        if len(seated) > 1 and settings.disaggregate == "auto" and waits and (gap_s := self._reuse.gap_s):
            seated = open_decodes(job, prefill, seated, match, settings.tpot_target, gap_s, now)
        ranked = rank_decodes(job, seated, match, pin, settings.tpot_target)
        if not ranked and waits:
            return None
        ranked = ranked or [min(partners.all, key=lambda each: each.load.tokens)]
        candidates = _by_tokens(ranked, tokens, 0, capped=True)
        if ranked[0].spec.caches:
            return Claim(DECODE, "tokens", candidates, job.session, pin)
        return Claim(DECODE, "tokens", candidates)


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
