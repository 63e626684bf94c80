"""Messages between replicas, through Redis.

Each replica adds itself to a sorted set, and waits on an inbox, which is a Redis list. Every key expires
within seconds, so a flush or a failover loses only the messages that were on their way.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

import msgspec

from pdproxy.ledger.client import REDIS_ERRORS
from pdproxy.ledger.store import Ledgers

_GROUP = "observe"
_LISTED_FOR_MS = 10_000
_ANNOUNCE_EVERY_S = 2.0
_BLOCK_S = 0.5
"""Under the Redis client's socket timeout."""
_RETRY_S = 0.5
_INBOX_MESSAGES = 1024

# KEYS[1] lists the replicas. ARGV[1] is how long an entry lasts, and ARGV[2] the one to renew, if any.
_ROSTER = """
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - ARGV[1])
if not ARGV[2] then return redis.call('ZRANGE', KEYS[1], 0, -1) end
redis.call('ZADD', KEYS[1], now, ARGV[2])
redis.call('PEXPIRE', KEYS[1], ARGV[1])
"""
# KEYS are inboxes. ARGV is the message, the most messages in an inbox, and how long an inbox lasts.
_SEND = """
for _, inbox in ipairs(KEYS) do
  redis.call('RPUSH', inbox, ARGV[1])
  redis.call('LTRIM', inbox, -ARGV[2], -1)
  redis.call('PEXPIRE', inbox, ARGV[3])
end
"""


class Member(msgspec.Struct, frozen=True):
    """One process: a replica, or one worker of it."""

    id: str
    """New at each start."""
    replica: str
    """Shared by the workers of one replica, and new at each start of it."""
    address: str
    """Its host's name and its client port."""
    worker: int | None
    started_at: float

    @property
    def name(self) -> str:
        return self.address if self.worker is None else f"{self.address} worker {self.worker}"


class Mailbox:
    """Its methods raise one of REDIS_ERRORS when Redis cannot be used, except for `listen`."""

    def __init__(self, ledgers: Ledgers, me: Member) -> None:
        self.reachable = True
        """False from a failure of `listen` until its next success."""
        self._redis: Any = ledgers.client
        self._ledgers = ledgers
        self._me = me
        self._roster = ledgers.key(_GROUP, "replicas")

    async def others(self) -> list[Member]:
        members = []
        for entry in await self._redis.eval(_ROSTER, 1, self._roster, _LISTED_FOR_MS):
            with suppress(msgspec.DecodeError):
                members.append(msgspec.json.decode(entry, type=Member))
        return [member for member in members if member.id != self._me.id]

    async def send(self, ids: Sequence[str], message: bytes) -> None:
        inboxes = [self._inbox(each) for each in ids]
        await self._redis.eval(_SEND, len(inboxes), *inboxes, message, _INBOX_MESSAGES, _LISTED_FOR_MS)

    async def listen(self, on_message: Callable[[bytes], None]) -> None:
        """Stay listed and pass on the messages that arrive, until cancelled."""
        inbox, entry, announce_at = self._inbox(self._me.id), msgspec.json.encode(self._me), 0.0
        task = asyncio.current_task()
        while task and not task.cancelling():  # On Python 3.11, redis-py can swallow a cancellation.
            try:
                if monotonic() >= announce_at:
                    await self._redis.eval(_ROSTER, 1, self._roster, _LISTED_FOR_MS, entry)
                    self.reachable, announce_at = True, monotonic() + _ANNOUNCE_EVERY_S
                if first := await self._redis.blpop([inbox], _BLOCK_S):
                    on_message(first[1])
                    for message in await self._redis.lpop(inbox, 16) or ():
                        on_message(message)
            except REDIS_ERRORS:
                self.reachable, announce_at = False, 0.0
                await asyncio.sleep(_RETRY_S)

    async def leave(self) -> None:
        await self._redis.zrem(self._roster, msgspec.json.encode(self._me))

    def _inbox(self, member_id: str) -> str:
        return self._ledgers.key(_GROUP, "inbox", member_id)
