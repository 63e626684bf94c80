"""The ledger of a replica that shares Redis with others.

A booking changes the *mirror*, this replica's copy of the ledger, at once. It is then only *held*, until
Redis accepts or refuses it. That answer is the *verdict*. Every later change waits in the outbox and is sent
as a difference. So Redis's figures plus the outbox always equal this replica's *share*, the load that it has
booked. `session.py` supplies the connection. Without one, this behaves like the ledger in memory.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from pdproxy.ledger.memory import Ledger
from pdproxy.ledger.outbox import Order, Outbox
from pdproxy.ledger.peers import Peers
from pdproxy.ledger.wire import Call, Event, Kind, Prompt, Snapshot, Verdict
from pdproxy.routing.claims import Booking, CachedPrompt, Candidate, Claim, Role, Waiting
from pdproxy.routing.mirror import Mirror

BATCH_S = 0.01
"""How long a change that no request waits for may be delayed, so that it can share a call to Redis."""

RESTORED_PINS = 2048
"""How many of its latest pins a joining replica sends, in case Redis lost or never got them."""

LAST_LOOK_S = 0.003
"""The extra wait before Redis counts as slow. After a stall of this process, timers run before sockets are
read, so the reply may have arrived already."""


@dataclass
class Counters:
    """Totals since the start, over all pools."""

    confirms: int = 0
    refusals: int = 0
    """Confirms after which the replica had to choose again."""
    unconfirmed: int = 0
    """Confirms that went ahead without Redis's verdict."""
    errors: int = 0
    """Connections to Redis that failed or were lost."""


