"""The whole life of a request, from its first byte to its access record.

    authenticate → read → admit → choose a destination → ┌ schedule → attempt → relay ┐ → access record
                                                         └─────── retry policy ←──────┘

A *destination* is a pool of engines in this region (`flow/pool_flow.py`), or another region
(`regions/attempt.py`). An *attempt* is one try there (`flow/attempts/`). Everything known about the request
is in one `RequestContext`.

With `old_router` set, most requests skip all that, and are passed on to it as they are (`migration/`).

The way back has no task and no await of its own. The callback that reads an engine's socket passes the bytes
to `flow/relay.py`. `apis/stream.py` finds the events in them, `apis/answer.py` removes the handshake's fields
and writes in the usage meter's counts, and the response writer puts them on the client's socket. The attempt
only waits for that to end. When the client hangs up, its connection cancels the request's task, and the
attempt closes its connections to the engines, which makes them stop.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from time import monotonic, time

import structlog

from pdproxy.apis.body import HUGE_BYTES, Body
from pdproxy.apis.errors import Refusal
from pdproxy.apis.keep_alive import KeepAlive, keep_alive_for
from pdproxy.apis.sizes import check_sizes
from pdproxy.apis.tiers import FLEX, FLEX_PRIORITY, TIER_FIELD
from pdproxy.apis.usage import Usage
from pdproxy.billing.usage_file import UsageFile
from pdproxy.common.tasks import Tasks
from pdproxy.engines.private import without_private_fields
from pdproxy.flow import counting, resume
from pdproxy.flow.attempt import Destination
from pdproxy.flow.context import Client, RequestContext, open_context, replace
from pdproxy.flow.deadlines import Deadlines
from pdproxy.flow.ending import Ending, build_record
from pdproxy.flow.failure import AttemptFailed, ChoiceOutdated
from pdproxy.flow.pools import Pools
from pdproxy.flow.record import CLIENT_CLOSED, OK, AccessRecord
from pdproxy.flow.settings import FlowSettings
from pdproxy.flow.writer import DONE
from pdproxy.front import headers
from pdproxy.front.admin import GROUP_HEADER
from pdproxy.front.body_reader import BodyReader
from pdproxy.front.drain import Drain
from pdproxy.front.memory import Memory
from pdproxy.front.refusals import send_refusal
from pdproxy.front.request import HttpRequest
from pdproxy.front.routes import Route, Routes, check_method, health_probe
from pdproxy.front.settings import FrontSettings
from pdproxy.front.socket_writer import SocketWriter
from pdproxy.migration.old_router import OldRouter
from pdproxy.migration.passing import pass_on
from pdproxy.regions.peer_auth import PeerAuth
from pdproxy.regions.router import RegionPlan, RegionRouter
from pdproxy.tenants.auth import TenantAuth

Preparer = Callable[[RequestContext], Awaitable[RequestContext]]
"""Changes a request after its body has been read, and before it is checked and admitted."""
Observer = Callable[[AccessRecord], None]

log = structlog.get_logger()


async def run_attempts(context: RequestContext, destination: Destination) -> None:
    """The one retry loop. It completes the answer in the request's writer, or raises a Refusal.

    A fan-out's choices and a resume's helper calls are requests too, and come through here again.
    """
    writer = context.writer
    context = await destination.enter(context)
    try:
        while not writer.answered:  # A slice succeeds without answering, so the loop goes on after it.
            attempt = await destination.schedule(context, run_attempts)
            try:
                await attempt.run()
            except AttemptFailed as failure:
                await destination.check_retry(context, attempt, failure)
                context.progress.retries.append(failure.cause)
                if not writer.can_restart:
                    await destination.plan_resume(context, run_attempts)
    except Refusal as refusal:
        if writer.can_restart:
            raise
        raise resume.ending_of(context, refusal) from None
    finally:
        destination.leave(context)


def _serve_at(context: RequestContext, destination: Destination) -> Awaitable[None]:
    if context.flex:  # It may have waited in another region, and no limit counts a flex request's waits.
        context.deadlines.arrived_at = monotonic()
    if destination.may_route and context.session:
        context = replace(context, headers=context.headers | headers.of_session(context.client.headers))
    return run_attempts(context, destination)


async def _serve_in_regions(context: RequestContext, plan: RegionPlan) -> None:
    while not context.writer.answered:
        destination = plan.next_destination()
        try:
            await _serve_at(context, destination)
        except Refusal as refusal:
            if not (context.writer.can_restart and plan.spills(refusal)):
                raise
    plan.served()


class Pipeline:
    def __init__(
        self,
        settings: FrontSettings,
        limits: FlowSettings,
        routes: Routes,
        auth: TenantAuth,
        peer_auth: PeerAuth | None,
        pools: Pools,
        regions: RegionRouter | None,
        old_router: OldRouter | None,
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
        self._peer_auth = peer_auth
        self._pools = pools
        self._regions = regions
        self._old_router = old_router
        self._preparers = preparers
        self._observers = observers
        self._usage_file = usage_file
        self._counts = Tasks()
        routes.add_probe(health_probe(lambda: True), "/health", "/liveness")
        routes.add_probe(health_probe(lambda: self.ready), "/ready", "/readiness")
        routes.add_probe(health_probe(lambda: self.accepting), "/ready/proxy")

    @property
    def accepting(self) -> bool:
        """It has probed its engines and is not draining, so it can at least tell a client to retry."""
        return self.drain.began_at is None and self._pools.started

    @property
    def ready(self) -> bool:
        return self.accepting and (self._pools.ready or self._old_router is not None)

    async def close(self) -> None:
        """Requests whose tokens are still being counted get their records now, with estimates."""
        await asyncio.sleep(0)  # A task that is cancelled before its first step would not write its record.
        await self._counts.close()

    async def handle(self, request: HttpRequest, writer: SocketWriter) -> None:
        writer.headers["X-Request-Id"] = headers.request_id(request.headers)
        if self._settings.cors_origins:
            writer.headers |= headers.cors(request.headers, self._settings.cors_origins)
        if self.drain.began_at is not None:
            request.may_keep_alive = False
        route = self._routes.find(request)
        if route.probe is not None:
            try:
                await route.probe(request, writer)
            except Refusal as refusal:
                writer.reply(refusal.status, route.api.error_body(refusal))
        elif request.method == "OPTIONS" and self._settings.cors_origins:
            writer.reply(204, b"")
        else:
            await self._live(request, route, writer)

    async def _hold_unread(self, context: RequestContext, writer: SocketWriter) -> None:
        """An answer counts against the memory and the tenant's open requests until the client has read it."""
        try:
            self.memory.hold(context, writer.unread_bytes)
            await writer.wait_for_client()
        except (Refusal, asyncio.CancelledError):
            writer.abort()
        finally:
            self.memory.release(context)

    async def _live(self, request: HttpRequest, route: Route, writer: SocketWriter) -> None:
        """However a request goes, it ends here, in one answer and one access record."""
        task, context = asyncio.current_task(), self._open(request, route, writer)
        assert task is not None
        ending, recorded = None, False
        try:
            try:
                self.drain.admit(task, context)
                from_peer = self._peer_auth and await self._peer_auth.identify(context)
                context = self.drain.open[task] = from_peer or self._auth.identify(context)
                if context.tenant:
                    await self._auth.let_in(context)
                is_ours = context.from_region or GROUP_HEADER in request.headers
                old_router = None if is_ours else self._old_router
                if old_router is not None:
                    sent = await self.body_reader.receive(request, context)
                    with suppress(Refusal):  # A body that we cannot read is the old router's to judge.
                        reading = self.body_reader.decompress(request, sent, context)
                        context = self.drain.open[task] = await self._parse(request, reading, context)
                    if old_router.takes(context):
                        ending = await pass_on(old_router, context, request, sent, writer)
                        return
                    del sent
                check_method(route, request)
                if route.handler is not None:
                    writer.reply(200, await route.handler(context, request))
                else:
                    if old_router is None:
                        context = await self._parse(request, self.body_reader.read(request, context), context)
                    for prepare in self._preparers:
                        context = await prepare(context)
                    context = self.drain.open[task] = await self._admit(context, writer)
                    await self._serve(context)
                if writer.holds_ending:  # The client sees its answer complete only once that is on record.
                    last = await context.finalize(writer.held) if context.finalize else writer.held
                    if self._usage_file is not None:
                        recorded = True
                        await self._record_now(context)
                        await self._usage_file.wait_until_kept()
                    _complete(context, last)
            except asyncio.CancelledError:
                if context.progress.cut_short is None:
                    ending = None if writer.state is DONE else Ending(monotonic(), 499, CLIENT_CLOSED)
                    raise
                ending = _refuse(context, writer, context.progress.cut_short)
            except Exception as error:
                ending = _refuse(context, writer, error)
            finally:
                self.drain.open.pop(task, None)
                if not recorded:
                    self._end(context, ending or Ending(monotonic()))
            if writer.congested:
                await self._hold_unread(context, writer)
        finally:
            if context.tenant:
                self._auth.leave(context)

    async def _parse(
        self, request: HttpRequest, reading: Awaitable[bytes], context: RequestContext
    ) -> RequestContext:
        """The bytes end with this call. Kept beside the parsed body, they would double a request's memory."""
        raw = await reading
        body = await asyncio.to_thread(Body.parse, raw) if len(raw) > HUGE_BYTES else Body.parse(raw)
        if context.check_body is not None:
            context.check_body(raw)
        stream = context.deadlines.streamed = context.generates and body.flag("stream")
        name, session = None, context.session
        if context.generates and not context.from_region:
            name = headers.session_name(request.headers, body)
        if name:
            session = headers.session(name, request.headers, context.tenant, body.text("model") or "")
        return replace(
            context,
            body=body,
            headers=headers.forwarded(request.headers),
            stream=stream,
            session=session,
            session_name=name,
            estimator=self._pools.estimators[context.tenant],
            may_move=True,
        )

    async def _admit(self, context: RequestContext, writer: SocketWriter) -> RequestContext:
        api = context.api
        check_sizes(api, context.body, generates=context.generates)
        if context.generates:
            api.check(context.body)
        if (body := without_private_fields(api, context.body)) is not context.body:
            context = replace(context, body=body)
        context = await self._auth.admit(context)
        if context.flex or TIER_FIELD in context.body.fields:
            context = _in_its_tier(context)
            self.memory.hold(context, 0)  # At its new priority.
        writer.holds_ending = context.finalize is not None
        if self._usage_file is not None and context.is_metered and not context.from_region:
            self._usage_file.check()
            writer.holds_ending = True
        if context.stream:
            writer.keep_stream_alive(partial(_keep_alive_for, context))
            if context.needs_usage:
                body, context.events.hide_usage, _ = api.with_usage(context.body)
                context = replace(context, body=body)
        elif context.wants_heartbeat:
            writer.keep_reply_alive()
        return self._pools.without_alias(context)

    async def _serve(self, context: RequestContext) -> None:
        """A request may wait for an hour, so until it has output, its pool or region can be chosen again."""
        pools, tried = self._pools, []
        while True:
            model = pools.model_of(context)
            try:
                if self._regions is not None and context.group is None:
                    return await _serve_in_regions(context, self._regions.plan(context, model))
                return await _serve_at(context, pools.choose(context, model))
            except ChoiceOutdated:
                context = replace(context, must_queue=True)
            except Refusal as refusal:
                is_lost = refusal.reason == "no_endpoint" and context.writer.can_restart
                if not (is_lost and (flow := pools.serving(context, model))) or flow in tried:
                    raise
                tried.append(flow)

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
            meter.add_counts(Usage(context.progress.prompt.tokens if context.progress.prompt else None))
        return context.needs_usage and bool(context.progress.attempts)

    async def _count_and_record(self, context: RequestContext, ending: Ending) -> None:
        try:
            flow = self._pools.tokenizer_for(context)
            in_pool = partial(run_attempts, destination=flow) if flow is not None else None
            in_region = self._regions.counter_for(context) if self._regions is not None else None
            await counting.count_tokens(context, in_pool, in_region, completed=ending.outcome == OK)
        finally:
            self._record(context, ending)

    def _record(self, context: RequestContext, ending: Ending) -> None:
        self.memory.release(context)
        record = build_record(context, ending)
        self._pools.learn(context)
        for observe in (*context.progress.on_end, *self._observers):
            try:
                observe(record)
            except Exception:  # One observer's bug must not cost the others their record, or us the bill.
                log.exception("internal_error", request_id=context.id)
        context.progress.on_end.clear()  # A hook that refers to the context would keep the prompt in memory.
        context.editor.rewrite = None

    def _open(self, request: HttpRequest, route: Route, writer: SocketWriter) -> RequestContext:
        client = Client(request.method, request.path, request.address, request.headers)
        request_id, deadlines = writer.headers["X-Request-Id"], Deadlines(self._limits, monotonic())
        estimator = self._pools.estimators[""]
        return open_context(request_id, route.label, route.api, client, deadlines, estimator, writer)


