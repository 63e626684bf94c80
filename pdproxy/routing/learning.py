"""Keeps the beliefs about endpoints up to date with what the engines' answers show."""

import math

from pdproxy.routing import tuning
from pdproxy.routing.capacity import Capacity
from pdproxy.routing.claims import DECODE, PREFILL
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
_ALIKE = 0.75  # Speeds that differ by less than this ratio are taken to be equal.
_SPEED_KEPT = 0.8  # An endpoint's own evidence of its speed fades by this factor in each TTFT target.


class Learning:
    def __init__(self, settings: RoutingSettings, fleet: Fleet) -> None:
        self.settings = settings
        self.fleet = fleet
        self.reuse = Reuse()
        # Evidence from the whole pool stands in for an endpoint that has too little of its own.
        self._speeds = {PREFILL: Speed(), DECODE: Speed()}
        self._capacity = Capacity()
        self._store = SharedStore()
        self._store_is_reported = False
        self._aged_at = -math.inf

    @property
    def has_store(self) -> bool:
        return self.settings.shared_store or self._store_is_reported or self._store.is_seen

    def fleet_changed(self) -> None:
        self._store_is_reported = any(each.spec.has_store for each in self.fleet.computing)
        for endpoint in self.fleet.endpoints.values():
            endpoint.cache.memory_s = tuning.LIVE * self.settings.ttft_target
            self._apply_capacity(endpoint)
            self._apply_speed(endpoint)

    def restarted(self, endpoint: Endpoint) -> None:
        """Forget what was learned about it, since it may have come back with other flags."""
        endpoint.capacity, endpoint.batch, endpoint.lost_slice_at = Capacity(), Batch(), -math.inf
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
            if not endpoint.load.requests:
                endpoint.tpot_s = 0.0

    def answered(
        self, placement: Placement, prompt_tokens: int | None, cached_tokens: int | None, *, timed: bool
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
                lost = cached < job.warmed[1] / 2 - endpoint.spec.page_tokens
            if lost:
                job.sliceable, endpoint.lost_slice_at = False, placement.prefilled_at
        elif cached:
            endpoint.lost_slice_at = -math.inf
        if timed and work > 0 and not job.prompt.media:  # Fetching an image can take any time.
            for speed in (endpoint.speed, self._speeds[endpoint.spec.role]):
                speed.learn(work, placement.ahead_tokens, seconds)
            for each in endpoint.ranks:
                self._apply_speed(each)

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
        # A hybrid model keeps no state in the middle of a prompt, so a fork there misses at any depth.
        own = min(here, span.tokens) if blocks >= _SURE * span.tip.end else 0
        return Sighting(anywhere, here, own, span.used_at)

    def _learn_cache(self, endpoint: Endpoint, seen: Sighting, sent: int, cached: int) -> None:
        anywhere, here = min(seen.anywhere, sent), min(seen.here, sent)
        own = seen.own - (seen.here - here)
        # A hit ends on a page, and with speculative decoding it may end a page earlier.
        rounding = _TELLING_TOKENS + 2 * endpoint.spec.page_tokens
        if anywhere - here > 2 * rounding:
            self._store.vote(cached > (here + anywhere) / 2)
        if own < 2 * rounding:
            return
        missing = max(0, here - cached)
        was_kept, cache = missing <= max(rounding, 0.2 * own), endpoint.cache
        if was_kept and not cache.evicted and _SURE * cache.tokens <= endpoint.capacity.at_least:
            return  # No prompt in this cache is deep enough for its hit to say anything new.
        depth = cache.tokens_used_since(seen.used_at) + max(0, own - missing)
        usual = self._capacity.at_most
        for capacity in (endpoint.capacity, self._capacity):
            if was_kept:
                capacity.hit(depth)
            elif depth >= _reported_tokens(endpoint) / 2:  # A shallower prompt was not lost for lack of room.
                capacity.miss(max(depth, _TELLING_TOKENS))
        for each in self.fleet.computing if self._capacity.at_most != usual else [endpoint]:
            self._apply_capacity(each)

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
        cache, reported = endpoint.cache, _reported_tokens(endpoint)
        if endpoint.spec.role is DECODE and self.fleet.by_role[PREFILL]:
            # After a transfer, a decode engine's count of cached tokens says nothing about its own cache.
            cache.resize(reported or math.inf)
        else:
            own = endpoint.capacity
            seen = max(_SURE * own.at_least, min(own.at_most, self._capacity.at_most))
            cache.resize(self.settings.cache_tokens or max(reported, _SURE * seen))


def _reported_tokens(endpoint: Endpoint) -> int:
    """The least that its cache holds. A host tier may only copy the GPU's, so the two are not added."""
    return max(endpoint.spec.capacity_tokens or 0, endpoint.spec.offload_tokens or 0)
