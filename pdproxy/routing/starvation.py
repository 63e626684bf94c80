"""The jobs that have waited longest go first, within a share of the pool's work.

Short work goes before long work, so under overload a long prompt could be passed for ever. Putting every old
job first would be worse: cold prompts would take the whole pool, the cached conversations would wait until
they were evicted, and nobody would be served in time.
"""

from collections.abc import Iterable
from heapq import nsmallest
from operator import attrgetter

from pdproxy.routing.jobs import Job

STARVED = 60.0
"""A job is starved once it has waited this many TTFT targets, over all its tries."""

SHARE = 0.25
"""The tokens of starved prompts that may go first, for each token of other work."""

_MOST_SAVED_TOKENS = 1_000_000
_MOST_AT_ONCE = 8


class Starvation:
    def __init__(self, target_s: float) -> None:
        self._starved_s = STARVED * target_s
        self._allowance_tokens = 0.0

    def started(self, job: Job, work: int) -> None:
        if not job.starved and self._allowance_tokens < _MOST_SAVED_TOKENS:
            self._allowance_tokens += SHARE * work

    def pick(self, waiting: Iterable[Job], now: float) -> list[Job]:
        """Mark the oldest of these jobs as starved, as far as the share allows, and return those."""
        if self._allowance_tokens < 0:
            return []
        since, picked = now - self._starved_s, []
        old = [job for job in waiting if job.first_try_at < since and not job.starved]
        for job in nsmallest(_MOST_AT_ONCE, old, key=attrgetter("first_try_at")):
            if self._allowance_tokens >= 0:
                self._allowance_tokens -= job.prompt.tokens - (job.warmed[1] if job.warmed else 0)
                job.starved = True
                picked.append(job)
        return picked
