"""Kubernetes' Horizontal Pod Autoscaler, as KEDA sets it up to scale one role on pdproxy's saturation."""

import math
from collections import deque
from dataclasses import dataclass
from statistics import fmean

from pdproxy.routing.claims import Role
from pdproxy.routing.overview import saturation
from pdsim.model.replica import Replica
from pdsim.model.simulation import Simulation

SYNC_S = 15.0
"""How often Prometheus scrapes, and how often the autoscaler decides."""
_TOLERANCE = 0.1


@dataclass(frozen=True)
class Behavior:
    low: float
    high: float
    """The size stays while the saturation is between these two. Otherwise it aims at the nearer one."""
    average_s: float
    up_window_s: float
    up_percent: float
    up_period_s: float
    down_window_s: float
    down_period_s: float
    """At most one server is removed in this long."""
    most: int = 64
    startup_s: float = 300.0
    """From a new pod until its engine serves, with empty caches."""


class Autoscaler:
    def __init__(self, simulation: Simulation, role: Role, behavior: Behavior) -> None:
        self._simulation = simulation
        self._role = role
        self._behavior = behavior
        self._ready = simulation.prefills if role is Role.PREFILL else simulation.decodes
        self._starting: deque[float] = deque()
        self._samples: deque[float] = deque(maxlen=max(1, round(behavior.average_s / SYNC_S)))
        self._wishes: list[tuple[float, int]] = [(0.0, len(self._ready))]
        self.sizes: list[tuple[float, int]] = [(0.0, len(self._ready))]
        """Each size that it set, and when."""
        simulation.clock.after(SYNC_S, self._sync)

    def _sync(self) -> None:
        simulation, behavior, now = self._simulation, self._behavior, self._simulation.clock.now
        replica = simulation.routers[0]
        assert isinstance(replica, Replica)
        self._samples.append(saturation(replica.scheduler, now)[self._role])
        size, mean = self.sizes[-1][1], fmean(self._samples)
        ratio = mean / min(max(mean, behavior.low), behavior.high)
        # For a metric of the type Value, the ratio multiplies the pods that are ready.
        self._wishes.append(
            (now, size if abs(ratio - 1) <= _TOLERANCE else math.ceil(ratio * len(self._ready)))
        )
        if (wanted := self._limited(self._stabilized(size, now), size, now)) != size:
            self.sizes.append((now, wanted))
        self._resize(wanted, now)
        simulation.clock.after(SYNC_S, self._sync)

    def _stabilized(self, size: int, now: float) -> int:
        """Grow only to the least that was wished for lately, and shrink only to the most."""
        least = min(wish for at, wish in self._wishes if at >= now - self._behavior.up_window_s)
        most = max(wish for at, wish in self._wishes if at >= now - self._behavior.down_window_s)
        return min(max(size, least), most)

    def _limited(self, wanted: int, size: int, now: float) -> int:
        behavior = self._behavior
        if wanted > size:
            limit = math.ceil(self._size_at(now - behavior.up_period_s) * (1 + behavior.up_percent / 100))
            return min(wanted, max(size, limit), behavior.most)
        return max(wanted, min(size, self._size_at(now - behavior.down_period_s) - 1), 1)

    def _size_at(self, then: float) -> int:
        return next((size for at, size in reversed(self.sizes) if at <= then), self.sizes[0][1])

    def _resize(self, size: int, now: float) -> None:
        """Kubernetes removes pods that are not ready first, and then the newest."""
        ready, before = self._ready, list(self._ready)
        while len(ready) + len(self._starting) < size:
            self._starting.append(now + self._behavior.startup_s)
        while len(ready) + len(self._starting) > size:
            (self._starting or ready).pop()
        while self._starting and self._starting[0] <= now:
            self._starting.popleft()
            ready.append(
                self._simulation.new_server("p" if self._role is Role.PREFILL else "d", ready[0].hardware)
            )
        if ready != before:
            self._simulation.announce_servers()
