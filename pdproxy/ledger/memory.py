"""The ledger of a replica without Redis. The mirror, which routing reads, is then the only copy."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence

from pdproxy.routing.claims import Booking, CachedPrompt, Claim, Waiting
from pdproxy.routing.mirror import Mirror


class Ledger:
    """One pool's bookings, pins and cached prompts.

    Every change reaches the mirror before the call returns, so the replica's next choice sees it.
    Only `confirm` may wait.
    """

    def __init__(self, mirror: Mirror, clock: Callable[[], float] = time.monotonic) -> None:
        self.mirror = mirror
        self.clock = clock
        self.on_room: Callable[[], None] = lambda: None
        """Called when another replica's change may let a waiting request go."""
        self.bookings: dict[int, Booking] = {}
        self._ids = itertools.count(1)

    def hold(self, claims: Sequence[Claim]) -> list[Booking]:
        """Book each claim's first candidate."""
        bookings = []
        for claim in claims:
            first = claim.candidates[0]
            booking = Booking(next(self._ids), first.endpoint, first.tokens, first.work)
            self.bookings[booking.id] = booking
            self._count(booking, 1)
            if claim.session is not None:
                self.mirror.pins.set(claim.role, claim.session, booking.endpoint)
            bookings.append(booking)
        return bookings

    async def confirm(self, claims: Sequence[Claim], bookings: Sequence[Booking], *, force: bool) -> bool:
        """Check what `hold` booked against the other replicas' bookings. All of it stands, or none.

        True: the bookings stand, though each may have moved to another of its claim's candidates.
        False: the mirror was behind and is now fresh; release the bookings and choose again.
        With `force` the answer is always True. A cancelled caller still releases the bookings.
        """
        return True

    def update(self, booking: Booking, tokens: int, work: int) -> None:
        if booking.id in self.bookings:
            load = self.mirror.loads[booking.endpoint]
            load.tokens += tokens - booking.tokens
            load.work += work - booking.work
            booking.tokens, booking.work = tokens, work

    def release(self, booking: Booking) -> None:
        """End a booking. Releasing it again does nothing."""
        if self.bookings.pop(booking.id, None) is not None:
            self._count(booking, -1)

    def remember(self, prompt: CachedPrompt) -> None:
        self.mirror.index.add(prompt, self.clock())

    def forget(self, endpoint: str) -> None:
        """Drop what an endpoint was thought to have cached, as after its restart."""
        self.mirror.index.forget(endpoint)

    def end_session(self, endpoint: str, session: str) -> None:
        """What the session has cached there is no longer worth keeping."""
        self.mirror.index.cache(endpoint).end_session(session)
        self.mirror.changed_elsewhere(endpoint, self.clock())
        self.on_room()

    def announce(self, waiting: Mapping[str, Waiting]) -> None:
        """Tell the other replicas what waits here, by line, in place of the last announcement."""

    def work_elsewhere(self, endpoint: str) -> int:
        """The prompt tokens that other replicas have booked on an endpoint."""
        return 0

    def _count(self, booking: Booking, sign: int) -> None:
        load = self.mirror.loads[booking.endpoint]
        load.requests += sign
        load.tokens += sign * booking.tokens
        load.work += sign * booking.work
