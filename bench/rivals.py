"""Replays a workload over real sockets through pdproxy, SMG and vllm-router, on fresh simulated engines."""

import argparse
import asyncio
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import aiohttp
import uvloop

from bench.tables import print_table
from pdsim.engine import SimEngine
from pdsim.launch import LOOPBACK, PDPROXY, LaunchError, free_ports, running
from pdsim.model.simulation import quantile

PACKAGES = ("smg==1.13.0", "vllm-router==0.1.17")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pdproxy"
VENV = CACHE / "-".join(("rivals", *(package.split("==")[1] for package in PACKAGES)))
PREFILLS, DECODES = 8, 4
DECODE_KV_TOKENS = 1_370_000
CHARACTERS_PER_TOKEN = 4
# Every router finds the session under a name that it reads.
SESSION_HEADERS = ("x-session-id", "x-smg-routing-key")


@dataclass(frozen=True)
class Case:
    title: str
    engine: str
    load: int
    routers: tuple[str, ...]
    prefill_settings: dict = field(default_factory=dict)

    @property
    def cache_characters(self) -> int:
        """What one prefill endpoint really holds. The rivals are told; pdproxy is not."""
        return self.prefill_settings.get("host_kv_tokens", 686_000) * CHARACTERS_PER_TOKEN


CASES = {
    "tier": Case(
        "vLLM reports 300,000 tokens and holds 1.6 million",
        "vllm",
        96,
        ("pdproxy", "vllm-router-sticky", "smg"),
        {"kv_tokens": 300_000, "host_kv_tokens": 1_600_000, "reports_tiers": False, "step_tokens": 8192},
    ),
    # vllm-router has no SGLang handshake. SMG's sticky policy stands in for it.
    "sglang": Case("SGLang", "sglang", 72, ("pdproxy", "smg-sticky", "smg"), {"step_tokens": 8192}),
    "overload": Case(
        "vLLM, overloaded",
        "vllm",
        160,
        ("pdproxy", "vllm-router-sticky", "vllm-router-programs", "smg"),
        {"step_tokens": 8192},
    ),
}


def pdproxy(disaggregate: str):
    def command(case: Case, speed: float, admin_port: int) -> list[str]:
        # Its times keep their default length in the fleet's time.
        times = {"ttft_target": 5, "tpot_target": 0.05, "max_wait_s": 3600}
        flags = f"serve --engine {case.engine} --disaggregate {disaggregate} --admin-port {admin_port}"
        flags += "".join(f" --{name.replace('_', '-')} {seconds / speed}" for name, seconds in times.items())
        return [*PDPROXY, *flags.split()]

    return command


def smg(policy_flags: str):
    def command(case: Case, speed: float, admin_port: int) -> list[str]:
        # Its timers keep their default length in the fleet's time, and its tree is as large as the caches.
        flags = (
            f"launch --pd-disaggregation --backend {case.engine} --disable-tokenizer-autoload {policy_flags}"
        )
        flags += f" --load-monitor-interval {_scaled(10, speed)} --worker-warmup-secs {_scaled(60, speed)}"
        flags += f" --eviction-interval-secs {_scaled(60, speed)}"
        flags += f" --max-tree-size {PREFILLS * case.cache_characters}"
        return [installed("smg"), *flags.split(), *_common(admin_port)]

    return command


def vllm_router(policy_flags: str, *, programs: bool = False):
    def command(case: Case, speed: float, admin_port: int) -> list[str]:
        flags = f"--vllm-pd-disaggregation {policy_flags} --eviction-interval-secs {_scaled(120, speed)}"
        flags += f" --max-tree-size {case.cache_characters}"
        more = _program_scheduling(speed) if programs else []
        return [installed("vllm-router"), *flags.split(), *more, *_common(admin_port)]

    return command


def _program_scheduling(speed: float) -> list[str]:
    """Set up as its documentation advises, with sessions that keep their place across a tool call.

    It admits sessions by decode's capacity. So that it also protects prefill's caches, each decode endpoint
    is limited to its share of the 64 sessions that those hold.
    """
    seconds = {
        "metrics_interval_seconds": 1,
        "queue_timeout_seconds": 600,
        "force_resume_timeout_seconds": 300,
        "paused_retention_ttl_seconds": 1800,
        "max_acting_ttl_seconds": 60,
    }
    config = {name: value / speed for name, value in seconds.items()} | {
        "program_scheduling_enable_key": "auto",
        "token_capacity_per_dp_rank": DECODE_KV_TOKENS,
        "max_active_programs_per_target": 64 // DECODES,
        "enable_batch_gain_admission": False,
        "global_queue": True,
        "pd": {"automatic_ttl": True, "ttl_online": True, "prefill_kv_window_seconds": 10 / speed},
    }
    return ["--enable-program-scheduling", "--program-scheduling-config-json", json.dumps(config)]


