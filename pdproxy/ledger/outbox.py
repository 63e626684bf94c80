"""What a replica has changed and not yet told Redis. It all leaves in one call."""

import asyncio
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct

from pdproxy.ledger.wire import Call, Kind, Prompt, Queues, WireClaim
from pdproxy.routing.claims import Booking, Claim, Waiting

MAX_PROMPTS = 1024


class Order(Struct):
    """One request's claims, until Redis has accepted or refused them."""

    claims: Sequence[Claim]
    bookings: Sequence[Booking]
    force: bool
    accepted: asyncio.Future[bool]
    """Done before the verdict if the request went ahead without it, or was cancelled."""

    def stop_waiting(self) -> None:
        if not self.accepted.done():
            self.accepted.set_result(True)


class Outbox:
    def __init__(self) -> None:
        self.orders: list[Order] = []
        self.waiting: Mapping[str, Waiting] = {}
        self._waiting_sent: Mapping[str, Waiting] = {}
        self._deltas: dict[str, tuple[int, int, int]] = {}
        self._forgotten: set[str] = set()
        self._prompts: deque[Prompt] = deque(maxlen=MAX_PROMPTS)

    def add_load(self, endpoint: str, requests: int, tokens: int, work: int) -> None:
        if earlier := self._deltas.pop(endpoint, None):
            requests, tokens, work = requests + earlier[0], tokens + earlier[1], work + earlier[2]
        if requests or tokens or work:
            self._deltas[endpoint] = requests, tokens, work

    def add_prompt(self, prompt: Prompt) -> None:
        self._prompts.append(prompt)

    def forget(self, endpoint: str) -> None:
        self._forgotten.add(endpoint)
        self._prompts = deque((kept for kept in self._prompts if kept.endpoint != endpoint), MAX_PROMPTS)

    def start_over(self) -> None:
        """Assume that Redis holds no load and no queues for this replica."""
        self._deltas.clear()
        self._waiting_sent = {}

    def has_news(self) -> bool:
        return bool(
            self.orders
            or self._deltas
            or self._prompts
            or self._forgotten
            or self.waiting != self._waiting_sent
        )

    def take(self, kind: Kind) -> tuple[Call, list[Order]]:
        orders, self.orders = self.orders, []
        call = Call(
            kind,
            [(endpoint, *delta) for endpoint, delta in self._deltas.items()],
            [([_wire_claim(claim) for claim in order.claims], order.force) for order in orders],
            self._take_queues(),
            list(self._forgotten),
            list(self._prompts),
        )
        self._deltas.clear()
        self._forgotten.clear()
        self._prompts.clear()
        return call, orders

    def _take_queues(self) -> Queues | Literal[False]:
        if self.waiting == self._waiting_sent:
            return False
        self._waiting_sent = self.waiting
        return [(endpoint, *waiting) for endpoint, waiting in self.waiting.items()]


def _wire_claim(claim: Claim) -> WireClaim:
    return claim.role, claim.gauge, claim.candidates, claim.session or "", claim.pinned or ""
