"""`pdsim engine`: serve one simulated engine until told to stop."""

import argparse
import asyncio
import signal
import sys
from dataclasses import fields
from typing import Any

import uvloop

from pdsim.engine.dialects import DIALECTS
from pdsim.engine.server import SimEngine
from pdsim.engine.settings import ROLES, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--engine", choices=DIALECTS, default="vllm", help="whose shapes and handshake to use"
    )
    parser.add_argument("--role", choices=ROLES, default="whole")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8100, help="0 takes any free port")
    parser.add_argument("--bootstrap-port", type=int, default=0, help="the port that decode fetches KV from")
    parser.add_argument("--advertised-host", help="this host as decode reaches it, if --host is a wildcard")
    for setting in fields(Settings):
        default = 1.0 if setting.name == "speed" else setting.default
        is_switch = isinstance(default, bool)
        kind: Any = {"action": argparse.BooleanOptionalAction} if is_switch else {"type": type(default)}
        flag = "--" + setting.name.replace("_", "-")
        parser.add_argument(flag, default=default, help=f"{setting.metadata['help']} [{default}]", **kind)


def main(args: argparse.Namespace) -> int:
    try:
        return uvloop.run(_serve(args))
    except (OSError, OverflowError, ValueError) as problem:
        print(f"pdsim engine: {problem}", file=sys.stderr)
        return 2


async def _serve(args: argparse.Namespace) -> int:
    names = ["host", "port", "bootstrap_port", "advertised_host", *(field.name for field in fields(Settings))]
    async with SimEngine(args.engine, args.role, **{name: getattr(args, name) for name in names}) as engine:
        stopped = asyncio.Event()

        def stop() -> None:
            stopped.set()
            engine.crash()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        print(f"{args.engine} {args.role} at {engine.url} bootstrap port {engine.bootstrap_port}", flush=True)
        await engine.dead.wait()
    return 0 if stopped.is_set() else 1
