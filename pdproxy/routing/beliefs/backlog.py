"""How long the work that is booked on an endpoint will still take.

The ledger gives only the sum of the booked work, over all replicas. Each rise of that sum is taken for a
new request, and each fall for the end of one. If the sum changes and the number of requests does not, the
oldest request has ended and a new one has taken its place.
"""

from collections import deque

from pdproxy.routing.claims import Load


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
        self._requests: deque[int] = deque()
        self._booked_requests = 0

    def observe(self, load: Load, tokens_per_s: float, now: float, *, prompt_ends_seen: bool) -> None:
        """Without `prompt_ends_seen`, a booking may outlast its prompt, as an unstreamed request's does."""
        if prompt_ends_seen and load.requests == self._booked_requests and self._requests:
            self._change_to(self.work - self._requests[0], tokens_per_s, now, prompt_ends_seen)
        self._booked_requests = load.requests
        self._change_to(load.work, tokens_per_s, now, prompt_ends_seen)

    def _change_to(self, work: int, tokens_per_s: float, now: float, prompt_ends_seen: bool) -> None:
        change, self.work = work - self.work, work
        if change > 0:
            added_s = change / tokens_per_s
            self.free_at = (max(now, self.free_at) if self._requests else now) + added_s
            self.due_at = self.free_at if self.due_at is None else self.due_at + added_s
            self.added_at = now
            self._requests.append(change)
        elif change < 0:
            self.done_tokens -= change
            all_left = now + work / tokens_per_s
            if self._ended_in_order(-change) and prompt_ends_seen:
                self.free_at, self.due_at = all_left, all_left if work else None
            else:
                # An earlier request is still open. It is not counted again in full, since it may be stalled.
                self.free_at, self.due_at = min(all_left, self.free_at), None

    def _ended_in_order(self, work: int) -> bool:
        requests = self._requests
        if requests and work != requests[0] and work in requests:
            requests.remove(work)
            return False
        while requests and work >= requests[0]:
            work -= requests.popleft()
        if requests:
            requests[0] -= work
        return True
