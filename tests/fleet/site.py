"""Engines and replicas that a test starts as it goes, for fleets that change."""

import asyncio
import secrets
from contextlib import AsyncExitStack

import aiohttp

from pdproxy.app import App
from pdproxy.settings import Settings
from pdsim.engine import SimEngine, expected_text
from tests.sim.legs import CHAT, Answer, body_for
from tests.support.rig import until

QUICK = {"port": 0, "admin_port": 0, "probe_interval_s": 0.1}


class Site(AsyncExitStack):
    async def __aenter__(self):
        self.http = await self.enter_async_context(aiohttp.ClientSession())
        return self

    async def engine(self, role, dialect="vllm", **settings):
        return await self.enter_async_context(SimEngine(dialect, role, **settings))

    async def pair(self, dialect="vllm", **settings):
        return [await self.engine(role, dialect, **settings) for role in ("prefill", "decode")]

    async def replica(self, ready=True, **settings):
        replica = Replica(self.http, App(Settings(**QUICK | settings)))
        await replica.app.__aenter__()
        self.push_async_callback(replica.stop)
        await until(lambda: replica.app.clients.ready or not ready)
        return replica


class Replica:
    def __init__(self, http, app):
        self.http, self.app, self.reports = http, app, []
        app.observers.append(self.reports.append)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.app.port}"

    @property
    def endpoints(self):
        return {each["url"]: each for each in self.app.state()["endpoints"]}

    @property
    def usable(self):
        pools = [flow.pool for flow in self.app.pools.flows.values()]
        return {each.name for pool in pools for endpoints in pool.usable.values() for each in endpoints}

    async def using(self, *engines):
        await until(lambda: self.usable == {getattr(engine, "url", engine) for engine in engines})

    async def stop(self):
        await self.app.__aexit__()
        assert not [report for report in self.reports if report.outcome == "internal_error"]

    async def reload(self, **settings):
        await self.app.reload(Settings(**QUICK | settings))

    async def call(self, method, path, body=None, headers=None, base=None):
        async with self.http.request(
            method, (base or self.url) + path, json=body, headers=headers
        ) as response:
            return Answer(response.status, await response.read())

    async def admin(self, method, path, body=None):
        return await self.call(method, path, body, base=f"http://127.0.0.1:{self.app.admin_port}")

    async def post(self, headers=None, path=CHAT, **fields):
        return await self.call("POST", path, body_for(path, **fields), headers)

    async def chat(self, session=None, headers=None, **fields):
        """The report of a request whose answer was right."""
        name = secrets.token_hex(8)
        headers = {"x-request-id": name, **({"x-session-id": session} if session else {}), **(headers or {})}
        answer = await self.post(headers, **fields)
        assert answer.status == 200, answer.raw
        assert answer.text == expected_text(CHAT, body_for(CHAT, **fields))
        await until(lambda: any(report.id == name for report in self.reports))
        return next(report for report in self.reports if report.id == name)

    async def held_stream(self, engine, **options):
        """A stream that stops in mid-answer, and a function that lets it end and checks it."""
        hold = engine.inject("hold", after_tokens=2)
        task = asyncio.create_task(self.chat(stream=True, **options))
        await asyncio.wait_for(hold.reached.wait(), 15)

        async def finish():
            hold.release.set()
            report = await task
            assert not report.retries
            return report

        return finish
