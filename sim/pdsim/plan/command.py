"""The command line of `pdsim plan`."""

import argparse
import json
import math
import multiprocessing
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from pdproxy.billing.trace import Entry
from pdsim.arguments import at_least, positive
from pdsim.model.report import can_plot
from pdsim.model.scenario import Scenario
from pdsim.plan.fit import compare_ttft, fit_profile
from pdsim.plan.profiles import PlanError, Profile, read_profile
from pdsim.plan.search import Result, Roles, Search, choices_of_roles, read_roles
from pdsim.plan.show import Plan, comparison_text, describe
from pdsim.plan.traffic import busiest, recorded_entries, recording
from pdsim.workloads import BUILT_IN, Workload, WorkloadError, open_workload
from pdsim.workloads.recorded import recorded_workload

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_RETRIES = 10
_FEWEST_TARGETS = 50
"""In a run shorter than this many TTFT targets, an overload has no time to show."""

_search: Search
"""Forked processes inherit it, as a workload cannot be pickled."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, usual = parser.add_argument, Scenario()
    add("trace", metavar="TRACE", help=f"a recording or other trace, or one of {', '.join(BUILT_IN)}")
    add("--gpus", type=at_least(1), metavar="N", help="the budget; with --fit, the GPUs of one endpoint")
    add("--profile", type=Path, nargs="+", action="extend", metavar="FILE", help="what a server may run")
    add("--ttft-target", type=positive, default=usual.ttft_target_s, metavar="SECONDS", help="default 5")
    add("--tpot-target", type=positive, default=usual.tpot_target_s, metavar="SECONDS", help="default 0.05")
    add("--disaggregate", choices=("always", "auto"), default="auto", help="as for `pdproxy serve`")
    add("--load", type=positive, help="today's load in the workload's unit; 1 for a trace with timestamps")
    add(
        "--prefills",
        type=at_least(0),
        metavar="N",
        help="today's prefill servers, to be told which should change role",
    )
    add("--model", help="which model's requests to take from a recording")
    add("--minutes", type=positive, help="how much traffic to play; of a recording, its busiest 30")
    add("--exhaustive", action="store_true", help="try every split, and not only those near the best")
    add("--seed", type=int, default=1)
    add("--jobs", type=int, default=os.cpu_count() or 1, metavar="N", help="processes; default one a core")
    add("--plot", type=Path, metavar="FILE", help=f"draw the plan ({', '.join(_PLOT_SUFFIXES)})")
    add("--json", action="store_true", help="print JSON in place of the table")
    instead = parser.add_argument_group("in place of a plan").add_mutually_exclusive_group().add_argument
    instead("--fit", type=Path, metavar="FILE", help="write a profile that fits the recording")
    instead(
        "--check", action="store_true", help="compare TTFT by --profile PREFILL [DECODE] with the recording's"
    )
    add("--kv-tokens", type=at_least(1024), metavar="N", help="for --fit, if the engines report no capacity")


def main(args: argparse.Namespace) -> int:
    """1: no layout carries the load, or a profile does not fit. 2: the input is wrong."""
    try:
        return (_fit if args.fit else _check if args.check else _plan)(args)
    except (PlanError, WorkloadError) as error:
        _say(f"pdsim plan: {error}")
    except OSError as error:
        _say(f"pdsim plan: {error.filename}: {error.strerror}")
    return 2


def _plan(args: argparse.Namespace) -> int:
    if not args.gpus:
        raise PlanError("give the number of GPUs with --gpus")
    profiles = _profiles(args)
    choices = choices_of_roles(profiles, args.gpus)
    if args.plot:
        _check_plot(args.plot)
    workload, load, duration_s = _traffic(args)
    search = Search(workload, _targets(args, duration_s), args.gpus, args.seed, args.exhaustive)
    results: list[Result] = []
    for found in _explore_all(search, choices, args.jobs):
        _say(f"Tried {len(found)}, of which the best is {describe(max(found, key=_merit).layout)}")
        results += found
    plan = Plan(sorted(results, key=_merit, reverse=True), workload.unit, args.load or load, args.prefills)
    print(json.dumps(plan.to_json(), indent=2) if args.json else plan.to_text())
    _warn(plan, search, profiles)
    if args.plot:
        plan.plot(args.plot)
    capacity = plan.results[0].capacity
    return 0 if capacity and capacity >= (plan.load or 0) else 1


def _fit(args: argparse.Namespace) -> int:
    if not args.gpus:
        raise PlanError("give the number of GPUs of one recorded endpoint with --gpus")
    if args.fit.resolve() == Path(args.trace).resolve():
        raise PlanError("--fit names the profile to write, which would replace the recording")
    entries = recording(args.trace, args.model)
    if all(entry.old_router is not None for entry in entries):
        raise PlanError("another router served this recording, and hid its endpoints: use `pdsim predict`")
    entries = [entry for entry in entries if entry.old_router is None]
    profile = fit_profile(entries, args.fit.stem, args.gpus, args.kv_tokens)
    print(profile.to_yaml())
    if any(entry.ttft_s for entry in entries) and not _compare(args, entries, Roles(profile, profile)):
        _say(f"{args.fit} was not written. Record a quieter time too, or try `pdsim predict`.")
        return 1
    args.fit.write_text(profile.to_yaml(), encoding="utf-8")
    return 0


def _check(args: argparse.Namespace) -> int:
    roles = read_roles(_profile_paths(args))
    return 0 if _compare(args, recording(args.trace, args.model), roles) else 1


def _compare(args: argparse.Namespace, entries: list[Entry], roles: Roles) -> bool:
    comparison = compare_ttft(_stretch(args, entries), roles, _targets(args, None))
    print(comparison_text(comparison))
    if not comparison.is_close:
        _say("This profile does not reproduce the recording, so a plan made with it would be wrong.")
    return comparison.is_close


def _profile_paths(args: argparse.Namespace) -> list[Path]:
    if not args.profile:
        raise PlanError("name at least one hardware profile with --profile; config/profiles has examples")
    return list(dict.fromkeys(args.profile))


def _profiles(args: argparse.Namespace) -> list[Profile]:
    profiles = list(map(read_profile, _profile_paths(args)))
    if len({profile.name for profile in profiles}) < len(profiles):
        raise PlanError("two profiles have the same name; give each its own `name`")
    return profiles


def _stretch(args: argparse.Namespace, entries: list[Entry]) -> list[Entry]:
    minutes = args.minutes or 30
    stretch = busiest(entries, 60 * minutes)
    if len(stretch) < len(entries):
        _say(f"Playing the busiest {minutes:g} minutes: {len(stretch):,} of {len(entries):,} requests")
    return stretch


def _traffic(args: argparse.Namespace) -> tuple[Workload, float | None, float | None]:
    """With today's load and the length of a run, where those are not the workload's own."""
    if (entries := recorded_entries(args.trace, args.model)) is not None:
        return recorded_workload(args.trace, _stretch(args, entries)), 1.0, None
    workload = open_workload(args.trace)
    return workload, 1.0 if workload.span_s else None, args.minutes and 60 * args.minutes


def _targets(args: argparse.Namespace, duration_s: float | None) -> Scenario:
    return Scenario(
        ttft_target_s=args.ttft_target,
        tpot_target_s=args.tpot_target,
        disaggregate=args.disaggregate,
        duration_s=duration_s,
        retries=_RETRIES,
    )


def _explore_all(search: Search, choices: list[Roles], jobs: int) -> Iterator[list[Result]]:
    global _search
    if jobs <= 1:
        yield from map(search.explore, choices)
        return
    _search = search
    with multiprocessing.get_context("fork").Pool(min(jobs, len(choices))) as pool:
        yield from pool.imap(_explore, choices)


def _explore(roles: Roles) -> list[Result]:
    return _search.explore(roles)


def _merit(result: Result) -> tuple[float, int]:
    return result.capacity, -result.layout.gpus


def _warn(plan: Plan, search: Search, profiles: list[Profile]) -> None:
    for profile in profiles:
        if profile.assumed:
            _say(f"Assumed in {profile.name}, not measured: {', '.join(profile.assumed)}")
    workload, capacity = search.workload, plan.results[0].capacity
    own_s = workload.span_s / capacity if workload.span_s and capacity else workload.usual_duration_s
    played_s = min(own_s, search.targets.duration_s or math.inf)
    if played_s < _FEWEST_TARGETS * search.targets.ttft_target_s:
        _say(f"The traffic lasts only {played_s:.0f} s, so the capacities may be too high.")


def _check_plot(path: Path) -> None:
    """Before the search, which can take minutes."""
    if not can_plot():
        raise PlanError("--plot needs matplotlib: pip install matplotlib")
    if path.suffix.lower() not in _PLOT_SUFFIXES or not path.absolute().parent.is_dir():
        raise PlanError(f"--plot needs a file in an existing folder, ending in {', '.join(_PLOT_SUFFIXES)}")


def _say(message: str) -> None:
    print(message, file=sys.stderr)
