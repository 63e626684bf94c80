"""Stored responses in Redis, where every replica finds them."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.resources import files
from typing import Any

import structlog

from pdproxy.ledger.client import REDIS_ERRORS, close_client, make_client
from pdproxy.ledger.keys import key_name
from pdproxy.ledger.url import parse_url
from pdproxy.stored.store import RECORD_OVERHEAD_BYTES, Found, Limits, Saved, unavailable

TIMEOUT_S = 3.0
"""For a whole operation. While Redis hangs, this is how long the end of each answer is held back."""
_MAX_CONNECTIONS = 32
_SCRIPT = files(__package__).joinpath("index.lua").read_text()

log = structlog.get_logger()


class RedisStore:
    """It has connections of its own, so that a large chain never delays the ledger or the rate limits."""

    def __init__(self, url: str, prefix: str, limits: Limits) -> None:
        self._client: Any = make_client(parse_url(url), TIMEOUT_S)
        self._prefix = prefix
        self._limits = limits
        self._connections = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._failing = False

    async def close(self) -> None:
        await close_client(self._client)

    async def load(self, tenant: str, response_id: str) -> Found | None:
        async with self._operation():
            reply = await self._run(tenant, [], "find", response_id)
            if not reply:
                return None
            ids = [each.decode() for each in reversed(reply[2:])]
            records = await self._client.mget(self._keys(tenant, ids))
        return None if None in records else Found(ids, records, bool(reply[0]), bool(reply[1]))

    async def save(self, tenant: str, ids: list[str], record: bytes) -> Saved:
        ttl_s, tenant_bytes, chain_bytes = self._limits
        sizes = (len(record) + RECORD_OVERHEAD_BYTES, math.ceil(ttl_s * 1000), tenant_bytes, chain_bytes)
        async with self._operation():
            outcome, *dropped = await self._run(tenant, ids[::-1], "save", record, *sizes, *ids[::-1])
            await self._remove_records(tenant, dropped)
        return Saved(outcome.decode())

    async def delete(self, tenant: str, response_id: str) -> bool:
        async with self._operation():
            existed, *dropped = await self._run(tenant, [response_id], "delete", response_id)
            await self._remove_records(tenant, dropped)
        return bool(existed)

    async def _run(self, tenant: str, ids: list[str], *arguments: str | bytes | int) -> Any:
        keys = self._keys(tenant, ["links", "order", *ids])
        return await self._client.eval(_SCRIPT, len(keys), *keys, *arguments)

    async def _remove_records(self, tenant: str, ids: list[bytes]) -> None:
        if ids:
            await self._client.unlink(*self._keys(tenant, [each.decode() for each in ids]))

    def _keys(self, tenant: str, names: list[str]) -> list[str]:
        """A tenant's keys share a Cluster slot. Ids are checked to be plain, so they need no escaping."""
        start = key_name(self._prefix, f"responses/{tenant}")
        return [f"{start}:{name}" for name in names]

    @asynccontextmanager
    async def _operation(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(TIMEOUT_S), self._connections:
                yield
        except REDIS_ERRORS as error:
            if not self._failing:
                # Only the error's class: Redis quotes a refused command's arguments, which hold prompts.
                log.warning("response_store_down", cause=type(error).__name__)
            self._failing = True
            raise unavailable() from None
        if self._failing:
            log.info("response_store_up")
        self._failing = False
