"""The simulations behind docs/results.md. Each section prints its table in Markdown."""

import argparse
import gc
import heapq
import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

from pdproxy.routing import homes, line, planner, pricing
from pdsim.model.goodput import find_goodput
from pdsim.model.report import plot
from pdsim.model.rivals import RIVALS
from pdsim.model.scenario import DECODE_H200, PREFILL_H200, Scenario
from pdsim.model.simulation import LIMIT, PDPROXY, POLICIES, quantile, simulate
from pdsim.model.study import Result, Study
from pdsim.workloads import BUILT_IN, Turn, Workload, open_workload

AGENTS, MOONCAKE = "coding-agents.jsonl", "mooncake-conversation.jsonl"
REFERENCE = Scenario()
SEEDS = (1, 2, 3)
NO_HOMES = "no homes on decode"
ABLATIONS = {
    "no eviction charge": lambda: patch.object(pricing, "EVICTION_PRICE", 0),
    "no late binding": lambda: patch.object(planner.Planner, "delay_s", lambda *_: 0),
    "first come, first served": lambda: patch.object(line, "AGEING", 1e4),
    "no price on a missed target": lambda: patch.multiple(pricing, MISS_PRICE=0, HARM=0),
    NO_HOMES: lambda: patch.object(homes, "LONGEST_GAPS", 0),
}


class Runs:
    """Simulations, each done once and kept in a file so that an interrupted run can go on."""

    def __init__(self, traces: Path, store: Path, plots: Path | None) -> None:
        self.store, self.plots = store, plots
        self.workload = cache(lambda name: BUILT_IN.get(name) or open_workload(str(traces / name)))
        self.known = dict(map(json.loads, store.read_text().splitlines())) if store.exists() else {}

    def one(self, name, load, policy, scenario, seed, ablation=""):
        key = repr((policy, name, float(load), seed, ablation, scenario))
        if key not in self.known:
            with ABLATIONS.get(ablation, lambda: patch.dict({}))():
                outcome = simulate(self.workload(name), load, policy, scenario, seed)
            ttfts = sorted(flight.ttft_s for flight in outcome.flights)
            self.known[key] = outcome.summary(), [quantile(ttfts, at / 400) for at in range(1, 401)]
            with self.store.open("a") as file:
                print(json.dumps([key, self.known[key]]), file=file)
        return self.known[key]

    def mean(self, name, load, policy, scenario=REFERENCE, seeds=SEEDS, ablation=""):
        runs = [self.one(name, load, policy, scenario, seed, ablation)[0] for seed in seeds]
        return {figure: fmean(run[figure] for run in runs) for figure in runs[0]}

    def search(self, name, start, policy, scenario=REFERENCE, seeds=SEEDS, enough=math.inf) -> Result:
        result = Result(policy)

        def attainment_at(load):
            result.by_load[load] = self.mean(name, load, policy, scenario, seeds)
            return result.by_load[load]["attainment"]

        result.goodput = find_goodput(attainment_at, start, whole=self.workload(name).closed, enough=enough)
        return result

    def best_rivals(self, name, load, scenario=REFERENCE, seeds=SEEDS, count=2) -> list[Result]:
        """The goodput of the rivals that do best at `load` with one seed, best first."""
        ranked = sorted(RIVALS, key=lambda rival: -self.mean(name, load, rival, scenario, [1])["attainment"])
        results = [self.search(name, load, rival, scenario, seeds) for rival in ranked[:count]]
        return sorted(results, key=lambda result: -result.goodput)


def row(*cells) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def latency_row(label, figures, *more) -> None:
    shares = (f"{figures[name]:.1%}" for name in ("attainment", "cache_hits"))
    row(label, *shares, *(f"{figures[f'ttft_{at}_s']:.1f}" for at in ("p90", "p99", "max")), *more)


def agents(runs: Runs) -> None:
    searched = [
        runs.search(AGENTS, 72, PDPROXY),
        *runs.best_rivals(AGENTS, 64, count=3),
        runs.search(AGENTS, 72, LIMIT),
    ]
    results = {policy: Result(policy) for policy in POLICIES} | {each.policy: each for each in searched}
    for policy, result in results.items():
        result.by_load[64] = runs.mean(AGENTS, 64, policy)
        result.ttfts_s = sorted(t for seed in SEEDS for t in runs.one(AGENTS, 64, policy, REFERENCE, seed)[1])
        latency_row(policy, result.by_load[64], f"{result.goodput:.3g}" if result.goodput else "")
    if runs.plots:
        plot(Study(runs.workload(AGENTS), REFERENCE, SEEDS), 64, list(results.values()), runs.plots)


