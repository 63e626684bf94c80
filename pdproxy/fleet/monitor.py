"""Blame: which of a pool's endpoints, or which pair of them, is at fault when requests fail.

A failure alone proves nothing, because the request may be at fault. Only two things count against an
endpoint: that another served the very request which it failed, and that it fails a one-token probe.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from time import monotonic

import structlog

from pdproxy.engines.vitals import of_rank
from pdproxy.fleet.checking import Access
from pdproxy.fleet.endpoint import Endpoint, Server
from pdproxy.fleet.health import LONG_AGO, LONGEST_EJECTION_S, STATES, STRIKES, Breaker, Choice, Sign, State
from pdproxy.fleet.progress import Call
from pdproxy.fleet.roster import Roster
from pdproxy.fleet.token_probe import Outcome, Result, TokenProber
from pdproxy.routing.claims import Role

# These times are shares of `hang_timeout_s`.
_REQUEST_WAITS_FOR_PROBE = 0.2
_LONG_WAIT = 0.1
"""A client that gives up sooner says nothing about the endpoint."""
_TRIAL_AFTER = 6.0
"""When probes have failed for this long, the probe itself may be the problem."""

_MAX_EJECTED_SHARE = 0.5
_PAIR_KEPT_S = 4 * LONGEST_EJECTION_S

log = structlog.get_logger()


class Monitor:
    def __init__(self, roster: Roster, access: Access, on_change: Callable[[], None]) -> None:
        self.prober = TokenProber(roster, access, self._probed)
        self.ejections: Counter[str] = Counter()
        """By cause: `peers`, `probe`, `hung` or `asleep`."""
        self.last_start_at = dict.fromkeys(Role, LONG_AGO)
        """When a server of each role last came up."""
        self.pairs: dict[tuple[Endpoint, Endpoint], Breaker] = {}
        """The prefill and decode pairs whose last transfer failed."""
        self._roster = roster
        self._tasks = access.tasks
        self._on_change = on_change
        self._timeout_s = roster.settings.hang_timeout_s
        self._tested_pairs: set[tuple[Endpoint, Endpoint]] = set()

    # Changes of state

    def worsen(self, endpoint: Endpoint, state: State, problem: str, cause: str = "") -> None:
        if endpoint.health.worsen(state, problem, monotonic()):
            self._changed(endpoint, cause or state)

    def recover(self, endpoint: Endpoint, sign: Sign | None) -> bool:
        health = endpoint.health
        if is_back := health.recover(sign, monotonic()):
            health.errors, health.failed_probe = 0, False
            self._changed(endpoint)
        return is_back

    def progressed(self, endpoint: Endpoint, now: float) -> None:
        endpoint.progress.made(now)
        self.recover(endpoint, Sign.PROGRESS)

    def came_up(self, server: Server) -> None:
        """Forget the failures of a server that is new, has restarted, or was unreachable."""
        now = self.last_start_at[server.role] = monotonic()
        for endpoint in server.endpoints.values():
            endpoint.progress.made(now)
            endpoint.health.breaker = Breaker()
            self.recover(endpoint, None)

    def note_stop(self, endpoint: Endpoint) -> None:
        """Follow what its engine says about being asleep or paused."""
        vitals = of_rank(endpoint.server.counters.latest, endpoint.rank)
        if vitals is not None and vitals.asleep:
            self.worsen(endpoint, State.ASLEEP, "its metrics say that it sleeps")
            return
        is_paused = endpoint.server.versions.paused_since is not None
        if not (is_paused and endpoint.health.state is State.PAUSED) and self.recover(endpoint, Sign.RUNS):
            endpoint.progress.start_over(monotonic())
        if is_paused:
            self.worsen(endpoint, State.PAUSED, "its engine has been paused")

    def _changed(self, endpoint: Endpoint, cause: str = "") -> None:
        state, problem = endpoint.health.state, endpoint.health.problem
        where = {"pool": self._roster.name, "endpoint": endpoint.name}
        if state is State.UP:
            log.info("endpoint_restored", **where)
        elif state is State.EJECTED or STATES[state].is_stuck:
            self.ejections[str(cause)] += 1
            log.warning("endpoint_ejected", **where, cause=cause, problem=problem)
        else:
            say = log.warning if state is State.FAILING else log.info
            say(f"endpoint_{state}", **where, problem=problem)
        # Sleep empties a cache. So does a pause, unless the trainer asks otherwise.
        if STATES[state].ended_by is Sign.RUNS:
            self._roster.listener.cache_voided(endpoint.name)
        self._on_change()

    # What calls show

    def answered(self, endpoint: Endpoint, call: Call) -> None:
        """A call has had its first token or its whole answer."""
        now, health = monotonic(), endpoint.health
        call.answered_at, call.events_seen = now, call.caller.events_relayed
        health.errors, health.turns_away, health.failed_probe = 0, False, False
        if health.breaker.strikes:
            health.breaker.succeeded()
        endpoint.progress.made(now)
        if health.state is not State.UP:
            self.recover(endpoint, Sign.PROGRESS)
            if call.opened_at > health.changed_at:
                self.recover(endpoint, Sign.ANSWER)

    def failed(self, endpoint: Endpoint, *, turned_away: bool) -> None:
        """A call failed, through a fault that may be the request's. A run of errors earns a probe."""
        if turned_away:
            endpoint.health.turns_away = True
        else:
            endpoint.health.errors += 1
            self._probe_if_due(endpoint, monotonic())

    def given_up(self, endpoint: Endpoint, call: Call, kv_from: Endpoint | None) -> None:
        """A call was ended from our side: its client left, or its time ran out.

        `kv_from` is the prefill whose KV the call may still have been waiting for.
        """
        now, progress, long_s = monotonic(), endpoint.progress, self._timeout_s * _LONG_WAIT
        progress.given_up(call, waited_long=progress.quiet_s(now) >= long_s)
        if kv_from and now - call.opened_at >= long_s and (kv_from, endpoint) not in self._tested_pairs:
            self._tested_pairs.add((kv_from, endpoint))
            self._tasks.spawn(self._test_transfer(kv_from, endpoint), f"transfer {endpoint.name}")

    def transfer_succeeded(self, prefill: Endpoint, decode: Endpoint) -> None:
        if self.pairs:
            self.pairs.pop((prefill, decode), None)

    # What is proved

    def blame(self, endpoint: Endpoint, what: str, failed_at: float) -> None:
        """Another has served what this endpoint failed. `what` completes "the last one ..."."""
        now, health = monotonic(), endpoint.health
        if failed_at < health.changed_at or health.rule.choice > Choice.SECOND:
            return
        if health.breaker.failed(now):
            state = State.EJECTED if health.failed_probe or self._may_eject(endpoint.role) else State.FAILING
            problem = f"its requests keep failing while its peers' succeed; the last one {what}"
            self.worsen(endpoint, state, problem, "peers")
        elif health.breaker.strikes > STRIKES / 2:
            health.slow_start_at = now  # One that fails fast holds no load, and must not look idle.
            self._on_change()

    def blame_transfer(self, prefill: Endpoint, decode: Endpoint, what: str, failed_at: float) -> None:
        """The fault may lie at either end, or between them. An end is blamed once it has failed with two
        servers, while the other end has not."""
        if self.pairs.setdefault((prefill, decode), Breaker()).failed(monotonic()):
            log.warning("pair_avoided", pool=self._roster.name, prefill=prefill.name, decode=decode.name)
            self._on_change()
        of_prefill = len({other.server for one, other in self.pairs if one is prefill})
        of_decode = len({one.server for one, other in self.pairs if other is decode})
        if of_prefill != of_decode:
            self.blame(prefill if of_prefill > of_decode else decode, what, failed_at)

    def avoided_pairs(self, now: float) -> set[tuple[str, str]]:
        return {(p.name, d.name) for (p, d), breaker in self.pairs.items() if breaker.is_open(now)}

    def _may_eject(self, role: Role) -> bool:
        """Whether one more endpoint may be ejected only for doing worse than its peers."""
        peers = [
            each.health
            for each in self._roster.endpoints.values()
            if each.role is role and not each.draining and each.server.health.state is State.UP
        ]
        return sum(each.rule.choice > Choice.SECOND for each in peers) + 1 <= _MAX_EJECTED_SHARE * len(peers)

    # Probes

    async def is_sound(self, endpoint: Endpoint, partner: Endpoint | None) -> bool:
        """Whether it serves other requests than the one that has just failed on it, with `partner` if any."""
        if endpoint.health.rule.choice > Choice.SECOND:
            return False
        if partner is None and self.prober.has_just_passed(endpoint):
            return True
        outcome = await self.prober.outcome(endpoint, partner, self._timeout_s * _REQUEST_WAITS_FOR_PROBE)
        if outcome in (Outcome.TIMED_OUT, Outcome.BUSY):  # The probe is behind other work.
            return monotonic() - endpoint.progress.made_at < self._timeout_s
        return outcome in (Outcome.PASSED, Outcome.REFUSED)

    async def passes_probe(self, endpoint: Endpoint, *, quickly: bool = False) -> bool:
        wait_s = self._timeout_s * _REQUEST_WAITS_FOR_PROBE if quickly else None
        return await self.prober.outcome(endpoint, None, wait_s) is Outcome.PASSED

    def review(self) -> None:
        """Call it a few times a second."""
        now, present = monotonic(), self._roster.endpoints
        for endpoint in present.values():
            self._probe_if_due(endpoint, now)
        self.pairs = {
            pair: breaker
            for pair, breaker in self.pairs.items()
            if now - breaker.failed_at < _PAIR_KEPT_S and all(each.name in present for each in pair)
        }

    def _probe_if_due(self, endpoint: Endpoint, now: float) -> None:
        """Its ejection is up for review, or a run of errors needs an explanation."""
        health, rule = endpoint.health, endpoint.health.rule
        is_up_for_review = rule.ended_by is Sign.ANSWER and not health.breaker.is_open(now)
        if is_up_for_review or (health.errors >= STRIKES and rule.choice <= Choice.SECOND):
            self.prober.probe_if_rested(endpoint, now)

    def _probed(self, endpoint: Endpoint, result: Result) -> None:
        now, health, progress, outcome = monotonic(), endpoint.health, endpoint.progress, result.outcome
        if outcome is Outcome.PASSED:
            health.errors, health.failed_probe = 0, False
            self.progressed(endpoint, now)
            if not health.breaker.is_open(now):
                self.recover(endpoint, Sign.ANSWER)
            return
        if outcome is Outcome.TIMED_OUT:  # That is for hang detection to judge.
            return
        health.failed_probe |= outcome is Outcome.FAILED
        if health.state in (State.EJECTED, State.HUNG):
            if now - health.changed_at >= self._timeout_s * _TRIAL_AFTER and not progress.calls:
                progress.start_over(now)
                health.errors = STRIKES - 1
                health.put_on_trial(now)
                self._changed(endpoint)
            return
        if outcome in (Outcome.REFUSED, Outcome.UNKNOWN) or not progress.calls:
            progress.start_over(now)  # No verdict of a hang can rest on such a probe.
            self.recover(endpoint, Sign.PROGRESS)
        if health.errors >= STRIKES and outcome is Outcome.FAILED:
            health.breaker.open(now)
            problem = f"its requests keep failing, and a one-token probe {result.detail}"
            self.worsen(endpoint, State.EJECTED, problem, "probe")
        elif outcome is not Outcome.FAILED:
            health.errors = min(health.errors, STRIKES - 1)  # The next error makes the case for another.

    async def _test_transfer(self, prefill: Endpoint, decode: Endpoint) -> None:
        """Clients that give up never report a transfer that stalls, and the usual probe makes none."""
        try:
            together = await self.prober.outcome(decode, prefill, self._timeout_s)
            if together in (Outcome.TIMED_OUT, Outcome.FAILED) and all(
                await asyncio.gather(*(self.passes_probe(each, quickly=True) for each in (prefill, decode)))
            ):
                self.blame_transfer(prefill, decode, "never got its KV", monotonic())
        finally:
            self._tested_pairs.remove((prefill, decode))
