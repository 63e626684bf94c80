"""Hang detection: finds the endpoints that make no progress, and moves their calls elsewhere.

The times are shares of `hang_timeout_s`. With its default of 10 s, an endpoint that owes an answer and shows
no progress has its counters read from 2.5 s, gets a one-token probe at 5 s, and is hung at 10 s.
"""

import asyncio
import math
from collections import defaultdict, deque
from time import monotonic

from pdproxy.engines.vitals import Vitals, of_rank
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.health import Sign, State
from pdproxy.fleet.monitor import Monitor
from pdproxy.fleet.progress import Call
from pdproxy.fleet.roster import Roster
from pdproxy.routing.claims import Role

_LOOK_EVERY = 0.05
_READ_COUNTERS_AFTER = 0.25
_PROBE_AFTER = 0.5
_LAST_ENDPOINT_GRACE = 3.0
FIRST_BATCH = 9.0
"""An engine may compile kernels for its first batch, and its partner then does the same."""

SLOWEST_TOKENS_PER_S = 25.0
"""A CPU's prefill speed. It is assumed until routing has measured one."""
_FASTEST_TOKENS_PER_S = 2500.0
"""Unreported cache hits, or a client's padding, can make any engine seem fast."""
_MARGIN = 4.0
_LARGEST_CHUNK_TOKENS = 32_768

_LAGS_KEPT = 10
_TURNS_FOR_A_PROBE = 40
_STEPS_IN_A_TURN = 32