def mooncake(runs: Runs) -> None:
    for result in (*runs.best_rivals(MOONCAKE, 2.2), runs.search(MOONCAKE, 2.6, PDPROXY)):
        figures = runs.mean(MOONCAKE, 2.2, result.policy, seeds=[1])
        latency_row(result.policy, figures, f"{result.goodput:.3g}")


def conditions(runs: Runs) -> None:
    """At a load within 5% of pdproxy's goodput."""
    for label, change in {
        "no session headers": {"sessions": False},
        "4 replicas": {"replicas": 4},
        "no capacity reported, 20 times faster": {"reports_capacity": False, "speed": 20},
    }.items():
        latency_row(label, runs.mean(AGENTS, 75, PDPROXY, replace(REFERENCE, **change)))


def ablations(runs: Runs) -> None:
    unsliced = replace(REFERENCE, routing={"slicing": False})
    cases = {"everything": (REFERENCE, ""), "no slicing": (unsliced, "")}
    cases |= {ablation: (REFERENCE, ablation) for ablation in ABLATIONS if ablation != NO_HOMES}
    for label, (scenario, ablation) in cases.items():
        figures = (
            runs.mean(name, load, PDPROXY, scenario, [1], ablation)
            for name, load in ((AGENTS, 72), (MOONCAKE, 2.7))
        )
        row(label, *(f"{each['attainment']:.1%}" for each in figures))


def engines(runs: Runs) -> None:
    for label, change in {
        "they interleave": {"batch_tokens": 8192, "long_prefill_tokens": 2048},
        "they share a store": {"store_tokens": 50_000_000},
        "they report nothing": {"reports_capacity": False, "reports_cached": False},
    }.items():
        scenario = replace(REFERENCE, **change)
        attained = {
            each: runs.mean(AGENTS, 72, each, scenario, [1])["attainment"] for each in (PDPROXY, *RIVALS)
        }
        row(label, *(f"{policy} {share:.1%}" for policy, share in attained.items()))


def auto(runs: Runs) -> None:
    scenario = replace(REFERENCE, disaggregate="auto")
    for result in (runs.search(AGENTS, 100, PDPROXY, scenario), *runs.best_rivals(AGENTS, 72, scenario)):
        figures = runs.mean(AGENTS, 64, result.policy, scenario)
        more = f"{figures['tpot_p90_s'] * 1000:.0f} ms", f"{figures['local']:.0%}", f"{result.goodput:.3g}"
        latency_row(result.policy, figures, *more)
    for ablation in ("", NO_HOMES):
        latency_row(f"at 100, {ablation}", runs.mean(AGENTS, 100, PDPROXY, scenario, ablation=ablation))
    latency_row("Mooncake at 2.7", runs.mean(MOONCAKE, 2.7, PDPROXY, scenario, [1]))


def built_in(runs: Runs, sizes=((1, 1), (4, 2))) -> None:
    """Goodput with batching engines. Larger fleets run for less time, as they see more requests."""
    for prefills, decodes in sizes:
        for name in BUILT_IN:
            workload, size = BUILT_IN[name], prefills + decodes
            scenario = Scenario(
                (PREFILL_H200,) * prefills,
                (DECODE_H200,) * decodes,
                batch_tokens=8192,
                duration_s=workload.usual_duration_s / (1 if size < 32 else 2),
            )
            start = workload.usual_load * (decodes / 4 if name == "writing" else prefills / 8)
            found = runs.search(name, start, PDPROXY, scenario, [1], math.inf if size < 32 else 2 * start)
            ours = found.goodput
            unrefused = max(
                load for load, run in found.by_load.items() if load <= ours and run["refused"] < 0.01
            )
            # Rivals are ranked where they still differ, not at a load under which all have collapsed.
            load = round(0.75 * ours) if workload.closed else round(ours, 2)
            rival = runs.best_rivals(name, load, scenario, [1], 2 if size < 32 else 1)[0]
            row(name, f"{prefills}+{decodes}", f"{ours:.4g}", f"{rival.goodput:.4g} ({rival.policy})",
                f"{ours / rival.goodput:.2f}", f"{unrefused:.4g} with under 1% refused")  # fmt: skip


