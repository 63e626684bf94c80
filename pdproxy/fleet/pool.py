"""The endpoints that serve a model together: the parts of `fleet`, joined round one roster."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterable
from functools import partial

import aiohttp

from pdproxy.common.repeat import repeat
from pdproxy.common.tasks import Tasks
from pdproxy.common.tls import client_context
from pdproxy.fleet import catalogue
from pdproxy.fleet.caches import Caches
from pdproxy.fleet.checking import Access
from pdproxy.fleet.departures import Departures
from pdproxy.fleet.discovery import Discovery
from pdproxy.fleet.endpoint import Endpoint, EndpointSpec, Server
from pdproxy.fleet.hangs import HangDetector
from pdproxy.fleet.health import State
from pdproxy.fleet.health_check import Checked, HealthCheck
from pdproxy.fleet.leases import AbandonedLeases
from pdproxy.fleet.monitor import Monitor
from pdproxy.fleet.reactions import Reactions
from pdproxy.fleet.registry import Registry
from pdproxy.fleet.roster import Roster
from pdproxy.fleet.settings import DNS, ROLES, UNSPLIT, PoolSettings
from pdproxy.fleet.unlike import UnlikePairs
from pdproxy.routing.claims import DECODE

_LIVE = {*ROLES, "models", "shape", "groups", "ranks", "converts_kv", "start_empty", "strip_billing_line"}
"""The settings that a running pool can take on."""
_PAUSE_PER_REFRESH = 10
"""Refreshes take at most about a tenth of the event loop's time."""


