"""A replica: its pools, its ledger and its two listeners."""

import ssl
from contextlib import AsyncExitStack
from typing import Self

import structlog
from aiohttp import web

from pdproxy.app.accounting import start_accounting
from pdproxy.app.migrating import start_migrating
from pdproxy.app.observing import start_observing
from pdproxy.app.parts import Parts, Worker
from pdproxy.app.regions import start_regions
from pdproxy.app.storing import start_storing
from pdproxy.config import ConfigError
from pdproxy.front import models, trainers
from pdproxy.front.listener import Listener
from pdproxy.front.parser import MAX_HEADER_BYTES
from pdproxy.pipeline import Pipeline
from pdproxy.settings import Settings

log = structlog.get_logger()


class App(Parts):
    """A replica. It serves from the start of `async with` to its end."""

    def __init__(self, settings: Settings, worker: Worker | None = None) -> None:
        """Raises ConfigError for settings that it cannot start with, so `pdproxy check` finds those too."""
        if settings.require_keys and not (settings.api_keys or settings.tenants):
            raise ConfigError(
                "require_keys: there are no keys. Set PDPROXY_API_KEYS, `api_keys` or `tenants`"
            )
        self._tls = _tls(settings)
        super().__init__(settings, worker)

    async def open_pools(self, stack: AsyncExitStack) -> None:
        """Begin to find and probe the endpoints."""
        stack.push_async_callback(self.ledgers.close)
        await self.pool_manager.open(self.settings, stack)

    async def reload(self, settings: Settings) -> None:
        """Raises ConfigError, having changed nothing, if the settings cannot work."""
        if self.old_router is not None and settings.old_router is None:
            # The rest of the change would send it everything again, on terms that it cannot honour.
            raise ConfigError("old_router: removing it needs a restart")
        await self.pool_manager.configure(settings)
        for apply in self.on_reload:
            apply(settings)

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            await self.pool_manager.edits.start()  # A pool must know its salts before it checks a server.
            await self.open_pools(stack)
            await self.ledgers.start()
            await start_observing(self, stack)
            await start_migrating(self, stack)
            await self._start_pipeline(stack)
            if self.before_listening is not None:
                await self.before_listening()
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
            self.old_router,
            self.preparers,
            self.observers,
            self.usage_file,
        )
        stack.push_async_callback(self.clients.close)
        routes[trainers.FINISH_SESSION] = trainers.finish_session_route(pools, self.clients.body_reader.read)
        if self.settings.trainer_networks:
            workers = trainers.workers_route(self.workers, self.admin_access, self.settings)
            routes.add_probe(workers, trainers.WORKERS)
        self.preparers.extend((self.admin_access.steer, gate.check_model))
        start_storing(self, regions, gate.check_tokens, stack)

    async def _open_admin(self, stack: AsyncExitStack) -> None:
        settings = self.settings
        runner = web.AppRunner(
            self.admin, access_log=None, shutdown_timeout=1.0, max_line_size=MAX_HEADER_BYTES
        )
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
        listener = Listener(self.clients.handle, settings)
        try:
            self.port = await listener.start(self._tls, reuse_port=bool(self.worker))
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
