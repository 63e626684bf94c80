"""Shares the lengths of recent prompts among the replicas of a region, through a stream in Redis.

A request that spills keeps the cache discount of its previous turn, which any replica may have served.
"""

import asyncio
import time
from collections import deque
from typing import Any

import msgspec

from pdproxy.flow.history import WARM_S, PromptHistory
from pdproxy.ledger.client import TIMEOUT_S
from pdproxy.ledger.side_loop import SideLoop
from pdproxy.ledger.store import Ledgers

_MAX_PROMPTS_IN_ENTRY = 1000
_MAX_ENTRIES = 2400
_ENTRIES_PER_READ = 200
_decode = msgspec.msgpack.Decoder(tuple[float, list[tuple[bytes, int]]]).decode


class SharedHistory:
    def __init__(self, history: PromptHistory, region: str, ledgers: Ledgers) -> None:
        self._history = history
        self._redis: Any = ledgers.client
        self._key = ledgers.key("regions", "prompts", region)
        self._unshared: deque[tuple[bytes, int, str]] = deque(maxlen=_MAX_PROMPTS_IN_ENTRY)
        self._last_read = b"0"
        self._loop = SideLoop("prompt history", self._exchange, timeout_s=TIMEOUT_S)

    def start(self, interval_s: float) -> None:
        if self._redis is not None:
            self._history.share = lambda *prompt: self._unshared.append(prompt)
            self._loop.start(interval_s)

    async def close(self) -> None:
        self._history.share = None
        await self._loop.close()

    async def _exchange(self) -> None:
        """What Redis misses is not sent again, since a conversation's next turn takes its place."""
        if self._unshared:
            prompts = msgspec.msgpack.encode((time.time(), [each[:2] for each in self._unshared]))
            entry = {
                "prompts": prompts,
                "tenants": msgspec.msgpack.encode([each[2] for each in self._unshared]),
            }
            self._unshared.clear()
            await self._redis.xadd(self._key, entry, maxlen=_MAX_ENTRIES)
            await self._redis.expire(self._key, int(WARM_S))
        unread = await self._redis.xrange(self._key, b"(" + self._last_read, count=_ENTRIES_PER_READ)
        for entry_id, fields in unread:
            self._last_read = entry_id
            written_at, lengths = _decode(fields[b"prompts"])
            served_at = time.monotonic() - max(0.0, time.time() - written_at)
            # The tenants stand apart, since 0.2.0 shares this stream during an upgrade and knows of none.
            tenants = (
                msgspec.msgpack.decode(fields[b"tenants"]) if b"tenants" in fields else [""] * len(lengths)
            )
            for (fingerprint, tokens), tenant in zip(lengths, tenants, strict=True):
                self._history.learn(fingerprint, tokens, served_at, tenant)
            await asyncio.sleep(0)
