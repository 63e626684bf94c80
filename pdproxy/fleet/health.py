"""Whether an endpoint gets requests, judged from probes and from the requests themselves. No I/O."""

from enum import StrEnum

FAILURES_TO_EJECT = 3
FIRST_EJECTION_S = 2.0
LONGEST_EJECTION_S = 30.0
SLOW_START_S = 10.0
_LEAST_WEIGHT = 0.2


class State(StrEnum):
    UNKNOWN = "unknown"
    UP = "up"
    DOWN = "down"
    SILENT = "silent"
    """It answers nothing at all: frozen, or its machine is gone."""


class Signal(StrEnum):
    OK = "ok"
    REFUSED = "refused"
    """Conclusive: nothing listens, or a request and the probe after it both failed."""
    FAILED = "failed"
    TIMED_OUT = "timed_out"


_VERDICTS = {
    # signal: (how many in a row, the state they lead to)
    Signal.OK: (1, State.UP),
    Signal.REFUSED: (1, State.DOWN),
    Signal.FAILED: (2, State.DOWN),
    Signal.TIMED_OUT: (3, State.SILENT),
}


class Breaker:
    """Opens after a streak of failures, for twice as long each time. Only a success ends the streak."""

    __slots__ = ("_failures", "_openings", "open_until")

    def __init__(self) -> None:
        self.open_until = float("-inf")
        self._failures = 0
        self._openings = 0

    def is_open(self, now: float) -> bool:
        return now < self.open_until

    def failed(self, now: float) -> bool:
        """True if this failure opened it. Once it has been open, one failure opens it again."""
        if self.is_open(now):
            return False
        self._failures += 1
        if self._failures < FAILURES_TO_EJECT:
            return False
        self.open_until = now + min(FIRST_EJECTION_S * 2 ** min(self._openings, 10), LONGEST_EJECTION_S)
        self._openings += 1
        return True

    def succeeded(self) -> None:
        self._failures = self._openings = 0


class Health:
    def __init__(self, *, slow_start: bool) -> None:
        self.state = State.UNKNOWN
        self.problem: str | None = None
        """What the last probe found wrong."""
        self.breaker = Breaker()
        self._slow_start = slow_start
        self._up_since = float("-inf")
        self._last = Signal.OK
        self._streak = 0

    def probed(self, signal: Signal, problem: str | None, now: float) -> None:
        self._streak = self._streak + 1 if signal is self._last else 1
        self._last, self.problem = signal, problem
        needed, state = _VERDICTS[signal]
        if self.state is State.UNKNOWN:
            self.state = State.UP if signal is Signal.OK else State.DOWN
            if self._slow_start:
                self._up_since = now
        elif self._streak >= needed and not (state is State.SILENT and self.state is State.DOWN):
            if state is State.UP and self.state is not State.UP:
                self._up_since = now
                self.breaker = Breaker()
            self.state = state

    def is_healthy(self, now: float) -> bool:
        return self.state is State.UP and not self.breaker.is_open(now)

    def weight(self, now: float) -> float:
        """Its share of a full load, which grows in steps after it comes back."""
        ramp = (now - max(self._up_since, self.breaker.open_until)) / SLOW_START_S
        return 1.0 if ramp >= 1 else max(_LEAST_WEIGHT, round(ramp, 1))
