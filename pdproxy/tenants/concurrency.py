"""The limit on a tenant's open requests, over all replicas.

Redis gives out the places, so the limit is exact. Each replica restates how many requests it has open in
every exchange, and at least once a second. So a lost reply or a flushed Redis is put right at once, and the
places of a dead replica are free when its count has gone stale.
"""

import asyncio
import math
import secrets
from collections import defaultdict

from pdproxy.apis.errors import busy
from pdproxy.common.repeat import wait_for_event
from pdproxy.flow.context import Progress, RequestContext
from pdproxy.ledger.guard import Events
from pdproxy.ledger.side_loop import SideLoop
from pdproxy.ledger.store import Ledgers

RESTATE_S = 1.0
STALE_S = 5.0
_SECOND_TRY_AFTER_S = 0.1
"""A client can see its answer end, and send its next request, a moment before the place is given back."""

# Each key is a tenant's hash of "COUNT TIME" by replica. ARGV has this replica and STALE_S, and then, for
# each key, the places that this replica holds, those that it asks for, and the tenant's limit.
_EXCHANGE = """
local time = redis.call('TIME')
local now, stale_s, granted = time[1] + time[2] / 1e6, tonumber(ARGV[2]), {}
for at, key in ipairs(KEYS) do
  local held, asked, limit = tonumber(ARGV[3 * at]), tonumber(ARGV[3 * at + 1]), tonumber(ARGV[3 * at + 2])
  redis.call('HDEL', key, ARGV[1])
  local free, others = limit - held, redis.call('HGETALL', key)
  for each = 1, #others, 2 do
    local count, stated_at = string.match(others[each + 1], '(%S+) (%S+)')
    if math.abs(now - stated_at) > stale_s then
      redis.call('HDEL', key, others[each])
    else
      free = free - count
    end
  end
  granted[at] = math.max(0, math.min(asked, free))
  if held + granted[at] > 0 then
    redis.call('HSET', key, ARGV[1], string.format('%d %.3f', held + granted[at], now))
    redis.call('EXPIRE', key, 3600)
  end
end
return granted
"""

_Asker = tuple[Progress, "asyncio.Future[None]"]

_EVENTS = Events("concurrency_not_shared", "concurrency_shared_again")


class ConcurrencyLimiter:
    def __init__(self, ledgers: Ledgers) -> None:
        self._ledgers = ledgers
        self._replica = secrets.token_hex(8)
        self._open: defaultdict[str, set[Progress]] = defaultdict(set)
        """By tenant. A tenant stays until Redis has been told that it has no open request here."""
        self._limits: dict[str, int] = {}
        self._asking: defaultdict[str, list[_Asker]] = defaultdict(list)
        self._due = asyncio.Event()
        self._loop = SideLoop("open requests", self._exchange, events=_EVENTS)
        if ledgers.client is not None:
            self._loop.start(self._pause)

    async def close(self) -> None:
        await self._loop.close()
        if self._ledgers.client is not None and not self._loop.failing:
            await self._loop.exchange()

    async def enter(self, context: RequestContext, limit: int) -> None:
        """Take a place for the request, or raise a Refusal. The caller must `leave` in either case."""
        self._limits[context.tenant] = limit
        if not await self._try(context, limit):
            await asyncio.sleep(_SECOND_TRY_AFTER_S)
            if not await self._try(context, limit):
                message = (
                    f"This key is at its limit of {limit:,} open requests. Try again when one has ended."
                )
                raise busy(429, "concurrency_limit", message)

    def leave(self, context: RequestContext) -> None:
        if context.progress in self._open.get(context.tenant, ()):
            self._open[context.tenant].remove(context.progress)
            self._due.set()

    async def _try(self, context: RequestContext, limit: int) -> bool:
        tenant, request = context.tenant, context.progress
        if self._ledgers.client is not None and not self._loop.failing and len(self._open[tenant]) < limit:
            answered = asyncio.get_running_loop().create_future()
            self._asking[tenant].append((request, answered))
            self._due.set()
            await answered
            if request in self._open[tenant] or not self._loop.failing:
                return request in self._open[tenant]
        # Without Redis, each replica allows its share.
        if len(self._open[tenant]) < math.ceil(limit / self._ledgers.replicas):
            self._open[tenant].add(request)
        return request in self._open[tenant]

    async def _exchange(self) -> None:
        self._due.clear()
        asking, self._asking = self._asking, defaultdict(list)
        held = {tenant: len(self._open[tenant]) for tenant in {*self._open, *asking}}
        if not held:
            return
        keys = [self._ledgers.key("open", tenant) for tenant in held]
        counts = [n for name in held for n in (held[name], len(asking[name]), self._limits[name])]
        assert self._ledgers.client is not None
        try:
            arguments: list[str | float] = [*keys, self._replica, STALE_S, *counts]
            granted = await self._ledgers.client.eval(_EXCHANGE, len(keys), *arguments)
            for tenant, places in zip(held, granted, strict=True):
                self._open[tenant].update(
                    each for each, answered in asking[tenant][:places] if not answered.done()
                )
                if len(self._open[tenant]) != held[tenant] + places:
                    self._due.set()
                elif not self._open[tenant]:
                    del self._open[tenant]
        finally:
            for askers in asking.values():
                for _, answered in askers:
                    if not answered.done():
                        answered.set_result(None)

    async def _pause(self) -> None:
        if self._loop.failing and not self._asking:
            await asyncio.sleep(RESTATE_S / 4)
        await wait_for_event(self._due, RESTATE_S)
