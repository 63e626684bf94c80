"""`pdsim run`: compare routing policies on one workload and one fleet."""

import argparse
import gc
import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pdproxy.routing.settings import RoutingSettings
from pdsim.arguments import at_least, positive
from pdsim.model.fleets import FLEETS, fleet_for, with_engine
from pdsim.model.report import Progress, can_plot, plot, table, to_json
from pdsim.model.runs import Runs
from pdsim.model.scenario import Scenario
from pdsim.model.simulation import LIMIT, POLICIES
from pdsim.model.study import Study
from pdsim.plan.profiles import PlanError
from pdsim.plan.search import Layout, read_roles
from pdsim.workloads import BUILT_IN, Workload, WorkloadError, open_workload


def _policies(text: str) -> list[str]:
    names = [name.strip().lower().replace("_", "-") for name in text.split(",") if name.strip()]
    if unknown := [name for name in names or [text] if name not in POLICIES]:
        raise argparse.ArgumentTypeError(f"no policy {unknown[0]!r}; choose from {', '.join(POLICIES)}")
    return list(dict.fromkeys(names))


def _fleet(text: str) -> str | Path:
    if text.lower() in FLEETS:
        return text.lower()
    if not Path(text).expanduser().is_file():
        raise argparse.ArgumentTypeError(f"no fleet or file {text!r}; choose from {', '.join(FLEETS)}")
    return Path(text)


