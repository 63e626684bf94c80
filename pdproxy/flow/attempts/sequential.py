"""Prefill, and then decode with what prefill answered."""

import math
from time import monotonic
from typing import Any

from pdproxy.apis.answer import SHAPE_ERRORS
from pdproxy.apis.errors import Refusal
from pdproxy.apis.usage import UNKNOWN
from pdproxy.engines.base import Leg
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.leases import Lease, may_read_late
from pdproxy.fleet.salts import cache_of
from pdproxy.flow.attempts.gate import Gate
from pdproxy.flow.attempts.generation import GenerationAttempt
from pdproxy.flow.failure import Cause, Failure, classified
from pdproxy.flow.handoff import Handoff
from pdproxy.upstream.exchange import Exchange

_MAY_READ_LATE = (Cause.LEASE, Cause.SILENT, Cause.TIMEOUT)


class Sequential(GenerationAttempt):
    _second: Exchange | None = None
    _lease: Lease | None = None
    """Set only if decode would read the KV after its lease, without an error."""

    async def _carry_out(self) -> None:
        context, handshake, (prefill, decode) = self.context, self._handshake, self._pair()
        if (handoff := context.progress.handoff) is not None:  # The last attempt did not reach its decode.
            self._request, self._lease = handoff.request, handoff.lease
            self.record.prefilled_at, context.editor.kv_tokens = self.record.began_at, handoff.kv_tokens
            self._take_mark(handoff.answer, prefill)
            return await self._hand_over(handoff, decode)
        if handshake.lease_s is not None and may_read_late(handshake) and not self.is_probe:
            self._lease = Lease(self.pool.monitor, prefill, handshake.lease_s)
        source, self.record.began_at = await self._peer(prefill), monotonic()
        first = self._send_prompt(prefill, handshake.prefill_leg(self._request, source, decode.peer))
        handoff = Handoff(self.pool, self._request, prefill, decode, first, self._lease)
        context.progress.handoff = handoff
        if not await self._prefilled(first, prefill):
            self.dispatcher.prefilled(self.placement, UNKNOWN)
            return await self._answer(decode, await self._without_kv(prefill, decode))
        handoff.answer, handoff.kv_tokens = self._take_prefill(first, prefill), context.editor.kv_tokens
        # Decode needs time to take the request, so only the first half of the lease is used.
        handoff.usable_until = math.inf if handshake.lease_s is None else monotonic() + handshake.lease_s / 2
        if (final := self._final_answer(prefill, handoff.answer)) is not None:
            return self._end_in_prefill(prefill, final)
        return await self._hand_over(handoff, decode)

    async def _prefilled(self, first: Exchange, prefill: Endpoint) -> bool:
        """False if prefill may have failed only on its one token, so that decode can still serve it whole."""
        try:
            await self._legs.outcome(first, prefill)
        except (Failure, Refusal) as error:
            is_overflow = isinstance(error, Refusal) and error.overflow
            if first.status not in (400, 500) or is_overflow or self._legs.failed:
                raise
            if not self._handshake.may_fail_on_own_output(self._request):
                raise
            return False
        return True

    async def _hand_over(self, handoff: Handoff, decode: Endpoint) -> None:
        leg = await self._decode_leg(handoff.prefill, decode, handoff.answer)
        lease = self._lease if leg is not None else None
        # This only spares decode's cache a late read. It is the gate that keeps one from the client.
        is_in_doubt = lease is not None and lease.is_overdue and not await lease.is_running()
        if is_in_doubt or monotonic() >= handoff.usable_until:
            raise self._too_late(decode)
        self._watch.holds_kv_lease = leg is not None and self._handshake.lease_s is not None
        self._second = self._send_decode(decode, leg or await self._without_kv(handoff.prefill, decode))
        if lease is not None:
            try:
                in_time = await Gate(lease, self._second, lambda: self.flowing).wait(self._legs.check)
            except Exception as error:
                raise classified(error, decode) from None
            if not in_time:  # The client has none of its output yet.
                raise self._too_late(decode)
        await self._legs.outcome(self._second, decode)
        self._deliver(self._second, decode)

    def _too_late(self, decode: Endpoint) -> Failure:
        # Another handoff would take as long, and without counters it would be as much in doubt.
        self.split_would_fail = self._lease is not None and not self._lease.has_counters
        return Failure(Cause.LEASE, decode)

    def _end(self, error: BaseException | None) -> None:
        second, lease, decode = self._second, self._lease, self.decode
        if second and second.sent:
            self.context.progress.handoff = None
        if error is not None and lease and decode and second and second.sent and self._watch.holds_kv_lease:
            cache = cache_of(decode.server.url, self._request.body)
            failure = error if isinstance(error, Failure) and error.endpoint is decode else None
            if failure and failure.cause in _MAY_READ_LATE:
                self.pool.spoil(cache)
            elif lease.may_have_ended or not (second.status >= 400 or (failure and failure.status)):
                self.pool.abandoned_leases.watch(lease, cache)
        super()._end(error)

    async def _decode_leg(self, prefill: Endpoint, decode: Endpoint, answer: Any) -> Leg | None:
        try:
            return self._handshake.decode_leg(self._request, prefill.peer, decode.peer, answer)
        except SHAPE_ERRORS:
            raise Failure(Cause.MALFORMED, prefill) from None

    async def _without_kv(self, prefill: Endpoint, decode: Endpoint) -> Leg:
        if not self._handshake.serves_whole:
            raise Failure(Cause.MALFORMED, prefill)
        self._note_no_handoff()
        return self._handshake.whole_leg(self._request, await self._peer(decode))
