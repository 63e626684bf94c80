"""vLLM with the NIXL pull connector: prefill pins its blocks under a lease, and decode reads them once."""

import asyncio
import secrets
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from aiohttp import web

from pdsim.engine import model
from pdsim.engine.calls import APIS, Call, Choice, EngineError
from pdsim.engine.dialects.base import BODY, Dialect, anthropic_error
from pdsim.engine.dialects.vllm_admin import VllmAdmin
from pdsim.engine.dialects.vllm_writers import WRITERS, wants_prompt_logprobs
from pdsim.engine.leases import Leases
from pdsim.engine.prompts import Json
from pdsim.engine.writers import json_response

if TYPE_CHECKING:
    from pdsim.engine.server import SimEngine

_NEEDED_TO_PULL = ("remote_block_ids", "remote_engine_id", "remote_request_id", "remote_host", "remote_port")
_NEEDED_OF_PEER = ("kv_request_id", "remote_host", "remote_port")
_ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 503: "ServiceUnavailableError"}


class _Pin(NamedTuple):
    kv: model.Kv
    block_ids: list[list[int]]


class Vllm(Dialect):
    writers: ClassVar = WRITERS
    asks_core: ClassVar = (*Dialect.asks_core, "/is_paused", "/weight_info", "/pause", "/resume")
    needs_no_body: ClassVar = ("/pause", "/resume", "/reset_prefix_cache")
    transfer_mode = "pull"

    def __init__(self, engine: "SimEngine") -> None:
        super().__init__(engine)
        self.engine_id = str(uuid.uuid4())
        self._pins = Leases[_Pin](self.settings, self.counters)
        self._next_block = 1
        self._admin = VllmAdmin(self)

    @property
    def pinned(self) -> int:
        return len(self._pins)

    def name_call(self, call: Call) -> str:
        if call.api == "responses":
            return str(call.body.get("request_id") or f"resp_{secrets.token_hex(8)}")
        base = call.headers.get("x-request-id") or call.body.get("request_id") or secrets.token_hex(8)
        return f"cmpl-{base}" if call.api == "completions" else f"chatcmpl-{base}"

    def check(self, call: Call) -> None:
        if call.api == "token_ids":
            self._check_scale_out()
        if call.api == "chat" and (ids := self.params(call).get("prompt_token_ids")):
            for choice in call.choices:  # They replace the messages, unchecked.
                choice.prompt, choice.prompt_tokens = model.from_ids(ids), len(ids)
        self._check_body(call)
        if type(most := self.params(call).get("max_offload_tokens")) is int and most >= 0:
            call.most_offloaded = most
        if isinstance(top_p := call.body.get("top_p"), int | float) and not 0 < top_p <= 1:
            raise EngineError(400, f"top_p must be in (0, 1], got {float(top_p)}.", "top_p")
        rank = call.headers.get("x-data-parallel-rank", "")
        first = self.settings.first_rank if self.settings.rust_frontend else 0
        self.place(call, int(rank) - first if rank.isdecimal() else None)

    def check_counted(self, call: Call) -> None:
        longest = self.settings.max_model_len
        if (tokens := max(choice.prompt_tokens for choice in call.choices)) >= longest:
            problem = f"However, your prompt contains {tokens} input tokens, which exceeds this limit."
            raise EngineError(
                400, f"This model's maximum context length is {longest} tokens. {problem}", "input_tokens"
            )

    def _check_body(self, call: Call) -> None:
        body, limit, longest = call.body, call.max_tokens, self.settings.max_model_len
        if body.get("stream_options") and not call.stream and call.api in ("chat", "completions"):
            raise EngineError(400, "Stream options can only be defined when `stream=True`.", "stream_options")
        if body.get("tools") and body.get("tool_choice") != "none" and not self.settings.tool_parser:
            raise EngineError(400, "tool choice requires --tool-call-parser to be set")
        self.check_model(body)
        self.check_counted(call)
        if limit is not None and limit > longest:
            problem = f"max_tokens={limit} cannot be greater than max_model_len={longest}."
            raise EngineError(400, f"{problem} Please request fewer output tokens.", "max_tokens")
        if limit is not None and limit < (0 if call.flag("echo") else 1):
            raise EngineError(400, f"max_tokens must be at least 1, got {limit}.", "max_tokens")
        if isinstance(cut := body.get("truncate_prompt_tokens"), int) and cut > longest:
            raise EngineError(400, f"truncate_prompt_tokens cannot be greater than max_model_len={longest}.")
        if limit is not None and call.min_tokens > limit:
            raise EngineError(
                400, f"min_tokens must be less than or equal to max_tokens={limit}.", "min_tokens"
            )
        if call.api == "messages" and isinstance(thinking := body.get("thinking"), dict):
            budget = thinking.get("budget_tokens")
            if (
                isinstance(budget, int)
                and budget >= (limit or 0)
                and not self.params(call).get("do_remote_decode")
            ):
                raise EngineError(400, "thinking.budget_tokens must be less than max_tokens.")

    def check_model(self, body: Json) -> None:
        if body.get("model") not in (None, "", self.settings.model, *self.engine.adapters):
            raise EngineError(404, f"The model `{body['model']}` does not exist.", "model")

    def params(self, call: Call) -> Json:
        params = call.body.get("kv_transfer_params")
        transfers = self.engine.role != "whole" and not self.settings.kv_offloading_size
        return params if isinstance(params, dict) and transfers else {}

    @asynccontextmanager
    async def loaded(self, call: Call) -> AsyncIterator[None]:
        params = self.params(call)
        pulls = bool(params.get("do_remote_prefill"))
        if pulls and not all(key in params for key in _NEEDED_TO_PULL):
            raise self.crashed()
        await self._pull_from_peer(call)
        heartbeat = self.in_background(self._keep_lease(params)) if pulls else None
        try:
            async with self.gpu.reserved(self.kv_needed(call)):
                uses_cache = not wants_prompt_logprobs(call)
                if not (pulls and uses_cache and await self.pull(call, params)):
                    for choice in call.choices:
                        await self.gpu.prefill(call, choice, use_cache=uses_cache)
                if heartbeat:
                    heartbeat.cancel()
                self._admin.late_reads_seen = self.counters["stale_reads"]  # An idle core reads no notices.
                prompt_kvs = [choice.kv for choice in call.choices]
                yield
        finally:
            if heartbeat:
                heartbeat.cancel()
        if params.get("do_remote_decode") and call.choices[0].finish != "abort":
            handoffs = [self._pin(call, choice, prompt_kvs[choice.index]) for choice in call.choices]
            # Every sample of every prompt is pinned, but the answer names only one.
            call.handoff = {"kv_transfer_params": handoffs[call.samples - 1]}

    async def _pull_from_peer(self, call: Call) -> None:
        """A source that is closed or refuses costs nothing. One that is frozen is waited for without end."""
        params, cache = call.body.get("kv_transfer_params"), self.gpu.caches[call.rank]
        source = params.get("remote_kv_source") if isinstance(params, dict) else None
        if not (source and cache.host and self.settings.peer_tier and all(map(source.get, _NEEDED_OF_PEER))):
            return
        for choice in call.choices:
            chain, address = self.gpu.chain(call, choice), (source["remote_host"], source["remote_port"])
            held = cache.match(chain, choice.prompt_tokens).tokens
            if held + cache.block_tokens >= choice.prompt_tokens:
                continue
            with suppress(ConnectionError):
                question = {"model": self.settings.model, "chain": chain, "tokens": choice.prompt_tokens}
                found = await self.ask_peer(*address, "/p2p", question)
                if (tokens := found["tokens"] - held) > 0:
                    await self.gpu.spend(tokens / self.settings.transfer_tokens_per_s)
                    cache.host.store(chain[: found["tokens"] // cache.block_tokens], found["corrupt"])
                    self.counters["pulled_tokens"] += tokens

    async def _on_peer(self, request: web.Request) -> web.Response:
        """Only the first rank listens, and it offers only what is in host memory."""
        question, host = await request.json(), self.gpu.caches[0].host
        if not (host and self.settings.peer_tier and question["model"] == self.settings.model):
            raise web.HTTPNotFound
        tokens, corrupt = host.match(question["chain"], question["tokens"])
        return json_response({"tokens": tokens, "corrupt": corrupt})

    def crashed(self) -> EngineError:
        self.engine.crash()
        return EngineError(
            500, "EngineCore encountered an issue. See stack trace (above) for the root cause."
        )

    async def pull(self, call: Call, params: Json) -> bool:
        """Give every choice the KV that the params name. False asks for a local prefill instead."""
        try:
            kv = model.Kv(*(await self._tell_prefill("read", params))["kv"])
        except ConnectionError:
            self.counters["failed_transfers"] += 1
            if self.settings.recompute:
                return False
            raise EngineError(500, "Internal server error") from None
        for choice in call.choices:
            await self.gpu.receive(call, choice, kv, use_cache=True)
            if isinstance(cached := params.get("remote_prefill_cached_tokens"), int):
                choice.cached_tokens = cached
        call.collected = True
        return True

    def leave(self, call: Call) -> None:
        params = self.params(call)
        if self.alive and not call.collected and params.get("do_remote_prefill"):
            self.in_background(self._notify("release", params))

    async def _keep_lease(self, params: Json) -> None:
        while True:
            await asyncio.sleep(self.settings.lease_s / 6)
            await self._notify("renew", params)

    async def _notify(self, action: str, params: Json) -> None:
        with suppress(ConnectionError):
            await self._tell_prefill(action, params)

    async def _tell_prefill(self, action: str, params: Json) -> Json:
        message = {key: params.get(key) for key in _NEEDED_TO_PULL} | {"version": self._admin.version}
        return await self.ask_peer(message["remote_host"], message["remote_port"], f"/nixl/{action}", message)

    def _pin(self, call: Call, choice: Choice, kv: model.Kv) -> Json:
        request_id = f"{call.id}-{secrets.token_hex(4)}"
        blocks = -(-model.count_tokens(choice.prompt) // self.settings.block_tokens)
        block_ids = [list(range(self._next_block, self._next_block + blocks))]
        self._next_block = (self._next_block + blocks) % (
            self.settings.kv_tokens // self.settings.block_tokens + 1
        )
        self._pins.add(request_id, _Pin(kv, block_ids))
        carried = (
            {"remote_prefill_cached_tokens": choice.cached_tokens} if self.settings.carries_cached else {}
        )
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": block_ids,
            "remote_engine_id": self.engine_id,
            "remote_request_id": request_id,
            "remote_host": self.engine.host,
            "remote_port": self.engine.bootstrap_port,
            "tp_size": 1,
            "dcp_size": 1,
            "pp_size": 1,
            "remote_num_tokens": choice.prompt_tokens,
            "remote_blocks_expiry_time": None,
            "transfer_mode": self.transfer_mode,
            **carried,
        }

    def side_routes(self) -> list[web.RouteDef]:
        return [
            web.post("/nixl/{action:read|renew|release}", self._on_notice),
            web.post("/p2p", self._on_peer),
        ]

    async def _on_notice(self, request: web.Request) -> web.Response:
        notice, action = await request.json(), request.match_info["action"]
        if (notice["remote_engine_id"], notice["version"]) != (self.engine_id, self._admin.version):
            raise web.HTTPNotFound
        request_id = str(notice["remote_request_id"])
        pin = self._pins.get(request_id)
        if pin is None:
            self.counters["stale_reads"] += action == "read"
        elif action == "renew":
            self._pins.add(request_id, pin)
        else:
            self._pins.end(request_id, "collected" if action == "read" else "released")
        if pin is None or pin.block_ids != notice["remote_block_ids"]:
            # Nothing checks a read: it gets whatever lies in those blocks now.
            return json_response({"kv": list(model.read(request_id.encode(errors="replace")))})
        return json_response({"kv": list(pin.kv)})

    async def close(self) -> None:
        self._pins.clear()
        await super().close()

    def error_body(self, api: str, error: EngineError) -> Json:
        if api == "messages":
            return anthropic_error(error)
        kind = _ERROR_TYPES.get(error.status, "InternalServerError")
        return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.status}}

    def guards(self, path: str) -> bool:
        return path.startswith(("/v1", "/inference"))

    def routes(self) -> list[web.RouteDef]:
        return [
            *super().routes(),
            *self._admin.routes(),
            web.post("/tokenize", self._tokenize),
            *(web.post(f"{path}/render", self._render) for path in APIS if APIS[path] in self.writers),
        ]

    async def _tokenize(self, request: web.Request) -> web.Response:
        body = {key: value for key, value in request[BODY].items() if key != "truncate_prompt_tokens"}
        self.check_model(body)
        if isinstance(messages := body.get("messages"), list):  # Only the chat route knows this older name.
            body["messages"] = [
                m | {"reasoning_content": None} if isinstance(m, dict) else m for m in messages
            ]
        elif not isinstance(body.get("prompt"), str):
            raise EngineError(400, "1 validation error: prompt should be a string")
        ids, longest = self.token_ids(body), self.settings.max_model_len
        return json_response({"count": len(ids), "max_model_len": longest, "tokens": ids, "token_strs": None})

    def _check_scale_out(self) -> None:
        if not self.settings.scale_out:
            raise EngineError(
                403, "Scale-out endpoints are disabled. Restart vllm serve with --enable-scale-out."
            )

    async def _render(self, request: web.Request) -> web.Response:
        self._check_scale_out()
        call = self.parse(APIS[request.path.removesuffix("/render")], request[BODY])
        self._check_body(call)
        rendered = [{"token_ids": model.to_ids(choice.prompt)} for choice in call.choices[:: call.samples]]
        return json_response(rendered if call.api == "completions" else rendered[0])
