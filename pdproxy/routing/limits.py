"""The limits on waiting: how long, how many and how many bytes, and who is refused beyond them."""

import itertools
import math
from collections import Counter
from heapq import heapify, heappop, heappush

from msgspec import Struct

from pdproxy.routing.jobs import Job

_LAST_WAIT = 0.2  # A job that has used up its wait still gets this share of it for each slice or retry.


class Refuse(Struct):
    """The job has left the queue without being served."""

    job: Job
    code: str
    """`line_full` or `wait_too_long`."""
    retry_after_s: int


class _Wait(Struct, gc=False):
    since: float
    limit_s: float
    is_watched: bool = False


class _Group(Struct):
    """The jobs of one tenant at one priority that may be shed, oldest first."""

    share: float
    jobs: dict[Job, None] = {}
    size_bytes: int = 0


class Limits:
    def __init__(self) -> None:
        self.max_requests = self.max_bytes = math.inf
        self.waits: dict[Job, _Wait] = {}
        """Every job that waits."""
        self.by_tenant: Counter[str] = Counter()
        """How many jobs really wait, without the flex ones."""
        self._bytes = 0
        self._deadlines: list[tuple[float, int, Job, _Wait]] = []
        self._numbers = itertools.count()
        self._groups: dict[int, dict[str, _Group]] = {}

    @property
    def next_deadline(self) -> float:
        return self._deadlines[0][0] if self._deadlines else math.inf

    def begin(self, job: Job, now: float, limit_s: float) -> None:
        if job not in self.waits:
            self.waits[job] = _Wait(now, limit_s)
            self._bytes += job.prompt.size_bytes

    def watch(self, job: Job) -> None:
        """Most jobs start at once. Only one that really waits gets a deadline, and can be shed."""
        if (wait := self.waits[job]).is_watched:
            return
        wait.is_watched = True
        self.by_tenant[job.tenant] += not job.flex
        self.limit(job, max(wait.limit_s - job.queued_s, _LAST_WAIT * wait.limit_s))
        if job.reason is None:  # No engine has worked on it.
            tenants = self._groups.setdefault(job.priority, {})
            group = tenants.get(job.tenant) or tenants.setdefault(job.tenant, _Group(job.share))
            group.jobs[job] = None
            group.size_bytes += job.prompt.size_bytes

    def limit(self, job: Job, wait_s: float) -> None:
        """Refuse the job if its present wait lasts this long."""
        wait = self.waits[job]
        if len(self._deadlines) > 4 * len(self.waits) + 64:
            self._deadlines = [each for each in self._deadlines if self.waits.get(each[2]) is each[3]]
            heapify(self._deadlines)
        heappush(self._deadlines, (wait.since + wait_s, next(self._numbers), job, wait))

    def end(self, job: Job, now: float) -> None:
        if not (wait := self.waits.pop(job, None)):
            return
        self._bytes -= job.prompt.size_bytes
        job.queued_s += now - wait.since
        if not self.waits:
            self._deadlines.clear()
        if not wait.is_watched:
            return
        self.by_tenant[job.tenant] -= not job.flex
        tenants = self._groups.get(job.priority)
        if tenants and (group := tenants.get(job.tenant)) and job in group.jobs:
            del group.jobs[job]
            group.size_bytes -= job.prompt.size_bytes
            if not group.jobs:
                del tenants[job.tenant]
            if not tenants:
                del self._groups[job.priority]

    def next_refusal(self, now: float) -> Refuse | None:
        """The caller must end that job's wait."""
        too_large = self._bytes > self.max_bytes
        if self._groups and (too_large or len(self.waits) > self.max_requests):
            return Refuse(self._victim(by_bytes=too_large), "line_full", 1)
        while self.next_deadline <= now:
            _, _, job, wait = heappop(self._deadlines)
            if self.waits.get(job) is wait:
                return Refuse(job, "wait_too_long", 5)
        return None

    def _victim(self, *, by_bytes: bool) -> Job:
        """At the lowest priority, the newest job of the tenant with the most waiting for its share."""

        def excess(group: _Group) -> tuple[float, float]:
            newest = next(reversed(group.jobs))
            return (group.size_bytes if by_bytes else len(group.jobs)) / group.share, newest.arrived_at or 0.0

        return next(reversed(max(self._groups[min(self._groups)].values(), key=excess).jobs))
