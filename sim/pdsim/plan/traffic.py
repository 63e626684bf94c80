"""The traffic to plan for: a workload, or the busiest stretch of a recording."""

from bisect import bisect_left
from collections import Counter
from itertools import accumulate
from pathlib import Path

from pdproxy.billing.trace import Entry
from pdsim.plan.profiles import PlanError
from pdsim.workloads.traces import read_recording


def recorded_entries(trace: str, model: str | None) -> list[Entry] | None:
    """One model's requests in order of arrival, if `trace` names a recording."""
    path = Path(trace).expanduser()
    if not path.is_file() or (entries := read_recording(path)) is None:
        return None
    counts = Counter(entry.model for entry in entries)
    if model is None and len(counts) == 1:
        (model,) = counts
    if model not in counts:
        listed = ", ".join(f"{name} ({count:,} requests)" for name, count in counts.most_common())
        raise PlanError(f"{path}: choose one of its models with --model: {listed}")
    return sorted((entry for entry in entries if entry.model == model), key=lambda entry: entry.arrived_at)


def recording(trace: str, model: str | None) -> list[Entry]:
    """The same, where no other kind of trace will do."""
    if (entries := recorded_entries(trace, model)) is None:
        raise PlanError(f"{trace} is not a file written by `pdproxy serve --record`")
    return entries


def busiest(entries: list[Entry], length_s: float) -> list[Entry]:
    """The stretch with the most prompt tokens after its first fifth, which only warms the caches."""
    times = [entry.arrived_at for entry in entries]
    sums = [0, *accumulate(entry.input_tokens for entry in entries)]

    def counted_tokens(start: float) -> int:
        return sums[bisect_left(times, start + length_s)] - sums[bisect_left(times, start + length_s / 5)]

    if times[-1] - times[0] <= length_s:
        return entries
    start = max(times, key=counted_tokens)
    return entries[bisect_left(times, start) : bisect_left(times, start + length_s)]
