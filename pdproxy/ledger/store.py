"""Every pool's ledger, in memory or in Redis as the settings say."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from pdproxy.ledger.client import MAX_CONNECTIONS, TIMEOUT_S, Client, close_client, make_client
from pdproxy.ledger.guard import Guard, RedisAway
from pdproxy.ledger.keys import key_name
from pdproxy.ledger.memory import Ledger
from pdproxy.ledger.servers import Servers
from pdproxy.ledger.session import RedisSession
from pdproxy.ledger.settings import RedisSettings
from pdproxy.ledger.shared import Counters, SharedLedger
from pdproxy.ledger.url import parse_url
from pdproxy.ledger.wire import Limits
from pdproxy.routing.mirror import Mirror

START_TIMEOUT_S = 0.8
_REST_S = 2.0
"""After a failure, `ask` leaves Redis alone for this long, so that an outage delays few requests."""


class Ledgers:
    def __init__(self, settings: RedisSettings, limits: Limits | None = None) -> None:
        self._settings = settings
        self._limits = limits or Limits()
        self._servers = (
            Servers(parse_url(settings.redis_url.get_secret_value())) if settings.redis_url else None
        )
        self._ledgers: dict[str, Ledger] = {}
        self._sessions: dict[str, RedisSession] = {}
        self._started = False
        self._asking = Guard(TIMEOUT_S, at_once=MAX_CONNECTIONS, rest_s=_REST_S)
        self.counters = Counters()
        self.client: Client | None = make_client(self._servers.url) if self._servers else None
        """For other state in the same Redis. Name its keys with `key`."""

    def key(self, group: str, *parts: str) -> str:
        """A key under the prefix and format version, from any text. One group's keys share a Cluster slot."""
        return key_name(self._settings.redis_prefix, group, *parts)

    async def ask(self, command: Callable[[Client], Awaitable[Any]], otherwise: Any = None) -> Any:
        """For a request that can do without the answer. It gets `otherwise` if Redis is unset or away."""
        if self.client is not None:
            with contextlib.suppress(RedisAway):
                return await self._asking.call(partial(command, self.client))
        return otherwise

    async def exists(self, pool: str) -> bool:
        """Whether Redis answers, and a replica has had this pool's ledger there lately."""
        return bool(await self.ask(lambda client: client.exists(self.key(f"pool/{pool}", "state"))))

    def open(self, pool: str) -> Ledger:
        """The pool's ledger, usable at once. Replicas that open the same name share it."""
        if pool not in self._ledgers:
            mirror = Mirror(self._limits.pins)
            self._ledgers[pool] = (
                self._share(pool, mirror, self._servers) if self._servers else Ledger(mirror)
            )
        return self._ledgers[pool]

    async def close_pool(self, pool: str) -> None:
        """Release this replica's share. Bookings that are still open can be released as usual."""
        self._ledgers.pop(pool, None)
        if session := self._sessions.pop(pool, None):
            await session.close()

    async def start(self) -> None:
        """Join Redis, and wait a moment for it. A slower join goes on in the background."""
        self._started = True
        sessions = list(self._sessions.values())
        for session in sessions:
            session.start()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(START_TIMEOUT_S):
                for session in sessions:
                    await session.synced.wait()

    async def close(self) -> None:
        self._started = False
        await asyncio.gather(*map(self.close_pool, list(self._ledgers)))
        if self.client is not None:
            await close_client(self.client)

    @property
    def synced(self) -> bool:
        """Every pool's first load from Redis is over, whether or not it worked."""
        return all(session.synced.is_set() for session in self._sessions.values())

    @property
    def degraded(self) -> bool:
        """Whether some pool is routing without Redis."""
        return any(session.state == "degraded" for session in self._sessions.values())

    @property
    def replicas(self) -> int:
        """The number of replicas, this one included, as Redis last reported it."""
        return max((session.ledger.replicas for session in self._sessions.values()), default=1)

    def status(self) -> dict[str, Any]:
        states = {session.state for session in self._sessions.values()}
        problems = (session.problem for session in self._sessions.values() if session.state == "degraded")
        return {
            "backend": "redis" if self._servers else "memory",
            "state": next((state for state in ("degraded", "connecting") if state in states), "connected"),
            "degraded": self.degraded,
            "problem": next((problem or "Redis answers slowly" for problem in problems), None),
            "replicas": self.replicas,
        }

    def _share(self, pool: str, mirror: Mirror, servers: Servers) -> Ledger:
        ledger = SharedLedger(mirror, self._settings.redis_wait_s, self.counters)
        session = RedisSession(pool, self.key(f"pool/{pool}"), ledger, servers, self._limits, self.counters)
        self._sessions[pool] = session
        if self._started:
            session.start()
        return ledger
