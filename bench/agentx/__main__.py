"""Plays aiperf's AgentX scenario through routers, against real vLLM servers with a timed model."""

import argparse
import asyncio
import itertools
import json
import shutil
import sys
import time
from pathlib import Path

from bench import rivals
from bench.agentx import load, predicted, report, servers
from bench.agentx.fleets import FLEETS
from bench.agentx.run import ROUTERS, Run
from pdsim.launch import LaunchError
from pdsim.workloads import WorkloadError, open_workload
from tests.real_engines import install


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench-agentx", description=__doc__)
    add = parser.add_argument
    add("traces", type=Path, help="a folder of WEKA's traces")
    add("--fleets", nargs="+", choices=FLEETS, default=["prefill-bound"])
    add("--routers", nargs="+", choices=ROUTERS, help="by default, pdproxy and each fleet's best rivals")
    add("--seeds", nargs="+", type=int, default=[1])
    add("--conversations", type=int, help="by default, each fleet's own")
    add("--duration", type=float, default=300, help="the measured seconds, after the warm-up")
    add("--side-by-side", action="store_true", help="run the routers at once, each on servers of its own")
    add("--out", type=Path, default=Path("out/agentx"), help="the folder for runs.jsonl and the logs")
    add("--report", action="store_true", help="run nothing, and print all of that folder's runs")
    args = parser.parse_args()
    if not args.traces.is_dir():
        parser.error(f"{args.traces} is not a folder")
    if missing := [program for program in ("unshare", "ip", "mount") if not shutil.which(program)]:
        parser.error(f"it needs Linux with {' and '.join(missing)}")
    return args


async def measure(run: Run, file: Path) -> dict | None:
    Path(run.folder).mkdir(parents=True)
    print(f"{run.fleet}, seed {run.seed}: starting {run.router}", file=sys.stderr)
    began = time.monotonic()
    try:
        result = await run.result() | {"wall_s": round(time.monotonic() - began)}
    except LaunchError as error:
        print(error, file=sys.stderr)
        return None
    with file.open("a") as runs:
        print(json.dumps(result), file=runs)
    print(f"{run.router} answered {result['answered']}, and took {result['wall_s']} s", file=sys.stderr)
    return result


async def measure_all(args: argparse.Namespace, file: Path) -> list[dict | None]:
    results = []
    for fleet, seed in itertools.product(args.fleets, args.seeds):
        conversations, stamp = args.conversations or FLEETS[fleet].conversations, time.strftime("%m%d-%H%M%S")
        traces, folder = str(args.traces.resolve()), args.out.resolve() / f"{stamp}-{fleet}-{seed}"
        runs = [
            Run(fleet, router, seed, conversations, args.duration, traces, str(folder / router))
            for router in dict.fromkeys(args.routers or ("pdproxy", *FLEETS[fleet].rivals))
        ]
        for together in [runs] if args.side_by_side else [[run] for run in runs]:
            results += await asyncio.gather(*(measure(run, file) for run in together))
    return results


def main() -> None:
    args = parse_arguments()
    file = args.out / "runs.jsonl"
    try:
        open_workload(str(args.traces))
        if args.report:
            results = [json.loads(line) for line in file.read_text().splitlines()]
        else:
            # The runs have no network, so everything is installed first.
            install.vllm(), servers.model(), servers.fastokens(), load.aiperf(), rivals.installed("smg")
            results = asyncio.run(measure_all(args, file))
    except (WorkloadError, FileNotFoundError) as error:
        sys.exit(str(error))
    runs = [result | {"traces": str(args.traces)} for result in results if result]
    report.print_runs(runs)
    report.print_distances(runs, [predicted.predict(run) for run in runs])
    sys.exit(None in results)


if __name__ == "__main__":
    main()
