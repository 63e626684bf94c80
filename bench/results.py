"""Prints every simulated table of docs/results.md. Run it as `make results TRACES=folder`."""

import argparse
import gc
import heapq
import io
import itertools
import math
from collections.abc import Iterator
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean

from bench.comparison import OURS, SEEDS, Comparison, Entrant, Figures, at_goodput
from bench.tables import print_table
from pdsim.model.fleets import FLEETS, fleet_for, with_engine
from pdsim.model.report import plot
from pdsim.model.runs import Runs
from pdsim.model.scenario import DECODE_H200, Scenario
from pdsim.model.simulation import PDPROXY, simulate
from pdsim.model.study import Study
from pdsim.workloads import BUILT_IN, Turn, Workload, WorkloadError, open_workload

AGENTS, MOONCAKE = "coding-agents.jsonl", "mooncake-conversation.jsonl"
SMALL_CACHE = FLEETS["small-cache"]
SCENARIOS = {
    # Each with a number of conversations near the best rival's goodput, where the searches start.
    "`tiered`": (FLEETS["tiered"], 250),
    "`wide-ep`": (FLEETS["wide-ep"], 250),
    "`wide-ep-shortest`": (FLEETS["wide-ep-shortest"], 400),
    "`wide-ep-gpu-only`": (FLEETS["wide-ep-gpu-only"], 48),
    "`store`": (FLEETS["store"], 440),
    "`small-cache`": (SMALL_CACHE, 64),
    "`small-cache`, SGLang": (with_engine(SMALL_CACHE, "sglang"), 64),
    "`small-cache`, `auto`": (replace(SMALL_CACHE, disaggregate="auto"), 76),
    "`tiered`, capped": (replace(FLEETS["tiered"], long_prefill_tokens=2048), 300),
}
SIX = [f"`{name}`" for name in FLEETS]
HEADLINE = list(SCENARIOS)[:8]
BUILT_IN_RUNS = {
    # Seconds of traffic, and a load near the goodput of half a fleet.
    "agents": (1500, 110),
    "sub-agents": (1000, 64),
    "chat": (150, 400),
    "summarising": (400, 1.6),
    "writing": (400, 8),
    "uniform": (300, 3),
}
POINTS = {
    # A multiple of the best rival's goodput, and what is changed.
    "Half the load": (0.5, {}),
    "The rival's goodput": (1, {}),
    "Twice the load": (2, {}),
    "No session headers": (1, {"sessions": False}),
    "4 replicas": (1, {"replicas": 4}),
}
FIGURE_COLUMNS = ["In target", "Requests/s", "Cache hits", "TTFT p50 (s)", "p99", "Max"]


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.runs = Runs(args.runs)
        self.trace = cache(lambda name: open_workload(str(args.traces / name)))
        self.agents_on = cache(lambda label: self.compare(self.trace(AGENTS), *SCENARIOS[label]))

    def compare(self, workload: Workload, scenario: Scenario, start: float, seeds=SEEDS) -> Comparison:
        return Comparison(self.runs, workload, scenario, start, seeds, self.args.rivals_only)


def seconds(value: float) -> str:
    return "never" if value == math.inf else f"{value:.1f}" if value < 100 else f"{value:.0f}"


def cells(figures: Figures) -> list[str]:
    times = (seconds(figures[f"ttft_{name}_s"]) for name in ("p50", "p99", "max"))
    return [
        f"{figures['attainment']:.1%}",
        f"{figures['served_per_s']:.2f}",
        f"{figures['cache_hits']:.1%}",
        *times,
    ]


def goodput_row(label: str, case: Comparison) -> list[str]:
    rival, theirs = case.best_rival
    both = at_goodput(case.ours), at_goodput(theirs)
    return [
        label,
        f"`{rival}`",
        f"{case.ours.goodput:.3g} / {theirs.goodput:.3g}",
        f"**{case.ours.goodput / theirs.goodput:.2f}**",
        " / ".join(f"{each['served_per_s']:.2f}" for each in both),
        *(" / ".join(seconds(each[name]) for each in both) for name in ("ttft_p99_s", "ttft_max_s")),
    ]


GOODPUT_COLUMNS = ["Best rival", "Goodput", "Ratio", "Requests/s", "TTFT p99 (s)", "Max"]


def goodput(bench: Bench) -> None:
    """Each router at its own goodput, between the two loads that were run next to it."""
    print_table(
        ["Fleet", *GOODPUT_COLUMNS], (goodput_row(label, bench.agents_on(label)) for label in HEADLINE)
    )
    if bench.args.plots and not bench.args.rivals_only:
        case = bench.agents_on("`wide-ep`")
        load, results = case.rounded(case.rival_goodput), [case.ours]
        results += [case.search(each, case.start) for each in case.ranking[:2]]
        for result in results:
            result.by_load[load] = case.at(Entrant(result.policy), load)
            result.ttfts_s = sorted(
                t for seed in SEEDS for t in case.run(Entrant(result.policy), load, seed).ttfts_s
            )
        plot(Study(case.workload, case.scenario, SEEDS), load, results, bench.args.plots)


