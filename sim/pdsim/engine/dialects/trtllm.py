"""TensorRT-LLM: a context request samples one token, and keeps its KV for a generation request."""

import base64
import hmac
import json
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, ClassVar

from aiohttp import web

from pdsim.engine import model, writers
from pdsim.engine.calls import Call, Choice, EngineError, is_true
from pdsim.engine.dialects.base import Dialect
from pdsim.engine.leases import Leases
from pdsim.engine.prompts import Json, Template
from pdsim.engine.writers import DONE, json_response

if TYPE_CHECKING:
    from pdsim.engine.server import SimEngine

PARAMS = "disaggregated_params"
_COMMON_FIELDS = {
    *("model", "max_tokens", "min_tokens", "ignore_eos", "n", "best_of", "use_beam_search", "echo", "seed"),
    *("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "logit_bias"),
    *("logprobs", "stop", "stop_token_ids", "stream", "stream_options", "response_format", "user"),
    *("cache_salt", "truncate_prompt_tokens", PARAMS),
}
_FIELDS = {
    "completions": _COMMON_FIELDS | {"prompt", "suffix"},
    "chat": _COMMON_FIELDS
    | {"messages", "tools", "tool_choice", "max_completion_tokens", "top_logprobs", "reasoning_effort"}
    | {"add_generation_prompt", "chat_template_kwargs", "prompt_token_ids"},
}
_SIGNED = ("ctx_info_endpoint", "encoded_opaque_state")
_PARAMS_FIELDS = {
    "request_type",
    "disagg_request_id",
    "ctx_request_id",
    "first_gen_tokens",
    "draft_tokens",
    *_SIGNED,
}


class _Completions(writers.Completions):
    def whole(self) -> Json:
        answer = super().whole()
        for choice in answer["choices"]:
            choice[PARAMS] = answer.pop(PARAMS, self.call.body.get(PARAMS))
        return answer

    def option(self, name: str) -> bool:
        options = self.call.body.get("stream_options")
        return isinstance(options, dict) and is_true(options.get(name, name == "include_usage"))

    def usage(self, streamed: bool) -> Json:
        return self.counts() | {"prompt_tokens_details": {"cached_tokens": self.first.cached_tokens}}

    def error(self, body: Json) -> bytes:
        return (
            super().error({"error": {"message": body["message"], "type": "server_error", "code": None}})
            + DONE
        )


class _Chat(writers.Chat, _Completions):
    def error(self, body: Json) -> bytes:
        return b""  # The stream just ends.


class Trtllm(Dialect):
    writers: ClassVar = {"chat": _Chat, "completions": _Completions}
    template: ClassVar = Template(truncates=False)

    def __init__(self, engine: "SimEngine") -> None:
        super().__init__(engine)
        self._kept = Leases[model.Kv](self.settings, self.counters)

    @property
    def pinned(self) -> int:
        return len(self._kept)

    def name_call(self, call: Call) -> str:
        return f"{'chatcmpl' if call.api == 'chat' else 'cmpl'}-{secrets.token_hex(16)}"

    def check(self, call: Call) -> None:
        params = _params(call)
        if unknown := (call.body.keys() - _FIELDS[call.api]) | (params.keys() - _PARAMS_FIELDS):
            raise EngineError(400, f"Extra inputs are not permitted: {', '.join(sorted(unknown))}")
        if call.body.get("stream_options") and not call.stream:
            raise EngineError(400, "stream_options can only be set if stream is true")
        if not 2**40 <= params.get("disagg_request_id", 2**40) < 2**63:
            raise EngineError(400, "disagg_request_id is out of range")
        if params and len(call.choices) > 1:
            raise EngineError(400, "Disaggregated serving takes one choice.")
        if self.settings.auth_key and params.get("encoded_opaque_state"):
            self._check_signature(call, params)
        if ids := call.body.get("prompt_token_ids"):
            for choice in call.choices:
                choice.prompt, choice.prompt_tokens = model.from_ids(ids), len(ids)
        if (tokens := max(choice.prompt_tokens for choice in call.choices)) >= self.settings.max_model_len:
            raise EngineError(400, f"The prompt length ({tokens}) should not exceed max_seq_len.")

    def _check_signature(self, call: Call, params: Json) -> None:
        message = json.dumps({key: params.get(key) for key in _SIGNED}, separators=(",", ":"))
        signature = hmac.new(self.settings.auth_key.encode(), message.encode(), "sha256").hexdigest()
        if call.headers.get("x-trtllm-disagg-auth") != f"sha256={signature}":
            raise EngineError(400, "Invalid internal request signature.")

    @asynccontextmanager
    async def loaded(self, call: Call) -> AsyncIterator[None]:
        params, first = _params(call), call.choices[0]
        async with self.gpu.reserved(self.kv_needed(call)):
            if params.get("request_type") == "generation_only":
                await self.gpu.receive(call, first, await self._fetch(params), use_cache=True)
                call.collected = True
            else:
                for choice in call.choices:
                    await self.gpu.prefill(call, choice)
            kv, context_only = first.kv, params.get("request_type") == "context_only"
            if context_only and call.ending(first, self.settings) != (1, "stop"):
                call.max_tokens = 1
            yield
        if context_only:
            self._hand_off(call, first, kv, params.get("disagg_request_id", secrets.randbelow(2**40)))

    def _hand_off(self, call: Call, choice: Choice, kv: model.Kv, number: int) -> None:
        if choice.finish == "length":
            self._kept.add(str(number), kv)
        address = json.dumps([self.engine.host, self.engine.bootstrap_port])
        params = {
            "request_type": "context_only",
            "first_gen_tokens": model.to_ids(choice.text.encode()),
            "ctx_request_id": number,
            "disagg_request_id": number,
            "encoded_opaque_state": base64.b64encode(address.encode()).decode(),
            "draft_tokens": None,
        }
        call.handoff = {PARAMS: params, "prompt_token_ids": model.to_ids(choice.prompt)}

    async def _fetch(self, params: Json) -> model.Kv:
        try:
            host, port = json.loads(base64.b64decode(params["encoded_opaque_state"]))
            answer = await self.ask_peer(host, port, "/kv", {"id": params["ctx_request_id"]})
        except (ConnectionError, LookupError, TypeError, ValueError):
            self.counters["failed_transfers"] += 1
            raise EngineError(400, "Generation failed: the KV cache transfer did not complete") from None
        return model.Kv(*answer["kv"])

    def side_routes(self) -> list[web.RouteDef]:
        return [web.post("/kv", self._on_fetch)]

    async def _on_fetch(self, request: web.Request) -> web.Response:
        if (kv := self._kept.end(str((await request.json())["id"]), "collected")) is None:
            raise web.HTTPNotFound
        return json_response({"kv": list(kv)})

    def error_body(self, api: str, error: EngineError) -> Json:
        details = {"message": error.message, "type": "BadRequestError", "param": None, "code": error.status}
        return {"object": "error"} | details

    def guards(self, path: str) -> bool:
        return False

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self.health),
            web.get("/v1/models", self.models),
            web.get("/server_info", self._server_info),
        ]

    async def _server_info(self, _: web.Request) -> web.Response:
        return json_response(
            {PARAMS: {}, "max_batch_size": 256, "tokens_per_block": self.settings.block_tokens}
        )

    async def close(self) -> None:
        self._kept.clear()
        await super().close()


def _params(call: Call) -> Json:
    params = call.body.get(PARAMS)
    return params if isinstance(params, dict) else {}