def _in_its_tier(context: RequestContext) -> RequestContext:
    """The proxy provides the flex tier, so engines are not asked for it. Some would refuse the field."""
    # The tier of another region's request is in its token, since that region chooses the price.
    is_asked_for = not context.from_region and context.body.text(TIER_FIELD) == FLEX
    if not (context.generates and (context.flex or is_asked_for)):
        return replace(context, flex=False)
    context.editor.tier = FLEX
    priority = context.priority + (0 if context.from_region else FLEX_PRIORITY)
    return replace(context, flex=True, priority=priority, body=context.body.without([TIER_FIELD]))


def _keep_alive_for(context: RequestContext) -> KeepAlive:
    if context.from_region:  # The region that has the client gives it the signs of life.
        return KeepAlive()
    sent = 0 if context.writer.can_restart else context.events.position
    edit = partial(context.editor.edit, usage=None)
    return keep_alive_for(context.api, context.body.text("model") or "", sent, time(), edit)


def _complete(context: RequestContext, last: bytes) -> None:
    context.writer.release()
    if context.stream:
        context.writer.write(last, last=True)
    else:
        context.writer.reply(200, last)


def _refuse(context: RequestContext, writer: SocketWriter, error: Exception) -> Ending | None:
    if isinstance(error, RecursionError):  # A body that just parsed can fail to do so deeper in the stack.
        refusal = Refusal(400, "invalid_json", "The body is nested too deeply.")
    elif isinstance(error, Refusal):
        refusal = error
    else:
        log.exception("internal_error", request_id=context.id)
        refusal = Refusal(500, "internal_error", "The proxy failed. Its log has the cause.")
    if writer.state is DONE:
        return None
    send_refusal(context, writer, refusal)
    return Ending.refused(refusal)
