"""A job's place in its endpoint's queue: its class of work, and whether it is too late to hurry for."""

from pdproxy.routing.costs import Estimate
from pdproxy.routing.decode import Seats
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.jobs import Job, Placement
from pdproxy.routing.pacing import Pacing
from pdproxy.routing.queue import LONG, SHORT, TINY, Entry, Queue

# These are multiples of `ttft_target`, so 4 is 20 s by default:
OVERLOAD = 4.0  # a wait this long marks sustained overload
HOPELESS = 0.8  # under overload, a job whose predicted TTFT is this long counts as late


class Ranking:
    def __init__(self, queue: Queue, pacing: Pacing, seats: Seats, target_s: float) -> None:
        self._queue = queue
        self._pacing = pacing
        self._seats = seats
        self._target_s = target_s

    def entry(self, job: Job, best: Estimate, now: float, before: Entry | None) -> Entry:
        """`before` is the entry that the job has had until now, if any."""
        entry = Entry(
            job, best.endpoint, best.work, now, self._size_class(job, best.endpoint, best.work, now)
        )
        was_late = before is not None and before.late
        entry.late = not job.starved and (was_late or self._is_hopeless(entry, now))
        return self._queue.rank(entry, before)

    def rest_of(self, running: Placement, endpoint: Endpoint, now: float) -> Entry:
        """The entry that keeps the place of the rest of a prompt while a slice of it is computed."""
        job = running.job
        size_class = TINY if job.starved and not endpoint.lets_short_work_pass else LONG
        rest = job.prompt.tokens - (running.slice_tokens or 0)
        return self._queue.rank(Entry(job, endpoint, rest, now, size_class, running=running))

    def _size_class(self, job: Job, endpoint: Endpoint, work: int, now: float) -> int:
        if job.starved or self._pacing.is_tiny(endpoint, work):
            return TINY
        if self._pacing.is_short(endpoint, work):
            return SHORT
        is_passed_over = now - job.progressed_at > OVERLOAD * self._target_s
        return SHORT if is_passed_over and not endpoint.lets_short_work_pass else LONG

    def _is_hopeless(self, entry: Entry, now: float) -> bool:
        endpoint = entry.endpoint
        if not self._seats.overloaded or entry.job.warmed:
            return False
        needs_s = entry.work / endpoint.tokens_per_s
        if not endpoint.lets_short_work_pass:
            needs_s += endpoint.backlog_s(now)
        return entry.job.waited_s(now) + needs_s > HOPELESS * self._target_s
