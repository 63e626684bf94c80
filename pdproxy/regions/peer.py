"""Another region: whether it is up, what it serves, and the connections to it."""

import ssl
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

import aiohttp
import msgspec
import structlog

from pdproxy.fleet.catalogue import Models
from pdproxy.fleet.checking import FETCH_ERRORS, diagnose, fetch, keep_checking
from pdproxy.fleet.health import ServerHealth, Signal, State
from pdproxy.fleet.settings import PoolSettings
from pdproxy.regions.spilled import OVERLAP_S, SpilledSessions
from pdproxy.regions.tokens import SIGNATURE, PeerToken, Signer, body_digest
from pdproxy.upstream.exchange import Exchange, Fault, UpstreamError
from pdproxy.upstream.origin import Origin

STATUS_PATH = "/pdproxy/v1/region"

log = structlog.get_logger()


class Status(msgspec.Struct):
    """What a region tells the others."""

    models: Models = {}
    serving: set[str] = set()
    """The models for which it has usable engines now."""
    guests: dict[str, float] = {}
    """The sessions that spilled there, each with the seconds since its last request."""
    keep_alive_s: float = 15.0
    """How often it shows that a quiet request is alive."""


class Peer:
    def __init__(
        self, name: str, url: str, signer: Signer, settings: PoolSettings, tls: ssl.SSLContext | None
    ) -> None:
        self.name = name
        self.url = url
        self.signer = signer
        self.origin = Origin(url, {}, tls, settings.connect_timeout_s)
        self.health = ServerHealth(slow_start=False)
        self.status = Status()
        self.on_silence: set[Callable[[], None]] = set()
        """One for each request that it has now."""
        self._settings = settings
        self._tls = tls

    @property
    def is_up(self) -> bool:
        return self.health.state is State.UP and not self.health.breaker.is_open(monotonic())

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "url": self.url,
            "healthy": self.is_up,
            "problem": self.health.problem,
            "models": sorted(self.status.serving),
            "open_requests": len(self.on_silence),
        }

    async def call(self, path: str, tenant: str, body: Sequence[bytes], headers: dict[str, str]) -> Exchange:
        """A signed call of the proxy's own, which that region serves even if it has no room.

        It must be safe to repeat, since a pooled connection that turns out to be stale is replaced.
        """
        here, digest = self.signer.region, body_digest(body)
        for fresh in (False, True):
            token = PeerToken(here, self.name, tenant, insist=True, path=path, body_sha256=digest)
            exchange = await self.origin.call(path, self.signer.headers(token) | headers, body, fresh=fresh)
            if not (isinstance(exchange.error, UpstreamError) and exchange.error.fault is Fault.STALE):
                break
        return exchange

    async def watch(self, session: aiohttp.ClientSession, spilled: SpilledSessions) -> None:
        told_at = -1e9

        async def check(was_heard: Callable[[], bool]) -> None:
            nonlocal told_at
            began = monotonic()
            signal, problem = await self._ask(session, began - told_at + OVERLAP_S)
            if signal is Signal.OK:
                # Ages count from the question, so that a slow answer cannot make an old spill beat a new one.
                spilled.learn(self.name, self.status.guests, told_at := began)
            elif signal is Signal.TIMED_OUT and was_heard():
                signal = Signal.OK
            self._record(signal, problem)

        await keep_checking(self.origin, check, self._settings.probe_interval_s)

    def _record(self, signal: Signal, problem: str | None) -> None:
        before = self.health.state
        self.health.checked(signal, problem, monotonic())
        if (state := self.health.state) is not before:
            say = log.info if state is State.UP else log.warning
            say(f"region_{state}", region=self.name, problem=problem)
        if state is State.SILENT:
            for notify in list(self.on_silence):
                notify()

    async def _ask(self, session: aiohttp.ClientSession, within_s: float) -> tuple[Signal, str | None]:
        headers = self.signer.headers(PeerToken(self.signer.region, self.name, path=STATUS_PATH))
        url = f"{self.url}{STATUS_PATH}?within_s={within_s:.1f}"
        try:
            status, body, answered = await fetch(
                session, url, headers, self._tls, self._settings.probe_timeout_s
            )
            if status != 200:
                problem = f"it answered {status}: {body[:300].decode(errors='replace')}"
                return (Signal.REFUSED if status < 500 else Signal.FAILED), problem
            if not self.signer.is_signed(answered.get(SIGNATURE, ""), "status", headers[SIGNATURE], body):
                return Signal.REFUSED, "its answer is not signed with one of region_keys"
            self.status = msgspec.json.decode(body, type=Status)
        except (*FETCH_ERRORS, msgspec.DecodeError) as error:
            return diagnose(error, STATUS_PATH)
        return Signal.OK, None
