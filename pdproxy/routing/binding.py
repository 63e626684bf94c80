"""Late binding: which waiting job goes next, and when to look again."""

import math
from collections import OrderedDict
from itertools import islice

from pdproxy.routing.fleet import Fleet
from pdproxy.routing.jobs import Job
from pdproxy.routing.line import Line, Ticket
from pdproxy.routing.planner import Plan, Planner
from pdproxy.routing.pricing import Choice
from pdproxy.routing.settings import RoutingSettings
from pdproxy.routing.tenants import Tenants

# In TTFT targets:
REPRICE = 0.1  # how often a waiting job may change lanes
PATIENCE = 0.02  # how long an endpoint with room is left to another replica's job
OVERLOAD = 4.0  # the wait that marks sustained overload
HOPELESS = 0.8  # the predicted TTFT from which a job then counts as late


class Binder:
    def __init__(self, settings: RoutingSettings, fleet: Fleet) -> None:
        self.fleet = fleet
        self.tenants = Tenants(settings.ttft_target)
        self.line = Line(self.tenants)
        self.planner = Planner(settings, fleet, self.line)
        self.waiting: OrderedDict[Job, None] = OrderedDict()
        """In the order of joining. Each is in a lane, unpriced or stranded."""
        self.wake_at = math.inf
        self._target_s = settings.ttft_target
        self._repriced_at = -math.inf
        self._unpriced: OrderedDict[Job, None] = OrderedDict()
        self._stranded: dict[Job, None] = {}

    def add(self, job: Job) -> None:
        self.remove(job)
        self.waiting[job] = self._unpriced[job] = None
        self.tenants.count(job, 1)

    def remove(self, job: Job) -> None:
        self.line.leave(job)
        if job in self.waiting:
            del self.waiting[job]
            self._unpriced.pop(job, None)
            self._stranded.pop(job, None)
            self.tenants.count(job, -1)

    def fleet_changed(self) -> None:
        self.tenants.endpoints = len(self.fleet.computing) or 1
        for job, ticket in list(self.line.tickets.items()):
            if self.fleet.endpoints.get(ticket.endpoint.name) is not ticket.endpoint:
                self.line.leave(job)
                if not ticket.running:
                    self._unpriced[job] = None
        self._unpriced.update(self._stranded)
        self._stranded.clear()

    def longest_wait_s(self, now: float) -> float:
        return next(iter(self.waiting)).waited_s(now) if self.waiting else 0.0

    def next_plan(self, now: float) -> Plan | None:
        self.wake_at = math.inf
        self.planner.overloaded = self.longest_wait_s(now) > OVERLOAD * self._target_s
        if plan := self._plan_by_price(now) if self.planner.binds_late else self._plan_at_once(now):
            self.remove(plan.job)
        return plan

    def _plan_at_once(self, now: float) -> Plan | None:
        while self._unpriced:
            job, _ = self._unpriced.popitem(last=False)
            if plan := self.planner.plan_simply(job, now):
                return plan
            self._stranded[job] = None
        return None

    def _plan_by_price(self, now: float) -> Plan | None:
        if len(self.waiting) == len(self._unpriced) == 1 and (plan := self._pass_empty_line(now)):
            return plan
        choices: dict[Job, Choice] = {}
        while self._unpriced:
            choices.clear()  # each job that joins a lane changes the prices
            self._price(self._unpriced.popitem(last=False)[0], choices, now)
        if not self.waiting:
            return None
        self._reprice_some(choices, now)
        return self._release(choices, now)

    def _pass_empty_line(self, now: float) -> Plan | None:
        """The usual case: nobody else waits anywhere, so a job whose endpoint has room needs no ticket."""
        if self.line.tickets or self.fleet.mirror.waiting_elsewhere or self.planner.overloaded:
            return None
        (job,) = self.waiting
        if choice := self.planner.choose(job, now):
            best = choice.quotes[0]
            if self.planner.delay_s(best.endpoint, best.work, now) <= 0:
                return self.planner.plan(job, choice, now)
        return None

    def _reprice_some(self, choices: dict[Job, Choice], now: float) -> None:
        """Let jobs change lanes: briskly while an endpoint is idle, else slowly, as it seldom pays then."""
        interval_s = REPRICE * self._target_s
        if self.line.tickets:
            self.wake_at = now + interval_s
        if now < self._repriced_at + interval_s and all(each.load.work for each in self.fleet.computing):
            return
        for ticket in list(islice((each for each in self.line.tickets.values() if not each.running), 2)):
            if ticket.priced_at + interval_s <= now:
                self._repriced_at = now
                self._price(ticket.job, choices, now)

    def _price(self, job: Job, choices: dict[Job, Choice], now: float, *, late: bool = False) -> None:
        """Put a job in the lane of the endpoint that is now its best."""
        ticket = self.line.leave(job)
        if choice := self.planner.choose(job, now):
            choices[job], best = choice, choice.quotes[0]
            self.line.join(job, best.endpoint, best.work, now, late=late or bool(ticket and ticket.late))
        else:
            self._stranded[job] = None

    def _release(self, choices: dict[Job, Choice], now: float) -> Plan | None:
        """The plan for the first job that heads its lane and whose endpoint has room."""
        lanes = set(self.line.lanes)
        while ticket := self._first_due(lanes, now):
            job = ticket.job
            if job not in choices or self._is_hopeless(ticket, now):
                self._price(job, choices, now, late=self._is_hopeless(ticket, now))
                if moved := self.line.tickets.get(job):
                    lanes.add(moved.endpoint.name)
            elif plan := self.planner.plan(job, choices[job], now):
                return plan
            else:
                lanes.remove(ticket.endpoint.name)
        return None

    def _first_due(self, lanes: set[str], now: float) -> Ticket | None:
        """Also drops the lanes that are not due from `lanes`."""
        heads = [self.line.head(name, now) for name in self.line.lanes if name in lanes]
        due = [head for head in heads if not head.running and self._is_due(head, now)]
        lanes.intersection_update(head.endpoint.name for head in due)
        return min(due, key=lambda head: self.line.turn(head, now), default=None)

    def _is_due(self, ticket: Ticket, now: float) -> bool:
        endpoint = ticket.endpoint
        if (delay_s := self.planner.delay_s(endpoint, ticket.work, now)) > 0:
            endpoint.room_since = None
            self.wake_at = min(self.wake_at, now + delay_s + 1e-4 * self._target_s)
            return False
        other = self.fleet.mirror.waiting_elsewhere.get(endpoint.name)
        if other and other.best_rank < self.line.shared_rank(ticket, now):
            # Another replica's job is ahead, but that replica may be stuck: yield only briefly.
            if endpoint.room_since is None:
                endpoint.room_since = now
            if now < (until := endpoint.room_since + PATIENCE * self._target_s):
                self.wake_at = min(self.wake_at, until)
                return False
        return True

    def _is_hopeless(self, ticket: Ticket, now: float) -> bool:
        if not self.planner.overloaded or ticket.late or ticket.job.warmed:
            return False
        needs_s = ticket.endpoint.backlog_s(now) + ticket.work / ticket.endpoint.tokens_per_s
        return ticket.job.waited_s(now) + needs_s > HOPELESS * self._target_s
