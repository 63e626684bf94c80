"""Where a prompt is computed: on its session's endpoint if that is quick, or else where it costs least."""

import math
from itertools import chain, islice
from operator import attrgetter

from msgspec import Struct

from pdproxy.routing import tuning
from pdproxy.routing.claims import DECODE
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.fleet import SHORTLIST, Members
from pdproxy.routing.floods import Floods
from pdproxy.routing.index import Match
from pdproxy.routing.jobs import Job, Reason
from pdproxy.routing.learning import Learning
from pdproxy.routing.pacing import Pacing
from pdproxy.routing.simple import Simple
from pdproxy.routing.spare import Spare

_MOST_SOURCES = 8


class Estimate(Struct, gc=False):
    endpoint: Endpoint
    cached: int
    """The tokens that are counted on. A slice starts from there."""
    work: int
    """The likely work. It is less than the rest of the prompt if that may still be cached."""
    ttft_s: float
    cost_s: float = 0.0
    source: str | None = None
    """The peer from which it would pull some of the `cached` tokens."""
    pulled: int = 0


class Choice(Struct, gc=False):
    estimates: list[Estimate]
    """Best first."""
    reason: Reason
    pins: bool = True
    """The session is to be pinned to the endpoint."""


class Chooser:
    def __init__(self, learning: Learning, pacing: Pacing, spare: Spare, floods: Floods) -> None:
        self._spare = spare
        self._pacing = pacing
        self._floods = floods
        self._settings = settings = learning.settings
        self._fleet = learning.fleet
        self._pins = learning.fleet.mirror.pins
        self._learning = learning
        self._is_auto = settings.disaggregate == "auto"
        self._simple = None if settings.prefill_policy == "kv_aware" else Simple(settings.prefill_policy)

    def choose(self, job: Job, match: Match, now: float) -> Choice | None:
        """None if no endpoint may serve the job."""
        if not (members := self._fleet.computing_for(job)).all:
            return None
        pin = self._pins.get(members.all[0].spec.role, job.session)
        if job.warmed:
            home = members.by_name.get(job.warmed[0]) or self._fleet.wholes(job).by_name.get(job.warmed[0])
        else:
            members = self._open_to(job, members, pin, now)
            home = members.by_name.get(pin or "")
        stay = self._estimate(job, match, home, now) if home else None
        if self._simple:
            choice = self._choose_simply(self._simple, job, match, members, stay, now)
        elif stay and job.warmed:
            return Choice([stay], job.reason or Reason.SESSION)
        else:
            if stay and self._should_stay(job, match, stay):
                estimates = [stay]
            else:
                estimates = self._compare(job, match, members, pin, now)
            may_be_local = job.split and self._is_auto and self._fleet.decodes_cache and not job.flex
            if may_be_local and (local := self._best_local(job, match, estimates[0], now)):
                return local
            choice = Choice(estimates, Reason.MOVED if pin and not home else _reason(estimates, pin))
        if job.reason and job.avoid:
            choice.reason = Reason.RETRY
        return choice

    def _open_to(self, job: Job, members: Members, pin: str | None, now: float) -> Members:
        """Flex work and a flood stay out of the caches that others need."""
        if job.flex:
            sample = self._fleet.shortlist(members, [pin or ""])
            return Members([each for each in sample if self._spare.takes_flex(each, now)]) or members
        if job.tenant and (kept := self._floods.kept_from(job, members.all, now)):
            return Members(members.all[kept:])
        return members

    def _choose_simply(
        self, policy: Simple, job: Job, match: Match, members: Members, stay: Estimate | None, now: float
    ) -> Choice:
        ranked, reason = policy.rank(job, members.all)
        estimates = [self._estimate(job, match, each, now) for each in ranked[:SHORTLIST]]
        for each in estimates:
            each.cost_s = each.endpoint.load.tokens / each.endpoint.tokens_per_s
        if policy.pins and stay and (self._is_quick(stay) or stay.ttft_s <= estimates[0].ttft_s):
            return Choice([stay], Reason.SESSION)
        return Choice(estimates, reason, policy.pins)

    def _is_quick(self, estimate: Estimate) -> bool:
        return estimate.ttft_s <= tuning.STAY * self._settings.ttft_target

    def _should_stay(self, job: Job, match: Match, stay: Estimate) -> bool:
        if self._learning.has_store and stay.endpoint.load.work:
            return False  # Any endpoint can load its prefix.
        # Sub-agents share a session but not a prompt, so another endpoint may hold more of this one.
        elsewhere = job.prompt.tokens_in(match.known_blocks) - stay.cached
        return elsewhere < max(1024, stay.work / 2) and self._is_quick(stay)

    def _estimate(self, job: Job, match: Match, endpoint: Endpoint, now: float) -> Estimate:
        prompt, speed, load = job.prompt, endpoint.tokens_per_s, endpoint.load
        cache = endpoint.cache
        cached, loading = prompt.tokens_in(match.held_blocks(cache)), 0.0
        likely = 0
        if job.warmed and job.warmed[0] == endpoint.name:
            cached = max(cached, job.warmed[1])
        elif cache.evicted and (last := match.last_use(cache)):
            likely = prompt.tokens_in(last[1]) if endpoint.may_hold(last[0], now) else 0
        is_decode = endpoint.spec.role is DECODE
        if uses_store := self._learning.has_store and not (is_decode and job.split):
            # A store also has what the endpoints have evicted. The prompts in flight are loaded first.
            stored = max(cached, prompt.tokens_in(match.known_blocks))
            cached, loading = stored, tuning.STORE_LOAD * (stored - cached + load.tokens)
        source, pulled = None, 0
        if endpoint.spec.pulls and job.may_pull and not uses_store:
            source, held = self._source(job, match, endpoint, max(cached, likely) + tuning.PULL_TOKENS)
            if source:
                cached, pulled, loading = held, held - cached, tuning.PULL_TOKENS
        work = max(1, prompt.tokens - max(cached, likely))
        wait_s = endpoint.backlog_s(now) + loading / speed
        if uses_store and len(endpoint.ranks) > 1:
            wait_s += _lockstep_tokens(endpoint, work) / speed
        if load.work:  # It is overdue after a surprise miss, or when it is frozen.
            overdue_s = endpoint.quiet_s(now) - 2 * load.work / speed - self._settings.ttft_target / 4
            wait_s += min(max(0.0, overdue_s), self._settings.ttft_target)
        for line in (endpoint.short, endpoint.long):
            if not (line.tokens or line.name in self._fleet.mirror.waiting_elsewhere):
                continue
            requests, tokens = endpoint.waiting(line)
            # Of two jobs, the shorter goes first and delays the other.
            delay_s = (requests + 1) * work / speed
            if line is endpoint.short and line.tenants:
                delay_s = max(delay_s, line.lead_s(line.entry(job, work, work / speed)))
            wait_s += min(delay_s, tokens / speed)
        if job.flex:
            wait_s += endpoint.waiting(endpoint.spare)[1] / speed
        if is_decode and not endpoint.has_place(prompt.tokens):
            waiting = endpoint.waiting(endpoint.short)[0] + endpoint.waiting(endpoint.long)[0]
            wait_s += (waiting + 1) * tuning.PLACE_WAIT * self._settings.ttft_target
        return Estimate(endpoint, cached, work, wait_s + work / speed, 0.0, source, pulled)

    def _source(self, job: Job, match: Match, endpoint: Endpoint, least: int) -> tuple[str | None, int]:
        """The peer that holds the most of a prompt, and how much, if that is more than `least` tokens."""
        found, fleet = None, self._fleet
        if job.prompt.tokens_in(match.known_blocks) > least:
            for name in islice(match.holders(_MOST_SOURCES), _MOST_SOURCES):
                if fleet.sources.get(name) != endpoint.spec.group or name in job.avoid:
                    continue
                if (held := job.prompt.tokens_in(match.held_blocks(fleet.mirror.index.cache(name)))) > least:
                    found, least = name, held
        return found, least

    def _compare(
        self, job: Job, match: Match, members: Members, pin: str | None, now: float
    ) -> list[Estimate]:
        prompt, has_store = job.prompt, self._learning.has_store
        endpoints = self._fleet.shortlist(members, chain([pin or ""], match.holders(SHORTLIST)))
        estimates = [self._estimate(job, match, each, now) for each in endpoints]
        if len(estimates) == 1:
            return estimates
        least = min([each.work for each in estimates])
        unshared = prompt.tokens - prompt.tokens_in(match.shared_blocks())
        lives = [self._spare.live_tokens(each, now) for each in endpoints]
        # A prompt that nobody returns to takes no lasting room, and with a store room does not matter.
        reuse = 0.0 if has_store else self._learning.reuse.share
        per_live = tuning.BALANCE_PRICE * reuse * least / max(1.0, sum(lives) / len(lives))
        for each, live in zip(estimates, lives, strict=True):
            endpoint = each.endpoint
            # Another copy of an opening that many share is no loss, since all of them gain from it.
            tokens = tuning.MOVE_PRICE * max(0, min(each.work, unshared) - least) + per_live * live
            tokens += tuning.PULL_PRICE * each.pulled + tuning.REQUEST_PRICE * endpoint.load.requests
            if endpoint.spec.role is DECODE:
                tokens += tuning.REQUEST_PRICE * endpoint.load.tokens / tuning.DECODE_REQUEST_TOKENS
            each.cost_s = (each.ttft_s + tokens / endpoint.tokens_per_s) / endpoint.weight
        return sorted(estimates, key=attrgetter("cost_s"))

    def _best_local(self, job: Job, match: Match, split: Estimate, now: float) -> Choice | None:
        """A decode endpoint that can compute the prompt sooner, and without harm to its streams.

        Usually that takes one that has most of the prompt. While prefill is overloaded, any may do.
        """
        prompt, target_s = job.prompt, self._settings.ttft_target
        is_pressed = split.ttft_s - split.work / split.endpoint.tokens_per_s > tuning.PRESSED * target_s
        is_known = 2 * prompt.tokens_in(match.known_blocks) > prompt.tokens
        if not (is_pressed or is_known):
            return None
        wholes, best, least_s = self._fleet.wholes(job), None, math.inf
        if is_pressed:
            endpoints = self._fleet.shortlist(wholes, match.holders(SHORTLIST))
        else:
            holders = filter(None, map(wholes.by_name.get, match.holders(4 * SHORTLIST) if wholes else ()))
            endpoints = list(dict.fromkeys(islice(holders, SHORTLIST)))
        lifetime_s = min(split.endpoint.cache.lifetime_s(now), tuning.LONG_ENOUGH * target_s)
        for each in endpoints:
            local = self._estimate(job, match, each, now)
            if (is_lent := 2 * local.work >= prompt.tokens) and not is_pressed:
                continue
            ttft_s = self._local_ttft_s(job, local, split, now)
            # Only the copy that is used stays fresh, so a conversation leans to the cache that keeps it.
            lean_s = (1 if each.cache.lifetime_s(now) >= lifetime_s else -1) * tuning.LEAN * target_s
            if ttft_s < min(least_s, split.ttft_s + lean_s):
                best, least_s = Choice([local], Reason.LENT if is_lent else Reason.LOCAL), ttft_s
        return best

    def _local_ttft_s(self, job: Job, local: Estimate, split: Estimate, now: float) -> float:
        """What it costs to compute a prompt on a decode endpoint. Infinite if its streams would suffer."""
        endpoint, ttft_s, tpot_target_s = local.endpoint, local.ttft_s, self._settings.tpot_target
        # Where only one of the two holds the conversation, the other would have to compute all of it.
        saved = split.work - local.work
        if 2 * abs(saved) > job.prompt.tokens:
            ttft_s -= tuning.MOVE_PRICE * saved / endpoint.tokens_per_s
        elif not (endpoint.tpot_s < tuning.AT_EASE * tpot_target_s and endpoint.has_place(job.prompt.tokens)):
            return math.inf
        if self._pacing.slice_end(job, endpoint, local.cached, now):
            return ttft_s + local.ttft_s  # It rests between slices.
        # Every rank's prefills stop the streams of all the ranks, so each rank gets a part of the time.
        longest_s = tuning.STALL_TOKENS * tpot_target_s / len(endpoint.ranks)
        return ttft_s if local.work / endpoint.tokens_per_s <= longest_s else math.inf


def _lockstep_tokens(endpoint: Endpoint, work: int) -> float:
    """The delay that comes of every step lasting as long as that of the server's busiest rank.

    With a shared store, long prompts then gather on some servers, and short ones use the others.
    """
    step = endpoint.spec.step_tokens or tuning.LOCKSTEP_TOKENS
    busiest = max([each.load.work for each in endpoint.ranks])
    if work > 2 * step:
        return tuning.GATHERING * max(0, work - busiest)
    return tuning.STEPS_WAITED * min(busiest, step)


def _reason(estimates: list[Estimate], pin: str | None) -> Reason:
    best = estimates[0]
    if best.endpoint.name == pin:
        return Reason.SESSION
    most, least = max(each.cached for each in estimates), min(each.cached for each in estimates)
    if best.cached > least and best.cached >= most / 2 and (pin is None or best.cached == most):
        return Reason.CACHE
    return Reason.SPILL if pin is not None or best.cached < most / 2 else Reason.LOAD
