"""The states of health, as one table: what each means for requests, and what ends it. No I/O.

`health_check.py` finds the states of a whole server, `monitor.py` those that failed requests prove or that an
engine reports, and `hangs.py` those of an endpoint that has gone quiet.
"""

from enum import Enum, IntEnum, StrEnum, auto
from typing import Any, NamedTuple

STRIKES = 3
FIRST_EJECTION_S = 2.0
LONGEST_EJECTION_S = 30.0
SLOW_START_S = 10.0
LEAST_WEIGHT = 0.2
LONG_AGO = float("-inf")
_STRIKES_KEPT = 0.75
"""A success forgives only a quarter of the strikes, so that failing every other request is not enough."""


class State(StrEnum):
    DOWN = "down"
    """It fails its health checks."""
    SILENT = "silent"
    """It answers nothing at all: the process is frozen, or its machine is gone."""
    UNKNOWN = "unknown"
    """It has not had its first health check."""
    ASLEEP = "asleep"
    """Its counters say that it sleeps."""
    PAUSED = "paused"
    """Somebody has paused its engine, as a trainer does to change the weights."""
    HUNG = "hung"
    """It passes health checks, but makes no progress, even on a probe."""
    EJECTED = "ejected"
    """It fails requests that its peers serve, or it fails a probe."""
    FAILING = "failing"
    """It would be ejected, but too many are, or real requests are testing it."""
    SUSPECT = "suspect"
    """It would be hung, but a long prefill could explain its silence."""
    UP = "up"


class Choice(IntEnum):
    """New requests go to those endpoints of a role that are the best choice."""

    FIRST = auto()
    SECOND = auto()
    DESPERATE = auto()
    """When all look bad they may have been judged wrongly, and the request has no better chance."""
    LAST = auto()
    """The silence may be a fault of our own network."""
    NEVER = auto()


class Sign(Enum):
    """Good news about an endpoint."""

    PASSED_CHECK = auto()
    RUNS = auto()
    """Its engine says that it runs."""
    PROGRESS = auto()
    ANSWER = auto()
    """It has served a request, or a probe, since it was found at fault."""


class Rule(NamedTuple):
    choice: Choice
    is_stuck: bool
    """Its open requests would wait for ever, so they are moved."""
    ended_by: Sign | None
    slow_start: bool
    """It comes back from this state with a small share of the load, which then grows."""


# The gravest state comes first. A finding replaces only a milder one.
STATES = {
    State.DOWN:    Rule(Choice.NEVER,     is_stuck=False, ended_by=Sign.PASSED_CHECK,  slow_start=True),
    State.SILENT:  Rule(Choice.LAST,      is_stuck=True,  ended_by=Sign.PASSED_CHECK,  slow_start=True),
    State.UNKNOWN: Rule(Choice.NEVER,     is_stuck=False, ended_by=Sign.PASSED_CHECK,  slow_start=True),
    State.ASLEEP:  Rule(Choice.NEVER,     is_stuck=True,  ended_by=Sign.RUNS,          slow_start=True),
    State.PAUSED:  Rule(Choice.NEVER,     is_stuck=False, ended_by=Sign.RUNS,          slow_start=False),
    State.HUNG:    Rule(Choice.NEVER,     is_stuck=True,  ended_by=Sign.PROGRESS,      slow_start=True),
    State.EJECTED: Rule(Choice.DESPERATE, is_stuck=False, ended_by=Sign.ANSWER,        slow_start=True),
    State.FAILING: Rule(Choice.FIRST,     is_stuck=False, ended_by=Sign.ANSWER,        slow_start=True),
    State.SUSPECT: Rule(Choice.SECOND,    is_stuck=False, ended_by=Sign.PROGRESS,      slow_start=False),
    State.UP:      Rule(Choice.FIRST,     is_stuck=False, ended_by=None,               slow_start=False),
}  # fmt: skip
_MILDNESS = {state: row for row, state in enumerate(STATES)}


class Breaker:
    """A circuit breaker, for an endpoint, a pair of them, or a region. Three strikes open it."""

    __slots__ = ("_openings", "failed_at", "open_until", "strikes")

    def __init__(self) -> None:
        self.open_until = self.failed_at = LONG_AGO
        self.strikes = 0.0
        self._openings = 0

    def is_open(self, now: float) -> bool:
        return now < self.open_until

    def failed(self, now: float) -> bool:
        """True if this failure opened it."""
        if self.is_open(now):
            return False
        self.strikes, self.failed_at = self.strikes + 1, now
        if self.strikes >= STRIKES:
            self.open(now)
        return self.is_open(now)

    def open(self, now: float) -> None:
        """For twice as long as the last time. Its strikes stay, so one more failure opens it again."""
        self.open_until = now + min(FIRST_EJECTION_S * 2 ** min(self._openings, 10), LONGEST_EJECTION_S)
        self.strikes = STRIKES
        self._openings += 1

    def succeeded(self) -> None:
        """About ten successes wipe out its record."""
        self.strikes *= _STRIKES_KEPT
        if self.strikes < 0.2:
            self.strikes = self._openings = 0


