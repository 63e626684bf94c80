"""A server's health checks, and the reading of its models and facts. Nothing here generates."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import structlog

from pdproxy.apis.answer import SHAPE_ERRORS
from pdproxy.apis.rawjson import loads
from pdproxy.apis.usage import count
from pdproxy.engines.base import Facts, Handshake
from pdproxy.fleet.checking import (
    FETCH_ERRORS,
    NO_SUCH_ROUTE,
    UNREADABLE,
    Access,
    diagnose,
    fetch,
    keep_checking,
)
from pdproxy.fleet.endpoint import Server
from pdproxy.fleet.health import Signal, State
from pdproxy.fleet.settings import PoolSettings
from pdproxy.routing.claims import Role

_CHECKS_BETWEEN_READINGS = 5
_SERVERS_AT_FULL_RATE = 200
"""In a larger pool, servers that are up are checked less often, so that the cost stays the same."""
_EXTRA_FACTS_EVERY_S = 120.0
_QUICK_CHECK_S = 0.5

log = structlog.get_logger()


class Checked(NamedTuple):
    """What a health check has changed."""

    server: Server
    state_before: State
    restarted: bool = False
    learned: bool = False
    """Its models or facts are new."""
    was_read: bool = False
    """Its models and facts were asked for."""


class Prober:
    def __init__(
        self,
        server: Server,
        handshake: Handshake,
        settings: PoolSettings,
        access: Access,
        on_checked: Callable[[Checked], None],
    ) -> None:
        self.server = server
        self._handshake = handshake
        self._settings = settings
        self._access = access
        self._on_checked = on_checked
        self._rounds = itertools.count()
        self._health_paths = list(handshake.health_paths)
        self._was_refused = self._facts_settled = self._reader_failed = False
        self._extra_facts: bytes | None = None
        self._extra_facts_due_at = 0.0
        self._first_names: dict[str, Any] = {}
        self._quick_check: asyncio.Task[bool] | None = None
        self._task = access.tasks.keep_running(self._run, f"probe {server.url}")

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

    async def get_json(self, path: str) -> Any:
        """None if the engine has no such route, or does not answer."""
        with suppress(*UNREADABLE):
            status, raw = await self.get(path)
            return loads(raw) if status == 200 else None
        return None

    async def get(self, path: str, timeout_s: float | None = None) -> tuple[int, bytes]:
        return await self._access.get(self.server.url + path, timeout_s)

    # Health checks

    async def _run(self) -> None:
        await keep_checking(self.server.origin, self._check, self._settings.probe_interval_s)

    async def _check(self, was_heard: Callable[[], bool]) -> None:
        await self._access.take_turn(routine=True)
        read = next(self._rounds) % _CHECKS_BETWEEN_READINGS == 0
        server = self.server
        facts, models = server.facts, server.models.keys()
        signal, problem = await self._ask_health(self._settings.probe_timeout_s)
        if signal is Signal.TIMED_OUT and (was_heard() or await self._answers()):
            signal = Signal.OK  # A busy engine can be slow to answer its health route.
        read = read or server.health.state is not State.UP
        if signal is Signal.OK and read and (unusable := await self._read_about()):
            signal, problem = Signal.REFUSED, unusable
        if facts.boot_id is not None and server.facts.boot_id is not None:
            restarted = server.facts.boot_id != facts.boot_id
        else:
            restarted = self._was_refused and signal is Signal.OK
        if restarted:
            server.disabled_routes.clear()
            self._first_names.clear()
            server.counters.restarted()
            self._extra_facts, self._extra_facts_due_at = None, 0.0
        if signal is Signal.OK and (restarted or server.health.state is not State.UP):
            server.versions.restarted()
            await server.versions.read(self._access.timeout_s)
        elif signal is Signal.OK:
            server.versions.refresh()
        learned = server.facts != facts or server.models.keys() != models
        self._on_checked(Checked(server, self._record(signal, problem), restarted, learned, read))
        if problem is None and (stretch := len(self._access.servers) / _SERVERS_AT_FULL_RATE) > 1:
            await asyncio.sleep(self._settings.probe_interval_s * (stretch - 1))

    async def _find_dead(self) -> bool:
        await self._access.take_turn()
        signal, problem = await self._ask_health(_QUICK_CHECK_S)
        if signal in (Signal.REFUSED, Signal.FAILED):
            self._on_checked(Checked(self.server, self._record(Signal.REFUSED, problem)))
        elif signal is Signal.OK:  # A pause or a new version may explain the failure.
            await self.server.versions.read(_QUICK_CHECK_S)
        return self.server.health.state is not State.UP

    def _record(self, signal: Signal, problem: str | None) -> State:
        """Returns the state before."""
        health = self.server.health
        before = health.state
        health.checked(signal, problem, time.monotonic())
        # One that was down before we first saw it up may still hold what other replicas sent it.
        if signal is Signal.OK or (signal is Signal.REFUSED and before is State.UP):
            self._was_refused = signal is Signal.REFUSED
        if health.state is State.DOWN:
            self._facts_settled = False  # It may come back with another bootstrap port.
        return before

    async def _ask_health(self, timeout_s: float) -> tuple[Signal, str | None]:
        path = self._health_paths[0]
        try:
            status, _ = await self.get(path, timeout_s)
        except FETCH_ERRORS as error:
            return diagnose(error, path)
        if status in NO_SUCH_ROUTE and path != self._health_paths[-1]:
            self._health_paths = [each for each in self._health_paths if each != path]
            return await self._ask_health(timeout_s)
        versions = self.server.versions
        versions.is_unready = status == 503 and await self._is_alive()
        if versions.is_unready:
            versions.pause()
        elif status != 200:
            return Signal.FAILED, _complaint(path, status)
        return Signal.OK, None

    async def _is_alive(self) -> bool:
        """Only the first of its health routes fails during a pause."""
        path, paths = self._handshake.alive_path, self._handshake.health_paths
        with suppress(*FETCH_ERRORS):
            return path is not None and self._health_paths[0] == paths[0] and (await self.get(path))[0] == 200
        return False

    async def _answers(self) -> bool:
        with suppress(*UNREADABLE):
            await self.get("/v1/models", self._settings.probe_timeout_s / 2)
            return True
        return False

    # What the engine says about itself

    async def _read_about(self) -> str | None:
        """Refresh its models and facts. Returns the reason if it cannot be used."""
        server, access = self.server, self._access
        with suppress(*UNREADABLE):
            status, raw = await self.get("/v1/models")
            if status in (401, 403):
                return _complaint("/v1/models", status)
            server.models = self._with_first_names({str(model["id"]): model for model in loads(raw)["data"]})
        facts = server.facts
        try:
            facts = await self._read_facts()
        except UNREADABLE:
            pass
        except Exception:  # A bug in a handshake. Facts are optional, so it must not cost the endpoint.
            if not self._reader_failed:
                log.exception("facts_unreadable", endpoint=server.url)
            self._reader_failed = True
        prefill = server.role is Role.PREFILL
        if not self._facts_settled and self._handshake.needs_facts(server.peer(None, facts), prefill=prefill):
            return f"cannot read {self._handshake.facts_path}; set its bootstrap port"
        if prefill and (url := self._handshake.bootstrap_url(server.peer(None, facts))):
            try:
                status, raw, _ = await fetch(access.session, url, {}, access.tls, access.timeout_s)
                facts = self._handshake.read_bootstrap(raw if status == 200 else b"", facts)
            except UNREADABLE:
                # What it said last holds for as long as it stays up.
                return None if server.health.state is State.UP else f"cannot read {url}; check bootstrap_port"
        limits = filter(None, (count(model, "max_model_len") for model in server.models.values()))
        context_tokens = facts.context_tokens or max(limits, default=None)
        server.update(server.spec, replace(facts, context_tokens=context_tokens))
        return None

    def _with_first_names(self, listed: dict[str, Any]) -> dict[str, Any]:
        """Clients go on using a name that the engine has dropped, and its partners have that in common."""
        if self._handshake.renames_model and not (self._first_names and self.server.health.state is State.UP):
            self._first_names = {name: model for name, model in listed.items() if not model.get("parent")}
        return self._first_names | listed

    async def _read_facts(self) -> Facts:
        """The facts that it gave last, unless it gives new ones."""
        handshake, path = self._handshake, self._handshake.facts_path
        if path is None:
            return Facts()
        status, raw = await self.get(path)
        self._facts_settled |= status in NO_SUCH_ROUTE
        if status != 200:
            return self.server.facts
        self.server.counters.take(path, raw)
        facts = handshake.read_facts(raw, prefill=self.server.role is Role.PREFILL)
        self._facts_settled = True
        if handshake.extra_facts_path is not None and time.monotonic() >= self._extra_facts_due_at:
            self._extra_facts_due_at = math.inf
            reading = self._access.tasks.spawn(self._read_extra_facts(handshake.extra_facts_path), "facts")
            await asyncio.wait([reading], timeout=self._settings.probe_timeout_s)
        with suppress(*SHAPE_ERRORS):
            if self._extra_facts is not None:
                return handshake.read_extra_facts(self._extra_facts, facts)
        return facts

    async def _read_extra_facts(self, path: str) -> None:
        """Rarely, and never twice at once: vLLM's /server_info runs a dozen subprocesses for a minute."""
        with suppress(*UNREADABLE):
            status, raw = await self.get(path, _EXTRA_FACTS_EVERY_S)
            if status in NO_SUCH_ROUTE:
                return
            self._extra_facts = raw if status == 200 else self._extra_facts
        self._extra_facts_due_at = time.monotonic() + _EXTRA_FACTS_EVERY_S


def _complaint(path: str, status: int) -> str:
    return f"{path} answered {status}" + ("; check engine_api_key" if status in (401, 403) else "")
