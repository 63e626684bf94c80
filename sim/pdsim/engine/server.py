"""SimEngine: one simulated engine's life cycle, request log and control routes."""

import asyncio
import json
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from pdsim.engine.calls import APIS, EngineError
from pdsim.engine.dialects import DIALECTS
from pdsim.engine.dialects.base import BODY
from pdsim.engine.faults import SICKNESSES, Fault, Script
from pdsim.engine.listener import Listener
from pdsim.engine.serving import Ended, Generation, strike
from pdsim.engine.settings import ROLES, Settings
from pdsim.engine.writers import json_response

MAX_BODY_BYTES = 256 * 2**20
_BARE_ROUTES = frozenset({"/health", "/v1/models", *APIS})


@dataclass
class Received:
    path: str
    headers: Mapping[str, str]
    raw: bytes
    body: Any
    # Equal for requests that shared a connection.
    peer_port: int
    # None while the request is open, and for good if the peer hung up.
    status: int | None = None
    hung_up: bool = False


def _parse(raw: bytes) -> Any:
    """Real engines accept what Python's `json` does. It is too slow for the token ids of a whole fleet."""
    try:
        return msgspec.json.decode(raw)
    except msgspec.DecodeError:
        return json.loads(raw)


class SimEngine:
    """Use as `async with SimEngine("vllm", "prefill") as engine`. Keywords are fields of Settings."""

    def __init__(
        self,
        dialect: str = "vllm",
        role: str = "whole",
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        bootstrap_port: int = 0,
        advertised_host: str | None = None,
        **settings: Any,
    ) -> None:
        if dialect not in DIALECTS or role not in ROLES:
            raise ValueError(
                f"choose an engine from {', '.join(DIALECTS)} and a role from {', '.join(ROLES)}"
            )
        self.role = role
        self.host = advertised_host or host
        self.settings = Settings(**settings)
        self.settings.fill_in(role)
        self.requests: deque[Received] = deque(maxlen=self.settings.log_size)
        self.probes: deque[Received] = deque(maxlen=self.settings.log_size)
        self.counters: Counter[str] = Counter()
        self.open_requests = 0
        self.thawed = asyncio.Event()
        self.core_runs = asyncio.Event()
        """Cleared while the core is stopped or asleep. The HTTP server still answers what it can alone."""
        self.core_stopped_at = 0.0
        self.asleep = False
        self.bare = False
        """Answer only /health, /v1/models and the generation routes."""
        self.adapters: list[str] = []
        """The LoRA adapters that it holds."""
        self.dead = asyncio.Event()
        self.dialect = DIALECTS[dialect](self)
        self._script = Script()
        self._held: list[Fault] = []
        self._main = Listener(host, port)
        self._side = Listener(host, bootstrap_port)
        self._crash: asyncio.Task[None] | None = None

    @property
    def port(self) -> int:
        return self._main.port

    @property
    def bootstrap_port(self) -> int:
        """SGLang's bootstrap port, which is also vLLM's side channel."""
        return self._side.port

    @property
    def peer_port(self) -> int:
        """What vLLM's peer tier would be started with. A rank listens on this plus its number."""
        return self._side.port - self.settings.first_rank

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"

    @property
    def pinned(self) -> int:
        """Handoffs that wait for their other leg."""
        return self.dialect.pinned

    async def __aenter__(self) -> Self:
        try:
            await self._start()
        except OSError:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.kill()
        self._main.free_port()
        self._side.free_port()

    async def kill(self) -> None:
        """Die as a process does: reset every connection and refuse new ones."""
        if self._crash is None:
            self._crash = asyncio.create_task(self._die())
        await self._crash

    def crash(self) -> None:
        """Die as soon as the request in hand has its answer."""
        if self._crash is None:
            self._crash = asyncio.create_task(self._die(after_s=0.01))

    async def restart(self) -> None:
        """Come back on the same ports, with a new engine id and empty caches."""
        await self.kill()
        self.dialect = type(self.dialect)(self)
        await self._start()

    def freeze(self) -> None:
        """Accept connections, but answer nothing until thawed."""
        self.thawed.clear()

    def thaw(self) -> None:
        self.thawed.set()

    def inject(self, kind: str, *, times: int | None = 1, **details: Any) -> Fault:
        """Script a fault for the next `times` requests, or for all if None. Details are fields of Fault."""
        if kind == "raw":
            details.setdefault("status", 200)
        fault = Fault(kind, **details)
        self._script.add(fault, times)
        if kind == "hold":
            self._held.append(fault)
        return fault

    def sicken(self, sickness: str) -> None:
        """Fail in one of the ways in SICKNESSES, which /health does not show, until healed."""
        if sickness not in SICKNESSES:
            raise ValueError(f"unknown sickness {sickness!r}; choose from {', '.join(SICKNESSES)}")
        if (fault := SICKNESSES[sickness]) is not None:
            self.inject(**fault, times=None)
            return
        self.core_runs.clear()
        self.core_stopped_at = time.time()
        self.asleep = sickness == "asleep"

    def heal(self) -> None:
        """Forget the scripted faults and any sickness, and let held requests go on."""
        self.core_runs.set()
        self.asleep = False
        self._script.clear()
        while self._held:
            self._held.pop().release.set()

    async def until(self, condition: Callable[[], object], timeout_s: float = 10) -> None:
        async with asyncio.timeout(timeout_s):
            while not condition():
                await asyncio.sleep(0.002)

    async def idle(self, timeout_s: float = 10) -> None:
        await self.until(lambda: not self.open_requests and not self.pinned, timeout_s)

    async def _start(self) -> None:
        self._crash = None
        self.dead.clear()
        self.thawed.set()
        self.core_runs.set()
        self.asleep = False
        side = web.Application(middlewares=[self._unless_frozen])
        side.add_routes(self.dialect.side_routes())
        await self._side.open(side, keep_alive_s=3600)
        app = web.Application(middlewares=[self._front], client_max_size=MAX_BODY_BYTES)
        app.add_routes(web.post(path, self._generate) for path in APIS if APIS[path] in self.dialect.writers)
        app.add_routes([*self.dialect.routes(), web.route("*", "/sim/{action}", self._control)])
        await self._main.open(app, self.settings.keep_alive_s)

    async def _die(self, after_s: float = 0) -> None:
        await asyncio.sleep(after_s)
        self.dialect.alive = False
        await asyncio.gather(self._main.kill(), self._side.kill())
        await self.dialect.close()
        self.dead.set()

    @web.middleware
    async def _unless_frozen(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        await self.thawed.wait()
        await self.core_runs.wait()
        return await handler(request)

    @web.middleware
    async def _front(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path.startswith("/sim/"):
            return await handler(request)
        received = await self._record(request)
        posted = request.method == "POST"
        self.open_requests += posted
        try:
            await self.thawed.wait()
            response = await self._answer(request, handler)
        except (asyncio.CancelledError, ConnectionError) as ending:
            received.hung_up = True
            self.counters["hung_up"] += posted
            if isinstance(ending, ConnectionError):
                return web.Response()
            raise
        finally:
            self.open_requests -= posted
        received.status = response.status
        return response

    async def _record(self, request: web.Request) -> Received:
        raw = await request.read()
        try:
            request[BODY] = _parse(raw)
        except (ValueError, RecursionError):
            request[BODY] = None
        peer = request.get_extra_info("peername") or ("", 0)
        received = Received(request.path, request.headers, raw, request[BODY], peer[1])
        (self.requests if request.method == "POST" else self.probes).append(received)
        self.counters["requests"] += request.method == "POST"
        return received

    async def _answer(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not self._authorized(request) and self.dialect.guards(request.path):
            return json_response({"error": "Unauthorized"}, 401)
        try:
            if self.bare and request.path not in _BARE_ROUTES:
                raise web.HTTPNotFound
            if self.bare and request.path == "/health":
                return web.Response()
            if request.path not in APIS and (fault := self._script.take(request.path, generates=False)):
                await strike(fault, request)
            if (
                request.method == "POST"
                and request.path not in self.dialect.needs_no_body
                and not (request.content_type == "application/json" and isinstance(request[BODY], dict))
            ):
                raise EngineError(400, "The body must be a JSON object, sent as application/json.")
            if request.path in self.dialect.asks_core:
                await self.core_runs.wait()
            return await handler(request)
        except Ended as ended:
            return ended.response
        except EngineError as error:
            return json_response(self.dialect.error_body(APIS.get(request.path, ""), error), error.status)
        except web.HTTPException as unrouted:
            return json_response({"detail": unrouted.reason}, unrouted.status)

    def _authorized(self, request: web.Request) -> bool:
        key = self.settings.api_key
        return not key or request.headers.get("authorization") == f"Bearer {key}"

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        streams = isinstance(request[BODY], dict) and bool(request[BODY].get("stream"))
        fault = self._script.take(request.path, generates=True, streams=streams, raw=await request.read())
        if fault and fault.kind == "drop":
            await strike(fault, request)
        call = self.dialect.parse(APIS[request.path], request[BODY], request.headers)
        call.id = self.dialect.name_call(call)
        return await Generation(self, request, call, fault).serve()

    async def _control(self, request: web.Request) -> web.Response:
        """Lets a test drive an engine that runs as a process."""
        if not self._authorized(request):
            return json_response({"error": "Unauthorized"}, 401)
        actions = {"heal": self.heal, "freeze": self.freeze, "thaw": self.thaw}
        match request.method, request.match_info["action"]:
            case "POST", "fault" | "sicken" as action:
                try:
                    order = await request.json()
                    self.inject(**order) if action == "fault" else self.sicken(**order)
                except (TypeError, ValueError) as problem:
                    return json_response({"error": str(problem)}, 400)
            case "POST", action if action in actions:
                actions[action]()
            case "GET", "requests":
                log = [{"path": r.path, "headers": dict(r.headers), "body": r.body} for r in self.requests]
                return json_response(log)
            case "GET", "state":
                pass
            case _:
                return json_response({"error": "unknown control route"}, 404)
        state = {"open_requests": self.open_requests, "pinned": self.pinned, "counters": self.counters}
        return json_response(state | {"bootstrap_port": self.bootstrap_port})