class HangDetector:
    def __init__(self, roster: Roster, monitor: Monitor) -> None:
        self._roster = roster
        self._monitor = monitor
        self._timeout_s = roster.settings.hang_timeout_s
        self._lags_s: deque[float] = deque(maxlen=_LAGS_KEPT)
        self._readings: dict[Endpoint, list[Vitals]] = {}
        """What each endpoint's counters were in the last round."""

    def is_working(self, endpoint: Endpoint) -> bool:
        """Whether a quiet call may still be making progress: the engine runs, and has not lost it."""
        idle_since = endpoint.progress.idle_since
        has_lost_it = idle_since is not None and monotonic() - idle_since >= self._timeout_s
        return not (has_lost_it or endpoint.health.rule.is_stuck)

    async def rest(self) -> None:
        """Wait until it is time to `look` again, and note how late the event loop is."""
        pause_s = self._timeout_s * _LOOK_EVERY
        due_at = monotonic() + pause_s
        await asyncio.sleep(pause_s)
        self._lags_s.append(max(0.0, monotonic() - due_at))

    async def look(self) -> None:
        endpoints = list(self._roster.endpoints.values())
        up = (each for each in endpoints if each.server.health.state is State.UP)
        before, self._readings = self._readings, {each: each.server.counters.latest for each in up}
        overdue = []
        for number, endpoint in enumerate(endpoints, 1):
            if (readings := self._readings.get(endpoint)) and readings is not before.get(endpoint):
                self._counters_read(endpoint, readings)
            elif endpoint.server.versions.paused_since is not None:
                self._monitor.note_stop(endpoint)
            if self._is_overdue(endpoint):
                overdue.append(endpoint)
            if number % _STEPS_IN_A_TURN == 0:
                await asyncio.sleep(0)
        if overdue:
            self._judge(overdue)
        moves = [(each, call) for each in endpoints for call in self._calls_to_move(each)]
        for number, (endpoint, call) in enumerate(moves):
            if number % _STEPS_IN_A_TURN == 0:
                await asyncio.sleep(0)
            if call in endpoint.progress.calls:
                call.caller.leave(endpoint.name)

    # Looking for progress

    def _counters_read(self, endpoint: Endpoint, readings: list[Vitals]) -> None:
        now, progress, vitals = monotonic(), endpoint.progress, of_rank(readings, endpoint.rank)
        if endpoint.server.counters.loads_weights:
            endpoint.server.versions.pause()
        self._monitor.note_stop(endpoint)
        if vitals and progress.quiet_since is not None and progress.counters_moved(vitals, now):
            self._monitor.progressed(endpoint, now)

    def _is_overdue(self, endpoint: Endpoint) -> bool:
        """Look harder the longer it is quiet. True once a probe has had its time too."""
        now, progress, rule = monotonic(), endpoint.progress, endpoint.health.rule
        if progress.streams_moved():
            self._monitor.progressed(endpoint, now)
        progress.release_kv(self._timeout_s * _PROBE_AFTER)
        if endpoint.server.health.state is not State.UP and (rule.is_stuck or not progress.calls):
            return False
        quiet = progress.quiet_s(now) / self._timeout_s
        if quiet >= _READ_COUNTERS_AFTER or endpoint.health.state is State.ASLEEP:
            endpoint.server.counters.refresh(self._timeout_s * _LOOK_EVERY)
        if quiet < _PROBE_AFTER or rule.ended_by is Sign.RUNS:
            return False
        if self._monitor.prober.probe_if_rested(endpoint, now):
            progress.probed_since = progress.probed_since or now
        # While this process is short of CPU a probe takes longer, through no fault of the endpoint's.
        probe_s = self._timeout_s * (1 - _PROBE_AFTER) + _TURNS_FOR_A_PROBE * sum(self._lags_s) / _LAGS_KEPT
        return not rule.is_stuck and now - (progress.probed_since or now) >= probe_s

    # Telling a hang from a long prefill

    def _judge(self, overdue: list[Endpoint]) -> None:
        now, allowed_s, warm = monotonic(), defaultdict[str, float](float), set[Role]()
        for each in self._roster.endpoints.values():  # Ranks that step together wait for the slowest.
            allowed_s[each.steps_with] = max(allowed_s[each.steps_with], self._may_be_quiet_s(each))
            if each.progress.made_at > self._monitor.last_start_at[each.role]:
                warm.add(each.role)
        for endpoint in overdue:
            progress, partners = endpoint.progress, self._monitor.prober.partners(endpoint)
            if progress.probed_since is None:
                continue
            for_partner_s = min((allowed_s[each.steps_with] for each in partners), default=0.0)
            progress.allowed_s = max(progress.allowed_s, allowed_s[endpoint.steps_with], for_partner_s)
            quiet_s = progress.quiet_s(now)
            problem = f"it passes health checks, but made no progress for {quiet_s:.0f} s, even on a probe"
            is_false_alarm = any(call.caller.looks_like_a_hang(endpoint.role) for call in progress.calls)
            if quiet_s < progress.allowed_s or is_false_alarm:
                self._monitor.worsen(endpoint, State.SUSPECT, f"{problem}; a long prefill may explain that")
            elif endpoint.role not in warm and quiet_s < self._timeout_s * FIRST_BATCH:
                # Its peers have done no work either, so its requests have nowhere better to go.
                self._monitor.worsen(endpoint, State.SUSPECT, f"{problem}; it may still be warming up")
            else:
                self._monitor.worsen(endpoint, State.HUNG, problem)

    def _may_be_quiet_s(self, endpoint: Endpoint) -> float:
        """An engine that works in arrival order answers nothing until its longest prompt is computed."""
        progress = endpoint.progress
        ahead = (_work(each) for each in progress.calls if not progress.is_behind_probe(each))
        elsewhere = self._roster.listener.prefill_tokens_elsewhere(endpoint.name)
        return self.longest_prefill_s(endpoint, max(elsewhere, max(ahead, default=0)))

    def longest_prefill_s(self, endpoint: Endpoint, tokens: int) -> float:
        """Where counters move with each chunk of a prompt, a silence lasts for one chunk at most."""
        chunk_tokens = math.inf
        if endpoint.facts.step_tokens and endpoint.server.counters.latest:
            chunk_tokens = 2 * endpoint.facts.step_tokens
        elif endpoint.progress.counts_chunks:
            chunk_tokens = _LARGEST_CHUNK_TOKENS
        usual = self._roster.prefill_tokens_per_s(endpoint)
        tokens_per_s = min(usual / _MARGIN, _FASTEST_TOKENS_PER_S) if usual else 0.0
        return min(tokens, chunk_tokens) / max(tokens_per_s, SLOWEST_TOKENS_PER_S)

    # Moving calls

    def _calls_to_move(self, endpoint: Endpoint) -> list[Call]:
        health, progress, now = endpoint.health, endpoint.progress, monotonic()
        if progress.calls and health.state is State.PAUSED and now >= self._roster.held_until(endpoint):
            return list(progress.calls)
        if not (progress.calls and (health.rule.is_stuck or health.state is State.SUSPECT)):
            return []
        can_move = not health.in_service and self._roster.has_other_way(endpoint.role)
        if health.rule.is_stuck:
            # With nowhere else to go, waiting for a while is a request's best chance.
            has_waited = now - health.overall.changed_at >= self._timeout_s * _LAST_ENDPOINT_GRACE
            everyone = can_move or (has_waited and not health.in_service)
            return [each for each in progress.calls if everyone or each.caller.holds_kv_lease]
        return [each for each in progress.calls if can_move and self._is_held_up(endpoint, each, now)]

    def _is_held_up(self, endpoint: Endpoint, call: Call, now: float) -> bool:
        """The call has no token yet, and its own request does not explain the silence."""
        progress = endpoint.progress
        is_long = self.longest_prefill_s(endpoint, _work(call)) > progress.quiet_s(now)
        explains = is_long or call.caller.looks_like_a_hang(endpoint.role)
        return call.answered_at is None and (progress.is_behind_probe(call) or not explains)


def _work(call: Call) -> int:
    """The margin on half of a prompt is enough for all of it, should the cache have lost it."""
    return 0 if call.answered_at is not None else max(call.uncached_tokens, call.prompt_tokens // 2)
