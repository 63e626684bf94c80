"""SGLang's routes for operators and trainers: its health, facts and loads, pauses, and new weights."""

import time

from aiohttp import web

from pdsim.engine.calls import EngineError
from pdsim.engine.dialects.base import BODY, Admin, Dialect, metrics_response
from pdsim.engine.prompts import Json
from pdsim.engine.writers import json_response

VERSION = "1.0.1"
HEALTH_S = 1.0
_ONLY_FOR_ADMINS = ("pause_generation", "continue_generation", "update_weights_from_disk")


class SglangAdmin(Admin):
    def __init__(self, dialect: Dialect, sessions: set[str]) -> None:
        super().__init__(dialect)
        self._sessions = sessions
        self._has_retracted = False
        self._loaded_from: str | None = None
        """The path of its newest weights, which replaces its model's name."""

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.get(path, self._health) for path in ("/health", "/health_generate")),
            *(web.get(path, self._server_info) for path in ("/server_info", "/get_server_info")),
            *(web.get(path, self._model_info) for path in ("/model_info", "/get_model_info")),
            web.get("/ready", self._ready),
            web.get("/ping", self.dialect.health),
            web.route("*", "/{action:flush_cache}", self._for_trainers),
            web.post("/{action:pause_generation|continue_generation|abort_request}", self._for_trainers),
            web.post("/{action:update_weights_from_disk|close_session}", self._for_trainers),
            web.get("/v1/loads", self._loads),
            web.get("/v1/models", self._models),
            web.get("/metrics", self._metrics),
        ]

    async def _ready(self, _: web.Request) -> web.Response:
        return web.Response(status=503 if self.controls.is_paused else 200)

    async def _for_trainers(self, request: web.Request) -> web.Response:
        controls, body = self.controls, request[BODY] or {}
        action, key = request.match_info["action"], self.settings.admin_api_key
        if not key and action in _ONLY_FOR_ADMINS:
            raise EngineError(403, "Restart with --admin-api-key to enable this route.")
        if key and action != "close_session" and request.headers.get("authorization") != f"Bearer {key}":
            raise EngineError(401, "Unauthorized")
        match action:
            case "pause_generation" if (mode := body.get("mode", "abort")) in (
                "abort",
                "retract",
                "in_place",
            ):
                await controls.pause("abort" if mode == "abort" else "keep")
                self._has_retracted = mode == "retract"
            case "continue_generation":
                controls.resume()
                self._has_retracted = False
            case "abort_request" if body.get("abort_all"):
                controls.abort_all()
            case "update_weights_from_disk" if "model_path" in body:
                controls.load_weights(body.get("weight_version") or self.settings.weights)
                self._loaded_from = body["model_path"]
                if body.get("flush_cache", True):
                    self._flush()
            case "flush_cache":
                self._flush()
            case "close_session" if isinstance(body.get("session_id"), str):
                self._sessions.discard(body["session_id"])
            case _:
                raise EngineError(400, "1 validation error: an argument is missing or unknown")
        return json_response({"success": True})

    def _flush(self) -> None:
        if self.dialect.pinned or (self.gpu.reservations and not self._has_retracted):
            raise EngineError(400, "Flush cache failed: requests are still running or queued.")
        self.controls.flush()

    async def _health(self, _: web.Request) -> web.Response:
        await self.controls.admits.wait()
        await self.gpu.spend(HEALTH_S)
        return web.Response()

    def _identity(self) -> Json:
        name = self._loaded_from or self.settings.model
        mode = "null" if self.engine.role == "whole" else self.engine.role
        return {
            "served_model_name": name,
            "model_path": name,
            "tokenizer_path": name,
            "disaggregation_mode": mode,
        }

    async def _model_info(self, _: web.Request) -> web.Response:
        return json_response(
            self._identity() | {"is_generation": True, "weight_version": self.settings.weights}
        )

    async def _server_info(self, _: web.Request) -> web.Response:
        settings = self.settings
        info = self._identity() | {
            "version": settings.version or VERSION,
            "enable_session_radix_cache": settings.session_cache,
            "api_key": settings.api_key or None,  # the real one leaks it too
            "disaggregation_bootstrap_port": self.engine.bootstrap_port,
            "disaggregation_transfer_backend": "nixl",
            "disaggregation_decode_enable_radix_cache": False,
            "dp_size": 1 if settings.lockstep else settings.ranks,
            "attn_dp_size": settings.ranks if settings.lockstep else 1,
            "random_seed": 42,
            "startup_time": {"scheduler_e2e": self.dialect.started_at % 1000},
            "schedule_policy": "shortest-prefill-first" if settings.scheduling == "shortest" else "fcfs",
            "chunked_prefill_size": settings.step_tokens or -1,
            "enable_hierarchical_cache": self._reports_host_tier(),
            "hicache_ratio": 2.0,
            "hicache_size": 64 * self._reports_host_tier(),
            "load_balance_method": "follow_bootstrap_room"
            if self.engine.role == "prefill"
            else "round_robin",
            "page_size": settings.block_tokens,
            "kv_cache_dtype": "auto",
            "enable_cache_report": settings.reports_cached,
            "max_req_input_len": settings.max_model_len - 1,
            "kv_events": None,
        }
        if settings.answers_alone:
            info["prefill_answers_alone"] = True
        return json_response(
            info | {"max_total_num_tokens": settings.kv_tokens} if settings.reports_capacity else info
        )

    def _reports_host_tier(self) -> bool:
        return bool(self.settings.host_kv_tokens and self.settings.reports_tiers)

    def _decode_moments(self) -> list[float] | None:
        """As if every step so far had had one request, and taken as long as the present one."""
        tokens = self.counters["output_tokens"]
        steps = tokens / self.settings.tokens_per_step
        step_us = steps * self.gpu.step_s() * 1e6
        return [steps, steps, step_us, steps, step_us, tokens] if tokens else None

    async def _loads(self, _: web.Request) -> web.Response:
        load: Json = {
            "dp_rank": 0,
            "num_running_reqs": self.gpu.begun,
            "num_used_tokens": self.gpu.held_tokens,
            "total_prefill_uncached_tokens": self.counters["computed_tokens"],
            "decode_moments": self._decode_moments(),
        }
        load["timestamp"] = time.time() if self.engine.core_runs.is_set() else self.engine.core_stopped_at
        load["num_waiting_reqs"] = max(0, self.engine.open_requests - self.gpu.begun)
        if self.engine.role != "whole":
            queue = "decode_transfer" if self.engine.role == "decode" else "prefill_bootstrap"
            paired = max(0, self.gpu.reservations - self.gpu.begun)
            load["disaggregation"] = {"mode": self.engine.role, f"{queue}_queue_reqs": paired}
        if self.settings.reports_capacity:
            load["max_total_num_tokens"] = self.settings.kv_tokens
        return json_response(
            {"version": VERSION, "process_start_time": self.dialect.started_at, "loads": [load]}
        )

    async def _models(self, _: web.Request) -> web.Response:
        return self.model_list(self._loaded_from or self.settings.model, "sglang")

    async def _metrics(self, _: web.Request) -> web.Response:
        own = {"engine_type": self.engine.role, "model_name": self.settings.model, "tp_rank": 0}
        values = {
            "num_running_reqs": self.gpu.begun,
            "num_queue_reqs": max(0, self.engine.open_requests - self.gpu.begun),
            "num_used_tokens": self.gpu.held_tokens,
            "token_usage": min(1, self.gpu.held_tokens / self.settings.kv_tokens),
            "generation_tokens_total": self.counters["output_tokens"],
            "cached_tokens_total": self.counters["cached_tokens"],
            "kv_transfer_total_mb_count": self.counters["collected"],
            "num_transfer_failed_reqs_total": self.counters["failed_transfers"],
        }
        if self.settings.reports_capacity:
            values["max_total_num_tokens"] = self.settings.kv_tokens
        if self._reports_host_tier():
            values["hicache_host_total_tokens"] = self.settings.host_kv_tokens
        return metrics_response([(f"sglang:{name}", own, value) for name, value in values.items()])
