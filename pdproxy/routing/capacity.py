"""How much a prefix cache holds, judged by the hits that its engine reports.

An engine that offloads KV holds several times the capacity that it reports. Believing the report would
move warm sessions away and cause the very misses that it predicts. So the report is only a lower bound,
and a cache is taken to keep everything until prompts are seen to be missing from it.

The evidence is a prompt's *depth*: how many tokens the cache has used since it last used that prompt.
A hit shows that the capacity is at least that depth, and a miss that it is at most that depth.
"""

import math

_MISSES_KEPT = 8
_SLACK = 0.9  # depths are estimates, so two of them contradict each other only beyond this ratio


class Capacity:
    """The evidence about one cache, or about several of one kind. Depths may be in any one unit."""

    def __init__(self) -> None:
        self.at_least = 0.0
        """The deepest hit. Misses that contradict it wear it down, in case the cache has shrunk."""
        self.at_most = math.inf
        self._misses: list[float] = []
        self._surprise: float | None = None

    def hit(self, depth: float) -> None:
        if _SLACK * depth > self.at_most:
            # One hit beyond the limit proves little: another prompt may have kept the same blocks cached.
            earlier, self._surprise = self._surprise, depth
            if earlier is None:
                return
            depth, self._surprise = min(earlier, depth), None
        self.at_least = max(self.at_least, depth)
        if self._misses and self._misses[0] < _SLACK * depth:
            self._keep([miss for miss in self._misses if miss >= _SLACK * depth])

    def miss(self, depth: float) -> None:
        if self._surprise is not None and depth < self._surprise:
            self._surprise = None
        if depth < _SLACK * self.at_least:
            self.at_least *= _SLACK
        else:
            self._keep(sorted([*self._misses, depth]))

    def _keep(self, misses: list[float]) -> None:
        self._misses = misses[:_MISSES_KEPT]
        # One miss proves little: a chat template may have rewritten the prompt's history.
        self.at_most = max(misses[1], _SLACK * self.at_least) if len(misses) > 1 else math.inf


class TenantHits:
    """Each tenant's deepest recent hit in one cache. They decide whose misses count as evidence.

    A tenant can make its own prompts miss. So a miss that another tenant's hit contradicts counts only if the
    last such miss was a different tenant's.
    """

    def __init__(self) -> None:
        self._deepest: dict[str, tuple[float, float]] = {}
        """By tenant: the depth, and until when it counts."""
        self._last_doubted: str | None = None

    def note(self, tenant: str, depth: float, now: float, lasts_s: float) -> None:
        deepest, until = self._deepest.get(tenant, (0.0, now))
        if depth >= deepest or now >= until:
            self._deepest[tenant] = depth, now + lasts_s

    def believes_miss(self, tenant: str, depth: float, now: float) -> bool:
        others = (hit for name, hit in self._deepest.items() if name != tenant)
        if not any(depth < _SLACK * deepest and now < until for deepest, until in others):
            return True
        before, self._last_doubted = self._last_doubted, tenant
        return before not in (None, tenant)
