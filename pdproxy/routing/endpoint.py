"""What a replica learns about one endpoint: its speed, its backlog and the size of its cache."""

import math

from pdproxy.routing.capacity import Capacity
from pdproxy.routing.claims import Role
from pdproxy.routing.jobs import Spec
from pdproxy.routing.mirror import Mirror

_SPEED_MEMORY_TOKENS = 200_000
_SPEED_PRIOR_TOKENS = 2_000


class Speed:
    """Prefill speed, as a running mean in which long prompts count most: overheads hide it in short ones."""

    def __init__(self) -> None:
        self._tokens = 0.0
        self._seconds = 0.0

    def learn(self, tokens: float, seconds: float) -> None:
        keep = _SPEED_MEMORY_TOKENS / (_SPEED_MEMORY_TOKENS + tokens)
        self._tokens = keep * self._tokens + tokens
        self._seconds = keep * self._seconds + seconds

    def tokens_per_s(self, prior: float) -> float:
        return (self._tokens + _SPEED_PRIOR_TOKENS) / (self._seconds + _SPEED_PRIOR_TOKENS / prior)


class Endpoint:
    def __init__(self, spec: Spec, mirror: Mirror, tokens_per_s: float) -> None:
        self.spec = spec
        self.weight = 1.0
        self.name = spec.name
        self.load = mirror.loads[spec.name]
        self.cache = mirror.index.cache(spec.name)
        self.tokens_per_s = tokens_per_s
        self.speed = Speed()
        self.latency_s = 0.0
        """The part of a response time that is not computing, and that requests can spend side by side."""
        self.capacity = Capacity()
        self.tpot_s = 0.0
        """Its recent time per output token; 0 until seen."""
        self.keeps_slices = True
        self.passage = False
        """It decodes the conversations that live on prefill; see `homes`."""
        self.room_since: float | None = None
        self._tpot_requests = 0.0
        self._best_tpot_s = math.inf
        self._seen_work = 0
        self._free_at = self._due_at = 0.0

    def observe(self, now: float) -> None:
        """Note any change of its booked work, by whichever replica, as happening now."""
        work, seen = self.load.work, self._seen_work
        if work > seen:
            added_s = (work - seen) / self.tokens_per_s
            self._free_at = (max(now, self._free_at) if seen else now) + added_s
            self._due_at = (self._due_at if seen else now) + added_s
        elif work < seen:
            all_left = self._due_at = now + work / self.tokens_per_s
            # A whole request that isn't streamed stays booked as work long after its prompt is done.
            self._free_at = all_left if self.spec.role is Role.PREFILL else min(all_left, self._free_at)
        self._seen_work = work

    def backlog_s(self, now: float) -> float:
        """How long its booked work will still take."""
        if self.load.work != self._seen_work:
            self.observe(now)
        return max(0.0, self._free_at - now) if self._seen_work else 0.0

    def overdue_s(self, now: float) -> float:
        """How long ago a prefill endpoint should have finished, as after a surprise miss or when frozen."""
        if not self._seen_work or self.spec.role is Role.DECODE:
            return 0.0
        return max(0.0, now - self._due_at - 2 * self.latency_s)

    def learn_tpot(self, tpot_s: float) -> None:
        requests = self.load.requests
        weight = 1 / (3 + requests) if self.tpot_s else 1.0
        self.tpot_s += weight * (tpot_s - self.tpot_s)
        self._tpot_requests += weight * (requests - self._tpot_requests)
        self._best_tpot_s = min(self._best_tpot_s, self.tpot_s)

    def is_crowded(self, tpot_target_s: float) -> bool:
        """Whether its batch is too big for a time per token that it is known to reach with a smaller one."""
        if not 0 < self._best_tpot_s < 0.7 * tpot_target_s:
            return False
        return self.load.requests >= max(8, self._tpot_requests * 0.95 * tpot_target_s / self.tpot_s)

    def fits(self, tokens: int) -> bool:
        """Whether it has KV for this much more. What can never fit is the engine's to refuse."""
        capacity = self.spec.capacity_tokens
        return not capacity or tokens > capacity or self.load.tokens + tokens <= capacity