def same_load(bench: Bench) -> None:
    """Both routers at the rival's goodput."""

    def row(label: str) -> list:
        case = bench.agents_on(label)
        ours, theirs = (case.at(each, case.rival_goodput) for each in (OURS, case.best_rival[0]))
        pairs = map(" / ".join, zip(cells(ours), cells(theirs), strict=True))
        return [
            label,
            case.rounded(case.rival_goodput),
            *pairs,
            f"{ours['ttft_p99_s'] / theirs['ttft_p99_s']:.2f}",
        ]

    print_table(["Fleet", "Conversations", *FIGURE_COLUMNS, "p99 ratio"], map(row, HEADLINE))


def overload(bench: Bench) -> None:
    """The fleet without a host tier, at pdproxy's goodput and at 2.5 times that."""
    case = bench.agents_on("`wide-ep-gpu-only`")

    def rows() -> Iterator[list]:
        fits, over = case.ours.goodput, 2.5 * case.ours.goodput
        rival = case.best_rival_at(over)[0]
        for label, entrant, load, changes in (
            ("pdproxy", OURS, fits, {}),
            ("pdproxy", OURS, over, {}),
            ("pdproxy, 4 replicas", OURS, over, {"replicas": 4}),
            (f"`{rival}`", rival, over, {}),
        ):
            figures = case.at(entrant, load, **changes)
            longest = max(case.at(entrant, load, [seed], **changes)["ttft_max_s"] for seed in SEEDS)
            more = f"{figures['good_per_s']:.2f}", f"{figures['refused']:.1%}"
            yield [label, case.rounded(load), *cells(figures | {"ttft_max_s": longest}), *more]

    print_table(
        ["Router", "Conversations", *FIGURE_COLUMNS, "In target a second", "Refused at least once"], rows()
    )


def margin(case: Comparison, multiple: float, changes: dict, seeds=None) -> tuple[float, float]:
    """The share in target of pdproxy and of the best rival."""
    load = multiple * case.rival_goodput
    return case.at(OURS, load, seeds, **changes)["attainment"], case.best_rival_at(load, seeds, **changes)[1][
        "attainment"
    ]


def percentages(pair: tuple[float, float]) -> str:
    text = f"{100 * pair[0]:.1f} / {100 * pair[1]:.1f}"
    return f"**{text}**" if pair[0] < pair[1] - 0.02 else text


def conditions(bench: Bench) -> None:
    """Requests in target, for pdproxy and the best rival at each point. Bold is over 2 points behind."""
    rows = (
        [label, *(percentages(margin(bench.agents_on(label), *point)) for point in POINTS.values())]
        for label in SIX
    )
    print_table(["Fleet", *POINTS], rows)


def built_in(bench: Bench) -> None:
    """The same points on fleets of half the size. One seed, or three wherever the first is a point behind."""

    def row(fleet: str, name: str) -> list:
        workload, (duration_s, start) = BUILT_IN[name], BUILT_IN_RUNS[name]
        scenario = replace(halved(fleet_for(fleet, workload)), duration_s=duration_s, warm_up_share=1 / 3)
        case, pairs = bench.compare(workload, scenario, start, seeds=(1,)), []
        for multiple, changes in POINTS.values():
            if "sessions" in changes and not workload.closed:
                pairs.append("")
                continue
            ours, theirs = pair = margin(case, multiple, changes)
            pairs.append(
                percentages(margin(case, multiple, changes, SEEDS) if ours < theirs - 0.01 else pair)
            )
        return [f"`{fleet}`", f"`{name}`", f"{case.rounded(case.rival_goodput):g}", *pairs]

    print_table(
        ["Fleet", "Workload", "Load", *POINTS], (row(fleet, name) for fleet in FLEETS for name in BUILT_IN)
    )


