"""The endpoints that can hand KV to each other, and which of them are usable now."""

import asyncio
import ssl
import time
from collections.abc import Callable, Iterable
from typing import Any

import aiohttp
import structlog

from pdproxy.engines import HANDSHAKES
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.health import Breaker, Health, State
from pdproxy.fleet.probe import Access, Prober
from pdproxy.fleet.settings import EndpointSettings, PoolSettings
from pdproxy.routing.claims import Role
from pdproxy.upstream.origin import Origin

log = structlog.get_logger()


class Pool:
    def __init__(self, name: str, settings: PoolSettings, session: aiohttp.ClientSession) -> None:
        self.name = name
        self.settings = settings
        self.handshake = HANDSHAKES[settings.engine]()
        self.endpoints: dict[str, Endpoint] = {}
        self.usable: dict[Role, list[Endpoint]] = {role: [] for role in Role}
        self.models: dict[str, dict[str, Any]] = {}
        """What `/v1/models` lists for this pool, by id."""
        self.on_change: Callable[[], None] = lambda: None
        """Called soon after anything that routing should know may have changed."""
        self.on_restart: Callable[[str], None] = lambda name: None
        key, ca_file = settings.engine_api_key, settings.engine_ca_file
        self._access = Access(
            session,
            {"Authorization": f"Bearer {key.get_secret_value()}"} if key else {},
            ssl.create_default_context(cafile=ca_file) if ca_file else None,
        )
        self._probers: dict[str, Prober] = {}
        self._pairs: dict[tuple[str, str], Breaker] = {}
        self._next_refresh: asyncio.TimerHandle | None = None
        for role, listed in ((Role.PREFILL, settings.prefill), (Role.DECODE, settings.decode)):
            for endpoint in listed:
                self.add(endpoint, role, slow_start=False)

    def add(self, settings: EndpointSettings, role: Role, *, slow_start: bool = True) -> None:
        origin = Origin(settings.url, self._access.headers, self._access.tls, self.settings.connect_timeout_s)
        endpoint = Endpoint(settings, role, origin, Health(slow_start=slow_start))
        self.endpoints[endpoint.name] = endpoint
        self._probers[endpoint.name] = Prober(
            endpoint, self.handshake, self.settings, self._access, self._probed
        )

    async def close(self) -> None:
        tasks = [task for prober in self._probers.values() for task in prober.stop()]
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._next_refresh is not None:
            self._next_refresh.cancel()
        for endpoint in self.endpoints.values():
            endpoint.origin.close_idle()

    @property
    def probed(self) -> bool:
        return all(endpoint.health.state is not State.UNKNOWN for endpoint in self.endpoints.values())

    @property
    def can_fall_back(self) -> bool:
        return self.handshake.serves_whole and self.settings.decode_fallback

    @property
    def can_serve(self) -> bool:
        return bool(self.usable[Role.DECODE]) and (bool(self.usable[Role.PREFILL]) or self.can_fall_back)

    def avoided_pairs(self, now: float) -> set[tuple[str, str]]:
        return {pair for pair, breaker in self._pairs.items() if breaker.is_open(now)}

    def set_draining(self, endpoint: Endpoint, draining: bool) -> None:
        endpoint.draining = draining
        self.refresh()

    def prober(self, endpoint: Endpoint) -> Prober:
        return self._probers[endpoint.name]

    async def is_dead(self, endpoint: Endpoint) -> bool:
        prober = self._probers.get(endpoint.name)
        return prober is None or await prober.is_dead()

    def succeeded(self, prefill: Endpoint | None, decode: Endpoint | None) -> None:
        for endpoint in (prefill, decode):
            if endpoint is not None:
                endpoint.health.breaker.succeeded()
        if self._pairs and prefill is not None and decode is not None:
            self._pairs.pop((prefill.name, decode.name), None)

    def failed(self, endpoint: Endpoint) -> None:
        if endpoint.health.breaker.failed(time.monotonic()):
            log.warning("endpoint_ejected", pool=self.name, endpoint=endpoint.name)
            self.refresh()

    def transfer_failed(self, prefill: Endpoint, decode: Endpoint) -> None:
        if self._pairs.setdefault((prefill.name, decode.name), Breaker()).failed(time.monotonic()):
            log.warning("pair_avoided", pool=self.name, prefill=prefill.name, decode=decode.name)
            self.refresh()

    def refresh(self) -> None:
        if self._next_refresh is not None:
            self._next_refresh.cancel()
            self._next_refresh = None
        now = time.monotonic()
        for role in Role:
            enabled = [e for e in self.endpoints.values() if e.role is role and not e.draining]
            healthy = [endpoint for endpoint in enabled if endpoint.health.is_healthy(now)]
            # Silence may be our own blindness, so the silent are tried when nothing else can serve.
            last_resort = role is Role.DECODE or not self.can_fall_back
            self.usable[role] = healthy or [
                e for e in enabled if last_resort and e.health.state is State.SILENT
            ]
        self.models = _models(self.settings.models, self.endpoints.values())
        self.on_change()

    def _probed(self, endpoint: Endpoint, before: State, restarted: bool) -> None:
        state = endpoint.health.state
        if restarted:
            log.info("endpoint_restarted", pool=self.name, endpoint=endpoint.name)
            self.on_restart(endpoint.name)
        if state is before:
            # Ejections end and slow starts go on by the clock. One refresh serves a whole round of probes.
            if self._next_refresh is None:
                delay_s = self.settings.probe_interval_s / 2
                self._next_refresh = asyncio.get_running_loop().call_later(delay_s, self.refresh)
            return
        say = log.info if state is State.UP else log.warning
        say(f"endpoint_{state}", pool=self.name, endpoint=endpoint.name, problem=endpoint.health.problem)
        self.refresh()
        if state is State.SILENT:
            for notify in list(endpoint.on_silence):
                notify(endpoint)


def _models(configured: list[str], endpoints: Iterable[Endpoint]) -> dict[str, dict[str, Any]]:
    listed = {name: model for endpoint in endpoints for name, model in endpoint.models.items()}
    if not configured:
        return listed
    made_up = {"object": "model", "created": 0, "owned_by": "pdproxy"}
    return {name: listed.get(name) or {"id": name, **made_up} for name in configured}
