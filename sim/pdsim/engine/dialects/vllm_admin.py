"""vLLM's routes for operators and trainers: its health, facts and metrics, pauses, and new weights."""

from aiohttp import web

from pdsim.engine.calls import EngineError, is_true
from pdsim.engine.dialects.base import BODY, Admin, Dialect, metrics_response
from pdsim.engine.dialects.vllm_writers import VERSION
from pdsim.engine.prompts import Json
from pdsim.engine.writers import json_response


class VllmAdmin(Admin):
    def __init__(self, dialect: Dialect) -> None:
        super().__init__(dialect)
        self.version = self.settings.version or VERSION
        self.late_reads_seen = self.counters["stale_reads"]

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self.dialect.health),
            web.get("/version", self._version),
            web.get("/v1/models", self._models),
            web.get("/metrics", self._metrics),
            web.get("/server_info", self._server_info),
            web.get("/{action:is_paused|weight_info}", self._for_trainers),
            web.post(
                "/{action:pause|resume|abort_requests|update_weight_version|reset_prefix_cache}",
                self._for_trainers,
            ),
        ]

    async def _version(self, _: web.Request) -> web.Response:
        return json_response({"version": self.version})

    async def _for_trainers(self, request: web.Request) -> web.Response:
        """Here a new label is all that new weights take."""
        controls, mode = self.controls, request.query.get("mode", "abort")
        if not self.settings.dev_mode:
            raise web.HTTPNotFound
        match request.match_info["action"]:
            case "is_paused":
                return json_response({"is_paused": controls.is_paused or self.engine.asleep})
            case "weight_info":
                return json_response({"weight_version": self.settings.weights})
            case "pause" if mode in ("abort", "wait", "keep"):
                await controls.pause(mode)
                if mode != "keep" and is_true(request.query.get("clear_cache", True)):
                    controls.flush()
            case "resume":
                controls.resume()
            case "abort_requests":
                controls.abort_all()
            case "update_weight_version" if isinstance(version := request[BODY].get("new_version"), str):
                controls.load_weights(version)
            case "reset_prefix_cache":
                restarts_requests = is_true(request.query.get("reset_running_requests", False))
                if self.dialect.pinned and restarts_requests:
                    raise EngineError(500, "Failed to reset KV cache: blocks are held for a transfer.")
                if self.dialect.pinned or (self.gpu.reservations and not restarts_requests):
                    return json_response({"success": False})
                controls.flush()
            case _:
                raise EngineError(400, "1 validation error: an argument is missing or unknown")
        return json_response({"success": True})

    async def _models(self, _: web.Request) -> web.Response:
        return self.model_list(self.settings.model, "vllm", permission=[])

    async def _server_info(self, _: web.Request) -> web.Response:
        settings = self.settings
        if not settings.dev_mode:
            raise web.HTTPNotFound
        scheduler = {
            "long_prefill_token_threshold": settings.prompt_step_tokens * (settings.scheduling == "capped")
        }
        role = {"prefill": "kv_producer", "decode": "kv_consumer"}.get(self.engine.role)
        transfer = {"kv_role": role} if role else None
        config = {"scheduler_config": scheduler, "kv_transfer_config": transfer}
        return json_response({"vllm_config": config})

    async def _metrics(self, _: web.Request) -> web.Response:
        settings, counters = self.settings, self.counters
        ranks = range(settings.first_rank, settings.first_rank + settings.ranks)
        own = {"engine": ranks[0], "model_name": settings.model}
        by_source = "vllm:prompt_tokens_by_source_total"
        loaded_tokens = counters["host_tokens"] * settings.reports_tiers
        samples: list[tuple[str, Json, float]] = [
            ("process_start_time_seconds", {}, self.dialect.started_at),
            ("http_request_duration_highr_seconds_count", {}, counters["requests"]),
            ("vllm:num_requests_running", own, self.gpu.begun),
            *(("vllm:num_requests_running", own | {"engine": rank}, 0) for rank in ranks[1:]),
            ("vllm:num_requests_waiting", own, max(0, self.engine.open_requests - self.gpu.begun)),
            ("vllm:kv_cache_usage_perc", own, min(1, self.gpu.held_tokens / settings.kv_tokens)),
            ("vllm:prefix_cache_queries_total", own, counters["begun_tokens"]),
            ("vllm:prefix_cache_hits_total", own, counters["cached_tokens"]),
            ("vllm:generation_tokens_total", own, counters["output_tokens"]),
            (by_source, own | {"source": "local_compute"}, counters["computed_tokens"]),
            (by_source, own | {"source": "local_cache_hit"}, counters["cached_tokens"] - loaded_tokens),
            (
                by_source,
                own | {"source": "external_kv_transfer"},
                counters["transferred_tokens"] + loaded_tokens,
            ),
            ("vllm:nixl_xfer_time_seconds_count", own, counters["transfers"]),
            ("vllm:nixl_num_failed_transfers_total", own, counters["failed_transfers"]),
            ("vllm:nixl_num_kv_expired_reqs_total", own, counters["expired"]),
            ("vllm:nixl_num_notifications_after_expiry_total", own, self.late_reads_seen),
        ]
        if self.engine.asleep:
            samples.append(("vllm:engine_sleep_state", own | {"sleep_state": "awake"}, 0))
        if settings.host_kv_tokens and settings.reports_tiers:
            samples.append(("vllm:kv_offload_load_bytes_total", own, loaded_tokens))
        if settings.tool_parser:
            samples.append(("vllm:tool_call_parser_invocations_total", {"model_name": settings.model}, 0))
        if settings.peer_tier:
            samples.append(("vllm:kv_offload_tiering_active_promotion_jobs", own | {"tier": "1:p2p"}, 0))
        if settings.reports_capacity:
            config = {
                "engine": ranks[0],
                "block_size": settings.block_tokens,
                "cache_dtype": "auto",
                "enable_prefix_caching": True,
                "kv_cache_size_tokens": settings.kv_tokens,
                "kv_offloading_size": settings.kv_offloading_size or None,
                "num_gpu_blocks": settings.kv_tokens // settings.block_tokens * settings.ranks,
            }
            samples.append(("vllm:cache_config_info", config, 1))
        response = metrics_response(
            [each for each in samples if settings.log_stats or "vllm:" not in each[0]]
        )
        if settings.rust_frontend:  # It writes OpenMetrics.
            response.text = f"{response.text}# EOF\n"
        return response
