"""Applies outlier detection and hang detection to one pool, and sends the probes that they need.

The times are shares of `hang_timeout_s`. With its default of 10 s, an endpoint that owes an answer and shows
no progress has its counters read from 2.5 s, gets a one-token probe at 5 s, and is hung at 10 s.
"""

import asyncio
import heapq
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from time import monotonic
from typing import TYPE_CHECKING

import structlog

from pdproxy.common.tasks import Tasks
from pdproxy.engines.vitals import Vitals, of_rank
from pdproxy.fleet.endpoint import Endpoint, Server
from pdproxy.fleet.health import State
from pdproxy.fleet.outliers import Event, Standing, may_eject
from pdproxy.fleet.progress import Call
from pdproxy.fleet.token_probe import Outcome, Result, probe
from pdproxy.routing.claims import Role

if TYPE_CHECKING:
    from pdproxy.fleet.pool import Pool

_LOOK_EVERY = 0.05
_READ_COUNTERS_AFTER = 0.25
_PROBE_AFTER = 0.5
_PROBE_WAIT = 2.0
_PROBE_PAUSE = 0.1
_PROBE_HOLDS_FOR = 0.2
_LONG_WAIT = 0.1
"""A client that gives up sooner says nothing about the endpoint."""
_LAST_ENDPOINT_GRACE = 3.0
_TRIAL_AFTER = 6.0
_PARTNERS_FOR_A_PROBE = 3
_LAGS_KEPT = 10
_TURNS_FOR_A_PROBE = 40
_MOVES_IN_A_TURN = 32
_OUT = (Standing.EJECTED, Standing.HUNG, Standing.ASLEEP)
_STOPPED = (Standing.HUNG, Standing.ASLEEP)

log = structlog.get_logger()


