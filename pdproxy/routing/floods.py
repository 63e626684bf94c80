"""Keeps some endpoints from a tenant that floods the queue.

The order of the queue gives the other tenants their share of the computing. It cannot keep their
conversations cached, because a flood of cold prompts evicts everything on the endpoints that it uses.
"""

import math
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from pdproxy.routing import tuning
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.jobs import Job


class _Tenant(Struct, gc=False):
    priority: int
    share: float
    served_at: float
    tokens_per_s: float


class Floods:
    def __init__(self, ttft_target_s: float, waiting: Counter[str]) -> None:
        """`waiting` counts each tenant's jobs in the queue."""
        self._target_s = ttft_target_s
        self._memory_s = tuning.LIVE * ttft_target_s
        self._waiting = waiting
        self._tenants: dict[str, _Tenant] = {}

    def served(self, job: Job, tokens: int, now: float) -> None:
        known = self._tenants.get(job.tenant)
        rate = (self._rate(known, now) if known else 0.0) + tokens / self._memory_s
        self._tenants[job.tenant] = _Tenant(job.priority, job.share, now, rate)

    def _rate(self, tenant: _Tenant, now: float) -> float:
        return tenant.tokens_per_s * math.exp((tenant.served_at - now) / self._memory_s)

    def kept_from(self, job: Job, endpoints: Sequence[Endpoint], now: float) -> int:
        """How many endpoints this job must leave to other tenants: what they need, up to their share."""
        most_waiting = tuning.FLOOD_REQUESTS * len(endpoints)
        if self._waiting[job.tenant] <= most_waiting:
            return 0
        flood_share = calm_share = rate = 0.0
        for name, tenant in self._tenants.items():
            if self._waiting[name] > most_waiting:
                flood_share += tenant.share if tenant.priority >= job.priority else 0.0
            elif tenant.priority >= job.priority and now - tenant.served_at < self._memory_s:
                calm_share += tenant.share if tenant.priority == job.priority else math.inf
                rate += self._rate(tenant, now)
        first, count = endpoints[0], len(endpoints)
        to_keep = rate * tuning.CONVERSATION * self._target_s / first.cache.capacity_tokens
        fair = count - count * max(flood_share, job.share) / (max(flood_share, job.share) + calm_share)
        return min(math.ceil(min(fair, to_keep + rate / first.tokens_per_s)), count - 1)
