"""Opens the pools that the settings name, and replaces them on a reload without cutting a request."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

import aiohttp

from pdproxy.common.repeat import wait_until
from pdproxy.common.tasks import Tasks
from pdproxy.config import ConfigError
from pdproxy.fleet.edits import Edits
from pdproxy.fleet.pool import Pool
from pdproxy.fleet.settings import PoolSettings
from pdproxy.flow.dispatch import Dispatcher
from pdproxy.flow.pool_flow import Flow
from pdproxy.flow.pools import Pools
from pdproxy.flow.settings import FlowSettings
from pdproxy.ledger.store import Ledgers
from pdproxy.settings import Settings
from pdproxy.upstream.origin import IDLE_S

if TYPE_CHECKING:
    from pdproxy.fleet.kv_events.follower import KvEvents

_FIRST_PROBES_S = 10.0


class PoolManager:
    def __init__(self, pools: Pools, ledgers: Ledgers, count_event: Callable[[str, str], None]) -> None:
        self.edits = Edits(ledgers)
        self._pools = pools
        self._ledgers = ledgers
        self._count_event = count_event
        self._events: KvEvents | None = None
        self.limits = FlowSettings()
        """Shared by every flow, and changed in place."""
        self._retiring = Tasks()

    async def open(self, settings: Settings, stack: AsyncExitStack) -> None:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_S)
        self.session = await stack.enter_async_context(
            aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        )
        if settings.kv_events.enabled:
            from pdproxy.fleet.kv_events.follower import KvEvents

            self._events = KvEvents(settings.kv_events, self._count_event)
            stack.push_async_callback(self._events.close)
        stack.push_async_callback(self._close)
        await self.configure(settings)

    async def configure(self, settings: Settings) -> None:
        """Raises ConfigError, having changed nothing, if a pool cannot be made."""
        wanted, before = settings.pool_settings(), self._pools.flows
        fresh = await self._prepare(wanted)
        for name in FlowSettings.model_fields:
            setattr(self.limits, name, getattr(settings, name))
        replaced = [flow for name, flow in before.items() if name in fresh or name not in wanted]
        for flow in replaced:
            flow.dispatcher.stop_following()
        flows = {name: self._flow(fresh[name]) if name in fresh else before[name] for name in wanted}
        self._pools.flows, self._pools.aliases = flows, settings.aliases
        self.edits.pools = {name: flow.pool for name, flow in flows.items()}
        for name, flow in flows.items():
            flow.pool.configure(wanted[name])
            self.edits.apply_to(flow.pool)
        for flow in replaced:
            flow.has_successor = self._pools.has_successor
            flow.dispatcher.retire()
            self.edits.retiring.add(flow.pool)
            self._retiring.spawn(self._retire(flow), f"retire {flow.pool.name}")

    async def _prepare(self, wanted: dict[str, PoolSettings]) -> dict[str, Pool]:
        """The pools that must be made anew. On a reload they are probed before they take over."""
        fresh: dict[str, Pool] = {}
        flows = self._pools.flows
        try:
            for name, settings in wanted.items():
                if not (name in flows and flows[name].pool.can_take_on(settings)):
                    fresh[name] = self._pool(name, settings, is_remembered=await self.edits.recall(name))
            if flows:
                await wait_until(lambda: all(pool.probed for pool in fresh.values()), _FIRST_PROBES_S)
        except BaseException:
            await asyncio.gather(*(pool.close() for pool in fresh.values()))
            raise
        return fresh

    def _pool(self, name: str, settings: PoolSettings, *, is_remembered: bool) -> Pool:
        try:
            pool = Pool(name, settings, self.session, is_remembered=is_remembered)
        except ValueError as error:
            raise ConfigError(str(error)) from None
        self.edits.attach(pool)
        return pool

    def _flow(self, pool: Pool) -> Flow:
        dispatcher = Dispatcher(pool, self._ledgers.open(pool.name), self.limits, self._events)
        return Flow(dispatcher, self.limits, self._pools.history)

    async def _retire(self, flow: Flow) -> None:
        try:
            await wait_until(lambda: not flow.open_requests)
        finally:
            self.edits.retiring.discard(flow.pool)
            await _close(flow)
        if flow.pool.name not in self._pools.flows:
            await self._ledgers.close_pool(flow.pool.name)

    async def _close(self) -> None:
        await self.edits.close()
        await asyncio.gather(*map(_close, self._pools.flows.values()))
        await self._retiring.close()


async def _close(flow: Flow) -> None:
    await flow.pool.close()
    flow.dispatcher.close()
