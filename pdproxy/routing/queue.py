"""The queue: for each endpoint, the jobs that are to be computed there, in order."""

import itertools
from bisect import bisect_left, insort
from collections import OrderedDict, deque
from operator import attrgetter

from msgspec import Struct

from pdproxy.routing.claims import Waiting
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.jobs import Job, Placement
from pdproxy.routing.tenants import Tenants

AGEING = 0.1
"""Each second of waiting, over all of a request's tries, counts as this many seconds less work."""

TINY, SHORT, LONG = -2, -1, 0
"""The classes of work, in the order in which they leave. See `pacing` for their sizes."""

Turn = tuple[int, float, bool, int, float]
"""An entry's place among the entries of all tenants. Lower goes first."""


class Entry(Struct, eq=False):
    job: Job
    endpoint: Endpoint
    work: int
    estimated_at: float
    size_class: int = LONG
    """Long work that has been passed for too long is put in a shorter class."""
    late: bool = False
    """Under overload it has missed its target, so it goes after those that can still meet theirs."""
    running: Placement | None = None
    """The slice that is being computed. The entry then only keeps the place of the rest of the prompt."""
    kept_until: float = float("inf")
    """If that slice has ended, when its job loses the place unless it has been submitted again."""
    order: tuple[int, bool, int, float, int] = (0, False, LONG, 0.0, 0)


_order = attrgetter("order")


class EndpointQueue(Struct):
    """One endpoint's entries, sorted for each tenant. The late ones are summed apart."""

    tenants: dict[str, list[Entry]] = {}
    requests: int = 0
    work: int = 0
    late_requests: int = 0
    late_work: int = 0

    def count(self, entry: Entry, sign: int) -> None:
        if entry.late:
            self.late_requests += sign
            self.late_work += sign * entry.work
        else:
            self.requests += sign
            self.work += sign * entry.work


class Queue:
    def __init__(self, tenants: Tenants) -> None:
        self.tenants = tenants
        self.entries: OrderedDict[Job, Entry] = OrderedDict()
        """The entry with the oldest estimate comes first."""
        self.by_endpoint: dict[str, EndpointQueue] = {}
        self.changed: set[str] = set()
        """The endpoints whose queue has changed. Whoever acts on that empties the set."""
        self.emptied: deque[str] = deque(maxlen=2)
        """The last endpoints that ran out of work. In a large fleet, a sample could overlook them."""
        self._numbers = itertools.count()

    def rank(self, entry: Entry, before: Entry | None = None) -> Entry:
        """Give an entry its order: by priority, then by its class of work, then the least work first."""
        job = entry.job
        rank_s = entry.work / entry.endpoint.tokens_per_s + AGEING * job.first_try_at
        number = before.order[-1] if before else next(self._numbers)
        entry.order = (-job.priority, entry.late, entry.size_class, rank_s, number)
        return entry

    def join(self, entry: Entry) -> None:
        job, name = entry.job, entry.endpoint.name
        self.entries[job] = entry
        queue = self.by_endpoint.get(name) or self.by_endpoint.setdefault(name, EndpointQueue())
        insort(queue.tenants.setdefault(job.tenant, []), entry, key=_order)
        queue.count(entry, 1)
        self.changed.add(name)

    def leave(self, job: Job) -> Entry | None:
        if not (entry := self.entries.pop(job, None)):
            return None
        name = entry.endpoint.name
        queue = self.by_endpoint[name]
        queue.count(entry, -1)
        entries = queue.tenants[job.tenant]
        del entries[bisect_left(entries, entry.order, key=_order)]
        if not entries:
            del queue.tenants[job.tenant]
        if not queue.tenants:
            del self.by_endpoint[name]
        self.changed.add(name)
        return entry

    def turn(self, entry: Entry, now: float) -> Turn:
        priority, late, size_class, rank_s, _ = entry.order
        return priority, self.tenants.debt(entry.job, now), late, size_class, rank_s

    def head(self, endpoint: str, now: float) -> Entry:
        firsts = [entries[0] for entries in self.by_endpoint[endpoint].tenants.values()]
        return firsts[0] if len(firsts) == 1 else min(firsts, key=lambda entry: self.turn(entry, now))

    def shared_rank(self, entry: Entry, now: float) -> float:
        """An entry's turn as one number, which replicas can compare without a common clock."""
        priority, debt, late, size_class, rank_s = self.turn(entry, now)
        return 1e7 * priority + 1e6 * (debt > 0) + 1e5 * late + 1e3 * size_class + rank_s - AGEING * now

    def summary(self, endpoint: str, now: float) -> Waiting:
        queue = self.by_endpoint[endpoint]
        return Waiting(queue.requests, queue.work, self.shared_rank(self.head(endpoint, now), now))
