"""Which waiting job leaves next, and when to look again.

A job passes admission, joins the queue of its cheapest endpoint, and leaves when it heads that queue and
the endpoint has room. Only the queues that an event has touched are looked at, and one call does a bounded
amount of work, so the cost does not grow with the fleet or with the queue.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from heapq import heappop, heappush, nsmallest

from pdproxy.routing.admission import Admission
from pdproxy.routing.choice import Choice, Chooser
from pdproxy.routing.claims import DECODE, PREFILL
from pdproxy.routing.costs import Estimate
from pdproxy.routing.decode import Seats
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.jobs import Job, Placement
from pdproxy.routing.learning import Learning
from pdproxy.routing.pacing import BATCH_TOKENS, Pacing
from pdproxy.routing.places import PlaceKeeper
from pdproxy.routing.planner import Plan, Planner
from pdproxy.routing.queue import Entry, Queue, Turn
from pdproxy.routing.ranking import OVERLOAD, Ranking
from pdproxy.routing.starvation import Starvation
from pdproxy.routing.tenants import Tenants

# These are multiples of `ttft_target`, so 0.1 is 0.5 s by default:
REVIEW = 0.1  # how often waiting jobs are reconsidered, if no event asks for it sooner
PATIENCE = 0.02  # how long an endpoint with room is left to another replica's job
PLACE_KEPT = 0.2  # how long after a slice its job keeps its place without being submitted again

_RETRIED_QUEUES = 4  # how many queues that wait for a decode endpoint are retried when one may have room


class Releaser:
    def __init__(self, learning: Learning, keep_place: Callable[[str, float | None], None]) -> None:
        settings, self._fleet = learning.settings, learning.fleet
        self._learning = learning
        self._mirror = self._fleet.mirror
        self._target_s = settings.ttft_target
        self._places_at_once = settings.prefill_policy != "kv_aware"
        self.tenants = Tenants(settings.ttft_target)
        self.queue = Queue(self.tenants)
        self.admission = Admission(learning, self.queue)
        self.places = PlaceKeeper(self._mirror.places, keep_place, settings.ttft_target)
        self._seats = Seats(settings.tpot_target)
        self.pacing = Pacing(learning, self._seats)
        self._starvation = Starvation(settings.ttft_target)
        self._ranking = Ranking(self.queue, self.pacing, self._seats, settings.ttft_target)
        self._chooser = Chooser(learning, self.queue, self._seats)
        self._planner = Planner(learning, self._chooser, self.pacing, self._seats)

        self.waiting: OrderedDict[Job, None] = OrderedDict()
        """Every waiting job but those that admission holds, in the order of joining."""
        self.wake_at = math.inf
        self._unannounced: set[str] = set()
        self._unassigned: OrderedDict[Job, None] = OrderedDict()
        self._stranded: dict[Job, None] = {}
        """Jobs that no usable endpoint may serve."""
        self._unchecked: set[str] = set()
        self._due: dict[str, Turn] = {}
        self._without_decode: dict[str, Turn] = {}
        self._alarms: list[tuple[float, str]] = []
        self._alarm_at: dict[str, float] = {}
        self._review_at = -math.inf
        self._reassignments = 0
        self._gained_at = -math.inf
        self._admitting = False
        self._decode_freed = False

    # Events

    def add(self, job: Job, now: float) -> None:
        if job in self.admission.jobs:
            return
        if job.arrived_at is None:
            job.arrived_at, job.first_try_at = now, self.places.first_try_at(job, now)
            self.pacing.note_arrival(now)
        job.first_try_at = job.first_try_at or job.arrived_at  # A helper call has its request's arrival.
        if job.reason is not None:
            job.progressed_at = now
        if job.reason is not None or job in self.waiting:
            self._remove(job)
        self.waiting[job] = self._unassigned[job] = None
        self.tenants.count(job, 1)

    def withdraw(self, job: Job) -> None:
        self.admission.remove(job)
        self._remove(job)

    def fleet_changed(self, gained: bool, now: float) -> None:
        self.tenants.endpoints = len(self._fleet.computing) or 1
        self._unchecked.update(self.queue.by_endpoint)
        self._unassigned.update(self._stranded)
        self._stranded.clear()
        if gained:
            self._reassignments, self._review_at = len(self.queue.entries), -math.inf
            self._gained_at = now

    def load_changed(self, endpoint: Endpoint, now: float) -> None:
        endpoint.observe(now)
        name = endpoint.name
        if name in self.queue.by_endpoint:
            self._unchecked.add(name)
        elif self.queue.entries and not endpoint.load.work and endpoint.spec.role is PREFILL:
            self.queue.emptied.append(name)
            self._reassignments = max(self._reassignments, 1)
        if self._without_decode and endpoint.spec.role is DECODE:
            self._decode_freed = True

    def started(self, placement: Placement, endpoint: Endpoint, now: float) -> None:
        self._starvation.started(placement.job, placement.bookings[0].work)
        if endpoint.name in self.queue.by_endpoint:
            self._unchecked.add(endpoint.name)
        if placement.slice_tokens is not None:
            self.queue.join(self._ranking.rest_of(placement, endpoint, now))

    def slice_ended(self, placement: Placement, now: float) -> None:
        entry = self.queue.entries.get(placement.job)
        if entry is None or entry.running is not placement:
            return
        if placement.prefilled_at is None:
            self.queue.leave(placement.job)
        else:
            entry.kept_until = now + PLACE_KEPT * self._target_s
            self._unchecked.add(entry.endpoint.name)

    def take_changed_queues(self) -> set[str]:
        """The endpoints whose queue has changed since the last call."""
        self._note_changed_queues()
        changed, self._unannounced = self._unannounced, set()
        return changed

    def _note_changed_queues(self) -> None:
        if changed := self.queue.changed:
            self._unannounced |= changed
            self._unchecked |= changed
            changed.clear()

    def _remove(self, job: Job) -> None:
        if self.queue.entries:
            self.queue.leave(job)
        if job in self.waiting:
            del self.waiting[job]
            self._unassigned.pop(job, None)
            self._stranded.pop(job, None)
            self.tenants.count(job, -1)

    # Finding the next job

    def next_plan(self, now: float, max_choices: float) -> Plan | None:
        """After None, `wake_at` says when to ask again. It is `now` if `max_choices` were not enough."""
        self._catch_up(now)
        while (max_choices := max_choices - 1) >= 0:
            if self._unassigned:
                plan = self._assign(self._unassigned.popitem(last=False)[0], now)
            elif name := self._first_due(now):
                plan = self._release(name, now)
            elif self._admitting and (job := self.admission.first()):
                plan = self._assign(job, now)
                self._admitting = job not in self.admission.jobs
            elif stale := self._stale_entry(now):
                plan = self._assign(stale.job, now)
            else:
                waits = self.queue.entries or self.admission
                self.wake_at = min(self._review_at, self._next_alarm()) if waits else math.inf
                return None
            if plan:
                self._remove(plan.job)
                return plan
        self.wake_at = now
        return None

    def _catch_up(self, now: float) -> None:
        """Note what other replicas and the passing of time have changed."""
        while self._mirror.changed:
            if endpoint := self._fleet.endpoints.get(self._mirror.changed.pop()):
                self.load_changed(endpoint, now)
        while self._alarms and self._next_alarm() <= now:
            name = heappop(self._alarms)[1]
            del self._alarm_at[name]
            self._unchecked.add(name)
        if now >= self._review_at:
            self._review_at, self._admitting = now + REVIEW * self._target_s, True
            self._learning.age(now)
            if self.queue.entries:
                self._unassigned.update(dict.fromkeys(self._starvation.pick(self.waiting, now)))
                self._unchecked.update(self.queue.by_endpoint)
                idle = sum([not each.load.work for each in self._fleet.computing])
                self._reassignments = max(self._reassignments, 1 + idle)
        if self._decode_freed:
            self._decode_freed, waiting = False, self._without_decode
            self._unchecked.update(nsmallest(_RETRIED_QUEUES, waiting, key=waiting.__getitem__))
        oldest = next(iter(self.waiting), None)
        waited_s = now - oldest.progressed_at if oldest and oldest.admitted_at is not None else 0.0
        self._seats.overloaded = waited_s > OVERLOAD * self._target_s

    def _assign(self, job: Job, now: float) -> Plan | None:
        """Put a job in the queue of its best endpoint, or plan it at once if nothing stands in its way."""
        before = self.queue.leave(job) if self.queue.entries else None
        match = self._mirror.index.find(job.prompt.chain)
        if job.admitted_at is None and job not in self.admission.jobs:
            self._learning.arrived(job, match, now)
        if self._places_at_once:
            job.admitted_at = job.arrived_at
            if (plan := self._planner.plan_simply(job, match, now)) is None:
                self._stranded[job] = None
            return plan
        choice = self._chooser.choose(job, match, now)
        if job.admitted_at is None and not self._admit(job, choice, now):
            return None
        if choice is None:
            self._stranded[job] = None
            return None
        if self._can_skip_queue(job, choice.estimates[0], now) and (
            plan := self._planner.plan(job, choice, now)
        ):
            return plan
        self.queue.join(self._ranking.entry(job, choice.estimates[0], now, before))
        return None

    def _can_skip_queue(self, job: Job, best: Estimate, now: float) -> bool:
        """The usual case: nobody else waits for this endpoint or for a decode endpoint, and it has room."""
        endpoint = best.endpoint
        if self._due or self._without_decode or endpoint.name in self.queue.by_endpoint:
            return False
        if endpoint.name in self._mirror.waiting_elsewhere:
            return False
        if self._unassigned and best.work > BATCH_TOKENS // 8:  # One of those might deserve to go first.
            return False
        return self.pacing.delay_s(job, endpoint, best.work, now) <= 0

    def _admit(self, job: Job, choice: Choice | None, now: float) -> bool:
        if choice is None:
            self.admission.remove(job)
        elif not self.admission.admits(job, choice, now):
            self._remove(job)
            return False
        job.admitted_at = job.progressed_at = now
        if job not in self.waiting:
            self.waiting[job] = None
            self.tenants.count(job, 1)
        return True

    def _first_due(self, now: float) -> str | None:
        """Of the endpoints that have room for the head of their queue, the one with the best head."""
        queue = self.queue
        self._note_changed_queues()
        while self._unchecked:
            name = self._unchecked.pop()
            self._due.pop(name, None)
            self._without_decode.pop(name, None)
            if name in queue.by_endpoint and self._is_due(head := queue.head(name, now), now):
                self._due[name] = queue.turn(head, now)
        return min(self._due, key=self._due.__getitem__) if self._due else None

    def _release(self, name: str, now: float) -> Plan | None:
        """Choose once more for the head of a queue, and plan it if this endpoint is still its best."""
        turn, entry = self._due.pop(name), self.queue.head(name, now)
        job = entry.job
        self.queue.leave(job)
        if entry.running:  # Its job did not come back after the slice, or its endpoint has gone.
            return None
        if not (choice := self._chooser.choose(job, self._mirror.index.find(job.prompt.chain), now)):
            self._stranded[job] = None
            return None
        if entry.estimated_at == now:  # It has just moved here. Moving on could go round in circles.
            choice.prefer([each for each in choice.estimates if each.endpoint is entry.endpoint])
        fresh = self._ranking.entry(job, choice.estimates[0], now, entry)
        self.queue.join(fresh)
        target = fresh.endpoint.name
        if (
            fresh.late != entry.late
            or self.queue.head(target, now) is not fresh
            or not self._is_due(fresh, now)
        ):
            return None
        if plan := self._planner.plan(job, choice, now):
            self._decode_freed |= bool(self._without_decode)
            return plan
        # It waits for a decode endpoint, so looking at this queue again now would change nothing.
        self.queue.changed.discard(target)
        self._unannounced.add(target)
        self._due.pop(target, None)
        self._without_decode[target] = turn
        return None

    def _is_due(self, entry: Entry, now: float) -> bool:
        endpoint = entry.endpoint
        if self._fleet.endpoints.get(endpoint.name) is not endpoint:
            return True
        if entry.running:
            return self._has_come(entry.kept_until, endpoint, now)
        if (delay_s := self.pacing.delay_s(entry.job, endpoint, entry.work, now)) > 0:
            endpoint.yielding_since = None
            return self._has_come(now + delay_s + 1e-4 * self._target_s, endpoint, now)
        other = self._mirror.waiting_elsewhere.get(endpoint.name)
        if other and other.best_rank < self.queue.shared_rank(entry, now):
            # Another replica's job is ahead, but that replica may be stuck, so give way only briefly.
            if endpoint.yielding_since is None:
                endpoint.yielding_since = now
            return self._has_come(endpoint.yielding_since + PATIENCE * self._target_s, endpoint, now)
        return True

    def _has_come(self, time: float, endpoint: Endpoint, now: float) -> bool:
        """Whether this time has come. If not, the endpoint's queue is looked at again then."""
        if now < time < min(self._review_at, self._alarm_at.get(endpoint.name, math.inf)):
            self._alarm_at[endpoint.name] = time
            heappush(self._alarms, (time, endpoint.name))
        return now >= time

    def _next_alarm(self) -> float:
        alarms = self._alarms
        while alarms and self._alarm_at.get(alarms[0][1]) != alarms[0][0]:
            heappop(alarms)
        return alarms[0][0] if alarms else math.inf

    def _stale_entry(self, now: float) -> Entry | None:
        """The entry that should be the next to look for a better endpoint, if any."""
        if self._reassignments:
            self._reassignments -= 1
            for entry in self.queue.entries.values():
                if not (entry.running or entry.job.warmed):
                    if entry.estimated_at < now and entry.estimated_at <= max(
                        self._gained_at, now - REVIEW * self._target_s
                    ):
                        return entry
                    break
        self._reassignments = 0
        return None
