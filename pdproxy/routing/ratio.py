"""Whether a server should change role, judged by how busy each role has lately been."""

from statistics import fmean

from pdproxy.routing import tuning
from pdproxy.routing.claims import DECODE, PREFILL, Role
from pdproxy.routing.overview import saturation
from pdproxy.routing.scheduler import Scheduler

_SAMPLES = 24
"""The figures follow about this many samples, and nothing is advised before as many were taken."""


class Ratio:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._samples = 0
        self._used = dict.fromkeys(Role, 0.0)
        """The share of each role's capacity that is in use."""
        self._full = dict.fromkeys(Role, 0.0)
        """The share of the time in which each role is saturated."""

    def sample(self, now: float) -> None:
        """Call it about once in each TTFT target."""
        by_role = self._scheduler.fleet.by_role
        if not all(by_role.values()):
            self._samples = 0
            return
        ratios = saturation(self._scheduler, now)
        # Prefill's saturation is a backlog, which says little about how much of its time is free.
        used = ratios | {PREFILL: fmean(each.load.work > each.flex.work for each in by_role[PREFILL])}
        self._samples += 1
        weight = 1 / min(self._samples, _SAMPLES)
        for role in Role:
            self._used[role] += weight * (used[role] - self._used[role])
            self._full[role] += weight * ((ratios[role] >= 1) - self._full[role])

    def advice(self, now: float) -> tuple[Role, list[str]] | None:
        """A role that is mostly full, and the endpoints of a server of the other that it could have."""
        for full, other in ((PREFILL, DECODE), (DECODE, PREFILL)):
            endpoints = self._scheduler.fleet.by_role[other]
            if self._samples < _SAMPLES or self._full[full] < 0.5 or not endpoints:
                continue
            ranks = min(endpoints, key=lambda each: each.cache.live_tokens(now) + each.load.tokens).ranks
            if self._used[other] * len(endpoints) < tuning.AT_EASE * (len(endpoints) - len(ranks)):
                return full, [each.name for each in ranks]
        return None
