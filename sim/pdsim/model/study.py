"""Runs of one workload on one fleet, averaged over seeds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from pdsim.model.goodput import find_goodput, score
from pdsim.model.runs import Runs
from pdsim.model.scenario import Scenario
from pdsim.workloads import Workload, WorkloadError


@dataclass
class Result:
    policy: str
    by_load: dict[float, dict[str, float]] = field(default_factory=dict)
    """The mean of each figure of `Outcome.summary`."""
    ttfts_s: list[float] = field(default_factory=list)
    """The quantiles of all seeds, at the load that was asked for."""
    goodput: float | None = None


@dataclass(frozen=True)
class Study:
    workload: Workload
    scenario: Scenario
    seeds: Sequence[int]
    on_run: Callable[[str], None] = lambda _: None
    runs: Runs = field(default_factory=Runs)

    def measure(self, policy: str, load: float, *, search: bool) -> Result:
        result = Result(policy)
        result.by_load[load], result.ttfts_s = self._run(policy, load)

        def attainment_at(other: float) -> float:
            if other not in result.by_load:
                result.by_load[other], _ = self._run(policy, other)
            return score(result.by_load[other])

        if not result.ttfts_s:
            raise WorkloadError("no request arrived after the warm-up; raise --load or --duration")
        if search:
            result.goodput = find_goodput(attainment_at, load, whole=self.workload.closed)
        return result

    def _run(self, policy: str, load: float) -> tuple[dict[str, float], list[float]]:
        summaries, ttfts = [], []
        for seed in self.seeds:
            self.on_run(f"{policy} at {load:g}, seed {seed}")
            run = self.runs.get(self.workload, load, policy, self.scenario, seed)
            summaries.append(run.summary)
            ttfts += run.ttfts_s
        return {name: fmean(summary[name] for summary in summaries) for name in summaries[0]}, sorted(ttfts)
