"""The admin API's changes to the fleet, shared through Redis.

Every replica holds all of them, and the newer of two changes to one thing wins. So a replica can change
things while Redis is away, and any replica can restore what Redis has lost.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from pdproxy.apis.answer import SHAPE_ERRORS
from pdproxy.apis.errors import Refusal
from pdproxy.apis.rawjson import dumps, loads
from pdproxy.common.repeat import wait_for_event
from pdproxy.ledger.side_loop import SideLoop
from pdproxy.ledger.store import Ledgers

POLL_S = 0.25
MAX_CHANGES = 50_000
_SYNC_TIMEOUT_S = 0.8
_REMOVAL_KEPT_MS = 7 * 24 * 3600 * 1000
_VERSION = "version"
# KEYS[1] is a hash. ARGV is a new version, then triples: a field, the value read, the value to write.
_WRITE = """
for at = 2, #ARGV, 3 do
  if (redis.call('HGET', KEYS[1], ARGV[at]) or '') == ARGV[at + 1] then
    if ARGV[at + 2] == '' then redis.call('HDEL', KEYS[1], ARGV[at])
    else redis.call('HSET', KEYS[1], ARGV[at], ARGV[at + 2]) end
  end
end
redis.call('HSET', KEYS[1], 'version', ARGV[1])
"""


class _Change(NamedTuple):
    at_ms: int
    value: bytes
    """JSON. A removal is `null`, and is kept for a while so that it beats what it removed."""

    def encode(self) -> bytes:
        return b"%d %b" % self

    @property
    def expired(self) -> bool:
        return self.value == b"null" and self.at_ms < time.time() * 1000 - _REMOVAL_KEPT_MS


class Changes:
    def __init__(self, ledgers: Ledgers, on_change: Callable[[], None]) -> None:
        self._redis: Any = ledgers.client
        self._key = ledgers.key("fleet", "changes")
        self._on_change = on_change
        self._changes: dict[bytes, _Change] = {}
        self._version: bytes | None = None
        self._unsent = self._is_started = False
        self._was_set = asyncio.Event()
        self._loop = SideLoop("fleet changes", self._trade, timeout_s=_SYNC_TIMEOUT_S)

    async def start(self) -> None:
        if self._redis is not None:
            self._is_started = True
            await self.sync()
            self._loop.start(self._rest)

    async def close(self) -> None:
        await self._loop.close()
        if self._unsent and self._is_started:
            await self.sync()

    @property
    def is_cut_off(self) -> bool:
        return self._loop.failing

    def items(self, kind: str) -> Iterator[tuple[list[str], Any]]:
        """The subjects of one kind that have a value, each with it."""
        for field, change in self._changes.items():
            if change.value != b"null":
                with suppress(*SHAPE_ERRORS):
                    its_kind, *subject = loads(field)
                    if its_kind == kind:
                        yield subject, loads(change.value)

    def set(self, kind: str, subject: list[str], value: Any) -> None:
        """Applies here at once, and elsewhere at the next poll. None removes."""
        field = dumps([kind, *subject])
        known = self._changes.get(field)
        if known is None and value is not None and len(self._changes) >= MAX_CHANGES:
            self._changes = {field: each for field, each in self._changes.items() if not each.expired}
            if len(self._changes) >= MAX_CHANGES:
                raise Refusal(409, "too_many_changes", "Too many changes this week. Use discovery instead.")
        at_ms = max(int(time.time() * 1000), known.at_ms + 1 if known else 0)
        self._changes[field] = _Change(at_ms, dumps(value))
        self._unsent = True
        self._was_set.set()
        self._on_change()

    async def sync(self) -> bool:
        """Exchange changes with Redis. False if it is configured and did not answer."""
        return self._redis is None or await self._loop.exchange()

    async def _rest(self) -> None:
        await wait_for_event(self._was_set, POLL_S)
        self._was_set.clear()

    async def _trade(self) -> None:
        in_step = not (self._unsent or self._loop.failing)
        if in_step and await self._redis.hget(self._key, _VERSION) == self._version:
            return
        self._unsent = False
        stored: dict[bytes, bytes] = await self._redis.hgetall(self._key)
        self._version = stored.pop(_VERSION.encode(), None)
        self._merge(stored)
        writes: list[bytes] = []
        for field, change in list(self._changes.items()):
            if change.expired:
                del self._changes[field]
            read, wanted = stored.get(field, b""), b"" if change.expired else change.encode()
            if read != wanted:
                writes += (field, read, wanted)
        if writes:  # The new version makes everybody read again, and so retry a write that lost a race.
            await self._redis.eval(_WRITE, 1, self._key, secrets.token_hex(8), *writes)
            self._unsent = True  # Until it is read back: a flush just now would look like no change.

    def _merge(self, stored: dict[bytes, bytes]) -> None:
        before = self._changes.copy()
        for field, raw in stored.items():
            with suppress(*SHAPE_ERRORS):
                at_ms, value = raw.split(b" ", 1)
                change = _Change(int(at_ms), value)
                self._changes[field] = max(change, self._changes.get(field, change))
        if self._changes != before:
            self._on_change()
