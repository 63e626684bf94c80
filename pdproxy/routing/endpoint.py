"""One endpoint as routing sees it: its load from the ledger, and what this replica believes about it."""

from collections import deque

from pdproxy.routing.beliefs.backlog import Backlog, Booked
from pdproxy.routing.beliefs.capacity import Capacity
from pdproxy.routing.beliefs.order import Order, Run
from pdproxy.routing.beliefs.speed import DecodeSpeed, PrefillSpeed
from pdproxy.routing.cache import Cache
from pdproxy.routing.claims import DECODE, PREFILL
from pdproxy.routing.jobs import Scheduling, Spec
from pdproxy.routing.mirror import Mirror


class Endpoint:
    def __init__(self, spec: Spec, mirror: Mirror, tokens_per_s: float) -> None:
        self.spec = spec
        self.name = spec.name
        self.weight = 1.0
        self.load = mirror.loads[spec.name]
        self.ranks = [self]
        """The usable endpoints that step together with it, itself included."""
        self.is_shared_decode = False
        """It decodes the conversations that are cached on prefill endpoints. See `decode_affinity`."""
        self.absent_since: float | None = None
        self.yielding_since: float | None = None
        """Since when it has had room that was left to another replica's request."""

        # Beliefs. `learning` keeps them up to date.
        self.tokens_per_s = tokens_per_s
        self.scheduling = Scheduling.UNKNOWN
        self.lets_short_work_pass = False
        self.keeps_slices = True
        self.lost_slice_at = 0.0
        self.prefill_speed = PrefillSpeed()
        """One object for all of `ranks`."""
        self.decode_speed = DecodeSpeed()
        self.capacity = Capacity()
        self.order = Order()
        self.short_runs: deque[Run] = deque(maxlen=6)
        self.long_run: Run | None = None

        self._index = mirror.index
        self._backlog = Backlog()

    @property
    def cache(self) -> Cache:
        return self._index.cache(self.name)

    @property
    def tpot_s(self) -> float:
        return self.decode_speed.tpot_s

    @property
    def done_tokens(self) -> int:
        return self._backlog.done_tokens

    def observe(self, now: float) -> Booked | None:
        """Take any change of its booked work as happening now. Returns a request that has ended."""
        if self.load.work == self._backlog.work:
            return None
        is_prefill = self.spec.role is PREFILL
        return self._backlog.observe(self.load, self.tokens_per_s, now, prompt_ends_seen=is_prefill)

    def backlog_s(self, now: float) -> float:
        """How long its booked work will still take."""
        self.observe(now)
        return max(0.0, self._backlog.free_at - now) if self.load.work else 0.0

    def overdue_s(self, now: float, retest_s: float) -> float:
        """How long ago a prefill endpoint should have finished, as after a surprise miss or when frozen.

        After `retest_s` without new work this is 0, so that one request finds out whether it still works.
        """
        backlog = self._backlog
        if backlog.due_at is None or self.spec.role is DECODE:
            return 0.0
        if now > max(backlog.added_at, backlog.free_at) + retest_s:
            return 0.0
        return max(0.0, now - backlog.due_at - 2 * self.prefill_speed.latency_s)

    def fits(self, tokens: int) -> bool:
        """Whether it has KV for this much more. The engine is left to refuse what can never fit."""
        capacity = self.spec.capacity_tokens
        return not capacity or tokens > capacity or self.load.tokens + tokens <= capacity
