"""Feeds the estimators in `beliefs/` with what arriving requests and the engines' answers show."""

import math
from statistics import median_high

from pdproxy.routing.beliefs.backlog import Booked
from pdproxy.routing.beliefs.capacity import Capacity
from pdproxy.routing.beliefs.order import Order, Run, passed
from pdproxy.routing.beliefs.reuse import Reuse
from pdproxy.routing.beliefs.speed import DecodeSpeed
from pdproxy.routing.beliefs.store import SharedStore
from pdproxy.routing.claims import DECODE, PREFILL
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.fleet import Fleet
from pdproxy.routing.index import Match
from pdproxy.routing.jobs import Job, Placement, Scheduling, Sighting
from pdproxy.routing.prompts import Prompt
from pdproxy.routing.settings import RoutingSettings

# These are multiples of `ttft_target`, so 24 is 120 s by default:
_LIVE = 24.0  # the time constant over which a cached conversation stops counting as live
_LONGEST_GAP = 60.0  # a longer pause between turns counts as this long
_RETEST = 3.0  # how long a slow endpoint goes unmeasured before it is tried again; it doubles each time
_PASSING = 0.3  # how much of a long prompt's time must be left for a short one to be able to pass it

SURE = 0.9
"""The share of a learned capacity that is counted on. An unexpected miss is unsliced, and blocks others."""

_TOKENS_PER_TARGET = 50_000  # until a speed is known, this many tokens are taken to need the TTFT target
_TELLING_TOKENS = 1024  # a smaller gap between predicted and reported hits may be rounding
_LONG_TOKENS = 4096
_TOKENIZING = 25  # an engine is taken to tokenize at least this many times faster than it computes
_ALIKE = 0.75  # speeds that differ by less than this ratio are taken to be equal
_TELLING_WEIGHT = 0.25  # a sample of an endpoint's speed counts as a measurement from this weight on
_MOST_RETESTS = 5


