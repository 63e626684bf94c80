"""`pdsim replay`: its flags, its checks and its report."""

import argparse
import asyncio
import json
import math
import os
import sys
from pathlib import Path
from typing import Any

import aiohttp
import uvloop

from pdsim.arguments import at_least, positive
from pdsim.model.report import table
from pdsim.model.scenario import Scenario
from pdsim.model.simulation import Outcome, quantile
from pdsim.model.study import Result, Study
from pdsim.replay.player import Player, Target
from pdsim.workloads import BUILT_IN, Workload, WorkloadError, open_workload

KEY_VARIABLE = "PDSIM_API_KEY"
LAG_SHARE = 0.05
"""Timers later than this share of the TTFT target earn a warning."""


class ReplayError(Exception):
    pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"If the router needs an API key, put it in {KEY_VARIABLE}."
    add = parser.add_argument
    add("workload", help=f"a trace file, or one of: {', '.join(BUILT_IN)}")
    add("--url", default="http://127.0.0.1:8000", help="the router [%(default)s]")
    add("--model", help="the model to ask for [the first in /v1/models]")
    add(
        "--load",
        type=positive,
        help="conversations, requests a second or a speed-up, as the workload counts it",
    )
    add("--duration", type=positive, metavar="SECONDS", help="of traffic, in workload time")
    add("--warm-up", type=positive, metavar="SECONDS", help="how much of it is not counted [a quarter]")
    add("--speed", type=positive, default=1.0, help="the --speed of the simulated engines [%(default)s]")
    add("--seed", type=int, default=1)
    add("--ttft-target", type=positive, default=5.0, metavar="SECONDS", help="in workload time [%(default)s]")
    add(
        "--tpot-target", type=positive, default=0.05, metavar="SECONDS", help="in workload time [%(default)s]"
    )
    add("--session-header", action="append", metavar="NAME", help="repeatable [x-session-affinity]")
    add("--no-sessions", action="store_true", help="send no session header")
    add(
        "--retries", type=at_least(0), default=0, metavar="N", help="how often a 429 or 503 is sent again [0]"
    )
    add("--max-context", type=at_least(1), metavar="TOKENS", help="end a conversation before a longer prompt")
    add("--json", type=Path, metavar="FILE", help="also write the figures here")


def main(args: argparse.Namespace) -> int:
    try:
        workload = open_workload(args.workload)
        if args.json:
            args.json.touch()  # fail before the run, not after it
        result = uvloop.run(_replay(workload, args))
        _print_notes(result, args)
        if args.json:
            figures = {name: None if value == math.inf else value for name, value in result.items()}
            args.json.write_text(json.dumps(figures, indent=2) + "\n")
    except (WorkloadError, ReplayError, OSError) as problem:
        print(f"pdsim replay: {problem}", file=sys.stderr)
        return 2
    return 0 if result["requests"] and result["refused"] < 1 else 1


async def _replay(workload: Workload, args: argparse.Namespace) -> dict[str, Any]:
    load = args.load or workload.usual_load
    end_s = args.duration or (math.inf if workload.span_s else workload.usual_duration_s)
    end_s = min(end_s, (workload.span_s or math.inf) / load)
    start_s = args.warm_up or end_s / 4
    if start_s >= end_s:
        raise ReplayError(f"--warm-up must be shorter than the {end_s:g} s that are played")
    # No limit on connections, or the client would queue what the router should. Idle ones close before 5 s.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=3)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as client:
        player = Player(client, await _target(client, args), args.speed, args.retries)
        print(
            f"Playing {workload.name} for {end_s / args.speed:.0f} s; {workload.unit}: {load:g}",
            file=sys.stderr,
        )
        progress = asyncio.create_task(_show_progress(player, end_s))
        try:
            flights = await player.play(
                workload.within(args.max_context).users(load, args.seed), start_s, end_s
            )
        except ExceptionGroup as failed:  # Conversations are drawn in the player's tasks.
            raise failed.exceptions[0] from None
        finally:
            progress.cancel()
    scenario = Scenario(ttft_target_s=args.ttft_target, tpot_target_s=args.tpot_target)
    finished = [each for each in player.flights if start_s <= each.ended_at <= end_s and not each.refused]
    figures = Outcome(flights, finished, end_s - start_s, scenario, player.now).summary()
    del figures["local"], figures["lent"]  # A client cannot see which server did the work.
    # The table of `pdsim run`, less its title, which describes a simulated fleet.
    rows = table(Study(workload, scenario, [args.seed]), load, [Result(args.url, {load: figures})])
    print(rows.partition("\n\n")[2])
    return {
        "version": 1,
        "workload": workload.name,
        "load": load,
        "seed": args.seed,
        "speed": args.speed,
        **figures,
        "failures": dict(player.failures),
        "client_lag_p99_s": quantile(sorted(player.lags_s), 0.99),
    }


async def _target(client: aiohttp.ClientSession, args: argparse.Namespace) -> Target:
    url = args.url.rstrip("/").removesuffix("/v1")
    url = url if "://" in url else f"http://{url}"
    key = os.environ.get(KEY_VARIABLE, "").strip()
    headers = {"authorization": f"Bearer {key}"} if key else {}
    try:
        async with asyncio.timeout(10), client.get(f"{url}/v1/models", headers=headers) as response:
            if response.status in (401, 403):
                raise ReplayError(f"{url} answered {response.status}; put its API key in {KEY_VARIABLE}")
            model = args.model or (await response.json(content_type=None))["data"][0]["id"]
    except (aiohttp.ClientError, TimeoutError) as problem:
        raise ReplayError(f"cannot reach {url}: {problem or 'no answer in 10 s'}") from problem
    except (LookupError, TypeError, ValueError):
        raise ReplayError(f"{url}/v1/models names no model; pass --model") from None
    sessions = () if args.no_sessions else tuple(args.session_header or ["x-session-affinity"])
    return Target(url, model, headers, sessions)


async def _show_progress(player: Player, end_s: float) -> None:
    while sys.stderr.isatty():
        sent, failed = len(player.flights), player.failures.total()
        line = f"{min(1, player.now / end_s):4.0%}  {sent:,} sent, {failed:,} failed"
        print(line, end="\r", file=sys.stderr)
        await asyncio.sleep(0.5)


def _print_notes(result: dict[str, Any], args: argparse.Namespace) -> None:
    for cause, count in result["failures"].items():
        print(f"{count:,} failed: {cause}")
    if not result["requests"]:
        print("No request was sent after the warm-up; raise --duration or --load.")
    if (lag_s := result["client_lag_p99_s"]) > LAG_SHARE * args.ttft_target:
        print(f"This client fell behind by {lag_s:.2f} s (p99), which the times include. Lower --speed.")
