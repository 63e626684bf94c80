"""Prints the simulated tables of docs/results.md. Run it as `make results TRACES=folder`."""

import argparse
import gc
import heapq
import itertools
import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

from bench import whole_fleet
from bench.comparison import SEEDS, Comparison, Figures
from bench.tables import print_table
from pdproxy.routing import tuning
from pdsim.model.fleets import FLEETS, fleet_for, with_flag
from pdsim.model.rivals import RIVALS
from pdsim.model.runs import Runs
from pdsim.model.scenario import DECODE_H200, Scenario
from pdsim.model.simulation import PDPROXY, YARDSTICK, simulate
from pdsim.workloads import BUILT_IN, Turn, Workload, WorkloadError, open_workload

AGENTS, MOONCAKE = "coding-agents.jsonl", "mooncake-conversation.jsonl"
STARTS = {
    # Conversations near the best rival's knee, without and with the engine's scheduling flag.
    "tiered": (250, 320),
    "balanced": (230, 280),
    "decode-bound": (260, 270),
    "hybrid": (120, 150),
    "wide-ep": (200, 340),
    "wide-ep-gpu-only": (48, 48),
    "store": (205, 160),
    "small-cache": (64, 68),
}
MULTIPLES = (1, 1.5, 2)
SILENT = {"reports_capacity": False, "reports_settings": False, "reports_cached": False}
ABLATIONS = [
    # What is taken away, where it matters, at what multiple of the knee, and by which settings or tuning.
    ("Slices", "tiered", 1, {"slicing": False}, {}),
    ("One cold prompt at a time", "small-cache", 2, {"admission": False}, {}),
    ("Ageing", "small-cache", 2, {}, {"AGEING": 1e-6}),
    ("Learned capacity: the GPU's is believed", "hybrid", 1.5, {"cache_tokens": 686_000}, {}),
    ("Learned capacity: nothing is believed evicted", "hybrid", 1.5, {"cache_tokens": 10**12}, {}),
    ("Trying a prompt at the edge of the capacity", "hybrid", 2, {}, {"DOUBT": 0}),
    ("Balancing the live conversations", "small-cache", 1, {}, {"BALANCE_PRICE": 0}),
    ("Gathering long prompts", "store", 1, {}, {"GATHERING": 0, "STEPS_WAITED": 0}),
    ("Booking more KV than decode has", "decode-bound", 1.5, {}, {"OVERBOOKING": 1}),
]
OTHER_TRAFFIC = [
    # A workload, a fleet, its prefill and decode servers, the seconds played, and a load near the knee.
    (MOONCAKE, "small-cache", 8, 4, None, 2.2),
    ("agents", "tiered", 4, 4, 1500, 190),
    ("sub-agents", "wide-ep", 1, 1, 1000, 64),
    ("chat", "tiered", 2, 4, 400, 450),
    ("summarising", "tiered", 4, 4, 400, 2.8),
    ("writing", "tiered", 1, 2, 600, 2),
]
FIGURES = {
    "Requests/s": lambda each: f"{each['served_per_s']:.2f}",
    "Mean TTFT (s)": lambda each: seconds(each["ttft_mean_s"]),
    "p99": lambda each: seconds(each["ttft_p99_s"]),
    "Over a minute": lambda each: f"{each['over_a_minute']:.0%}",
    "Lost": lambda each: f"{each['lost']:.0f}",
    "In target": lambda each: f"{each['attainment']:.0%}",
}

args = argparse.Namespace()


@cache
def trace(name: str) -> Workload:
    return BUILT_IN.get(name) or open_workload(str(args.traces / name))


@cache
def runs() -> Runs:
    return Runs(args.runs)


@cache
def on(fleet: str, flag: bool = False) -> Comparison:
    return Comparison(runs(), trace(AGENTS), with_flag(FLEETS[fleet], on=flag), STARTS[fleet][flag])


def seconds(value: float) -> str:
    return "never" if value == math.inf else f"{value:.1f}" if value < 30 else f"{value:.0f}"


def pairs(*compared: Figures) -> list[str]:
    return [" / ".join(map(cell, compared)) for cell in FIGURES.values()]


