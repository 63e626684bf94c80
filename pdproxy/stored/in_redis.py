"""Stored responses in Redis, where every replica finds them."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files
from typing import Any, TypeVar

from redis.exceptions import ConnectionError as RedisConnectionError

from pdproxy.common.tasks import Tasks
from pdproxy.ledger.client import MAX_CONNECTIONS, Client, close_client, make_client
from pdproxy.ledger.guard import Events, Guard, RedisAway
from pdproxy.ledger.keys import key_name
from pdproxy.ledger.url import parse_url
from pdproxy.stored.store import RECORD_OVERHEAD_BYTES, Found, Limits, Saved, unavailable

TIMEOUT_S = 3.0
"""For a whole operation. While Redis hangs, this is how long the end of each answer is held back."""
_FIRST_TRY_S = 1.0
_EVENTS = Events("response_store_down", "response_store_up")
_SCRIPT = files(__package__).joinpath("index.lua").read_text()

T = TypeVar("T")


class RedisStore:
    """It has connections of its own, so that a large chain never delays the ledger or the rate limits."""

    def __init__(self, url: str, prefix: str, limits: Limits) -> None:
        self._url = parse_url(url)
        self._client: Any = make_client(self._url, TIMEOUT_S)
        self._closing = Tasks()
        self._prefix = prefix
        self._limits = limits
        self._guard = Guard(TIMEOUT_S, at_once=MAX_CONNECTIONS, events=_EVENTS)

    async def close(self) -> None:
        await self._closing.close()
        await close_client(self._client)

    async def load(self, tenant: str, response_id: str) -> Found | None:
        async def load() -> Found | None:
            if not (reply := await self._run(tenant, [], "find", response_id)):
                return None
            ids = [each.decode() for each in reversed(reply[2:])]
            records = await self._client.mget(self._keys(tenant, ids))
            return None if None in records else Found(ids, records, bool(reply[0]), bool(reply[1]))

        return await self._carry_out(load)

    async def save(self, tenant: str, ids: list[str], record: bytes) -> Saved:
        ttl_s, tenant_bytes, chain_bytes = self._limits
        sizes = (len(record) + RECORD_OVERHEAD_BYTES, math.ceil(ttl_s * 1000), tenant_bytes, chain_bytes)
        change = partial(self._change, tenant, ids[::-1], "save", record, *sizes, *ids[::-1])
        return Saved((await self._carry_out(change)).decode())

    async def delete(self, tenant: str, response_id: str) -> bool:
        return bool(
            await self._carry_out(partial(self._change, tenant, [response_id], "delete", response_id))
        )

    async def _change(self, tenant: str, ids: list[str], *arguments: str | bytes | int) -> Any:
        outcome, *dropped = await self._run(tenant, ids, *arguments)
        if dropped:
            await self._client.unlink(*self._keys(tenant, [each.decode() for each in dropped]))
        return outcome

    async def _run(self, tenant: str, ids: list[str], *arguments: str | bytes | int) -> Any:
        keys = self._keys(tenant, ["links", "order", *ids])
        return await self._client.eval(_SCRIPT, len(keys), *keys, *arguments)

    def _keys(self, tenant: str, names: list[str]) -> list[str]:
        """A tenant's keys share a Cluster slot. Ids are checked to be plain, so they need no escaping."""
        start = key_name(self._prefix, f"responses/{tenant}")
        return [f"{start}:{name}" for name in names]

    async def _carry_out(self, operation: Callable[[], Awaitable[T]]) -> T:
        try:
            return await self._guard.call(partial(self._try_twice, operation))
        except RedisAway:
            raise unavailable() from None

    async def _try_twice(self, operation: Callable[[], Awaitable[T]]) -> T:
        """A firewall or a failover silences all idle connections at once, so the second try has new ones."""
        client = self._client
        try:
            async with asyncio.timeout(_FIRST_TRY_S):
                return await operation()
        except TimeoutError:
            if self._client is client:
                self._client = make_client(self._url, TIMEOUT_S)
                self._closing.spawn(_close_later(client), "old store connections")
        except RedisConnectionError:
            pass  # The connection was closed, and has left the pool.
        return await operation()


async def _close_later(client: Client) -> None:
    try:
        await asyncio.sleep(TIMEOUT_S)  # Other operations may still be using it.
    finally:
        await close_client(client)