class Learning:
    def __init__(self, settings: RoutingSettings, fleet: Fleet) -> None:
        self.settings = settings
        self.fleet = fleet
        self.reuse = Reuse()
        self.usual_tokens_per_s = _TOKENS_PER_TARGET / settings.ttft_target
        # Evidence from the whole pool stands in for an endpoint that has too little of its own.
        self._capacity = Capacity()
        self._order = Order()
        self._store = SharedStore()
        self._store_is_reported = False
        self._aged_at = -math.inf
        fleet.mirror.on_load_changed = self._load_changed_elsewhere

    @property
    def has_store(self) -> bool:
        return self.settings.shared_store or self._store_is_reported or self._store.is_seen

    def fleet_changed(self, now: float) -> None:
        self._store_is_reported = any(each.spec.has_store for each in self.fleet.computing)
        for endpoint in self.fleet.endpoints.values():
            endpoint.cache.memory_s = _LIVE * self.settings.ttft_target
            self._apply(endpoint)
        self.age(now)

    def restarted(self, endpoint: Endpoint) -> None:
        """Forget what was learned about it, since it may have come back with other flags."""
        endpoint.capacity, endpoint.order, endpoint.keeps_slices = Capacity(), Order(), True
        self._apply(endpoint)

    def arrived(self, job: Job, match: Match, now: float) -> None:
        prompt = job.prompt
        shared = prompt.tokens_in(match.shared_blocks())
        reused = prompt.tokens_in(match.known_blocks) - shared
        gap_s = min(now - match.used_at(), _LONGEST_GAP * self.settings.ttft_target) if reused else 0.0
        self.reuse.learn(prompt.tokens - shared, reused, max(0.0, gap_s))

    def age(self, now: float) -> None:
        """Doubt the figures that keep traffic away from an endpoint, since only traffic can correct them."""
        target_s = self.settings.ttft_target
        if now < self._aged_at + target_s:
            return
        self._aged_at = now
        self.fleet.prune(now)
        computing = self.fleet.computing
        for endpoint in computing:
            endpoint.keeps_slices |= now - endpoint.lost_slice_at > _LONGEST_GAP * target_s
        self._age_speeds([each.ranks for each in computing if each is each.ranks[0]], now)
        for endpoint in self.fleet.by_role[DECODE]:
            if endpoint.tpot_s and not endpoint.load.requests:
                endpoint.decode_speed = DecodeSpeed()

    def _age_speeds(self, servers: list[list[Endpoint]], now: float) -> None:
        usual = self.usual_tokens_per_s
        speeds = [
            first.spec.tokens_per_s or first.prefill_speed.tokens_per_s(usual)
            for first, *_ in servers
            if first.spec.tokens_per_s or first.prefill_speed.tokens > _TELLING_TOKENS
        ]
        self.usual_tokens_per_s, fastest = median_high(speeds or [usual]), max(speeds, default=0.0)
        for ranks in servers:
            speed = ranks[0].prefill_speed
            if speed.tokens_per_s(self.usual_tokens_per_s) >= _ALIKE * fastest:
                speed.retests = speed.retests if speed.tokens < _TOKENS_PER_TARGET else 0
            elif now > speed.measured_at + _RETEST * self.settings.ttft_target * 2**speed.retests:
                speed.guess(fastest)
                speed.retests = min(_MOST_RETESTS, speed.retests + 1)
            self._apply_speed(ranks)

    def answered(
        self,
        placement: Placement,
        prompt_tokens: int | None,
        cached_tokens: int | None,
        *,
        timed: bool = True,
    ) -> None:
        """Learn from a prefill. Counts that cannot be true are ignored."""
        job, booking = placement.job, placement.bookings[0]
        endpoint = self.fleet.endpoints.get(booking.endpoint)
        if endpoint is None or placement.prefilled_at is None:
            return
        work, sent, cached = booking.work, placement.slice_tokens or job.prompt.tokens, None
        if prompt_tokens and cached_tokens is not None and 0 <= cached_tokens <= prompt_tokens:
            # The index counts in estimated tokens, so the hit is taken as a share of what was sent.
            work, cached = prompt_tokens - cached_tokens, sent * cached_tokens // prompt_tokens
            if placement.sighting is not None:
                self._learn_cache(endpoint, placement.sighting, sent, cached)
        seconds = placement.prefilled_at - placement.placed_at
        if job.warmed and job.warmed[0] == endpoint.name:
            if cached is None:  # Without a count, only the time can show that it computed everything again.
                own_s = seconds - (placement.ahead_tokens + 3 * work) / endpoint.tokens_per_s
                lost = own_s > max(self.settings.ttft_target / 2, job.warmed[1] / endpoint.tokens_per_s / 2)
            else:
                lost = cached < job.warmed[1] / 2
            endpoint.keeps_slices = not lost
            if lost:
                job.sliceable, endpoint.lost_slice_at = False, placement.prefilled_at
        elif cached:
            endpoint.keeps_slices = True
        if timed and work > 0 and seconds > 0:
            if endpoint.spec.scheduling is Scheduling.UNKNOWN:
                booked = Booked(work, job.prompt.tokens, placement.placed_at, int(placement.ahead_tokens))
                self._learn_order(endpoint, booked, placement.prefilled_at)
            self._learn_speed(endpoint, placement, work, placement.prefilled_at)

    def sighting(self, endpoint: Endpoint, prompt: Prompt, match: Match) -> Sighting | None:
        """None if the hit that the endpoint reports for this prompt would teach nothing."""
        anywhere = prompt.tokens_in(match.known_blocks)
        if anywhere < _TELLING_TOKENS or not endpoint.spec.caches:
            return None
        if endpoint.spec.role is not self.fleet.computing[0].spec.role:
            return None
        if not (last := match.last_use(endpoint.cache)):
            return Sighting(anywhere)
        span, blocks = last
        here = prompt.tokens_in(blocks)
        return Sighting(anywhere, here, min(here, span.tokens), span.used_at)

    def _learn_cache(self, endpoint: Endpoint, seen: Sighting, sent: int, cached: int) -> None:
        anywhere, here = min(seen.anywhere, sent), min(seen.here, sent)
        own = seen.own - (seen.here - here)
        if anywhere - here > 2 * _TELLING_TOKENS:
            self._store.vote(cached > (here + anywhere) / 2)
        if own < 2 * _TELLING_TOKENS:
            return
        missing = max(0, here - cached)
        was_kept, cache = missing <= max(_TELLING_TOKENS, 0.2 * own), endpoint.cache
        if was_kept and not cache.evicted and SURE * cache.tokens <= endpoint.capacity.at_least:
            return  # No prompt in this cache is deep enough for its hit to say anything new.
        depth = cache.tokens_used_since(seen.used_at) + max(0, own - missing)
        usual = self._capacity.at_most
        for capacity in (endpoint.capacity, self._capacity):
            if was_kept:
                capacity.hit(depth)
            elif depth >= _reported_tokens(endpoint) / 2:  # A shallower prompt was not lost for lack of room.
                capacity.miss(max(depth, _TELLING_TOKENS))
        for each in self.fleet.computing if self._capacity.at_most != usual else [endpoint]:
            self._apply(each)

    def _load_changed_elsewhere(self, name: str, now: float) -> None:
        """A replica that holds back its own requests learns the engine's order from the others' requests."""
        if (endpoint := self.fleet.endpoints.get(name)) and (ended := endpoint.observe(now)):
            spec = endpoint.spec
            if spec.role is PREFILL and spec.scheduling is Scheduling.UNKNOWN:
                self._learn_order(endpoint, ended, now)

    def _learn_order(self, endpoint: Endpoint, booked: Booked, done_at: float) -> None:
        sent_at, work, speed = booked.at, booked.work, endpoint.tokens_per_s
        run = Run(sent_at, sent_at + booked.tokens / _TOKENIZING / speed, done_at, work, booked.ahead_tokens)
        if work < _LONG_TOKENS:
            endpoint.short_runs.append(run)
            long = endpoint.long_run
            pairs = [(run, long)] if long and long.done_at > sent_at else []
        elif work / speed > (done_at - sent_at) / 8:  # Otherwise something else held it up.
            endpoint.long_run = run
            pairs = [(short, run) for short in endpoint.short_runs]
        else:
            return
        for short, long in pairs:
            if (verdict := passed(short, long, _PASSING * self.settings.ttft_target)) is not None:
                usual = self._order.scheduling
                endpoint.order.vote(verdict)
                self._order.vote(verdict)
                for each in self.fleet.computing if self._order.scheduling is not usual else [endpoint]:
                    self._apply(each)
                return

    def _learn_speed(self, endpoint: Endpoint, placement: Placement, work: int, done_at: float) -> None:
        ahead = placement.ahead_tokens
        if endpoint.lets_short_work_pass:  # It shared the engine with whatever else ended meanwhile.
            endpoint.observe(done_at)
            ahead = max(min(ahead, work), endpoint.done_tokens - placement.done_before)
        speed = endpoint.prefill_speed
        is_slice = placement.slice_tokens is not None and placement.job.warmed is not None
        weight = speed.learn(
            work, ahead, done_at - placement.placed_at, endpoint.tokens_per_s, is_slice=is_slice
        )
        if weight > _TELLING_WEIGHT:
            speed.measured_at = done_at
        if weight > _TELLING_WEIGHT / 100:
            self._apply_speed(endpoint.ranks)

    def _apply_speed(self, ranks: list[Endpoint]) -> None:
        """A speed near the pool's usual one is rounded to it, or noise would draw traffic to one endpoint."""
        usual = self.usual_tokens_per_s
        own = ranks[0].prefill_speed.tokens_per_s(usual)
        for each in ranks:
            each.tokens_per_s = each.spec.tokens_per_s or (
                usual if _ALIKE < own / usual < 1 / _ALIKE else own
            )

    def _apply(self, endpoint: Endpoint) -> None:
        """Decide what to believe of an endpoint. A setting comes first, then its report, then evidence."""
        settings, spec, cache = self.settings, endpoint.spec, endpoint.cache
        if settings.engine_scheduling != "auto":
            endpoint.scheduling = Scheduling(settings.engine_scheduling)
        else:
            sources = (spec.scheduling, endpoint.order.scheduling, self._order.scheduling)
            endpoint.scheduling = next((e for e in sources if e is not Scheduling.UNKNOWN), sources[0])
        endpoint.lets_short_work_pass = endpoint.scheduling in (
            Scheduling.INTERLEAVED,
            Scheduling.SHORTEST_FIRST,
        )
        cache.gpu_capacity_tokens = spec.capacity_tokens or math.inf
        if spec.role is DECODE and self.fleet.by_role[PREFILL]:
            # After a transfer, a decode engine's count of cached tokens says nothing about its own cache.
            cache.resize(_reported_tokens(endpoint) or math.inf)
        else:
            own = endpoint.capacity
            seen = max(SURE * own.at_least, min(own.at_most, self._capacity.at_most))
            cache.resize(settings.cache_tokens or max(_reported_tokens(endpoint), SURE * seen))


def _reported_tokens(endpoint: Endpoint) -> int:
    """The least that its cache holds. A host tier may only copy the GPU's, so the two are not added."""
    return max(endpoint.spec.capacity_tokens or 0, endpoint.spec.offload_tokens or 0)
