"""Replicas as real processes, in front of simulated engines in this one."""

import asyncio
import contextlib
import json
import sys
import tempfile
import time

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from pdsim.engine import SimEngine, expected_text
from tests.sim.legs import Answer

CHAT = "/v1/chat/completions"


def chat(text, **fields):
    return {"model": "sim", "messages": [{"role": "user", "content": text}], "max_tokens": 4, **fields}


async def eventually(read, expected=True, timeout_s=90):
    """Wait until the coroutine function returns what is expected."""
    deadline, seen = time.monotonic() + timeout_s, None
    while time.monotonic() < deadline:
        with contextlib.suppress(aiohttp.ClientError):
            if (seen := await read()) == expected:
                return
        await asyncio.sleep(0.02)
    raise AssertionError(f"{seen} never became {expected}")


@contextlib.asynccontextmanager
async def running(*command, **options):
    """The process has `output()`, which is also printed at the end, for a failing test's report."""
    with tempfile.NamedTemporaryFile("a") as log, open(log.name) as reader:
        process = await asyncio.create_subprocess_exec(*command, stdout=log, stderr=log, **options)
        process.output = lambda: reader.seek(0) or reader.read()
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
            print(*command, process.output()[-3000:])


def logged(process, event):
    return [json.loads(line) for line in process.output().splitlines() if f'"{event}"' in line]


class Client:
    """Speaks to a replica, or to a balancer."""

    def __init__(self, http, url, admin_url=None, admin_headers=None):
        self.http, self.url, self.admin_url, self.admin_headers = http, url, admin_url, admin_headers

    async def ready(self):
        async with self.http.get(self.url + "/ready") as response:
            return response.status == 200

    async def ask(self, body, session=None):
        """Send a request, and check its answer."""
        headers = {"x-session-affinity": session} if session else {}
        async with self.http.post(self.url + CHAT, json=body, headers=headers) as response:
            answer = Answer(response.status, await response.read())
        assert (answer.status, answer.text) == (200, expected_text(CHAT, body))

    async def state(self):
        async with self.http.get(self.admin_url + "/admin/state", headers=self.admin_headers) as response:
            return await response.json()

    async def booked(self, role=None):
        endpoints = (await self.state())["endpoints"]
        return sum(each["inflight_requests"] for each in endpoints if role in (None, each["role"]))

    async def ledger(self):
        ledger = (await self.state())["ledger"]
        return ledger["state"], ledger["replicas"]

    async def metric(self, name):
        async with self.http.get(self.admin_url + "/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)


class Fleet(contextlib.AsyncExitStack):
    async def open(self, prefills, decodes):
        self.prefills = [
            await self.enter_async_context(SimEngine("vllm", "prefill")) for _ in range(prefills)
        ]
        self.decodes = [await self.enter_async_context(SimEngine("vllm", "decode")) for _ in range(decodes)]
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self.http = await self.enter_async_context(aiohttp.ClientSession(connector=connector))

    async def replica(self, redis_url, *flags, reverse=False):
        endpoints = [("--prefill", e.url) for e in self.prefills] + [
            ("--decode", e.url) for e in self.decodes
        ]
        words = [word for pair in (endpoints[::-1] if reverse else endpoints) for word in pair]
        words += ["--port", "0", "--admin-port", "0", "--disaggregate", "always", "--redis-url", redis_url]
        process = await self.enter_async_context(
            running(sys.executable, "-m", "pdproxy", "serve", *words, *flags)
        )

        async def listening():
            assert process.returncode is None
            return bool(logged(process, "listening"))

        await eventually(listening)
        ports = logged(process, "listening")[0]
        replica = Client(self.http, *(f"http://127.0.0.1:{ports[name]}" for name in ("port", "admin_port")))
        replica.process = process
        await eventually(replica.ready)
        return replica

    def hold_decodes(self):
        """Keep every stream open after its first token. Returns the function that lets them go on."""
        faults = [engine.inject("hold", times=None, after_tokens=1, path=CHAT) for engine in self.decodes]
        return lambda: [fault.release.set() for fault in faults]

    async def decoding(self):
        return [engine.open_requests for engine in self.decodes]

    def start(self, *requests):
        """Requests in the background, cancelled at the end if they are still open."""
        group = asyncio.gather(*requests, return_exceptions=True)
        self.callback(group.cancel)
        return group
