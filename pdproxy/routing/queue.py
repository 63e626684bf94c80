"""The queue, and its one order.

A job waits in one *line*: an endpoint's line for short work, its line for long work, or the line for a place
on decode. Every line has the same order. A higher priority goes first, then the tenant that has had the least
for its share, then the least remaining work, which gives the least waiting in all. Waiting counts as less
work, so every job reaches the front.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from operator import attrgetter

from msgspec import Struct

from pdproxy.routing import tuning
from pdproxy.routing.claims import Waiting
from pdproxy.routing.jobs import Job

Turn = tuple[int, float, tuple[float, int]]
"""A job's place in the order. Lower goes first."""


class Shares:
    """Start-time fair queueing: each tenant has a clock that its service moves on, divided by its share."""

    def __init__(self) -> None:
        self.waiting = 0
        """The entries in the lines that have these shares."""
        self._served_until: dict[str, float] = {}
        self._now: dict[int, float] = {}
        """For each priority. A tenant that has had nothing waiting starts here, so it saves no credit."""

    def start(self, job: Job) -> float:
        return max(self._now.get(job.priority, 0.0), self._served_until.get(job.tenant, 0.0))

    def charge(self, job: Job, amount: float) -> None:
        """Shares count only while others wait."""
        if self.waiting:
            start = self._now[job.priority] = self.start(job)
            self._served_until[job.tenant] = start + amount / job.share
        elif self._now:
            self._served_until, self._now = {}, {}


class Entry(Struct, eq=False):
    job: Job
    line: "Line"
    tokens: int
    """What it needs: the work that is left or, on decode, its KV."""
    order: tuple[float, int]
    running: bool = False
    """A slice of it is being computed, and the entry keeps the place of the rest."""

    @property
    def turn(self) -> Turn:
        return -self.job.priority, self.line.shares.start(self.job), self.order


_order, _turn = attrgetter("order"), attrgetter("turn")


class Line:
    def __init__(self, name: str, endpoint: str | None, shares: Shares) -> None:
        self.name = name
        """The same on every replica."""
        self.endpoint = endpoint
        """None in a line for decode."""
        self.shares = shares
        self.tenants: dict[tuple[str, int], list[Entry]] = {}
        """The entries in order, by tenant and priority."""
        self.requests = self.tokens = 0
        self.giving_way: tuple[tuple[int, int], float] | None = None
        """The size of the other replicas' line when this one began to leave room to it, and that time."""

    def entry(self, job: Job, tokens: int, work_s: float) -> Entry:
        """The entry that a job would have here."""
        return Entry(job, self, tokens, (work_s + tuning.AGEING * (job.arrived_at or 0.0), job.number))

    def head(self) -> Entry:
        """The line must not be empty."""
        if len(self.tenants) == 1:
            return next(iter(self.tenants.values()))[0]
        return min([entries[0] for entries in self.tenants.values()], key=_turn)

    def lead_s(self, entry: Entry) -> float:
        """How long an entry would have to age to be where the head is now."""
        return (entry.order[0] - self.head().order[0]) / tuning.AGEING

    def is_led_by(self, entry: Entry) -> bool:
        return entry.line is self and self.head() is entry

    def shared_rank(self, entry: Entry, now: float) -> float:
        """An entry's turn as one number, which replicas can compare without a common clock.

        Replicas do not know each other's shares. So a tenant with a backlog goes after those without one.
        """
        job = entry.job
        has_backlog = bool(job.tenant) and len(self.tenants.get((job.tenant, job.priority), ())) > 1
        return -1e7 * job.priority + 1e5 * has_backlog + entry.order[0] - tuning.AGEING * now

    def summary(self, now: float) -> Waiting:
        return Waiting(self.requests, self.tokens, self.shared_rank(self.head(), now))


class Queue:
    def __init__(self) -> None:
        self.entries: OrderedDict[Job, Entry] = OrderedDict()
        """The job whose endpoint was chosen longest ago comes first."""
        self.lines: dict[str, Line] = {}
        """Those that are not empty."""
        self.changed: set[Line] = set()
        """Whoever tells the other replicas empties this set."""

    def join(self, entry: Entry) -> None:
        job, line = entry.job, entry.line
        self.entries[job], self.lines[line.name] = entry, line
        insort(line.tenants.setdefault((job.tenant, job.priority), []), entry, key=_order)
        self._count(entry, 1)

    def leave(self, job: Job) -> Entry | None:
        if not (entry := self.entries.pop(job, None)):
            return None
        line, tenant = entry.line, (job.tenant, job.priority)
        entries = line.tenants[tenant]
        del entries[bisect_left(entries, entry.order, key=_order)]
        if not entries:
            del line.tenants[tenant]
        if not line.tenants:
            del self.lines[line.name]
        self._count(entry, -1)
        return entry

    def _count(self, entry: Entry, sign: int) -> None:
        entry.line.requests += 0 if entry.running else sign
        entry.line.tokens += sign * entry.tokens
        entry.line.shares.waiting += sign
        self.changed.add(entry.line)
