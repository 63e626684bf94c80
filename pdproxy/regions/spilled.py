"""Which sessions were last served away from home, and where.

Each region knows the sessions that spilled to it, and the others ask it. They exchange ages, never
times, so their clocks need not agree. The replicas of one region tell each other through their own Redis.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Mapping
from itertools import islice, takewhile
from typing import Any, NamedTuple

from pdproxy.ledger.client import REDIS_ERRORS
from pdproxy.ledger.store import Ledgers

MAX_SESSIONS = 100_000
OVERLAP_S = 3.0
"""Each question reaches back this far before the last, since replicas learn of a visit at different times."""
_MAX_TOLD = 20_000
_REDIS_TIMEOUT_S = 1.0


class _Visit(NamedTuple):
    region: str
    at: float
    learned_at: float


class SpilledSessions:
    def __init__(self, region: str, warm_s: float, ledgers: Ledgers) -> None:
        self._region = region
        self._warm_s = warm_s
        self._redis: Any = ledgers.client
        self._key = ledgers.key("regions", "guests", region)
        self._visits: OrderedDict[str, _Visit] = OrderedDict()
        """By session, in the order learned."""
        self._unshared: dict[str, float] = {}
        self._shared_at = -warm_s

    def region_of(self, session: str, now: float) -> str | None:
        visit = self._visits.get(session)
        return visit.region if visit and now - visit.at < self._warm_s else None

    def note(self, session: str, region: str, now: float) -> None:
        self.learn(region, {session: 0.0}, now)
        if region == self._region and self._redis is not None and len(self._unshared) < MAX_SESSIONS:
            self._unshared[session] = time.time()

    def learn(self, region: str, ages_s: Mapping[str, float], now: float) -> None:
        visits = self._visits
        for session, age_s in ages_s.items():
            known, at = visits.get(session), now - age_s
            # What is told again looks a little newer each time, by the time that the telling took.
            if known is None or at > known.at + (OVERLAP_S if age_s and known.region == region else 0):
                visits[session] = _Visit(region, at, now)
                visits.move_to_end(session)
        while len(visits) > MAX_SESSIONS or (visits and next(iter(visits.values())).at < now - self._warm_s):
            visits.popitem(last=False)

    def served_here(self, within_s: float, now: float) -> dict[str, float]:
        """The ages of the visits to this region that were learned of lately."""
        lately = takewhile(lambda each: each[1].learned_at >= now - within_s, reversed(self._visits.items()))
        own = (
            (session, round(now - visit.at, 3)) for session, visit in lately if visit.region == self._region
        )
        return dict(islice(own, _MAX_TOLD))

    async def share(self) -> None:
        """Exchange them with this region's other replicas. What Redis misses is noted again next turn."""
        if self._redis is None:
            return
        unshared, self._unshared, now = self._unshared, {}, time.time()
        try:
            async with asyncio.timeout(_REDIS_TIMEOUT_S):
                if unshared:
                    await self._redis.zadd(self._key, unshared, gt=True)
                    await self._redis.zremrangebyscore(self._key, 0, now - self._warm_s)
                    await self._redis.expire(self._key, int(self._warm_s) + 1)
                since = max(now - self._warm_s, self._shared_at - OVERLAP_S)
                found = await self._redis.zrevrangebyscore(self._key, "inf", since, 0, _MAX_TOLD, True)
        except REDIS_ERRORS:
            return
        self._shared_at = now
        ages_s = {session.decode(): max(0.001, time.time() - at) for session, at in found}
        self.learn(self._region, ages_s, time.monotonic())
