"""Replays one workload through pdproxy, SMG and vllm-router, each on a fresh simulated reference fleet."""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import uvloop

from pdsim.engine import SimEngine
from pdsim.launch import LOOPBACK, PDPROXY, LaunchError, free_ports, running
from pdsim.model.simulation import quantile

PACKAGES = ("smg==1.13.0", "vllm-router==0.1.17")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pdproxy"
VENV = CACHE / "-".join(("rivals", *(package.split("==")[1] for package in PACKAGES)))
PREFILLS, DECODES = 8, 4
PREFILL_CACHE_CHARACTERS = 686_000 * 4
# Every router finds the session under a name that it reads.
SESSION_HEADERS = ("x-session-id", "x-smg-routing-key")


def pdproxy(disaggregate: str):
    def command(speed: float, admin_port: int) -> list[str]:
        flags = f"serve --disaggregate {disaggregate} --admin-port {admin_port}"
        flags += f" --ttft-target {5 / speed} --tpot-target {0.05 / speed} --max-wait-s {60 / speed}"
        return [*PDPROXY, *flags.split()]

    return command


def smg(policy_flags: str):
    def command(speed: float, admin_port: int) -> list[str]:
        # Its timers keep their default length in the fleet's time, and its tree is as large as the caches.
        flags = f"launch --pd-disaggregation --backend vllm --disable-tokenizer-autoload {policy_flags}"
        flags += f" --load-monitor-interval {_scaled(10, speed)} --worker-warmup-secs {_scaled(60, speed)}"
        flags += f" --eviction-interval-secs {_scaled(60, speed)}"
        flags += f" --max-tree-size {PREFILLS * PREFILL_CACHE_CHARACTERS}"
        return [installed("smg"), *flags.split(), *_common(admin_port)]

    return command


def vllm_router(policy_flags: str):
    def command(speed: float, admin_port: int) -> list[str]:
        flags = f"--vllm-pd-disaggregation {policy_flags} --eviction-interval-secs {_scaled(120, speed)}"
        flags += f" --max-tree-size {PREFILL_CACHE_CHARACTERS}"
        return [installed("vllm-router"), *flags.split(), *_common(admin_port)]

    return command


ROUTERS = {
    "pdproxy": pdproxy("always"),
    "pdproxy-auto": pdproxy("auto"),
    "smg": smg("--policy cache_aware"),
    "smg-sticky": smg("--policy manual --assignment-mode min_group"),
    "vllm-router-cache": vllm_router("--policy cache_aware"),
    "vllm-router-hash": vllm_router("--policy consistent_hash"),
    "vllm-router-sticky": vllm_router("--policy sticky_least_loaded"),
}


def _scaled(seconds: int, speed: float) -> int:
    return max(1, round(seconds / speed))


def _common(admin_port: int) -> list[str]:
    metrics = ["--prometheus-host", LOOPBACK, "--prometheus-port", str(admin_port)]
    return [*metrics, "--worker-startup-check-interval", "1"]


