"""Start, find and stop real engine servers. Each has a name, and outlives the process that started it."""

import contextlib
import json
import os
import random
import re
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path

from tests.real_engines import install
from tests.real_engines.launches import LAUNCHES, PORT_NAMES

RUNNING = install.CACHE / "running"
START_TIMEOUT_S = 900
# An engine binds its ports long after they are chosen. An ephemeral port could be taken by then.
_UNTRIED_PORTS = iter(random.sample(range(12_000, 28_000), 4000))


@dataclass(frozen=True)
class Server:
    name: str
    pid: int
    born: str | None
    """The process's start time, which tells it from a later process with the same pid."""
    ports: dict[str, int]
    ready_path: str = "/v1/models"

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.ports['http']}"

    @property
    def log(self) -> Path:
        return RUNNING / f"{self.name}.log"

    def alive(self) -> bool:
        return self.born is not None and birth_of(self.pid) == self.born

    def ready(self) -> bool:
        if not self.alive():
            raise RuntimeError(f"{self.name} exited; {self.log} ends:\n{self.log.read_text()[-3000:]}")
        return answers(self.url + self.ready_path)

    def kill(self) -> None:
        if self.alive():
            left_behind = host_tiers_of(self.pid)
            os.killpg(self.pid, signal.SIGKILL)
            wait_until(lambda: not self.alive(), f"{self.name} to exit")
            for file in left_behind:
                Path(file).unlink(missing_ok=True)

    def metric(self, name: str, label: str = "") -> float:
        """The sum of the series of `name` whose labels contain `label`."""
        return metric(f"{self.url}/metrics", name, label)


def metric(url: str, name: str, label: str = "") -> float:
    with urllib.request.urlopen(url, timeout=30) as reply:
        samples = (line.rpartition(" ") for line in reply.read().decode().splitlines())
    return sum(float(value) for key, _, value in samples if key.partition("{")[0] == name and label in key)


def answers(url: str) -> bool:
    try:
        urllib.request.urlopen(url, timeout=5).close()
    except OSError:
        return False
    return True


def wait_until(condition: Callable[[], object], what: str, timeout_s: float = 60) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s} s for {what}")
        time.sleep(0.2)


def free_ports(count: int) -> list[int]:
    return list(islice(filter(is_free, _UNTRIED_PORTS), count))


def is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def birth_of(pid: int) -> str | None:
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if state == "Z" else fields[18]


def host_tiers_of(group: int) -> set[str]:
    """The files in which a process group's vLLM keeps KV. They are in memory, and outlast a kill."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getpgid(int(process.name)) == group:
                found.update(re.findall(r"/dev/shm/vllm_offload_\S+", (process / "maps").read_text()))
    return found


def find(name: str) -> Server | None:
    try:
        server = Server(**json.loads((RUNNING / f"{name}.json").read_text()))
    except FileNotFoundError:
        return None
    return server if server.alive() else None


def spawn(name: str) -> Server:
    ports = dict(zip(PORT_NAMES, free_ports(len(PORT_NAMES)), strict=True))
    launch = LAUNCHES[name](ports)
    environment = os.environ | launch.environment
    # The engines are installed uncompiled; without their bytecode every start takes minutes.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    RUNNING.mkdir(exist_ok=True)
    with open(RUNNING / f"{name}.log", "w") as log:
        process = subprocess.Popen(
            ["nice", "-n", "5", *launch.command],
            env=environment,
            cwd=RUNNING,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    server = Server(name, process.pid, birth_of(process.pid), ports, launch.ready_path)
    (RUNNING / f"{name}.json").write_text(json.dumps(asdict(server)))
    return server


def start(*names: str) -> list[Server]:
    """Return the named servers once they are ready, installing and starting whatever is missing."""
    servers = [find(name) or spawn(name) for name in names]
    for server in servers:
        wait_until(server.ready, f"{server.name} to start", START_TIMEOUT_S)
    return servers


def stop(*names: str) -> None:
    for server in filter(None, map(find, names)):
        server.kill()


@contextlib.contextmanager
def running(*names: str) -> Iterator[list[Server]]:
    """Use the named servers, then stop those that were not running before."""
    ours = [name for name in names if not find(name)]
    try:
        yield start(*names)
    finally:
        stop(*ours)
