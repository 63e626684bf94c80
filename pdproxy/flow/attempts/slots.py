"""Sequential legs, with the KV saved from prefill's slot and restored into decode's between them."""

from typing import Any

from pdproxy.apis.errors import Refusal
from pdproxy.apis.rawjson import loads
from pdproxy.engines.base import Leg, SlotHandshake
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.flow.attempts.sequential import Sequential
from pdproxy.flow.failure import Cause, Failure
from pdproxy.flow.slots import HeldSlots


class BySlots(Sequential):
    _handshake: SlotHandshake
    _slots: HeldSlots

    async def _decode_leg(self, prefill: Endpoint, decode: Endpoint, answer: Any) -> Leg | None:
        self.context.progress.handoff = None  # The KV is in a slot that no later attempt holds.
        handshake, source, target = self._handshake, await self._peer(prefill), await self._peer(decode)
        saved = await self._ask(prefill, handshake.save_leg(source, target))
        self._slots.release(prefill)
        self._watch.let_go(prefill)
        restored = saved and await self._ask(decode, handshake.restore_leg(source, target))
        if handshake.is_intact(saved, restored) and (
            leg := handshake.decode_leg(self._request, source, target, answer)
        ):
            return leg
        if restored:
            self._request = handshake.uncached(self._request)
        return None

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
