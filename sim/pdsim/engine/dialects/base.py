"""What a dialect must provide, and what all of them share. An instance is one run of an engine's process."""

import asyncio
import ipaddress
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Mapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, ClassVar

import aiohttp
from aiohttp import web

from pdsim.engine import calls, model
from pdsim.engine.calls import Call, EngineError
from pdsim.engine.controls import Controls
from pdsim.engine.gpu import Gpu
from pdsim.engine.prompts import Json, Template
from pdsim.engine.writers import Writer, json_response

if TYPE_CHECKING:
    from pdsim.engine.server import SimEngine

BODY = web.RequestKey[Any]("body")


class Dialect(ABC):
    writers: ClassVar[dict[str, type[Writer]]]
    template: ClassVar[Template] = Template()
    # The APIs whose streams send no headers until the KV is in place.
    late_headers: ClassVar[tuple[str, ...]] = ()
    # The routes, beside the generation routes, that wait while the engine's core is stopped.
    asks_core: ClassVar[tuple[str, ...]] = ("/v1/embeddings",)
    # The POST routes that take their arguments from the query.
    needs_no_body: ClassVar[tuple[str, ...]] = ()

    def __init__(self, engine: "SimEngine") -> None:
        self.engine = engine
        self.settings = engine.settings
        self.counters = engine.counters
        self.gpu = Gpu(engine.settings, engine.counters)
        self.controls = Controls(self.gpu)
        self.started_at = time.time()
        self.alive = True
        self._client: aiohttp.ClientSession | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._ranks = itertools.cycle(range(engine.settings.ranks))

    @property
    @abstractmethod
    def pinned(self) -> int: ...

    @abstractmethod
    def name_call(self, call: Call) -> str:
        """The `id` of the answer."""

    @abstractmethod
    def check(self, call: Call) -> None:
        """Raise EngineError for a request that the engine refuses before it starts work."""

    @abstractmethod
    def loaded(self, call: Call) -> AbstractAsyncContextManager[None]:
        """The handshake. Inside the block, every choice has its KV and decodes."""

    def leave(self, call: Call) -> None:  # noqa: B027 - optional
        """Called once for every request that passed the schema, however it ended."""

    @abstractmethod
    def error_body(self, api: str, error: EngineError) -> Json: ...

    def fails_in_stream(self, error: EngineError) -> bool:
        """Whether a streamed request gets 200 and an error event, though no headers have gone out."""
        return False

    @abstractmethod
    def guards(self, path: str) -> bool:
        """Whether the API key covers the path."""

    @abstractmethod
    def side_routes(self) -> list[web.RouteDef]:
        """What other engines call on the bootstrap port."""

    def routes(self) -> list[web.RouteDef]:
        """All but the generation routes."""
        return [
            web.post("/v1/messages/count_tokens", self._count_tokens),
            web.post("/v1/embeddings", self._embeddings),
        ]

    def parse(self, api: str, body: Any, headers: Mapping[str, str] = {}) -> Call:
        return calls.parse(api, body, headers, self.template.set_up(self.settings))

    def kv_needed(self, call: Call) -> int:
        if self.engine.role == "prefill":
            return 0
        return sum(choice.prompt_tokens + call.ending(choice, self.settings)[0] for choice in call.choices)

    def place(self, call: Call, rank: int | None) -> None:
        """Give the request to a data-parallel rank: the one that it names, or the next in turn."""
        if rank is not None and not 0 <= rank < self.settings.ranks:
            raise EngineError(400, f"Data parallel rank {rank} is out of range [0, {self.settings.ranks}).")
        call.rank = next(self._ranks) if rank is None else rank

    async def ask_peer(self, host: Any, port: Any, path: str, message: Json) -> Json:
        """Call another engine's side routes. Raises ConnectionError unless it answers 200."""
        host = str(host).strip("[]")
        if _is_loopback(self.engine.host) and not _is_loopback(host):
            raise ConnectionError("an engine on loopback reaches only loopback")
        if self._client is None:
            connector = aiohttp.TCPConnector(limit=0)
            self._client = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        try:
            async with self._client.post(f"http://{address}{path}", json=message) as response:
                response.raise_for_status()
                return dict(await response.json())
        except (aiohttp.ClientError, ValueError) as problem:
            raise ConnectionError(str(problem)) from problem

    def in_background(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._client is not None:
            await self._client.close()

    def token_ids(self, body: Json) -> list[int]:
        call = self.parse("chat" if "messages" in body else "completions", body)
        return model.to_ids(call.choices[0].prompt)

    async def health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def models(self, _: web.Request) -> web.Response:
        card = {"id": self.settings.model, "object": "model", "created": int(self.started_at)}
        return json_response({"object": "list", "data": [card | {"owned_by": type(self).__name__.lower()}]})

    def check_model(self, body: Json) -> None:  # noqa: B027 - optional
        """Raise EngineError if the engine does not serve the model that the body names."""

    def check_counted(self, call: Call) -> None:  # noqa: B027 - optional
        """Raise EngineError for a prompt that the engine refuses even to count."""

    async def _count_tokens(self, request: web.Request) -> web.Response:
        self.check_model(request[BODY])
        call = self.parse("messages", request[BODY] | {"max_tokens": 1})
        self.check_counted(call)
        return json_response({"input_tokens": call.prompt_tokens})

    async def _embeddings(self, request: web.Request) -> web.Response:
        call = self.parse("completions", {"prompt": request[BODY].get("input")})
        vectors = [[byte / 256 for byte in model.read(c.prompt).digest.to_bytes(4)] for c in call.choices]
        data = [{"index": i, "object": "embedding", "embedding": vector} for i, vector in enumerate(vectors)]
        usage = {"prompt_tokens": call.prompt_tokens, "total_tokens": call.prompt_tokens}
        return json_response({"object": "list", "model": self.settings.model, "data": data, "usage": usage})


class Admin(ABC):
    """The routes on which an engine tells about itself, and takes orders from operators and trainers."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.engine = dialect.engine
        self.settings = dialect.settings
        self.counters = dialect.counters
        self.gpu = dialect.gpu
        self.controls = dialect.controls

    @abstractmethod
    def routes(self) -> list[web.RouteDef]: ...

    def model_list(self, name: str, owner: str, **more: Any) -> web.Response:
        """The answer of /v1/models: the base model's entry, then one for each adapter."""
        card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": owner, "root": name}
        card |= {"parent": None, "max_model_len": self.settings.max_model_len, **more}
        adapters = [card | {"id": adapter, "parent": name} for adapter in self.engine.adapters]
        return json_response({"object": "list", "data": [card, *adapters]})


def metrics_response(samples: list[tuple[str, Json, float]]) -> web.Response:
    """Prometheus text from (name, labels, value), with the samples of one name next to each other."""
    lines, previous = [], None
    for name, labels, value in samples:
        if name != previous:
            lines.append(f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}")
        pairs = ",".join(f'{key}="{labels[key]}"' for key in sorted(labels))
        lines.append(f"{name}{{{pairs}}} {float(value)}" if pairs else f"{name} {float(value)}")
        previous = name
    return web.Response(text="\n".join(lines) + "\n")


def anthropic_error(error: EngineError) -> Json:
    kinds = {400: "invalid_request_error", 404: "not_found_error", 503: "overloaded_error"}
    return {
        "type": "error",
        "error": {"type": kinds.get(error.status, "api_error"), "message": error.message},
    }


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
