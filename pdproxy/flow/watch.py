"""What an attempt tells the fleet about its endpoints, and how the fleet stops an attempt that is stuck."""

import asyncio
from time import monotonic
from typing import TYPE_CHECKING

from msgspec import Struct

from pdproxy.apis.errors import Refusal
from pdproxy.apis.prompt import truncates
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.pool import Pool
from pdproxy.fleet.progress import Call
from pdproxy.flow.failure import Cause, Failure

if TYPE_CHECKING:
    from pdproxy.flow.attempt import EngineAttempt

_SLOWEST_TPOT_IN_TARGETS = 40


class AttemptWatch(Struct, eq=False):
    """One for each attempt on a pool. The attempt's methods are called in the order in which they stand."""

    _pool: Pool
    _attempt: "EngineAttempt"
    _calls: dict[Endpoint, Call] = {}

    # For the attempt

    def sent(self, endpoint: Endpoint) -> None:
        """A leg is on its way to this endpoint."""
        if endpoint in self._calls:
            return
        attempt = self._attempt
        tokens = uncached = 0
        if attempt.prompt_tokens and (endpoint is attempt.prefill or attempt.record.mode != "split"):
            tokens, estimate = attempt.prompt_tokens, attempt.context.job.prompt.tokens
            uncached = max(0, tokens - tokens * attempt.record.expected_cached_tokens // estimate)
        call = self._calls[endpoint] = Call(self, monotonic(), tokens, uncached)
        endpoint.health.progress.opened(call)

    def needs_second_opinion(self, endpoint: Endpoint, refusal: Refusal) -> bool:
        """Whether a peer is asked before the client gets this 4xx.

        A broken or wrongly configured engine answers 400 just as a sound one does to a bad request.
        """
        is_unknown_model = refusal.status == 404 and not self._attempt.context.progress.model
        if is_unknown_model or refusal.overflow:
            return False
        return any(each is not endpoint for each in self._pool.usable[endpoint.role])

    def prefilled(self, endpoint: Endpoint) -> None:
        """The prefill leg has answered well. It is still needed until decode has the KV."""
        self._answered(endpoint)
        if self._pool.handshake.concurrent:
            self.let_go(endpoint)
        elif call := self._calls.get(endpoint):
            call.keeps_kv = True

    def let_go(self, endpoint: Endpoint) -> None:
        """The attempt no longer depends on this endpoint."""
        if call := self._calls.pop(endpoint, None):
            endpoint.health.progress.closed(call)

    def first_token(self) -> None:
        self._served()

    def ended(self, error: BaseException | None) -> None:
        """`error` is None, a Failure, a Refusal, or a CancelledError if the client has hung up."""
        attempt = self._attempt
        if error is not None:
            self._ended_badly(error)
        elif attempt.flowing and attempt.context.stream and attempt.decode is not None:
            attempt.decode.health.progress.made(monotonic())  # Its last tokens came after the last look.
        elif attempt.context.is_metered:
            if attempt.context.writer.answered:
                self._served()
            elif attempt.prefill is not None and attempt.record.prefilled_at:  # A slice.
                self._answered(attempt.prefill)
        for endpoint, call in self._calls.items():
            if endpoint is not attempt.prefill:  # Its count comes with the end of its answer.
                self._measure(endpoint, call)
            endpoint.health.progress.closed(call)
        self._calls.clear()

    def call_on(self, endpoint: Endpoint) -> Call | None:
        return self._calls.get(endpoint)

    def keeps_waiting(self, endpoint: Endpoint) -> bool:
        """Whether a long silence is normal for this request, on an endpoint that still works.

        An unstreamed answer is silent until its end. So is a stream while a parser holds back a tool
        call's arguments or hides the model's reasoning, which can take many minutes.
        """
        context = self._attempt.context
        body = context.body
        holds_back = (body.raw("tools") or b"[]") not in (b"[]", b"null") or (
            body.get("include_reasoning") is False
        )
        if context.deadlines.streamed and (context.is_helper or not holds_back):
            return False
        if context.deadlines.request_left_s() <= 0 or self._has_outlasted_its_limit():
            return False
        return self._pool.monitor.hangs.is_working(endpoint)

    # For the fleet, as a `Caller`

    @property
    def events_relayed(self) -> int:
        return self._attempt.context.events.position

    @property
    def holds_kv_lease(self) -> bool:
        return self._attempt.holds_kv_lease

    def looks_like_a_hang(self, call: Call) -> bool:
        context = self._attempt.context
        roles = (endpoint.role for endpoint, each in self._calls.items() if each is call)
        return bool(context.progress.retries) and any(map(context.retry.looks_like_a_hang, roles))

    def leave(self, endpoint_name: str) -> None:
        self._attempt.abort(Failure(Cause.SILENT, self._pool.endpoints[endpoint_name]))

    # Its own

    def _has_outlasted_its_limit(self) -> bool:
        """Even a very slow engine would have reached the request's output limit by now."""
        attempt = self._attempt
        context, deadlines = attempt.context, attempt.context.deadlines
        if not context.generates or context.job.max_output is None:
            return False
        output_s = context.job.max_output * _SLOWEST_TPOT_IN_TARGETS * self._pool.settings.tpot_target
        allowed_s = (
            deadlines.attempt_s(attempt.prompt_tokens) + output_s + deadlines.settings.silence_timeout_s
        )
        return monotonic() - attempt.record.began_at > allowed_s

    def _answered(self, endpoint: Endpoint) -> None:
        call = self._calls.get(endpoint)
        if call is not None and call.answered_at is None:
            self._pool.monitor.answered(endpoint, call)
            if endpoint is self._attempt.prefill:
                self._measure(endpoint, call)

    def _measure(self, endpoint: Endpoint, call: Call) -> None:
        """Learn the endpoint's speed from the engine's own count. A client can inflate our estimate at will,
        and would make the endpoint seem so fast that another tenant's long prompt passed for a hang."""
        context, record = self._attempt.context, self._attempt.record
        if not (call.uncached_tokens and call.answered_at) or record.kind == "slice":
            return
        tokens = context.meter.reported().prompt
        if not (tokens or context.tenant or truncates(context.body)):  # A stream need not report its usage.
            tokens = context.job.prompt.tokens
        if tokens:
            expected = tokens * call.uncached_tokens // call.prompt_tokens
            computed = min(expected, tokens - (record.cached_tokens or 0))
            endpoint.health.progress.prefill_times.measured(
                computed, call.answered_at - call.opened_at, monotonic()
            )

    def _served(self) -> None:
        attempt = self._attempt
        context, prefill, decode = attempt.context, attempt.prefill, attempt.decode
        if (endpoint := decode or prefill) is not None:
            self._answered(endpoint)
        if prefill is not None and decode is not None:
            self._pool.transfer_succeeded(prefill, decode)
        if context.progress.retries:
            context.retry.served_by(prefill, decode)

    def _ended_badly(self, error: BaseException) -> None:
        hung_up = isinstance(error, asyncio.CancelledError)
        if hung_up and not self._attempt.flowing:
            self._abandoned()
        if hung_up or (isinstance(error, Failure) and error.cause in (Cause.TIMEOUT, Cause.SILENT)):
            for endpoint, call in self._calls.items():
                self._pool.monitor.given_up(endpoint, call)

    def _abandoned(self) -> None:
        """Only a leg that should have answered soon counts: an unstreamed decode may be at work."""
        attempt = self._attempt
        prefill, decode = attempt.prefill, attempt.decode
        for endpoint, call in self._calls.items():
            if call.answered_at is not None or not attempt.context.generates:
                continue
            if endpoint is prefill:
                self._pool.monitor.abandoned(endpoint, call, decode if decode in self._calls else None)
            elif attempt.context.stream and (prefill is None or attempt.record.prefilled_at):
                self._pool.monitor.abandoned(endpoint, call, prefill)
