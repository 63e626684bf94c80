"""A replica: its pools, its ledger and its two listeners."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self

import structlog
from aiohttp import web
from prometheus_client import CollectorRegistry

from pdproxy import __version__
from pdproxy.app.accounting import start_accounting
from pdproxy.app.observing import start_observing
from pdproxy.app.pool_manager import PoolManager
from pdproxy.app.regions import start_regions
from pdproxy.app.storing import start_storing
from pdproxy.billing.usage_file import UsageFile
from pdproxy.config import ConfigError
from pdproxy.fleet.settings import PoolSettings
from pdproxy.flow.pools import Pools
from pdproxy.flow.settings import FlowSettings
from pdproxy.front import models, other_routers
from pdproxy.front.admin import AdminAccess, admin_app
from pdproxy.front.listener import Listener
from pdproxy.front.routes import Routes
from pdproxy.ledger.store import Ledgers
from pdproxy.observe.metrics import Metrics
from pdproxy.observe.state import fleet_state
from pdproxy.pipeline import Observer, Pipeline, Preparer
from pdproxy.settings import Settings

log = structlog.get_logger()


class Worker(NamedTuple):
    """One of several processes on the same ports."""

    number: int
    folder: Path
    """Where the workers meet to merge their metrics."""


class App:
    """A replica. It serves from the start of `async with` to its end."""

    def __init__(self, settings: Settings, worker: Worker | None = None) -> None:
        self.settings = settings
        self.ledgers = Ledgers(settings.redis)
        self.pools = Pools(self.ledgers)
        self.metrics = Metrics(self.state, self.ledgers)
        self.observers: list[Observer] = []
        self.preparers: list[Preparer] = []
        self.usage_file: UsageFile | None = None
        self.lost_records = False
        """It has stopped with usage records that neither the file nor the log would take."""
        self.routes = Routes()
        self.registry = CollectorRegistry()
        self.pool_manager = PoolManager(
            self.pools, self.ledgers, lambda *labels: self.metrics.kv_events.labels(*labels).inc()
        )
        admin_access = AdminAccess(settings)
        self.admin = admin_app(admin_access, self.pool_manager.edits, self.state)
        other_routers.add_routes(self.admin, self.pool_manager.edits, self.state)
        self.on_listening: list[Callable[[], Awaitable[None]]] = []
        """Called once both listeners are open and their ports are known."""
        self.on_reload: list[Callable[[Settings], None]] = [admin_access.configure]
        self.live_settings = {*PoolSettings.model_fields, *FlowSettings.model_fields, "pools", "aliases"}
        """The settings that a reload applies. The rest need a restart."""
        self.live_settings.add("admin_token")
        self.config_state: dict[str, Any] = {"reloads": 0, "problem": None, "needs_restart": []}
        self.port = self.admin_port = 0
        self.worker = worker
        self._stack = AsyncExitStack()

    def state(self) -> dict[str, Any]:
        return {
            **fleet_state(self.pools, self.ledgers),
            "ready": self.clients.ready,
            "open_requests": len(self.clients.drain.open),
            "buffered_bytes": self.clients.memory.held_bytes,
            "region": self.settings.region,
            "regions": self.pools.regions.describe() if self.pools.regions else [],
            "config": self.config_state,
            "version": __version__,
        }

    async def open_pools(self, stack: AsyncExitStack) -> None:
        """Begin to find and probe the endpoints."""
        stack.push_async_callback(self.ledgers.close)
        await self.pool_manager.open(self.settings, stack)

    async def reload(self, settings: Settings) -> None:
        """Raises ConfigError, having changed nothing, if the settings cannot work."""
        await self.pool_manager.configure(settings)
        for apply in self.on_reload:
            apply(settings)

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            await self.open_pools(stack)
            await asyncio.gather(self.ledgers.start(), self.pool_manager.edits.start())
            await start_observing(self, stack)
            await self._start_pipeline(stack)
            await self._open_admin(stack)
            await self._open_clients(stack)
            for listening in self.on_listening:
                await listening()
            self._stack = stack.pop_all()
        log.info("listening", host=self.settings.host, port=self.port, admin_port=self.admin_port)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def _start_pipeline(self, stack: AsyncExitStack) -> None:
        gate = await start_accounting(self, stack)
        regions, peer_auth = start_regions(self, stack) if self.settings.regions else (None, None)
        routes, pools, limits = self.routes, self.pools, self.pool_manager.limits
        routes[models.PREFIX] = models.models_route(pools, gate.visible)
        self.clients = Pipeline(
            self.settings,
            limits,
            routes,
            gate,
            peer_auth,
            pools,
            regions,
            self.preparers,
            self.observers,
            self.usage_file,
        )
        stack.push_async_callback(self.clients.close)
        self.preparers.append(gate.check_model)
        start_storing(self, regions, gate.check_tokens, stack)

    async def _open_admin(self, stack: AsyncExitStack) -> None:
        settings = self.settings
        runner = web.AppRunner(self.admin, access_log=None, shutdown_timeout=1.0)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        try:
            await web.TCPSite(
                runner, settings.admin_host, settings.admin_port, reuse_port=bool(self.worker)
            ).start()
        except OSError as error:
            raise listen_error(settings.admin_host, settings.admin_port, "--admin-port", error) from None
        self.admin_port = runner.addresses[0][1]

    async def _open_clients(self, stack: AsyncExitStack) -> None:
        settings = self.settings
        listener = Listener(self.clients.handle, settings.client_timeout_s)
        try:
            self.port = await listener.start(
                settings.host, settings.port, _tls(settings), reuse_port=bool(self.worker)
            )
        except OSError as error:
            raise listen_error(settings.host, settings.port, "--port", error) from None
        stack.push_async_callback(listener.close)


def listen_error(host: str, port: int, flag: str, error: OSError) -> ConfigError:
    return ConfigError(
        f"cannot listen on {host}:{port} ({error.strerror}). Free it, or choose another with {flag}."
    )


def _tls(settings: Settings) -> ssl.SSLContext | None:
    if settings.tls_cert_file is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert_file, settings.tls_key_file, password=lambda: "")
    except OSError:
        raise ConfigError(
            "tls_cert_file: it must be a PEM chain, and tls_key_file its unencrypted key"
        ) from None
    return context
