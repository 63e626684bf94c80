"""The running totals behind `/admin/usage`: this process's in memory, and everybody's in Redis.

Each process writes its own totals, never an increment, so a write can safely be repeated.
"""

import asyncio
from collections import defaultdict
from datetime import UTC, date, datetime, timedelta
from time import monotonic

import msgspec

from pdproxy.billing.records import Record
from pdproxy.billing.totals import Heading, Sums, heading_of
from pdproxy.ledger.guard import Events
from pdproxy.ledger.side_loop import SideLoop
from pdproxy.ledger.store import Ledgers

FLUSH_EVERY_S = 1.0
REWRITE_EVERY_S = 60.0
"""Redis may have restarted empty, or failed over to a standby that lagged."""
_FIELDS_PER_CALL = 500

# A day's hash has a field for each process, tenant and model. A write that timed out can arrive late,
# so sums are replaced only by those of more requests.
_STORE = """
for at = 2, #ARGV, 2 do
  local old = redis.call('HGET', KEYS[1], ARGV[at])
  if not old or cjson.decode(old).requests < cjson.decode(ARGV[at + 1]).requests then
    redis.call('HSET', KEYS[1], ARGV[at], ARGV[at + 1])
  end
end
redis.call('EXPIREAT', KEYS[1], ARGV[1])
"""

_EVENTS = Events("usage_totals_behind", "usage_totals_caught_up")


def today() -> date:
    return datetime.now(UTC).date()


class RunningTotals:
    def __init__(self, writer: str, ledgers: Ledgers, keep_days: int) -> None:
        """`writer` is unique to this process."""
        self.keep_days = keep_days
        self._writer = writer
        self._ledgers = ledgers
        self._own: defaultdict[Heading, Sums] = defaultdict(Sums)
        self._unsent: set[Heading] = set()
        self._rewrite_at, self._outages = monotonic() + REWRITE_EVERY_S, ledgers.counters.errors
        self._loop = SideLoop("usage totals", self._sync, events=_EVENTS)
        self._loop.start(FLUSH_EVERY_S)

    def count(self, record: Record) -> None:
        heading = heading_of(record)
        self._own[heading].count(record)
        self._unsent.add(heading)

    async def read(self, first: date, last: date) -> list[tuple[Heading, Sums]]:
        """Raises one of REDIS_ERRORS if Redis is down, since this process knows only part of the totals."""
        first, last = max(first, today() - timedelta(self.keep_days)), min(last, today() + timedelta(1))
        days = [str(first + timedelta(count)) for count in range((last - first).days + 1)]
        parts: dict[tuple[str, Heading], Sums] = {}
        if self._ledgers.client is not None:
            for day in days:
                async for field, value in self._ledgers.client.hscan_iter(self._key(day), count=1000):
                    writer, *rest = msgspec.json.decode(field)
                    parts[writer, Heading(day, *rest)] = msgspec.json.decode(value, type=Sums)
        parts |= {(self._writer, each): sums for each, sums in self._own.items() if each.day in days}
        return [(heading, sums) for (_, heading), sums in parts.items()]

    async def close(self) -> None:
        await self._loop.close()
        await self._loop.exchange()

    async def _sync(self) -> None:
        # An outage between two flushes fails neither of them, but the ledger notices it.
        outages = self._ledgers.counters.errors
        if monotonic() > self._rewrite_at or self._loop.failing or outages != self._outages:
            self._rewrite_at, self._outages = monotonic() + REWRITE_EVERY_S, outages
            self._forget_old_days()
            self._unsent = set(self._own)
        if self._unsent and self._ledgers.client is not None:
            await self._flush()

    def _forget_old_days(self) -> None:
        safe_in_redis = self._ledgers.client is not None and not self._loop.failing
        oldest = str(today() - timedelta(2 if safe_in_redis else self.keep_days))
        for heading in [heading for heading in self._own if heading.day < oldest]:
            del self._own[heading]

    async def _flush(self) -> None:
        by_day: defaultdict[str, list[Heading]] = defaultdict(list)
        sending, self._unsent = self._unsent, set()
        for heading in sending:
            by_day[heading.day].append(heading)
        try:
            for day, headings in by_day.items():
                for at in range(0, len(headings), _FIELDS_PER_CALL):
                    await self._store(day, headings[at : at + _FIELDS_PER_CALL])
        except asyncio.CancelledError:  # `close` sends them.
            self._unsent |= sending
            raise

    async def _store(self, day: str, headings: list[Heading]) -> None:
        expires_at = datetime.fromisoformat(day).replace(tzinfo=UTC) + timedelta(self.keep_days + 1)
        pairs = [
            msgspec.json.encode(part)
            for heading in headings
            for part in ([self._writer, *heading[1:]], self._own[heading])
        ]
        assert self._ledgers.client is not None
        await self._ledgers.client.eval(_STORE, 1, self._key(day), int(expires_at.timestamp()), *pairs)

    def _key(self, day: str) -> str:
        return self._ledgers.key("usage", day)
