"""A generation request from its arrival to its last byte: place it, attempt it, and try again if need be."""

import asyncio
from time import monotonic

from msgspec.structs import replace

from pdproxy.apis.answer import Editor
from pdproxy.apis.body import HUGE_BYTES, Body
from pdproxy.apis.errors import Refusal
from pdproxy.apis.prompt import strip_billing_line
from pdproxy.apis.stream import Stream
from pdproxy.apis.usage import Usage
from pdproxy.engines.base import one_token
from pdproxy.engines.private import ANSWER_FIELDS
from pdproxy.flow.attempt import Attempt
from pdproxy.flow.call import Call, Collector, Sink
from pdproxy.flow.dispatch import Dispatcher
from pdproxy.flow.errand import Errand
from pdproxy.flow.failure import Failure, broken_stream
from pdproxy.flow.fanout import fan_out
from pdproxy.flow.forward import forward
from pdproxy.flow.orders import attempt_at
from pdproxy.flow.recovery import Recovery, RetryBudget
from pdproxy.flow.report import Report
from pdproxy.flow.resume import plan_resume
from pdproxy.flow.settings import FlowSettings
from pdproxy.routing.prompts import Prompt
from pdproxy.routing.router import Job


class Flow:
    """Serves one pool's requests. Each call fills the sink, or raises a Refusal."""

    def __init__(self, dispatcher: Dispatcher, settings: FlowSettings) -> None:
        self.dispatcher = dispatcher
        self.pool = dispatcher.pool
        self._settings = settings
        self._budget = RetryBudget()
        self._private_fields = ANSWER_FIELDS | self.pool.handshake.private_fields

    async def forward(self, call: Call, sink: Sink) -> None:
        await forward(call, sink, self.dispatcher, self._settings)

    async def generate(self, call: Call, sink: Sink) -> None:
        api, handshake = call.api, self.pool.handshake
        if api.path not in handshake.paths:
            raise Refusal(404, "unknown_route", f"This model's engine does not serve {api.path}.")
        if handshake.private_fields:
            call.body = call.body.without(handshake.private_fields)
        if self.pool.settings.strip_billing_line:
            call.body = strip_billing_line(api, call.body)
        split = handshake.can_split(api, call.body)
        if not (split or handshake.serves_whole):
            return await fan_out(call, sink, self.generate)
        self._budget.earn()
        huge, estimator = call.body.size_bytes > HUGE_BYTES, self.dispatcher.estimator
        prompt = await asyncio.to_thread(call.prompt, estimator) if huge else call.prompt(estimator)
        errand, recovery = self._errand(call, sink, prompt, split), Recovery(self._budget)
        try:
            await self._see_through(errand, split, recovery)
        except Refusal:
            recovery.refused()
            raise
        finally:
            self._account(errand)

    def _errand(self, call: Call, sink: Sink, prompt: Prompt, split: bool) -> Errand:
        api, report = call.api, call.report
        sliceable = split and not prompt.media and self.pool.handshake.can_slice(api, call.body)
        limit = api.limit(call.body)
        max_output = limit if limit is not None and 0 < limit < 2**31 else None
        job = Job(
            prompt,
            report.session,
            max_output,
            split,
            sliceable,
            call.avoid,
            call.group,
            report.tenant,
            call.priority,
            call.share,
        )
        report.prompt = prompt
        with_usage = api.with_usage(call.body) if call.needs_usage else None
        editor = Editor(api, self._private_fields)
        stream = Stream(editor, sink.write, hide_usage=with_usage is not None)
        return Errand(
            call, sink, self.dispatcher, self._settings, job, with_usage or call.body, editor, stream
        )

    async def _see_through(self, errand: Errand, split: bool, recovery: Recovery) -> None:
        original = errand.body
        while True:
            attempt = await self._place(errand, split)
            try:
                await attempt.run()
                if attempt.decode is not None:
                    return
            except Failure as failure:
                if errand.stream.ended:
                    return
                await recovery.judge(attempt, failure)
                errand.call.report.retries.append(failure.cause)
                if errand.stream.position:
                    errand.job.sliceable = False
                    await plan_resume(errand, original, lambda body: self._measure(errand, body, recovery))
            except Refusal as refusal:
                if errand.stream.ended:
                    return
                if errand.splice is not None and refusal.status < 500:
                    raise broken_stream() from None  # The refused request was ours, not the client's.
                raise

    async def _place(self, errand: Errand, split: bool) -> Attempt:
        report, began = errand.call.report, monotonic()
        try:
            placement = await self.dispatcher.place(errand.job, split=split, wait_s=self._settings.max_wait_s)
        finally:
            if report.first_token_at is None:
                report.waited_s += monotonic() - began
        if not report.placement:
            report.expected_cached_tokens = placement.expected_cached
        report.prefill, report.decode, report.placement = (
            placement.prefill,
            placement.decode,
            placement.reason,
        )
        if placement.prefill is not None:
            report.mode = "split"
        else:
            report.mode = "auto" if errand.job.split else "fallback" if split else "whole"
        return attempt_at(errand, placement)

    async def _measure(self, parent: Errand, body: Body, recovery: Recovery) -> Usage:
        """The usage of a one-token answer to `body`. It also warms the cache for the attempt that follows."""
        call, report = parent.call, parent.call.report
        own_report = Report(report.id, report.route, monotonic(), report.tenant, session=report.session)
        split = self.pool.handshake.can_split(call.api, body)
        call = replace(call, body=one_token(call.api, body), report=own_report)
        errand = self._errand(call, Collector(), call.prompt(self.dispatcher.estimator), split)
        errand.job.avoid, errand.job.sliceable = parent.job.avoid, False
        errand.job.arrived_at = parent.job.arrived_at  # It keeps the stream's place in the line.
        await self._see_through(errand, split, recovery)
        parent.job.avoid = errand.job.avoid
        return errand.editor.usage

    def _account(self, errand: Errand) -> None:
        """What the request used, from the best source that there is."""
        report, editor, stream = errand.call.report, errand.editor, errand.stream
        usage = editor.usage
        if usage.prompt is None and editor.tally.prefill is not None:
            before_resume = replace(editor.tally, resumed_output=0)
            usage = before_resume.settle(editor.tally.prefill._replace(output=None)).updated(usage)
        if usage.prompt and errand.call.api.prompts(errand.call.body) == 1:
            self.dispatcher.estimator.learn(errand.job.prompt, usage.prompt)
        if stream.position and (usage.output is None or not stream.ended):
            report.usage_is_estimate = True
            output = max(usage.output or 0, stream.output_estimate())
            usage = usage._replace(prompt=usage.prompt or errand.job.prompt.tokens, output=output)
        report.usage, report.events_sent = usage, stream.position
