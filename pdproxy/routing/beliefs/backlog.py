"""How long the work that is booked on an endpoint will still take.

The ledger gives only the sum of the booked work, over all replicas. Each rise of that sum is taken for a
new request, and each fall for the end of one. If the sum changes and the number of requests does not, the
oldest request has ended and a new one has taken its place.
"""

from collections import deque

from msgspec import Struct

from pdproxy.routing.claims import Load


class Booked(Struct, gc=False):
    """One request, as far as the sums show it."""

    work: int
    tokens: int
    at: float
    ahead_tokens: int
    """The work that was booked when it came."""


class Backlog:
    def __init__(self) -> None:
        self.work = 0
        """The booked work when it was last seen."""
        self.free_at = 0.0
        self.due_at: float | None = None
        """When the endpoint should have finished all that it was sent since it last finished anything."""
        self.added_at = 0.0
        self.done_tokens = 0
        """All the work that has ended so far."""
        self._booked: deque[Booked] = deque()
        self._requests = self._tokens = 0

    def observe(
        self, load: Load, tokens_per_s: float, now: float, *, prompt_ends_seen: bool
    ) -> Booked | None:
        """Returns the request that has ended, if the change is exactly one request's work.

        Without `prompt_ends_seen`, a booking may outlast its prompt, as an unstreamed request's does.
        """
        ended = None
        if prompt_ends_seen and load.requests == self._requests and self._booked:
            self._fall(self._booked[0].work, tokens_per_s, now, prompt_ends_seen)
        if (change := load.work - self.work) > 0:
            self._rise(Booked(change, max(change, load.tokens - self._tokens), now, self.work), tokens_per_s)
        elif change < 0:
            ended = self._fall(-change, tokens_per_s, now, prompt_ends_seen)
        self._requests, self._tokens = load.requests, load.tokens
        return ended

    def _rise(self, new: Booked, tokens_per_s: float) -> None:
        added_s = new.work / tokens_per_s
        self.free_at = (max(new.at, self.free_at) if self._booked else new.at) + added_s
        self.due_at = self.free_at if self.due_at is None else self.due_at + added_s
        self.added_at = new.at
        self.work += new.work
        self._booked.append(new)

    def _fall(self, work: int, tokens_per_s: float, now: float, prompt_ends_seen: bool) -> Booked | None:
        self.work -= work
        self.done_tokens += work
        place, ended = self._take(work)
        all_left = now + self.work / tokens_per_s
        if place == 0 and prompt_ends_seen:
            self.free_at, self.due_at = all_left, all_left if self.work else None
        else:
            # An earlier request is still open. It is not counted again in full, since it may be stalled.
            self.free_at, self.due_at = min(all_left, self.free_at), None
        return ended

    def _take(self, work: int) -> tuple[int, Booked | None]:
        """Remove the oldest request with this much work, and give its place. Else the oldest work goes."""
        booked = self._booked
        for place, each in enumerate(booked):
            if each.work == work:
                del booked[place]
                return place, each
        while booked and work >= booked[0].work:
            work -= booked.popleft().work
        if booked:
            booked[0].work -= work
        return 0, None
