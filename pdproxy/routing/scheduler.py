"""One pool's scheduler: events in, commands out. The proxy and the simulator both run it.

After any event, and again at `wake_at`, the driver calls `commands` and carries out what it returns.
"""

import itertools
import math
from collections.abc import Sequence
from heapq import heapify, heappop, heappush

from msgspec import Struct

from pdproxy.routing.jobs import Job, Placement, Spec
from pdproxy.routing.router import Ledger, Router
from pdproxy.routing.settings import RoutingSettings
from pdproxy.routing.shedding import Shedding

ADMISSION_WAIT_S = 240.0
"""Agents give a streamed request five minutes or more, and every refusal uses up one of their retries."""

_REJECTIONS_BEFORE_FORCING = 7
_STARTS_PER_CALL = 8
_CHOICES_PER_START = 8
_COMMANDS_PER_CALL = 64
_LAST_WAIT = 0.2  # a job that has used up its wait still gets this share of it for each slice or retry


class QueueLimits(Struct, frozen=True):
    max_requests: float = math.inf
    max_bytes: float = math.inf
    admission_wait_s: float = ADMISSION_WAIT_S
    """It applies unless the routing settings have their own."""


class Start(Struct, gc=False):
    """Confirm the placement with the ledger. Then report `confirmed` and send it, or report `rejected`."""

    placement: Placement
    force: bool
    """The ledger has rejected this job too often, and must now book it whatever the load."""


class Refuse(Struct):
    """The job has left the queue without being served."""

    job: Job
    code: str
    """`line_full` or `wait_too_long`."""
    retry_after_s: int
    for_cache_room: bool = False
    """Admission held it."""


Command = Start | Refuse


class _Wait(Struct, gc=False):
    since: float
    limit_s: float
    size_bytes: int
    is_registered: bool = False