class Pool(Roster):
    def __init__(
        self, name: str, settings: PoolSettings, session: aiohttp.ClientSession, *, is_remembered: bool
    ) -> None:
        """Raises a ValueError if the settings cannot work here."""
        super().__init__(name, settings)
        self.models: catalogue.Models = {}
        self.lacking: dict[str, frozenset[str]] = {}
        """By model, the endpoints that do not serve it."""
        self.on_left: Callable[[Endpoint], None] = lambda endpoint: None
        self._tasks = Tasks()
        self.access = _access(settings, session, self._tasks)
        self.registry = Registry(self, self._start)
        self.departures = Departures()
        self.monitor = Monitor(self, self.access, self.refresh_soon)
        self.hangs = HangDetector(self, self.monitor)
        self.unlike_pairs = UnlikePairs()
        self.caches = caches = Caches(self, is_remembered=is_remembered)
        self.salts, self.salted, self.spoil = caches.salts, caches.salted, caches.spoil
        self.abandoned_leases = AbandonedLeases(caches.spoil, self._tasks)
        self._reactions = Reactions(self, self.monitor, caches, self.unlike_pairs, self.refresh)
        self._drained: frozenset[str] = frozenset()
        self._next_refresh: asyncio.TimerHandle | None = None
        self._may_refresh_at = 0.0
        self._fleet_changed = True
        """The endpoints, their models or their facts have changed since the last refresh."""
        self._started = self._closed = self._is_timed = False
        self._discovery = Discovery(name, settings, session, self._discovered)
        self.configure(settings)
        self._tasks.keep_running(partial(repeat, self._review, self.hangs.rest), f"review {name}")

    async def close(self) -> None:
        self._closed = True
        await self._discovery.close()
        for check in self.registry.checks.values():
            check.stop()
        await self._tasks.close()
        if self._next_refresh is not None:
            self._next_refresh.cancel()

    def endpoints_lacking(self, model: str) -> Collection[str]:
        """That is all of them if the pool no longer lists the model. An empty name rules out none."""
        return self.lacking.get(model, ()) if not model or model in self.models else self.endpoints

    # Which endpoints exist

    def can_take_on(self, settings: PoolSettings) -> bool:
        """Whether a reload can change this pool in place."""

        def fixed(of: PoolSettings) -> list[object]:
            dns = [each for each in of.listed() if each[1].url.startswith(DNS)]
            return [dns, {name: value for name, value in of if name not in _LIVE}]

        return fixed(self.settings) == fixed(settings)

    def configure(self, settings: PoolSettings) -> None:
        self.settings = settings
        listed = (each for each in settings.listed() if not each[1].url.startswith(DNS))
        self.registry.set_source("config", (EndpointSpec(*each, "config") for each in listed))
        self._fleet_changed = True
        self.refresh()

    def set_source(self, source: str, specs: Iterable[EndpointSpec]) -> None:
        """Replace the endpoints that one source lists."""
        if self.registry.set_source(source, filter(self.takes, specs)):
            self._fleet_changed = True
            self.refresh()

    def _discovered(self, source: str, specs: list[EndpointSpec]) -> None:
        self.departures.note(source, specs, self._drained, time.monotonic())
        self.set_source(source, specs)

    def takes(self, spec: EndpointSpec) -> bool:
        return self.unsplit == (spec.role_name == UNSPLIT)

    def set_drained(self, names: frozenset[str]) -> None:
        """Name the endpoints, or whole servers, that an operator has drained."""
        if names != self._drained:
            self._drained = names
            self.refresh()

    # Its servers

    @property
    def probed(self) -> bool:
        """Every endpoint known at the start has had its first health check."""
        self._started = self._started or (
            self._discovery.looked
            and self._next_refresh is None
            and not self._fleet_changed
            and all(each.server.health.state is not State.UNKNOWN for each in self.endpoints.values())
        )
        return self._started

    @property
    def discovery_problem(self) -> str | None:
        return self._discovery.problem

    async def is_dead(self, endpoint: Endpoint) -> bool:
        check = self.registry.checks.get(endpoint.server.url)
        return check is None or await check.is_dead()

    def _start(self, spec: EndpointSpec) -> HealthCheck:
        server = Server(spec, self.handshake, self.access, slow_start=self._started)
        server.versions.on_change = partial(self._reactions.version_or_pause_changed, server)
        self.caches.joined(server)
        return HealthCheck(server, self, self.registry.checks, self._checked)

    def _checked(self, checked: Checked) -> None:
        self._fleet_changed |= checked.learned or checked.restarted
        self._reactions.checked(checked)
        if checked.changed_state or self._fleet_changed:
            self.refresh_soon()

    # Working out what is usable

    def refresh_soon(self) -> None:
        """At once in a small pool. In a large one, changes that come together share a refresh."""
        if self._next_refresh is not None or self._closed:
            return
        if (wait_s := self._may_refresh_at - time.monotonic()) > 0:
            self._next_refresh = asyncio.get_running_loop().call_later(wait_s, self.refresh)
        else:
            self.refresh()

    async def _review(self) -> None:
        """Ejections, slow starts and avoided pairs end by the clock, and leaving endpoints as requests do."""
        if self._is_timed or self.monitor.pairs or not self._started:
            self.refresh_soon()
        self.monitor.review()
        await self.hangs.look()

    def refresh(self) -> None:
        now, cpu_s = time.monotonic(), time.thread_time()
        if self._next_refresh is not None:
            self._next_refresh.cancel()
            self._next_refresh = None
        left = self._update_endpoints()
        self._apply_drains()
        self._find_usable()
        self._pair()
        self._is_timed = any(each.leaving for each in self.endpoints.values()) or any(
            each.health.weight(now) < 1 for usable in self.usable.values() for each in usable
        )
        self.listener.endpoints_changed()
        for endpoint in left:
            self.unlike_pairs.forget(endpoint.server)
            self.on_left(endpoint)
            self.listener.endpoint_left(endpoint)
        self._may_refresh_at = now + _PAUSE_PER_REFRESH * (time.thread_time() - cpu_s)
        self._started = self._started or (bool(self.endpoints) and self.probed)
        # A pool that starts empty may yet be given the decodes of an earlier proxy.
        if self._started and self.usable[DECODE]:
            self.caches.pool_serves()
        if left:
            self._fleet_changed = True
            self.refresh_soon()

    def _update_endpoints(self) -> list[Endpoint]:
        """Returns those that have left."""
        if self._fleet_changed:
            self._fleet_changed = False
            self.registry.add_listed()
            lists = {name: each.models for name, each in self.endpoints.items() if not each.leaving}
            # While a pool has no endpoint at all, its models are unavailable rather than unknown.
            self.models = catalogue.served(self.settings.models, lists.values()) or self.models
            self.lacking = catalogue.lacking(lists)
        leaving = [each for each in self.endpoints.values() if each.leaving]
        return self.registry.remove_idle(leaving, self.listener.booked_endpoints()) if leaving else []

    def _apply_drains(self) -> None:
        for endpoint in self.endpoints.values():
            drained = endpoint.name in self._drained or endpoint.server.url in self._drained
            drained = drained or endpoint.leaving or endpoint.settings.drain
            if endpoint.draining and not drained and endpoint.version.weights:
                endpoint.awaits_version = True
                self._tasks.spawn(self._undrain(endpoint), f"undrain {endpoint.name}")
            endpoint.draining = drained

    async def _undrain(self, endpoint: Endpoint) -> None:
        """Weights that were changed during a drain are known before the endpoint's next request."""
        await endpoint.server.versions.read()
        endpoint.awaits_version = False
        self.refresh_soon()


def _access(settings: PoolSettings, session: aiohttp.ClientSession, tasks: Tasks) -> Access:
    key, ca_file = settings.engine_api_key, settings.engine_ca_file
    try:
        tls = client_context(ca_file) if ca_file else None
    except OSError:
        raise ValueError(f"engine_ca_file: {ca_file} holds no PEM certificate") from None
    headers = {"Authorization": f"Bearer {key.get_secret_value()}"} if key else {}
    return Access(session, headers, tls, settings.probe_timeout_s, settings.connect_timeout_s, tasks)
