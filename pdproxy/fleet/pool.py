"""The endpoints that serve a model together, and which of them may get requests now."""

import asyncio
import time
from collections.abc import Collection, Iterable, Sized
from functools import partial

import aiohttp
import structlog

from pdproxy.apis.body import Body
from pdproxy.common.repeat import repeat
from pdproxy.common.tasks import Tasks
from pdproxy.common.tls import client_context
from pdproxy.engines.settings import make_handshake
from pdproxy.engines.vitals import total_expiries
from pdproxy.fleet import catalogue
from pdproxy.fleet.checking import Access
from pdproxy.fleet.counters import Counters
from pdproxy.fleet.departures import Departures
from pdproxy.fleet.discovery import Discovery
from pdproxy.fleet.endpoint import Endpoint, EndpointSpec, Server
from pdproxy.fleet.hangs import LOOK_EVERY, HangDetector
from pdproxy.fleet.health import LONG_AGO, Choice, ServerHealth, Sign, State
from pdproxy.fleet.leases import AbandonedLeases
from pdproxy.fleet.monitor import Monitor
from pdproxy.fleet.pairing import Pairing, all_traits, pair, weights
from pdproxy.fleet.probe import Checked, Prober
from pdproxy.fleet.registry import Registry
from pdproxy.fleet.salts import EVERY_CACHE, Salts
from pdproxy.fleet.settings import DNS, MAX_RANKS, ROLES, UNSPLIT, PoolSettings
from pdproxy.fleet.token_probe import TokenProber
from pdproxy.fleet.unlike import UnlikePairs
from pdproxy.fleet.versions import Version, Versions
from pdproxy.routing.claims import Role
from pdproxy.upstream.origin import Origin

_LIVE = {*ROLES, "models", "shape", "groups", "ranks", "converts_kv", "start_empty", "strip_billing_line"}
"""The settings that a running pool can take on."""
_PAUSE_PER_REFRESH = 10
"""Refreshes take at most about a tenth of the event loop's time."""

log = structlog.get_logger()


class PoolListener:
    """What a pool tells, and asks of, the parts that `subscribe` to it. Each overrides what it needs."""

    def endpoints_changed(self) -> None:
        """`usable`, the pairings, the weights or the avoided pairs may have changed."""

    def endpoint_restarted(self, name: str) -> None:
        """Its cache is empty, and it may have other flags."""

    def cache_voided(self, name: str) -> None:
        """Its cache is empty, or of no more use."""

    def endpoint_left(self, endpoint: Endpoint) -> None:
        """It is gone, and everything kept about it can be dropped."""

    def cache_spoiled(self, pool: "Pool") -> None:
        """Its `salts` have changed."""

    def booked_endpoints(self) -> Collection[str]:
        """The endpoints that this replica has booked. They cannot leave yet."""
        return ()

    def prefill_tokens_per_s(self, role: Role) -> float | None:
        """The speed that routing has measured, if any."""
        return None

    def prefill_tokens_elsewhere(self, name: str) -> int:
        """The uncached prompt tokens that other replicas are waiting for on an endpoint."""
        return 0


