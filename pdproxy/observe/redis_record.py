"""The fleet's record in Redis, which every replica adds to and any replica reads.

It has capped streams of what has happened, and each replica's latest report. Redis's clock dates all of it,
so the replicas' clocks need not agree. Every method raises one of REDIS_ERRORS if Redis cannot be used.
"""

import asyncio
import secrets
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from time import monotonic
from typing import Any, Generic, TypeVar

from msgspec import DecodeError, Raw, Struct, msgpack

from pdproxy.ledger.store import Ledgers
from pdproxy.observe.reports import Replica, Report, Request

REPORT_EVERY_S = 0.5
SILENT_AFTER_S = 2.0
FORGOTTEN_AFTER_S = 900
"""A replica that has hung cannot be told from one that is gone for good, so neither is listed for ever."""
LISTED_OPEN = 100
"""A report lists this many open requests, unless somebody is searching."""
_SEARCHING_FOR_MS = 3000
_MOST_OPEN = 10_000
_MOST_UNSENT = 5000
_ENTRIES_PER_CALL = 500
_LOOK_EVERY_S = 0.05
_GROUP = "view"

Entry = TypeVar("Entry")

# KEYS: when each replica was last heard of, their reports, their open requests, the mark of a search, the
# writer's count of entries in each stream, and the streams. That count lets a write be repeated safely.
_WRITE = """
local id, clock, report, open, kept_s = unpack(ARGV, 1, 5)
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local at = 6
for key = 6, #KEYS do
  local most, for_s, before, count = unpack(ARGV, at, at + 3)
  if count + 0 > 0 then
    local known = math.max(0, (redis.call('HGET', KEYS[5], key) or 0) - before)
    for entry = at + 4 + known, at + 3 + count do
      redis.call('XADD', KEYS[key], '*', 'from', id, 'clock', clock, 'entry', ARGV[entry])
    end
    redis.call('HSET', KEYS[5], key, before + math.max(known, count))
    redis.call('XTRIM', KEYS[key], 'MAXLEN', most)
    redis.call('XTRIM', KEYS[key], 'MINID', string.format('%d', now - for_s * 1000))
    redis.call('EXPIRE', KEYS[key], for_s)
  end
  at = at + 4 + count
end
redis.call('ZADD', KEYS[1], report == '' and 0 or now, id)
redis.call('HSET', KEYS[2], id, report)
redis.call('HSET', KEYS[3], id, open)
for _, gone in ipairs(redis.call('ZRANGEBYSCORE', KEYS[1], 0, now - kept_s * 1000)) do
  redis.call('ZREM', KEYS[1], gone)
  redis.call('HDEL', KEYS[2], gone)
  redis.call('HDEL', KEYS[3], gone)
end
for _, key in ipairs({1, 2, 3, 5}) do redis.call('EXPIRE', KEYS[key], kept_s) end
return redis.call('EXISTS', KEYS[4])
"""
# The same first four KEYS. ARGV: the reader, and how long to mark a search for. It returns Redis's time,
# and each other replica's id, time and report.
_READ = """
local time = redis.call('TIME')
if ARGV[2] ~= '0' then redis.call('SET', KEYS[4], 1, 'PX', ARGV[2]) end
local others = {}
for _, id in ipairs(redis.call('ZRANGE', KEYS[1], 0, -1)) do
  local report = id ~= ARGV[1] and redis.call('HGET', KEYS[2], id)
  if report then others[#others + 1] = {id, redis.call('ZSCORE', KEYS[1], id), report} end
end
return {time[1] * 1000 + math.floor(time[2] / 1000), others}
"""


class Stream(Generic[Entry]):
    """One kind of entry. Redis keeps the last `most`, and none for longer than `for_s`."""

    def __init__(
        self, name: str, kind: type[Entry], most: int, for_s: int, take: Callable[[Entry, float], None]
    ) -> None:
        """`take` gets each entry of another replica once, with what to add to the times in it."""
        self.name, self.kind, self.most, self.for_s, self.take = name, kind, most, for_s, take
        self.unsent: deque[Entry] = deque(maxlen=min(most, _MOST_UNSENT))
        self.added = 0
        self.read_up_to = "0"

    def add(self, entry: Entry) -> None:
        self.unsent.append(entry)
        self.added += 1

    @property
    def before_unsent(self) -> int:
        return self.added - len(self.unsent)


class _Written(Struct):
    replica: Replica
    clock: float
    lists_all_open: bool


