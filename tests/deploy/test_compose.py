"""docker-compose.yml's own commands and files, run as plain processes.

Only the network differs: in place of a container's addresses, each service gets loopback and free ports.
"""

import asyncio
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import aiohttp
import pytest
import yaml

from tests.replicas.processes import Client, chat, eventually, running
from tests.support.redis import HOST, free_port, server_program

ROOT = Path(__file__).parents[2]
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
CONTAINER_PORTS = ("8000", "29000", "6379")
VARIABLES = {"ADMIN_TOKEN": "admin-secret"}


class Host:
    def __init__(self, folder):
        self._folder = folder
        self.ports = {(name, port): str(free_port()) for name in SERVICES for port in CONTAINER_PORTS}

    def url(self, name, port):
        return f"http://{HOST}:{self.ports[name, port]}"

    def run(self, name):
        service = SERVICES[name]
        command = (
            shlex.split(service["command"]) if isinstance(service["command"], str) else service["command"]
        )
        program, *words = [self._localize(word, name) for word in command]
        for volume in service.get("volumes", []):
            source, target, _ = volume.split(":")
            copy = self._folder / f"{name}-{Path(source).name}"
            copy.write_text(self._localize((ROOT / source).read_text(), name))
            words = [str(copy) if word == target else word for word in words]
        environment = {
            key: re.sub(r"\$\{(\w+):-\}", lambda match: VARIABLES.get(match[1], ""), value)
            for key, value in service.get("environment", {}).items()
        }
        found = server_program() if program == "redis-server" else shutil.which(program, path=PATH)
        assert found, f"{program} is not installed; `make haproxy` installs the balancer"
        return running(found, *words, env=os.environ | environment, cwd=self._folder)

    def _localize(self, text, own_name):
        def replace(match):
            if match["other"]:
                return f"{HOST}:{self.ports[match['other'], match['port']]}"
            return self.ports.get((own_name, match[0]), HOST)

        names, ports = "|".join(SERVICES), "|".join(CONTAINER_PORTS)
        own = rf"\b({ports}|0\.0\.0\.0)\b|^{own_name}$"
        return re.sub(rf"(?P<other>{names}):(?P<port>{ports})\b|{own}", replace, text)


async def test_the_stack_serves_through_its_balancer_and_outlives_a_replica_and_redis(tmp_path):
    host = Host(tmp_path)
    async with AsyncExitStack() as stack:
        processes = {name: await stack.enter_async_context(host.run(name)) for name in reversed(SERVICES)}
        http = await stack.enter_async_context(
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True))
        )
        token = {"Authorization": f"Bearer {VARIABLES['ADMIN_TOKEN']}"}
        balancer = Client(http, host.url("balancer", "8000"))
        replicas = [
            Client(http, host.url(name, "8000"), host.url(name, "29000"), token)
            for name in ("replica-1", "replica-2")
        ]

        async def all_healthy(replica):
            return all(endpoint["healthy"] for endpoint in (await replica.state())["endpoints"])

        async def ready(replica):
            assert [name for name, process in processes.items() if process.returncode is not None] == []
            return await replica.ready()

        for replica in replicas:
            await eventually(partial(ready, replica))
            await eventually(partial(all_healthy, replica))
            await eventually(replica.ledger, ("connected", 2))
        await eventually(balancer.ready)

        async def both_served():
            await asyncio.gather(*(balancer.ask(chat(f"question {n}", stream=n > 1), "s") for n in range(4)))
            return all([await replica.metric("pdproxy_requests_total") for replica in replicas])

        await eventually(both_served)
        for name in ("replica-1", "redis"):
            processes[name].kill()
            await processes[name].wait()
            await asyncio.gather(*(balancer.ask(chat(f"after {name} {n}"), "s") for n in range(4)))


def compose_config(*files, **variables):
    for command in (["docker", "compose"], ["docker-compose"]):
        if (
            shutil.which(command[0])
            and not subprocess.run([*command, "version"], capture_output=True).returncode
        ):
            flags = [word for file in files for word in ("-f", file)]
            output = subprocess.check_output(
                [*command, *flags, "config", "--format", "json"], cwd=ROOT, env=os.environ | variables
            )
            return json.loads(output)["services"]
    pytest.skip("Docker Compose is not installed")


def test_compose_accepts_both_files_and_publishes_only_on_loopback():
    services = compose_config("docker-compose.yml", "docker-compose.gpu.yml", MODEL="some/model")
    assert services.keys() == compose_config("docker-compose.yml").keys() == SERVICES.keys()
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {HOST}
    engines = [service for name, service in services.items() if name.startswith(("prefill", "decode"))]
    assert all("some/model" in engine["entrypoint"] and "build" not in engine for engine in engines)
    assert len({engine["environment"]["CUDA_VISIBLE_DEVICES"] for engine in engines}) == 4
