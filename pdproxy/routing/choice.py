"""Where a prompt is computed: where its conversation is cached if that is safe, else where it costs least."""

from itertools import chain, islice

from msgspec import Struct

from pdproxy.routing.costs import WORK_PRICE, CostModel, Demand, Estimate
from pdproxy.routing.decode import AT_EASE, Seats
from pdproxy.routing.decode_affinity import has_spare_cache, stays_on_prefill
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.fleet import SHORTLIST, Members
from pdproxy.routing.index import Match
from pdproxy.routing.jobs import Job, Reason
from pdproxy.routing.learning import Learning
from pdproxy.routing.queue import Queue

AT_RISK = 0.6
"""The predicted TTFT, in TTFT targets, from which a session may leave its endpoint."""

HANDOVER_COST = 0.02  # what a second leg costs, as a share of the time to compute the whole prompt
MOST_BEHIND = 0.05  # the work, in TTFT targets, that a prefill endpoint with spare cache may fall behind by
STALL_TOKENS = 40  # a prefill on a decode endpoint may stall its streams for this many times `tpot_target`


class Choice(Struct, gc=False):
    job: Job
    estimates: list[Estimate]
    """Best first."""
    reason: Reason
    match: Match
    pin: str | None = None
    can_stay: bool = True
    """The pinned endpoint may serve the job."""

    def prefer(self, estimates: list[Estimate]) -> None:
        """Keep only these of the estimates, if there are any."""
        if estimates and estimates[0] is not self.estimates[0]:
            self.reason = _reason(self.job, estimates[0], self.estimates, self.pin, self.can_stay)
        self.estimates = estimates or self.estimates


