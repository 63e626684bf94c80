"""The endpoints that can hand KV to each other, and which of them are usable now."""

import asyncio
import ssl
import time
from collections.abc import Callable, Iterable

import aiohttp
import structlog

from pdproxy.engines.settings import make_handshake
from pdproxy.fleet import catalogue
from pdproxy.fleet.discovery import Discovery
from pdproxy.fleet.endpoint import Endpoint, Offer, Server
from pdproxy.fleet.health import Breaker, Health, State
from pdproxy.fleet.pairing import Pairing, pair
from pdproxy.fleet.probe import Access, Prober
from pdproxy.fleet.roster import Roster
from pdproxy.fleet.settings import DNS, MAX_RANKS, ROLES, UNSPLIT, PoolSettings
from pdproxy.routing.claims import Role
from pdproxy.upstream.origin import Origin

_LIVE = {*ROLES, "models", "shape", "groups", "ranks", "converts_kv", "start_empty", "strip_billing_line"}
"""The settings that a running pool can take on."""

log = structlog.get_logger()


class Pool:
    def __init__(self, name: str, settings: PoolSettings, session: aiohttp.ClientSession) -> None:
        """Raises a ValueError if the settings cannot work here."""
        self.name = name
        self.settings = settings
        self.handshake = make_handshake(settings)
        self.unsplit = settings.engine == UNSPLIT
        self.roster = Roster(name, self._start, self._ranks)
        self.endpoints = self.roster.endpoints
        self.usable: dict[Role, list[Endpoint]] = {role: [] for role in Role}
        self.pairings: list[Pairing] = []
        self.models: catalogue.Models = {}
        self.lacking: dict[str, frozenset[str]] = {}
        """By model, the endpoints that do not serve it."""
        self.on_change: Callable[[], None] = lambda: None
        """Called soon after anything that routing should know may have changed."""
        self.on_restart: Callable[[str], None] = lambda name: None
        self.on_left: list[Callable[[Endpoint], None]] = []
        self.is_booked: Callable[[str], bool] = lambda name: False
        self._access = _access(settings, session)
        self._drained: frozenset[str] = frozenset()
        self._pairs: dict[tuple[str, str], Breaker] = {}
        self._next_refresh: asyncio.TimerHandle | None = None
        self._started = self._mismatched = False
        self._discovery = Discovery(name, settings, session, self.offer)
        self.configure(settings)

    def can_take_on(self, settings: PoolSettings) -> bool:
        def fixed(of: PoolSettings) -> list[object]:
            dns = [each for each in of.listed() if each[1].url.startswith(DNS)]
            return [dns, {name: value for name, value in of if name not in _LIVE}]

        return fixed(self.settings) == fixed(settings)

    def configure(self, settings: PoolSettings) -> None:
        self.settings = settings
        listed = [Offer(*each, "config") for each in settings.listed() if not each[1].url.startswith(DNS)]
        self.roster.offer("config", listed)
        self.refresh()

    def offer(self, giver: str, offers: Iterable[Offer]) -> None:
        """Replace the endpoints that one giver offers."""
        if self.roster.offer(giver, filter(self.takes, offers)):
            self.refresh()

    def takes(self, offer: Offer) -> bool:
        return self.unsplit == (offer.role_name == UNSPLIT)

    def set_drained(self, names: frozenset[str]) -> None:
        """Name the endpoints, or whole servers, that an operator has drained."""
        if names != self._drained:
            self._drained = names
            self.refresh()

    async def close(self) -> None:
        await self._discovery.close()
        await self.roster.close()
        if self._next_refresh is not None:
            self._next_refresh.cancel()

    @property
    def probed(self) -> bool:
        """Every endpoint known at the start has had its first probe."""
        self._started = self._started or (
            self._discovery.looked
            and all(endpoint.health.state is not State.UNKNOWN for endpoint in self.endpoints.values())
        )
        return self._started

    @property
    def discovery_problem(self) -> str | None:
        return self._discovery.problem

    @property
    def can_fall_back(self) -> bool:
        return self.unsplit or (self.handshake.serves_whole and self.settings.decode_fallback)

    @property
    def can_serve(self) -> bool:
        split = not (self.can_fall_back or self.settings.allowed_prefills)
        return any(pairing.serves(split) for pairing in self.pairings)

    def avoided_pairs(self, now: float) -> set[tuple[str, str]]:
        return {pair for pair, breaker in self._pairs.items() if breaker.is_open(now)}

    def prober(self, endpoint: Endpoint) -> Prober:
        return self.roster.probers[endpoint.server.url]

    async def is_dead(self, endpoint: Endpoint) -> bool:
        prober = self.roster.probers.get(endpoint.server.url)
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
        left = self.roster.settle(self.is_booked)
        self._find_usable(time.monotonic())
        self._pair()
        staying = [endpoint for endpoint in self.endpoints.values() if not endpoint.leaving]
        # While a pool has no endpoint at all, its models are unavailable rather than unknown.
        self.models = catalogue.served(self.settings.models, staying) or self.models
        self.lacking = catalogue.lacking(staying)
        self.on_change()
        for endpoint in left:
            self._pairs = {pair: each for pair, each in self._pairs.items() if endpoint.name not in pair}
            for notify in self.on_left:
                notify(endpoint)
        if left:
            self.refresh()

    def _find_usable(self, now: float) -> None:
        for endpoint in self.endpoints.values():
            drained = endpoint.name in self._drained or endpoint.server.url in self._drained
            endpoint.draining = drained or endpoint.leaving or endpoint.settings.drain
        for role in Role:
            enabled = [e for e in self.endpoints.values() if e.role is role and not e.draining]
            healthy = [endpoint for endpoint in enabled if endpoint.health.is_healthy(now)]
            # Silence may be our own blindness, so the silent are tried when nothing else can serve.
            last_resort = role is Role.DECODE or not self.can_fall_back
            self.usable[role] = healthy or [
                e for e in enabled if last_resort and e.health.state is State.SILENT
            ]

    def _pair(self) -> None:
        usable = [*self.usable[Role.PREFILL], *self.usable[Role.DECODE]]
        self.pairings = pair(usable, converts_kv=self.settings.converts_kv or self.unsplit)
        unpaired = [each.name for each in self.pairings if each.name != each.group and not each.serves(True)]
        if unpaired and not self._mismatched:
            fix = "start the engines alike, or set converts_kv if they convert"
            log.warning("kv_mismatch", pool=self.name, without_partner=unpaired, fix=fix)
        self._mismatched = bool(unpaired)

    def _start(self, offer: Offer) -> Prober:
        access, settings = self._access, self.settings
        origin = Origin(offer.settings.url, access.headers, access.tls, settings.connect_timeout_s)
        server = Server(offer, origin, Health(slow_start=self._started))
        return Prober(server, self.handshake, settings, access, self._probed)

    def _ranks(self, server: Server) -> int:
        ranks = server.offer.settings.ranks or self.settings.ranks or server.facts.ranks
        return min(ranks, MAX_RANKS) if self.handshake.pins_ranks else 1

    def _probed(self, server: Server, before: State, restarted: bool) -> None:
        state = server.health.state
        if restarted:
            log.info("endpoint_restarted", pool=self.name, endpoint=server.url)
            for endpoint in server.endpoints.values():
                self.on_restart(endpoint.name)
        if state is before:
            # Ejections end and slow starts go on by the clock. One refresh serves a whole round of probes.
            if self._next_refresh is None:
                delay_s = self.settings.probe_interval_s / 2
                self._next_refresh = asyncio.get_running_loop().call_later(delay_s, self.refresh)
            return
        say = log.info if state is State.UP else log.warning
        say(f"endpoint_{state}", pool=self.name, endpoint=server.url, problem=server.health.problem)
        self.refresh()
        self._started = self.probed
        if state is State.SILENT:
            for endpoint in list(server.endpoints.values()):
                for notify in list(endpoint.on_silence):
                    notify(endpoint)


def _access(settings: PoolSettings, session: aiohttp.ClientSession) -> Access:
    key, ca_file = settings.engine_api_key, settings.engine_ca_file
    try:
        tls = ssl.create_default_context(cafile=ca_file) if ca_file else None
    except OSError:
        raise ValueError(f"engine_ca_file: {ca_file} holds no PEM certificate") from None
    return Access(session, {"Authorization": f"Bearer {key.get_secret_value()}"} if key else {}, tls)