class Scheduler:
    def __init__(self, settings: RoutingSettings, ledger: Ledger, limits: QueueLimits | None = None) -> None:
        self.router = router = Router(settings, ledger)
        self.prefilled = router.prefilled
        self.decoded = router.decoded
        self.wake_at = math.inf
        """When `commands` should be called if no event comes first. It may be now: there is more to do."""
        self._limits = limits or QueueLimits()
        self._admission_wait_s = settings.admission_wait_s or self._limits.admission_wait_s
        self._waits: dict[Job, _Wait] = {}
        self._queued_bytes = 0
        self._new: list[Job] = []
        self._deadlines: list[tuple[float, int, Job, _Wait]] = []
        self._numbers = itertools.count()
        self._shedding = Shedding()
        self._unconfirmed: dict[Job, tuple[int, float]] = {}
        """How often the ledger has rejected each job in a row, and the job's limit on waiting."""

    # Events. `prefilled` and `decoded` are the router's.

    def set_endpoints(self, specs: Sequence[Spec], now: float) -> None:
        self.router.set_endpoints(specs, now)

    def submit(self, job: Job, now: float, wait_s: float) -> None:
        """A job needs endpoints. It may wait `wait_s` in all, over its slices and attempts."""
        if job not in self._waits:
            self._waits[job] = _Wait(now, wait_s, job.prompt.size_bytes)
            self._queued_bytes += job.prompt.size_bytes
            self._new.append(job)
        self.router.submit(job, now)

    def withdraw(self, job: Job, now: float) -> None:
        """The job's client has gone, or it is refused. If it was waiting, it keeps its place."""
        if job in self._waits:
            self.router.places.keep(job, now)
        self._end_wait(job, now)
        self._unconfirmed.pop(job, None)
        self.router.withdraw(job)

    def confirmed(self, placement: Placement) -> None:
        self._unconfirmed.pop(placement.job, None)
        self.router.confirmed(placement)

    def rejected(self, placement: Placement, now: float) -> None:
        """Another replica booked first. The job keeps its place, and is placed again."""
        job = placement.job
        rejections, wait_s = self._unconfirmed[job]
        self._unconfirmed[job] = rejections + 1, wait_s
        self.router.retract(placement, now)
        self.submit(job, now, wait_s)

    def finished(
        self,
        placement: Placement,
        now: float,
        *,
        prompt_tokens: int | None = None,
        cached_tokens: int | None = None,
    ) -> None:
        """An attempt has ended, in whatever way. The counts are decode's, given on success."""
        if not placement.done:
            self._unconfirmed.pop(placement.job, None)
            self.router.finished(placement, now, prompt_tokens=prompt_tokens, cached_tokens=cached_tokens)

    # Commands

    def commands(self, now: float) -> list[Command]:
        """What to do now. One call does a bounded amount of work."""
        router = self.router
        commands: list[Command] = []
        if router.idle:
            return self._rest(commands)
        while len(commands) < _STARTS_PER_CALL:
            if not (placement := router.next_placement(now, max_choices=_CHOICES_PER_START)):
                break
            job = placement.job
            rejections = self._unconfirmed[job][0] if job in self._unconfirmed else 0
            self._unconfirmed[job] = rejections, self._waits[job].limit_s
            self._end_wait(job, now)
            commands.append(Start(placement, rejections >= _REJECTIONS_BEFORE_FORCING))
            if router.idle:
                return self._rest(commands)
        starts = len(commands)
        self._register_new()
        while len(commands) < _COMMANDS_PER_CALL and (refusal := self._shed() or self._expired(now)):
            self.withdraw(refusal.job, now)
            commands.append(refusal)
        if starts == _STARTS_PER_CALL or len(commands) > starts:
            self.wake_at = now
        else:
            wake_at = router.wake_at()
            deadline = self._deadlines[0][0] if self._deadlines and self._waits else math.inf
            self.wake_at = deadline if wake_at is None else min(wake_at, deadline)
        return commands

    def _rest(self, commands: list[Command]) -> list[Command]:
        """Nothing waits any more."""
        self.wake_at = math.inf
        self._deadlines.clear()
        self._new.clear()
        return commands

    def _register_new(self) -> None:
        """Most jobs start at once, so only those that really wait get a deadline and can be shed."""
        for job in self._new:
            if (wait := self._waits.get(job)) and not wait.is_registered:
                wait.is_registered = True
                heappush(self._deadlines, (self._deadline(job, wait), next(self._numbers), job, wait))
                if job.reason is None and job not in self._unconfirmed and job.arrived_at == wait.since:
                    self._shedding.add(job)
        self._new.clear()
        if len(self._deadlines) > 2 * len(self._waits) + 64:
            self._deadlines = [each for each in self._deadlines if self._waits.get(each[2]) is each[3]]
            heapify(self._deadlines)

    def _deadline(self, job: Job, wait: _Wait) -> float:
        if job in self.router.admission:
            return wait.since + self._admission_wait_s
        left_s = max(wait.limit_s - job.queued_s, _LAST_WAIT * wait.limit_s)
        return max(wait.since, job.admitted_at or wait.since) + left_s

    def _expired(self, now: float) -> Refuse | None:
        while self._deadlines and self._deadlines[0][0] <= now:
            _, number, job, wait = heappop(self._deadlines)
            if self._waits.get(job) is not wait:
                continue
            if (deadline := self._deadline(job, wait)) <= now:
                return Refuse(job, "wait_too_long", 5, for_cache_room=job in self.router.admission)
            heappush(self._deadlines, (deadline, number, job, wait))
        return None

    def _shed(self) -> Refuse | None:
        too_large = self._queued_bytes > self._limits.max_bytes
        if not (too_large or len(self._waits) > self._limits.max_requests):
            return None
        job = self._shedding.victim(by_bytes=too_large)
        return Refuse(job, "line_full", 1, for_cache_room=job in self.router.admission) if job else None

    def _end_wait(self, job: Job, now: float) -> None:
        if wait := self._waits.pop(job, None):
            self._queued_bytes -= wait.size_bytes
            job.queued_s += now - max(wait.since, job.admitted_at or wait.since)
            if wait.is_registered:
                self._shedding.remove(job)
