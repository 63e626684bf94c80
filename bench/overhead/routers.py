"""Starting each router in front of the stand-in engines, and reading its cost from the kernel."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from bench.rivals import installed
from pdsim.launch import free_ports
from tests.support.redis import RedisServer

NGINX = """
daemon off; master_process off; pid {folder}/pid; error_log stderr;
events {{ worker_connections 30000; }}
http {{
  access_log off; client_max_body_size 100m; keepalive_requests 100000000;
  client_body_temp_path {folder}; proxy_temp_path {folder};
  upstream engine {{ server 127.0.0.1:{engine}; keepalive 512; keepalive_requests 100000000; }}
  server {{
    listen 127.0.0.1:{port} backlog=8192;
    location / {{
      proxy_pass http://engine; proxy_http_version 1.1; proxy_set_header Connection "";
      proxy_buffering off; proxy_request_buffering off;
    }}
  }}
}}
"""
# The proxy as users run it, with a stopwatch on the garbage collector that runs only when that does.
# It counts its calls from one SIGUSR1 to the next.
PDPROXY = """
import cProfile, gc, os, signal, sys, time
from pdproxy.cli import main
pauses = open(sys.argv.pop(1), "w", buffering=1)
def stopwatch(phase, info, began=[0.0]):
    if phase == "start":
        began[0] = time.thread_time()
    else:
        print(time.thread_time() - began[0], file=pauses)
gc.callbacks.append(stopwatch)
def stop_counting(*_):
    profile.dump_stats(pauses.name + ".part")
    os.rename(pauses.name + ".part", pauses.name + ".profile")
profile = cProfile.Profile()
signal.signal(signal.SIGUSR1, lambda *_: (signal.signal(signal.SIGUSR1, stop_counting), profile.enable()))
sys.exit(main())
"""
_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


@dataclass
class Router:
    name: str
    port: int
    pid: int
    folder: Path
    ready_after_s: float
    redis_pid: int | None

    def cpu_s(self):
        return tree_cpu_s(self.pid)

    def redis_cpu_s(self):
        return tree_cpu_s(self.redis_pid) if self.redis_pid else 0.0

    def memory_bytes(self, field="VmRSS"):
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) * 1024

    def gc_pauses_s(self):
        return [float(line) for line in (self.folder / "pauses").read_text().split()]


def tree_cpu_s(pid):
    """User and system time of a process and its descendants, from the kernel's CPU clock of each."""
    process_clock = (~pid << 3) | 2  # What clock_getcpuclockid gives on Linux.
    children = [
        int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in _read(path).split()
    ]
    return time.clock_gettime(process_clock) + sum(map(tree_cpu_s, children))


def _read(path):
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""


@contextlib.contextmanager
def stand_ins(prefills=2, decodes=2):
    """Yields the port of an unsplit engine, and the flags that name the others."""
    roles = ["whole"] + ["prefill"] * prefills + ["decode"] * decodes
    command = [sys.executable, str(Path(__file__).with_name("standin.py")), *roles]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        whole, *ports = map(int, process.stdout.readline().split())
        yield (
            whole,
            [
                w
                for role, port in zip(roles[1:], ports, strict=True)
                for w in (f"--{role}", f"http://127.0.0.1:{port}")
            ],
        )


@contextlib.contextmanager
def checked_out(version):
    """Yields a folder with that version of pdproxy, which is a commit of this repository or a folder."""
    if Path(version, "pdproxy").is_dir():
        yield Path(version)
        return
    archive = subprocess.run(["git", "archive", version, "pdproxy"], stdout=subprocess.PIPE, check=False)
    if archive.returncode:
        sys.exit(f"--against {version} is neither a commit nor a folder with pdproxy in it.")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        yield Path(folder)


@contextlib.asynccontextmanager
async def started(name, engines, *more_flags, source=None):
    """`source` is a folder that holds the version of pdproxy to run, if not this one."""
    whole, endpoints = engines
    port, admin_port = free_ports(0, 0)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        flags = [*endpoints, "--host", "127.0.0.1", "--port", str(port), *more_flags]
        metrics = (
            f"--prometheus-host 127.0.0.1 --prometheus-port {admin_port} --worker-startup-check-interval 1"
        )
        ready, redis_pid = "/readiness", None
        if name == "nginx":
            (folder / "conf").write_text(NGINX.format(folder=folder, port=port, engine=whole))
            command, ready = ["nginx", "-c", folder / "conf"], "/health"
        elif name == "smg":
            own = "launch --pd-disaggregation --backend vllm --disable-tokenizer-autoload"
            command = [installed(name), *own.split(), *metrics.split(), *flags[len(endpoints) :]]
            ready = "/liveness"
        elif name == "vllm-router":
            command = [installed(name), "--vllm-pd-disaggregation", *metrics.split(), *flags]
        else:
            command = [
                sys.executable,
                "-c",
                PDPROXY,
                folder / "pauses",
                "serve",
                "--admin-port",
                str(admin_port),
                *flags,
            ]
            command += ["--disaggregate", "always"]  # Both legs for every request, as with the rivals.
            if name == "pdproxy+redis":
                redis = stack.enter_context(RedisServer())
                command, redis_pid = [*command, "--redis-url", redis.url], redis.client.info()["process_id"]
        log, began = stack.enter_context((folder / "log").open("w")), time.monotonic()
        process = stack.enter_context(
            subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, cwd=source)
        )
        stack.callback(os.killpg, process.pid, signal.SIGKILL)
        while not _answers(f"http://127.0.0.1:{port}{ready}"):
            if process.poll() is not None or time.monotonic() > began + 60:
                raise RuntimeError(f"{name} did not start:\n{(folder / 'log').read_text()[-2000:]}")
            await asyncio.sleep(0.01)
        if name == "smg":
            _register_with_smg(port, endpoints)
        yield Router(name, port, process.pid, folder, time.monotonic() - began, redis_pid)


def _register_with_smg(port, endpoints):
    """Its flags cannot name the KV connector, and without that it performs no handshake."""
    for flag, url in zip(endpoints[::2], endpoints[1::2], strict=True):
        spec = {"url": url, "worker_type": flag[2:], "runtime_type": "vllm", "kv_connector": "NixlConnector"}
        headers = {"Content-Type": "application/json"}
        _open(
            urllib.request.Request(f"http://127.0.0.1:{port}/workers", json.dumps(spec).encode(), headers)
        ).close()


def _answers(url):
    with contextlib.suppress(OSError), _open(url, timeout=1):
        return True
    return False
