"""Keeps a replica's token buckets in step with the other replicas', through Redis.

Spending is sent in batches, off the requests' path. Only a burst waits: once this replica has spent 1% of a
bucket that Redis has not yet confirmed, that tenant's next request waits for the confirmation. So however
stale its view is, a replica admits at most one request and 1% of a bucket too much.
"""

import asyncio
import secrets
from collections import defaultdict
from time import monotonic

import orjson

from pdproxy.common.repeat import wait_for_event
from pdproxy.ledger.guard import Events
from pdproxy.ledger.side_loop import SideLoop
from pdproxy.ledger.store import Ledgers
from pdproxy.tenants.rates import WINDOW_S, Bucket, Rates

_UNCONFIRMED_S = 0.01 * WINDOW_S
_GAP_S = 0.02
"""The pause between exchanges while no request waits, so that a busy replica sends batches."""
_POLL_S = 0.25
"""How often a replica reads every bucket, including those that only other replicas have spent from."""

# KEYS[1] is a sorted set of buckets, scored by the time on Redis's clock when each debt is paid.
# KEYS[2] holds a random id, which changes when Redis has lost its data.
# KEYS[3] holds the time of the last exchange. If the clock has been set back since, so are the scores.
# ARGV[1] gives each bucket the least that it owes, and the seconds to add to that.
_EXCHANGE = """
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local last = redis.call('SET', KEYS[3], string.format('%.6f', now), 'EX', 86400, 'GET')
local set_back = (tonumber(last) or now) - now
if set_back > 0 then
  for _, bucket in ipairs(redis.call('ZRANGE', KEYS[1], 0, -1)) do
    redis.call('ZINCRBY', KEYS[1], -set_back, bucket)
  end
end
local debts = {}
local function tell(bucket, paid_at)
  debts[#debts + 1] = bucket
  debts[#debts + 1] = tostring(math.max(0, paid_at - now))
end
for bucket, change in pairs(cjson.decode(ARGV[1])) do
  local paid_at = tonumber(redis.call('ZSCORE', KEYS[1], bucket)) or now
  paid_at = math.max(now, math.max(paid_at, now + change[1]) + change[2])
  redis.call('ZADD', KEYS[1], string.format('%.6f', paid_at), bucket)
  tell(bucket, paid_at)
end
if ARGV[2] == 'all' then
  redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', time[1] - 5)
  local all = redis.call('ZRANGE', KEYS[1], 0, -1, 'WITHSCORES')
  debts = {}
  for at = 1, #all, 2 do tell(all[at], all[at + 1]) end
end
local epoch = redis.call('GET', KEYS[2]) or ARGV[3]
redis.call('SET', KEYS[2], epoch, 'EX', 86400)
redis.call('EXPIRE', KEYS[1], 86400)
return {epoch, debts}
"""

_EVENTS = Events("rates_not_shared", "rates_shared_again")


class SharedRates:
    def __init__(self, rates: Rates, ledgers: Ledgers) -> None:
        self._poll_at = 0.0
        self._rates = rates
        self._ledgers = ledgers
        self._unsent_s: defaultdict[str, float] = defaultdict(float)
        self._sent_s: dict[str, float] = {}
        """The batch that is on its way."""
        self._epoch: bytes | None = None
        self._due = asyncio.Event()
        self._awaited = asyncio.Event()
        self._exchanged = asyncio.Event()
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._closing = False
        rates.on_spend = self._note
        self._loop = SideLoop("rates", self._sync, events=_EVENTS)
        self._loop.start(self._pause)

    @property
    def failing(self) -> bool:
        return self._loop.failing

    async def close(self) -> None:
        self._closing = True
        await self._loop.close()
        self._exchanged.set()

    async def catch_up(self, bucket: Bucket) -> None:
        """Return when a bucket may be spent from. If Redis fails, that is within its timeout."""
        if not self._is_ahead(bucket.name):
            return
        async with self._turns[bucket.name]:  # So that an exchange wakes one request, and not the burst.
            while self._is_ahead(bucket.name):
                self._awaited.set()
                await self._exchanged.wait()

    def _is_ahead(self, bucket: str) -> bool:
        unconfirmed_s = max(0.0, self._unsent_s.get(bucket, 0.0)) + max(0.0, self._sent_s.get(bucket, 0.0))
        return unconfirmed_s > _UNCONFIRMED_S and not (self.failing or self._closing)

    def _note(self, bucket: str, seconds: float) -> None:
        self._unsent_s[bucket] += seconds
        self._due.set()

    async def _sync(self) -> None:
        if polling := monotonic() >= self._poll_at:
            self._poll_at = monotonic() + _POLL_S
        try:
            if self.failing or not await self._exchange(everything=polling):
                await self._exchange(everything=True, restoring=True)
        finally:
            self._sent_s = {}
            self._awaited.clear()
            self._exchanged.set()
            self._exchanged.clear()

    async def _pause(self) -> None:
        self._rates.weight = self._ledgers.replicas if self.failing else 1
        await wait_for_event(self._awaited, _POLL_S if self.failing else _GAP_S)
        await wait_for_event(self._due, self._poll_at - monotonic())

    async def _exchange(self, *, everything: bool, restoring: bool = False) -> bool:
        """Send the spending, and take the fleet's debts. False, without taking them, if Redis was emptied.

        A batch that failed may have arrived, so it is never sent again. Restoring sends the debts that this
        replica knows instead, as the least that each tenant owes.
        """
        if restoring:
            changes = {bucket: (debt_s, 0.0) for bucket, debt_s in self._rates.debts_s(monotonic()).items()}
        else:
            changes = {bucket: (0.0, seconds) for bucket, seconds in self._unsent_s.items()}
        self._sent_s, self._unsent_s = self._sent_s | self._unsent_s, defaultdict(float)
        self._due.clear()
        assert self._ledgers.client is not None
        keys = [self._ledgers.key("rates", *part) for part in ((), ("epoch",), ("clock",))]
        arguments = orjson.dumps(changes), "all" if everything else "changed", secrets.token_hex(8)
        epoch, debts = await self._ledgers.client.eval(_EXCHANGE, len(keys), *keys, *arguments)
        if not restoring and self._epoch not in (None, epoch):
            return False
        self._epoch = epoch
        debts_s = zip(map(bytes.decode, debts[::2]), map(float, debts[1::2]), strict=True)
        self._rates.adopt(debts_s, self._unsent_s, monotonic())
        return True
