"""The routes that clients call. Every request ends here, in one answer and one report."""

import asyncio
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any, Protocol, cast

import structlog
from aiohttp import web

from pdproxy.apis import APIS, Api
from pdproxy.apis.body import HUGE_BYTES, Body
from pdproxy.apis.errors import Refusal
from pdproxy.apis.rawjson import dumps
from pdproxy.engines.private import without_private_fields
from pdproxy.flow import forward
from pdproxy.flow.call import Call
from pdproxy.flow.pools import Pools
from pdproxy.flow.report import Report
from pdproxy.front import headers
from pdproxy.front.drain import Drain, shutting_down
from pdproxy.front.intake import Intake
from pdproxy.front.reply import Reply
from pdproxy.front.settings import FrontSettings

_MODELS = "/v1/models"
_CLIENT_CLOSED = 499

log = structlog.get_logger()


class Gate(Protocol):
    """Decides who may call. Its methods raise a Refusal for those who may not."""

    def identify(self, headers: Mapping[str, str]) -> str: ...

    def visible(self, tenant: str, models: dict[str, Any]) -> dict[str, Any]: ...

    async def admit(self, call: Call) -> None: ...


class ClientRoutes:
    def __init__(
        self, settings: FrontSettings, gate: Gate, pools: Pools, observers: list[Callable[[Report], None]]
    ) -> None:
        self.drain = Drain()
        self.intake = Intake(settings)
        self._settings = settings
        self._pools = pools
        self._observers = observers
        self._gate = gate

    @property
    def ready(self) -> bool:
        return self.drain.began_at is None and self._pools.ready

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.path.rstrip("/")
        reply = self._open_reply(request)
        try:
            if path in ("/health", "/ready"):
                good = path == "/health" or self.ready
                reply.reply(200 if good else 503, b'{"status":"ok"}' if good else b'{"status":"not ready"}')
            elif request.method == "OPTIONS" and self._settings.cors_origins:
                reply.reply(204, b"")
            else:
                await self._reported(request, path, reply)
        finally:
            response = reply.close()
        return response

    def _open_reply(self, request: web.BaseRequest) -> Reply:
        reply = Reply(request, {"X-Request-Id": headers.request_id(request.headers)})
        if self._settings.cors_origins:
            reply.headers |= headers.cors(request.headers, self._settings.cors_origins)
        if self.drain.began_at is not None:
            reply.keep_alive = False
        return reply

    async def _reported(self, request: web.BaseRequest, path: str, reply: Reply) -> None:
        route = _MODELS if path.startswith(_MODELS + "/") else path
        known = route in APIS or route in forward.PATHS or route == _MODELS
        api = (
            APIS.get(route)
            or APIS["/v1/messages" if path.startswith("/v1/messages") else "/v1/chat/completions"]
        )
        report = Report(reply.headers["X-Request-Id"], route if known else "other", monotonic())
        task = cast(asyncio.Task[Any], asyncio.current_task())
        try:
            self.drain.admit(task, report.arrived_at)
            report.tenant = self._gate.identify(request.headers)
            _check_route(request, report.route)
            if route == _MODELS:
                reply.reply(200, dumps(self._describe(report.tenant, path[len(_MODELS) + 1 :])))
            else:
                await self._serve(request, api, report, reply)
        except Refusal as refusal:
            _refuse(refusal, api, report, reply)
        except (asyncio.CancelledError, ConnectionError):
            if not self.drain.cut:
                if not reply.done:
                    report.status, report.outcome = _CLIENT_CLOSED, "client_closed"
                raise
            _refuse(shutting_down(), api, report, reply)
        except Exception:
            log.exception("internal_error", request_id=report.id)
            _refuse(
                Refusal(500, "internal_error", "The proxy failed. Its log has the cause."), api, report, reply
            )
        finally:
            self.drain.open.discard(task)
            report.ended_at = monotonic()
            for observe in self._observers:
                observe(report)

    def _describe(self, tenant: str, model: str) -> dict[str, Any]:
        """The answer to `/v1/models`, or to `/v1/models/MODEL`."""
        served = self._pools.models()
        models = self._gate.visible(tenant, served)
        if not served or (model and model not in models):
            raise self._pools.unknown_model()
        return dict(models[model]) if model else {"object": "list", "data": list(models.values())}

    async def _serve(self, request: web.BaseRequest, api: Api, report: Report, reply: Reply) -> None:
        raw = await self.intake.read(request)
        size = len(raw)
        try:
            body = await asyncio.to_thread(Body.parse, raw) if size > HUGE_BYTES else Body.parse(raw)
            del raw  # A stream would hold the prompt twice for as long as it lasts.
            if report.route in APIS:
                api.check(body)
                report.session = headers.session(
                    request.headers, body, report.tenant, body.text("model") or ""
                )
                report.stream = body.flag("stream")
            body = without_private_fields(body)
            call = Call(api, body, request.headers, headers.forwarded(request.headers), report)
            await self._gate.admit(call)
            if report.stream:
                reply.keep_stream_alive(self._settings.keep_alive_s)
            await self._pools.serve(call, reply)
        finally:
            self.intake.release(size)


def _check_route(request: web.BaseRequest, route: str) -> None:
    if route == "other":
        raise Refusal(404, "unknown_route", f"No such route. The routes that generate are {', '.join(APIS)}.")
    allowed = ("GET", "HEAD") if route == _MODELS else ("POST",)
    if request.method not in allowed:
        raise Refusal(
            405, "wrong_method", f"Use {allowed[0]} on {route}.", headers={"Allow": ", ".join(allowed)}
        )


def _refuse(refusal: Refusal, api: Api, report: Report, reply: Reply) -> None:
    if reply.done:
        return
    report.status, report.outcome = refusal.status, refusal.reason
    if reply.streaming:
        reply.write(api.error_event(refusal, report.events_sent), last=True)
        return
    if refusal.reason in ("slow_client", "invalid_http", "body_too_large", "memory_full"):
        reply.keep_alive = False
    reply.reply(refusal.status, refusal.engine_body or api.error_body(refusal), refusal.headers)
