"""A case's proxies and engines. Only lending is forced. All else goes through settings and routes."""

import asyncio
import json
import socket
from collections import deque
from contextlib import AsyncExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp

from pdproxy.app import App
from pdproxy.settings import Settings
from pdsim.engine import SimEngine
from tests.combinations.cases import BEFORE_HEADERS, MODELS, QUIRKS
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES
from tests.support.wire import DONE, event

KEY = "a-tenant-key-for-the-tests"
PATIENCE_S = 30
"""Longer than all the deadlines of one request together."""
_SHORT_DEADLINES = {"first_token_timeout_s": 0.7, "silence_timeout_s": 0.7, "request_timeout_s": 3}
_IF_IT_MAY_BE_SILENT = {"tpot_target": 0.0005, "request_timeout_s": 5}
"""Such a request's stall looks like a long answer, until a slow engine would have reached its limit."""
_KEEP_ALIVE_S = 0.1
_HANG_UP_AFTER_S = 0.35
"""Where no counters tell, a prompt counts as begun after 0.25 s."""
_HANDED_BACK = {"index": 0, "delta": {}, "text": "", "finish_reason": "stop", "stop_reason": "recomputed"}
_ABORTED_MESSAGE = [
    event({"type": "message_delta", "delta": {"stop_reason": None}, "usage": {"output_tokens": 1}}),
    event({"type": "message_stop"}),
]
"""vLLM's form. SGLang ends an aborted message with `end_turn`, which nobody can tell from a finished one."""


async def eventually(read, timeout_s=PATIENCE_S):
    """What the coroutine function returns, as soon as that is true. Raises TimeoutError."""
    async with asyncio.timeout(timeout_s):
        while not (found := await read()):
            await asyncio.sleep(0.05)
        return found


def _has_open_request(engine):
    """The one-token probe does not count. It goes on for as long as an engine stalls."""
    probes = [
        each
        for each in engine.requests
        if each.status is None and not each.hung_up and b'"prompt":"Hello"' in each.raw
    ]
    return engine.open_requests > len(probes)


class Deployment(AsyncExitStack):
    """`entry` is the proxy that the client calls. `serving` are the engines of the session's home."""

    def __init__(self, case):
        super().__init__()
        self.case = case
        self.apps, self.engines, self._given = [], [], []

    async def open(self):
        case = self.case
        self.folder = Path(self.enter_context(TemporaryDirectory()))
        self.http = await self.enter_async_context(aiohttp.ClientSession())
        names = ["entry"] if case.region == "none" else ["entry", "other"]
        home = "other" if case.region == "away" else "entry"
        ports = {name: self.enter_context(_reserved_port()).getsockname()[1] for name in names}
        regions = {name: {"url": f"127.0.0.1:{ports[name]}", "weight": int(name == home)} for name in names}
        for name in names:
            engines = [
                await self.engine(role, name) for role in self._roles(spares=case.spares and name == home)
            ]
            self.engines += engines
            settings = self._settings(engines) | {"port": ports[name], "usage_file": self.folder / name}
            if case.region != "none":
                settings |= {"region": name, "regions": regions, "region_keys": ["a-secret-of-the-regions"]}
            self.apps.append(await self.enter_async_context(App(Settings(**settings))))
            self._given.append(settings)
            for flow in self.apps[-1].pools.flows.values() if case.mode == "lent" else ():
                flow.dispatcher.scheduler.lending.lends = lambda *_: True
            if name == home:
                self.serving = engines
        self.entry = f"http://127.0.0.1:{ports['entry']}"
        await eventually(self._is_ready)

    async def shorten_deadlines(self):
        short = _SHORT_DEADLINES | (_IF_IT_MAY_BE_SILENT if self.case.may_be_silent else {})
        deadlines = {name: seconds * self.case.patience for name, seconds in short.items()}
        for app, settings in zip(self.apps, self._given, strict=True):
            await app.reload(Settings(**settings | deadlines))

    async def engine(self, role, region=None):
        """The engines of one region share a folder for their KV."""
        if region:
            (folder := self.folder / f"kv-{region}").mkdir(exist_ok=True)
        settings = {"shared_dir": str(folder) if region else "", "answer_tokens": 24}
        settings |= MODELS[self.case.model] | QUIRKS[self.case.quirk]
        return await self.enter_async_context(SimEngine(self.case.engine, role, **settings))

    def _roles(self, spares):
        return (["whole"] if self.case.mode == "whole" else ["prefill", "decode"]) * (2 if spares else 1)

    def _settings(self, engines):
        case, kinds = self.case, {strike.kind for strike in self.case.strikes}
        settings = {
            "admin_port": 0,
            "probe_interval_s": 0.5,
            "outage_wait_s": 0.3,
            "probe_timeout_s": 10,
            "max_wait_s": 10,
            "tenants": {"acme": {"keys": [KEY]}},
            "prices": {"*": {"input": 1, "cached_input": 0.1, "output": 4}},
        }
        settings |= {"keep_alive_s": _KEEP_ALIVE_S} if "late_json" in kinds else {}
        if case.mode == "whole":
            return settings | {"unsplit": [engine.url for engine in engines]}
        # Routing slices a prompt that it expects to take long, whatever the engine's true speed.
        speed = {"tokens_per_s": 2000} if case.mode == "sliced" else {}
        settings |= {"ttft_target": 1} if case.mode == "sliced" else {}
        settings |= {} if case.mode in ("auto", "lent") else {"disaggregate": "always"}
        prefills = [engine for engine in engines if engine.role == "prefill"]
        return settings | {
            "engine": case.engine,
            "prefill": [
                {"url": each.url, "bootstrap_port": each.bootstrap_port} | speed for each in prefills
            ],
            "decode": [engine.url for engine in engines if engine.role == "decode"],
        }

    async def admin(self, app, path):
        async with self.http.get(f"http://127.0.0.1:{app.admin_port}{path}") as response:
            return await response.text()

    async def states(self):
        return [json.loads(await self.admin(app, "/admin/state")) for app in self.apps]

    async def _is_ready(self):
        return all(
            state["ready"]
            and all(endpoint["healthy"] for endpoint in state["endpoints"])
            and all(region["healthy"] and region["models"] for region in state["regions"])
            for state in await self.states()
        )

    async def held(self):
        """The names of whatever is still booked, queued or open."""
        held = {"requests on engines"} if any(map(_has_open_request, self.engines)) else set()
        for state in await self.states():
            held |= {name for name in ("open_requests", "queued_requests", "buffered_bytes") if state[name]}
            for endpoint in state["endpoints"]:
                held |= {name for name in ("inflight_requests", "inflight_tokens") if endpoint[name]}
        return held

    async def is_idle(self):
        return not await self.held()

    async def records(self, request_id):
        """The request's lines in the usage files of all regions."""
        files = [self.folder / name for name in ("entry", "other")]
        lines = [line for file in files if file.exists() for line in file.read_text().split("\n")[:-1]]
        return [record for record in map(json.loads, lines) if record["request_id"] == request_id]

    async def features(self):
        """Which paths through the proxy were really taken, by its own metrics."""
        samples = [line for app in self.apps for line in (await self.admin(app, "/metrics")).splitlines()]
        marks = {
            "sliced": "pdproxy_slices_total{",
            "retried": "pdproxy_retries_total{",
            "continued": 'method="continue"',
            "replayed": 'method="replay"',
            "split": 'mode="split"',
            "lent": 'mode="lent"',
            "served whole by choice": 'mode="auto"',
        }
        counted = [sample for sample in samples if not sample.endswith((" 0", " 0.0"))]
        return {name for name, mark in marks.items() if any(mark in sample for sample in counted)}


