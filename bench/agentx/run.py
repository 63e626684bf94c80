"""One router on one fleet. The run has namespaces of its own, so whatever it starts ends with it."""

import asyncio
import json
import os
import subprocess
import sys
import time
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from bench import rivals
from bench.agentx import events, load, servers
from bench.agentx.fleets import FLEETS, Fleet
from bench.overhead.routers import tree_cpu_s
from pdsim.launch import LOOPBACK, PDPROXY, LaunchError, running

ROUTERS = ("pdproxy", *(name for name in rivals.ROUTERS if not name.startswith("pdproxy")))
PORT = 8000
"""A router's admin port is the one after its own."""
_UNSHARE = ("unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc")
_SET_UP = 'ip link set lo up && mount -t tmpfs tmpfs /dev/shm && exec "$@"'


@dataclass(frozen=True)
class Run:
    fleet: str
    router: str
    seed: int
    conversations: int
    duration_s: float
    traces: str
    folder: str
    """For its logs and aiperf's records."""

    async def result(self) -> dict:
        """Raises LaunchError."""
        return asdict(self) | await self.in_namespaces(__name__)

    async def in_namespaces(self, module: str) -> dict:
        """Run a module that is given this run as JSON, and that prints JSON."""
        command = (
            *_UNSHARE,
            "sh",
            "-c",
            _SET_UP,
            "sh",
            sys.executable,
            "-m",
            module,
            json.dumps(asdict(self)),
        )
        process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)
        try:
            output, _ = await process.communicate()
        finally:
            if process.returncode is None:
                process.kill()
        if process.returncode:
            raise LaunchError(f"the run of {self.router} failed; its logs are in {self.folder}")
        return json.loads(output)


class Reading(NamedTuple):
    at: float
    busy_ticks: int
    all_ticks: int
    """Both are of the whole machine's processors."""
    own_cpu_s: float
    counters: Counter[tuple[str, str]]


async def _read(fleet: list[servers.Server]) -> Reading:
    ticks = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
    idle = ticks[3] + ticks[4]
    return Reading(
        time.monotonic(),
        sum(ticks) - idle,
        sum(ticks),
        tree_cpu_s(os.getpid()),
        await servers.counters(fleet),
    )


def _between(first: Reading, last: Reading, fleet: Fleet, flex_tokens: int = 0) -> dict[str, float]:
    """What the machine and the engines did. The routers' own reports of cache hits cannot be compared."""
    seconds, grown = last.at - first.at, last.counters - first.counters
    # A prefill leg writes one token, so any more are of lent answers. Their prompts never reach decode.
    lent_tokens = max(
        0, grown["prefill", "generation_tokens_total"] - grown["prefill", "request_success_total"]
    )
    lent = lent_tokens / max(1, lent_tokens + grown["decode", "generation_tokens_total"])
    prompt_tokens = max(1, grown["decode", "prompt_tokens_total"] / max(0.01, 1 - lent) - flex_tokens)
    computed = grown["prefill", "local_compute"] + grown["decode", "local_compute"] - flex_tokens
    capacity = seconds * sum(each.prefill_tokens_per_s for each in fleet.prefills)
    return {
        "cpu": (last.busy_ticks - first.busy_ticks) / (last.all_ticks - first.all_ticks),
        "own_cores": (last.own_cpu_s - first.own_cpu_s) / seconds,
        "cache_hits": max(0.0, 1 - computed / prompt_tokens),
        "host_hits": grown["prefill", "external_kv_transfer"] / prompt_tokens,
        "computed_on_decode": grown["decode", "local_compute"] / max(1, computed),
        "lent": lent,
        "pulled": grown["prefill", "p2p"] / prompt_tokens,
        "flex_share": flex_tokens / max(1, capacity - grown["prefill", "local_compute"] + flex_tokens),
        "prefill_busy": grown["prefill", "local_compute"] / capacity,
        "decode_busy": grown["decode", "inter_token_latency_seconds_sum"]
        / (seconds * sum(each.max_requests for each in fleet.decodes)),
    }


def router_command(name: str, fleet: list[servers.Server], port: int = PORT) -> tuple[list[str], str]:
    """The command, and the route that shows it has started."""
    address = ["--host", LOOPBACK, "--port", str(port)]
    endpoints = [word for server in fleet for word in (f"--{server.role}", server.url)]
    if name == "pdproxy":
        return [*PDPROXY, "serve", "--admin-port", str(port + 1), *address, *endpoints], "/ready"
    cache = {"host_kv_tokens": max(fleet[0].timing.kv_tokens, fleet[0].timing.host_tokens)}
    command = [*rivals.ROUTERS[name](rivals.Case("", "vllm", 0, (), cache), 1, port + 1), *address]
    return (command, "/liveness") if name.startswith("smg") else ([*command, *endpoints], "/readiness")


def _with_peer_ports(command: list[str], fleet: list[servers.Server], config: Path) -> list[str]:
    """Only a config file can give each of pdproxy's endpoints a setting of its own."""
    roles = {"prefill": [], "decode": []}
    for server in fleet:
        roles[server.role].append({"url": server.url, "peer_port": server.peer_port})
    config.write_text(json.dumps(roles))
    return [*command[: command.index("--prefill")], "--config", str(config)]


def logged(command: list[str], file: Path) -> list[str]:
    return ["sh", "-c", 'exec "$@" >"$0" 2>&1', str(file), *command]


async def _measure(run: Run) -> dict:
    folder, url, readings = Path(run.folder), f"http://{LOOPBACK}:{PORT}", []

    flex, happenings = Counter(), []

    async def at_window_edge() -> None:
        readings.append(await _read(fleet))
        if not happenings:
            admin_url = f"http://{LOOPBACK}:{PORT + 1}"
            happenings.append(
                asyncio.create_task(events.play(FLEETS[run.fleet], fleet, url, admin_url, flex))
            )
        elif not happenings[0].cancel():
            happenings[0].result()

    async with servers.started(FLEETS[run.fleet], folder) as fleet:
        command, ready = router_command(run.router, fleet)
        if FLEETS[run.fleet].peer_tiers:
            command = _with_peer_ports(command, fleet, folder / "pdproxy.yaml")
        if FLEETS[run.fleet].drains:  # Or decode, which caches every conversation here, would hide the drain.
            command.append("--disaggregate=always")
        async with running(logged(command, folder / "router.log"), url + ready):
            if run.router.startswith("smg"):
                await rivals.register_with_smg(url, fleet, "vllm")
            result = await load.play(
                url, Path(run.traces), run.conversations, run.duration_s, run.seed, folder, at_window_edge
            )
    return result | (_between(*readings, FLEETS[run.fleet], flex["tokens"]) if len(readings) == 2 else {})


if __name__ == "__main__":
    try:
        print(json.dumps(asyncio.run(_measure(Run(**json.loads(sys.argv[1]))))))
    except LaunchError as error:
        sys.exit(str(error))
