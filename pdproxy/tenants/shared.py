"""Keeps a replica's rates in step with the others', behind the requests' backs."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from time import monotonic

import orjson
import structlog

from pdproxy.common.tasks import Tasks
from pdproxy.ledger.client import REDIS_ERRORS
from pdproxy.ledger.store import Ledgers
from pdproxy.tenants.rates import Rates

_GAP_S = 0.02
"""Between exchanges, so that a busy replica sends its spending in batches."""
_POLL_S = 0.25
"""Between looks at the tenants that only other replicas have served."""

# The key is a sorted set of buckets, scored by the time on Redis's clock when each debt is paid.
_EXCHANGE = """
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local debts = {}
local function tell(bucket, paid_at)
  debts[#debts + 1] = bucket
  debts[#debts + 1] = tostring(math.max(0, paid_at - now))
end
for bucket, change in pairs(cjson.decode(ARGV[1])) do
  local paid_at = tonumber(redis.call('ZSCORE', KEYS[1], bucket)) or now
  paid_at = math.max(paid_at, now + change[1]) + change[2]
  redis.call('ZADD', KEYS[1], string.format('%.6f', paid_at), bucket)
  tell(bucket, paid_at)
end
if ARGV[2] == 'all' then
  redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', time[1] - 5)
  local all = redis.call('ZRANGE', KEYS[1], 0, -1, 'WITHSCORES')
  debts = {}
  for at = 1, #all, 2 do tell(all[at], all[at + 1]) end
end
redis.call('EXPIRE', KEYS[1], 86400)
return debts
"""

log = structlog.get_logger()


class SharedRates:
    def __init__(self, rates: Rates, ledgers: Ledgers) -> None:
        self.failing = False
        self._rates = rates
        self._ledgers = ledgers
        self._unsent_s: defaultdict[str, float] = defaultdict(float)
        self._spent = asyncio.Event()
        self._closing = False
        rates.on_spend = self._note
        self._task = Tasks().keep_running(self._run, "rates")

    async def close(self) -> None:
        self._closing = True
        self._task.cancel()
        with suppress(asyncio.CancelledError):
            await self._task

    def _note(self, bucket: str, seconds: float) -> None:
        self._unsent_s[bucket] += seconds
        self._spent.set()

    async def _run(self) -> None:
        poll_at = 0.0
        while not self._closing:  # redis-py can swallow a cancellation.
            if polling := monotonic() >= poll_at:
                poll_at = monotonic() + _POLL_S
            try:
                await self._exchange(polling or self.failing)
            except REDIS_ERRORS as error:
                self._set_failing(error)
            else:
                self._set_failing(None)
            await asyncio.sleep(_POLL_S if self.failing else _GAP_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(poll_at - monotonic()):
                    await self._spent.wait()

    async def _exchange(self, everything: bool) -> None:
        """A batch that fails may have arrived, so it is never repeated. The debts seen here stand for it."""
        if self.failing:
            changes = {bucket: (debt_s, 0.0) for bucket, debt_s in self._rates.debts_s(monotonic()).items()}
        else:
            changes = {bucket: (0.0, seconds) for bucket, seconds in self._unsent_s.items()}
        self._unsent_s.clear()
        self._spent.clear()
        assert self._ledgers.client is not None
        reply = await self._ledgers.client.eval(
            _EXCHANGE,
            1,
            self._ledgers.key("rates"),
            orjson.dumps(changes),
            "all" if everything else "changed",
        )
        debts_s = zip(map(bytes.decode, reply[::2]), map(float, reply[1::2]), strict=True)
        self._rates.adopt(debts_s, self._unsent_s, monotonic())

    def _set_failing(self, error: Exception | None) -> None:
        if error is not None and not self.failing:
            log.warning("rates_not_shared", cause=type(error).__name__, replicas=self._ledgers.replicas)
        elif error is None and self.failing:
            log.info("rates_shared_again")
        self.failing = error is not None
        self._rates.weight = self._ledgers.replicas if self.failing else 1
