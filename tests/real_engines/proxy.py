"""Run `pdproxy serve` as a user would."""

import contextlib
import json
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.real_engines.servers import answers, free_ports, metric, wait_until


@dataclass(frozen=True)
class Proxy:
    url: str
    admin_url: str

    def metric(self, name: str, label: str = "") -> float:
        return metric(f"{self.admin_url}/metrics", name, label)

    def endpoints(self) -> dict[str, dict]:
        with urllib.request.urlopen(f"{self.admin_url}/admin/state", timeout=10) as reply:
            return {endpoint["url"]: endpoint for endpoint in json.load(reply)["endpoints"]}

    def idle(self) -> bool:
        return not any(endpoint["inflight_requests"] for endpoint in self.endpoints().values())


@contextlib.contextmanager
def serving(
    *flags: str, config: dict | None = None, log: Path | None = None, patch: str = ""
) -> Iterator[Proxy]:
    """`patch` is Python code to run in the proxy's process before it starts."""
    port, admin_port = free_ports(2)
    proxy = Proxy(f"http://127.0.0.1:{port}", f"http://127.0.0.1:{admin_port}")
    patched = [
        sys.executable,
        "-c",
        f"{patch}\nimport runpy; runpy.run_module('pdproxy', run_name='__main__')",
    ]
    command = [
        *(patched if patch else [Path(sys.executable).with_name("pdproxy")]),
        "serve",
        f"--port={port}",
        f"--admin-port={admin_port}",
    ]
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        if config:
            print(json.dumps(config), file=file, flush=True)
            command += ["--config", file.name]
        with log.open("w") if log else contextlib.nullcontext() as stderr:
            process = subprocess.Popen([*command, *flags], stderr=stderr)
        try:
            wait_until(
                lambda: process.poll() is not None or answers(f"{proxy.url}/ready"), "pdproxy to be ready"
            )
            assert process.poll() is None, "pdproxy exited"
            yield proxy
        finally:
            process.kill()
            process.wait()
