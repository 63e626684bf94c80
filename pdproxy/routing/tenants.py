"""Fair shares between tenants.

A tenant *floods* when it has many more requests waiting than there are endpoints. Its requests then go after
the others of their priority, and some endpoints are kept from it.
"""

import math
from collections import OrderedDict

from msgspec import Struct

from pdproxy.routing.jobs import Job

_MEMORY_TARGETS = 24  # demand and service are averaged over this many TTFT targets
_FLOOD_REQUESTS = 4  # a tenant floods when it has more than this many requests waiting for each endpoint
# During a flood, the other tenants get this many times the endpoints that they keep busy, up to their share.
# If their prefills keep a fifth of an endpoint busy, they get 5. The factor is large because conversations
# need far more endpoints for their caches than for their computing.
_HEADROOM = 25.0
_MAX_TENANTS = 1024


class _Tenant(Struct, gc=False):
    share: float
    served_at: float
    served_s: float = 0.0


class Tenants:
    def __init__(self, ttft_target_s: float) -> None:
        self.endpoints = 1
        self._memory_s = _MEMORY_TARGETS * ttft_target_s
        self._waiting: dict[str, int] = {}
        self._flooding: set[str] = set()
        self._recent: OrderedDict[str, _Tenant] = OrderedDict()
        self._demand = (0.0, 0.0)
        self._demand_key: tuple[float, frozenset[str]] | None = None

    def count(self, job: Job, change: int) -> None:
        """A job joins or leaves the queue. A flood lasts until its part of the queue is short again."""
        name = job.tenant
        waiting = self._waiting[name] = self._waiting.get(name, 0) + change
        if waiting > _FLOOD_REQUESTS * self.endpoints:
            self._flooding.add(name)
        elif waiting < self.endpoints:
            self._flooding.discard(name)
        if not waiting:
            del self._waiting[name]

    def served(self, job: Job, work_s: float, now: float) -> None:
        served_s = self._served_s(self._recent.pop(job.tenant, None), now) + work_s
        self._recent[job.tenant] = _Tenant(job.share, now, served_s)
        if len(self._recent) > _MAX_TENANTS:
            self._recent.popitem(last=False)

    def _served_s(self, tenant: _Tenant | None, now: float) -> float:
        return tenant.served_s * math.exp((tenant.served_at - now) / self._memory_s) if tenant else 0.0

    def debt(self, job: Job, now: float) -> float:
        """0 unless the job's tenant floods. Then it grows with the work done for it, over its share."""
        if job.tenant not in self._flooding:
            return 0.0
        return 1 + self._served_s(self._recent.get(job.tenant), now) / job.share

    def floods(self, job: Job) -> bool:
        return job.tenant in self._flooding

    def kept_from_floods(self, endpoints: int, now: float) -> int:
        """How many endpoints the flooding tenants leave to the others: what they need, up to their share.

        Going first in the queue is not enough for them, because a flood also empties the caches.
        """
        if not self._flooding:
            return 0
        key = (now // (self._memory_s / 100), frozenset(self._flooding))
        if key != self._demand_key or len(self._recent) < 16:  # With many tenants, the sums are reused.
            self._demand_key, self._demand = key, self._calm_demand(now)
        share, busy = self._demand
        return min(math.ceil(min(endpoints * share, _HEADROOM * busy)), endpoints - 1)

    def _calm_demand(self, now: float) -> tuple[float, float]:
        """The fair share of the tenants that do not flood, and how many endpoints they keep busy."""
        flood_share = calm_share = busy = 0.0
        for name, tenant in self._recent.items():
            if name in self._flooding:
                flood_share += tenant.share
            elif now - tenant.served_at < self._memory_s:
                calm_share += tenant.share
                busy += self._served_s(tenant, now) / self._memory_s
        return calm_share / (calm_share + (flood_share or 1.0)), busy
