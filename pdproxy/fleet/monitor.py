"""Judges one pool's endpoints from what requests, health checks and probes report.

The rules are in `outliers.py` and `progress.py`, and `hangs.py` finds the endpoints that have stopped.
"""

import asyncio
from time import monotonic
from typing import TYPE_CHECKING

from pdproxy.common.tasks import Tasks
from pdproxy.fleet.endpoint import Endpoint, Server
from pdproxy.fleet.hangs import HangDetector
from pdproxy.fleet.health import State
from pdproxy.fleet.outliers import OUT, Event, Standing, may_eject
from pdproxy.fleet.progress import Call
from pdproxy.fleet.token_probe import Outcome, Result, TokenProber
from pdproxy.fleet.verdicts import Verdicts
from pdproxy.routing.claims import Role

if TYPE_CHECKING:
    from pdproxy.fleet.pool import Pool

# These times are shares of `hang_timeout_s`.
_LOOK_EVERY = 0.05
_REQUEST_WAITS_FOR_PROBE = 0.2
_LONG_WAIT = 0.1
"""A client that gives up sooner says nothing about the endpoint."""
_TRIAL_AFTER = 6.0

_LOOKS_IN_A_TURN = 64


class Monitor:
    def __init__(self, pool: "Pool", tasks: Tasks) -> None:
        self._pool = pool
        self._timeout_s = pool.settings.hang_timeout_s
        self._verdicts = Verdicts(pool.name, pool.refresh_soon)
        self._prober = TokenProber(pool, tasks, self._probed)
        self._last_success = dict.fromkeys(Role, float("-inf"))
        """For each role, when the latest call that has been answered was opened."""
        self.ejections = self._verdicts.ejections
        self.hangs = HangDetector(pool, tasks, self._verdicts, self._prober)
        tasks.keep_running(self._run, f"monitor {pool.name}")

    # What requests tell it

    def answered(self, endpoint: Endpoint, call: Call) -> None:
        """A call has had its first token or its whole answer."""
        now, results, progress = monotonic(), endpoint.health.results, endpoint.health.progress
        call.answered_at, call.events_seen = now, call.caller.events_relayed
        if call.opened_at > self._last_success[endpoint.role]:
            self._last_success[endpoint.role] = call.opened_at
        results.succeeded(now)
        progress.made(now)
        if results.standing is not Standing.GOOD:
            self._verdicts.apply(endpoint, Event.PROGRESSED, now)
            if call.opened_at > results.changed_at:
                self._verdicts.apply(endpoint, Event.RECOVERED, now)

    def given_up(self, endpoint: Endpoint, call: Call) -> None:
        """A call was ended from our side: its client left, or its time ran out."""
        endpoint.health.progress.given_up(call, monotonic(), long_s=self._timeout_s * _LONG_WAIT)

    def failed(self, endpoint: Endpoint, what: str, *, is_error: bool) -> None:
        """A call failed, through a fault that may be the request's. `what` completes "the last one ..."."""
        now = monotonic()
        endpoint.health.results.failed(what, now, is_error=is_error)
        if self._is_due_for_probe(endpoint, now):
            self._prober.probe_if_rested(endpoint, now)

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
        if now - call.opened_at >= max(self._timeout_s * _LONG_WAIT, self.hangs.may_be_quiet_s(endpoint)):
            health.results.last_failure = "was abandoned without a token"
            self.blame(endpoint, now, partner)

    async def is_sound(self, endpoint: Endpoint, partner: Endpoint | None) -> bool:
        """Whether it serves other requests than the one that has just failed on it, with `partner` if any."""
        results, now = endpoint.health.results, monotonic()
        if results.standing in OUT:
            return False
        if partner is None and now - results.probe_passed_at < self._prober.rest_s:
            return True
        task = self._prober.probe(endpoint, None if self._pool.handshake.uses_slots else partner)
        await asyncio.wait([task], timeout=self._timeout_s * _REQUEST_WAITS_FOR_PROBE)
        outcome = task.result().outcome if task.done() and not task.cancelled() else Outcome.TIMED_OUT
        if outcome in (Outcome.TIMED_OUT, Outcome.BUSY):  # The probe is behind other work.
            return now - results.succeeded_at < self._timeout_s
        return outcome in (Outcome.PASSED, Outcome.REFUSED)

    async def passes_probe(self, endpoint: Endpoint, *, quickly: bool = False) -> bool:
        task = self._prober.probe(endpoint)
        await asyncio.wait([task], timeout=self._timeout_s * _REQUEST_WAITS_FOR_PROBE if quickly else None)
        return task.done() and not task.cancelled() and task.result().outcome is Outcome.PASSED

    # What health checks tell it

    def restarted(self, server: Server) -> None:
        """Forget the failures of a server that has restarted, or that was unreachable and is back."""
        now = monotonic()
        for endpoint in server.endpoints.values():
            endpoint.health.progress.made(now)
            self._verdicts.apply(endpoint, Event.RESTARTED, now)

    # The periodic review of every endpoint

    async def _run(self) -> None:
        pause_s = self._timeout_s * _LOOK_EVERY
        while True:
            before = monotonic()
            await asyncio.sleep(pause_s)
            self.hangs.begin_round(max(0.0, monotonic() - before - pause_s))
            self._prober.begin_round()
            in_doubt = []
            for number, endpoint in enumerate(list(self._pool.endpoints.values()), 1):
                now = monotonic()
                if self.hangs.look(endpoint, now):
                    in_doubt.append(endpoint)
                if self._is_due_for_probe(endpoint, now):
                    self._prober.probe_if_rested(endpoint, now)
                if number % _LOOKS_IN_A_TURN == 0:
                    await asyncio.sleep(0)
            self._pool.refresh_if_changing()
            for endpoint in in_doubt:
                await self.hangs.move_calls(endpoint)

    def _is_due_for_probe(self, endpoint: Endpoint, now: float) -> bool:
        """Its ejection is up for review, or a streak of failures needs an explanation."""
        results = endpoint.health.results
        if endpoint.health.checks.state is not State.UP:
            return False
        if results.standing in (Standing.EJECTED, Standing.FAILING) and now >= results.recheck_at:
            return True
        if not results.needs_probe or results.standing in OUT:
            return False
        return results.has_errors or self._peer_succeeded_in_streak(endpoint)

    def _peer_succeeded_in_streak(self, endpoint: Endpoint) -> bool:
        return self._last_success[endpoint.role] > endpoint.health.results.streak_began_at

    # Verdicts

    def _probed(self, endpoint: Endpoint, result: Result) -> None:
        now = monotonic()
        results, progress, outcome = endpoint.health.results, endpoint.health.progress, result.outcome
        if outcome is Outcome.PASSED:
            results.probe_passed(now)
            self._verdicts.progressed(endpoint, now)
            if now >= results.recheck_at:
                self._verdicts.apply(endpoint, Event.RECOVERED, now)
            return
        if outcome is Outcome.TIMED_OUT:
            return
        results.probe_failed |= outcome is Outcome.FAILED
        if results.standing in OUT:
            if now - results.changed_at >= self._timeout_s * _TRIAL_AFTER and not progress.calls:
                progress.excuse(now)
                self._verdicts.apply(endpoint, Event.TRIAL_DUE, now, results.problem)
            return
        if outcome in (Outcome.REFUSED, Outcome.UNKNOWN) or not progress.calls:
            progress.excuse(now)  # No verdict of a hang can rest on such a probe.
            self._verdicts.apply(endpoint, Event.PROGRESSED, now)
        if not results.needs_probe:
            return
        if outcome is Outcome.FAILED:
            problem = f"its requests keep failing, and a one-token probe {result.detail}"
            self._verdicts.apply(endpoint, Event.FAILED, now, problem, "probe")
        elif outcome is not Outcome.UNKNOWN and self._peer_succeeded_in_streak(endpoint):
            self._eject_outlier(endpoint, now)
        else:
            results.streak = 0  # New failures must make the case for another probe.

    def _eject_outlier(self, endpoint: Endpoint, now: float) -> None:
        results = endpoint.health.results
        if results.standing in OUT:
            return
        role = [
            each.health.results
            for each in self._pool.endpoints.values()
            if each.role is endpoint.role and not each.draining and each.health.checks.state is State.UP
        ]
        event = Event.FAILED if results.probe_failed or may_eject(role) else Event.FAILED_AT_CAP
        problem = f"its requests keep failing while its peers' succeed; the last one {results.last_failure}"
        self._verdicts.apply(endpoint, event, now, problem, "peers")
