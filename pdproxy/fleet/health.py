"""Health checks and circuit breakers: whether a server is up, judged from its health route. No I/O.

What requests show about an endpoint is judged in `outliers.py` and `progress.py`.
"""

from enum import StrEnum

FAILURES_TO_EJECT = 3
FIRST_EJECTION_S = 2.0
LONGEST_EJECTION_S = 30.0
SLOW_START_S = 10.0
LEAST_WEIGHT = 0.2


class State(StrEnum):
    UNKNOWN = "unknown"
    UP = "up"
    DOWN = "down"
    SILENT = "silent"
    """It answers nothing at all: the process is frozen, or its machine is gone."""


class Signal(StrEnum):
    """The result of one health check."""

    OK = "ok"
    REFUSED = "refused"
    """Conclusive: nothing listens, or a request and the check after it both failed."""
    FAILED = "failed"
    TIMED_OUT = "timed_out"


_VERDICTS = {
    # signal: (how many in a row, the state they lead to)
    Signal.OK: (1, State.UP),
    Signal.REFUSED: (1, State.DOWN),
    Signal.FAILED: (2, State.DOWN),
    Signal.TIMED_OUT: (3, State.SILENT),
}


def ejection_s(earlier_ejections: int) -> float:
    """Each ejection lasts twice as long as the one before it: 2 s, 4 s, and so on up to 30 s."""
    return min(FIRST_EJECTION_S * 2.0 ** min(earlier_ejections, 10), LONGEST_EJECTION_S)


def slow_start_weight(back_for_s: float) -> float:
    """The share of a full load for something that came back this long ago. It grows in steps of 0.1."""
    ramp = back_for_s / SLOW_START_S
    return 1.0 if ramp >= 1 else max(LEAST_WEIGHT, round(ramp, 1))


class Breaker:
    """A circuit breaker. It opens after three failures in a row, and only a success ends the streak."""

    __slots__ = ("_failures", "_openings", "failed_at", "open_until")

    def __init__(self) -> None:
        self.open_until = self.failed_at = float("-inf")
        self._failures = 0
        self._openings = 0

    def is_open(self, now: float) -> bool:
        return now < self.open_until

    def failed(self, now: float) -> bool:
        """True if this failure opened it. Once it has been open, one failure opens it again."""
        if self.is_open(now):
            return False
        self._failures += 1
        self.failed_at = now
        if self._failures < FAILURES_TO_EJECT:
            return False
        self.open_until = now + ejection_s(self._openings)
        self._openings += 1
        return True

    def succeeded(self) -> None:
        self._failures = self._openings = 0


class Health:
    """The health checks of an engine server, or of another region."""

    def __init__(self, *, slow_start: bool) -> None:
        self.state = State.UNKNOWN
        self.changed_at: float | None = None
        self.problem: str | None = None
        """What the last check found wrong."""
        self.breaker = Breaker()
        """For a region. An engine's requests are judged by outlier detection instead."""
        self._slow_start = slow_start
        self._up_since = float("-inf")
        self._last = Signal.OK
        self._streak = 0

    def probed(self, signal: Signal, problem: str | None, now: float) -> None:
        self._streak = self._streak + 1 if signal is self._last else 1
        self._last, self.problem = signal, problem
        needed, state = _VERDICTS[signal]
        before = self.state
        if before is State.UNKNOWN:
            self.state = State.UP if signal is Signal.OK else State.DOWN
            if self._slow_start:
                self._up_since = now
        elif self._streak >= needed and not (state is State.SILENT and before is State.DOWN):
            if state is State.UP and before is not State.UP:
                self._up_since = now
                self.breaker = Breaker()
            self.state = state
        if self.state is not before:
            self.changed_at = now

    def is_healthy(self, now: float) -> bool:
        return self.state is State.UP and not self.breaker.is_open(now)

    def weight(self, now: float) -> float:
        """Its share of a full load, which grows after it comes back."""
        return slow_start_weight(now - max(self._up_since, self.breaker.open_until))