def installed(program: str) -> str:
    if not (VENV / "ready").exists():
        print(f"Installing {' and '.join(PACKAGES)} in {VENV}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
        subprocess.run([VENV / "bin/pip", "install", "--quiet", *PACKAGES], check=True)
        (VENV / "ready").touch()
    return str(VENV / "bin" / program)


async def measure(router: str, seed: int, args: argparse.Namespace) -> dict:
    # Decode passes on prefill's cached count, as current vLLM does.
    settings = {"speed": args.speed, "carries_cached": True, "log_size": 0}
    # Large blocks and a dozen tokens an event keep the simulation cheap.
    settings |= {"block_tokens": 256, "event_gap_s": 0.3 / args.speed}
    async with AsyncExitStack() as stack:
        engines = [
            await stack.enter_async_context(
                SimEngine("vllm", role, reports_capacity=args.capacity, **settings)
            )
            for role in ["prefill"] * PREFILLS + ["decode"] * DECODES
        ]
        port, admin_port = free_ports(0, 0)
        url = f"http://{LOOPBACK}:{port}"
        command = [*ROUTERS[router](args.speed, admin_port), "--host", LOOPBACK, "--port", str(port)]
        if router.startswith("smg"):
            await stack.enter_async_context(running(command, f"{url}/liveness"))
            await _register_with_smg(url, engines)
        else:
            command += [word for engine in engines for word in (f"--{engine.role}", engine.url)]
            ready = "/ready" if router.startswith("pdproxy") else "/readiness"
            await stack.enter_async_context(running(command, url + ready))
        replay = asyncio.create_task(_replay(url, seed, args))
        lag_s = await _timer_lag_p99_s(replay) * args.speed
        result = await replay | {"engine_lag_p99_s": lag_s}

    def total(counter: str) -> int:
        return sum(engine.counters[counter] for engine in engines)

    # Seen from the engines, warm-up included: a check on what the router told its client.
    counters = ("computed_tokens", "transfers", "stale_reads", "expired")
    result["engine_requests"] = total("requests")
    decode_computed = sum(e.counters["computed_tokens"] for e in engines if e.role == "decode")
    return (
        result
        | {"router": router, "decode_computed_tokens": decode_computed}
        | {c: total(c) for c in counters}
    )


async def _timer_lag_p99_s(until: asyncio.Task) -> float:
    """How late the engines' timers run. A machine too slow for the --speed shows here."""
    lags_s = []
    while not until.done():
        due = time.monotonic() + 0.02
        await asyncio.sleep(0.02)
        lags_s.append(max(0, time.monotonic() - due))
    return quantile(sorted(lags_s), 0.99)


async def _register_with_smg(url: str, engines: list[SimEngine]) -> None:
    """SMG's flags cannot name the KV connector, and without it SMG has decode compute every prompt again."""
    async with aiohttp.ClientSession(url, raise_for_status=True) as client, asyncio.timeout(60):
        for engine in engines:
            spec = {"url": engine.url, "worker_type": engine.role, "runtime_type": "vllm"}
            await client.post("/workers", json=spec | {"kv_connector": "NixlConnector"})
        while True:
            workers = (await (await client.get("/workers")).json())["workers"]
            if sum(worker["is_healthy"] for worker in workers) == len(engines):
                return
            await asyncio.sleep(0.2)


async def _replay(url: str, seed: int, args: argparse.Namespace) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        flags = f"--url {url} --model sim --seed {seed} --speed {args.speed} --load {args.load}"
        flags += f" --duration {args.duration} --warm-up {args.duration / 4}"
        flags += (
            "".join(f" --session-header {name}" for name in SESSION_HEADERS)
            if args.sessions
            else " --no-sessions"
        )
        command = ["-m", "pdsim", "replay", args.workload, "--json", report, *flags.split()]
        replay = await asyncio.create_subprocess_exec(sys.executable, *command, stdout=subprocess.DEVNULL)
        if await replay.wait() not in (0, 1):
            raise LaunchError("the replay failed")
        return json.loads(report.read_text())


def row(result: dict) -> str:
    times = [result[f"ttft_{name}_s"] for name in ("p50", "p90", "p99", "max")]
    cells = [result["router"], result["seed"], result["requests"], sum(result["failures"].values())]
    cells += [f"{result['attainment']:.1%}", f"{result['cache_hits']:.1%}"]
    cells += ["never" if seconds is None else f"{seconds:.1f}" for seconds in times]
    cells += [
        f"{(result['tpot_p90_s'] or 0) * 1000:.0f}",
        f"{max(result['client_lag_p99_s'], result['engine_lag_p99_s']):.2f}",
    ]
    return "| " + " | ".join(map(str, cells)) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", help="a trace file or a built-in workload")
    parser.add_argument("--routers", nargs="+", choices=ROUTERS, default=list(ROUTERS))
    parser.add_argument("--load", type=float, default=64)
    parser.add_argument("--duration", type=float, default=2400, help="seconds of fleet time")
    parser.add_argument("--speed", type=float, default=20)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument(
        "--no-capacity", dest="capacity", action="store_false", help="engines hide their KV size"
    )
    parser.add_argument("--no-sessions", dest="sessions", action="store_false", help="send no session header")
    parser.add_argument("--jsonl", type=Path, help="append each run's figures here")
    args = parser.parse_args()
    columns = [
        "Router",
        "Seed",
        "Requests",
        "Failed",
        "In target",
        "Cache hits",
        "TTFT p50, s",
        "p90",
        "p99",
        "max",
    ]
    columns += ["TPOT p90, ms", "Timer lag p99, s"]
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|", flush=True)
    for seed in args.seeds:
        for router in args.routers:
            try:
                result = uvloop.run(measure(router, seed, args))
            except LaunchError as problem:
                sys.exit(f"{router}: {problem}")
            print(row(result), flush=True)
            if args.jsonl:
                with args.jsonl.open("a") as file:
                    print(
                        json.dumps(result | {"capacity": args.capacity, "sessions": args.sessions}), file=file
                    )


if __name__ == "__main__":
    main()
