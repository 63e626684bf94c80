"""A server's health checks. Its facts and its version are read along with them. Nothing here generates."""

import asyncio
import itertools
import time
from collections.abc import Callable, Sized
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from pdproxy.fleet.checking import (
    FETCH_ERRORS,
    NO_SUCH_ROUTE,
    complaint,
    diagnose,
    keep_checking,
)
from pdproxy.fleet.endpoint import Server
from pdproxy.fleet.facts import FactReader
from pdproxy.fleet.health import Signal, State
from pdproxy.fleet.roster import Roster

_CHECKS_BETWEEN_READINGS = 5
_SERVERS_AT_FULL_RATE = 200
"""In a larger pool, servers that are up are checked less often, so that the cost stays the same."""
_QUICK_CHECK_S = 0.5


class Checked(NamedTuple):
    """What a health check has changed."""

    server: Server
    changed_state: bool
    restarted: bool = False
    learned: bool = False
    """Its models or facts are new."""
    was_read: bool = False
    """Its models and facts were asked for."""
    was_silent: bool = False
    """Until this check."""


class HealthCheck:
    def __init__(
        self,
        server: Server,
        roster: Roster,
        servers: Sized,
        on_checked: Callable[[Checked], None],
    ) -> None:
        """`servers` are all those of the pool."""
        self.server = server
        self._handshake = roster.handshake
        self._interval_s = roster.settings.probe_interval_s
        self._access = server.routes.access
        self._servers = servers
        self._on_checked = on_checked
        self._facts = FactReader(server, roster.handshake)
        self._rounds = itertools.count()
        self._was_refused = False
        self._quick_check: asyncio.Task[bool] | None = None
        checking = partial(keep_checking, server.origin, self._check, self._interval_s)
        self._task = self._access.tasks.keep_running(checking, f"health {server.url}")

    def stop(self) -> None:
        self._task.cancel()
        if self._quick_check is not None:
            self._quick_check.cancel()
        self.server.counters.close()
        self.server.origin.close_idle()

    async def is_dead(self) -> bool:
        """A quick verdict after a request has failed. Requests that fail together share one check."""
        if self._quick_check is None or self._quick_check.done():
            self._quick_check = self._access.tasks.spawn(self._find_dead(), f"check {self.server.url}")
        check = self._quick_check
        await asyncio.wait([check])
        return not check.cancelled() and check.result()

    async def _check(self, was_heard: Callable[[], bool]) -> None:
        await self._access.take_turn(routine=True)
        read = next(self._rounds) % _CHECKS_BETWEEN_READINGS == 0
        server = self.server
        facts, models = server.facts, server.models.keys()
        signal, problem = await self._ask_health(self._access.timeout_s)
        if signal is Signal.TIMED_OUT and (was_heard() or await self._answers()):
            signal = Signal.OK  # A busy engine can be slow to answer its health route.
        read = read or server.health.state is not State.UP
        if signal is Signal.OK and read and (unusable := await self._facts.read()):
            signal, problem = Signal.REFUSED, unusable
        if facts.boot_id is not None and server.facts.boot_id is not None:
            restarted = server.facts.boot_id != facts.boot_id
        else:
            restarted = self._was_refused and signal is Signal.OK
        if restarted:
            self._facts.restarted()
        if restarted or (signal is Signal.OK and server.health.state in (State.DOWN, State.SILENT)):
            server.routes.lacking.clear()  # It may be another program now, or have other flags.
        if signal is Signal.OK and (restarted or server.health.state is not State.UP):
            await server.versions.read(self._access.timeout_s)
        elif signal is Signal.OK:
            server.versions.refresh()
        learned = server.facts != facts or server.models.keys() != models
        was_silent = server.health.is_silent
        self._on_checked(Checked(server, self._record(signal, problem), restarted, learned, read, was_silent))
        if problem is None and (stretch := len(self._servers) / _SERVERS_AT_FULL_RATE) > 1:
            await asyncio.sleep(self._interval_s * (stretch - 1))

    async def _find_dead(self) -> bool:
        await self._access.take_turn()
        signal, problem = await self._ask_health(_QUICK_CHECK_S)
        if signal in (Signal.REFUSED, Signal.FAILED):
            self._on_checked(Checked(self.server, self._record(Signal.REFUSED, problem)))
        elif signal is Signal.OK:  # A pause or a new version may explain the failure.
            await self.server.versions.read(_QUICK_CHECK_S)
        return self.server.health.state is not State.UP

    def _record(self, signal: Signal, problem: str | None) -> bool:
        """True if the server's state has changed."""
        health = self.server.health
        before = health.state
        health.checked(signal, problem, time.monotonic())
        # One that was down before we first saw it up may still hold what other replicas sent it.
        if signal is Signal.OK or (signal is Signal.REFUSED and before is State.UP):
            self._was_refused = signal is Signal.REFUSED
        if health.state is State.DOWN:
            self._facts.is_settled = False  # It may come back with another bootstrap port.
        return health.state is not before

    async def _ask_health(self, timeout_s: float) -> tuple[Signal, str | None]:
        routes, versions, paths = self.server.routes, self.server.versions, self._handshake.health_paths
        for path in (*routes.among(paths[:-1]), paths[-1]):
            try:
                status, _ = await routes.get(path, timeout_s)
            except FETCH_ERRORS as error:
                return diagnose(error, path)
            if status not in NO_SUCH_ROUTE:
                break
        # Only the first of its health routes fails during a pause.
        versions.is_unready = status == 503 and path == paths[0] and await self._is_alive()
        if versions.is_unready:
            versions.pause()
        elif status != 200:
            return Signal.FAILED, complaint(path, status)
        return Signal.OK, None

    async def _is_alive(self) -> bool:
        with suppress(*FETCH_ERRORS):
            path = self._handshake.alive_path
            return path is not None and (await self.server.routes.get(path))[0] == 200
        return False

    async def _answers(self) -> bool:
        with suppress(*FETCH_ERRORS):
            await self.server.routes.get("/v1/models", self._access.timeout_s / 2)
            return True
        return False