def halved(scenario: Scenario) -> Scenario:
    def half(servers):
        return servers[: len(servers) // 2] or (replace(servers[0], ranks=servers[0].ranks // 2),)

    return replace(scenario, prefills=half(scenario.prefills), decodes=half(scenario.decodes))


def setbacks(bench: Bench) -> None:
    """At the best rival's goodput: engines that say less, a lost server, and pdproxy without slicing."""
    silent = {"reports_capacity": False, "reports_settings": False, "reports_cached": False}
    changes = {
        "As it is": {},
        "Engines report nothing": silent,
        "A prefill server is lost": {"lose_prefill_at_s": 1500},
        "`slicing: false`": {"routing": {"slicing": False}},
    }
    rows = (
        [label, *(percentages(margin(bench.agents_on(label), 1, each)) for each in changes.values())]
        for label in ("`tiered`", "`wide-ep`", "`small-cache`")
    )
    print_table(["Fleet", *changes], rows)


def auto(bench: Bench) -> None:
    """Requests in target with `disaggregate: auto` and with `always`, where decode keeps a prefix cache."""

    def row(label: str) -> list:
        case = bench.agents_on(label)
        modes = (OURS, Entrant(PDPROXY, always=True))
        loads = (multiple * case.rival_goodput for multiple in (0.5, 1))
        pairs = (tuple(case.at(mode, load)["attainment"] for mode in modes) for load in loads)
        return [label, *map(percentages, pairs)]

    labels = () if bench.args.rivals_only else ("`store`", "`small-cache`, `auto`")
    print_table(["Fleet", "Half the load", "The rival's goodput"], map(row, labels))


def flags(bench: Bench) -> None:
    """What an engine flag does for the best rival."""

    def row(flag: str, without: str, with_it: str) -> list:
        cases = bench.agents_on(without), bench.agents_on(with_it)
        goodputs = (f"{case.rival_goodput:.0f}" for case in cases)
        p99s = (seconds(at_goodput(case.best_rival[1])["ttft_p99_s"]) for case in cases)
        return [flag, without, " to ".join(goodputs), " to ".join(p99s)]

    cases = (
        ("A cache in host memory", "`wide-ep-gpu-only`", "`wide-ep`"),
        ("SGLang's `--schedule-policy shortest-prefill-first`", "`wide-ep`", "`wide-ep-shortest`"),
        ("vLLM's `--long-prefill-token-threshold 2048`", "`tiered`", "`tiered`, capped"),
    )
    columns = ["Engine setting", "Added to", "The best rival's goodput", "Its p99 TTFT at that goodput (s)"]
    print_table(columns, itertools.starmap(row, cases))


def rivals(bench: Bench) -> None:
    """Every rival's requests in target, with one seed."""
    cases = [bench.agents_on(label) for label in SIX]

    def best(case: Comparison, policy: str) -> str:
        entrants = [each for each in (OURS, *case.entrants) if each.policy == policy]
        return f"{max(case.at(each, case.start, [1])['attainment'] for each in entrants):.1%}"

    policies = dict.fromkeys([PDPROXY, *(each.policy for each in cases[0].entrants)])
    columns = [f"{label} at {case.start}" for label, case in zip(SIX, cases, strict=True)]
    print_table(
        ["Policy", *columns],
        ([f"`{policy}`", *(best(case, policy) for case in cases)] for policy in policies),
    )


def mooncake(bench: Bench) -> None:
    """Chat traffic without sessions. The load is a speed-up."""
    case = bench.compare(bench.trace(MOONCAKE), SMALL_CACHE, 2.1)
    print_table(["Fleet", *GOODPUT_COLUMNS], [goodput_row("`small-cache`", case)])


def tenants(bench: Bench) -> None:
    """One tenant's p90 TTFT, alone and beside another that starts to flood when counting starts."""
    scenario = replace(SMALL_CACHE, batch_tokens=8192, duration_s=2250)

    def row(name: str, load: float) -> list:
        alone, flooded = (
            fmean(
                simulate(workload, load, PDPROXY, scenario, seed).of_tenant("").summary()["ttft_p90_s"]
                for seed in SEEDS
            )
            for workload in (BUILT_IN[name], with_flood(BUILT_IN[name], 450))
        )
        return [f"`{name}` at {load}", f"{alone:.2f}", f"{flooded:.2f}", f"{flooded / alone - 1:+.0%}"]

    cases = () if bench.args.rivals_only else (("agents", 24), ("chat", 100), ("summarising", 1.5))
    print_table(["Its traffic", "Alone (s)", "Beside the flood", "Change"], itertools.starmap(row, cases))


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


def cloudflare(bench: Bench) -> None:
    """The same 12 engines balanced by tokens, unsplit and split; then split, with session affinity."""
    split = replace(SMALL_CACHE, batch_tokens=8192, duration_s=2250)
    unsplit = replace(split, prefills=(), decodes=(DECODE_H200,) * 12)
    cases = (
        ("Unsplit, balanced by tokens", unsplit, "least-tokens"),
        ("Split, balanced by tokens", split, "least-tokens"),
        ("Split, with session affinity", split, "sticky"),
    )
    found = [
        (label, bench.runs.get(bench.trace(AGENTS), 64, policy, scenario, 1).summary)
        for label, scenario, policy in cases
    ]
    rows = (
        [label, f"{each['tpot_p90_s'] * 1000:.0f} ms", f"{each['cache_hits']:.0%}"] for label, each in found
    )
    print_table(["Engines", "Time per token p90", "Cache hits"], rows)


SECTIONS = {
    section.__name__: section
    for section in (
        goodput,
        same_load,
        overload,
        flags,
        conditions,
        setbacks,
        auto,
        rivals,
        mooncake,
        built_in,
        tenants,
        cloudflare,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help=f"the folder that holds {AGENTS} and {MOONCAKE}")
    parser.add_argument("runs", type=Path, help="a file that keeps finished runs, so that none is made twice")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument(
        "--rivals-only", action="store_true", help="make only the rivals' runs, and print no table"
    )
    parser.add_argument("--plots", type=Path, help="a folder for the plots")
    args = parser.parse_args()
    gc.set_threshold(100_000)
    bench = Bench(args)
    try:
        for name in args.only:
            print(f"## {name}: {SECTIONS[name].__doc__}\n", flush=True)
            with redirect_stdout(io.StringIO()) if args.rivals_only else nullcontext():
                SECTIONS[name](bench)
    except WorkloadError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