ROUTERS = {
    "pdproxy": pdproxy("always"),
    "pdproxy-auto": pdproxy("auto"),
    "smg": smg("--policy cache_aware"),
    "smg-sticky": smg("--policy manual --assignment-mode min_group"),
    "smg-least": smg("--policy cache_aware --decode-policy least_load"),
    "vllm-router-least": vllm_router("--policy sticky_least_loaded --decode-policy power_of_two"),
    "vllm-router-cache": vllm_router("--policy cache_aware"),
    "vllm-router-hash": vllm_router("--policy consistent_hash"),
    "vllm-router-sticky": vllm_router("--policy sticky_least_loaded"),
    "vllm-router-programs": vllm_router("--policy sticky_least_loaded", programs=True),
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


async def measure(case: Case, router: str, seed: int, args: argparse.Namespace) -> dict:
    # Decode passes on prefill's cached count, as current vLLM does.
    settings = {"speed": args.speed, "carries_cached": True, "log_size": 0}
    # Large blocks and a dozen tokens an event keep the simulation cheap.
    settings |= {"block_tokens": 256, "event_gap_s": 0.3 / args.speed}
    async with AsyncExitStack() as stack:
        engines = [
            await stack.enter_async_context(
                SimEngine(case.engine, role, reports_capacity=args.capacity, **settings, **more)
            )
            for role, more in [("prefill", case.prefill_settings)] * PREFILLS + [("decode", {})] * DECODES
        ]
        port, admin_port = free_ports(0, 0)
        url = f"http://{LOOPBACK}:{port}"
        command = [*ROUTERS[router](case, args.speed, admin_port), "--host", LOOPBACK, "--port", str(port)]
        if router.startswith("smg"):
            await stack.enter_async_context(running(command, f"{url}/liveness"))
            await register_with_smg(url, engines, case.engine)
        else:
            command += [word for engine in engines for word in (f"--{engine.role}", engine.url)]
            ready = "/ready" if router.startswith("pdproxy") else "/readiness"
            await stack.enter_async_context(running(command, url + ready))
        async with asyncio.TaskGroup() as group:
            replay = group.create_task(_replay(url, args.load or case.load, seed, args))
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


async def register_with_smg(url: str, engines: list[SimEngine], kind: str) -> None:
    """SMG's flags cannot name the KV connector, and without it SMG has decode compute every prompt again."""
    async with aiohttp.ClientSession(url, raise_for_status=True) as client, asyncio.timeout(60):
        for engine in engines:
            spec = {"url": engine.url, "worker_type": engine.role, "runtime_type": kind}
            spec |= (
                {"kv_connector": "NixlConnector"}
                if kind == "vllm"
                else {"bootstrap_port": engine.bootstrap_port}
            )
            await client.post("/workers", json=spec)
        while True:
            workers = (await (await client.get("/workers")).json())["workers"]
            if sum(worker["is_healthy"] for worker in workers) == len(engines):
                return
            await asyncio.sleep(0.2)


async def _replay(url: str, load: float, seed: int, args: argparse.Namespace) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        flags = f"--url {url} --model sim --seed {seed} --speed {args.speed} --load {load} --retries 10"
        flags += f" --duration {args.duration} --warm-up {args.duration / 3}"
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


def row(case: Case, router: str, args: argparse.Namespace) -> list:
    results = []
    for seed in args.seeds:
        try:
            results.append(uvloop.run(measure(case, router, seed, args)))
        except* LaunchError as problems:
            sys.exit(f"{router}: {problems.exceptions[0]}")
        if args.jsonl:
            with args.jsonl.open("a") as file:
                conditions = {"case": case.title, "capacity": args.capacity, "sessions": args.sessions}
                print(json.dumps(results[-1] | conditions), file=file)

    def mean(name: str) -> float:
        return fmean(math.inf if result[name] is None else result[name] for result in results)

    times = [mean(f"ttft_{name}_s") for name in ("mean", "p99", "max")]
    return [
        f"{case.title}, {args.load or case.load:g} conversations",
        f"`{router}`",
        f"{mean('served_per_s'):.2f}",
        *("never" if seconds == math.inf else f"{seconds:.1f}" for seconds in times),
        *(f"{mean(name):.1%}" for name in ("over_a_minute", "attainment", "cache_hits")),
        sum(sum(result["failures"].values()) for result in results),
        f"{max(mean('client_lag_p99_s'), mean('engine_lag_p99_s')):.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workload", help="a trace file or a built-in workload")
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--routers", nargs="+", choices=ROUTERS, help="by default, those that suit each case")
    add("--load", type=float, help="by default, each case's own")
    add("--duration", type=float, default=1080, help="seconds of fleet time; the first third is not counted")
    add("--speed", type=float, default=10, help="how many times faster than real time the engines run")
    add("--seeds", nargs="+", type=int, default=[1])
    add("--no-capacity", dest="capacity", action="store_false", help="engines hide their KV size")
    add("--no-sessions", dest="sessions", action="store_false", help="send no session header")
    add("--jsonl", type=Path, help="append each run's figures here")
    args = parser.parse_args()
    columns = ["Engines", "Router", "Requests/s", "Mean TTFT (s)", "p99", "Max", "Over a minute"]
    columns += ["In target", "Cache hits", "Failed"]
    cases = [CASES[name] for name in args.cases]
    rows = (row(case, router, args) for case in cases for router in args.routers or case.routers)
    print_table([*columns, "Timer lag p99 (s)"], rows)


if __name__ == "__main__":
    main()