class SharedLedger(Ledger):
    def __init__(self, mirror: Mirror, wait_s: float, counters: Counters) -> None:
        super().__init__(mirror)
        self.replicas = 1
        self.slow = False
        """Redis answers later than `wait_s`, so requests do not wait for it."""
        self.peers = Peers(mirror, lambda: self.clock())
        self._wait_s = wait_s
        self._counters = counters
        self._outbox = Outbox()
        self._held: set[int] = set()
        self._recent_sessions: deque[tuple[Role, str]] = deque(maxlen=RESTORED_PINS)
        self._send: Callable[[Call], None] | None = None
        self._unanswered: deque[tuple[float, list[Order]]] = deque()
        self._due: dict[str, asyncio.Handle] = {}

    # What the flow of a request calls.

    def hold(self, claims: Sequence[Claim]) -> list[Booking]:
        bookings = super().hold(claims)
        for claim, booking in zip(claims, bookings, strict=True):
            self._held.add(booking.id)
            if claim.session:
                self._recent_sessions.append((claim.role, claim.session))
        return bookings

    async def confirm(self, claims: Sequence[Claim], bookings: Sequence[Booking], *, force: bool) -> bool:
        if not all(booking.id in self._held for booking in bookings):
            claims = [
                claim for claim, booking in zip(claims, bookings, strict=True) if booking.id in self._held
            ]
            bookings = [booking for booking in bookings if booking.id in self._held]
        if not bookings:
            return True
        self._counters.confirms += 1
        order = Order(claims, bookings, force, asyncio.get_running_loop().create_future())
        if self._send is None:
            self._go_ahead(order)
            self._share(bookings)
            return True
        if self.slow:  # The request does not wait, but Redis must still get its session pins.
            order.claims = [replace(claim, candidates=claim.candidates[:1]) for claim in claims]
            order.force = True
            self._go_ahead(order)
        self._outbox.orders.append(order)
        self._once("flush", self._send_news)
        return await order.accepted

    def update(self, booking: Booking, tokens: int, work: int) -> None:
        if booking.id in self.bookings and booking.id not in self._held:
            self._outbox.add_load(booking.endpoint, 0, tokens - booking.tokens, work - booking.work)
            if work != booking.work:  # Decode progress alone waits for the next heartbeat.
                self._flush(urgent=True)
        super().update(booking, tokens, work)

    def release(self, booking: Booking) -> None:
        if booking.id in self._held:
            self._held.remove(booking.id)
        elif booking.id in self.bookings:
            self._outbox.add_load(booking.endpoint, -1, -booking.tokens, -booking.work)
            self._flush(urgent=booking.work > 0)
        super().release(booking)

    def remember(self, prompt: CachedPrompt) -> None:
        known_blocks = self.mirror.index.add(prompt, self.clock())
        if prompt.chain:
            self._outbox.add_prompt(Prompt.of(prompt, known_blocks))
            self._flush(urgent=True)

    def forget(self, endpoint: str) -> None:
        super().forget(endpoint)
        self._outbox.forget(endpoint)
        self._flush(urgent=False)

    def end_session(self, endpoint: str, session: str) -> None:
        super().end_session(endpoint, session)
        self._outbox.add_prompt(Prompt(endpoint, "", 0, "", "", session))
        self._flush(urgent=True)

    def announce(self, waiting: Mapping[str, Waiting]) -> None:
        if waiting != self._outbox.waiting:
            self._outbox.waiting = dict(waiting)
            self._flush(urgent=False)

    def work_elsewhere(self, endpoint: str) -> int:
        return self.peers.work(endpoint)

    # What the owner of the Redis connection calls.

    def joining_call(self) -> Call:
        """This replica's whole share, to replace whatever Redis has for it."""
        self._outbox.start_over()
        for booking in self.bookings.values():
            if booking.id not in self._held:
                self._outbox.add_load(booking.endpoint, 1, booking.tokens, booking.work)
        call, _ = self._outbox.take("join")
        for role, session in set(self._recent_sessions):
            if endpoint := self.mirror.pins.get(role, session):
                call.pins.append((role, session, endpoint))
        return call

    def attach(self, snapshot: Snapshot, send: Callable[[Call], None]) -> None:
        self._send, self.replicas, self.slow = send, snapshot.replicas, False
        self.peers.replace(snapshot)
        self._flush(urgent=True)
        self.make_room()

    def detach(self) -> None:
        """Carry on without Redis. Whatever became of the unanswered calls, the next join replaces it."""
        self._send = None
        for order in self._open_orders():
            self._go_ahead(order)
            self._share(order.bookings)
        self._unanswered.clear()
        self._outbox.orders.clear()
        self.peers.doubt()
        self.make_room()

    def leaving_call(self) -> Call:
        self.detach()
        return self._outbox.take("leave")[0]

    def call(self, kind: Kind) -> None:
        """Send the outbox."""
        if self._send is not None:
            if batch := self._due.pop("batch", None):
                batch.cancel()
            call, orders = self._outbox.take(kind)
            self._unanswered.append((self.clock(), orders))
            self._send(call)
            self._once("deadline", self._check_deadline, self._wait_s)

    def answered(self, verdicts: Sequence[Verdict]) -> None:
        sent_at, orders = self._unanswered[0]
        for order, verdict in zip(orders, verdicts, strict=True):
            self._apply_verdict(order, *verdict)
        self._unanswered.popleft()
        self.peers.trust()
        if self.slow and self.clock() - sent_at < self._wait_s:
            self.slow = False

    def hear(self, event: Event) -> None:
        """Take another replica's changes into the mirror."""
        self.replicas = event.replicas
        fell = self.peers.add_loads(event.deltas)
        for replica in event.gone:
            self.peers.set_queues(replica, [])
        if isinstance(event.queues, list):
            self.peers.set_queues(event.sender, event.queues)
        for role, session, endpoint in event.pins:
            self.mirror.pins.set(Role(role), session, endpoint)
        for endpoint in event.forgotten:
            super().forget(endpoint)
        for prompt in event.prompts:
            if prompt.tokens:
                super().remember(prompt.cached())
            else:
                super().end_session(prompt.endpoint, prompt.session)
        if fell or event.gone or event.queues is not False:
            self.make_room()

    def make_room(self) -> None:
        self._once("room", self.on_room)

    # Verdicts.

    def _apply_verdict(self, order: Order, picks: list[int], pins: list[str]) -> None:
        awaited = not order.accepted.done()
        for claim, pin in zip(order.claims, pins, strict=True):
            if awaited or pin:
                self._restore_pin(claim, pin or claim.pinned)
        if awaited and not picks:
            self._counters.refusals += 1
            order.accepted.set_result(False)
            return
        # Undo what Redis booked, and share what is true now. Usually the two cancel out in the outbox.
        for claim, booking, pick in zip(order.claims, order.bookings, picks, strict=False):
            booked = claim.candidates[pick - 1]
            self._outbox.add_load(booked.endpoint, -1, -booked.tokens, -booked.work)
            if awaited and pick > 1:
                self._move(booking, booked)
        self._share(order.bookings)
        order.stop_waiting()
        if self._outbox.has_news():
            self._flush(urgent=False)

    def _restore_pin(self, claim: Claim, endpoint: str | None) -> None:
        """Replace the pin that `hold` guessed, or the next choice would take the guess for a fact."""
        if claim.session and endpoint:
            self.mirror.pins.set(claim.role, claim.session, endpoint)
        elif claim.session:
            self.mirror.pins.discard(claim.role, claim.session)

    def _move(self, booking: Booking, to: Candidate) -> None:
        if booking.id in self._held:
            self._count(booking, -1)
            booking.endpoint, booking.tokens, booking.work = to.endpoint, to.tokens, to.work
            self._count(booking, 1)
            self.make_room()

    def _share(self, bookings: Sequence[Booking]) -> None:
        for booking in bookings:
            if booking.id in self._held:
                self._held.remove(booking.id)
                self._outbox.add_load(booking.endpoint, 1, booking.tokens, booking.work)

    def _go_ahead(self, order: Order) -> None:
        if not order.accepted.done():
            self._counters.unconfirmed += 1
            order.stop_waiting()

    # Timing.

    def _flush(self, *, urgent: bool) -> None:
        if self._send is None:
            return
        if urgent and self.replicas > 1:
            self._once("flush", self._send_news)
        else:
            self._once("batch", self._send_news, BATCH_S)

    def _send_news(self) -> None:
        if self._outbox.has_news():
            self.call("change")

    def _check_deadline(self, last_look: bool = False) -> None:
        if self.slow or not self._unanswered:
            return
        left_s = self._unanswered[0][0] + self._wait_s - self.clock()
        if left_s > 0:
            self._once("deadline", self._check_deadline, left_s)
        elif not last_look:
            self._once("deadline", lambda: self._check_deadline(last_look=True), LAST_LOOK_S)
        else:
            self.slow = True
            for order in self._open_orders():
                self._go_ahead(order)
            self.peers.doubt()
            self.make_room()

    def _open_orders(self) -> list[Order]:
        return [order for _, orders in self._unanswered for order in orders] + self._outbox.orders

    def _once(self, name: str, action: Callable[[], None], delay_s: float = 0.0) -> None:
        """Schedule the action, unless one of this name is scheduled already."""
        if name not in self._due:
            self._due[name] = asyncio.get_running_loop().call_later(delay_s, self._run, name, action)

    def _run(self, name: str, action: Callable[[], None]) -> None:
        del self._due[name]
        action()
