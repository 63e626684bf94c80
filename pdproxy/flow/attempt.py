"""What every attempt has in common, and what the retry loop asks of the place where a request is served."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Protocol

from pdproxy.apis.errors import Refusal
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.pool import Pool
from pdproxy.flow.context import RequestContext
from pdproxy.flow.failure import NOT_FAILURES, AttemptFailed, Cause, Failure
from pdproxy.flow.legs import Legs
from pdproxy.flow.record import CLIENT_CLOSED, OK, PROBE, AttemptRecord
from pdproxy.flow.silence import Silence
from pdproxy.flow.watch import AttemptWatch, ProbeWatch

RunAttempts = Callable[[RequestContext, "Destination"], Awaitable[None]]
"""The retry loop, for the parts that make requests of their own."""
Serve = Callable[[RequestContext], Awaitable[None]]
"""The same on one destination."""


class Destination(Protocol):
    """A pool in this region, or another region. Any method may raise the Refusal that ends the request."""

    may_route: bool
    """There may be a router behind it, with sessions of its own."""

    async def enter(self, context: RequestContext) -> RequestContext:
        """The request, made ready for its attempts here. If this returns, `leave` must follow."""

    async def schedule(self, context: RequestContext, run: RunAttempts) -> "Attempt":
        """Wait until there is room for the next attempt. The caller must run it at once."""

    async def check_retry(self, context: RequestContext, attempt: "Attempt", failure: AttemptFailed) -> None:
        """Return if there should be another attempt."""

    async def plan_resume(self, context: RequestContext, run: RunAttempts) -> None:
        """Set up the next attempt to go on from the output that the client already has."""

    def leave(self, context: RequestContext) -> None: ...


class Attempt(ABC):
    """One try at a request. Unless it is a slice, it succeeds by completing the answer in the writer."""

    _silence: Silence | None = None

    def __init__(self, context: RequestContext, record: AttemptRecord) -> None:
        self.context = context
        self.record = record

    async def run(self) -> None:
        """Raises AttemptFailed or a Refusal. However it ends, its connections and bookings are given up."""
        record, progress = self.record, self.context.progress
        progress.attempts.append(record)
        try:
            await self._carry_out()
        except BaseException as error:
            if self.context.writer.answered:  # Only the end of the engine's response was lost.
                record.outcome = OK
                self._end(None)
                if isinstance(error, AttemptFailed | Refusal):
                    return
                raise
            _note_error(record, error)
            # After a failure of ours, a client pays only for what engines have reported.
            is_our_fault = progress.cut_short or any(cause not in NOT_FAILURES for cause in progress.retries)
            if isinstance(error, asyncio.CancelledError) and not is_our_fault and self._has_unseen_work():
                await self._end_abandoned(error)
            else:
                await self._end_unanswered(error)
            raise
        else:
            record.outcome = OK
            self._end(None)
        finally:
            record.ended_at = monotonic()

    @abstractmethod
    async def _carry_out(self) -> None: ...

    def _has_unseen_work(self) -> bool:
        """Whether a client that hangs up now has caused work that no engine will report."""
        return False

    async def _end_abandoned(self, error: BaseException) -> None:
        """Charge for that work. Without a way to tell how much it was, it is the whole prompt."""
        self._end(error)
        self.context.meter.abandoned()

    async def _end_unanswered(self, error: BaseException) -> None:
        self._end(error)

    def _end(self, error: BaseException | None) -> None:
        """Give up all that the attempt holds."""
        if self._silence is not None:
            self._silence.cancel()
            self._silence = None  # A cycle would keep the prompt in memory.


class EngineAttempt(Attempt):
    """An attempt on endpoints of a pool. The kinds are in `attempts/`."""

    split_would_fail = False
    """It failed in a way in which any other split of this request probably would."""

    def __init__(
        self,
        context: RequestContext,
        record: AttemptRecord,
        pool: Pool,
        prefill: Endpoint | None,
        decode: Endpoint | None,
        prompt_tokens: int,
    ) -> None:
        super().__init__(context, record)
        self.flowing = False
        """Decode has produced a token, so the transfer is behind us."""
        self.pool = pool
        self.prefill = prefill
        self.decode = decode
        self.prompt_tokens = prompt_tokens
        if (author := decode or prefill) is not None:
            record.group, record.version = author.group, author.version
        self.is_probe = record.kind is PROBE
        """It asks only whether its endpoints answer, so the answer need not be right."""
        watch = ProbeWatch if self.is_probe else AttemptWatch
        self._watch = watch(pool, context, record, prefill, decode, prompt_tokens, self.abort)
        # A pooled connection may be what failed.
        self._legs = Legs(pool, context, self._watch, bool(context.progress.retries) or self.is_probe)
        limits_s = context.deadlines.attempt_s(prompt_tokens), context.deadlines.settings.silence_timeout_s
        self._silence = Silence(*limits_s, self._activity, context.writer, self._on_silence)

    def abort(self, error: Exception) -> None:
        """End the attempt from outside. `run` raises the first error that it was given."""
        self._legs.fail(error)

    async def charge_refusal(self, refusal: Refusal, endpoint: Endpoint) -> None:
        """An invalid request pays for the work that was done before it was refused.

        A broken engine refuses requests too, so this one must show that it serves others.
        """
        context = self.context
        is_due = refusal.is_invalid and context.needs_usage and context.meter.has_work
        if is_due and await self.pool.monitor.passes_probe(endpoint, quickly=True):
            context.meter.blame_request()

    def _has_unseen_work(self) -> bool:
        return self._legs.reached_engine

    def _end(self, error: BaseException | None) -> None:
        super()._end(error)
        self._legs.close()
        self._watch.ended(error)
        del self._watch, self._legs  # A cycle would keep the prompt in memory.

    def _activity(self) -> int:
        """Until a stream's first token, nothing that the engine sends gives it more time."""
        return self.context.events.activity() if self.record.first_token_at else 0

    def _on_silence(self) -> None:
        context, deadlines = self.context, self.context.deadlines
        prefilling = context.generates and self.prefill and not (self.record.prefilled_at or self.flowing)
        awaited = self.prefill if prefilling else self.decode or self.prefill
        left_s = math.inf if deadlines.streamed else deadlines.request_left_s()
        if awaited is None or left_s <= 0:
            self.abort(timed_out())
        elif not (self._watch.is_held() or (not prefilling and self._watch.keeps_waiting(awaited))):
            self.abort(Failure(Cause.TIMEOUT, awaited))
        elif self._silence is not None:
            self._silence.look_s = min(self._silence.look_s, left_s)


def timed_out() -> Refusal:
    return Refusal(504, "timeout", "The engine did not answer in time.")


def _note_error(record: AttemptRecord, error: BaseException) -> None:
    if isinstance(error, AttemptFailed):
        record.outcome = error.cause
        if isinstance(error, Failure):
            record.failed_endpoint, record.engine_status = error.endpoint.name, error.status
    elif isinstance(error, Refusal):
        record.outcome = error.reason
        record.engine_status = error.status if error.reason == "engine_refused" else 0
    else:
        record.outcome = CLIENT_CLOSED if isinstance(error, asyncio.CancelledError) else "internal_error"
