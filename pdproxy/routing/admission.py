"""Admission control for conversations.

When more conversations are live than the caches hold, each turn evicts a conversation that is about to
return, and nearly every request misses. So once the caches are full of live conversations, new and cold
ones wait their turn, and the others stay warm. Below that limit nothing waits here.
"""

import itertools
import math
from bisect import bisect_left, insort

from pdproxy.routing.choice import Choice
from pdproxy.routing.claims import ADMISSION_QUEUE, Waiting
from pdproxy.routing.costs import Estimate
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.jobs import Job
from pdproxy.routing.learning import Learning
from pdproxy.routing.queue import Queue

# These are multiples of `ttft_target`, so 0.9 is 4.5 s by default:
COLD = 0.9  # a request with less work than this never waits, since it can still meet its target
LONGEST_WAIT = 90.0  # after this long, over all its tries, a conversation is admitted even without room
_FAIR = 1.0  # another replica's conversation goes first if it has waited this much longer

LIVE_GAPS = 2.0
"""A conversation is live until it has been silent for this many mean gaps between turns."""

MIN_REUSE = 0.6
"""With a smaller share of tokens from earlier turns, waiting would protect too little to be worth it."""

_Place = tuple[int, float, int]


class Admission:
    def __init__(self, learning: Learning, queue: Queue) -> None:
        self.tokens = 0
        """The sum of the prompts that wait here."""
        self.held_total = 0
        """The requests that have had to wait here since the start."""
        self._learning = learning
        self._mirror = learning.fleet.mirror
        self._target_s = learning.settings.ttft_target
        self._queue = queue
        self._places: dict[Job, tuple[_Place, int]] = {}
        self._order: list[tuple[_Place, Job]] = []
        self._numbers = itertools.count()
        self.jobs = self._places.keys()
        """A live view of the jobs that it holds. Testing it runs no Python code."""

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, job: Job) -> bool:
        return job in self._places

    def first(self) -> Job | None:
        return self._order[0][1] if self._order else None

    def longest_wait_s(self, now: float) -> float:
        """How long the conversation that is next has waited, over all its tries."""
        return now - self._order[0][0][1] if self._order else 0.0

    def summary(self, now: float) -> Waiting | None:
        if not self._order:
            return None
        priority, since, _ = self._order[0][0]
        return Waiting(len(self), self.tokens, 1e7 * priority + since - now)

    def admits(self, job: Job, choice: Choice, now: float) -> bool:
        """Decide whether a job may join the queue now. If so, `choice` is narrowed to endpoints with room."""
        if job.prompt.tokens <= COLD * self._target_s * choice.estimates[0].endpoint.tokens_per_s:
            self.remove(job)
            return True
        if self._is_cold(job, choice) and now - job.first_try_at < LONGEST_WAIT * self._target_s:
            roomy = [each for each in choice.estimates if self._has_room(job, each, now)]
            if not roomy or self._must_give_way(job, now):
                self._hold(job)
                return False
            choice.prefer(roomy)
        self.remove(job)
        return True

    def remove(self, job: Job) -> None:
        if held := self._places.pop(job, None):
            self.tokens -= held[1]
            del self._order[bisect_left(self._order, held[0], key=lambda each: each[0])]

    def live_tokens(self, endpoint: Endpoint, now: float) -> float:
        """The tokens of the conversations that are expected back on this endpoint."""
        return endpoint.cache.tokens_used_since(now - LIVE_GAPS * (self._learning.reuse.gap_s or 0.0))

    def _is_cold(self, job: Job, choice: Choice) -> bool:
        learning, best = self._learning, choice.estimates[0]
        if best.endpoint.cache.capacity_tokens == math.inf or job.reason is not None:
            return False
        if best.endpoint.spec.role is not learning.fleet.computing[0].spec.role:
            return False
        if not learning.settings.admission or learning.reuse.share < MIN_REUSE or learning.has_store:
            return False
        missing = job.prompt.tokens - max(each.cached for each in choice.estimates)
        return missing > max(job.prompt.tokens / 2, COLD * self._target_s * best.endpoint.tokens_per_s)

    def _has_room(self, job: Job, estimate: Estimate, now: float) -> bool:
        endpoint = estimate.endpoint
        needed = job.prompt.tokens - estimate.cached + endpoint.load.work
        for waiting in (self._queue.by_endpoint, self._mirror.waiting_elsewhere):
            if queued := waiting.get(endpoint.name):
                needed += queued.work
        capacity = endpoint.cache.capacity_tokens
        # Waiting cannot help a prompt that is larger than the cache.
        if endpoint.cache.tokens + needed <= capacity or job.prompt.tokens > capacity:
            return True
        return self.live_tokens(endpoint, now) + needed <= capacity

    def _must_give_way(self, job: Job, now: float) -> bool:
        since = job.first_try_at
        if self._order and self._order[0][1] is not job and self._order[0][0][:2] <= (-job.priority, since):
            return True
        elsewhere = self._mirror.waiting_elsewhere.get(ADMISSION_QUEUE)
        rank = -1e7 * job.priority + since - now
        return elsewhere is not None and elsewhere.best_rank < rank - _FAIR * self._target_s

    def _hold(self, job: Job) -> None:
        if job not in self._places:
            place = (-job.priority, job.first_try_at, next(self._numbers))
            self._places[job] = place, job.prompt.tokens
            self.tokens += job.prompt.tokens
            self.held_total += 1
            insort(self._order, (place, job))
