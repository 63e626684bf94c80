"""SGLang in PD mode: both legs run at once and meet in a room on prefill's bootstrap port."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from aiohttp import web

from pdsim.engine import model
from pdsim.engine.calls import Call, Choice, EngineError
from pdsim.engine.dialects.base import BODY, Dialect, anthropic_error
from pdsim.engine.dialects.sglang_admin import SglangAdmin
from pdsim.engine.dialects.sglang_writers import WRITERS
from pdsim.engine.prompts import Json, Template
from pdsim.engine.writers import json_response

if TYPE_CHECKING:
    from pdsim.engine.server import SimEngine


class TransferError(EngineError):
    def __init__(self, stage: str, call: Call, cause: str) -> None:
        room = call.body["bootstrap_room"]
        super().__init__(500, f"{stage} failed for request rid='{call.id}' bootstrap_room={room}: {cause}")


@dataclass
class _Room:
    legs: list[str] = field(default_factory=list)
    decode_arrived: asyncio.Event = field(default_factory=asyncio.Event)
    decode_left: bool = False
    filled: asyncio.Event = field(default_factory=asyncio.Event)
    contents: Json = field(default_factory=dict)


class Sglang(Dialect):
    writers: ClassVar = WRITERS
    template: ClassVar = Template(truncates=False, continues_responses=False, strips_billing_line=False)
    late_headers: ClassVar = ("chat", "completions")
    asks_core: ClassVar = (*Dialect.asks_core, "/health", "/health_generate", "/server_info")
    needs_no_body: ClassVar = ("/flush_cache",)

    def __init__(self, engine: "SimEngine") -> None:
        super().__init__(engine)
        self._rooms: dict[tuple[int, int], _Room] = {}
        self.sessions: set[str] = set()
        """Those whose cached prompts it protects."""
        self._admin = SglangAdmin(self, self.sessions)

    @property
    def pinned(self) -> int:
        return len(self._rooms)

    def name_call(self, call: Call) -> str:
        if call.api == "messages":
            return f"msg_{secrets.token_hex(16)}"
        if call.api == "responses":
            return str(call.body.get("request_id") or f"resp_{secrets.token_hex(16)}")
        return str(call.body.get("rid") or secrets.token_hex(16))

    def check(self, call: Call) -> None:
        call.adapter = self._adapter(call)
        if (session := call.body.get("session_id")) and call.api != "messages":
            if call.body.get("session_params"):
                raise EngineError(400, "session_id and session_params cannot both be set.")
            self.sessions |= {session} if self.settings.session_cache else set()
        longest = self.settings.max_model_len
        context = f"This model's maximum context length is {longest} tokens on this server."
        if (tokens := max(choice.prompt_tokens for choice in call.choices)) >= longest:
            problem = f"Input length ({tokens} tokens) exceeds the maximum allowed length ({longest} tokens)."
            raise EngineError(400, f"{problem} {context}")
        if (total := tokens + (call.max_tokens or 0)) > longest:
            problem = "Requested token count exceeds the model's maximum context length."
            parts = f"{tokens} tokens from the input messages and {call.max_tokens} tokens for the completion"
            raise EngineError(400, f"{problem} {context} You requested a total of {total} tokens: {parts}.")
        if (call.max_tokens or 0) < 0:
            raise EngineError(400, f"max_new_tokens must be at least 0, got {call.max_tokens}.")
        if call.max_tokens is not None and call.min_tokens > call.max_tokens:
            raise EngineError(400, f"min_new_tokens must be in [0, max_new_tokens({call.max_tokens})].")
        self.place(call, call.body.get("routed_dp_rank"))
        if self.engine.role == "whole":
            return
        if self._is_alone(call):
            if call.max_tokens not in (0, 1):
                problem = "A prefill request without a bootstrap host has no decode to continue it"
                raise EngineError(400, f"{problem}, so max_new_tokens must be 0 or 1.")
            return
        if call.samples > 1:
            raise EngineError(400, "Parallel sampling (n > 1) is not supported under PD disaggregation.")
        for choice in call.choices:
            room = _room_number(call, choice)
            if not isinstance(room, int) or not 0 <= room < 2**63:
                raise EngineError(
                    400, "Invalid request: Disaggregated request received without bootstrap room id."
                )

    def _adapter(self, call: Call) -> str:
        """Any name is the base model, even an adapter's own. Only what follows a colon chooses an adapter."""
        in_model = str(call.body.get("model")).partition(":")[2].strip() if call.api != "generate" else ""
        given = in_model or call.body.get("lora_path") or ""
        adapter = str(given[0] if isinstance(given, list) else given)
        if adapter and adapter not in self.engine.adapters:
            raise EngineError(400, f"Got LoRA adapter that has never been loaded: {adapter}")
        return adapter

    def _is_alone(self, call: Call) -> bool:
        names_no_decode = call.body.get("bootstrap_host") is None
        return self.engine.role == "prefill" and self.settings.answers_alone and names_no_decode

    @asynccontextmanager
    async def loaded(self, call: Call) -> AsyncIterator[None]:
        async with self.gpu.reserved(self.kv_needed(call)):
            if self.engine.role == "prefill" and not self._is_alone(call):
                await self._send(call)
            elif self.engine.role == "decode":
                await self._receive(call)
            else:
                for choice in call.choices:
                    await self.gpu.prefill(call, choice)
            yield

    async def _send(self, call: Call) -> None:
        with ExitStack() as stack:
            rooms = [stack.enter_context(self._enter(call, choice)) for choice in call.choices]
            for choice, room in zip(call.choices, rooms, strict=True):
                try:
                    async with asyncio.timeout(self.settings.room_timeout_s):
                        await room.decode_arrived.wait()
                except TimeoutError:
                    self.counters["expired"] += 1
                    raise TransferError(
                        "Prefill bootstrap", call, "timed out in KVPoll.Bootstrapping"
                    ) from None
                await self.gpu.prefill(call, choice)
                if room.decode_left:
                    raise TransferError("Prefill transfer", call, "aborted by the decode instance")
                room.contents = {"kv": list(choice.kv), "cached_tokens": choice.cached_tokens}
                room.filled.set()
                self.counters["collected"] += 1
                await self.gpu.spend(choice.prompt_tokens / self.settings.transfer_tokens_per_s)
        call.max_tokens, call.ignore_eos = 1, True

    async def _receive(self, call: Call) -> None:
        for choice in call.choices:
            host = _field(call, choice, "bootstrap_host")
            port = _field(call, choice, "bootstrap_port") or self.engine.bootstrap_port
            place = {"room": _room_number(call, choice), "rank": call.body.get("disagg_prefill_dp_rank")}
            try:
                async with asyncio.timeout(self.settings.room_timeout_s):
                    contents = await self.ask_peer(host, port, "/room", place)
            except (TimeoutError, ConnectionError) as problem:
                self.counters["failed_transfers"] += 1
                late = isinstance(problem, TimeoutError)
                cause = (
                    "timed out in KVPoll.WaitingForInput" if late else "Lost connection with prefill instance"
                )
                raise TransferError("Decode transfer", call, cause) from None
            await self.gpu.receive(call, choice, model.Kv(*contents["kv"]), use_cache=False)
            if self.settings.carries_cached:
                choice.cached_tokens = contents["cached_tokens"]
        call.collected = True

    def _enter(self, call: Call, choice: Choice) -> AbstractContextManager[_Room]:
        number = _room_number(call, choice)
        if call.body.get("routed_dp_rank") is None:
            call.rank = number % self.settings.ranks
        elif call.rank != number % self.settings.ranks and "disagg_prefill_dp_rank" not in call.body:
            raise TransferError("Prefill bootstrap", call, "follow_bootstrap_room conflict")
        return self._room(number, call.rank, "prefill")

    @contextmanager
    def _room(self, number: int, rank: int | None, leg: str) -> Iterator[_Room]:
        """Each rank has its own rooms. A decode that names no rank goes by the room's number."""
        key = number, number % self.settings.ranks if rank is None else rank
        room = self._rooms.setdefault(key, _Room())
        # Room 0 is decode's mark for "not here yet", and a room entered twice never pairs either.
        spoiled = number == 0 or leg in room.legs
        room.legs.append(leg)
        try:
            yield _Room() if spoiled else room
        finally:
            room.legs.remove(leg)
            if not room.legs:
                del self._rooms[key]

    def side_routes(self) -> list[web.RouteDef]:
        return [web.post("/room", self._on_decode), web.get("/health", self.health)]

    async def _on_decode(self, request: web.Request) -> web.Response:
        place = await request.json()
        with self._room(place["room"], place.get("rank"), "decode") as room:
            room.decode_arrived.set()
            try:
                await room.filled.wait()
            finally:
                room.decode_left = True
            return json_response(room.contents)

    def fails_in_stream(self, error: EngineError) -> bool:
        return isinstance(error, TransferError)

    def error_body(self, api: str, error: EngineError) -> Json:
        if api == "messages":
            return anthropic_error(error)
        kind = "BadRequestError" if error.status == 400 else str(error.status)
        body = {"message": error.message, "type": kind, "param": None, "code": error.status}
        return {"error": body} if api == "responses" else {"object": "error"} | body

    def guards(self, path: str) -> bool:
        return not path.startswith(("/health", "/ready", "/metrics"))

    def routes(self) -> list[web.RouteDef]:
        return [
            *super().routes(),
            *self._admin.routes(),
            *(web.post(path, self._tokenize) for path in ("/tokenize", "/v1/tokenize")),
        ]

    async def _tokenize(self, request: web.Request) -> web.Response:
        body, longest = request[BODY], self.settings.max_model_len
        if isinstance(prompts := body.get("prompt"), list):
            each = [self.token_ids(body | {"prompt": prompt}) for prompt in prompts]
            return json_response({"tokens": each, "count": [*map(len, each)], "max_model_len": longest})
        ids = self.token_ids(body)
        return json_response({"tokens": ids, "count": len(ids), "max_model_len": longest})


def _field(call: Call, choice: Choice, name: str) -> Any:
    """A handshake field, which in a batch may be a list with an entry for each prompt."""
    value, prompt = call.body.get(name), choice.index
    is_batch = len(call.choices) > 1
    return value[prompt] if is_batch and isinstance(value, list) and prompt < len(value) else value


def _room_number(call: Call, choice: Choice) -> Any:
    """In a batch with one room number, prompt i uses that number plus i."""
    room = call.body.get("bootstrap_room")
    return room + choice.index if isinstance(room, int) else _field(call, choice, "bootstrap_room")