def built_in_large(runs: Runs) -> None:
    built_in(runs, ((43, 21),))


def overload(runs: Runs) -> None:
    """Requests served in target each second, near capacity and at three times that."""
    for name, near, duration_s in (("uniform", 2.4, 600), ("summarising", 1.5, 600), ("writing", 1.6, 3000)):
        scenario = Scenario((PREFILL_H200,) * 2, (DECODE_H200,), batch_tokens=8192, duration_s=duration_s)
        for policy in (PDPROXY, "least-tokens"):
            loads = (0.9 * near, near, 1.1 * near, 3 * near)
            good = [runs.mean(name, load, policy, scenario, [1])["good_per_s"] for load in loads]
            row(name, policy, f"{max(good[:-1]):.2f}", f"{good[-1]:.2f}")


def tenants(runs: Runs) -> None:
    """One tenant's p90 TTFT, alone and beside another that starts to flood as counting does."""
    scenario = Scenario(batch_tokens=8192, duration_s=2250)
    for name, load in (("agents", 24), ("chat", 100), ("summarising", 1.5)):
        calm = BUILT_IN[name]
        alone, flooded = (
            fmean(
                simulate(workload, load, PDPROXY, scenario, seed).of_tenant("").summary()["ttft_p90_s"]
                for seed in SEEDS
            )
            for workload in (calm, with_flood(calm, 450))
        )
        row(name, load, f"{alone:.2f}", f"{flooded:.2f}", f"{flooded / alone - 1:+.0%}")


def with_flood(calm: Workload, from_s: float) -> Workload:
    """The flood is of cold prompts, twice as many as the fleet can take."""

    def flood() -> Iterator[Turn]:
        for user in BUILT_IN["summarising"].users(3.5, 99):
            at_s, request = next(user)
            blocks = 4 * request.input_tokens // 64
            runs = ((2**62 + request.runs[-1][0], blocks),)
            yield Turn(from_s + at_s, request._replace(input_tokens=64 * blocks, runs=runs, tenant="flood"))

    def users(load: float, seed: int) -> Iterator[Iterator[Turn]]:
        firsts = ((next(user), user) for user in calm.users(load, seed))
        merged = heapq.merge(firsts, ((turn, iter(())) for turn in flood()), key=lambda pair: pair[0].think_s)
        return (itertools.chain([first], rest) for first, rest in merged)

    return replace(calm, users=users)


def cloudflare(runs: Runs) -> None:
    """Token-aware balancing on the same 12 engines, split or not; then with and without affinity."""
    split = replace(REFERENCE, batch_tokens=8192, duration_s=2250)
    unsplit = replace(split, prefills=(), decodes=(DECODE_H200,) * 12)
    for name, load in ((AGENTS, 64), (MOONCAKE, 2.2)):
        for label, scenario in (("unsplit", unsplit), ("split", split)):
            figures = runs.mean(name, load, "least-tokens", scenario, [1])
            row(name, label, f"{figures['tpot_p90_s'] * 1000:.0f} ms", f"{figures['cache_hits']:.0%}")
    figures = runs.mean(AGENTS, 64, PDPROXY, replace(split, routing={"prefill_policy": "least_tokens"}), [1])
    row(
        AGENTS,
        "split, with affinity",
        f"{figures['tpot_p90_s'] * 1000:.0f} ms",
        f"{figures['cache_hits']:.0%}",
    )


SECTIONS = {
    section.__name__: section
    for section in (
        agents,
        mooncake,
        conditions,
        ablations,
        engines,
        auto,
        built_in,
        built_in_large,
        overload,
        tenants,
        cloudflare,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help=f"the folder that holds {AGENTS} and {MOONCAKE}")
    parser.add_argument(
        "runs", type=Path, help="a file that keeps finished runs; delete it when routing changes"
    )
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--plots", type=Path)
    args = parser.parse_args()
    gc.set_threshold(100_000)
    all_runs = Runs(args.traces, args.runs, args.plots)
    for chosen in args.only:
        print(f"\n## {chosen}")
        SECTIONS[chosen](all_runs)
