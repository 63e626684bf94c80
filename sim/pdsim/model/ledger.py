"""A model of the shared ledger: one truth, and replicas whose mirrors lag behind it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from pdproxy.ledger.memory import Ledger
from pdproxy.routing.claims import Booking, CachedPrompt, Candidate, Claim, Load, Waiting
from pdproxy.routing.mirror import Mirror
from pdsim.model.clock import Clock


class Truth:
    def __init__(self, clock: Clock, lag_s: float) -> None:
        self.clock = clock
        self.lag_s = lag_s
        self.loads: defaultdict[str, Load] = defaultdict(Load)
        self.replicas: list[LaggingLedger] = []

    def tell_others(self, sender: "LaggingLedger", news: Callable[["LaggingLedger"], object]) -> None:
        def deliver() -> None:
            for replica in self.replicas:
                if replica is not sender:
                    news(replica)

        if len(self.replicas) > 1:
            self.clock.after(self.lag_s, deliver)


class LaggingLedger(Ledger):
    def __init__(self, truth: Truth, clock: Callable[[], float]) -> None:
        super().__init__(Mirror(), clock)
        self._truth = truth
        self._settled: set[int] = set()
        self._waiting: dict[LaggingLedger, Mapping[str, Waiting]] = {}
        truth.replicas.append(self)

    def settle(self, claims: Sequence[Claim], bookings: Sequence[Booking], *, force: bool) -> bool:
        """What `confirm` does in Redis: take each claim's first candidate within its ceiling."""
        chosen = [self._first_fit(claim, force) for claim in claims]
        if None in chosen:
            return False
        for claim, booking, candidate in zip(claims, bookings, chosen, strict=True):
            assert candidate is not None
            self._count(booking, -1)
            booking.endpoint, booking.tokens, booking.work, _ = candidate
            self._count(booking, 1)
            self._settled.add(booking.id)
            self._publish(booking.endpoint, 1, booking.tokens, booking.work)
            if claim.session is not None:
                self._pin(claim, claim.session, booking.endpoint)
        return True

    def _first_fit(self, claim: Claim, force: bool) -> Candidate | None:
        def excess(candidate: Candidate) -> float:
            return float(getattr(self._truth.loads[candidate.endpoint], claim.gauge) - candidate.ceiling)

        fit = next((candidate for candidate in claim.candidates if excess(candidate) <= 0), None)
        return fit or (min(claim.candidates, key=excess) if force else None)

    def _pin(self, claim: Claim, session: str, endpoint: str) -> None:
        self.mirror.pins.set(claim.role, session, endpoint)
        self._truth.tell_others(self, lambda other: other.mirror.pins.set(claim.role, session, endpoint))

    def update(self, booking: Booking, tokens: int, work: int) -> None:
        if booking.id in self._settled:
            self._publish(booking.endpoint, 0, tokens - booking.tokens, work - booking.work)
        super().update(booking, tokens, work)

    def release(self, booking: Booking) -> None:
        if booking.id in self._settled:
            self._settled.remove(booking.id)
            self._publish(booking.endpoint, -1, -booking.tokens, -booking.work)
        super().release(booking)

    def remember(self, prompt: CachedPrompt) -> None:
        super().remember(prompt)
        self._truth.tell_others(self, lambda other: other.mirror.index.add(prompt, other.clock()))

    def announce(self, waiting: Mapping[str, Waiting]) -> None:
        if len(self._truth.replicas) > 1:
            sent = dict(waiting)
            self._truth.tell_others(self, lambda other: other._hear_waiting(self, sent))

    def _hear_waiting(self, sender: "LaggingLedger", waiting: Mapping[str, Waiting]) -> None:
        self.mirror.changed.update(
            name for name, _ in self._waiting.get(sender, {}).items() ^ waiting.items()
        )
        self._waiting[sender] = waiting
        merged = self.mirror.waiting_elsewhere
        merged.clear()
        for announced in self._waiting.values():
            for endpoint, (requests, work, rank) in announced.items():
                so_far = merged.get(endpoint, Waiting(0, 0, rank))
                merged[endpoint] = Waiting(
                    so_far.requests + requests, so_far.work + work, min(so_far.best_rank, rank)
                )
        self.on_room()

    def _publish(self, endpoint: str, requests: int, tokens: int, work: int) -> None:
        def apply(load: Load) -> None:
            load.requests += requests
            load.tokens += tokens
            load.work += work

        def hear(other: LaggingLedger) -> None:
            apply(other.mirror.loads[endpoint])
            other.mirror.changed_elsewhere(endpoint, other.clock())
            if requests < 0 or work < 0:
                other.on_room()

        apply(self._truth.loads[endpoint])
        self._truth.tell_others(self, hear)
