"""An engine's slots as bookings in the ledger, so that no two requests of any replica share one."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

from pdproxy.apis.errors import busy
from pdproxy.common.repeat import wait_for_event
from pdproxy.engines.base import Peer
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.flow.context import RequestContext
from pdproxy.ledger.memory import Ledger
from pdproxy.routing.claims import Booking, Candidate, Claim
from pdproxy.routing.jobs import Job
from pdproxy.routing.prompts import FINGERPRINT_BYTES

_LOOK_S = 0.02
"""How soon a slot that another replica has freed is noticed."""
_SHORTEST_WAIT_S = 1.0


class _Use(NamedTuple):
    """The last request that this replica gave a slot. The slot's cache holds its prompt."""

    session: str | None
    chain: bytes
    at: float

    def is_continued_by(self, job: Job) -> bool:
        most = len(self.chain) // FINGERPRINT_BYTES * 7 // 8 * FINGERPRINT_BYTES
        same_session = job.session is not None and job.session == self.session
        return same_session or job.prompt.chain.startswith(self.chain[: most or FINGERPRINT_BYTES])


@dataclass
class _SlotQueue:
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    freed: asyncio.Event = field(default_factory=asyncio.Event)
    uses: dict[int, _Use] = field(default_factory=dict)

    def merit(self, slot: int, job: Job) -> tuple[float, ...]:
        """First the slot that holds the most of the prompt, then the one that has been idle the longest."""
        if (use := self.uses.get(slot)) is None:
            return (1,)
        return (2, len(use.chain), use.at) if use.is_continued_by(job) else (0, -use.at)


class Slots:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._queues: defaultdict[str, _SlotQueue] = defaultdict(_SlotQueue)

    async def book(self, endpoint: Endpoint, job: Job, wait_s: float) -> tuple[int, Booking]:
        """Wait for a slot, in order of arrival. The caller must `release` it."""
        queue = self._queues[endpoint.name]
        with suppress(TimeoutError):
            async with asyncio.timeout(max(wait_s, _SHORTEST_WAIT_S)), queue.turn:
                while True:
                    queue.freed.clear()
                    if booked := await self._try(endpoint, job, queue):
                        return booked
                    await wait_for_event(queue.freed, _LOOK_S)
        raise busy(503, "wait_too_long", "The engines are too busy to take this request now.", 5)

    def release(self, endpoint: Endpoint, booking: Booking) -> None:
        self._ledger.release(booking)
        self._queues[endpoint.name].freed.set()

    def forget(self, endpoint: Endpoint) -> None:
        """The endpoint has left the pool."""
        self._queues.pop(endpoint.name, None)

    async def _try(self, endpoint: Endpoint, job: Job, queue: _SlotQueue) -> tuple[int, Booking] | None:
        ledger = self._ledger
        ranked = sorted(
            range(endpoint.facts.slots or 1), key=lambda slot: queue.merit(slot, job), reverse=True
        )
        slots = {f"{endpoint.name}#slot{slot}": slot for slot in ranked}
        free = [Candidate(name, 0, 0, ceiling=0) for name in slots if not ledger.mirror.loads[name].requests]
        if not free:
            return None
        claims = [Claim(endpoint.role, "requests", free)]
        (booking,) = ledger.hold(claims)
        confirmed = False
        try:
            confirmed = await ledger.confirm(claims, [booking], force=False)
        finally:
            if not confirmed:
                ledger.release(booking)
        if not confirmed:
            return None
        slot = slots[booking.endpoint]
        queue.uses[slot] = _Use(job.session, job.prompt.chain, monotonic())
        return slot, booking


class HeldSlots:
    """One attempt's slots. It books prefill's first, so two attempts cannot wait for each other."""

    def __init__(self, slots: Slots, context: RequestContext) -> None:
        self._slots = slots
        self._context = context
        self._held: dict[Endpoint, tuple[int, Booking]] = {}

    async def hold(self, endpoint: Endpoint) -> Peer:
        """The endpoint with the slot that the attempt holds there. The first call waits for one."""
        if endpoint not in self._held:
            with self._context.waiting() as left_s:
                self._held[endpoint] = await self._slots.book(endpoint, self._context.job, left_s)
        return endpoint.peer._replace(slot=self._held[endpoint][0])

    def release(self, endpoint: Endpoint) -> None:
        self._slots.release(endpoint, self._held.pop(endpoint)[1])

    def release_all(self) -> None:
        for endpoint in list(self._held):
            self.release(endpoint)
