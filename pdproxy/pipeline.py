"""The whole life of a request, from its first byte to its access record.

    authenticate → read → admit → choose a destination → ┌ schedule → attempt → relay ┐ → access record
                                                         └─────── retry policy ←──────┘

A *destination* is a pool of engines in this region (`flow/pool_flow.py`), or another region
(`regions/attempt.py`). An *attempt* is one try there (`flow/attempts/`). Everything known about the request
is in one `RequestContext`.

The way back has no task and no await of its own. The callback that reads an engine's socket passes the bytes
to `flow/relay.py`. `apis/stream.py` finds the events in them, `apis/answer.py` removes the handshake's fields
and writes in the usage meter's counts, and the response writer puts them on the client's socket. The attempt
only waits for that to end. When the client hangs up, aiohttp cancels the request's task, and the attempt
closes its connections to the engines, which makes them stop.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from time import monotonic, time
from typing import TYPE_CHECKING, Any, Protocol, cast

import structlog
from aiohttp import web

from pdproxy.apis.body import HUGE_BYTES, Body
from pdproxy.apis.errors import Refusal
from pdproxy.apis.keep_alive import KeepAlive, keep_alive_for
from pdproxy.apis.sizes import check_sizes
from pdproxy.apis.usage import Usage
from pdproxy.billing.usage_file import UsageFile
from pdproxy.common.tasks import Tasks
from pdproxy.engines.private import without_private_fields
from pdproxy.flow import counting, resume
from pdproxy.flow.attempt import Destination
from pdproxy.flow.context import RequestContext
from pdproxy.flow.deadlines import Deadlines
from pdproxy.flow.failure import AttemptFailed
from pdproxy.flow.pools import Pools
from pdproxy.flow.record import CLIENT_CLOSED, OK, AccessRecord, Ending, build_record
from pdproxy.flow.settings import FlowSettings
from pdproxy.flow.writer import DONE
from pdproxy.front import headers
from pdproxy.front.body_reader import BodyReader
from pdproxy.front.drain import Drain
from pdproxy.front.memory import Memory
from pdproxy.front.refusals import send_refusal
from pdproxy.front.routes import Probe, Route, Routes, check_method
from pdproxy.front.settings import FrontSettings
from pdproxy.front.socket_writer import SocketWriter

if TYPE_CHECKING:
    from pdproxy.regions.router import RegionRouter

Preparer = Callable[[RequestContext], Awaitable[None]]
"""Changes a request after its body has been read, and before it is checked and admitted."""
Observer = Callable[[AccessRecord], None]

log = structlog.get_logger()


class Auth(Protocol):
    """Keys and limits. The first two methods raise a Refusal for a request that may not go on."""

    async def let_in(self, context: RequestContext) -> None:
        """Find the tenant from the headers and check its limits, before the request has cost anything."""

    async def admit(self, context: RequestContext) -> None:
        """Put the tenant's terms on the request, and reserve its tokens."""

    def leave(self, context: RequestContext) -> None:
        """Nothing is held for the request any more."""


async def run_attempts(context: RequestContext, destination: Destination) -> None:
    """The one retry loop. It completes the answer in the request's writer, or raises a Refusal.

    A fan-out's choices and a resume's helper calls are requests too, and come through here again.
    """
    writer = context.writer
    await destination.enter(context)
    try:
        while not writer.answered:  # A slice succeeds without answering, so the loop goes on after it.
            attempt = await destination.schedule(context, run_attempts)
            try:
                await attempt.run()
            except AttemptFailed as failure:
                await destination.check_retry(context, attempt, failure)
                context.retries.append(failure.cause)
                if not writer.can_restart:
                    await destination.plan_resume(context, run_attempts)
    except Refusal as refusal:
        if writer.can_restart:
            raise
        raise resume.ending_of(context, refusal) from None
    finally:
        destination.leave(context)


