"""Apply one endpoint's losses to the prefix index, without harm to the prompts that it still holds.

A *loss* says that a prompt was evicted from some block on. That block is an estimate, and the index drops
everything after it. An estimate that is one block too early could fall in a shared system prompt, and drop
every conversation. So only the part of the chain that no newer prompt has used is ever dropped.
"""

import math
from bisect import bisect_left

from pdproxy.fleet.kv_events.blocks import Loss
from pdproxy.routing.cache import Span
from pdproxy.routing.index import PrefixIndex
from pdproxy.routing.prompts import FINGERPRINT_BYTES


class IndexEditor:
    def __init__(self, index: PrefixIndex, endpoint: str) -> None:
        self._index = index
        self._endpoint = endpoint
        self._evicting_up_to = -math.inf
        """The last use of the newest prompt that was seen to lose blocks. Engines evict the oldest first."""

    def forget(self) -> None:
        self._index.forget(self._endpoint)

    def apply(self, loss: Loss) -> bool:
        """True if the index held more of the prompt than the engine does, and was corrected."""
        found = self._index.last_use(self._endpoint, loss.chain)
        if found is None:
            return False
        span, held = found
        if span.tip.end == held == len(loss.chain) // FINGERPRINT_BYTES:  # no later turn has extended it
            self._evicting_up_to = max(self._evicting_up_to, span.used_at)
        if held <= loss.kept or span.used_at > self._evicting_up_to:
            return False
        cuts = [loss.chain[: blocks * FINGERPRINT_BYTES] for blocks in range(loss.kept + 1, held + 1)]
        first_of_its_own = bisect_left(cuts, True, key=lambda cut: self._last_user(cut) is span)
        self._index.evict(self._endpoint, cuts[first_of_its_own])
        return True

    def _last_user(self, chain: bytes) -> Span | None:
        found = self._index.last_use(self._endpoint, chain)
        return found[0] if found else None
