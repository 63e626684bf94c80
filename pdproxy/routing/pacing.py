"""When an endpoint has room for more work, and how much of a long prompt it gets at a time.

Most engines compute prompts in arrival order, so work that has been sent can no longer be passed or moved.
Long work therefore leaves the proxy just in time, and in slices. An engine that lets short prompts pass
gets short work at once. If it does so by serving the shortest first, long prompts are still sliced: it lets
past only what fits into one step, so a turn of a few steps would wait for the whole of a long prompt.
"""

from collections import deque

from pdproxy.routing.claims import PREFILL
from pdproxy.routing.costs import Estimate
from pdproxy.routing.decode import Seats
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.jobs import Job, Scheduling, Slicing
from pdproxy.routing.learning import Learning

# These are multiples of `ttft_target`, so 0.25 is 1.25 s by default:
SHORT = 0.25  # work up to this long is short, on an engine that serves in arrival order
SHORT_PASSING = 1.0  # work up to this long is short, on an engine that lets short work pass
WINDOW = 0.6  # short work is sent while the endpoint would finish it within this time
LEAD = 0.03  # how early long work leaves, so that it is tokenized before the endpoint is free
LOCKSTEP_LEAD = 0.25  # how much earlier it leaves for ranks that step together
SLICE_LEAD = 0.1  # how early a slice leaves, since it may queue behind the short work that has passed it
SLICE = 0.15  # the work in one slice
LOCKSTEP_SLICE = 0.6  # the work in one slice in lockstep, where each slice first waits for a step to end
LONGEST_STEP = 0.6  # a slice is less than one step if a full step would take longer than this
SLICE_FROM = 0.5  # less work than this could meet the target, which the gaps between slices would spoil

BATCH_TOKENS = 8192  # this much may always be in flight, so that engines can fill a batch
BUSY = 0.05  # a prompt is sliced if at least this many other requests are expected while it is computed
_TIED_SHARE = 0.15  # with less reuse than this, few requests need any one endpoint
_SHORTEST_SLICE = 1024  # unless the engine's step is known to be shorter
_BLOCK_TOKENS = 256  # engines cache only whole blocks, which are seldom larger than this

# An engine that lets short work pass gets work at once until it has this many requests. With more, even
# short work would wait there, out of reach of priorities. The first figure is for tiny work.
_MOST_IN_FLIGHT = {Scheduling.INTERLEAVED: (16, 5), Scheduling.SHORTEST_FIRST: (256, 32)}
# Under overload, an interleaving engine's prompts in flight are also limited to a share of its GPU cache,
# because a prompt that does not fit waits there in arrival order. Long work leaves room for the rest.
_KV_SHARE_TINY, _KV_SHARE_SHORT, _KV_SHARE_LONG = 1.3, 1.0, 0.6


