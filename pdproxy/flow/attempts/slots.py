"""Prefill, save, restore and decode, each in a slot that no other request is given meanwhile.

The prefill slot is always booked first, so two requests cannot wait for each other.
"""

from time import monotonic
from typing import Any

from pdproxy.apis.errors import Refusal
from pdproxy.apis.rawjson import loads
from pdproxy.engines.base import Leg, Peer, SlotHandshake
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.flow.attempts.generation import GenerationAttempt
from pdproxy.flow.failure import Cause, Failure
from pdproxy.routing.claims import Booking


class BySlots(GenerationAttempt):
    _handshake: SlotHandshake
    _bookings: dict[Endpoint, Booking]

    async def _carry_out(self) -> None:
        prefill, decode = self.prefill, self.decode
        assert decode is not None
        self._bookings = {}
        try:
            if prefill is None:
                leg = self._handshake.whole_leg(self._request, await self._book(decode))
            else:
                leg = await self._hand_over(prefill, decode)
            await self._answer(decode, leg)
        finally:
            for endpoint in list(self._bookings):
                self._release(endpoint)

    async def _hand_over(self, prefill: Endpoint, decode: Endpoint) -> Leg:
        handshake, request = self._handshake, self._request
        source = await self._book(prefill)
        self.record.began_at = monotonic()
        first = await self._legs.call(prefill, handshake.prefill_leg(request, source, decode.peer))
        answer = self._take_prefill(first, prefill)

        target = await self._book(decode)
        saved = await self._ask(prefill, handshake.save_leg(source, target))
        self._release(prefill)
        self._watch.let_go(prefill)
        restored = saved and await self._ask(decode, handshake.restore_leg(source, target))
        if handshake.is_intact(saved, restored) and (
            leg := handshake.decode_leg(request, source, target, answer)
        ):
            return leg
        self._note_no_handoff()
        return handshake.whole_leg(handshake.uncached(request) if restored else request, target)

    async def _ask(self, endpoint: Endpoint, leg: Leg) -> Any:
        """None if the engine refuses the call. Decode then computes the prompt itself."""
        try:
            return loads((await self._legs.call(endpoint, leg)).body)
        except Failure as failure:
            if failure.cause is not Cause.ERROR:
                raise
        except (Refusal, ValueError):
            self._legs.check()
        return None

    async def _book(self, endpoint: Endpoint) -> Peer:
        context, began = self.context, monotonic()
        wait_s = context.queue_left_s()
        try:
            slot, self._bookings[endpoint] = await self.dispatcher.slots.book(endpoint, context.job, wait_s)
        finally:
            context.waited(waited_s := monotonic() - began)
            context.job.queued_s += waited_s
        return endpoint.peer._replace(slot=slot)

    def _release(self, endpoint: Endpoint) -> None:
        self.dispatcher.slots.release(endpoint, self._bookings.pop(endpoint))
