"""One workload on one fleet: finds the best rival, and measures it and pdproxy."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from pdsim.model.goodput import find_goodput
from pdsim.model.rivals import RIVALS
from pdsim.model.runs import Runs
from pdsim.model.scenario import Scenario
from pdsim.model.simulation import PDPROXY
from pdsim.model.study import Result
from pdsim.workloads import Workload

SEEDS = (1, 2, 3)
_NEED_SESSIONS = ("session-hash", "sticky", "dynamo-affinity")
Figures = dict[str, float]


class Entrant(NamedTuple):
    policy: str
    always: bool = False
    """It splits every request, although the fleet's setting is `auto`."""

    def __str__(self) -> str:
        return self.policy


OURS = Entrant(PDPROXY)


def at_goodput(result: Result) -> Figures:
    """Each figure, interpolated as the goodput itself is."""
    loads, goodput = sorted(result.by_load), result.goodput
    if not loads:
        return defaultdict(lambda: math.nan)
    low = max((load for load in loads if load <= goodput), default=loads[0])
    high = min((load for load in loads if load >= goodput), default=loads[-1])
    if low == high:
        return result.by_load[low]
    share, above = (goodput - low) / (high - low), result.by_load[high]
    return {name: (1 - share) * value + share * above[name] for name, value in result.by_load[low].items()}


@dataclass
class Comparison:
    runs: Runs
    workload: Workload
    scenario: Scenario
    start: float
    """A load near the best rival's goodput. The rivals are ranked there."""
    seeds: tuple[int, ...] = SEEDS
    rivals_only: bool = False
    """pdproxy's figures are left out, so that the rivals' runs can be made ahead of time."""

    def at(self, entrant: Entrant, load: float, seeds=None, **changes) -> Figures:
        """The mean over the seeds of each figure."""
        if entrant == OURS and self.rivals_only:
            return defaultdict(lambda: math.nan)
        summaries = [self.run(entrant, load, seed, **changes).summary for seed in seeds or self.seeds]
        return {name: fmean(summary[name] for summary in summaries) for name in summaries[0]}

    def run(self, entrant: Entrant, load: float, seed: int, **changes):
        scenario = replace(self.scenario, **changes)
        if entrant.policy != PDPROXY:  # None of this concerns a rival, so its runs can be used again.
            reports = {
                name: getattr(self.scenario, name)
                for name in ("reports_capacity", "reports_settings", "reports_cached")
            }
            scenario = replace(scenario, replicas=1, routing={}, **reports)
        if entrant.always:
            scenario = replace(scenario, disaggregate="always")
        return self.runs.get(self.workload, self.rounded(load), entrant.policy, scenario, seed)

    def rounded(self, load: float) -> float:
        return max(1, round(load)) if self.workload.closed else float(f"{load:.3g}")

    def search(self, entrant: Entrant, start: float, **changes) -> Result:
        result = Result(entrant.policy)

        def attainment_at(load: float) -> float:
            result.by_load[load] = self.at(entrant, load, **changes)
            return result.by_load[load]["attainment"]

        skipped = entrant == OURS and self.rivals_only
        result.goodput = start if skipped else find_goodput(attainment_at, start, whole=self.workload.closed)
        return result

    @cached_property
    def entrants(self) -> list[Entrant]:
        """Where decode could serve a request whole, each rival enters both with Dynamo's rule and without."""
        scenario = self.scenario
        may_skip = (
            scenario.disaggregate == "auto" and scenario.engine == "vllm" and scenario.decodes[0].prefix_cache
        )
        return [
            Entrant(name, always) for name in RIVALS for always in ((False, True) if may_skip else (False,))
        ]

    def ranked(self, entrants: list[Entrant], load: float, **changes) -> list[Entrant]:
        """Best first, by one seed."""
        return sorted(
            entrants, key=lambda each: -self.at(each, load, self.seeds[:1], **changes)["attainment"]
        )

    @cached_property
    def ranking(self) -> list[Entrant]:
        return self.ranked(self.entrants, self.start)

    @cached_property
    def best_rival(self) -> tuple[Entrant, Result]:
        """The higher goodput of the two rivals that do best near it."""
        near = self.search(self.ranking[0], self.start).goodput or self.start
        near = self.start if abs(near / self.start - 1) < 0.15 else near
        found = {each: self.search(each, near) for each in self.ranked(self.ranking[:4], near)[:2]}
        return max(found.items(), key=lambda pair: pair[1].goodput)

    @property
    def rival_goodput(self) -> float:
        return self.best_rival[1].goodput

    @cached_property
    def ours(self) -> Result:
        return self.search(OURS, 1.15 * self.rival_goodput)

    def best_rival_at(self, load: float, seeds=None, **changes) -> tuple[Entrant, Figures]:
        """Of the leading rivals, the one with the most requests in target at this load.

        They are ranked with one seed. The first is then compared, over all seeds, with the best by goodput.
        """
        sessions = changes.get("sessions", True) and self.workload.closed
        able = [each for each in self.ranking if sessions or each.policy not in _NEED_SESSIONS]
        best = self.ranked(list(dict.fromkeys([self.best_rival[0], *able[:3]])), load, **changes)[0]
        found = {each: self.at(each, load, seeds, **changes) for each in (best, self.best_rival[0])}
        return max(found.items(), key=lambda pair: pair[1]["attainment"])
