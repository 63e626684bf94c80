"""From a choice to claims on the ledger.

Another replica may book the same endpoint first. So a claim names a few candidates, each with the load up
to which it is still the right one.
"""

import math
from functools import partial
from itertools import chain

from pdproxy.routing import tuning
from pdproxy.routing.choice import Choice
from pdproxy.routing.claims import DECODE, Candidate, Claim
from pdproxy.routing.decode import rank_decodes
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.fleet import SHORTLIST, Fleet
from pdproxy.routing.index import Match
from pdproxy.routing.jobs import Job
from pdproxy.routing.pacing import Pacing
from pdproxy.routing.settings import RoutingSettings
from pdproxy.routing.simple import Simple

_MAX_CANDIDATES = 4


class Planner:
    def __init__(self, settings: RoutingSettings, fleet: Fleet, pacing: Pacing) -> None:
        self._settings = settings
        self._fleet = fleet
        self._pins = fleet.mirror.pins
        self._pacing = pacing
        self._queues = settings.prefill_policy == "kv_aware"
        self._simple = None if settings.decode_policy == "kv_aware" else Simple(settings.decode_policy)

    def prompt_claim(self, job: Job, choice: Choice, slice_end: int | None, now: float) -> Claim:
        """The best endpoint, and those that could stand in for it at once."""
        estimates, pacing, candidates = choice.estimates, self._pacing, []
        first = estimates[0].endpoint
        tokens = first.spec.booked(slice_end or job.prompt.tokens)
        is_fixed = slice_end or job.flex or estimates[0].source
        for at, estimate in enumerate(estimates[: 1 if is_fixed else _MAX_CANDIDATES]):
            endpoint, load, is_long = estimate.endpoint, estimate.endpoint.load, False
            margin_s = estimates[at + 1].cost_s - estimate.cost_s if at + 1 < len(estimates) else math.inf
            spare = max(0.0, margin_s) * endpoint.tokens_per_s + 0.1 * load.work
            if self._queues:
                is_long = pacing.is_long(endpoint, estimate.work)
                spare = min(spare, pacing.spare_tokens(endpoint, now, is_long=is_long))
            if at and (
                spare < 0
                or estimate.source
                or (is_long and job.sliceable)
                or not self._can_stand_in(job, endpoint, first)
            ):
                break
            ceiling = (load.work if self._queues else load.tokens) + max(0.0, spare)
            candidates.append(Candidate(endpoint.name, tokens, max(1, tokens - estimate.cached), ceiling))
        role, session = first.spec.role, job.session if choice.pins else None
        pin = self._pins.get(role, session)
        return Claim(role, "work" if self._queues else "tokens", candidates, session, pin)

    def _can_stand_in(self, job: Job, endpoint: Endpoint, first: Endpoint) -> bool:
        return (
            endpoint.spec.group == first.spec.group
            and not self._fleet.avoid_pairs
            and (job.split or endpoint.has_place(job.prompt.tokens))
        )

    def has_place(self, job: Job, tokens: int, endpoint: Endpoint) -> bool:
        """Flex work leaves room for what may come, since an answer cannot be taken back once it has begun."""
        if not job.flex or not endpoint.load.requests:
            return endpoint.has_place(tokens)
        strain = endpoint.strain(self._settings.tpot_target, tokens)
        batch = (endpoint.load.requests + 1) / endpoint.batch.places
        return max(strain, batch) < tuning.AT_EASE and not endpoint.engine_queue

    def decode_claim(
        self, job: Job, prefill: Endpoint, match: Match, tokens: int, *, waits: bool
    ) -> Claim | None:
        """None if the job `waits`, and no decode endpoint has a place for it."""
        partners, pin = self._fleet.partners(job, prefill), self._pins.get(DECODE, job.session)
        tokens = prefill.spec.booked(tokens)
        if self._simple:
            return Claim(DECODE, "tokens", _by_tokens(self._simple.rank(job, partners.all)[0], tokens))
        named = chain([pin or ""], match.holders(SHORTLIST))
        roomy = self._fleet.shortlist(partners, named, partial(self.has_place, job, tokens))
        if not roomy and waits:
            return None
        ranked = rank_decodes(job, roomy or partners.all, match, pin, self._settings.tpot_target)
        if ranked[0].spec.caches:
            return Claim(DECODE, "tokens", _by_tokens(ranked, tokens), job.session, pin)
        return Claim(DECODE, "tokens", _by_tokens(ranked, tokens))


def _by_tokens(ranked: list[Endpoint], tokens: int) -> list[Candidate]:
    """An endpoint will do while it holds no more than the runner-up, and has KV to spare."""
    candidates: list[Candidate] = []
    level = ranked[1].load.tokens * 1.05 if len(ranked) > 1 else math.inf
    for endpoint in ranked[:_MAX_CANDIDATES]:
        booked = endpoint.load.tokens
        ceiling = min(level, booked + endpoint.spare_kv_tokens() - tokens)
        candidates.append(
            Candidate(endpoint.name, tokens, 0, ceiling if candidates else max(ceiling, booked))
        )
    return candidates
