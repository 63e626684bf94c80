"""Asking a server how it is. No probe generates a token, unless the engine's own health route does."""

import asyncio
import ssl
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import aiohttp

from pdproxy.apis.answer import SHAPE_ERRORS
from pdproxy.apis.rawjson import loads
from pdproxy.common.tasks import Tasks
from pdproxy.engines.base import Handshake
from pdproxy.fleet.endpoint import Server
from pdproxy.fleet.health import Signal, State
from pdproxy.fleet.settings import PoolSettings
from pdproxy.routing.claims import Role
from pdproxy.upstream.origin import IDLE_S

_PROBES_BETWEEN_READINGS = 5
_CHECK_S = 0.5
_MAX_BYTES = 16 * 1024 * 1024
_UNREADABLE = (aiohttp.ClientError, TimeoutError, *SHAPE_ERRORS)


@dataclass(frozen=True)
class Access:
    """How a pool's engines are reached."""

    session: aiohttp.ClientSession
    headers: Mapping[str, str]
    tls: ssl.SSLContext | None


class Prober:
    def __init__(
        self,
        server: Server,
        handshake: Handshake,
        settings: PoolSettings,
        access: Access,
        on_probed: Callable[[Server, State, bool], None],
    ) -> None:
        """`on_probed` gets the server, its state before the probe, and whether it has restarted."""
        self.server = server
        self._handshake = handshake
        self._settings = settings
        self._access = access
        self._on_probed = on_probed
        self._health_paths = list(handshake.health_paths)
        self._was_refused = False
        self._check: asyncio.Task[bool] | None = None
        self._tasks = Tasks()
        self._task = self._tasks.keep_running(self._run, f"probe {server.url}")

    def stop(self) -> list[asyncio.Task[bool] | asyncio.Task[None]]:
        """Cancel its tasks, and return them."""
        tasks = [task for task in (self._task, self._check) if task is not None]
        for task in tasks:
            task.cancel()
        return tasks

    async def is_dead(self) -> bool:
        """A quick verdict after a request has failed. Requests that fail together share one."""
        if self._check is None or self._check.done():
            self._check = self._tasks.spawn(self._find_dead(), f"check {self.server.url}")
        check = self._check
        await asyncio.wait([check])
        return not check.cancelled() and check.result()

    async def get_json(self, path: str) -> Any:
        """None if the engine has no such route, or does not answer."""
        with suppress(*_UNREADABLE):
            status, raw = await self.get(path, self._settings.probe_timeout_s)
            return loads(raw) if status == 200 else None
        return None

    async def _find_dead(self) -> bool:
        signal, problem = await self._ask_health(_CHECK_S)
        if signal in (Signal.REFUSED, Signal.FAILED):
            self._record(Signal.REFUSED, problem)
        return self.server.health.state is not State.UP

    async def _run(self) -> None:
        server, rounds = self.server, 0
        while True:
            reads = server.origin.reads()
            signal, problem = await self._ask_health(self._settings.probe_timeout_s)
            if signal is Signal.TIMED_OUT and (server.origin.reads() != reads or await self._answers()):
                signal = Signal.OK  # Busy is not dead.
            boot_id = server.facts.boot_id
            due = rounds % _PROBES_BETWEEN_READINGS == 0 or server.health.state is not State.UP
            if signal is Signal.OK and due and (denial := await self._read_about()):
                signal, problem = Signal.REFUSED, denial
            known = boot_id is not None and server.facts.boot_id is not None
            restarted = (
                server.facts.boot_id != boot_id if known else self._was_refused and signal is Signal.OK
            )
            self._record(signal, problem, restarted)
            server.origin.close_idle(IDLE_S)
            rounds += 1
            await asyncio.sleep(self._settings.probe_interval_s)

    def _record(self, signal: Signal, problem: str | None, restarted: bool = False) -> None:
        server, now = self.server, time.monotonic()
        before = server.health.state
        for health in (server.health, *(each.health for each in server.endpoints.values())):
            health.probed(signal, problem, now)
        # One that was down before we first saw it up may hold what other replicas sent it.
        if signal is Signal.OK or (signal is Signal.REFUSED and before is State.UP):
            self._was_refused = signal is Signal.REFUSED
        self._on_probed(self.server, before, restarted)

    async def _ask_health(self, timeout_s: float) -> tuple[Signal, str | None]:
        path = self._health_paths[0]
        try:
            status, _ = await self.get(path, timeout_s)
        except TimeoutError:
            return Signal.TIMED_OUT, f"{path} timed out"
        except aiohttp.ClientConnectorError as error:
            return Signal.REFUSED, f"cannot connect: {error.os_error}"
        except aiohttp.ClientError as error:
            return Signal.FAILED, f"{path} failed: {type(error).__name__}"
        if status in (404, 405) and len(self._health_paths) > 1:
            self._health_paths = self._health_paths[1:]
            return await self._ask_health(timeout_s)
        return (Signal.OK, None) if status == 200 else (Signal.FAILED, _complaint(path, status))

    async def _answers(self) -> bool:
        with suppress(*_UNREADABLE):
            await self.get("/v1/models", self._settings.probe_timeout_s / 2)
            return True
        return False

    async def _read_about(self) -> str | None:
        """Refresh its models and facts. Returns a complaint if it cannot be used."""
        server, timeout_s = self.server, self._settings.probe_timeout_s
        with suppress(*_UNREADABLE):
            status, raw = await self.get("/v1/models", timeout_s)
            if status in (401, 403):
                return _complaint("/v1/models", status)
            server.models = {str(model["id"]): model for model in loads(raw)["data"]}
        facts, prefill = server.facts, server.role is Role.PREFILL
        if self._handshake.facts_path is not None:
            with suppress(*_UNREADABLE):
                status, raw = await self.get(self._handshake.facts_path, timeout_s)
                if status == 200:
                    facts = self._handshake.read_facts(raw, prefill=prefill)
        if prefill and (url := self._handshake.bootstrap_url(server.peer(None, facts))):
            try:
                status, raw = await self._fetch(url, {}, timeout_s)
                facts = self._handshake.read_bootstrap(raw if status == 200 else b"", facts)
            except _UNREADABLE:
                # What it said last holds for as long as it stays up.
                return None if server.health.state is State.UP else f"cannot read {url}; check bootstrap_port"
        server.facts = facts
        return None

    async def get(self, path: str, timeout_s: float) -> tuple[int, bytes]:
        return await self._fetch(self.server.url + path, self._access.headers, timeout_s)

    async def _fetch(self, url: str, headers: Mapping[str, str], timeout_s: float) -> tuple[int, bytes]:
        session, tls = self._access.session, self._access.tls
        async with (
            asyncio.timeout(timeout_s),
            session.get(url, headers=headers, ssl=tls or True, allow_redirects=False) as response,
        ):
            body = bytearray()
            while len(body) < _MAX_BYTES and (chunk := await response.content.readany()):
                body += chunk
            return response.status, bytes(body)


def _complaint(path: str, status: int) -> str:
    return f"{path} answered {status}" + ("; check engine_api_key" if status in (401, 403) else "")
