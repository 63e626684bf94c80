"""When an endpoint has room for more work, and how much of a long prompt it gets at a time.

Work that has been sent can no longer be passed or moved, so an endpoint gets only enough to stay busy.
A long prompt is sent in slices, between which short work passes.
"""

import math

from pdproxy.routing import tuning
from pdproxy.routing.claims import PREFILL
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.jobs import Job, Scheduling
from pdproxy.routing.learning import Learning

_LET_SHORT_WORK_PASS = (Scheduling.INTERLEAVED, Scheduling.SHORTEST_FIRST)
_NEVER_LONG = 256  # So little work is not worth a slice on any engine.
_USUAL_STEP = 1024  # Engines' steps are multiples of this, so a slice that is one too wastes least.
_LONGEST_STEP = 0.8  # In TTFT targets. A slice is less than a step if a full step would take longer.
_NO_SLICES = 60.0  # In TTFT targets: how long an endpoint gets no slices after it has lost one.


class Pacing:
    def __init__(self, learning: Learning) -> None:
        self._learning = learning
        self._settings = settings = learning.settings
        self._target_s = settings.ttft_target
        self._last_arrivals = -math.inf, -math.inf

    def note_arrival(self, now: float) -> None:
        self._last_arrivals = self._last_arrivals[1], now

    def scheduling(self, endpoint: Endpoint) -> Scheduling:
        setting = self._settings.engine_scheduling
        return endpoint.spec.scheduling if setting == "auto" else Scheduling(setting)

    def is_long(self, endpoint: Endpoint, work: int) -> bool:
        return work > _NEVER_LONG and work > tuning.SHORT_SLICES * self.slice_tokens(endpoint)

    def spare_tokens(self, endpoint: Endpoint, now: float, *, is_long: bool) -> float:
        """How much work may be booked first, with the endpoint still having room. Negative: it has none."""
        window = tuning.LOCKSTEP_WINDOW if len(endpoint.ranks) > 1 else tuning.WINDOW
        spare = (window * self._target_s - endpoint.backlog_s(now)) * endpoint.tokens_per_s
        if spare >= 0:
            return spare
        load, passes = endpoint.load, self.scheduling(endpoint) in _LET_SHORT_WORK_PASS
        if load.requests >= (tuning.FEW_REQUESTS_PASSING if passes else tuning.FEW_REQUESTS):
            return spare
        # Behind short work alone a long prompt has the same chance, or a stream of that would starve it.
        return spare if is_long and self.is_long(endpoint, load.work // max(1, load.requests)) else 0.0

    def holds_back(self, endpoint: Endpoint) -> bool:
        """Whether the long work that waits there could start only by evicting other prompts."""
        cache = endpoint.cache
        is_full = cache.tokens + endpoint.waiting(endpoint.long)[1] > cache.capacity_tokens
        return self._settings.admission and is_full and not self._learning.has_store

    def slice_end(self, job: Job, endpoint: Endpoint, cached: int, now: float) -> int | None:
        """How many tokens of a long prompt the next slice covers. None if it is to be sent in full."""
        is_quiet = not job.warmed and now - self._last_arrivals[0] > tuning.QUIET * self._target_s
        if not job.sliceable or not self.can_slice(endpoint, now) or (is_quiet and not endpoint.long.tenants):
            return None
        size = self.slice_tokens(endpoint) * min(tuning.MOST_SLICES, 1 + endpoint.waiting(endpoint.long)[0])
        return cached + size if job.prompt.tokens - cached > tuning.SHORT_SLICES * size else None

    def slice_tokens(self, endpoint: Endpoint) -> int:
        """The size of a slice: a whole number of the engine's steps, if their size is known."""
        per_target = self._target_s * endpoint.tokens_per_s
        size = per_target * (tuning.LOCKSTEP_SLICE if len(endpoint.ranks) > 1 else tuning.SLICE)
        if not endpoint.spec.tokens_per_s:
            size = max(size, tuning.LEAST_SLICE_TOKENS)
        step = self._settings.step_tokens or endpoint.spec.step_tokens
        if not step or step > max(_LONGEST_STEP * per_target, _USUAL_STEP):
            step = _USUAL_STEP
        return max(2 * endpoint.spec.page_tokens, step * max(1, round(size / step)))

    def can_slice(self, endpoint: Endpoint, now: float) -> bool:
        spec = endpoint.spec
        return (
            self._settings.slicing
            and not self._learning.has_store  # Short work could go to any other endpoint.
            and spec.role is PREFILL
            and spec.caches
            and now - endpoint.lost_slice_at > _NO_SLICES * self._target_s
            and self.scheduling(endpoint) is not Scheduling.INTERLEAVED
        )