class Saboteur:
    """Carries out a case's strikes as calls arrive at the engines."""

    def __init__(self, case, engines, tasks):
        self.struck = []
        """Each fault that was scripted, with its strike. `Fault.reached` tells whether a call came to it."""
        self.hang_up = asyncio.Event()
        self._case, self._tasks = case, tasks
        self._strikes, self._seen = deque(case.strikes), 0
        for engine in engines:
            engine.requests = _Arrivals(lambda call, engine=engine: self._on_call(engine, call))

    def _on_call(self, engine, call):
        if not self._strikes or (
            engine.role != "whole" and self._strikes[0].role not in (engine.role, "any")
        ):
            return
        strike = self._strikes[0]
        self._seen += 1
        if self._seen <= strike.skip:
            return
        if self._seen == strike.skip + strike.calls:
            self._strikes.popleft()
            self._seen = 0
        kind, details = self._fault_for(strike, call)
        fault = engine.inject(kind, path=call.path, **details)
        self.struck.append((strike, fault))
        if kind == "hold":
            self._tasks.append(asyncio.create_task(self._after(fault, strike, engine)))

    def _fault_for(self, strike, call):
        where = {} if strike.kind in BEFORE_HEADERS else {"after_tokens": strike.after_tokens}
        match strike.kind:
            case "hang_up" | "kill":
                return "hold", where
            case "busy":
                return "refuse", {"status": 503}
            case "empty":
                return "refuse", {"status": 200, "body": {}}
            case "late_json":
                chunks = [" "] * 2 + ['{"id": "x", "choices": []}']
                return "raw", {"content_type": "application/json", "chunks": chunks, "seconds": _KEEP_ALIVE_S}
            case "misreport":
                return "misreport", {"prompt_tokens": 2**31 - 1}
            case "abort" if call.path == MESSAGES and call.body.get("stream"):
                return "eof", {"after_tokens": strike.after_tokens or 1, "chunks": _ABORTED_MESSAGE}
            case "abort" if call.path in (MESSAGES, "/generate"):  # A plain abort is an answer on the latter.
                return "error", where
            case "recomputed" if call.path in (CHAT, COMPLETIONS) and call.body.get("stream"):
                chunks = [event({"choices": [_HANDED_BACK]}), DONE]
                return "eof", {"after_tokens": min(strike.after_tokens or 1, 9), "chunks": chunks}
            case "recomputed":
                return "eof", where
        return strike.kind, where

    async def _after(self, fault, strike, engine):
        await fault.reached.wait()
        if strike.kind == "kill":
            engine.crash()
        else:
            await asyncio.sleep(_HANG_UP_AFTER_S)
            self.hang_up.set()


class _Arrivals(deque):
    """An engine's request log, which it writes to just before it looks for a scripted fault."""

    def __init__(self, on_call):
        super().__init__()
        self._on_call = on_call

    def append(self, call):
        super().append(call)
        self._on_call(call)


def _reserved_port():
    """Keeps a port from other tests. A proxy can still listen on it, since this socket does not."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder
