"""What pdproxy costs, beside its rivals and by itself: `make bench`. Linux only."""

import argparse
import asyncio
import gc
import resource
import subprocess
import sys

import uvloop

from bench.overhead import calls, overload, plumbing, race, scale, scheduling, versions

PARTS = {
    "race": race.race,
    "versions": versions.versions,
    "calls": calls.calls,
    "plumbing": lambda args: plumbing.plumbing(args.rounds),
    "memory": lambda args: scale.memory(),
    "delays": lambda args: scale.delays(6 * args.seconds),
    "sizes": lambda args: scale.sizes(),
    "growth": lambda args: scale.growth(3 * args.seconds),
    "overload": lambda args: overload.overload(),
    "scheduling": lambda args: scheduling.stalls(),
    "fleet": lambda args: asyncio.to_thread(
        subprocess.run, [sys.executable, "-m", "bench.fleet"], check=True
    ),
    "routing-memory": lambda args: scheduling.memory(),
    "start-up": lambda args: scale.start_up(),
}
ROUTERS = [*race.OURS, *race.RIVALS, "nginx"]

parser = argparse.ArgumentParser(prog="python -m bench.overhead", description=__doc__)
parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
parser.add_argument("--routers", nargs="+", choices=ROUTERS, default=ROUTERS)
parser.add_argument(
    "--shapes",
    nargs="+",
    choices=race.SHAPES,
    default=list(race.SHAPES),
    help="prefills and decodes to race on",
)
parser.add_argument("--against", metavar="COMMIT_OR_FOLDER", help="compare with another version of pdproxy")
parser.add_argument("--rounds", type=int, default=7)
parser.add_argument("--seconds", type=float, default=1, help="the length of one measurement")
arguments = parser.parse_args()
most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
gc.disable()  # The client's own pauses would count as the router's.
for part in arguments.parts:
    uvloop.run(PARTS[part](arguments))
