"""The chaos run's fleet: two regions of replicas as real processes, Redis, and simulated engines."""

import asyncio
import contextlib
import json
import math
import re
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp

from pdproxy.settings import Settings
from pdsim.engine import SimEngine
from tests.chaos import bills, traffic
from tests.chaos.balancer import Balancer
from tests.replicas.processes import Client, eventually, logged, running


@dataclass
class Region:
    name: str
    weight: int
    redis: object = None
    prefills: list = field(default_factory=list)
    decodes: list = field(default_factory=list)
    replicas: list = field(default_factory=list)
    balancer: Balancer | None = None

    @property
    def engines(self):
        return self.prefills + self.decodes


class Site(contextlib.AsyncExitStack):
    """`main` has three replicas on one Redis, and 4 + 4 engines. `other` has one replica and 2 + 2.

    Routing has its default settings. Time runs `speed` times as fast as it really does: the engines are that
    much quicker, and every setting in seconds is that much shorter.
    """

    def __init__(self, engine, speed, broken=None):
        """`broken` is a feature that `sabotage.py` breaks in every replica."""
        super().__init__()
        self.engine, self.speed = engine, speed
        self._program = ("tests.chaos.sabotage", broken) if broken else ("pdproxy",)
        self.main, self.other = self.regions = Region("main", 3), Region("other", 1)
        self.retired = []
        self.hits = {}
        """By request id: the smallest cache hit that an engine really had for its prompt."""

    @property
    def replicas(self):
        return self.main.replicas + self.other.replicas

    @property
    def engines(self):
        return self.main.engines + self.other.engines

    async def open(self, redis, replicas=3):
        self.folder = Path(self.enter_context(TemporaryDirectory()))
        self.usage_file = self.folder / "usage.jsonl"
        self.main.redis = self.enter_context(redis)
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        timeout = aiohttp.ClientTimeout()
        self.http = await self.enter_async_context(
            aiohttp.ClientSession(connector=connector, timeout=timeout)
        )
        for region, pairs in ((self.main, 4), (self.other, 2)):
            region.prefills = [await self._engine("prefill") for _ in range(pairs)]
            region.decodes = [await self._engine("decode") for _ in range(pairs)]
            balancer = Balancer(lambda region=region: [replica.port for replica in region.replicas])
            region.balancer = await self.enter_async_context(balancer)
        for region in self.regions:
            self.write_config(region, self.settings(region))
        await asyncio.gather(*map(self.add_replica, [self.main] * replicas + [self.other]))
        assert not await self.recovered()

    async def _engine(self, role):
        settings = {"speed": self.speed, "log_size": 0, "dev_mode": True}
        engine = await self.enter_async_context(SimEngine(self.engine, role, **settings))
        self.cure(engine)
        self.note_hits(engine.dialect.gpu)
        return engine

    def note_hits(self, gpu):
        """A restart ends this."""
        compute = gpu.prefill

        async def prefill(call, choice, **options):
            await compute(call, choice, **options)
            if number := re.search(rb" (\d+) is new", choice.prompt):
                request_id = f"q{int(number[1])}"
                self.hits[request_id] = min(choice.cached_tokens, self.hits.get(request_id, sys.maxsize))

        gpu.prefill = prefill

    def cure(self, engine):
        """End the engine's faults. Poisoned requests still fail on it."""
        engine.heal()
        engine.settings.speed = self.speed
        engine.inject("refuse", status=500, containing=traffic.POISON, times=None)

    def settings(self, region):
        limits = {
            name: setting.default / self.speed
            for name, setting in Settings.model_fields.items()
            if name.endswith(("_s", "_target")) and isinstance(setting.default, float)
        }
        return limits | {
            "port": 0,
            "admin_port": 0,
            "engine": self.engine,
            "prefill": [engine.url for engine in region.prefills],
            "decode": [engine.url for engine in region.decodes],
            "redis_url": region.redis and region.redis.url,
            "tenants": {
                name: terms | {"keys": [traffic.key_of(name)]} for name, terms in traffic.TENANTS.items()
            },
            "prices": {"*": bills.PRICES},
            "usage_file": str(self.usage_file),
            "region": region.name,
            "regions": {
                each.name: {"url": each.balancer.url, "weight": each.weight} for each in self.regions
            },
            "region_keys": ["a-secret-of-the-regions"],
        }

    def write_config(self, region, settings):
        draft = self.folder / "draft.yaml"
        draft.write_text(json.dumps(settings))
        draft.replace(self._config(region))

    def _config(self, region):
        return self.folder / f"{region.name}.yaml"

    async def add_replica(self, region):
        command = (sys.executable, "-m", *self._program, "serve", "--config", str(self._config(region)))
        process = await self.enter_async_context(running(*command))

        async def listens():
            assert process.returncode is None, process.output()
            return bool(logged(process, "listening"))

        await eventually(listens)
        ports = logged(process, "listening")[0]
        replica = Client(self.http, *(f"http://127.0.0.1:{ports[name]}" for name in ("port", "admin_port")))
        replica.process, replica.port, replica.killed_at = process, ports["port"], math.inf
        await eventually(replica.ready)
        region.replicas.append(replica)

    async def states(self):
        return [await replica.state() for replica in self.replicas]

    async def unhealthy(self):
        """The endpoints and regions that any replica does not trust."""
        states = await self.states()
        return [
            each for state in states for each in state["endpoints"] + state["regions"] if not each["healthy"]
        ]

    async def recovered(self):
        """Waits until all trust each other again. Returns what is still not trusted after two minutes."""
        deadline = time.monotonic() + 120
        while (unhealthy := await self.unhealthy()) and time.monotonic() < deadline:
            await asyncio.sleep(0.25)
        return {f"{each['url']}: {each['problem']}" for each in unhealthy}

    async def held(self):
        """How many things are still booked, queued or open."""
        states = await self.states()
        endpoints = [endpoint for state in states for endpoint in state["endpoints"]]
        return (
            sum(each["inflight_requests"] + bool(each["inflight_tokens"]) for each in endpoints)
            + sum(
                each["queued_requests"] + each["open_requests"] + bool(each["buffered_bytes"])
                for each in states
            )
            + sum(engine.open_requests for engine in self.engines)
        )

    async def stop_replicas(self):
        """They write out their usage records and logs as they end."""
        for replica in self.replicas:
            replica.process.terminate()
        for replica in self.replicas:
            await replica.process.wait()

    def logged(self, event):
        return [
            line
            for replica in self.replicas + self.retired
            for line in logged(replica.process, event)
            if line["event"] == event
        ]
