"""The KV that a prefill leg has left for a decode. It outlasts an attempt whose decode cannot be reached."""

from contextlib import suppress
from typing import Any

from msgspec import Struct

from pdproxy.apis.answer import SHAPE_ERRORS, read_answer
from pdproxy.apis.events import EngineError
from pdproxy.engines.base import Leg, Request
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.leases import Lease
from pdproxy.fleet.pool import Pool
from pdproxy.flow.aside import send_aside
from pdproxy.routing.claims import DECODE
from pdproxy.upstream.exchange import Exchange


class Handoff(Struct, eq=False):
    pool: Pool
    request: Request
    prefill: Endpoint
    decode: Endpoint
    """The one that prefill was told of."""
    exchange: Exchange
    """The prefill leg, which may not have answered."""
    lease: Lease | None
    """Set only if decode would read the KV after its lease, without an error."""
    answer: Any = None
    kv_tokens: int | None = None
    usable_until: float = 0.0
    """Set once prefill has answered."""

    def partners(self) -> list[Endpoint]:
        """The usable decode endpoints that can take this KV."""
        return [each for each in self.pool.usable[DECODE] if each.pairing == self.decode.pairing]

    def release(self, anomalies: list[str]) -> None:
        """Prefill keeps the KV until its lease ends, unless a decode tells it not to."""
        partners = self.partners()
        decode = self.decode if self.decode in partners or not partners else partners[0]
        if (unsent := self._unsent_leg(decode)) is None:
            return
        leg = self.pool.handshake.release_leg(unsent) if partners else None
        anomalies.append("kv_released" if leg else "kv_stranded")
        if leg:
            # If it reads the KV, and too late, no other request may find that in decode's cache.
            body = leg.body.edited({"cache_salt": self.request.id} if self.lease else {})
            self.pool.access.tasks.spawn(send_aside(decode, leg._replace(body=body)), "release KV")

    def _unsent_leg(self, decode: Endpoint) -> Leg | None:
        """None if prefill keeps nothing."""
        handshake, request = self.pool.handshake, self.request
        if handshake.lease_s is not None and self.exchange.succeeded:
            with suppress(EngineError, *SHAPE_ERRORS):
                answer, _ = read_answer(request.api, self.exchange.body, undecoded=handshake.undecoded_field)
                if not handshake.final_answer(request, answer):
                    return handshake.decode_leg(request, self.prefill.peer, decode.peer, answer)
        return None
