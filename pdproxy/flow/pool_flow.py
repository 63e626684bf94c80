"""One pool as a destination: which attempt comes next, on which endpoints, and whether to try again."""

import asyncio
from collections.abc import Awaitable
from time import monotonic

from pdproxy.apis.body import HUGE_BYTES
from pdproxy.apis.errors import Refusal
from pdproxy.apis.prompt import strip_billing_line
from pdproxy.apis.usage import UNKNOWN
from pdproxy.engines.private import ANSWER_FIELDS
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.pairing import choose
from pdproxy.flow import overflow, resume
from pdproxy.flow.attempt import Attempt, EngineAttempt, RunAttempts, timed_out
from pdproxy.flow.attempts import count_input
from pdproxy.flow.attempts.concurrent import Concurrent
from pdproxy.flow.attempts.fanout import FanOut
from pdproxy.flow.attempts.forward import Forward, Outage
from pdproxy.flow.attempts.generation import GenerationAttempt
from pdproxy.flow.attempts.sequential import Sequential
from pdproxy.flow.attempts.slice import Slice
from pdproxy.flow.attempts.slots import BySlots
from pdproxy.flow.attempts.whole import Whole
from pdproxy.flow.context import RequestContext
from pdproxy.flow.dispatch import Dispatcher
from pdproxy.flow.failure import AttemptFailed, Failure
from pdproxy.flow.history import PromptHistory
from pdproxy.flow.job import make_job
from pdproxy.flow.record import AttemptRecord
from pdproxy.flow.retry import RetryPolicy
from pdproxy.flow.settings import FlowSettings
from pdproxy.flow.sidecar import Sidecar
from pdproxy.flow.slicer import DISTRUST_S, Slicer
from pdproxy.routing.claims import DECODE, PREFILL
from pdproxy.routing.jobs import Placement


