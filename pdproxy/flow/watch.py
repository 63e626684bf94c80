"""What an attempt tells the fleet about its endpoints, and how the fleet stops an attempt that is stuck."""

import asyncio
from collections.abc import Callable
from time import monotonic

from msgspec import Struct

from pdproxy.apis.errors import Refusal
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.pool import Pool
from pdproxy.fleet.progress import Call
from pdproxy.flow.context import RequestContext
from pdproxy.flow.failure import Cause, Failure
from pdproxy.flow.record import AttemptRecord
from pdproxy.routing.claims import Role

_SLOWEST_TPOT_IN_TARGETS = 40
_GIVEN_UP = (Cause.TIMEOUT, Cause.SILENT)


class AttemptWatch(Struct, eq=False):
    """One for each attempt on a pool. The attempt calls its methods in the order in which they stand."""

    _pool: Pool
    _context: RequestContext
    _record: AttemptRecord
    _prefill: Endpoint | None
    _decode: Endpoint | None
    _prompt_tokens: int
    _abort: Callable[[Failure], None]
    _calls: dict[Endpoint, Call] = {}
    holds_kv_lease: bool = False
    """Decode has transfer parameters that it may yet use, even after they have gone stale."""
    is_marked: bool = False
    """Prefill's answer named its weights, so decode's will."""
    _has_served: bool = False

    # For the attempt

    def sent(self, endpoint: Endpoint) -> None:
        """A leg is on its way to this endpoint."""
        if endpoint in self._calls:
            return
        tokens = uncached = 0
        if self._prompt_tokens and (endpoint is self._prefill or self._record.mode != "split"):
            tokens, estimate = self._prompt_tokens, self._context.job.prompt.tokens
            uncached = max(0, tokens - tokens * self._record.expected_cached_tokens // estimate)
        call = self._calls[endpoint] = Call(self, monotonic(), tokens, uncached)
        endpoint.progress.opened(call)

    def needs_second_opinion(self, endpoint: Endpoint, refusal: Refusal) -> bool:
        """Whether a peer is asked before the client gets this 4xx.

        A broken or wrongly configured engine answers 400 just as a sound one does to a bad request.
        """
        is_unknown_model = refusal.status == 404 and not self._context.progress.model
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
            endpoint.progress.closed(call)

    def first_token(self) -> None:
        self.holds_kv_lease = False
        self._served()

    def ended(self, error: BaseException | None) -> None:
        """`error` is None, a Failure, a Refusal, or a CancelledError if the client has hung up."""
        context = self._context
        if error is None and context.is_metered:
            if self._decode is not None and self._record.first_token_at:
                self._decode.progress.made(monotonic())  # Its last tokens came after the last look.
            if context.writer.answered:
                self._served()
            elif self._record.prefilled_at:  # A slice.
                self._answered(self._prefill)
        elif isinstance(error, asyncio.CancelledError) or (
            isinstance(error, Failure) and error.cause in _GIVEN_UP
        ):
            self._given_up()
        for endpoint, call in self._calls.items():
            endpoint.progress.closed(call)
        self._calls.clear()

    def call_on(self, endpoint: Endpoint) -> Call | None:
        return self._calls.get(endpoint)

    def is_held(self) -> bool:
        """One of its endpoints is paused, or has only just resumed. That time is not the attempt's."""
        since = monotonic() - self._context.deadlines.settings.silence_timeout_s
        return any(
            each.server.versions.was_disturbed(max(since, self._record.began_at)) for each in self._calls
        )

    def keeps_waiting(self, endpoint: Endpoint) -> bool:
        """Whether a long silence is normal for this request, on an endpoint that still works.

        An unstreamed answer is silent until its end. So is a stream while a parser holds back a tool
        call's arguments or hides the model's reasoning, which can take many minutes.
        """
        context, body = self._context, self._context.body
        holds_back = (body.raw("tools") or b"[]") not in (b"[]", b"null") or (
            body.get("include_reasoning") is False
        )
        if context.deadlines.streamed and (context.is_helper or not holds_back):
            return False
        if context.deadlines.request_left_s() <= 0 or self._has_outlasted_its_limit():
            return False
        return self._pool.hangs.is_working(endpoint)

    # For the fleet, as a `Caller`

    @property
    def events_relayed(self) -> int:
        return self._context.events.position

    def looks_like_a_hang(self, role: Role) -> bool:
        retry = self._context.progress.retry
        return retry is not None and retry.looks_like_a_hang(role)

    def leave(self, endpoint_name: str) -> None:
        self._abort(Failure(Cause.SILENT, self._pool.endpoints[endpoint_name]))

    def weights_changed(self, endpoint_name: str) -> None:
        """Start again if decode may yet write from KV, or go on from text, that other weights made.

        An answer that is under way goes on, as it would without us. An unstreamed one does not show whether
        it is, but its mark will, if the engine marks its answers.
        """
        context, record = self._context, self._record
        will_show = self.is_marked and not context.stream
        if (record.mode == "split" or record.kind == "resume") and not (record.first_token_at or will_show):
            self._abort(Failure(Cause.WEIGHTS, self._pool.endpoints[endpoint_name]))

    # Its own

    def _has_outlasted_its_limit(self) -> bool:
        """Even a very slow engine would have reached the request's output limit by now."""
        context, deadlines = self._context, self._context.deadlines
        if not context.generates or context.job.max_output is None:
            return False
        output_s = context.job.max_output * _SLOWEST_TPOT_IN_TARGETS * self._pool.settings.tpot_target
        allowed_s = deadlines.attempt_s(self._prompt_tokens) + output_s + deadlines.settings.silence_timeout_s
        return monotonic() - self._record.began_at > allowed_s

    def _answered(self, endpoint: Endpoint | None) -> None:
        if endpoint and (call := self._calls.get(endpoint)) and call.answered_at is None:
            self._pool.monitor.answered(endpoint, call)

    def _served(self) -> None:
        """A stream shows this at its first token, and again at its end."""
        context, prefill, decode = self._context, self._prefill, self._decode
        if not self._has_served:
            self._has_served = True
            self._answered(decode or prefill)
            if prefill is not None and decode is not None:
                self._pool.monitor.transfer_succeeded(prefill, decode)
        if context.progress.retry is not None:
            context.progress.retry.served_by(prefill, decode, to_the_end=context.writer.answered)

    def _given_up(self) -> None:
        """Only a stream shows whether decode has its KV: an unstreamed answer may be well under way."""
        awaits_kv = self._context.stream and self._record.prefilled_at and not self._record.first_token_at
        for endpoint, call in self._calls.items():
            kv_from = self._prefill if awaits_kv and endpoint is self._decode else None
            self._pool.monitor.given_up(endpoint, call, kv_from)


class ProbeWatch(AttemptWatch):
    """A probe is no open call of its endpoints, so only its result counts for their health."""

    def sent(self, endpoint: Endpoint) -> None:
        pass

    def needs_second_opinion(self, endpoint: Endpoint, refusal: Refusal) -> bool:
        return True  # Its result must say which endpoint refused.
