"""One pool as a destination: which attempt comes next, on which endpoints, and whether to try again."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic

from pdproxy.apis.body import HUGE_BYTES, Body
from pdproxy.apis.errors import Refusal
from pdproxy.apis.prompt import strip_billing_line
from pdproxy.engines.base import Handshake
from pdproxy.engines.private import ANSWER_FIELDS
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.pairing import choose
from pdproxy.flow import overflow, resume
from pdproxy.flow.adapters import listed_name, naming_adapter, note_model
from pdproxy.flow.attempt import Attempt, EngineAttempt, RunAttempts, timed_out
from pdproxy.flow.attempts import count_input
from pdproxy.flow.attempts.concurrent import Concurrent
from pdproxy.flow.attempts.fanout import FanOut
from pdproxy.flow.attempts.forward import Forward
from pdproxy.flow.attempts.generation import GenerationAttempt
from pdproxy.flow.attempts.sequential import Sequential
from pdproxy.flow.attempts.slice import Slice
from pdproxy.flow.attempts.slots import BySlots
from pdproxy.flow.attempts.whole import Whole
from pdproxy.flow.context import Progress, RequestContext, replace
from pdproxy.flow.dispatch import Dispatcher
from pdproxy.flow.failure import AttemptFailed, Cause, Failure
from pdproxy.flow.handoff import Handoff
from pdproxy.flow.history import PromptHistory
from pdproxy.flow.job import make_job
from pdproxy.flow.probe import send_probe
from pdproxy.flow.record import OK, OPEN, AttemptRecord
from pdproxy.flow.retry import RetryPolicy
from pdproxy.flow.settings import FlowSettings
from pdproxy.flow.sidecar import Sidecar
from pdproxy.flow.slicer import DISTRUST_S, Slicer
from pdproxy.routing.claims import DECODE, PREFILL
from pdproxy.routing.jobs import Job, Placement

_HANDOFF_WAIT_S = 1.0


class Flow:
    """The methods are those of a `Destination`, in the order in which the retry loop calls them."""

    def __init__(self, dispatcher: Dispatcher, limits: FlowSettings, history: PromptHistory) -> None:
        self.dispatcher = dispatcher
        self.pool = pool = dispatcher.pool
        self.limits = limits
        self.may_route = pool.unsplit
        self.open_requests = 0
        """A pool that a reload has replaced is closed when this reaches 0."""
        self.has_successor: Callable[[RequestContext], bool] | None = None
        """Set once a reload has replaced or removed the pool. It says whether another can take a request."""
        self._history = history
        self._retry_policy = RetryPolicy(pool)
        self._sidecar = Sidecar(pool) if pool.settings.allowed_prefills else None
        self._ids_distrusted_until: dict[str, float] = {}
        """By API."""
        self._private_fields = ANSWER_FIELDS | pool.handshake.private_fields
        self._split_attempt = _kind_of_split(pool.handshake)
        pool.monitor.prober.send = partial(send_probe, pool, limits, self._attempt)

    async def enter(self, context: RequestContext) -> RequestContext:
        self.open_requests += 1
        try:
            context.progress.pool = self.pool.name
            context = replace(context, body=self._body_for_engines(context))
            if context.generates:
                context = await self._with_job(context)
        except BaseException:
            self.open_requests -= 1
            raise
        context.editor.start(context.body, self._private_fields)
        self._retry_policy.requests[context.tenant] += 1
        return context

    def _body_for_engines(self, context: RequestContext) -> Body:
        api, body, progress, handshake = context.api, context.body, context.progress, self.pool.handshake
        if context.is_metered and (entry := self.pool.models.get(progress.model)):
            body = naming_adapter(api, body, progress.model, entry)
        if not context.generates:
            return body
        if api.path not in handshake.paths:
            raise Refusal(404, "unknown_route", f"This model's engine does not serve {api.path}.")
        if handshake.private_fields:
            body = body.without(handshake.private_fields)
        if self.pool.settings.strip_billing_line:
            body = strip_billing_line(api, body)
        if context.session and (prefills := self.pool.usable[PREFILL]):
            body = handshake.in_session(body, context.session, prefills[0].facts)
        progress.splittable = handshake.can_split(api, body)
        # Only its usage can show that a stream's decode read another prompt than prefill did.
        if context.stream and (handshake.trusts_kv or handshake.can_continue(api)):
            running = resume.needs_counts(context, handshake, body)
            body, adds_final, adds_running = api.with_usage(body, running=running)
            context.events.hide_usage |= adds_final
            context.events.hide_running_usage |= adds_running
        return body

    async def _with_job(self, context: RequestContext) -> RequestContext:
        pool, handshake, progress = self.pool, self.pool.handshake, context.progress
        if self._sidecar is not None:
            await self._sidecar.steer(context)
        if progress.buffered_bytes > HUGE_BYTES:
            await asyncio.to_thread(context.read_prompt)
        job = make_job(context, pool)
        decodes = progress.splittable and pool.usable[PREFILL] and pool.usable[DECODE]
        if decodes and handshake.will_refuse(context.api, context.body, decodes[0].facts):
            progress.splittable, job.sliceable = not handshake.serves_whole, False
        return replace(context, job=job)

    async def schedule(self, context: RequestContext, run: RunAttempts) -> Attempt:
        progress, queued_at = context.progress, monotonic()
        if not context.generates:
            if not context.is_helper:
                with context.waiting() as left_s:
                    await self.dispatcher.wait_out_outage(left_s)
            kind = count_input.CountInput if context.route == count_input.PATH else Forward
            return kind(context, self.dispatcher)
        if not (progress.splittable or self.pool.handshake.serves_whole):
            self._choose_one_group(context)
            return FanOut(context, lambda sample: run(sample, self))
        if progress.avoid:
            context.job.avoid |= progress.avoid
        try:
            placement = progress.handoff and await self._place_handoff(context, progress.handoff)
            placement = placement or await self._place(context)
        finally:
            began_at = monotonic()
            context.waited(began_at - queued_at)
        record = _describe(context, placement, queued_at, began_at)
        if placement.slice_tokens is not None:
            if progress.slicer is None:
                trusts_ids = began_at >= self._ids_distrusted_until.get(context.api.name, 0.0)
                estimate = context.job.prompt.tokens
                progress.slicer = Slicer(self.pool.handshake, estimate, trusts_ids=trusts_ids)
            return Slice(context, record, self.dispatcher, placement, self._history)
        return self._attempt(context, record, placement)

    async def _place(self, context: RequestContext) -> Placement:
        pool, progress, deadlines = self.pool, context.progress, context.deadlines
        if pool.unlike_pairs and progress.splittable:
            context.job.avoid |= pool.unlike_pairs.odd_ones(context.tenant, pool.usable)
        job, dispatcher, timer, asking = context.job, self.dispatcher, None, None
        if not (deadlines.streamed or context.flex):
            loop = asyncio.get_running_loop()
            timer = loop.call_later(deadlines.request_left_s(), lambda: dispatcher.refuse(job, timed_out()))
        if overflow.is_close_to_limit(context, pool):
            asking = pool.access.tasks.spawn(overflow.check_while_waiting(context, dispatcher), "length")
        # The scheduler subtracts what this job has already waited, for earlier slices and attempts.
        wait_s = math.inf if context.flex else self.limits.max_wait_s
        is_outdated = partial(self._is_outdated, context, self._is_unlisted(context))
        try:
            placement = await dispatcher.place(
                job, split=progress.splittable, wait_s=wait_s, model=progress.model, is_outdated=is_outdated
            )
        finally:
            for each in (timer, asking):
                if each is not None:
                    each.cancel()
        if progress.attempts and (others := self._of_other_versions(progress, placement)):
            dispatcher.finish(placement)
            job.excluded |= others
            return await self._place(context)
        if not (pool.unlike_pairs and self._is_unlike_pair(context, placement)):
            return placement
        self.dispatcher.finish(placement)  # Routing takes what it should avoid if it has nothing else.
        if not pool.can_fall_back:
            raise Refusal(502, "engine_failed", "This model's prefill and decode engines do not match.")
        progress.splittable = False
        return await self._place(context)

    def _is_unlisted(self, context: RequestContext) -> bool:
        return not (context.progress.model or listed_name(context.body.text("model") or "", self.pool.models))

    def _is_outdated(self, context: RequestContext, was_unlisted: bool) -> bool:
        is_listed_now = was_unlisted and not self._is_unlisted(context)
        can_go = is_listed_now or (self.has_successor is not None and self.has_successor(context))
        return can_go and context.may_move and context.writer.can_restart

    async def _place_handoff(self, context: RequestContext, handoff: Handoff) -> Placement | None:
        """No decode has seen the KV's address, so another can have it without a second prefill."""
        job, model = context.job, context.progress.model
        barred = job.avoid | self._excluded(context)
        is_usable = context.progress.retries[-1] == Cause.UNREACHABLE and monotonic() < handoff.usable_until
        if is_usable and any(each.name not in barred for each in handoff.partners()):
            first = replace(job, group=handoff.decode.pairing, warmed=None, queued_s=0.0)
            first.priority, first.flex = 2**31, False  # Its KV will not keep.
            with suppress(Refusal):
                return await self.dispatcher.place(first, split=False, wait_s=_HANDOFF_WAIT_S, model=model)
        context.progress.release_kv()
        return None

    def _of_other_versions(self, progress: Progress, placement: Placement) -> set[str]:
        """One answer comes from one version. If this placement would add another, the endpoints to keep off.

        The attempts include those of a fan-out's other choices.
        """
        authors = (each for each in progress.attempts if each.kind in ("generate", "resume"))
        author = next((each for each in authors if each.first_token_at or each.outcome in (OK, OPEN)), None)
        endpoints = self.pool.endpoints
        if author and placement.decode and endpoints[placement.decode].version.differs_from(author.version):
            return {name for name, each in endpoints.items() if each.version.differs_from(author.version)}
        return set()

    def _is_unlike_pair(self, context: RequestContext, placement: Placement) -> bool:
        if not (placement.prefill and placement.decode):
            return False
        servers = (self.pool.endpoints[name].server for name in (placement.prefill, placement.decode))
        return self.pool.unlike_pairs.has(context.tenant, *servers)

    def _choose_one_group(self, context: RequestContext) -> None:
        """The choices of a request are one answer."""
        pairings = [each for each in self.pool.pairings if each.serves(True, self._excluded(context))]
        if pairings and context.job.group is None:
            context.job.group = choose(pairings, self.pool.settings.groups, context.session).group

    def _excluded(self, context: RequestContext) -> frozenset[str]:
        return context.job.excluded.union(self.pool.endpoints_lacking(context.progress.model))

    def _attempt(self, context: RequestContext, record: AttemptRecord, placement: Placement) -> Attempt:
        kind: type[GenerationAttempt] = Whole if record.prefill is None else self._split_attempt
        return kind(context, record, self.dispatcher, placement, self._history)

    async def check_retry(self, context: RequestContext, attempt: Attempt, failure: AttemptFailed) -> None:
        assert isinstance(attempt, EngineAttempt) and isinstance(failure, Failure)
        if not context.writer.can_restart and context.progress.splice is None and attempt.decode is not None:
            self._stay_with(context.job, attempt.decode)
        if attempt.split_would_fail and self.pool.can_fall_back:
            context.progress.splittable = False
        if attempt.record.source:
            context.job.may_pull = False
        if failure.cause is Cause.PULL:  # No endpoint of this attempt has failed.
            return
        try:
            await self._retry_policy.check(context, attempt, failure)
        except Refusal as refusal:
            await attempt.charge_refusal(refusal, failure.endpoint)
            raise

    def _stay_with(self, job: Job, author: Endpoint) -> None:
        """The rest of an answer must come from the group, and the weights, that wrote its start."""
        job.group = job.group or author.group
        others = (each for each in self.pool.endpoints.values() if each.has_other_weights_than(author))
        job.excluded |= {each.name for each in others}

    async def plan_resume(self, context: RequestContext, run: RunAttempts) -> None:
        context.progress.release_kv()
        context.job.sliceable = False
        await resume.plan_resume(context, self.pool, lambda helper: run(helper, self))

    def leave(self, context: RequestContext) -> None:
        progress = context.progress
        self.open_requests -= 1
        context.end_answer()
        progress.release_kv()
        if progress.slicer is not None:
            self.dispatcher.withdraw(context.job)
            if not progress.retries and progress.slicer.ids_were_in_vain(context.meter.prefill):
                progress.anomalies.append("slice_mismatch")
                self._ids_distrusted_until[context.api.name] = monotonic() + DISTRUST_S
            progress.slicer = None
        if not (progress.model or progress.base_model):  # The pool listed none when it arrived.
            note_model(context, "", self.pool.models)
        if not (context.writer.answered or context.is_helper):
            progress.last_job = context.job
            self._retry_policy.request_failed(context)


def _kind_of_split(handshake: Handshake) -> type[GenerationAttempt]:
    if handshake.concurrent:
        return Concurrent
    return BySlots if handshake.uses_slots else Sequential


def _describe(
    context: RequestContext, placement: Placement, queued_at: float, began_at: float
) -> AttemptRecord:
    progress, decode = context.progress, placement.decode
    prefill = progress.handoff.prefill.name if progress.handoff else placement.prefill
    if prefill is not None:
        mode = "split"
    elif placement.lent_by is not None:
        mode = "lent"
    elif context.job.split or (progress.splittable and progress.decode_only):
        mode = "auto"
    else:
        mode = "fallback" if progress.splittable else "whole"
    if context.is_helper:
        kind = "measure"
    else:
        kind = "slice" if placement.slice_tokens else "generate" if progress.splice is None else "resume"
    return AttemptRecord(
        kind, queued_at, began_at, mode, prefill, decode, "", placement.reason, placement.expected_cached
    )