class Chooser:
    def __init__(self, learning: Learning, queue: Queue, seats: Seats) -> None:
        self.costs = CostModel(learning, queue)
        self._settings = learning.settings
        self._fleet = learning.fleet
        self._learning = learning
        self._queue = queue
        self._seats = seats

    def choose(self, job: Job, match: Match, now: float) -> Choice | None:
        """None if no endpoint may serve the job."""
        if not (members := self._fleet.computing_for(job)).all:
            return None
        tenants = self._queue.tenants
        if kept := tenants.kept_from_floods(len(members.all), now):
            if tenants.floods(job):
                return self._choose_among(job, match, Members(members.all[kept:]), now)
            # A session leaves the flooded endpoints as soon as it can do so within its target.
            sheltered = (
                None if job.warmed else self._choose_among(job, match, Members(members.all[:kept]), now)
            )
            if sheltered and self.is_safe(job, sheltered.estimates[0], now):
                return sheltered
        return self._choose_among(job, match, members, now)

    def is_safe(self, job: Job, estimate: Estimate, now: float) -> bool:
        """Whether a job can be computed there without putting its target at risk."""
        return job.waited_s(now) + estimate.ttft_s <= AT_RISK * self._settings.ttft_target

    def _choose_among(self, job: Job, match: Match, members: Members, now: float) -> Choice:
        role = members.all[0].spec.role
        pin = None if job.session is None else self._fleet.mirror.pins.get(role, job.session)
        pinned = members.by_name.get(job.warmed[0] if job.warmed else pin or "")
        if len(members.all) == 1:
            pinned = members.all[0]
        elif pinned and not job.split and not self._seats.has_seat(job, pinned):
            pinned = None
        stay = self.costs.estimate(self.costs.demand(job, match), pinned, now) if pinned else None
        if stay and (job.warmed or len(members.all) == 1 or self._should_stay(job, match, stay, now)):
            estimates = [stay]
        else:
            estimates = self._compare(job, match, members, pin, now)
        if job.split and self._settings.disaggregate == "auto" and not job.warmed:
            local = self._best_local(job, match, estimates[0], now)
            if local and self._beats_split(job, local, estimates[0], now):
                return Choice(job, [local], Reason.LOCAL, match)
        can_stay = pin is None or pin in members.by_name or pin in self._fleet.computing_for(job).by_name
        return Choice(
            job, estimates, _reason(job, estimates[0], estimates, pin, can_stay), match, pin, can_stay
        )

    def _should_stay(self, job: Job, match: Match, stay: Estimate, now: float) -> bool:
        """Whether a session keeps its endpoint without a look at the others."""
        if self._learning.has_store and stay.endpoint.load.work:
            return False  # Any endpoint can load its prefix.
        # Sub-agents share a session but not a prompt, so another endpoint may hold more of this one.
        elsewhere = job.prompt.tokens_in(match.known_blocks) - stay.cached
        return elsewhere < max(1024, stay.work / 2) and self.is_safe(job, stay, now)

    def _compare(
        self, job: Job, match: Match, members: Members, pin: str | None, now: float
    ) -> list[Estimate]:
        def shortlist(*, seated: bool) -> list[Endpoint]:
            named = chain([pin or ""], self._queue.emptied, match.holders(SHORTLIST))
            suits = (lambda each: self._seats.has_seat(job, each)) if seated else None
            return self._fleet.shortlist(members, named, suits)

        endpoints = shortlist(seated=not job.split) or shortlist(seated=False)
        return self.costs.compare(job, match, endpoints, now)

    def _best_local(self, job: Job, match: Match, split: Estimate, now: float) -> Estimate | None:
        """The best decode endpoint that has most of the prompt and can compute the rest without harm."""
        prompt, target_s = job.prompt, self._settings.tpot_target
        if 2 * prompt.tokens_in(match.known_blocks) <= prompt.tokens:
            return None
        wholes = self._fleet.wholes(job).by_name
        holders = filter(None, map(wholes.get, match.holders(4 * SHORTLIST) if wholes else ()))
        demand, best = Demand(job, match, split.cached), None
        for each in dict.fromkeys(islice(holders, SHORTLIST)):
            # Every rank's prefills stop the streams of all the ranks, so each rank gets a part of the time.
            allowed_s = STALL_TOKENS * target_s / len(each.ranks)
            work = prompt.tokens - prompt.tokens_in(match.blocks(each.cache)[1])
            if work >= min(prompt.tokens / 2, allowed_s * each.tokens_per_s):
                continue
            if each.tpot_s < AT_EASE * target_s and each.fits(prompt.tokens):
                estimate = self.costs.estimate(demand, each, now)
                if estimate.ttft_s <= allowed_s and (not best or estimate.cost_s < best.cost_s):
                    best = estimate
        return best

    def _beats_split(self, job: Job, local: Estimate, split: Estimate, now: float) -> bool:
        gap_s = self._learning.reuse.gap_s or 0.0
        if self.is_safe(job, split, now) and (
            stays_on_prefill(split.endpoint, local.endpoint, gap_s, now)
            or self._should_catch_up(job, split, gap_s, now)
        ):
            return False
        handover_s = HANDOVER_COST * job.prompt.tokens / split.endpoint.tokens_per_s
        return local.cost_s < split.cost_s + WORK_PRICE * handover_s

    def _should_catch_up(self, job: Job, split: Estimate, gap_s: float, now: float) -> bool:
        """Whether the prefill side, which has room for the conversation, is falling too far behind it.

        It must compute again whatever decode has computed, at the first turn that is too long for decode.
        """
        prefill = split.endpoint
        return (
            split.work > MOST_BEHIND * self._settings.ttft_target * prefill.tokens_per_s
            and 2 * split.cached > job.prompt.tokens
            and (self._learning.has_store or has_spare_cache(prefill, gap_s, now))
        )


def _reason(job: Job, best: Estimate, estimates: list[Estimate], pin: str | None, can_stay: bool) -> Reason:
    if job.warmed and job.warmed[0] == best.endpoint.name and job.reason:
        return job.reason
    if job.reason and job.avoid:
        return Reason.RETRY
    if not can_stay:
        return Reason.MOVED
    if best.endpoint.name == pin:
        return Reason.SESSION
    most, least = max(each.cached for each in estimates), min(each.cached for each in estimates)
    if best.cached > least and best.cached >= most / 2 and (pin is None or best.cached == most):
        return Reason.CACHE
    return Reason.SPILL if pin is not None or best.cached < most / 2 else Reason.LOAD
