"""What this replica knows of the fleet's ended requests: its own, and those it has read from Redis."""

from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import chain, islice
from time import monotonic

from msgspec.structs import replace

from pdproxy.flow.pools import Pools
from pdproxy.flow.record import AccessRecord
from pdproxy.observe.misses import Misses, Turn
from pdproxy.observe.redis_record import Stream
from pdproxy.observe.reports import Counts, Request
from pdproxy.observe.search import is_troubled
from pdproxy.observe.sides import side_of
from pdproxy.observe.tally import Tally
from pdproxy.observe.timeline import KEPT_S, Timeline

KEPT_REQUESTS = 10_000
KEPT_TROUBLED = 2000
"""Errors and retries are also kept apart, or a busy fleet would forget them before anybody looked."""
_REQUESTS_KEPT_S = 86_400
_KEPT_COUNTS = 80_000
"""Ten minutes of 64 replicas' counts."""
_KEPT_TURNS = 1000
"""In batches of half a second. Every replica reads them at once."""
_NOT_TRAFFIC = ("/v1/models", "/finish_session", "other")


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
    def __init__(self, pools: Pools, *, has_old_router: bool = False) -> None:
        self.name = ""
        self.latest = Recent("requests", KEPT_REQUESTS)
        self.troubled = Recent("troubled", KEPT_TROUBLED)
        self.timeline = Timeline()
        self.sides = Timeline()
        self.turns: Stream[list[Turn]] = Stream("turns", list[Turn], _KEPT_TURNS, KEPT_S, self._take_turns)
        self._has_old_router = has_old_router
        self._pools = pools
        self._misses = Misses(pools)
        self._counts = Stream("counts", Counts, _KEPT_COUNTS, KEPT_S, self._take_counts)
        self._counting: defaultdict[str, Tally] = defaultdict(Tally)
        self._counting_sides: defaultdict[str, Tally] = defaultdict(Tally)
        self._new_turns: list[Turn] = []
        self._streamed = 0
        self.streams = (self.latest.stream, self.troubled.stream, self._counts, self.turns)

    def observe(self, record: AccessRecord) -> None:
        if turn := self._misses.explain(record):
            self._new_turns.append(turn)
        flow = self._pools.flows.get(record.pool)
        request = self.request_of(record)
        if is_troubled(record):
            self.troubled.add(request)
        if record.route not in _NOT_TRAFFIC:
            self.latest.add(request)
            self._counting[record.pool].count(record)
            if record.group or self._has_old_router or (flow and len(flow.pool.pairings) > 1):
                self._counting_sides[side_of(record.pool, record.group)].count_for_comparison(record)
                for attempt in record.failed_attempts:
                    self._counting_sides[side_of(record.pool, attempt.group)].failed_attempts += 1

    def request_of(self, record: AccessRecord) -> Request:
        """The prompt's fingerprints are left out, since they would show who sent the same text."""
        return Request(self.name, replace(record, prompt=None, outline=None))

    def close_counts(self, streamed: int) -> None:
        """Put the requests that have ended since the last call on the timeline.

        `streamed` is the output of the open streams. Its growth counts now, and is taken back when they end.
        """
        if streamed != self._streamed:
            self._counting[""].output_tokens += streamed - self._streamed
            self._streamed = streamed
        if self._counting:
            counts = Counts(monotonic(), self._counting, self._counting_sides)
            self._counting, self._counting_sides = defaultdict(Tally), defaultdict(Tally)
            self._counts.add(counts)
            self._take_counts(counts, 0.0)
        if self._new_turns:
            self.turns.add(self._new_turns)
            self._new_turns = []

    def _take_counts(self, counts: Counts, clock_s: float) -> None:
        self.timeline.add(counts.at + clock_s, counts.pools)
        self.sides.add(counts.at + clock_s, counts.sides)

    def _take_turns(self, turns: list[Turn], clock_s: float) -> None:
        for turn in turns:
            turn.at += clock_s
            self._misses.learn(turn)
