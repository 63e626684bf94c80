"""The capacity that is spare for flex work: time that nobody else wants, and cache that nobody else needs."""

import math

from pdproxy.routing import tuning
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.learning import Learning

_SOME_REUSE = 0.2  # Where a smaller share of the prompts is sent again, a cache has nothing worth keeping.


class Spare:
    def __init__(self, learning: Learning) -> None:
        self._learning = learning
        self._keep_s = tuning.KEEP * learning.settings.ttft_target

    def has_time(self, endpoint: Endpoint, now: float) -> bool:
        """Whether flex work could be computed now without delaying other work or evicting its prompts."""
        is_wanted = endpoint.waiting(endpoint.short)[1] or endpoint.waiting(endpoint.long)[1]
        return not (is_wanted or endpoint.backlog_s(now)) and self.takes_flex(endpoint, now)

    def takes_flex(self, endpoint: Endpoint, now: float) -> bool:
        return endpoint.spec.can_skip_host or self.has_cache(endpoint, now)

    def has_cache(self, endpoint: Endpoint, now: float) -> bool:
        """Whether its cache surely holds more than all that it has used lately."""
        learning, cache = self._learning, endpoint.cache
        if learning.has_store or learning.reuse.share < _SOME_REUSE or self._has_only_flex(endpoint, now):
            return True
        known = learning.settings.cache_tokens or max(endpoint.reported_tokens, endpoint.capacity.at_least)
        size = min(known or math.inf, cache.capacity_tokens)
        return cache.tokens_used_since(now - self._keep_s) < tuning.FLEX_CACHE * size

    def live_tokens(self, endpoint: Endpoint, now: float) -> float:
        """Those that a new conversation would have to share the cache with."""
        return 0.0 if self._has_only_flex(endpoint, now) else endpoint.cache.live_tokens(now)

    def _has_only_flex(self, endpoint: Endpoint, now: float) -> bool:
        return now - endpoint.wanted_at > self._keep_s
