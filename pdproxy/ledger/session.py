"""Keeps one pool's ledger joined to Redis, through every kind of outage."""

import asyncio
import contextlib
import itertools
import random
import secrets
import time

import structlog

from pdproxy.common.tasks import Tasks
from pdproxy.ledger.link import Link, LinkError
from pdproxy.ledger.membership import Membership
from pdproxy.ledger.replay import replay
from pdproxy.ledger.servers import Servers
from pdproxy.ledger.shared import Counters, SharedLedger
from pdproxy.ledger.wire import Limits

JOIN_TIMEOUT_S = 2.0
LEAVE_TIMEOUT_S = 0.5
MAX_RETRY_S = 1.0
RELOCATE_S = 1.0

log = structlog.get_logger()


class RedisSession:
    def __init__(
        self, pool: str, base: str, ledger: SharedLedger, servers: Servers, limits: Limits, counters: Counters
    ) -> None:
        self.ledger = ledger
        self.synced = asyncio.Event()
        """The first attempt to load the ledger is over, whether or not it worked."""
        self.problem: str | None = None
        """Why this replica is routing without Redis, if it is."""
        self._pool = pool
        self._base = base
        self._servers = servers
        self._limits = limits
        self._counters = counters
        self._replica = secrets.token_hex(6)
        self._sequence = itertools.count(1)
        self._joined = False
        self._replayed_ms = 0
        self._left_at = time.monotonic()
        self._tasks = Tasks()

    @property
    def state(self) -> str:
        if self.problem is not None or self.ledger.slow:
            return "degraded"
        return "connected" if self._joined else "connecting"

    def start(self) -> None:
        if not self._tasks:
            self._tasks.keep_running(self._run, f"ledger:{self._pool}")

    async def close(self) -> None:
        await self._tasks.close()

    async def _run(self) -> None:
        retry_s = 0.0
        while True:
            began = time.monotonic()
            try:
                await self._stay()
            except (LinkError, OSError) as error:
                self._report(str(error) or "Redis does not answer")
            except Exception as error:  # Whatever went wrong, the replica must get to join again.
                log.exception("ledger failed", pool=self._pool)
                self._report(repr(error))
            self.synced.set()
            if time.monotonic() - self._left_at > self._limits.lease_s:
                self.ledger.peers.clear()
                self.ledger.make_room()
            lasted = time.monotonic() - began > MAX_RETRY_S
            retry_s = 0.0 if lasted else min(2 * retry_s + 0.02, MAX_RETRY_S)
            await asyncio.sleep(retry_s * random.uniform(0.5, 1))

    async def _stay(self) -> None:
        """Connect, join, and stay joined until the connection ends or `close` is called."""
        address = await self._servers.locate(self._base)
        async with asyncio.timeout(JOIN_TIMEOUT_S):
            link = await self._servers.connect(address)
        membership = Membership(link, self.ledger, self._base, self._replica, self._sequence)
        try:
            async with asyncio.timeout(JOIN_TIMEOUT_S):
                await membership.join(self._limits.script(), self._servers.url.db)
            log.info("ledger joined", pool=self._pool, redis=str(address), replicas=self.ledger.replicas)
            await self._take_part(membership)
        except asyncio.CancelledError:
            with contextlib.suppress(LinkError, TimeoutError):
                async with asyncio.timeout(LEAVE_TIMEOUT_S):
                    await membership.leave()
            raise
        finally:
            link.end("closed")

    async def _take_part(self, membership: Membership) -> None:
        self._joined, self.problem = True, None
        chores = Tasks()
        replaying = chores.spawn(self._replay(membership), f"replay:{self._pool}")
        if self._servers.url.topology == "sentinel":
            chores.keep_running(lambda: self._follow_master(membership.link), f"sentinel:{self._pool}")
        try:
            await self._beat(membership)
        finally:
            self._joined, self._left_at = False, time.monotonic()
            if replaying.done() and not replaying.exception() and replaying.result():
                self._replayed_ms = membership.now_ms  # Events have brought every prompt since.
            await chores.close()

    async def _beat(self, membership: Membership) -> None:
        ended, was_slow = membership.link.ended, False
        while not (await asyncio.wait([ended], timeout=self._limits.beat_s))[0]:
            if self.ledger.slow and not was_slow:
                log.warning("ledger degraded", pool=self._pool, problem="Redis answers slowly")
            elif was_slow and not self.ledger.slow:
                log.info("ledger recovered", pool=self._pool)
            was_slow = self.ledger.slow
            membership.beat(self._limits.missed_beats)
        raise LinkError(ended.result())

    async def _replay(self, membership: Membership) -> bool:
        """Read the cached prompts that were stored while away. False if the connection ended first."""
        try:
            await replay(membership.link, self._base, self.ledger, self._replayed_ms, membership.now_ms)
        except LinkError:
            return False
        except ValueError as error:
            log.warning("cached prompts in Redis are unreadable", pool=self._pool, problem=str(error))
        self.synced.set()
        return True

    async def _follow_master(self, link: Link) -> None:
        """After a failover the old master goes on taking writes until Sentinel demotes it."""
        while True:
            await asyncio.sleep(RELOCATE_S)
            with contextlib.suppress(LinkError):
                if await self._servers.locate(self._base) != link.address:
                    link.end("Sentinel names a new master")

    def _report(self, problem: str) -> None:
        self._counters.errors += 1
        if problem != self.problem:
            log.warning("ledger degraded", pool=self._pool, problem=problem)
        self.problem = problem
