"""Which sessions were last served away from home, and where.

Each region knows the sessions that spilled to it, and the others ask it. They exchange ages, never
times, so their clocks need not agree. The replicas of one region tell each other through their own Redis.
"""

import time
from collections import OrderedDict
from collections.abc import Mapping
from itertools import islice, takewhile
from typing import Any, NamedTuple

from pdproxy.ledger.client import TIMEOUT_S
from pdproxy.ledger.side_loop import SideLoop
from pdproxy.ledger.store import Ledgers

MAX_SESSIONS = 100_000
OVERLAP_S = 3.0
"""Each question reaches back this far before the last, since replicas learn of a spill at different times."""
_MAX_TOLD = 20_000


class _Spill(NamedTuple):
    region: str
    at: float
    learned_at: float


class SpilledSessions:
    def __init__(self, region: str, warm_s: float, ledgers: Ledgers) -> None:
        self._region = region
        self._warm_s = warm_s
        self._redis: Any = ledgers.client
        self._key = ledgers.key("regions", "guests", region)
        self._spills: OrderedDict[str, _Spill] = OrderedDict()
        """By session, in the order learned."""
        self._unshared: dict[str, float] = {}
        self._shared_at = -warm_s
        self._loop = SideLoop("spilled sessions", self._share, timeout_s=TIMEOUT_S)

    def region_of(self, session: str, now: float) -> str | None:
        spill = self._spills.get(session)
        return spill.region if spill and now - spill.at < self._warm_s else None

    def note(self, session: str, region: str, now: float) -> None:
        self.learn(region, {session: 0.0}, now)
        if region == self._region and self._redis is not None and len(self._unshared) < MAX_SESSIONS:
            self._unshared[session] = time.time()

    def learn(self, region: str, ages_s: Mapping[str, float], now: float) -> None:
        spills = self._spills
        for session, age_s in ages_s.items():
            known, at = spills.get(session), now - age_s
            # A spill that we hear of again seems newer by the call's latency, so small changes are ignored.
            if known is None or at > known.at + (OVERLAP_S if age_s and known.region == region else 0):
                spills[session] = _Spill(region, at, now)
                spills.move_to_end(session)
        while len(spills) > MAX_SESSIONS or (spills and next(iter(spills.values())).at < now - self._warm_s):
            spills.popitem(last=False)

    def served_here(self, within_s: float, now: float) -> dict[str, float]:
        """The sessions that lately spilled to this region, each with the seconds since its last request."""
        lately = takewhile(lambda each: each[1].learned_at >= now - within_s, reversed(self._spills.items()))
        own = (
            (session, round(now - spill.at, 3)) for session, spill in lately if spill.region == self._region
        )
        return dict(islice(own, _MAX_TOLD))

    def start_sharing(self, interval_s: float) -> None:
        if self._redis is not None:
            self._loop.start(interval_s)

    async def stop_sharing(self) -> None:
        await self._loop.close()

    async def _share(self) -> None:
        """Exchange them with this region's other replicas. What Redis misses is noted again next turn."""
        unshared, self._unshared, now = self._unshared, {}, time.time()
        if unshared:
            await self._redis.zadd(self._key, unshared, gt=True)
            await self._redis.zremrangebyscore(self._key, 0, now - self._warm_s)
            await self._redis.expire(self._key, int(self._warm_s) + 1)
        since = max(now - self._warm_s, self._shared_at - OVERLAP_S)
        found = await self._redis.zrevrangebyscore(self._key, "inf", since, 0, _MAX_TOLD, True)
        self._shared_at = now
        ages_s = {session.decode(): max(0.001, time.time() - at) for session, at in found}
        self.learn(self._region, ages_s, time.monotonic())
