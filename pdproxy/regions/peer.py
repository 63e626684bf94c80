"""Another region: whether it is up, what it serves, and the way to it."""

import asyncio
import ssl
from collections.abc import Callable
from time import monotonic
from typing import Any

import aiohttp
import msgspec
import structlog

from pdproxy.fleet.catalogue import Models
from pdproxy.fleet.health import Health, Signal, State
from pdproxy.fleet.settings import PoolSettings
from pdproxy.regions.spilled import OVERLAP_S, SpilledSessions
from pdproxy.regions.tokens import SIGNATURE, PeerToken, Signer
from pdproxy.upstream.origin import IDLE_S, Origin

STATUS_PATH = "/pdproxy/v1/region"
_MAX_STATUS_BYTES = 16 * 1024 * 1024

log = structlog.get_logger()


class Status(msgspec.Struct):
    """What a region tells the others."""

    models: Models = {}
    serving: set[str] = set()
    """The models for which it has usable engines now."""
    guests: dict[str, float] = {}
    """The sessions that spilled there, each with the seconds since its last request."""
    keep_alive_s: float | None = None
    """How often it shows that a quiet request is alive. The first release did not say, and did so only for
    streams."""


class Peer:
    def __init__(
        self, name: str, url: str, signer: Signer, settings: PoolSettings, tls: ssl.SSLContext | None
    ) -> None:
        self.name = name
        self.url = url
        self.signer = signer
        self.origin = Origin(url, {}, tls, settings.connect_timeout_s)
        self.health = Health(slow_start=False)
        self.status = Status()
        self.on_silence: set[Callable[[], None]] = set()
        """One for each request that it has now."""
        self._settings = settings
        self._tls = tls

    @property
    def is_up(self) -> bool:
        return self.health.is_healthy(monotonic())

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "url": self.url,
            "healthy": self.is_up,
            "problem": self.health.problem,
            "models": sorted(self.status.serving),
            "open_requests": len(self.on_silence),
        }

    async def watch(self, session: aiohttp.ClientSession, spilled: SpilledSessions) -> None:
        told_at = -1e9
        while True:
            began, reads = monotonic(), self.origin.reads()
            signal, problem = await self._ask(session, began - told_at + OVERLAP_S)
            if signal is Signal.OK:
                # Dated from the question, so that a slow answer cannot make an old visit beat a new one.
                spilled.learn(self.name, self.status.guests, told_at := began)
            elif signal is Signal.TIMED_OUT and self.origin.reads() != reads:
                signal = Signal.OK  # Busy is not dead.
            self._record(signal, problem)
            self.origin.close_idle(IDLE_S)
            await asyncio.sleep(self._settings.probe_interval_s)

    def _record(self, signal: Signal, problem: str | None) -> None:
        before = self.health.state
        self.health.probed(signal, problem, monotonic())
        if (state := self.health.state) is not before:
            say = log.info if state is State.UP else log.warning
            say(f"region_{state}", region=self.name, problem=problem)
        if state is State.SILENT:
            for notify in list(self.on_silence):
                notify()

    async def _ask(self, session: aiohttp.ClientSession, within_s: float) -> tuple[Signal, str | None]:
        headers = self.signer.headers(PeerToken(self.signer.region, self.name, path=STATUS_PATH))
        url, body = f"{self.url}{STATUS_PATH}?within_s={within_s:.1f}", bytearray()
        try:
            async with (
                asyncio.timeout(self._settings.probe_timeout_s),
                session.get(url, headers=headers, ssl=self._tls or True, allow_redirects=False) as response,
            ):
                while len(body) < _MAX_STATUS_BYTES and (chunk := await response.content.readany()):
                    body += chunk
            if response.status != 200:
                problem = f"it answered {response.status}: {body[:300].decode(errors='replace')}"
                return (Signal.REFUSED if response.status < 500 else Signal.FAILED), problem
            signature = response.headers.get(SIGNATURE, "")
            if not self.signer.is_signed(signature, "status", headers[SIGNATURE], bytes(body)):
                return Signal.REFUSED, "its answer is not signed with one of region_keys"
            self.status = msgspec.json.decode(body, type=Status)
        except TimeoutError:
            return Signal.TIMED_OUT, "it did not answer in time"
        except aiohttp.ClientConnectorError as error:
            return Signal.REFUSED, f"cannot connect: {error.os_error}"
        except (aiohttp.ClientError, msgspec.DecodeError) as error:
            return Signal.FAILED, f"asking it failed: {type(error).__name__}"
        return Signal.OK, None
