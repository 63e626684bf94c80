"""Prefill, and then decode with what prefill answered."""

import asyncio
import math
from contextlib import suppress
from time import monotonic
from typing import Any

from pdproxy.apis.answer import SHAPE_ERRORS
from pdproxy.apis.errors import Refusal
from pdproxy.apis.events import Json
from pdproxy.apis.rawjson import dumps
from pdproxy.apis.usage import UNKNOWN
from pdproxy.engines.as_events import as_events
from pdproxy.engines.base import Leg
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.leases import Lease
from pdproxy.fleet.salts import cache_of
from pdproxy.flow.attempts.gate import Gate
from pdproxy.flow.attempts.generation import GenerationAttempt
from pdproxy.flow.failure import Cause, Failure, classified, verdict
from pdproxy.routing.claims import Role
from pdproxy.routing.jobs import Job
from pdproxy.upstream.exchange import Exchange

_OTHER_DECODE_WAIT_S = 1.0
_RELEASE_TIMEOUT_S = 5.0
_MAY_READ_LATE = (Cause.LEASE, Cause.SILENT, Cause.TIMEOUT)


class Sequential(GenerationAttempt):
    _second: Exchange | None = None
    _lease: Lease | None = None
    """Set only if decode would read the KV after its lease, without an error."""
    _leased = False

    @property
    def holds_kv_lease(self) -> bool:
        return self._leased and not self.flowing

    async def _carry_out(self) -> None:
        handshake, (prefill, decode) = self._handshake, self._pair()
        if handshake.lease_s is not None and not handshake.refuses_expired_kv:
            self._lease = Lease(self.pool, prefill, handshake.lease_s)
        first = self._legs.send(prefill, handshake.prefill_leg(self._request, prefill.peer, decode.peer))
        try:
            if not await self._prefilled(first, prefill):
                self.dispatcher.prefilled(self.placement, UNKNOWN)
                return await self._answer(decode, self._without_kv(prefill, decode))
            answer = self._take_prefill(first, prefill)
            if (final := self._final_answer(prefill, answer)) is not None:
                self._end_in_prefill(prefill, final)
            else:
                await self._hand_over(prefill, decode, answer)
        finally:
            if self._second is None or not self._second.sent:
                self._free_unclaimed_kv(first)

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

    async def _hand_over(self, prefill: Endpoint, decode: Endpoint, answer: Any) -> None:
        lease_s = self._handshake.lease_s
        # Decode needs time to take the request, so only the first half of the lease is used.
        usable_until = math.inf if lease_s is None else monotonic() + lease_s / 2
        while monotonic() < usable_until:
            leg = self._decode_leg(prefill, decode, answer)
            lease = self._lease if leg is not None else None
            if lease is not None and not await lease.is_running():
                break
            self._leased = leg is not None and lease_s is not None
            self._second = self._send_decode(decode, leg or self._without_kv(prefill, decode))
            try:
                if lease is not None:
                    await self._vet(self._second, decode, lease)
                await self._legs.outcome(self._second, decode)
            except Failure as failure:
                if failure.cause is not Cause.UNREACHABLE:
                    raise
                decode = await self._other_decode(decode, failure)
            else:
                return self._deliver(self._second, decode)
        raise self._too_late(decode)

    async def _vet(self, second: Exchange, decode: Endpoint, lease: Lease) -> None:
        """Wait for the decode leg. Raises a Failure, before the client has any of it, if it read too late."""
        try:
            in_time = await Gate(lease, second, lambda: self.flowing).wait()
        except Exception as error:
            raise classified(error, decode) from None
        finally:
            second.on_done = None
        if not in_time:
            raise self._too_late(decode)

    def _too_late(self, decode: Endpoint) -> Failure:
        if self._lease is not None and not self._lease.has_counters and self.pool.can_fall_back:
            self.context.splittable = False  # Another handoff would take as long, and be as much in doubt.
        return Failure(Cause.LEASE, decode)

    def _end(self, error: BaseException | None) -> None:
        second, lease, decode = self._second, self._lease, self.decode
        if error is not None and lease and decode and second and second.sent and self.holds_kv_lease:
            cache = cache_of(decode.server.url, self._request.body)
            failure = error if isinstance(error, Failure) and error.endpoint is decode else None
            if failure and failure.cause in _MAY_READ_LATE:
                self.pool.spoil(cache)
            elif lease.may_have_ended or not (second.status >= 400 or (failure and failure.status)):
                self.pool.abandoned_leases.watch(lease, cache)
        super()._end(error)

    def _final_answer(self, prefill: Endpoint, answer: Any) -> Json | None:
        try:
            return self._handshake.final_answer(self._request, answer)
        except SHAPE_ERRORS:
            raise Failure(Cause.MALFORMED, prefill) from None

    def _decode_leg(self, prefill: Endpoint, decode: Endpoint, answer: Any) -> Leg | None:
        try:
            return self._handshake.decode_leg(self._request, prefill.peer, decode.peer, answer)
        except SHAPE_ERRORS:
            raise Failure(Cause.MALFORMED, prefill) from None

    def _without_kv(self, prefill: Endpoint, decode: Endpoint) -> Leg:
        if not self._handshake.serves_whole:
            raise Failure(Cause.MALFORMED, prefill)
        self._note_no_handoff()
        return self._handshake.whole_leg(self._request, decode.peer)

    def _end_in_prefill(self, prefill: Endpoint, answer: Json) -> None:
        context = self.context
        self.record.first_token_at, self.record.decode = monotonic(), None
        try:
            if context.stream:
                context.events.begin(context.splice)
                context.events.feed(as_events(answer, self._request.body))
                context.events.close()
            else:
                context.writer.reply(200, context.editor.edit_whole(dumps(answer)))
        except Exception as error:
            raise classified(error, prefill) from None

    async def _other_decode(self, unreachable: Endpoint, failure: Failure) -> Endpoint:
        """No decode has seen the params, so another can have them without a second prefill."""
        context = self.context
        await self.pool.is_dead(unreachable)
        context.avoid_endpoints([unreachable.name])
        barred = context.job.avoid | context.job.excluded
        if all(endpoint.name in barred for endpoint in self._partners_like(unreachable)):
            raise failure
        self.dispatcher.finish(self.placement)
        job = Job(
            context.job.prompt,
            context.job.session,
            context.job.max_output,
            avoid=context.job.avoid,
            group=unreachable.pairing,
            priority=2**31,
            excluded=context.job.excluded,
        )
        try:
            self.placement = await self.dispatcher.place(job, split=False, wait_s=_OTHER_DECODE_WAIT_S)
        except Refusal:
            raise failure from None
        self._watch.let_go(unreachable)
        self.decode = self.pool.endpoints[self.placement.decode or ""]
        self.record.decode = self.decode.name
        self.context.retries.append(failure.cause)
        return self.decode

    def _partners_like(self, decode: Endpoint) -> list[Endpoint]:
        """The usable decode endpoints that can take the same KV."""
        return [each for each in self.pool.usable[Role.DECODE] if each.pairing == decode.pairing]

    def _free_unclaimed_kv(self, first: Exchange) -> None:
        """Prefill keeps the KV until its lease ends, unless a decode tells it not to."""
        prefill, decode = self._pair()
        if self._handshake.lease_s is None or not first.done or verdict(first, prefill) is not None:
            return
        partners = self._partners_like(decode)
        decode = decode if decode in partners or not partners else partners[0]
        with suppress(Failure, Refusal):
            answer, _ = self._read(first, prefill)
            if self._final_answer(prefill, answer) or not (leg := self._decode_leg(prefill, decode, answer)):
                return
            release = self._handshake.release_leg(leg) if partners else None
            self.context.anomalies.append("kv_released" if release else "kv_stranded")
            if release:
                # If it reads the KV, and too late, no other request may find that in decode's cache.
                body = release.body.edited({"cache_salt": self._request.id} if self._lease else {})
                exchange = decode.origin.post(release.path, release.headers, body.parts())
                asyncio.get_running_loop().call_later(_RELEASE_TIMEOUT_S, exchange.abort)