class Pacing:
    def __init__(self, learning: Learning, seats: Seats) -> None:
        self._seats = seats
        self._settings = settings = learning.settings
        self._reuse = learning.reuse
        self._target_s = settings.ttft_target
        self._fleet = learning.fleet
        self._arrivals: deque[float] = deque(maxlen=16)

    def note_arrival(self, now: float) -> None:
        self._arrivals.append(now)

    def is_short(self, endpoint: Endpoint, work: int) -> bool:
        limit = SHORT_PASSING if endpoint.lets_short_work_pass else SHORT
        return work <= limit * self._target_s * endpoint.tokens_per_s

    def is_tiny(self, endpoint: Endpoint, work: int) -> bool:
        """Whether the engine lets short work pass, and this is short enough to pass nearly all other work."""
        if endpoint.scheduling is Scheduling.SHORTEST_FIRST:
            return work <= (self._step_tokens(endpoint) or _SHORTEST_SLICE)
        return endpoint.lets_short_work_pass and work <= SHORT * self._target_s * endpoint.tokens_per_s

    def delay_s(self, job: Job, endpoint: Endpoint, work: int, now: float) -> float:
        """How long it will be until the endpoint has room for this work. 0 or less means now."""
        load = endpoint.load
        if not load.work or load.work + work <= BATCH_TOKENS:
            return 0.0
        if self._takes_at_once(endpoint, work) and not self._is_short_of_kv(job, endpoint, work):
            return 0.0
        # Waiting for room would hold up the short work behind a starved job, which this engine lets pass.
        if job.starved and endpoint.lets_short_work_pass:
            return 0.0
        if not self.is_short(endpoint, work):
            room_s = (SLICE_LEAD if job.warmed else LEAD) * self._target_s
        else:
            room_s = max(LEAD * self._target_s, WINDOW * self._target_s - work / endpoint.tokens_per_s)
        early_s = 0.0 if job.warmed else max(0.0, endpoint.prefill_speed.latency_s - LEAD * self._target_s)
        if len(endpoint.ranks) > 1 and not job.warmed:  # If it just misses a step, it waits out the next.
            early_s = max(early_s, LOCKSTEP_LEAD * self._target_s)
        return endpoint.backlog_s(now) - room_s - early_s

    def spare_tokens(self, endpoint: Endpoint, work: int, now: float) -> float:
        """How much work another replica may book first, with the endpoint still having room for this."""
        if self._takes_at_once(endpoint, work):
            return float("inf")
        if not self.is_short(endpoint, work):
            return max(0.0, BATCH_TOKENS - endpoint.load.work - work)
        spare_s = WINDOW * self._target_s - endpoint.backlog_s(now)
        return max(0.0, spare_s * endpoint.tokens_per_s - work, BATCH_TOKENS - endpoint.load.work - work)

    def slice_end(self, job: Job, estimate: Estimate, now: float) -> int | None:
        """How many tokens of the prompt the next slice covers. None if the job is to be sent in full."""
        endpoint, left = estimate.endpoint, job.prompt.tokens - estimate.cached
        if not (job.sliceable and left > _BLOCK_TOKENS and self.can_slice(endpoint)):
            return None
        size = self.slice_tokens(endpoint)
        if job.starved and endpoint.lets_short_work_pass:  # Or it would starve again, inside the engine.
            size = min(size, self._step_tokens(endpoint) or size)
        if left < 1.5 * size or not (
            job.warmed or left > SLICE_FROM * self._target_s * endpoint.tokens_per_s
        ):
            return None
        return estimate.cached + size if self._is_busy(estimate, now) else None

    def slice_tokens(self, endpoint: Endpoint) -> int:
        """The size of a slice: a whole number of the engine's steps, if their size is known."""
        size = SLICE * self._target_s * endpoint.tokens_per_s
        step = self._step_tokens(endpoint)
        if len(endpoint.ranks) > 1:
            size *= LOCKSTEP_SLICE / SLICE
        if not step or step > max(LONGEST_STEP * self._target_s * endpoint.tokens_per_s, _SHORTEST_SLICE):
            step, size = _BLOCK_TOKENS, max(size, _SHORTEST_SLICE)
        return max(_BLOCK_TOKENS, step * max(1, round(size / step)))

    def can_slice(self, endpoint: Endpoint) -> bool:
        spec = endpoint.spec
        able = (
            spec.role is PREFILL
            and spec.slicing is not Slicing.NONE
            and spec.caches
            and endpoint.keeps_slices
        )
        return self._settings.slicing and able and endpoint.scheduling is not Scheduling.INTERLEAVED

    def _step_tokens(self, endpoint: Endpoint) -> int | None:
        return self._settings.step_tokens or endpoint.spec.step_tokens

    def _takes_at_once(self, endpoint: Endpoint, work: int) -> bool:
        """Where the shortest goes first, long work would only wait in the engine, so it waits here."""
        if not endpoint.lets_short_work_pass:
            return False
        if endpoint.scheduling is Scheduling.SHORTEST_FIRST and not self.is_short(endpoint, work):
            return False
        for_tiny, for_others = _MOST_IN_FLIGHT[endpoint.scheduling]
        return endpoint.load.requests < (for_tiny if self.is_tiny(endpoint, work) else for_others)

    def _is_short_of_kv(self, job: Job, endpoint: Endpoint, work: int) -> bool:
        capacity = endpoint.spec.capacity_tokens
        if not (self._seats.overloaded and capacity and endpoint.scheduling is Scheduling.INTERLEAVED):
            return False
        if self.is_tiny(endpoint, work):
            share = _KV_SHARE_TINY
        else:
            share = _KV_SHARE_SHORT if self.is_short(endpoint, work) else _KV_SHARE_LONG
        return endpoint.load.tokens + job.prompt.tokens > share * capacity

    def _is_busy(self, estimate: Estimate, now: float) -> bool:
        """Whether, at the recent rate, other work is likely to want the endpoint before this is done."""
        others, endpoint = len(self._arrivals) - 1, estimate.endpoint
        if others <= 0:
            return False
        if self._reuse.share < _TIED_SHARE:
            # Other work is not tied to this endpoint. In lockstep, slices would only keep every rank slow.
            prefills = self._fleet.by_role[PREFILL]
            if len(endpoint.ranks) > 1 or any(
                not each.load.work and each is not endpoint for each in prefills
            ):
                return False
        work_s = estimate.work / estimate.endpoint.tokens_per_s
        per_endpoint = others / len(self._fleet.by_role[PREFILL])
        return per_endpoint * work_s >= BUSY * (now - self._arrivals[0])
