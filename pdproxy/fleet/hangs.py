"""Hang detection: finds the endpoints that make no progress, and moves their calls elsewhere.

The times are shares of `hang_timeout_s`. With its default of 10 s, an endpoint that owes an answer and shows
no progress has its counters read from 2.5 s, gets a one-token probe at 5 s, and is hung at 10 s.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from time import monotonic
from typing import TYPE_CHECKING

from pdproxy.common.tasks import Tasks
from pdproxy.engines.vitals import Vitals, of_rank
from pdproxy.fleet.endpoint import Endpoint, Server
from pdproxy.fleet.health import State
from pdproxy.fleet.outliers import Event, Standing
from pdproxy.fleet.token_probe import TokenProber
from pdproxy.fleet.verdicts import Verdicts
from pdproxy.routing.claims import Role

if TYPE_CHECKING:
    from pdproxy.fleet.pool import Pool

_READ_COUNTERS_AFTER = 0.25
_READ_PAUSE = 0.05
_PROBE_AFTER = 0.5
_LAST_ENDPOINT_GRACE = 3.0
_LAGS_KEPT = 10
_TURNS_FOR_A_PROBE = 40
_MOVES_IN_A_TURN = 32
_STOPPED = (Standing.HUNG, Standing.ASLEEP)


class HangDetector:
    def __init__(self, pool: "Pool", tasks: Tasks, verdicts: Verdicts, prober: TokenProber) -> None:
        self._pool = pool
        self._tasks = tasks
        self._verdicts = verdicts
        self._prober = prober
        self._timeout_s = pool.settings.hang_timeout_s
        self._lags_s: deque[float] = deque(maxlen=_LAGS_KEPT)
        self._reading: set[Server] = set()
        self._allowances_s: dict[Endpoint | Server | str, float] = {}
        """By endpoint, or by set of ranks. Kept for one round, since a whole fleet can hang at once."""

    def begin_round(self, lag_s: float) -> None:
        """`lag_s` is how late the event loop is in starting this pass over the endpoints."""
        self._lags_s.append(lag_s)
        self._allowances_s.clear()

    def look(self, endpoint: Endpoint, now: float) -> bool:
        """True if its calls may have to move."""
        health = endpoint.health
        progress, results = health.progress, health.results
        if progress.calls:
            if progress.streams_moved():
                self._verdicts.progressed(endpoint, now)
            progress.release_kv(self._timeout_s * _PROBE_AFTER)
        elif health.checks.state is not State.UP:
            return False
        if health.checks.state is State.SILENT:
            return True
        quiet_s = 0.0 if progress.quiet_since is None else now - progress.quiet_since
        if results.standing is Standing.ASLEEP or quiet_s >= self._timeout_s * _READ_COUNTERS_AFTER:
            self._read_counters(endpoint.server)
        if results.standing is Standing.ASLEEP:
            return True
        if quiet_s >= self._timeout_s * _PROBE_AFTER and self._prober.probe_if_rested(endpoint, now):
            progress.probed_since = progress.probed_since or now
        if progress.probed_since is not None and now - progress.probed_since >= self._probe_limit_s():
            self._judge_silence(endpoint, quiet_s, now)
        return results.standing in (Standing.SUSPECT, Standing.HUNG)

    async def move_calls(self, endpoint: Endpoint) -> None:
        health, pool = endpoint.health, self._pool
        progress, standing, now = health.progress, health.results.standing, monotonic()
        falls_back = endpoint.role is Role.PREFILL and pool.can_fall_back
        elsewhere = not health.in_service and bool(pool.usable[endpoint.role] or falls_back)
        if health.checks.state is State.SILENT or standing in _STOPPED:
            # With nowhere else to go, waiting for a while is a request's best chance.
            grace_s = self._timeout_s * _LAST_ENDPOINT_GRACE
            everyone = elsewhere or (standing in _STOPPED and now - health.results.changed_at >= grace_s)
            calls = [each for each in progress.calls if everyone or each.caller.holds_kv_lease]
        elif standing is Standing.SUSPECT and elsewhere:
            calls = progress.held_up(now)
        else:
            return
        for number, call in enumerate(calls):
            if number % _MOVES_IN_A_TURN == 0:
                await asyncio.sleep(0)
            if call in progress.calls:
                call.caller.leave(endpoint.name)

    def is_working(self, endpoint: Endpoint) -> bool:
        """Whether a quiet call may still be making progress: the engine runs, and has not lost it."""
        health = endpoint.health
        idle_since = health.progress.idle_since
        if idle_since is not None and monotonic() - idle_since >= self._timeout_s:
            return False
        return health.checks.state is not State.SILENT and health.results.standing not in _STOPPED

    def may_be_quiet_s(self, endpoint: Endpoint) -> float:
        """How long the prompts that it has, from all replicas, could rightly keep it quiet."""
        if endpoint not in self._allowances_s:
            elsewhere = self._pool.prefill_tokens_elsewhere(endpoint)
            self._allowances_s[endpoint] = endpoint.health.progress.may_be_quiet_s(elsewhere)
        return self._allowances_s[endpoint]

    def counters_read(self, server: Server, readings: Sequence[Vitals]) -> None:
        now, verdicts = monotonic(), self._verdicts
        for endpoint in list(server.endpoints.values()):
            vitals, progress = of_rank(readings, endpoint.rank), endpoint.health.progress
            if vitals is None:
                continue
            progress.step_tokens = endpoint.facts.step_tokens
            if vitals.asleep:
                verdicts.apply(endpoint, Event.FELL_ASLEEP, now, "its metrics say that it sleeps", "asleep")
            elif verdicts.apply(endpoint, Event.WOKE, now):
                progress.made(now)
            elif progress.quiet_since is not None and progress.counters_moved(vitals, now):
                verdicts.progressed(endpoint, now)

    def _read_counters(self, server: Server) -> None:
        async def read() -> None:
            try:
                if prober := self._pool.registry.probers.get(server.url):
                    self.counters_read(server, await prober.vitals())
                await asyncio.sleep(self._timeout_s * _READ_PAUSE)
            finally:
                self._reading.remove(server)

        if server not in self._reading:
            self._reading.add(server)
            self._tasks.spawn(read(), f"counters {server.url}")

    def _probe_limit_s(self) -> float:
        """While this process is short of CPU a probe takes longer, through no fault of the endpoint's."""
        return self._timeout_s * (1 - _PROBE_AFTER) + _TURNS_FOR_A_PROBE * sum(self._lags_s) / _LAGS_KEPT

    def _judge_silence(self, endpoint: Endpoint, quiet_s: float, now: float) -> None:
        if endpoint.health.results.standing is Standing.HUNG:
            return
        allowed_s = self._with_its_ranks_s(endpoint)
        if partners := self._prober.partners(endpoint):  # Its probe also waits for a partner.
            allowed_s = max(allowed_s, min(map(self._with_its_ranks_s, partners)))
        problem = f"it passes health checks, but made no progress for {quiet_s:.0f} s, even on a probe"
        progress = endpoint.health.progress
        if quiet_s < allowed_s and (endpoint.rank is not None or endpoint.settings.lockstep_group):
            # When another rank's long step ends, its allowance goes, but this rank still needs a step.
            progress.excused_until = now + min(allowed_s - quiet_s, self._probe_limit_s())
        if quiet_s >= allowed_s and now >= progress.excused_until:
            self._verdicts.apply(endpoint, Event.HANG_PROVED, now, problem, "hung")
        else:
            self._verdicts.apply(endpoint, Event.STALLED, now, f"{problem}; a long prefill may explain that")

    def _with_its_ranks_s(self, endpoint: Endpoint) -> float:
        """The longest allowance among the data-parallel ranks whose steps it may have to wait for."""
        group = endpoint.settings.lockstep_group
        if not group and endpoint.facts.lockstep is False:
            return self.may_be_quiet_s(endpoint)
        if (key := group or endpoint.server) not in self._allowances_s:
            if group:
                ranks = [e for e in self._pool.endpoints.values() if e.settings.lockstep_group == group]
            else:
                ranks = list(endpoint.server.endpoints.values())
            self._allowances_s[key] = max(map(self.may_be_quiet_s, ranks), default=0.0)
        return self._allowances_s[key]
