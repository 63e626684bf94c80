"""The waiting line: for each endpoint, the jobs that mean to be computed there, in order."""

import itertools
from bisect import bisect_left, insort
from collections import OrderedDict
from operator import attrgetter

from msgspec import Struct

from pdproxy.routing.claims import Waiting
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.jobs import Job
from pdproxy.routing.tenants import Tenants

AGEING = 0.1
"""Each second of waiting counts as this many seconds less work."""


class Ticket(Struct, eq=False):
    job: Job
    endpoint: Endpoint
    work: int
    priced_at: float
    rank_s: float
    late: bool
    """Under overload it has missed its target, and lets those go first that still can meet theirs."""
    running: bool
    """It only keeps the place of a job's rest while a slice of that job runs."""
    order: tuple[int, bool, float, int]


_order = attrgetter("order")


class Lane(Struct):
    """One endpoint's tickets, sorted for each tenant. Its sums leave out the late ones."""

    tenants: dict[str, list[Ticket]] = {}
    requests: int = 0
    work: int = 0


class Line:
    def __init__(self, tenants: Tenants) -> None:
        self.tenants = tenants
        self.tickets: OrderedDict[Job, Ticket] = OrderedDict()
        """The longest ago priced come first."""
        self.lanes: dict[str, Lane] = {}
        self._numbers = itertools.count()

    def join(
        self,
        job: Job,
        endpoint: Endpoint,
        work: int,
        now: float,
        *,
        late: bool = False,
        running: bool = False,
    ) -> None:
        rank_s = work / endpoint.tokens_per_s + AGEING * (now - job.waited_s(now))
        order = (-job.priority, late, rank_s, next(self._numbers))
        ticket = self.tickets[job] = Ticket(job, endpoint, work, now, rank_s, late, running, order)
        lane = self.lanes.get(endpoint.name) or self.lanes.setdefault(endpoint.name, Lane())
        insort(lane.tenants.setdefault(job.tenant, []), ticket, key=_order)
        if not late:
            lane.requests += 1
            lane.work += work

    def leave(self, job: Job) -> Ticket | None:
        if not (ticket := self.tickets.pop(job, None)):
            return None
        lane = self.lanes[ticket.endpoint.name]
        if not ticket.late:
            lane.requests -= 1
            lane.work -= ticket.work
        tickets = lane.tenants[job.tenant]
        del tickets[bisect_left(tickets, ticket.order, key=_order)]
        if not tickets:
            del lane.tenants[job.tenant]
        if not lane.tenants:
            del self.lanes[ticket.endpoint.name]
        return ticket

    def turn(self, ticket: Ticket, now: float) -> tuple[int, float, bool, float]:
        """Lower goes first, among tickets of any tenant."""
        return -ticket.job.priority, self.tenants.debt(ticket.job, now), ticket.late, ticket.rank_s

    def head(self, endpoint: str, now: float) -> Ticket:
        firsts = [tickets[0] for tickets in self.lanes[endpoint].tenants.values()]
        return firsts[0] if len(firsts) == 1 else min(firsts, key=lambda ticket: self.turn(ticket, now))

    def shared_rank(self, ticket: Ticket, now: float) -> float:
        """A ticket's turn as one number that needs no common clock. It only falls while the ticket waits."""
        priority, debt, late, rank_s = self.turn(ticket, now)
        return 1e7 * priority + 1e6 * (debt > 0) + 1e5 * late + rank_s - AGEING * now

    def summary(self, now: float) -> dict[str, Waiting]:
        return {
            name: Waiting(lane.requests, lane.work, self.shared_rank(self.head(name, now), now))
            for name, lane in self.lanes.items()
        }