class Monitor:
    def __init__(self, pool: "Pool", tasks: Tasks) -> None:
        self.ejections: Counter[str] = Counter()
        """By cause: `peers`, `probe`, `hung` or `asleep`."""
        self._pool = pool
        self._tasks = tasks
        self._probes: dict[tuple[Endpoint, Endpoint | None], asyncio.Task[Result]] = {}
        self._lags_s: deque[float] = deque(maxlen=_LAGS_KEPT)
        """How late the event loop ran each of the last looks."""
        self._reading: set[Server] = set()
        self._last_success = dict.fromkeys(Role, float("-inf"))
        """For each role, when the call that was last answered had been opened."""
        tasks.keep_running(self._run, f"monitor {pool.name}")

    # What requests tell it

    def answered(self, endpoint: Endpoint, call: Call, cached_tokens: int) -> None:
        """A call has had its first token or its whole answer. `cached_tokens` is what the engine reported."""
        now, results, progress = monotonic(), endpoint.health.results, endpoint.health.progress
        call.answered_at, call.events_seen = now, call.caller.events_relayed
        if call.uncached_tokens:
            computed = min(call.uncached_tokens, call.prompt_tokens - cached_tokens)
            progress.prefill_times.measured(computed, now - call.opened_at, now)
        if call.opened_at > self._last_success[endpoint.role]:
            self._last_success[endpoint.role] = call.opened_at
        results.succeeded(now)
        progress.made(now)
        if results.standing is not Standing.GOOD:
            self._apply(endpoint, Event.PROGRESSED, now)
            if call.opened_at > results.changed_at:
                self._apply(endpoint, Event.RECOVERED, now)

    def progressed(self, endpoint: Endpoint, now: float) -> None:
        endpoint.health.progress.made(now)
        if endpoint.health.results.standing is not Standing.GOOD:
            self._apply(endpoint, Event.PROGRESSED, now)

    def given_up(self, endpoint: Endpoint, call: Call) -> None:
        """A call was ended from our side: its client left, or its time ran out."""
        endpoint.health.progress.given_up(call, monotonic(), long_s=self._timeout_s * _LONG_WAIT)

    def failed(self, endpoint: Endpoint, what: str, *, is_error: bool) -> None:
        """A call failed, through a fault that may be the request's. `what` completes "the last one ..."."""
        now = monotonic()
        endpoint.health.results.failed(what, now, is_error=is_error)
        if self._streak_needs_probe(endpoint, now):
            self._probe(endpoint)

    def blame(self, endpoint: Endpoint, failed_at: float, partner: Endpoint | None = None) -> None:
        """A peer has served what this endpoint failed. `partner` is the other end of a failed transfer."""
        now, results = monotonic(), endpoint.health.results
        if failed_at > results.changed_at and results.blame(now, partner.name if partner else None):
            self._eject_outlier(endpoint, now)
        elif results.weight(now) < 1:
            self._pool.refresh_soon()

    def abandoned(self, endpoint: Endpoint, call: Call, partner: Endpoint | None) -> None:
        """A client left without a token. That counts if the endpoint was slower than it had any reason to
        be, and has answered nothing meanwhile, while a peer has answered a later request."""
        now, health = monotonic(), endpoint.health
        if not health.results.succeeded_at < call.opened_at < self._last_success[endpoint.role]:
            return
        if now - call.opened_at >= max(self._timeout_s * _LONG_WAIT, self._may_be_quiet_s(endpoint)):
            health.results.last_failure = "was abandoned without a token"
            self.blame(endpoint, now, partner)

    def doubts_refusals(self, endpoint: Endpoint) -> bool:
        """Its last two requests failed too, or its last one did and a peer has succeeded since."""
        streak = endpoint.health.results.streak
        return streak > 1 or (streak == 1 and self._peer_succeeded_in_streak(endpoint))

    async def is_sound(self, endpoint: Endpoint, partner: Endpoint | None) -> bool:
        """Whether it serves other requests than the one that has just failed on it, with `partner` if any."""
        results, now = endpoint.health.results, monotonic()
        if results.standing in _OUT:
            return False
        if partner is None and now - results.probe_passed_at < self._timeout_s * _PROBE_PAUSE:
            return True
        task = self._probe(endpoint, None if self._pool.handshake.uses_slots else partner)
        await asyncio.wait([task], timeout=self._timeout_s * _PROBE_HOLDS_FOR)
        outcome = task.result().outcome if task.done() and not task.cancelled() else Outcome.TIMED_OUT
        if outcome in (Outcome.TIMED_OUT, Outcome.BUSY):  # The probe is behind other work.
            return now - results.succeeded_at < self._timeout_s
        return outcome in (Outcome.PASSED, Outcome.REFUSED)

    def is_working(self, endpoint: Endpoint) -> bool:
        """Whether a quiet call may still be getting on there: the engine runs, and has not lost it."""
        health, now = endpoint.health, monotonic()
        idle_since = health.progress.idle_since
        if idle_since is not None and now - idle_since >= self._timeout_s:
            return False
        return health.checks.state is not State.SILENT and health.results.standing not in _STOPPED

    # What health checks tell it

    def restarted(self, server: Server) -> None:
        """A new process, or one that was out of reach, owes nothing to what was held against it."""
        now = monotonic()
        for endpoint in server.endpoints.values():
            endpoint.health.progress.made(now)
            self._apply(endpoint, Event.RESTARTED, now)

    def read(self, server: Server, readings: Sequence[Vitals]) -> None:
        now = monotonic()
        for endpoint in server.endpoints.values():
            vitals, progress = of_rank(readings, endpoint.rank), endpoint.health.progress
            if vitals is None:
                continue
            progress.step_tokens = endpoint.facts.step_tokens
            if vitals.asleep:
                self._apply(endpoint, Event.FELL_ASLEEP, now, "its metrics say that it is asleep", "asleep")
            elif self._apply(endpoint, Event.WOKE, now):
                progress.made(now)
            elif progress.quiet_since is not None and progress.counters_moved(vitals, now):
                self.progressed(endpoint, now)

    # The regular look at every endpoint

    @property
    def _timeout_s(self) -> float:
        return self._pool.settings.hang_timeout_s

    @property
    def _probe_limit_s(self) -> float:
        """While this process is short of CPU a probe takes longer, through no fault of the endpoint's."""
        return self._timeout_s * (1 - _PROBE_AFTER) + _TURNS_FOR_A_PROBE * sum(self._lags_s) / _LAGS_KEPT

    async def _run(self) -> None:
        while True:
            before, pause_s = monotonic(), self._timeout_s * _LOOK_EVERY
            await asyncio.sleep(pause_s)
            now = monotonic()
            self._lags_s.append(max(0.0, now - before - pause_s))
            in_doubt = [each for each in self._pool.endpoints.values() if self._look(each, now)]
            self._pool.refresh_if_changing()
            for endpoint in in_doubt:
                await self._move_calls(endpoint)

    def _look(self, endpoint: Endpoint, now: float) -> bool:
        """True if its calls may have to move."""
        health = endpoint.health
        progress, results = health.progress, health.results
        if progress.calls:
            if progress.streams_moved():
                self.progressed(endpoint, now)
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
        under_review = results.standing in (Standing.EJECTED, Standing.FAILING) and now >= results.recheck_at
        in_doubt = quiet_s >= self._timeout_s * _PROBE_AFTER
        may_probe = now - results.probed_at >= self._timeout_s * _PROBE_PAUSE
        if may_probe and (in_doubt or under_review or self._streak_needs_probe(endpoint, now)):
            self._probe(endpoint)
            if in_doubt and progress.probed_since is None:
                progress.probed_since = now
        if progress.probed_since is not None and now - progress.probed_since >= self._probe_limit_s:
            self._judge_silence(endpoint, quiet_s, now)
        return results.standing in (Standing.SUSPECT, Standing.HUNG)

    def _judge_silence(self, endpoint: Endpoint, quiet_s: float, now: float) -> None:
        if endpoint.health.results.standing is Standing.HUNG:
            return
        allowed_s = max(map(self._may_be_quiet_s, self._in_step_with(endpoint)))
        if partners := self._partners(endpoint):  # Its probe also waits for a partner.
            allowed_s = max(allowed_s, min(map(self._may_be_quiet_s, partners)))
        problem = f"it passes health checks, but made no progress for {quiet_s:.0f} s, even on a probe"
        if quiet_s >= allowed_s:
            self._apply(endpoint, Event.HANG_PROVED, now, problem, "hung")
        else:
            self._apply(endpoint, Event.STALLED, now, f"{problem}; a long prefill may explain that")

    def _in_step_with(self, endpoint: Endpoint) -> Iterable[Endpoint]:
        """Itself, and the data-parallel ranks whose steps it may have to wait for."""
        if group := endpoint.settings.lockstep_group:
            return [each for each in self._pool.endpoints.values() if each.settings.lockstep_group == group]
        return (
            [endpoint]
            if endpoint.facts.lockstep is False
            else [endpoint, *endpoint.server.endpoints.values()]
        )

    def _may_be_quiet_s(self, endpoint: Endpoint) -> float:
        return endpoint.health.progress.may_be_quiet_s(self._pool.prefill_tokens_elsewhere(endpoint))

    async def _move_calls(self, endpoint: Endpoint) -> None:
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
        for number, call in enumerate(calls, 1):
            if call in progress.calls:
                call.caller.leave(endpoint.name)
            if number % _MOVES_IN_A_TURN == 0:
                await asyncio.sleep(0)

    # Counters and probes

    def _read_counters(self, server: Server) -> None:
        async def read() -> None:
            try:
                if prober := self._pool.registry.probers.get(server.url):
                    self.read(server, await prober.vitals())
                await asyncio.sleep(self._timeout_s * _LOOK_EVERY)
            finally:
                self._reading.remove(server)

        if server not in self._reading:
            self._reading.add(server)
            self._tasks.spawn(read(), f"counters {server.url}")

    def _streak_needs_probe(self, endpoint: Endpoint, now: float) -> bool:
        results = endpoint.health.results
        if not results.needs_probe or results.standing in _OUT:
            return False
        if now - results.probed_at < self._timeout_s * _PROBE_PAUSE:
            return False
        return results.has_errors or self._peer_succeeded_in_streak(endpoint)

    def _peer_succeeded_in_streak(self, endpoint: Endpoint) -> bool:
        return self._last_success[endpoint.role] > endpoint.health.results.streak_began_at

    def _probe(self, endpoint: Endpoint, partner: Endpoint | None = None) -> asyncio.Task[Result]:
        """Those who ask while a probe is on its way share it. With `partner`, it tests their transfer too."""
        if (key := (endpoint, partner)) not in self._probes:
            self._probes[key] = self._tasks.spawn(self._run_probe(*key), f"token {endpoint.name}")
        return self._probes[key]

    async def _run_probe(self, endpoint: Endpoint, partner: Endpoint | None) -> Result:
        pool = self._pool
        try:
            await pool.access.take_turn()
            bases = [name for name, model in endpoint.models.items() if not model.get("parent")]
            model = next(iter(bases or pool.models), "")
            partners = [partner] if partner else self._partners(endpoint)
            result = await probe(pool.handshake, endpoint, partners, model, self._timeout_s * _PROBE_WAIT)
        finally:
            del self._probes[endpoint, partner]
            if partner is None:
                endpoint.health.results.probed_at = monotonic()
        is_conclusive = partner is None or result.outcome is Outcome.PASSED
        if is_conclusive and pool.endpoints.get(endpoint.name) is endpoint:
            self._probed(endpoint, result, monotonic())
        return result

    def _partners(self, endpoint: Endpoint) -> list[Endpoint]:
        """For a probe that must be split: the endpoints of the other role that last showed progress."""
        if self._pool.handshake.serves_whole:
            return []
        others = (
            each
            for each in self._pool.endpoints.values()
            if each.role is not endpoint.role
            and each.pairing == endpoint.pairing
            and each.health.checks.state is State.UP
        )
        return heapq.nlargest(
            _PARTNERS_FOR_A_PROBE, others, key=lambda e: (e.health.in_service, e.health.progress.made_at)
        )

    def _probed(self, endpoint: Endpoint, result: Result, now: float) -> None:
        results, progress, outcome = endpoint.health.results, endpoint.health.progress, result.outcome
        if outcome is Outcome.PASSED:
            results.probe_passed(now)
            self.progressed(endpoint, now)
            if now >= results.recheck_at:
                self._apply(endpoint, Event.RECOVERED, now)
            return
        if outcome is Outcome.TIMED_OUT:
            return
        results.probe_failed |= outcome is Outcome.FAILED
        if results.standing in _OUT:
            if now - results.changed_at >= self._timeout_s * _TRIAL_AFTER and not progress.calls:
                progress.excuse(now)
                self._apply(endpoint, Event.TRIAL_DUE, now, results.problem)
            return
        if outcome in (Outcome.REFUSED, Outcome.UNKNOWN) or not progress.calls:
            progress.excuse(now)  # No verdict of a hang can rest on such a probe.
        if not results.needs_probe:
            return
        if outcome is Outcome.FAILED:
            problem = f"its requests keep failing, and a one-token probe {result.detail}"
            self._apply(endpoint, Event.FAILED, now, problem, "probe")
        elif outcome is not Outcome.UNKNOWN and self._peer_succeeded_in_streak(endpoint):
            self._eject_outlier(endpoint, now)
        else:
            results.streak = 0  # New failures must make the case for another probe.

    # Verdicts

    def _eject_outlier(self, endpoint: Endpoint, now: float) -> None:
        results = endpoint.health.results
        if results.standing in _OUT:
            return
        role = [
            each.health.results
            for each in self._pool.endpoints.values()
            if each.role is endpoint.role and not each.draining and each.health.checks.state is State.UP
        ]
        event = Event.FAILED if results.probe_failed or may_eject(role) else Event.FAILED_AT_CAP
        problem = f"its requests keep failing while its peers' succeed; the last one {results.last_failure}"
        self._apply(endpoint, event, now, problem, "peers")

    def _apply(
        self, endpoint: Endpoint, event: Event, now: float, problem: str | None = None, cause: str = ""
    ) -> bool:
        results, pool = endpoint.health.results, self._pool
        if not results.on(event, now, problem):
            return False
        where = {"pool": pool.name, "endpoint": endpoint.name}
        if results.standing in _OUT:
            self.ejections[cause] += 1
            log.warning("endpoint_ejected", **where, cause=cause, problem=problem)
        elif results.standing is Standing.FAILING:
            log.warning("endpoint_failing", **where, problem=problem)
        elif results.standing is Standing.SUSPECT:
            log.info("endpoint_suspect", **where, problem=problem)
        else:
            log.info("endpoint_restored", **where)
        pool.refresh_soon()
        return True
