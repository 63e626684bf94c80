"""`pdsim run`: compare routing policies on one workload and one fleet."""

import argparse
import json
import math
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from pdproxy.routing.settings import RoutingSettings
from pdsim.model.report import Progress, can_plot, plot, table, to_json
from pdsim.model.scenario import DECODE_H200, PREFILL_H200, Scenario
from pdsim.model.simulation import LIMIT, POLICIES
from pdsim.model.study import Study
from pdsim.workloads import BUILT_IN, WorkloadError, open_workload


def _number(kind: Callable[[str], float], least: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        value = kind(text)
        if not least <= value < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return value

    parse.__name__ = kind.__name__
    return parse


def _policies(text: str) -> list[str]:
    names = [name.strip().lower().replace("_", "-") for name in text.split(",") if name.strip()]
    if unknown := [name for name in names or [text] if name not in POLICIES]:
        raise argparse.ArgumentTypeError(f"no policy {unknown[0]!r}; choose from {', '.join(POLICIES)}")
    return list(dict.fromkeys(names))


def _setting(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    try:
        RoutingSettings.model_validate({name: value})
    except ValidationError as error:
        raise argparse.ArgumentTypeError(f"{text}: {error.errors()[0]['msg']}") from error
    return name, value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count, positive, usual = _number(int, 1), _number(float, 0.001), Scenario()
    add = parser.add_argument
    add("workload", nargs="?", default="agents", help=f"a trace's path, or one of {', '.join(BUILT_IN)}")
    add("--policies", type=_policies, default=list(POLICIES), help=f"any of {','.join(POLICIES)}")
    add("--load", type=positive, help="conversations, requests/s or a speed-up, as the workload counts it")
    add("--goodput", action="store_true", help="also search for each policy's goodput, from --load")
    add("--seeds", type=count, default=1, help="average over this many runs (default 1)")
    add("--first-seed", type=int, default=1, metavar="N")
    add("--duration", type=positive, metavar="SECONDS", help="of traffic; the first fifth is not counted")
    add("--json", type=Path, metavar="FILE", help="write every figure here")
    add("--plots", type=Path, metavar="FOLDER", help="write ttft.png and, with --goodput, attainment.png")

    add = parser.add_argument_group("the fleet (default: the reference fleet)").add_argument
    add("--prefills", type=_number(int, 0), default=len(usual.prefills), help="0: the engines are unsplit")
    add("--decodes", type=count, default=len(usual.decodes))
    add("--batch-tokens", type=count, help="chunk and batch prompts into steps of this size")
    add("--long-prefill-tokens", type=count, help="the most that one prompt takes of a step")
    add("--tokens-per-step", type=_number(float, 1), default=1.0, help="above 1: speculative decoding")
    add(
        "--store-tokens", type=count, default=0, help="the size of a KV store shared by the prefill endpoints"
    )
    add("--no-capacity", action="store_true", help="engines do not report their KV capacity")
    add("--no-cached-tokens", action="store_true", help="engines do not report cached tokens")
    add("--no-sessions", action="store_true", help="clients send no session header")

    add = parser.add_argument_group("the router").add_argument
    add("--replicas", type=count, default=1)
    add("--disaggregate", choices=("always", "auto"), default="always", help="auto: rivals get Dynamo's rule")
    add("--ttft-target", type=positive, default=usual.ttft_target_s, metavar="SECONDS")
    add("--tpot-target", type=positive, default=usual.tpot_target_s, metavar="SECONDS")
    add("--set", type=_setting, action="append", default=[], metavar="NAME=VALUE", help="a routing setting")


def _scenario(args: argparse.Namespace) -> Scenario:
    return Scenario(
        prefills=(PREFILL_H200,) * args.prefills,
        decodes=(replace(DECODE_H200, tokens_per_step=args.tokens_per_step),) * args.decodes,
        batch_tokens=args.batch_tokens or (8192 if args.long_prefill_tokens else None),
        long_prefill_tokens=args.long_prefill_tokens,
        store_tokens=args.store_tokens,
        reports_capacity=not args.no_capacity,
        reports_cached=not args.no_cached_tokens,
        sessions=not args.no_sessions,
        replicas=args.replicas,
        disaggregate=args.disaggregate,
        ttft_target_s=args.ttft_target,
        tpot_target_s=args.tpot_target,
        duration_s=args.duration,
        routing=dict(args.set),
    )


def main(args: argparse.Namespace) -> int:
    try:
        _run(args)
    except (WorkloadError, OSError) as error:
        print(f"pdsim run: {error}", file=sys.stderr)
        return 2
    return 0


def _run(args: argparse.Namespace) -> None:
    workload, scenario = open_workload(args.workload), _scenario(args)
    if args.plots and not can_plot():
        raise OSError("--plots needs matplotlib: pip install 'pdproxy[plots]'")
    for folder in filter(None, (args.plots, args.json and args.json.parent)):
        folder.mkdir(parents=True, exist_ok=True)
    policies = [policy for policy in args.policies if args.prefills or policy != LIMIT]
    load = args.load or workload.usual_load * (args.prefills + args.decodes) / 12
    load = max(1, round(load)) if workload.closed else load
    with Progress(len(policies)) as progress:
        study = Study(workload, scenario, range(args.first_seed, args.first_seed + args.seeds), progress.show)
        results = []
        for policy in policies:
            results.append(study.measure(policy, load, search=args.goodput))
            progress.done += 1
    print(table(study, load, results))
    if args.json:
        args.json.write_text(json.dumps(to_json(study, load, results), indent=2) + "\n")
    if args.plots:
        plot(study, load, results, args.plots)