def ratio(ours: Figures, theirs: Figures, name: str, *, least: float = 0, most: float = math.inf) -> str:
    """Bold if it misses its target."""
    value = ours[name] / theirs[name]
    return f"{value:.2f}" if least <= round(value, 3) <= most else f"**{value:.3f}**"


def in_parallel(row, cases) -> Iterator:
    with get_context("fork").Pool(args.jobs) as pool:
        yield from (each.get() for each in [pool.apply_async(row, case) for case in cases])


# The tables


def fleet_rows(fleet: str, flag: bool) -> list[list]:
    case, rows = on(fleet, flag), []
    for load in (multiple * case.knee for multiple in MULTIPLES):
        ours, yardstick = (case.at(policy, load) for policy in (PDPROXY, YARDSTICK))
        rival, theirs = case.best_rival(load)
        is_level = ours["served_per_s"] < 1.05 * theirs["served_per_s"]
        against_rival = (
            ratio(ours, theirs, "served_per_s", least=0.99),
            ratio(ours, theirs, "ttft_mean_s", most=1.03),
            ratio(ours, theirs, "ttft_p99_s", most=1.3 if is_level else math.inf),
        )
        against_yardstick = (
            ratio(ours, yardstick, "served_per_s", least=0.98),
            ratio(ours, yardstick, "ttft_mean_s", most=1.1),
        )
        ratios = map(", ".join, (against_rival, against_yardstick))
        rows.append([f"`{fleet}`, {ours['load']}", f"`{rival}`", *pairs(ours, theirs), *ratios])
    return rows


def fleets(flag: bool = False) -> None:
    """pdproxy and the best rival, at that rival's knee and at 1.5 and 2 times it."""
    rows = itertools.chain.from_iterable(in_parallel(fleet_rows, [(fleet, flag) for fleet in STARTS]))
    print_table(["Fleet, conversations", "Best rival", *FIGURES, "To the rival", "To the yardstick"], rows)


def flagged_fleets() -> None:
    """The same, with the engine's flag that lets short prompts pass."""
    fleets(flag=True)


def flag_row(fleet: str, multiple: float) -> list:
    load = multiple * on(fleet).knee
    compared = [on(fleet, flag).at(PDPROXY, load) for flag in (True, False)]
    return [f"`{fleet}`, {compared[0]['load']}", *pairs(*compared)]


def flags() -> None:
    """pdproxy with and without the engine's flag, at the same load."""
    cases = itertools.product(("hybrid", "wide-ep"), MULTIPLES)
    print_table(["Fleet, conversations", *FIGURES], in_parallel(flag_row, cases))


def ablation_row(what: str, fleet: str, multiple: float, settings: dict, numbers: dict) -> list:
    case = on(fleet)
    load = multiple * case.knee
    # Finished runs are found by their workload's name, so each tuning gets a name of its own.
    changed = replace(case, workload=replace(case.workload, name=f"{AGENTS} {numbers}"))
    with patch.multiple(tuning, **numbers) if numbers else nullcontext():
        without = changed.at(PDPROXY, load, routing=settings)
    return [what, f"`{fleet}`, {without['load']}", *pairs(case.at(PDPROXY, load), without)[:4]]


def ablations() -> None:
    """pdproxy with and without each of its rules."""
    print_table(["Rule", "Fleet, conversations", *list(FIGURES)[:4]], in_parallel(ablation_row, ABLATIONS))


def condition_row(what: str, multiple: float, for_all: dict, for_us: dict) -> list:
    case = on("small-cache")
    load = multiple * case.knee
    ours = case.at(PDPROXY, load, SEEDS[:1], **for_all, **for_us)
    rival, theirs = case.best_rival(load, SEEDS[:1], **for_all)
    return [what, ours["load"], f"`{rival}`", *pairs(ours, theirs)]


def conditions() -> None:
    """`small-cache` with one thing changed, and one seed."""
    changes = [
        ("`disaggregate: auto`", {"disaggregate": "auto"}, {}),
        ("No session headers", {"sessions": False}, {}),
        ("4 replicas", {}, {"replicas": 4}),
        ("Engines report nothing", {}, SILENT),
        ("A prefill server is lost", {"lose_prefill_at_s": 1500}, {}),
    ]
    cases = [(what, multiple, *rest) for what, *rest in changes for multiple in (1, 1.5)]
    print_table(["Change", "Conversations", "Best rival", *FIGURES], in_parallel(condition_row, cases))