class Flow:
    """The methods are those of a `Destination`, in the order in which the retry loop calls them."""

    def __init__(self, dispatcher: Dispatcher, limits: FlowSettings, history: PromptHistory) -> None:
        self.dispatcher = dispatcher
        self.pool = pool = dispatcher.pool
        self.limits = limits
        self.open_requests = 0
        """A pool that a reload has replaced is closed when this reaches 0."""
        self._history = history
        self._retry_policy = RetryPolicy(pool)
        self._outage = Outage(pool, limits)
        self._sidecar = Sidecar(pool) if pool.settings.allowed_prefills else None
        self._ids_distrusted_until: dict[str, float] = {}
        """By API."""
        self._private_fields = ANSWER_FIELDS | pool.handshake.private_fields

    async def enter(self, context: RequestContext) -> None:
        self.open_requests += 1
        try:
            context.pool = self.pool.name
            if context.generates:
                await self._prepare_generation(context)
            context.start_answer(self._private_fields)
        except BaseException:
            self.open_requests -= 1
            raise
        self._retry_policy.request_began(context)

    async def _prepare_generation(self, context: RequestContext) -> None:
        api, pool, handshake = context.api, self.pool, self.pool.handshake
        if api.path not in handshake.paths:
            raise Refusal(404, "unknown_route", f"This model's engine does not serve {api.path}.")
        if self._sidecar is not None:
            await self._sidecar.steer(context)
        if handshake.private_fields:
            context.body = context.body.without(handshake.private_fields)
        if pool.settings.strip_billing_line:
            context.body = strip_billing_line(api, context.body)
        context.splittable = handshake.can_split(api, context.body)
        # Only its usage can show that a stream's decode read another prompt than prefill did.
        if context.stream and (handshake.trusts_kv or handshake.can_continue(api)):
            if with_usage := api.with_usage(context.body):
                context.body, context.hides_usage = with_usage, True
            resume.ask_for_counts(context, handshake)
        if context.buffered_bytes > HUGE_BYTES:
            await asyncio.to_thread(context.read_prompt)
        context.job = make_job(context, pool, context.splittable)
        decodes = pool.usable[PREFILL] and pool.usable[DECODE]
        if context.splittable and decodes and handshake.will_refuse(api, context.body, decodes[0].facts):
            context.splittable, context.job.sliceable = not handshake.serves_whole, False

    async def schedule(self, context: RequestContext, run: RunAttempts) -> Attempt:
        if not context.generates:
            if not context.is_helper:
                await self._outage.wait(context)
            kind = count_input.CountInput if context.route == count_input.PATH else Forward
            return kind(context, self.dispatcher)
        if not (context.splittable or self.pool.handshake.serves_whole):
            self._choose_one_group(context)
            return FanOut(context, lambda sample: run(sample, self))
        if self.pool.unlike_pairs and context.splittable:
            context.job.avoid |= self.pool.unlike_pairs.odd_ones(context.tenant, self.pool.usable)
        # The scheduler subtracts what this job has already waited, for earlier slices and attempts.
        queued_at, wait_s = monotonic(), self.limits.max_wait_s
        deadlines = context.deadlines
        try:
            placing: Awaitable[Placement]
            placing = self.dispatcher.place(context.job, split=context.splittable, wait_s=wait_s)
            if overflow.is_close_to_limit(context, self.pool):
                placing = overflow.unless_too_long(placing, context, self.pool)
            async with asyncio.timeout(None if deadlines.streamed else deadlines.request_left_s()):
                placement = await placing
        except TimeoutError:
            raise timed_out() from None
        finally:
            began_at = monotonic()
            context.waited(began_at - queued_at)
        if self._is_unlike_pair(context, placement):
            self.dispatcher.finish(placement)  # Routing takes what it should avoid if it has nothing else.
            if not self.pool.can_fall_back:
                raise Refusal(502, "engine_failed", "This model's prefill and decode engines do not match.")
            context.splittable = False
            return await self.schedule(context, run)
        record = _describe(context, placement, queued_at, began_at)
        if placement.slice_tokens is not None:
            if context.slicer is None:
                trusts_ids = began_at >= self._ids_distrusted_until.get(context.api.name, 0.0)
                context.slicer = Slicer(self.pool.handshake, context.job.prompt.tokens, trusts_ids=trusts_ids)
            return Slice(context, record, self.dispatcher, placement, self._history)
        return self._kind_of(record)(context, record, self.dispatcher, placement, self._history)

    def _is_unlike_pair(self, context: RequestContext, placement: Placement) -> bool:
        if not (self.pool.unlike_pairs and placement.prefill and placement.decode):
            return False
        servers = (self.pool.endpoints[name].server for name in (placement.prefill, placement.decode))
        return self.pool.unlike_pairs.has(context.tenant, *servers)

    def _choose_one_group(self, context: RequestContext) -> None:
        """The choices of a request are one answer."""
        pairings = [each for each in self.pool.pairings if each.serves(True, context.job.excluded)]
        if pairings and context.group is None:
            context.group = choose(pairings, self.pool.settings.groups, context.session).group

    def _kind_of(self, record: AttemptRecord) -> type[GenerationAttempt]:
        handshake = self.pool.handshake
        if handshake.uses_slots:
            return BySlots
        if record.prefill is None:
            return Whole
        return Concurrent if handshake.concurrent else Sequential

    async def check_retry(self, context: RequestContext, attempt: Attempt, failure: AttemptFailed) -> None:
        assert isinstance(attempt, EngineAttempt) and isinstance(failure, Failure)
        if not context.writer.can_restart and context.splice is None and attempt.decode is not None:
            self._stay_with(context, attempt.decode)
        try:
            await self._retry_policy.check(context, attempt, failure)
        except Refusal as refusal:
            if refusal.is_invalid and context.needs_usage and context.meter.has_work:
                context.meter.at_fault = await self.pool.monitor.passes_probe(failure.endpoint, quickly=True)
            raise

    def _stay_with(self, context: RequestContext, author: Endpoint) -> None:
        """The rest of an answer must come from the group, and the weights, that wrote its start."""
        context.group = context.job.group = context.group or author.group
        others = (each for each in self.pool.endpoints.values() if each.has_other_weights_than(author))
        context.job.excluded |= {each.name for each in others}

    async def plan_resume(self, context: RequestContext, run: RunAttempts) -> None:
        context.job.sliceable = False
        await resume.plan_resume(context, self, run)

    def leave(self, context: RequestContext) -> None:
        self.open_requests -= 1
        context.end_answer()
        if context.slicer is not None:
            self.dispatcher.withdraw(context.job)
            if not context.retries and context.slicer.ids_were_in_vain(context.meter.prefill or UNKNOWN):
                context.anomalies.append("slice_mismatch")
                self._ids_distrusted_until[context.api.name] = monotonic() + DISTRUST_S
            context.slicer = None
        if not (context.writer.answered or context.is_helper):
            self._retry_policy.request_failed(context)


def _describe(
    context: RequestContext, placement: Placement, queued_at: float, began_at: float
) -> AttemptRecord:
    prefill, decode = placement.prefill, placement.decode
    if prefill is not None:
        mode = "split"
    elif context.job.split or (context.splittable and context.decode_only):
        mode = "auto"
    else:
        mode = "fallback" if context.splittable else "whole"
    if context.is_helper:
        kind = "measure"
    else:
        kind = "slice" if placement.slice_tokens else "generate" if context.splice is None else "resume"
    return AttemptRecord(
        kind, queued_at, began_at, mode, prefill, decode, "", placement.reason, placement.expected_cached
    )