class Pipeline:
    def __init__(
        self,
        settings: FrontSettings,
        limits: FlowSettings,
        routes: Routes,
        auth: Auth,
        pools: Pools,
        regions: "RegionRouter | None",
        preparers: list[Preparer],
        observers: list[Observer],
        usage_file: UsageFile | None,
    ) -> None:
        self.drain = Drain()
        self.memory = Memory(settings.max_buffered_bytes)
        self.body_reader = BodyReader(settings, self.memory)
        self._settings = settings
        self._limits = limits
        self._routes = routes
        self._auth = auth
        self._pools = pools
        self._regions = regions
        self._preparers = preparers
        self._observers = observers
        self._usage_file = usage_file
        self._counts = Tasks()
        routes.add_probe(_health_check(lambda: True), "/health", "/liveness")
        routes.add_probe(_health_check(lambda: self.ready), "/ready", "/readiness")
        routes.add_probe(_health_check(lambda: self.accepting), "/ready/proxy")

    @property
    def accepting(self) -> bool:
        """It has probed its engines and is not draining, so it can at least tell a client to retry."""
        return self.drain.began_at is None and self._pools.started

    @property
    def ready(self) -> bool:
        return self.accepting and self._pools.ready

    def open_records(self, wanted: Callable[[RequestContext], bool] = bool) -> Iterator[AccessRecord]:
        """What has happened so far to the requests that are still open."""
        return map(build_record, filter(wanted, list(self.drain.open.values())))

    async def close(self) -> None:
        """Requests whose tokens are still being counted get their records now, with estimates."""
        await asyncio.sleep(0)  # A task that is cancelled before its first step would not write its record.
        await self._counts.close()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        writer = self._open_writer(request)
        try:
            route = self._routes.find(request)
            if route.probe is not None:
                await route.probe(request, writer)
            elif request.method == "OPTIONS" and self._settings.cors_origins:
                writer.reply(204, b"")
            else:
                context = self._open_context(request, route, writer)
                try:
                    await self._live(request, route, context, writer)
                    if writer.congested:
                        await self._hold_unread(context, writer)
                finally:
                    self._auth.leave(context)
            await writer.wait_for_client()  # The connection's next request must not add to what is unread.
        finally:
            response = writer.close()
        return response

    async def _hold_unread(self, context: RequestContext, writer: SocketWriter) -> None:
        """An answer counts against the memory and the tenant's open requests until the client has read it."""
        try:
            self.memory.hold(context, writer.unread_bytes)
            await writer.wait_for_client()
        except (Refusal, asyncio.CancelledError):
            writer.abort()
        finally:
            self.memory.release(context)

    async def _live(
        self, request: web.BaseRequest, route: Route, context: RequestContext, writer: SocketWriter
    ) -> None:
        """However a request goes, it ends here, in one answer and one access record."""
        task = cast("asyncio.Task[Any]", asyncio.current_task())
        ending, recorded = None, False
        try:
            self.drain.admit(task, context)
            await self._auth.let_in(context)
            context.estimator = self._pools.estimators[context.tenant]
            check_method(route, request)
            if route.handler is not None:
                writer.reply(200, await route.handler(context, request))
            else:
                await self._read(request, context)
                await self._admit(context, writer)
                await self._serve(context)
                if writer.holds_ending:  # The client sees its answer complete only once that is on record.
                    last = await context.finalize(writer.held) if context.finalize else writer.held
                    if self._usage_file is not None:
                        recorded = True
                        await self._record_now(context)
                        await self._usage_file.wait_until_kept()
                    _complete(context, last)
        except Refusal as refusal:
            ending = _refuse(context, writer, refusal)
        except (asyncio.CancelledError, ConnectionError):
            if context.cut_short is None:
                if writer.state is not DONE:
                    ending = Ending(monotonic(), 499, CLIENT_CLOSED)
                raise
            ending = _refuse(context, writer, context.cut_short)
        except Exception:
            log.exception("internal_error", request_id=context.id)
            failed = Refusal(500, "internal_error", "The proxy failed. Its log has the cause.")
            ending = _refuse(context, writer, failed)
        finally:
            self.drain.open.pop(task, None)
            if not recorded:
                self._end(context, ending or Ending(monotonic()))

    async def _read(self, request: web.BaseRequest, context: RequestContext) -> None:
        raw = await self.body_reader.read(request, context)
        body = await asyncio.to_thread(Body.parse, raw) if len(raw) > HUGE_BYTES else Body.parse(raw)
        if context.check_body is not None:
            context.check_body(raw)
        context.body = body
        context.headers = headers.forwarded(request.headers)
        if context.generates:
            context.stream = context.deadlines.streamed = body.flag("stream")
            if not context.from_region and (name := headers.session_name(request.headers, body)):
                context.session_name = name
                context.session = headers.session(
                    name, request.headers, context.tenant, body.text("model") or ""
                )

    async def _admit(self, context: RequestContext, writer: SocketWriter) -> None:
        for prepare in self._preparers:
            await prepare(context)
        check_sizes(context.api, context.body, generates=context.generates)
        if context.generates:
            context.api.check(context.body)
        context.body = without_private_fields(context.api, context.body)
        await self._auth.admit(context)
        writer.holds_ending = context.finalize is not None
        if self._usage_file is not None and context.is_metered and not context.from_region:
            self._usage_file.check()
            writer.holds_ending = True
        if context.stream:
            writer.keep_stream_alive(self._settings.keep_alive_s, partial(_keep_alive_for, context))
            if context.needs_usage and (with_usage := context.api.with_usage(context.body)):
                context.body, context.hides_usage = with_usage, True
        elif context.wants_heartbeat:
            writer.keep_reply_alive(self._settings.keep_alive_s, partial(self._output_so_far, context))

    def _output_so_far(self, context: RequestContext) -> int:
        """An estimate for an unstreamed answer: the time that decode has had it, at the target's pace."""
        last, flow = context.attempts[-1] if context.attempts else None, self._pools.flows.get(context.pool)
        if last is None or flow is None or last.kind != "generate" or context.retries:
            return 0
        began_at = last.prefilled_at if last.prefill else last.began_at
        return int((monotonic() - began_at) / flow.pool.settings.tpot_target) if began_at else 0

    async def _serve(self, context: RequestContext) -> None:
        model = self._pools.resolve_alias(context)
        if self._regions is None:
            return await run_attempts(context, self._pools.choose(context, model))
        plan = self._regions.plan(context, model)
        while not context.writer.answered:
            destination = plan.next_destination()
            try:
                await run_attempts(context, destination)
            except Refusal as refusal:
                if not (context.writer.can_restart and plan.spills(refusal)):
                    raise
        return plan.served()

    def _end(self, context: RequestContext, ending: Ending) -> None:
        """Write the access record. If the bill lacks a count, ask a tokenizer for it first."""
        if self._lacks_counts(context, ending) and len(self._counts) < counting.MAX_AT_ONCE:
            task = self._counts.spawn(self._count_and_record(context, ending), f"count {context.id}")
            self.drain.open[task] = context
            task.add_done_callback(self.drain.open.pop)
        else:
            self._record(context, ending)

    async def _record_now(self, context: RequestContext) -> None:
        """The same for a complete answer whose end waits for its record."""
        if self._lacks_counts(context, ending := Ending(monotonic())):
            await self._count_and_record(context, ending)
        else:
            self._record(context, ending)

    def _lacks_counts(self, context: RequestContext, ending: Ending) -> bool:
        meter, completed, hung_up = context.meter, ending.outcome == OK, ending.outcome == CLIENT_CLOSED
        if not (meter.needs_counting(completed=completed, hung_up=hung_up) and context.is_metered):
            return False
        if not context.needs_usage:  # No money depends on it, so routing's estimate will do for the logs.
            meter.counted = Usage(context.prompt.tokens if context.prompt else None)
        return context.needs_usage and bool(context.attempts)

    async def _count_and_record(self, context: RequestContext, ending: Ending) -> None:
        try:
            flow = self._pools.flows.get(context.pool) or self._pools.flow_for(context, context.model)
            in_region = self._regions.counter_for(context) if self._regions is not None else None
            await counting.count_tokens(context, flow, in_region, completed=ending.outcome == OK)
        finally:
            self._record(context, ending)

    def _record(self, context: RequestContext, ending: Ending) -> None:
        self.memory.release(context)
        record = build_record(context, ending)
        self._pools.learn(context)
        for observe in (*context.on_end, *self._observers):
            try:
                observe(record)
            except Exception:  # One observer's bug must not cost the others their record, or us the bill.
                log.exception("internal_error", request_id=context.id)
        context.on_end.clear()  # A hook that refers to the context would keep the prompt in memory.
        context.rewrite = context.finalize = None

    def _open_writer(self, request: web.BaseRequest) -> SocketWriter:
        writer = SocketWriter(request, {"X-Request-Id": headers.request_id(request.headers)})
        if self._settings.cors_origins:
            writer.headers |= headers.cors(request.headers, self._settings.cors_origins)
        if self.drain.began_at is not None:
            writer.keep_alive = False
        return writer

    def _open_context(self, request: web.BaseRequest, route: Route, writer: SocketWriter) -> RequestContext:
        now, request_id = monotonic(), writer.headers["X-Request-Id"]
        deadlines = Deadlines(self._limits, now)
        return RequestContext(
            request_id,
            route.label,
            route.api,
            now,
            writer,
            deadlines,
            self._pools.estimators[""],
            request.method,
            request.path,
            request.remote or "",
            request.headers,
        )


def _health_check(passes: Callable[[], bool]) -> Probe:
    async def answer(request: web.BaseRequest, writer: SocketWriter) -> None:
        good = passes()
        writer.reply(200 if good else 503, b'{"status":"ok"}' if good else b'{"status":"not ready"}')

    return answer


def _keep_alive_for(context: RequestContext) -> KeepAlive:
    if context.from_region:  # The region that has the client gives it the signs of life.
        return KeepAlive()
    sent = 0 if context.writer.can_restart else context.events.position
    return keep_alive_for(context.api, context.body.text("model") or "", sent, time(), context.rewrite)


def _complete(context: RequestContext, last: bytes) -> None:
    context.writer.release()
    if context.stream:
        context.writer.write(last, last=True)
    else:
        context.writer.reply(200, last)


def _refuse(context: RequestContext, writer: SocketWriter, refusal: Refusal) -> Ending | None:
    if writer.state is DONE:
        return None
    send_refusal(context, writer, refusal)
    return Ending.refused(refusal)