def traffic_row(name: str, fleet: str, prefills: int, decodes: int, seconds_played, load: float) -> list:
    workload = trace(name)
    scenario = fleet_for(fleet, workload)
    servers = {"prefills": scenario.prefills[:1] * prefills, "decodes": scenario.decodes[:1] * decodes}
    case = Comparison(runs(), workload, replace(scenario, **servers, duration_s=seconds_played), load)
    ours, (rival, theirs) = case.at(PDPROXY, load, SEEDS[:1]), case.best_rival(load, SEEDS[:1])
    where = f"`{fleet}`, {prefills} + {decodes}"
    return [f"`{name.removesuffix('.jsonl')}`, {ours['load']:g}", where, f"`{rival}`", *pairs(ours, theirs)]


def other_traffic() -> None:
    """Other workloads, near the knee and at 1.5 times that, with one seed."""
    cases = [(*case, multiple * load) for *case, load in OTHER_TRAFFIC for multiple in (1, 1.5)]
    print_table(["Workload, load", "Fleet", "Best rival", *FIGURES], in_parallel(traffic_row, cases))


_OF_EVERY_RIVAL = ("tiered", "wide-ep", "store", "small-cache")


def rival_row(policy: str) -> list:
    found = (on(fleet).at(policy, on(fleet).knee, SEEDS[:1]) for fleet in _OF_EVERY_RIVAL)
    return [f"`{policy}`", *(f"{each['served_per_s']:.2f}, {seconds(each['ttft_mean_s'])}" for each in found)]


def rivals() -> None:
    """Every rival's requests a second and mean TTFT at the knee, with one seed."""
    rows = in_parallel(rival_row, [[policy] for policy in (PDPROXY, YARDSTICK, *RIVALS)])
    print_table(["Policy", *(f"`{fleet}`" for fleet in _OF_EVERY_RIVAL)], rows)


def flood_row(name: str, load: float) -> list:
    scenario = replace(FLEETS["small-cache"], batch_tokens=8192, duration_s=1000, warm_up_share=0.45)
    scenario = replace(scenario, max_wait_s=60)  # Or the flood's queue would grow for the whole run.
    cells = []
    for workload in (BUILT_IN[name], with_flood(BUILT_IN[name], 450)):
        found = [simulate(workload, load, PDPROXY, scenario, seed).of_tenant("").summary() for seed in SEEDS]
        cells += [f"{fmean(each[key] for each in found):.2f}" for key in ("served_per_s", "ttft_mean_s")]
    return [f"`{name}` at {load}", *(" / ".join(cells[at::2]) for at in (0, 1))]


def floods() -> None:
    """One tenant, alone and beside another that starts to flood when counting starts."""
    rows = in_parallel(flood_row, [("agents", 24), ("chat", 100)])
    print_table(["Its traffic", "Requests/s", "Mean TTFT (s)"], rows)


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


def split_row(what: str, scenario: Scenario, other: str) -> list:
    case = Comparison(runs(), trace(AGENTS), scenario, 300)
    compared = case.at(PDPROXY, 300), case.at(other, 300)
    gaps = " / ".join(f"{each['gap_p99_s']:.2f}" for each in compared)
    return [what, *pairs(*compared)[:4], gaps, f"{compared[0]['lent']:.0%}"]


def splits() -> None:
    """Twelve `tiered` servers with 300 conversations, under pdproxy and under sticky routing."""
    split, either = whole_fleet.split, whole_fleet.EITHER
    cases = {f"{count} + {12 - count}": split(count, 12 - count) for count in (6, 7, 8, 9)}
    cases["9 + 3, prefill decodes 3 times slower"] = split(9, 3, whole_fleet.SLOW_PREFILL)
    for count in (0, 1, 2, 4):
        name = f"{count} + {12 - count}" if count else "unsplit"
        cases[f"Identical hardware, {name}"] = split(count, 12 - count, either, either)
    rows = in_parallel(split_row, [(*case, "sticky") for case in cases.items()])
    print_table(["Prefill + decode", *list(FIGURES)[:4], "Longest gap p99 (s)", "Lent"], rows)


