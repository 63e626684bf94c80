"""A proxy in this process, in front of simulated engines, all on real sockets."""

import asyncio
from contextlib import AsyncExitStack

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from pdproxy.app import App
from pdproxy.settings import Settings
from pdsim.engine import SimEngine
from tests.sim.legs import Answer


async def until(condition, timeout_s=15):
    async with asyncio.timeout(timeout_s):
        while not condition():
            await asyncio.sleep(0.005)


def entry(engine):
    return {"url": engine.url, "peer_port": engine.peer_port if engine.settings.peer_tier else None}


class Rig:
    """`async with Rig(...)`. On the way out it checks that nothing is still booked or open.

    Routing has its defaults, so a warm prompt may skip prefill. A test that needs both legs every time says
    `disaggregate="always"`.
    """

    def __init__(self, engine="vllm", prefills=1, decodes=1, sim=None, wholes=0, **settings):
        """With `wholes`, the pool is that many unsplit engines, which stand in `decodes`."""
        self.engine = engine
        self.prefills = [SimEngine(engine, "prefill", **(sim or {})) for _ in range(prefills)]
        self.decodes = [SimEngine(engine, "decode", **(sim or {})) for _ in range(decodes)]
        self.decodes += [SimEngine(engine, "whole", **(sim or {})) for _ in range(wholes)]
        self.engines = self.prefills + self.decodes
        self.settings = {
            "port": 0,
            "admin_port": 0,
            "probe_interval_s": 0.1,
        } | settings
        self.reports = []
        self.wait_until_ready = True
        self._stack = AsyncExitStack()

    @property
    def prefill(self):
        return self.prefills[0]

    @property
    def decode(self):
        return self.decodes[0]

    @property
    def pool(self):
        return next(iter(self.app.pools.flows.values())).pool

    async def __aenter__(self):
        for engine in self.engines:
            await self._stack.enter_async_context(engine)
        endpoints = {
            "prefill": [entry(e) | {"bootstrap_port": e.bootstrap_port or None} for e in self.prefills],
            "decode": [entry(e) for e in self.decodes],
        }
        if any(e.role == "whole" for e in self.engines):
            endpoints = {"engine": "unsplit", "unsplit": [e.url for e in self.engines]}
        settings = Settings(**{"engine": self.engine} | endpoints | self.settings)
        self.app = await self._stack.enter_async_context(App(settings))
        self.app.observers.append(self.reports.append)
        self.url = f"http://127.0.0.1:{self.app.port}"
        self.admin_url = f"http://127.0.0.1:{self.app.admin_port}"
        self.http = await self._stack.enter_async_context(
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        )
        await until(lambda: self.app.clients.ready or not self.wait_until_ready)
        return self

    async def __aexit__(self, error_type, *_):
        async with self._stack:
            if error_type is None:
                await self.idle()
                assert not [report for report in self.reports if report.outcome == "internal_error"]

    async def idle(self):
        def is_idle():
            state = self.app.state()
            booked = any(e["inflight_requests"] or e["inflight_tokens"] for e in state["endpoints"])
            held = state["open_requests"] or state["queued_requests"] or state["buffered_bytes"]
            return not (booked or held or any(engine.open_requests for engine in self.engines))

        await until(is_idle)

    def openai(self):
        import openai  # The SDKs take seconds to import, and most runs need neither.

        http = openai.DefaultAsyncHttpxClient(verify=False)  # Loading the CAs takes longer than a test.
        client = openai.AsyncOpenAI(
            base_url=self.url + "/v1", api_key="none", max_retries=0, http_client=http
        )
        self._stack.push_async_callback(client.close)
        return client

    def anthropic(self):
        import anthropic

        http = anthropic.DefaultAsyncHttpxClient(verify=False)
        client = anthropic.AsyncAnthropic(base_url=self.url, api_key="none", max_retries=0, http_client=http)
        self._stack.push_async_callback(client.close)
        return client

    async def post(self, path, body, headers=None):
        """`body` is JSON, or bytes to send as they are."""
        payload = {"data": body} if isinstance(body, bytes) else {"json": body}
        return await self._answer(self.http.post(self.url + path, headers=headers, **payload))

    async def get(self, path, headers=None):
        return await self._answer(self.http.get(self.url + path, headers=headers))

    def start(self, path, body, headers=None):
        """A request in the background. Cancelling it hangs up."""
        return asyncio.create_task(self.post(path, body, headers))

    async def report(self):
        """The last request's, once every request has ended."""
        await until(lambda: self.reports and not self.app.clients.drain.open)
        return self.reports[-1]

    async def make_bare(self, engines):
        """They tell no version from now on. Read under a request, that would be a change of weights."""
        for each in engines:
            each.bare = True
        await asyncio.gather(*(each.server.versions.read() for each in self.pool.endpoints.values()))

    def state_of(self, engine):
        return next(each for each in self.app.state()["endpoints"] if each["url"] == engine.url)

    async def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        async with self.http.get(self.admin_url + "/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    async def _answer(self, request):
        async with request as response:
            answer = Answer(response.status, await response.read())
            answer.headers = response.headers
            return answer
