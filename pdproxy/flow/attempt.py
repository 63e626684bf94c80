"""One placement carried out: a slice, the request whole on one endpoint, or the handshake's two legs."""

import asyncio
import secrets
from contextlib import suppress
from time import monotonic
from typing import Any

from pdproxy.apis.answer import read_answer
from pdproxy.apis.errors import Refusal
from pdproxy.apis.events import EngineError
from pdproxy.apis.usage import Usage
from pdproxy.engines.base import Leg, Request
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.flow.deadlines import Deadline
from pdproxy.flow.errand import Errand
from pdproxy.flow.failure import Cause, Failure, classified, verdict
from pdproxy.flow.legs import Legs
from pdproxy.flow.relay import Relay
from pdproxy.routing.claims import Role
from pdproxy.routing.router import Job, Placement
from pdproxy.upstream.exchange import Exchange

_TOKENS_PER_TIMEOUT = 25_000
_LATE_PREFILL_S = 3.0
"""How long usage waits for a concurrent prefill's answer."""
_OTHER_DECODE_WAIT_S = 1.0
_RELEASE_TIMEOUT_S = 5.0


class Attempt:
    def __init__(self, errand: Errand, placement: Placement) -> None:
        self.errand = errand
        self.placement = placement
        self.pool = pool = errand.dispatcher.pool
        self.prefill = pool.endpoints[placement.prefill] if placement.prefill else None
        self.decode = pool.endpoints[placement.decode] if placement.decode else None
        self.flowing = False
        """Decode has produced a token, so the transfer is behind us."""
        self._report = errand.call.report
        self._request = Request(errand.call.api, errand.body, secrets.token_hex(16))
        self._legs = Legs(pool, errand.call.headers, fresh=bool(self._report.retries))
        self._started_at = monotonic()
        self._deadline = Deadline(self._time_allowed_s(), self._on_timeout)
        self._relay: Relay | None = None
        self._late_prefill: asyncio.TimerHandle | None = None
        self._prefill_usage: Usage | None = None
        self._watching_silence = False
        self._closed = False

    async def run(self) -> None:
        """Raises a Failure or a Refusal. However it ends, its connections and bookings are given up."""
        prefill, decode = self.prefill, self.decode
        usage = None
        try:
            if prefill is None:
                assert decode is not None
                await self._answer(decode, self.pool.handshake.whole_leg(self._request, decode.peer))
                usage = self._own_usage()
            elif decode is None:
                await self._slice(prefill)
            elif self.pool.handshake.concurrent:
                await self._side_by_side(prefill, decode)
            else:
                await self._in_turn(prefill, decode)
            self.pool.succeeded(prefill, self.decode)
            self._compare_prompts()
        finally:
            self._closed = True
            self._deadline.cancel()
            if self._late_prefill is not None:
                self._late_prefill.cancel()
            if self._relay is not None:
                self._relay.detach()
                self._relay = None
            self._legs.close()
            self.errand.dispatcher.finish(self.placement, usage)

    # The three orders of legs

    async def _slice(self, prefill: Endpoint) -> None:
        job, tokens = self.errand.job, self.placement.slice_tokens or 0
        leg = self.pool.handshake.slice_leg(self._request, prefill.peer, tokens, tokens / job.prompt.tokens)
        if leg is None:
            job.sliceable = False
            return
        exchange = self._legs.send(prefill, leg)
        try:
            await self._legs.outcome(exchange, prefill)
            _, usage = self._read(exchange, prefill)
        except Refusal:  # The fault may be the slice's own. The real leg will tell.
            job.sliceable = False
            return
        self._report.slices += 1
        self._report.prefill_s += monotonic() - self._started_at
        self.errand.editor.tally.add_slice(usage)
        self.errand.dispatcher.prefilled(self.placement, usage)

    async def _in_turn(self, prefill: Endpoint, decode: Endpoint) -> None:
        handshake, request = self.pool.handshake, self._request
        first = self._legs.send(prefill, handshake.prefill_leg(request, prefill.peer, decode.peer))
        second: Exchange | None = None
        try:
            await self._legs.outcome(first, prefill)
            answer = self._take_prefill(first, prefill)
            # Stale params are answered with another request's text, so half the lease is left unused.
            usable_until = monotonic() + handshake.lease_s / 2
            while monotonic() < usable_until:
                leg = handshake.decode_leg(request, prefill.peer, decode.peer, answer)
                if leg is None:
                    self._report.mode = "fallback"
                    self._report.anomalies.append("no_handoff")
                self._legs.perishable = leg is not None
                second = self._send_decode(decode, leg or handshake.whole_leg(request, decode.peer))
                try:
                    return await self._await_answer(second, decode)
                except Failure as failure:
                    if failure.cause is not Cause.UNREACHABLE:
                        raise
                    decode = await self._other_decode(decode, failure)
            raise Failure(Cause.LEASE, decode)
        finally:
            if second is None or not second.sent:
                self._free_unclaimed_kv(first, prefill, decode)

    async def _side_by_side(self, prefill: Endpoint, decode: Endpoint) -> None:
        handshake, request = self.pool.handshake, self._request
        first = self._legs.send(prefill, handshake.prefill_leg(request, prefill.peer, decode.peer))
        first.on_done = lambda: self._on_concurrent_prefill(first, prefill)
        leg = handshake.decode_leg(request, prefill.peer, decode.peer, None)
        assert leg is not None
        await self._await_answer(self._send_decode(decode, leg, first), decode, first)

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
        self._report.prefill_s += monotonic() - self._started_at
        if self.pool.handshake.concurrent:
            errand.editor.prefill_answer = answer
        tally = errand.editor.tally
        tally.add_prefill(usage)
        if errand.dispatcher.events is not None and usage.prompt and usage.cached is not None:
            cached, took_s = max(0, usage.cached - tally.sliced_computed), self._report.prefill_s
            errand.dispatcher.events.prefilled(
                prefill.name, errand.job.prompt.chain, usage.prompt, cached, took_s
            )
        errand.dispatcher.prefilled(self.placement, usage)
        prefill.health.breaker.succeeded()
        return answer

    def _on_concurrent_prefill(self, exchange: Exchange, prefill: Endpoint) -> None:
        if self._closed or self._legs.failed:
            return
        try:
            if exchange.error is not None and self.flowing:
                # The KV arrived and only the answer is lost, so decode's text is good.
                self._report.anomalies.append("prefill_answer_lost")
                self.errand.editor.tally.prefill_lost = True
                self.errand.dispatcher.prefilled(self.placement, Usage())
            elif error := verdict(exchange, prefill):
                raise error
            else:
                self._take_prefill(exchange, prefill)
        except (Failure, Refusal) as error:
            if self.flowing:
                self.errand.stream.transcript = None  # The text so far may rest on bad KV.
            self._legs.fail(error)
            return
        try:
            if self._relay is not None:
                self._relay.prefill_settled()
        except Exception as error:
            self._legs.fail(classified(error, self.decode or prefill))

    def _wait_no_longer_for(self, prefill_exchange: Exchange | None) -> None:
        if prefill_exchange is not None and self._late_prefill is None and not prefill_exchange.done:
            self.flowing = True
            self._late_prefill = asyncio.get_running_loop().call_later(
                _LATE_PREFILL_S, prefill_exchange.abort
            )

    # Decode's answer

    async def _answer(self, decode: Endpoint, leg: Leg) -> None:
        await self._await_answer(self._send_decode(decode, leg), decode)

    def _send_decode(self, decode: Endpoint, leg: Leg, prefill_exchange: Exchange | None = None) -> Exchange:
        errand = self.errand
        errand.stream.begin(errand.splice, prefill_pending=prefill_exchange is not None)
        self._relay = Relay(
            errand.stream, errand.sink, self._on_progress, lambda: self._wait_no_longer_for(prefill_exchange)
        )
        exchange = self._legs.send(decode, leg, self._relay.feed)
        self._relay.attach(exchange)
        return exchange

    async def _await_answer(
        self, exchange: Exchange, decode: Endpoint, prefill_exchange: Exchange | None = None
    ) -> None:
        errand = self.errand
        await self._legs.outcome(exchange, decode)
        if prefill_exchange is not None:
            self._wait_no_longer_for(prefill_exchange)
            await prefill_exchange.wait()
            if errand.stream.ended:
                return
            self._legs.check()
        try:
            if exchange.streaming:
                errand.stream.close()
                errand.sink.end()
            else:
                errand.sink.reply(200, errand.editor.edit_whole(bytes(exchange.body)))
        except EngineError as error:
            raise classified(error, decode) from None

    def _on_progress(self) -> None:
        errand = self.errand
        if self._report.first_token_at is None:
            self._report.first_token_at = monotonic()
        if not self._watching_silence:
            self._watching_silence = self.flowing = True
            self._legs.perishable = False
            if not errand.stream.ended:
                self._deadline.watch(errand.stream, errand.sink, errand.settings.silence_timeout_s)
            if self.placement.prefill is None:
                errand.dispatcher.prefilled(self.placement, Usage())
            if self.prefill is not None and not self.pool.handshake.concurrent:
                self._legs.let_go(self.prefill)
        errand.dispatcher.decoded(self.placement, errand.stream.output_estimate())

    def _own_usage(self) -> Usage | None:
        """Decode's counts, unless earlier calls have been reckoned into them."""
        editor = self.errand.editor
        return editor.usage if editor.tally.prefill is None and not editor.tally.sliced_computed else None

    def _compare_prompts(self) -> None:
        errand, on_prefill = self.errand, self._prefill_usage and self._prefill_usage.prompt
        on_decode = errand.editor.usage.prompt
        if on_prefill and on_decode and errand.splice is None and on_prefill != on_decode:
            self._report.anomalies.append("prompt_mismatch")

    # When it goes wrong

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

    async def _other_decode(self, unreachable: Endpoint, failure: Failure) -> Endpoint:
        """No decode has seen the params, so another can have them without a second prefill."""
        errand = self.errand
        await self.pool.is_dead(unreachable)
        errand.job.avoid |= {unreachable.name}
        if all(endpoint.name in errand.job.avoid for endpoint in self.pool.usable[Role.DECODE]):
            raise failure
        errand.dispatcher.finish(self.placement)
        job = Job(
            errand.job.prompt,
            errand.job.session,
            errand.job.max_output,
            avoid=errand.job.avoid,
            priority=2**31,
        )
        try:
            self.placement = await errand.dispatcher.place(job, split=False, wait_s=_OTHER_DECODE_WAIT_S)
        except Refusal:
            raise failure from None
        self._legs.let_go(unreachable)
        self.decode = self.pool.endpoints[self.placement.decode or ""]
        self._report.decode = self.decode.name
        self._report.retries.append(failure.cause)
        return self.decode

    def _free_unclaimed_kv(self, first: Exchange, prefill: Endpoint, decode: Endpoint) -> None:
        """Prefill keeps the KV until its lease ends, unless a decode tells it not to."""
        if not first.done or verdict(first, prefill) is not None:
            return
        handshake, usable = self.pool.handshake, self.pool.usable[Role.DECODE]
        with suppress(Failure, Refusal):
            leg = handshake.decode_leg(
                self._request, prefill.peer, decode.peer, self._read(first, prefill)[0]
            )
            release = handshake.release_leg(leg) if leg else None
            self._report.anomalies.append("kv_released" if release and usable else "kv_stranded")
            if release and usable:
                origin = (decode if decode in usable else usable[0]).origin
                exchange = origin.post(release.path, release.headers, release.body.encode())
                asyncio.get_running_loop().call_later(_RELEASE_TIMEOUT_S, exchange.abort)
