"""llama.cpp: each slot remembers its last prompt, and can be saved to a file or restored from one."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import starmap, takewhile
from operator import eq
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from aiohttp import web

from pdsim.engine import model, writers
from pdsim.engine.calls import Call, Choice, EngineError
from pdsim.engine.dialects.base import BODY, Dialect
from pdsim.engine.prompts import Json, Template
from pdsim.engine.writers import json_response

if TYPE_CHECKING:
    from pdsim.engine.server import SimEngine


class _Completions(writers.Completions):
    def usage(self, streamed: bool) -> Json:
        return self.counts() | {"prompt_tokens_details": {"cached_tokens": self.first.cached_tokens}}


class _Chat(writers.Chat, _Completions):
    pass


class _Messages(writers.Messages):
    def usage(self) -> Json:
        return self.opening_usage() | self.closing_usage()

    def opening_usage(self) -> Json:
        cached = self.first.cached_tokens
        return {"cache_read_input_tokens": cached, "input_tokens": self.call.prompt_tokens - cached}

    def closing_usage(self) -> Json:
        return {"output_tokens": self.call.output_tokens}


@dataclass
class _Slot:
    prompt: bytes = b""
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    def shared_tokens(self, prompt: bytes) -> int:
        """The last token is always computed."""
        pairs = zip(model.to_ids(self.prompt), model.to_ids(prompt)[:-1], strict=False)
        return sum(takewhile(bool, starmap(eq, pairs)))


class Llamacpp(Dialect):
    """Nothing holds a slot between calls. A request that finds another's prompt computes its own."""

    writers: ClassVar = {
        "chat": _Chat,
        "completions": _Completions,
        "responses": writers.Responses,
        "messages": _Messages,
    }
    template: ClassVar = Template(truncates=False, continues_responses=False)
    late_headers: ClassVar = tuple(writers)

    def __init__(self, engine: "SimEngine") -> None:
        super().__init__(engine)
        self._slots = [_Slot() for _ in range(self.settings.slots)]

    @property
    def pinned(self) -> int:
        return 0

    def name_call(self, call: Call) -> str:
        return f"{'resp_' if call.api == 'responses' else 'chatcmpl-'}{secrets.token_hex(16)}"

    def check(self, call: Call) -> None:
        if (tokens := max(choice.prompt_tokens for choice in call.choices)) >= self.settings.max_model_len:
            size = f"the available context size ({self.settings.max_model_len} tokens)"
            raise EngineError(400, f"request ({tokens} tokens) exceeds {size}, try increasing it")
        if call.api != "messages" and isinstance(limit := call.body.get("n_predict"), int) and limit >= 0:
            call.max_tokens = max(1, limit)

    @asynccontextmanager
    async def loaded(self, call: Call) -> AsyncIterator[None]:
        slot = self._slot_for(call)
        async with slot.turn:
            for choice in call.choices:
                if call.body.get("cache_prompt") is False:
                    slot.prompt = b""
                await self._compute(slot, choice)
            yield

    def _slot_for(self, call: Call) -> _Slot:
        number, prompt = call.body.get("id_slot"), call.choices[0].prompt
        if isinstance(number, int) and number >= 0 and call.api != "messages":
            return self._slots[number % len(self._slots)]
        return max(self._slots, key=lambda slot: (not slot.turn.locked(), slot.shared_tokens(prompt)))

    async def _compute(self, slot: _Slot, choice: Choice) -> None:
        choice.cached_tokens = slot.shared_tokens(choice.prompt)
        tokens = choice.prompt_tokens - choice.cached_tokens
        await self.gpu.spend(tokens / self.settings.prefill_tokens_per_s)
        slot.prompt, choice.kv = choice.prompt, model.read(choice.prompt)
        self.counters.update(cached_tokens=choice.cached_tokens, computed_tokens=tokens)

    def routes(self) -> list[web.RouteDef]:
        return [
            *super().routes(),
            web.get("/health", self.health),
            web.get("/v1/models", self.models),
            web.get("/props", self._props),
            web.post("/apply-template", self._apply_template),
            web.post("/tokenize", self._tokenize),
            web.post(r"/slots/{number:\d+}", self._slot_action),
        ]

    async def _props(self, _: web.Request) -> web.Response:
        per_slot = {"n_ctx": self.settings.max_model_len}
        return json_response({"total_slots": len(self._slots), "default_generation_settings": per_slot})

    async def _apply_template(self, request: web.Request) -> web.Response:
        prompt = self.parse("chat", request[BODY]).choices[0].prompt
        return json_response({"prompt": prompt.decode(errors="surrogatepass")})

    async def _tokenize(self, request: web.Request) -> web.Response:
        text = request[BODY].get("content")
        return json_response({"tokens": self.token_ids({"prompt": text}) if text else []})

    async def _slot_action(self, request: web.Request) -> web.Response:
        number, name = int(request.match_info["number"]), str(request[BODY].get("filename"))
        action = {"save": self._save, "restore": self._restore}.get(request.query.get("action", ""))
        if not self.settings.shared_dir:
            raise EngineError(
                501, "This server does not support slots action. Start it with `--slot-save-path`"
            )
        if action is None or Path(name).name != name or name in ("", ".."):
            raise EngineError(400, "Invalid filename" if action else "Invalid action")
        slot = self._slots[number % len(self._slots)]
        async with slot.turn:
            counts = action(slot, Path(self.settings.shared_dir, name))
        return json_response({"id_slot": number, "filename": name} | counts)

    def _save(self, slot: _Slot, file: Path) -> Json:
        return {"n_saved": model.count_tokens(slot.prompt), "n_written": file.write_bytes(slot.prompt)}

    def _restore(self, slot: _Slot, file: Path) -> Json:
        try:
            slot.prompt = file.read_bytes()
        except OSError:
            self.counters["failed_transfers"] += 1
            raise EngineError(400, "Unable to restore slot: invalid slot save file") from None
        tokens = model.count_tokens(slot.prompt)
        self.counters.update(transferred_tokens=tokens, transfers=1)
        return {"n_restored": tokens, "n_read": len(slot.prompt)}

    def side_routes(self) -> list[web.RouteDef]:
        return []

    def error_body(self, api: str, error: EngineError) -> Json:
        kind = "invalid_request_error" if error.status == 400 else "server_error"
        return {"error": {"code": error.status, "message": error.message, "type": kind}}

    def guards(self, path: str) -> bool:
        return path not in ("/health", "/v1/models")
