"""The tables that the benchmark prints."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from bench.tables import print_table

SHORT_OF_CPU = 0.85
_CLIENTS_SAW = {
    "Answered": ("answered", ".0f"),
    "Failed": ("failed", ".3g"),
    "Unfinished": ("unfinished", ".3g"),
    "Requests/s": ("requests_per_s", ".3f"),
    "Output tokens/s": ("output_tokens_per_s", ".0f"),
    "Mean TTFT (s)": ("ttft_mean_s", ".1f"),
    "p50": ("ttft_p50_s", ".1f"),
    "p99": ("ttft_p99_s", ".1f"),
    "Cache hits": ("cache_hits", ".1%"),
}
_ENGINES_DID = {
    "From host memory": ("host_hits", ".1%"),
    "Lent": ("lent", ".0%"),
    "Pulled": ("pulled", ".1%"),
    "Flex share of spare prefill": ("flex_share", ".0%"),
    "Prefill busy": ("prefill_busy", ".0%"),
    "Decode busy": ("decode_busy", ".0%"),
    "CPU": ("cpu", ".0%"),
}


def _mean(runs: Sequence[dict], name: str, form: str) -> str:
    return format(fmean(run[name] for run in runs), form) if all(name in run for run in runs) else "-"


def _groups(runs: Sequence[dict]) -> dict[tuple[str, str], list[dict]]:
    """The runs that differ only in their seed."""
    groups = defaultdict(list)
    for run in runs:
        fleet = f"{run['fleet']}, {run['conversations']} conversations, {run['duration_s']:g} s"
        groups[fleet, f"`{run['router']}`"].append(run)
    return dict(sorted(groups.items()))


def print_runs(runs: Sequence[dict]) -> None:
    columns, rows = _CLIENTS_SAW | _ENGINES_DID, []
    for names, group in _groups(runs).items():
        parts = [(run["seed"], [run]) for run in group] + [("mean", group)] * (len(group) > 1)
        rows += ([*names, seed, *(_mean(part, *each) for each in columns.values())] for seed, part in parts)
    print_table(["Fleet", "Router", "Seed", *columns], rows)
    for run in runs:
        name = f"{run['router']} on {run['fleet']}, seed {run['seed']}"
        if run["failed_in_warm_up"]:
            print(f"{name}: {run['failed_in_warm_up']} of the failures were in the warm-up.\n")
        if run.get("cpu", 0) > SHORT_OF_CPU:
            print(f"{name}: the machine was short of CPU, so do not use this run.\n")


def print_distances(runs: Sequence[dict], predictions: Sequence[dict | None]) -> None:
    print("What pdsim predicts, with the real figure in brackets. Each is the mean over the seeds.\n")
    paired = [run | {"predicted": each} for run, each in zip(runs, predictions, strict=True) if each]
    rows = []
    for names, group in _groups(paired).items():
        simulated = [run["predicted"] for run in group]
        rows.append(
            [
                *names,
                *(f"{_mean(simulated, *each)} ({_mean(group, *each)})" for each in _CLIENTS_SAW.values()),
            ]
        )
    print_table(["Fleet", "Router", *_CLIENTS_SAW], rows)
