"""One workload on one fleet: finds the best rival and its knee, and measures any policy there."""

from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from pdsim.model.goodput import find_goodput, score
from pdsim.model.runs import Runs
from pdsim.model.scenario import Scenario
from pdsim.workloads import Workload

SEEDS = (1, 2, 3)
Figures = dict[str, float]


@dataclass
class Comparison:
    runs: Runs
    workload: Workload
    scenario: Scenario
    start: float
    """A load near the knee."""

    def at(self, policy: str, load: float, seeds=SEEDS, **changes) -> Figures:
        """The mean over the seeds of each figure, but the sum of the lost requests."""
        load = max(1, round(load)) if self.workload.closed else float(f"{load:.3g}")
        scenario = replace(self.scenario, **changes)
        found = [self.runs.get(self.workload, load, policy, scenario, seed).summary for seed in seeds]
        means = {name: fmean(summary[name] for summary in found) for name in found[0]}
        return means | {"load": load, "lost": sum(summary["lost"] for summary in found)}

    def best_rival(self, load: float, seeds=SEEDS, **changes) -> tuple[str, Figures]:
        """By the first seed: of the rivals within 1% of the most requests a second, the least mean TTFT."""
        found = {rival: self.at(rival, load, seeds[:1], **changes) for rival in self._rivals(changes)}
        most = max(figures["served_per_s"] for figures in found.values())
        leaders = [rival for rival, figures in found.items() if figures["served_per_s"] >= 0.99 * most]
        best = min(leaders, key=lambda rival: found[rival]["ttft_mean_s"])
        return best, self.at(best, load, seeds, **changes)

    def _rivals(self, changes) -> tuple[str, ...]:
        """Those that lead in the table of every rival."""
        if self.scenario.store_tokens or not self.workload.closed:
            return "lmetric", "dynamo", "least-tokens", "llm-d-agentic"
        if not changes.get("sessions", True):
            return "cache-aware", "llm-d", "llm-d-agentic"
        return "sticky", "dynamo-affinity", "cache-aware", "llm-d-agentic"

    @cached_property
    def knee(self) -> float:
        """The best rival's goodput, with the first seed."""
        rival, _ = self.best_rival(self.start, SEEDS[:1])
        closed = self.workload.closed
        return find_goodput(lambda load: score(self.at(rival, load, SEEDS[:1])), self.start, whole=closed)