class Health:
    """A state from the table, and its cause."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.problem: str | None = None
        self.changed_at = LONG_AGO
        self.slow_start_at = LONG_AGO
        self.breaker = Breaker()

    def worsen(self, state: State, problem: str | None, now: float) -> bool:
        """True if the state changed."""
        if is_graver := _MILDNESS[state] < _MILDNESS[self.state]:
            self._enter(state, problem, now)
        return is_graver

    def recover(self, sign: Sign | None, now: float) -> bool:
        """The one way back in: the sign that ends its state, or None for a restart. True if it is back."""
        if self.state is State.UP or sign not in (None, STATES[self.state].ended_by):
            return False
        if STATES[self.state].slow_start:
            self.slow_start_at = now
        self.breaker.open_until = LONG_AGO
        self._enter(State.UP, None, now)
        return True

    def put_on_trial(self, now: float) -> None:
        """Let real requests test it. It is not back yet: that still takes an answer."""
        self._enter(State.FAILING, self.problem, now)

    def _enter(self, state: State, problem: str | None, now: float) -> None:
        self.state, self.problem, self.changed_at = state, problem, now


class Signal(Enum):
    """The result of one health check."""

    OK = auto()
    REFUSED = auto()
    """Conclusive: nothing listens, or a request and the check after it both failed."""
    FAILED = auto()
    TIMED_OUT = auto()


_BAD_CHECKS = {
    # signal: (how many in a row, the state they lead to)
    Signal.REFUSED: (1, State.DOWN),
    Signal.FAILED: (2, State.DOWN),
    Signal.TIMED_OUT: (3, State.SILENT),
}


class ServerHealth(Health):
    """What the health checks of an engine server, or of another region, show."""

    def __init__(self, *, slow_start: bool) -> None:
        super().__init__(State.UNKNOWN)
        self._slow_start = slow_start
        self._last, self._in_a_row = Signal.OK, 0

    @property
    def is_silent(self) -> bool:
        """This includes a server that is `down` because it has been silent from the first check on."""
        needed, _ = _BAD_CHECKS[Signal.TIMED_OUT]
        return self.state is State.SILENT or (self._last is Signal.TIMED_OUT and self._in_a_row >= needed)

    def checked(self, signal: Signal, problem: str | None, now: float) -> None:
        self._last, self._in_a_row = signal, self._in_a_row + 1 if signal is self._last else 1
        is_first = self.state is State.UNKNOWN
        if signal is not Signal.OK:
            needed, state = (1, State.DOWN) if is_first else _BAD_CHECKS[signal]
            if self._in_a_row >= needed:
                self.worsen(state, problem, now)
        elif self.recover(Sign.PASSED_CHECK, now) and is_first and not self._slow_start:
            self.slow_start_at = LONG_AGO
        if self.state is not State.UP:
            self.problem = problem


class EndpointHealth(Health):
    """What an endpoint's own requests show. While its server is not up, the server's state counts instead."""

    def __init__(self, server: ServerHealth) -> None:
        super().__init__(State.UP)
        self._server = server
        self.errors = 0
        """Since its last answer, whoever was at fault."""
        self.turns_away = False
        """It has given a 4xx or a 503 since its last answer, as a sound engine also does."""
        self.failed_probe = False
        self.in_service = False
        """Whether routing may choose it, if only because nothing better is left."""

    @property
    def overall(self) -> Health:
        return self if self._server.state is State.UP else self._server

    @property
    def rule(self) -> Rule:
        return STATES[self.overall.state]

    @property
    def is_healthy(self) -> bool:
        return self.overall.state in (State.UP, State.SUSPECT)

    def weight(self, now: float) -> float:
        """Its share of a full load. In a slow start that grows in steps of 0.1."""
        if self.state is State.FAILING:
            return LEAST_WEIGHT
        ramp = (now - max(self.slow_start_at, self._server.slow_start_at)) / SLOW_START_S
        return 1.0 if ramp >= 1 else max(LEAST_WEIGHT, round(ramp, 1))

    def describe(self, now: float) -> dict[str, Any]:
        """For operators: the state, its cause, its age, and the time until an ejection is reviewed."""
        state, changed_at = self.overall.state, max(self.changed_at, self._server.changed_at)
        under_review = self.rule.ended_by is Sign.ANSWER
        return {
            "healthy": self.is_healthy,
            "state": State.FAILING if state is State.EJECTED and self.in_service else state,
            "problem": self.overall.problem,
            "since_s": 0.0 if changed_at == LONG_AGO else now - changed_at,
            "retry_in_s": max(0.0, self.breaker.open_until - now) if under_review else None,
        }
