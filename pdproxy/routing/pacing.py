"""When an endpoint has room for more work, and how much of a long prompt it gets at a time.

Work that has been sent can no longer be passed or moved, so an endpoint gets only enough to stay busy.
A long prompt is sent in slices, between which short work passes.
"""

import math

from pdproxy.routing import tuning
from pdproxy.routing.claims import DECODE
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

    def work_s(self, endpoint: Endpoint, work: int) -> float:
        """How long it counts as in the queue's order."""
        return min(work / endpoint.tokens_per_s, tuning.LONGEST * self._target_s)

    def is_long(self, endpoint: Endpoint, work: int) -> bool:
        return work > _NEVER_LONG and work > tuning.SHORT_SLICES * self.slice_tokens(endpoint)

    def spare_tokens(self, endpoint: Endpoint, now: float, *, is_long: bool) -> float:
        """How much work may be booked first, with the endpoint still having room. Negative: it has none."""
        window = tuning.LOCKSTEP_WINDOW if len(endpoint.ranks) > 1 else tuning.WINDOW
        spare = (window * self._target_s - endpoint.backlog_s(now)) * endpoint.tokens_per_s
        if spare >= 0:
            return spare
        load, passes = endpoint.load, self.scheduling(endpoint) in _LET_SHORT_WORK_PASS
        if endpoint.prompts >= (tuning.FEW_REQUESTS_PASSING if passes else tuning.FEW_REQUESTS):
            return spare
        # Behind short work alone a long prompt has the same chance, or a stream of that would starve it.
        return spare if is_long and self.is_long(endpoint, load.work // max(1, endpoint.prompts)) else 0.0

    def holds_back(self, endpoint: Endpoint) -> bool:
        """Whether the long work that waits there could start only by evicting other prompts."""
        cache = endpoint.cache
        is_full = cache.tokens + endpoint.waiting(endpoint.long)[1] > cache.capacity_tokens
        return self._settings.admission and is_full and not self._learning.has_store

    def slice_end(self, job: Job, endpoint: Endpoint, cached: int, now: float) -> int | None:
        """How many tokens of a prompt the next slice covers. None if it is to be sent in full."""
        if job.flex:
            size = self._small_slice_tokens(endpoint, tuning.FLEX_SLICE)
        elif not self.is_long(endpoint, job.prompt.tokens - cached) or self._is_alone(job, endpoint, now):
            return None
        else:
            size = self.slice_tokens(endpoint)
            passes = self.scheduling(endpoint) is Scheduling.SHORTEST_FIRST
            if passes and len(endpoint.ranks) > 1 and not endpoint.load.work:
                size *= tuning.PASSED_SLICES
        if job.prompt.tokens - cached <= tuning.SHORT_SLICES * size:
            return None
        return cached + size if job.sliceable and self.can_slice(endpoint, now, flex=job.flex) else None

    def _is_alone(self, job: Job, endpoint: Endpoint, now: float) -> bool:
        """Whether its slices would help nobody, since nothing else is likely to come or to be stalled."""
        is_quiet = now - self._last_arrivals[0] > tuning.QUIET * self._target_s
        return is_quiet and endpoint.computes and not (job.warmed or endpoint.long.tenants)

    def slice_tokens(self, endpoint: Endpoint) -> int:
        """The size of a slice: a whole number of the engine's steps, if their size is known."""
        if not endpoint.computes:
            return self._small_slice_tokens(endpoint, tuning.SMALL_SLICE)
        per_target = self._target_s * endpoint.tokens_per_s
        size = per_target * (tuning.LOCKSTEP_SLICE if len(endpoint.ranks) > 1 else tuning.SLICE)
        if not endpoint.spec.tokens_per_s:
            size = max(size, tuning.LEAST_SLICE_TOKENS)
        step = self._settings.step_tokens or endpoint.spec.step_tokens
        if not step or step > max(_LONGEST_STEP * per_target, _USUAL_STEP):
            step = _USUAL_STEP
        return max(2 * endpoint.spec.page_tokens, step * max(1, round(size / step)))

    def _small_slice_tokens(self, endpoint: Endpoint, targets: float) -> int:
        """Less than a step, since the aim is a short step."""
        size = round(targets * self._target_s * endpoint.tokens_per_s)
        return max(2 * endpoint.spec.page_tokens, size, tuning.LEAST_SMALL_SLICE_TOKENS)

    def can_slice(self, endpoint: Endpoint, now: float, *, flex: bool = False) -> bool:
        spec, has_lost_one = endpoint.spec, now - endpoint.lost_slice_at <= _NO_SLICES * self._target_s
        if has_lost_one or not (self._settings.slicing and spec.caches):
            return False
        if spec.role is DECODE:  # In lockstep, each rank's slices would stall the streams of all.
            return spec.slices_alone and len(endpoint.ranks) == 1 and not endpoint.computes
        if self.scheduling(endpoint) is Scheduling.INTERLEAVED:
            return False
        return flex or not self._learning.has_store  # With a store, short work can go to any other endpoint.