class Pool:
    def __init__(self, name: str, settings: PoolSettings, session: aiohttp.ClientSession) -> None:
        """Raises a ValueError if the settings cannot work here."""
        self.name = name
        self.settings = settings
        self.handshake = make_handshake(settings)
        self.unsplit = settings.engine == UNSPLIT
        self.registry = Registry(name, self._start, self._ranks)
        self.endpoints = self.registry.endpoints
        self.usable: dict[Role, list[Endpoint]] = {role: [] for role in Role}
        self.paused: list[Endpoint] = []
        self.pairings: list[Pairing] = []
        self.is_changing = False
        """A group has several versions."""
        self.models: catalogue.Models = {}
        self.lacking: dict[str, frozenset[str]] = {}
        """By model, the endpoints that do not serve it."""
        self._tasks = Tasks()
        self.access = _access(settings, session, self._tasks, self.registry.probers)
        self._listeners: list[PoolListener] = []
        self._drained: frozenset[str] = frozenset()
        self.unlike_pairs = UnlikePairs()
        self.salts = Salts()
        self.abandoned_leases = AbandonedLeases(self.spoil, self._tasks)
        self._all_failing: set[Role] = set()
        self._next_refresh: asyncio.TimerHandle | None = None
        self._may_refresh_at = 0.0
        self._fleet_changed = True
        """The endpoints, their models or their facts have changed since the last refresh."""
        self._started = self._mismatched = self._closed = self._is_timed = False
        self.departures = Departures()
        self._discovery = Discovery(name, settings, session, self._discovered)
        prober = TokenProber(self.endpoints, self.handshake, settings, self.access)
        self.monitor = Monitor(name, self.endpoints, prober, self._tasks, self._state_changed)
        self.hangs = HangDetector(self.endpoints, self.monitor, self)
        self.configure(settings)
        review_s = settings.hang_timeout_s * LOOK_EVERY
        self._tasks.keep_running(partial(repeat, self._review, review_s), f"review {name}")
        self._tasks.keep_running(self.hangs.run, f"hangs {name}")

    def subscribe(self, listener: PoolListener) -> None:
        self._listeners.append(listener)

    async def close(self) -> None:
        self._closed = True
        await self._discovery.close()
        for prober in self.registry.probers.values():
            prober.stop()
        await self._tasks.close()
        if self._next_refresh is not None:
            self._next_refresh.cancel()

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

    # How the pool is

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

    @property
    def problem(self) -> str | None:
        if self._all_failing:
            roles = "" if self.unsplit else " and ".join(sorted(self._all_failing)) + " "
            return f"every {roles}endpoint is failing; requests still try them"
        if all(self.usable.values()) and not any(each.serves(True) for each in self.pairings):
            has = [" or ".join(sorted({e.pairing or "no group" for e in self.usable[role]})) for role in Role]
            outcome = "decode serves alone" if self.can_fall_back else "no request can be served"
            return f"no pair matches, so {outcome}: prefill has {has[0]}, and decode has {has[1]}"
        return None

    @property
    def can_fall_back(self) -> bool:
        return self.unsplit or (self.handshake.serves_whole and self.settings.decode_fallback)

    @property
    def can_serve(self) -> bool:
        split = not (self.can_fall_back or self.settings.allowed_prefills)
        return not self._all_failing and any(pairing.serves(split) for pairing in self.pairings)

    @property
    def takes_requests(self) -> bool:
        """It can serve them, or hold them until a pause ends."""
        return self.can_serve or time.monotonic() < self.paused_until

    def prober(self, endpoint: Endpoint) -> Prober:
        return self.registry.probers[endpoint.server.url]

    async def is_dead(self, endpoint: Endpoint) -> bool:
        prober = self.registry.probers.get(endpoint.server.url)
        return prober is None or await prober.is_dead()

    @property
    def paused_until(self) -> float:
        """Until when requests that no other endpoint can serve wait for a paused one."""
        return max(map(self.held_until, self.paused), default=LONG_AGO)

    def held_until(self, endpoint: Endpoint) -> float:
        return (endpoint.server.versions.paused_since or LONG_AGO) + self.settings.pause_timeout_s

    def has_other_way(self, role: Role) -> bool:
        return bool(self.usable[role]) or (role is Role.PREFILL and self.can_fall_back)

    def prefill_tokens_per_s(self, role: Role) -> float | None:
        return next(filter(None, (each.prefill_tokens_per_s(role) for each in self._listeners)), None)

    def prefill_tokens_elsewhere(self, name: str) -> int:
        return sum(each.prefill_tokens_elsewhere(name) for each in self._listeners)

    def salted(self, endpoint: Endpoint, body: Body) -> Body:
        """The body for any call that fills an endpoint's cache."""
        return self.salts.salted(endpoint.server.url, body) if endpoint.facts.caches else body

    def spoil(self, cache: str) -> None:
        """Stop using a cache, which may hold wrong KV. `salts.cache_of` gives its name."""
        self.salts.spoil(cache)
        if cache == EVERY_CACHE:
            for endpoint in self.endpoints.values():
                self._void_cache(endpoint)
        for listener in self._listeners:
            listener.cache_spoiled(self)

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

    def refresh(self) -> None:
        now, cpu_s = time.monotonic(), time.thread_time()
        if self._next_refresh is not None:
            self._next_refresh.cancel()
            self._next_refresh = None
        left = self._update_endpoints()
        self._find_usable()
        self._pair()
        self._is_timed = any(each.leaving for each in self.endpoints.values()) or any(
            each.health.weight(now) < 1 for usable in self.usable.values() for each in usable
        )
        for listener in self._listeners:
            listener.endpoints_changed()
        for endpoint in left:
            self.unlike_pairs.forget(endpoint.server)
            for listener in self._listeners:
                listener.endpoint_left(endpoint)
        self._may_refresh_at = now + _PAUSE_PER_REFRESH * (time.thread_time() - cpu_s)
        self._started = self._started or (bool(self.endpoints) and self.probed)
        if left:
            self._fleet_changed = True
            self.refresh_soon()

    def _update_endpoints(self) -> list[Endpoint]:
        """Returns those that have left."""
        if self._fleet_changed:
            self._fleet_changed = False
            self.registry.add_listed()
            staying = [each for each in self.endpoints.values() if not each.leaving]
            # While a pool has no endpoint at all, its models are unavailable rather than unknown.
            self.models = catalogue.served(self.settings.models, staying) or self.models
            self.lacking = catalogue.lacking(staying)
        leaving = [each for each in self.endpoints.values() if each.leaving]
        if not leaving:
            return []
        booked = {name for listener in self._listeners for name in listener.booked_endpoints()}
        return self.registry.remove_idle(leaving, booked)

    def _find_usable(self) -> None:
        enabled: dict[Role, list[Endpoint]] = {role: [] for role in Role}
        for endpoint in self.endpoints.values():
            drained = endpoint.name in self._drained or endpoint.server.url in self._drained
            drained = drained or endpoint.leaving or endpoint.settings.drain
            if endpoint.draining and not drained and endpoint.version.weights:
                endpoint.awaits_version = True
                self._tasks.spawn(self._undrain(endpoint), f"undrain {endpoint.name}")
            endpoint.draining, endpoint.health.in_service = drained, False
            if not (drained or endpoint.awaits_version):
                enabled[endpoint.role].append(endpoint)
        self.paused = [e for e in self.endpoints.values() if e.health.overall.state is State.PAUSED]
        for role, endpoints in enabled.items():
            worst = Choice.SECOND if role is Role.PREFILL and self.can_fall_back else Choice.LAST
            usable = self.usable[role] = _best(endpoints, worst)
            proved = [e.health.overall.state is State.EJECTED and e.health.failed_probe for e in usable]
            (self._all_failing.add if proved and all(proved) else self._all_failing.discard)(role)
            for endpoint in usable:
                endpoint.health.in_service = True

    async def _undrain(self, endpoint: Endpoint) -> None:
        """Weights that were changed during a drain are known before the endpoint's next request."""
        await endpoint.server.versions.read()
        endpoint.awaits_version = False
        self.refresh_soon()

    def _pair(self) -> None:
        usable = [*self.usable[Role.PREFILL], *self.usable[Role.DECODE]]
        traits = weights if self.settings.converts_kv else all_traits
        self.pairings = pair(usable, (lambda members: {}) if self.unsplit else traits)
        self.is_changing = any(each.is_changing for each in self.pairings)
        unpaired = [each.name for each in self.pairings if each.name != each.group and not each.serves(True)]
        if unpaired and not self._mismatched:
            fix = "give both roles the same version, weights and flags"
            log.warning("kv_mismatch", pool=self.name, without_partner=unpaired, fix=fix)
        self._mismatched = bool(unpaired)

    # Its servers

    def _start(self, spec: EndpointSpec) -> Prober:
        access, settings = self.access, self.settings
        origin = Origin(spec.settings.url, access.headers, access.tls, settings.connect_timeout_s)
        counters = Counters(spec.settings.url, self.handshake.vitals_paths, access)
        versions = Versions(spec.settings.url, self.handshake, access)
        server = Server(spec, origin, ServerHealth(slow_start=self._started), counters, versions)
        versions.on_change = partial(self._version_or_pause_changed, server)
        return Prober(server, self.handshake, settings, access, self._checked)

    def _ranks(self, server: Server) -> int:
        ranks = server.spec.settings.ranks or self.settings.ranks or server.facts.ranks
        return min(ranks, MAX_RANKS) if self.handshake.pins_ranks else 1

    def _version_or_pause_changed(self, server: Server, before: Version) -> None:
        version = server.versions.current
        was_in_use = any(each.health.in_service for each in server.endpoints.values())
        for endpoint in server.endpoints.values():
            self.hangs.note_stop(endpoint)
        if version.differs_from(before):
            log.info(
                "version_changed", pool=self.name, endpoint=server.url, was=before.label, now=version.label
            )
            for endpoint in server.endpoints.values():
                self._void_cache(endpoint)
        self.refresh()  # At once, so that no further request is given a pair that does not match.
        if before.weights and version.weights != before.weights and version.engine == before.engine:
            if was_in_use and self.handshake.trusts_kv and server.role is Role.PREFILL:
                self.spoil(EVERY_CACHE)  # A decode may have cached KV from other weights than its own.
            for endpoint in server.endpoints.values():
                for call in list(endpoint.progress.calls):
                    call.caller.weights_changed(endpoint.name)

    def _state_changed(self, endpoint: Endpoint) -> None:
        """Sleep empties a cache. So does a pause, unless the trainer asks otherwise."""
        if endpoint.health.rule.ended_by is Sign.RUNS:
            self._void_cache(endpoint)
        self.refresh_soon()

    def _void_cache(self, endpoint: Endpoint) -> None:
        for listener in self._listeners:
            listener.cache_voided(endpoint.name)

    def _checked(self, checked: Checked) -> None:
        server, state = checked.server, checked.server.health.state
        changed = state is not checked.state_before
        if checked.restarted:
            log.info("endpoint_restarted", pool=self.name, endpoint=server.url)
            self.unlike_pairs.forget(server)
            for endpoint in server.endpoints.values():
                for listener in self._listeners:
                    listener.endpoint_restarted(endpoint.name)
        if changed:
            say = log.info if state is State.UP else log.warning
            say(f"endpoint_{state}", pool=self.name, endpoint=server.url, problem=server.health.problem)
        self._fleet_changed |= checked.learned or checked.restarted
        if checked.restarted or (changed and state is State.UP):
            self.monitor.came_up(server)
        if checked.was_read and state is State.UP:
            expiries = total_expiries(server.counters.latest)
            if expiries and expiries.late_reads > 0 and not self.salts.spoiled_at_ms:
                self.spoil(EVERY_CACHE)  # A proxy that has since stopped may have known which cache it was.
        if changed or self._fleet_changed:
            self.refresh_soon()


def _best(endpoints: list[Endpoint], worst: Choice) -> list[Endpoint]:
    """The endpoints of a role that get requests: the best kind that there is."""
    best = min((each.health.rule.choice for each in endpoints), default=Choice.NEVER)
    return [each for each in endpoints if each.health.rule.choice is best] if best <= worst else []


def _access(settings: PoolSettings, session: aiohttp.ClientSession, tasks: Tasks, servers: Sized) -> Access:
    key, ca_file = settings.engine_api_key, settings.engine_ca_file
    try:
        tls = client_context(ca_file) if ca_file else None
    except OSError:
        raise ValueError(f"engine_ca_file: {ca_file} holds no PEM certificate") from None
    headers = {"Authorization": f"Bearer {key.get_secret_value()}"} if key else {}
    return Access(session, headers, tls, settings.probe_timeout_s, tasks, servers)