class RedisRecord:
    def __init__(self, ledgers: Ledgers, streams: Sequence[Stream[Any]]) -> None:
        self._redis: Any = ledgers.client
        self._id = secrets.token_hex(8).encode()
        self._keys = [ledgers.key(_GROUP, name) for name in ("heard", "replicas", "open", "searching")]
        self._written_key = ledgers.key(_GROUP, "written", self._id.decode())
        self._streams = {ledgers.key(_GROUP, stream.name): stream for stream in streams}
        self._somebody_searches = False

    async def write(self, report: Callable[[int], Report] | None) -> None:
        """Add what is unsent. `report` takes the most open requests to list. None says goodbye."""
        while True:
            most_open, written, listed = _MOST_OPEN if self._somebody_searches else LISTED_OPEN, b"", b""
            if report is not None:
                replica, still_open = report(most_open)
                lists_all = self._somebody_searches or len(still_open) < most_open
                written = msgpack.encode(_Written(replica, monotonic(), lists_all))
                listed = msgpack.encode(still_open)
            arguments: list[Any] = [self._id, monotonic(), written, listed, FORGOTTEN_AFTER_S]
            ends = []
            for stream in self._streams.values():
                entries = list(map(msgpack.encode, islice(stream.unsent, _ENTRIES_PER_CALL)))
                arguments += (stream.most, stream.for_s, stream.before_unsent, len(entries), *entries)
                ends.append((stream, stream.before_unsent + len(entries)))
            keys = (*self._keys, self._written_key, *self._streams)
            self._somebody_searches = bool(await self._redis.eval(_WRITE, len(keys), *keys, *arguments))
            most_left = max(stream.added - end for stream, end in ends)
            for stream, end in ends:
                while stream.before_unsent < end:
                    stream.unsent.popleft()
            if most_left < (_ENTRIES_PER_CALL if report else 1):
                return

    async def read(self, since: float, *, searching: bool) -> list[Report]:
        """The other replicas' reports. The streams' new entries go to their `take`.

        It waits until each replica has reported after the time `since`, or is silent. So a request that
        had ended by then is found, whichever replica served it.
        """
        while True:
            now = monotonic()
            mark_ms = _SEARCHING_FOR_MS if searching else 0
            redis_ms, others = await self._redis.eval(_READ, len(self._keys), *self._keys, self._id, mark_ms)
            heard: dict[bytes, tuple[float, _Written]] = {}
            for replica_id, at_ms, body in others:
                with suppress(DecodeError):  # Another version's. It shows as a replica that is missing.
                    heard[replica_id] = (redis_ms - float(at_ms)) / 1000, msgpack.decode(body, type=_Written)
            if all(
                age_s > SILENT_AFTER_S or (now - age_s >= since and (each.lists_all_open or not searching))
                for age_s, each in heard.values()
            ):
                break
            await asyncio.sleep(_LOOK_EVERY_S)
        reports = []
        for replica_id, (age_s, written) in heard.items():
            written.replica.silent_s = age_s if age_s > SILENT_AFTER_S else None
            most_open = _MOST_OPEN if searching else LISTED_OPEN
            still_open = await self._read_open(replica_id, most_open, now - age_s - written.clock)
            reports.append(Report(written.replica, still_open))
        for key, stream in self._streams.items():
            await self._read_stream(key, stream, now - redis_ms / 1000)
        return reports

    async def follow(self, stream: Stream[Any]) -> None:
        """Read one stream's new entries now, although nobody is looking."""
        seconds, microseconds = await self._redis.time()
        key = next(key for key, each in self._streams.items() if each is stream)
        await self._read_stream(key, stream, monotonic() - seconds - microseconds / 1e6)

    async def _read_open(self, replica_id: bytes, most: int, clock_s: float) -> list[Request]:
        requests = []
        with suppress(DecodeError):
            listed = msgpack.decode(await self._redis.hget(self._keys[2], replica_id) or b"", type=list[Raw])
            for each in listed[:most]:
                requests.append(msgpack.decode(each, type=Request))
                requests[-1].clock_s = clock_s
        return requests

    async def _read_stream(self, key: str, stream: Stream[Any], redis_clock_s: float) -> None:
        while True:
            page = await self._redis.xrange(key, f"({stream.read_up_to}", count=_ENTRIES_PER_CALL)
            for entry_id, fields in page:
                stream.read_up_to = entry_id.decode()
                if fields[b"from"] != self._id:
                    written_at = int(entry_id.partition(b"-")[0]) / 1000 + redis_clock_s
                    with suppress(DecodeError):
                        entry = msgpack.decode(fields[b"entry"], type=stream.kind)
                        stream.take(entry, written_at - float(fields[b"clock"]))
            if len(page) < _ENTRIES_PER_CALL:
                return
