"""The waiting line: for each endpoint, the jobs that mean to be computed there, in order."""

import itertools
import math
from bisect import bisect_left, insort
from collections import OrderedDict
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter

from pdproxy.routing.claims import Waiting
from pdproxy.routing.jobs import Job

AGEING = 0.1
"""Each second of waiting counts as this many seconds less work."""


@dataclass(slots=True, eq=False)
class Ticket:
    job: Job
    endpoint: str
    work: int
    order: tuple[bool, int, float, int]
    """Given up on the target, minus the priority, the rank, and a tie-break."""
    priced_at: float


_order = attrgetter("order")


class Lane:
    """One endpoint's tickets, sorted for each tenant."""

    def __init__(self) -> None:
        self.tenants: dict[str, list[Ticket]] = {}
        self.requests = 0
        self.work = 0
        """These two include the rest of each job that has a slice running here."""


class Line:
    def __init__(self) -> None:
        self.tickets: OrderedDict[Job, Ticket] = OrderedDict()
        """The longest ago priced come first."""
        self.lanes: dict[str, Lane] = {}
        self._numbers = itertools.count()

    def join(self, job: Job, endpoint: str, work: int, work_s: float, now: float, *, late: bool) -> None:
        assert job.arrived_at is not None
        order = (late, -job.priority, work_s + AGEING * job.arrived_at, next(self._numbers))
        ticket = self.tickets[job] = Ticket(job, endpoint, work, order, now)
        self.expect(endpoint, 1, work)
        insort(self.lanes[endpoint].tenants.setdefault(job.tenant, []), ticket, key=_order)

    def leave(self, job: Job) -> Ticket | None:
        ticket = self.tickets.pop(job, None)
        if ticket:
            tenants = self.lanes[ticket.endpoint].tenants
            tickets = tenants[job.tenant]
            del tickets[bisect_left(tickets, ticket.order, key=_order)]
            if not tickets:
                del tenants[job.tenant]
            self.expect(ticket.endpoint, -1, -ticket.work)
        return ticket

    def expect(self, endpoint: str, requests: int, work: int) -> None:
        """Count work that is headed for an endpoint."""
        lane = self.lanes.get(endpoint) or self.lanes.setdefault(endpoint, Lane())
        lane.requests += requests
        lane.work += work
        if not lane.requests:
            del self.lanes[endpoint]

    def head(self, endpoint: str) -> Ticket | None:
        firsts = (tickets[0] for tickets in self.lanes[endpoint].tenants.values())
        return min(firsts, key=_order, default=None)

    def longest_wait_s(self, now: float) -> float:
        return max((job.waited_s(now) for job in islice(self.tickets, 64)), default=0.0)

    def summary(self, now: float) -> dict[str, Waiting]:
        summary = {}
        for endpoint, lane in self.lanes.items():
            head = self.head(endpoint)
            summary[endpoint] = Waiting(lane.requests, lane.work, shared_rank(head, now) if head else LAST)
        return summary


LAST = 1e15


def shared_rank(ticket: Ticket, now: float) -> float:
    """A ticket's order as one number that needs no common clock. It only falls while the ticket waits."""
    late, priority, rank, _ = ticket.order
    return math.fsum((1e12 * late, 1e6 * priority, rank - AGEING * now))
