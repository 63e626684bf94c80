"""When a prefill endpoint writes the answer too, because decode is full.

The other direction is part of `choice`, since there a decode endpoint is one more place to compute a prompt.
"""

import math
from collections.abc import Callable
from statistics import fmean

from pdproxy.routing import tuning
from pdproxy.routing.claims import PREFILL
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.fleet import SHORTLIST, Fleet
from pdproxy.routing.jobs import Job
from pdproxy.routing.settings import RoutingSettings


class Lending:
    """A lent stream stalls while its endpoint computes a prompt, so lending begins only when decode is full.

    It then goes on until decode would be at ease without it, since a decode that is nearly full is also slow.
    """

    def __init__(self, settings: RoutingSettings, fleet: Fleet) -> None:
        self._settings = settings
        self._fleet = fleet
        self._lent_at = -math.inf
        self.on_unproven: Callable[[str], None] = lambda endpoint: None
        """Called for an endpoint that would be lent, given evidence that it answers as decode does."""

    def lends(self, job: Job, lender: Endpoint, decode: Endpoint | None, waiting: int, now: float) -> bool:
        """`decode` has a place for the job. If it is None, the job would wait with `waiting` others."""
        tpot_target_s = self._settings.tpot_target
        is_full = decode is None or decode.tpot_s > tpot_target_s
        if not is_full and now - self._lent_at > tuning.LENDING * self._settings.ttft_target:
            return False
        decodes, prefills = self._fleet.partners(job, lender).all, self._fleet.by_role[PREFILL]
        running = max(1.0, _mean(decodes, lambda each: each.load.requests) * len(decodes))
        if decode and not is_full:
            lent = _mean(prefills, lambda each: each.lent.requests) * len(prefills)
            if decode.strain(tpot_target_s) * (1 + lent / running) < tuning.AT_EASE:
                return False
        if job.flex or lender.name in job.avoid or not self._is_allowed(lender) or not _has_room(lender, job):
            return False
        # Places come free as answers end. So the wait is to an answer's time as the number that wait is to
        # the number that run, however long the answers are.
        wait = 0.0 if decode else tuning.WAITS_SAVED * (waiting + 1) / running
        if lender.tpot_s >= (1 + wait) * (_mean(decodes, lambda each: each.tpot_s) or tpot_target_s):
            return False
        self._lent_at = now
        return True

    def _is_allowed(self, lender: Endpoint) -> bool:
        settings, spec = self._settings, lender.spec
        if settings.disaggregate != "auto" or settings.lend_prefill == "never" or not spec.serves_whole:
            return False
        if settings.lend_prefill == "always" or spec.answers_alike:
            return True
        self.on_unproven(lender.name)
        return False


def _mean(endpoints: list[Endpoint], figure: Callable[[Endpoint], float]) -> float:
    return fmean([figure(each) for each in endpoints[:: 1 + len(endpoints) // SHORTLIST]])


def _has_room(lender: Endpoint, job: Job) -> bool:
    """Part of its KV and of its batch stays free for prompts. An untried lender gets only a few requests."""
    size = lender.spec.capacity_tokens
    if size and lender.load.tokens + job.prompt.tokens > tuning.AT_EASE * size:
        return False
    most = tuning.AT_EASE * lender.batch.places if size and lender.tpot_s else tuning.TRIAL_REQUESTS
    return lender.lent.requests < most
