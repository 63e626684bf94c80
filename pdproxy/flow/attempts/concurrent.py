"""Both legs at once. Decode's tokens never wait for prefill's answer; only its usage does."""

import asyncio
from contextlib import suppress
from functools import partial

from pdproxy.apis.errors import Refusal
from pdproxy.apis.events import Json
from pdproxy.apis.usage import UNKNOWN
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.flow.attempts.generation import GenerationAttempt
from pdproxy.flow.failure import Cause, Failure, classified, is_refusal
from pdproxy.upstream.exchange import Exchange

LATE_PREFILL_S = 3.0
"""How long usage waits for prefill's answer."""
_SECOND_OPINION_S = 0.5


class Concurrent(GenerationAttempt):
    _first: Exchange
    _second: Exchange
    _late_prefill: asyncio.TimerHandle | None = None
    _final: Json | None = None
    """Prefill's answer, if the request ended there."""

    async def _carry_out(self) -> None:
        prefill, decode = self._pair()
        send_decode = partial(self._send_decode, on_stopped=self._wait_no_longer)
        first, second = self._send_together(send_decode)
        self._first, self._second, first.on_done = first, second, self._on_prefill
        try:
            try:
                await self._legs.outcome(second, decode)
                # An answer that comes before prefill's may be an error, which need not wait for that.
                early = None if first.done or second.streaming else self._read(second, decode)[0]
            except Failure as failure:
                if self._final is not None:
                    return self._end_in_prefill(prefill, self._final)
                if failure.cause is Cause.ERROR and second.status == 200 and not self.flowing:
                    await self._hear_prefill_out(prefill)
                raise
            if early and self.context.api.is_for_trainers and self._final_answer(decode, early):
                return self._deliver(second, decode)  # It was aborted, which is all that prefill would say.
            self._wait_no_longer()
            await first.wait()
            if not self.context.events.ended:
                self._legs.check()
                self._deliver(second, decode)
        finally:
            first.on_done = None
            if self._late_prefill is not None:
                self._late_prefill.cancel()

    def abort(self, error: Exception) -> None:
        """A prefill that hangs after decode has its KV costs only its answer.

        Its call stays open until then, or a prefill that never answers would not be found hung.
        """
        is_hang = isinstance(error, Failure) and (error.cause, error.endpoint) == (Cause.SILENT, self.prefill)
        if is_hang and self.flowing:
            self._first.abort()
        else:
            super().abort(error)

    def _on_prefill(self) -> None:
        if self._legs.failed:
            return
        prefill, decode = self._pair()
        try:
            self._settle_prefill(prefill)
        except (Failure, Refusal) as error:
            self._distrust_output()
            self._legs.fail(error.with_traceback(None))
            return
        try:
            if self._relay is not None and self._final is None:
                self._relay.prefill_settled()
        except Exception as error:
            self._legs.fail(classified(error, decode))

    def _settle_prefill(self, prefill: Endpoint) -> None:
        if self._first.error is not None and self.flowing:
            # The KV arrived and only the answer is lost, so decode's text is good.
            self.context.progress.anomalies.append("prefill_answer_lost")
            self.context.meter.lost_prefill(self._expected_hit())
            self.dispatcher.prefilled(self.placement, UNKNOWN)
        elif error := self._legs.verdict(self._first, prefill):
            raise error
        else:
            answer, editor = self._take_prefill(self._first, prefill), self.context.editor
            if editor.prefill_answer is None:  # A later one would show the cache that the first one warmed.
                editor.prefill_answer = answer
            if not (self.flowing or self._second.succeeded):
                self._final = self._final_answer(prefill, answer)
            if self._final is not None:
                self._second.abort()

    def _wait_no_longer(self) -> None:
        if self._late_prefill is None and not self._first.done:
            self.flowing = True
            self._late_prefill = asyncio.get_running_loop().call_later(LATE_PREFILL_S, self._first.abort)

    async def _hear_prefill_out(self, prefill: Endpoint) -> None:
        """A stream may report a bad request as the engine's own error. Prefill's status is truthful."""
        self._first.on_done = None
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECOND_OPINION_S):
                await self._first.wait()
        if is_refusal(self._first.status) and (refusal := self._legs.verdict(self._first, prefill)):
            raise refusal
