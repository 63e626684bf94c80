"""One placement carried out: the steps that every order of legs is made of, and the end that all share."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from time import monotonic
from typing import Any

from pdproxy.apis.answer import read_answer
from pdproxy.apis.errors import Refusal
from pdproxy.apis.events import EngineError
from pdproxy.apis.usage import UNKNOWN, Usage
from pdproxy.engines.base import Leg, Request
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.flow.deadlines import Deadline, nothing
from pdproxy.flow.errand import Errand
from pdproxy.flow.failure import Cause, Failure, classified
from pdproxy.flow.legs import Legs
from pdproxy.flow.relay import Relay
from pdproxy.routing.router import Placement
from pdproxy.upstream.exchange import Exchange

_TOKENS_PER_TIMEOUT = 25_000


class Attempt(ABC):
    """The subclasses are in `orders/`."""

    def __init__(self, errand: Errand, placement: Placement) -> None:
        self.errand = errand
        self.placement = placement
        self.pool = pool = errand.dispatcher.pool
        self.prefill = pool.endpoints[name] if (name := placement.prefill) else None
        self.decode = pool.endpoints[name] if (name := placement.decode) else None
        self.flowing = False
        """Decode has produced a token, so the transfer is behind us."""
        self._handshake = pool.handshake
        self._report = errand.call.report
        self._request = Request(errand.call.api, errand.body, os.urandom(16).hex())
        self._legs = Legs(pool, errand.call.headers, fresh=bool(self._report.retries))
        self._started_at = monotonic()
        self._deadline = Deadline(self._time_allowed_s(), self._on_timeout)
        self._relay: Relay | None = None
        self._prefill_usage: Usage | None = None
        self._watching_silence = False

    async def run(self) -> None:
        """Raises a Failure or a Refusal. However it ends, its connections and bookings are given up."""
        usage = None
        try:
            await self._carry_out()
            if self.prefill is None:
                usage = self._own_usage()
            self.pool.succeeded(self.prefill, self.decode)
            self._compare_prompts()
        finally:
            self._deadline.cancel()
            if self._relay is not None:
                self._relay.detach()
                self._relay = None
            self._legs.close()
            self.errand.dispatcher.finish(self.placement, usage)

    @abstractmethod
    async def _carry_out(self) -> None: ...

    def _pair(self) -> tuple[Endpoint, Endpoint]:
        assert self.prefill is not None and self.decode is not None
        return self.prefill, self.decode

    # Prefill's answer

    def _read(self, exchange: Exchange, endpoint: Endpoint) -> tuple[Any, Usage]:
        try:
            return read_answer(self._request.api, bytes(exchange.body))
        except EngineError as error:
            raise classified(error, endpoint) from None

    def _take_prefill(self, exchange: Exchange, prefill: Endpoint) -> Any:
        answer, usage = self._read(exchange, prefill)
        errand = self.errand
        self._prefill_usage = usage
        if self._report.first_token_at is None:
            self._report.prefilled_at = monotonic()
        self._report.prefill_s += monotonic() - self._started_at
        tally = errand.editor.tally
        tally.add_prefill(usage)
        if errand.dispatcher.events is not None and usage.prompt:
            # SGLang's Messages leaves out a count of 0.
            cached, took_s = max(0, (usage.cached or 0) - tally.sliced_computed), self._report.prefill_s
            errand.dispatcher.events.prefilled(
                prefill.name, errand.job.prompt.chain, usage.prompt, cached, took_s
            )
        errand.dispatcher.prefilled(self.placement, usage)
        prefill.health.breaker.succeeded()
        return answer

    def _note_no_handoff(self) -> None:
        self._report.mode = "fallback"
        self._report.anomalies.append("no_handoff")

    # Decode's answer

    async def _answer(self, decode: Endpoint, leg: Leg) -> None:
        exchange = self._send_decode(decode, leg)
        await self._legs.outcome(exchange, decode)
        self._deliver(exchange, decode)

    def _send_decode(
        self, decode: Endpoint, leg: Leg, on_stopped: Callable[[], None] | None = None
    ) -> Exchange:
        """With `on_stopped`, prefill has yet to answer. It is called when the stream has to wait for that."""
        errand = self.errand
        errand.stream.begin(errand.splice, prefill_pending=on_stopped is not None)
        self._relay = Relay(errand.stream, errand.sink, self._on_progress, on_stopped or nothing)
        exchange = self._legs.send(decode, leg, self._relay.feed)
        self._relay.attach(exchange)
        return exchange

    def _deliver(self, exchange: Exchange, decode: Endpoint) -> None:
        errand = self.errand
        try:
            if exchange.streaming:
                errand.stream.close()
                errand.sink.end()
            else:
                errand.sink.reply(200, errand.editor.edit_whole(bytes(exchange.body)))
        except EngineError as error:
            raise classified(error, decode) from None

    def _on_progress(self, output_tokens: int) -> None:
        errand = self.errand
        if self._report.first_token_at is None:
            self._report.first_token_at = monotonic()
        if not self._watching_silence:
            self._watching_silence = self.flowing = True
            self._legs.perishable = False
            if not errand.stream.ended:
                self._deadline.watch(errand.stream, errand.sink, errand.settings.silence_timeout_s)
            if self.prefill is None:
                errand.dispatcher.prefilled(self.placement, UNKNOWN)
            elif not self._handshake.concurrent:
                self._legs.let_go(self.prefill)
        errand.dispatcher.decoded(self.placement, output_tokens)

    def _own_usage(self) -> Usage | None:
        """Decode's counts, unless earlier calls have been reckoned into them."""
        editor = self.errand.editor
        return editor.usage if editor.tally.prefill is None and not editor.tally.sliced_computed else None

    def _compare_prompts(self) -> None:
        errand, on_prefill = self.errand, self._prefill_usage and self._prefill_usage.prompt
        on_decode = errand.editor.usage.prompt
        if on_prefill and on_decode and errand.splice is None and on_prefill != on_decode:
            self._report.anomalies.append("prompt_mismatch")

    # Its time limit

    def _time_allowed_s(self) -> float:
        settings = self.errand.settings
        if not self._report.stream:
            return settings.request_timeout_s - (self._started_at - self._report.arrived_at)
        return settings.first_token_timeout_s * (1 + self.errand.job.prompt.tokens / _TOKENS_PER_TIMEOUT)

    def _on_timeout(self) -> None:
        awaited = self.prefill if self.prefill and not (self._prefill_usage or self.flowing) else self.decode
        if self._report.stream and awaited is not None:
            self._legs.fail(Failure(Cause.TIMEOUT, awaited))
        else:
            self._legs.fail(Refusal(504, "timeout", "The engine did not answer in time."))
