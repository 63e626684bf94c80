"""What this replica knows of the fleet's ended requests: its own, and those it has read from Redis."""

from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import chain, islice
from time import monotonic

from msgspec.structs import replace

from pdproxy.flow.record import AccessRecord
from pdproxy.observe.redis_record import Stream
from pdproxy.observe.reports import Counts, Request
from pdproxy.observe.search import is_troubled
from pdproxy.observe.tally import Tally
from pdproxy.observe.timeline import KEPT_S, Timeline

KEPT_REQUESTS = 10_000
KEPT_TROUBLED = 2000
"""Errors and retries are also kept apart, or a busy fleet would forget them before anybody looked."""
_REQUESTS_KEPT_S = 86_400
_KEPT_COUNTS = 80_000
"""Ten minutes of 64 replicas' counts."""
_NOT_TRAFFIC = ("/v1/models", "other")


class Recent:
    """The last requests of one kind.

    Other replicas' are read only when somebody looks, and so are kept apart from this one's newer ones.
    """

    def __init__(self, name: str, most: int) -> None:
        self.stream = Stream(name, Request, most, _REQUESTS_KEPT_S, self._take)
        self._own: deque[Request] = deque(maxlen=most)
        self._others: deque[Request] = deque(maxlen=most)

    def __iter__(self) -> Iterator[Request]:
        return chain(self._own, self._others)

    def add(self, request: Request) -> None:
        self._own.append(request)
        self.stream.add(request)

    def newest(self, count: int) -> list[Request]:
        both = chain(islice(reversed(self._own), count), islice(reversed(self._others), count))
        return sorted(both, key=lambda request: request.ended_at, reverse=True)[:count]

    def complete_since(self) -> float | None:
        """Every request that ended after this time is here. None if none has been forgotten."""
        kept = self.newest(self.stream.most)
        return kept[-1].ended_at if len(kept) == self.stream.most else None

    def _take(self, request: Request, clock_s: float) -> None:
        request.clock_s = clock_s
        self._others.append(request)


class Activity:
    def __init__(self) -> None:
        self.name = ""
        self.latest = Recent("requests", KEPT_REQUESTS)
        self.troubled = Recent("troubled", KEPT_TROUBLED)
        self.timeline = Timeline()
        self._counts = Stream("counts", Counts, _KEPT_COUNTS, KEPT_S, self._take_counts)
        self._counting: defaultdict[str, Tally] = defaultdict(Tally)
        self.streams = (self.latest.stream, self.troubled.stream, self._counts)

    def observe(self, record: AccessRecord) -> None:
        request = self.request_of(record)
        if is_troubled(record):
            self.troubled.add(request)
        if record.route not in _NOT_TRAFFIC:
            self.latest.add(request)
            self._counting[record.pool].count(record)

    def request_of(self, record: AccessRecord) -> Request:
        """The prompt's fingerprints are left out, since they would show who sent the same text."""
        return Request(self.name, replace(record, prompt=None))

    def close_counts(self) -> None:
        """Put the requests that have ended since the last call on the timeline."""
        if self._counting:
            counts, self._counting = Counts(monotonic(), self._counting), defaultdict(Tally)
            self._counts.add(counts)
            self._take_counts(counts, 0.0)

    def _take_counts(self, counts: Counts, clock_s: float) -> None:
        self.timeline.add(counts.at + clock_s, counts.pools)
