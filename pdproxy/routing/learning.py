"""Keeps the beliefs about endpoints up to date with what the engines' answers show."""

import math
from collections.abc import Callable

from pdproxy.routing import tuning
from pdproxy.routing.capacity import Capacity, TenantHits
from pdproxy.routing.claims import DECODE, PREFILL, Role
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.estimators import Batch, Reuse, SharedStore, Speed
from pdproxy.routing.fleet import Fleet
from pdproxy.routing.index import Match
from pdproxy.routing.jobs import Placement, Sighting
from pdproxy.routing.prompts import Prompt
from pdproxy.routing.settings import RoutingSettings

_SURE = 0.9  # The share of a learned capacity that is counted on. An unexpected miss is not sliced.
_TOKENS_PER_TARGET = 50_000  # Until a speed is known, this many tokens are taken to need the TTFT target.
_TELLING_TOKENS = 1024  # A smaller gap between predicted and reported hits may be rounding.
_UNTIMED_TOKENS = 256  # The time of so short a prompt is mostly overhead, and says nothing of the speed.
_ALIKE = 0.75  # Speeds that differ by less than this ratio are taken to be equal.
_SPEED_KEPT = 0.8  # An endpoint's own evidence of its speed fades by this factor in each TTFT target.


class Learning:
    def __init__(self, settings: RoutingSettings, fleet: Fleet, forget_cache: Callable[[str], None]) -> None:
        self.settings = settings
        self.fleet = fleet
        self.reuse = Reuse()
        # Evidence from the whole pool stands in for an endpoint that has too little of its own.
        self._speeds = {PREFILL: Speed(), DECODE: Speed()}
        self._whole_answers = Speed()
        """Too low, since an unstreamed answer does not show where its prefill ended."""
        self._capacities = {PREFILL: Capacity(), DECODE: Capacity()}
        self._forget_cache = forget_cache
        self._store = SharedStore()
        self._store_is_reported = False
        self.has_store = settings.shared_store
        self._aged_at = -math.inf

    def measured_tokens_per_s(self, role: Role) -> float | None:
        return self._speeds[role].measured or self._speeds[PREFILL].measured or self._whole_answers.measured

    def fleet_changed(self) -> None:
        self._store_is_reported = any(each.spec.has_store for each in self.fleet.computing)
        self._apply_store()
        for endpoint in self.fleet.endpoints.values():
            endpoint.cache.memory_s = tuning.LIVE * self.settings.ttft_target
            self._apply_capacity(endpoint)
            self._apply_speed(endpoint)

    def restarted(self, endpoint: Endpoint) -> None:
        """Forget what was learned about it, since it may have come back with other flags."""
        endpoint.capacity, endpoint.tenant_hits = Capacity(), TenantHits()
        endpoint.batch, endpoint.lost_slice_at = Batch(), -math.inf
        self._apply_capacity(endpoint)

    def age(self, now: float) -> None:
        """Doubt the figures that keep traffic away from an endpoint, since only traffic can correct them."""
        if now < self._aged_at + self.settings.ttft_target:
            return
        self._aged_at = now
        self.fleet.prune(now)
        for endpoint in self.fleet.endpoints.values():
            if endpoint is endpoint.ranks[0]:
                endpoint.speed.fade(_SPEED_KEPT)
            self._apply_speed(endpoint)
            self._apply_capacity(endpoint)  # Decode's follows its load, and a large change goes in steps.
            if not (endpoint.lent if endpoint.spec.role is PREFILL else endpoint.load).requests:
                endpoint.tpot_s = 0.0

    def answered(
        self, placement: Placement, prompt_tokens: int | None, cached_tokens: int | None, *, timed: bool
    ) -> None:
        """Learn from a prefill. Counts that cannot be true are ignored."""
        job, booking = placement.job, placement.bookings[0]
        endpoint = self.fleet.endpoints.get(booking.endpoint)
        if endpoint is None or placement.prefilled_at is None:
            return
        work, sent, seen = booking.work, placement.slice_tokens or job.prompt.tokens, placement.sighting
        warmed = job.warmed[1] if job.warmed and job.warmed[0] == endpoint.name else 0
        seconds, cached = placement.prefilled_at - placement.placed_at, None
        if prompt_tokens and cached_tokens is not None and 0 <= cached_tokens <= prompt_tokens:
            # The index counts in estimated tokens, so the hit is taken as a share of what was sent.
            work, cached = prompt_tokens - cached_tokens, sent * cached_tokens // prompt_tokens
            if seen and endpoint.computes:
                self._learn_store(endpoint, seen, sent, cached)
        elif timed and not job.prompt.media:
            hoped = min(sent, seen.here if seen else warmed)
            cached = self._cached_by_time(endpoint, placement, hoped, seconds)
            work = min(work if cached is None else sent - cached, prompt_tokens or sent)
        if seen and cached is not None:
            self._learn_capacity(endpoint, seen, sent, cached, job.tenant, placement.prefilled_at)
        if cached is not None and cached < warmed / 2 - endpoint.spec.page_tokens:
            job.sliceable, endpoint.lost_slice_at = False, placement.prefilled_at
        elif cached and not warmed:
            endpoint.lost_slice_at = -math.inf
        if job.prompt.tokens <= _UNTIMED_TOKENS:
            return
        # Fetching an image or pulling a prefix can take any time.
        if timed and work > 0 and not (job.prompt.media or placement.source):
            for speed in (endpoint.speed, self._speeds[endpoint.spec.role]):
                speed.learn(work, placement.ahead_tokens, seconds)
            for each in endpoint.ranks:
                self._apply_speed(each)
        elif not timed and work > 0:
            self._whole_answers.learn(work, placement.ahead_tokens, seconds)

    def sighting(self, endpoint: Endpoint, prompt: Prompt, match: Match) -> Sighting | None:
        """None if the hit that the endpoint reports for this prompt would teach nothing."""
        if prompt.tokens < _TELLING_TOKENS or not endpoint.spec.caches:
            return None
        if (anywhere := prompt.tokens_in(match.known_blocks)) < _TELLING_TOKENS:
            return None
        if not (last := match.last_use(endpoint.cache)):
            return Sighting(anywhere)
        span, blocks = last
        here = prompt.tokens_in(blocks)
        # A hybrid model keeps no state in the middle of a prompt, so a fork there misses at any depth.
        own = min(here, span.tokens) if blocks >= _SURE * span.tip.end else 0
        return Sighting(anywhere, here, own, span.used_at)

    def _cached_by_time(
        self, endpoint: Endpoint, placement: Placement, hoped: int, seconds: float
    ) -> int | None:
        """Without a count, only the time can show whether `hoped` tokens were cached. None if it does not."""
        speed, sent = endpoint.tokens_per_s, placement.slice_tokens or placement.job.prompt.tokens
        if seconds < hoped / speed / 2:
            return hoped
        late_s = seconds - (placement.ahead_tokens + 3 * (sent - hoped)) / speed
        return 0 if hoped and late_s > max(self.settings.ttft_target, hoped / speed) / 2 else None

    def _learn_store(self, endpoint: Endpoint, seen: Sighting, sent: int, cached: int) -> None:
        anywhere, here = min(seen.anywhere, sent), min(seen.here, sent)
        if anywhere - here > 2 * _rounding(endpoint):
            self._store.vote(cached > (here + anywhere) / 2)
            self._apply_store()

    def _learn_capacity(
        self, endpoint: Endpoint, seen: Sighting, sent: int, cached: int, tenant: str, now: float
    ) -> None:
        here, rounding, role = min(seen.here, sent), _rounding(endpoint), endpoint.spec.role
        own = seen.own - (seen.here - here)
        if own < 2 * rounding:
            return
        missing = max(0, here - cached)
        was_kept, cache, hits = missing <= max(rounding, 0.2 * own), endpoint.cache, endpoint.tenant_hits
        # A hit says nothing new if no prompt in the cache is deep enough, and then its depth is not measured.
        is_news = not was_kept or cache.evicted or _SURE * cache.tokens > endpoint.capacity.at_least
        depth = (cache.tokens_used_since(seen.used_at) if is_news else 0) + max(0, own - missing)
        if was_kept:
            endpoint.flushes.hit(seen.used_at)
            hits.note(tenant, depth, now, tuning.KEEP * self.settings.ttft_target)
            if not is_news:
                return
        elif depth < endpoint.reported_tokens / 2:
            # It was not lost for lack of room. If the cache was emptied, then nothing is kept at any depth.
            is_believed = hits.believes_miss(tenant, 0, now)
            if endpoint.capacity.at_least and endpoint.flushes.missed(now, is_believed=is_believed):
                self._forget_cache(endpoint.name)
            return
        elif not hits.believes_miss(tenant, depth, now):
            return
        usual = self._capacities[role].at_most
        for capacity in (endpoint.capacity, self._capacities[role]):
            if was_kept:
                capacity.hit(depth)
            else:
                capacity.miss(max(depth, _TELLING_TOKENS))
        for each in self.fleet.by_role[role] if self._capacities[role].at_most != usual else [endpoint]:
            self._apply_capacity(each)

    def _apply_store(self) -> None:
        self.has_store = self.settings.shared_store or self._store_is_reported or self._store.is_seen

    def _apply_speed(self, endpoint: Endpoint) -> None:
        """A speed near the pool's usual one is rounded to it, or noise would draw traffic to one endpoint."""
        usual = self._speeds[PREFILL].tokens_per_s(_TOKENS_PER_TARGET / self.settings.ttft_target)
        if endpoint.spec.role is DECODE:
            usual = self._speeds[DECODE].tokens_per_s(usual)
        own = endpoint.speed.tokens_per_s(usual)
        learned = usual if _ALIKE < own / usual < 1 / _ALIKE else own
        endpoint.tokens_per_s = endpoint.spec.tokens_per_s or learned

    def _apply_capacity(self, endpoint: Endpoint) -> None:
        """A setting comes first. Otherwise the engine's report is the least that is believed."""
        cache, reported = endpoint.cache, endpoint.reported_tokens
        own, role = endpoint.capacity, endpoint.spec.role
        learned = max(
            reported, _SURE * max(_SURE * own.at_least, min(own.at_most, self._capacities[role].at_most))
        )
        if endpoint.computes:
            cache.resize(self.settings.cache_tokens or learned)
        else:
            # A miss on decode stalls its streams. So a host tier is not taken on trust, and room is left for
            # the prompts that will be transferred before the next one runs.
            size = learned if endpoint.spec.offloads else reported or math.inf
            cache.resize(max(size / 2, size - tuning.INFLOW * endpoint.load.tokens))


def _rounding(endpoint: Endpoint) -> int:
    """A hit ends on a page, and with speculative decoding it may end a page earlier."""
    return _TELLING_TOKENS + 2 * endpoint.spec.page_tokens