def _setting(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    try:
        RoutingSettings.model_validate({name: value})
    except ValidationError as error:
        raise argparse.ArgumentTypeError(f"{text}: {error.errors()[0]['msg']}") from error
    return name, value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count, usual = at_least(1), Scenario()
    add = parser.add_argument
    add("workload", nargs="?", default="agents", help=f"a trace's path, or one of {', '.join(BUILT_IN)}")
    add("--policies", type=_policies, default=list(POLICIES), help=f"any of {','.join(POLICIES)}")
    add("--load", type=positive, help="conversations, requests/s or a speed-up, as the workload counts it")
    add("--goodput", action="store_true", help="also search for each policy's goodput, from --load")
    add("--seeds", type=count, default=1, help="average over this many runs (default 1)")
    add("--first-seed", type=int, default=1, metavar="N")
    add("--duration", type=positive, metavar="SECONDS", help="of traffic; its start is not counted")
    add("--json", type=Path, metavar="FILE", help="write every figure here")
    add("--plots", type=Path, metavar="FOLDER", help="plot work and waiting here; by load with --goodput")
    add("--cache", type=Path, metavar="FILE", help="keep finished runs here, and use them again")

    add = parser.add_argument_group("the fleet (each flag changes what --fleet gives)").add_argument
    add(
        "--fleet",
        type=_fleet,
        default="small-cache",
        help=f"one of {', '.join(FLEETS)} (the default is the first), or a profile",
    )
    add("--profile", type=Path, nargs="+", metavar="FILE", help="your own hardware: PREFILL [DECODE]")
    add("--engine", type=str.lower, choices=("vllm", "sglang"))
    add("--prefills", type=at_least(0), help="prefill servers; with 0, the engines are unsplit")
    add("--decodes", type=count, help="decode servers")
    add("--batch-tokens", type=count, help="chunk and batch prompts into steps of this size")
    add("--long-prefill-tokens", type=count, help="the most that one prompt takes of a step")
    add("--shortest-first", action="store_true", help="engines start the prompt with the least work first")
    add("--tokens-per-step", type=at_least(1.0), help="above 1: speculative decoding")
    add("--host-tokens", type=at_least(0), help="the size of each prefill rank's cache in host memory")
    add("--store-tokens", type=at_least(0), help="the size of a KV store that the prefill ranks share")
    add("--lose-prefill-at", type=positive, metavar="SECONDS", help="when one prefill server is lost")
    add(
        "--no-capacity",
        action="store_true",
        help="engines report neither their KV capacity nor their settings",
    )
    add("--no-settings", action="store_true", help="engines hide their host cache and how they schedule")
    add("--no-cached-tokens", action="store_true", help="engines do not report cached tokens")
    add("--no-sessions", action="store_true", help="clients send no session header")

    add = parser.add_argument_group("the router").add_argument
    add("--replicas", type=count, default=1, help="of pdproxy; a rival always runs as one process")
    add("--disaggregate", choices=("always", "auto"), help="with auto, the rivals get Dynamo's rule")
    add("--ttft-target", type=positive, default=usual.ttft_target_s, metavar="SECONDS")
    add("--tpot-target", type=positive, default=usual.tpot_target_s, metavar="SECONDS")
    add("--set", type=_setting, action="append", default=[], metavar="NAME=VALUE", help="a routing setting")


def _scenario(args: argparse.Namespace, workload: Workload) -> Scenario:
    profiles = [args.fleet] if isinstance(args.fleet, Path) else args.profile
    fleet = fleet_for("small-cache" if isinstance(args.fleet, Path) else args.fleet, workload)
    if profiles:
        fleet = Layout(read_roles(profiles), len(fleet.prefills), len(fleet.decodes)).scenario(Scenario())
    prefill = replace(fleet.prefills[0], **_given(host_tokens=args.host_tokens))
    decode = replace(fleet.decodes[0], **_given(tokens_per_step=args.tokens_per_step))
    prefills = len(fleet.prefills) if args.prefills is None else args.prefills
    if args.lose_prefill_at and prefills < 2:
        raise WorkloadError("--lose-prefill-at needs at least two prefill servers")
    if not prefills:
        decode = replace(decode, prefix_cache=True)
    needs_steps = args.long_prefill_tokens or args.shortest_first
    fleet = replace(
        fleet, prefills=(prefill,) * prefills, decodes=(decode,) * (args.decodes or len(fleet.decodes))
    )
    if args.engine or not profiles:
        fleet = with_engine(fleet, args.engine or fleet.engine)
    return replace(
        fleet,
        batch_tokens=args.batch_tokens or fleet.batch_tokens or (8192 if needs_steps else None),
        shortest_first=args.shortest_first or fleet.shortest_first,
        reports_capacity=not args.no_capacity,
        reports_settings=fleet.reports_settings and not (args.no_settings or args.no_capacity),
        reports_cached=not args.no_cached_tokens,
        sessions=not args.no_sessions,
        replicas=args.replicas,
        ttft_target_s=args.ttft_target,
        tpot_target_s=args.tpot_target,
        routing=dict(args.set),
        **_given(
            long_prefill_tokens=args.long_prefill_tokens,
            store_tokens=args.store_tokens,
            lose_prefill_at_s=args.lose_prefill_at,
            disaggregate=args.disaggregate,
            duration_s=args.duration,
        ),
    )


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _usual_load(workload: Workload, scenario: Scenario) -> float:
    """The workload's usual load, scaled by how fast this fleet computes prompts."""
    usual, own = (
        sum(server.ranks * server.prefill_tokens_per_s for server in each.prefills or each.decodes)
        for each in (Scenario(), scenario)
    )
    return float(f"{workload.usual_load * own / usual:.3g}")


def main(args: argparse.Namespace) -> int:
    try:
        _run(args)
    except (WorkloadError, PlanError, OSError) as error:
        print(f"pdsim run: {error}", file=sys.stderr)
        return 2
    return 0


def _run(args: argparse.Namespace) -> None:
    workload = open_workload(args.workload)
    scenario = _scenario(args, workload)
    gc.set_threshold(100_000)  # A run makes many objects and few cycles.
    if args.plots and not can_plot():
        raise OSError("--plots needs matplotlib: pip install matplotlib")
    for folder in filter(None, (args.plots, args.json and args.json.parent)):
        folder.mkdir(parents=True, exist_ok=True)
    policies = [policy for policy in args.policies if scenario.prefills or policy != LIMIT]
    load = args.load or _usual_load(workload, scenario)
    load = max(1, round(load)) if workload.closed else load
    with Progress(len(policies)) as progress:
        study = Study(
            workload,
            scenario,
            range(args.first_seed, args.first_seed + args.seeds),
            progress.show,
            Runs(args.cache),
        )
        results = []
        for policy in policies:
            results.append(study.measure(policy, load, search=args.goodput))
            progress.done += 1
    print(table(study, load, results))
    if args.json:
        args.json.write_text(json.dumps(to_json(study, load, results), indent=2) + "\n")
    if args.plots:
        plot(study, load, results, args.plots)