def day_row(policy: str, prefills: int) -> list:
    scenario = whole_fleet.split(prefills, 12 - prefills)
    found = [whole_fleet.shifting_day(trace(AGENTS), policy, scenario, 300, seed).summary() for seed in SEEDS]
    means = {name: fmean(each[name] for each in found) for name in found[0]}
    return [
        f"`{policy}`",
        f"{prefills} + {12 - prefills}",
        f"{means['tokens_per_s']:,.0f}",
        *pairs(means)[:4],
    ]


def shifting_day() -> None:
    """300 users turn from agents to long writing half-way, on twelve `tiered` servers."""
    rows = in_parallel(day_row, itertools.product((PDPROXY, "sticky", "cache-aware"), (5, 6, 7, 8)))
    print_table(["Policy", "Prefill + decode", "Tokens/s", *list(FIGURES)[:4]], rows)


def drain_row(what: str, drains: bool, pulls: bool) -> list:
    hits = (
        whole_fleet.hits_after_a_drain(trace(AGENTS), 100, seed, drains=drains, pulls=pulls) for seed in SEEDS
    )
    return [what, f"{fmean(hits):.1%}"]


def drains() -> None:
    """The next turn of the conversations on one of four prefill servers, with 100 conversations in all."""
    cases = [
        ("It stays", False, True),
        ("It is drained", True, True),
        ("It is drained, without peer tiers", True, False),
    ]
    print_table(["The server", "Cache hits"], in_parallel(drain_row, cases))


def flex_row(fleet: str) -> list:
    load = round(on(fleet).knee / 2)
    found = [whole_fleet.flex_figures(trace(AGENTS), FLEETS[fleet], load, seed) for seed in SEEDS]
    means = {name: fmean(each[name] for each in found) for name in found[0]}
    forms = {"served_per_s": ".2f", "ttft_p90_s": ".2f", "cache_hits": ".1%"}
    cells = (f"{means[f'{name} with flex']:{form}} / {means[name]:{form}}" for name, form in forms.items())
    return [f"`{fleet}`, {load}", f"{means['share']:.0%}", *cells]


def flex() -> None:
    """Conversations at half the knee, with endless flex work and without it."""
    rows = in_parallel(flex_row, [("tiered",), ("wide-ep",), ("small-cache",)])
    print_table(
        ["Fleet, conversations", "Spare capacity used", "Requests/s", "p90 TTFT (s)", "Cache hits"], rows
    )


def cloudflare() -> None:
    """The same 12 engines balanced by tokens, unsplit and split; then split, with session affinity."""
    split = replace(FLEETS["small-cache"], batch_tokens=8192, duration_s=2250)
    unsplit = replace(split, prefills=(), decodes=(DECODE_H200,) * 12)
    rows = []
    for label, scenario, policy in (
        ("Unsplit, balanced by tokens", unsplit, "least-tokens"),
        ("Split, balanced by tokens", split, "least-tokens"),
        ("Split, with session affinity", split, "sticky"),
    ):
        found = runs().get(trace(AGENTS), 64, policy, scenario, 1).summary
        times = (f"{found[name] * 1000:.0f} ms" for name in ("tpot_p90_s", "gap_p99_s"))
        rows.append([label, *times, f"{found['cache_hits']:.0%}"])
    print_table(["Engines", "Time per token p90", "Longest gap p99", "Cache hits"], rows)


_USUAL = (fleets, ablations, splits, shifting_day, drains, flex, conditions, floods, cloudflare)
_ON_REQUEST = (flagged_fleets, flags, other_traffic, rivals)
SECTIONS = {table.__name__: table for table in _USUAL + _ON_REQUEST}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help=f"the folder that holds {AGENTS} and {MOONCAKE}")
    parser.add_argument("runs", type=Path, help="a file that keeps finished runs, so that none is made twice")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS)[: len(_USUAL)])
    parser.add_argument("--jobs", type=int, help="how many processes to use (default: one a core)")
    parser.parse_args(namespace=args)
    gc.set_threshold(100_000)
    try:
        for name in args.only:
            print(f"## {name}: {SECTIONS[name].__doc__}\n", flush=True)
            SECTIONS[name]()
    except WorkloadError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
