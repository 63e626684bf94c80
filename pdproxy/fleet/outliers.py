"""Outlier detection: an endpoint's standing, judged from the results of its requests. No I/O.

A failure alone proves nothing, because the request may be at fault. It counts against an endpoint once a
peer has served the same request, or once the endpoint has also failed a one-token probe.
"""

from collections.abc import Collection
from enum import Enum, StrEnum, auto

from pdproxy.fleet.health import FAILURES_TO_EJECT, LEAST_WEIGHT, ejection_s, slow_start_weight

MAX_EJECTED_SHARE = 0.5
_NEWEST_RESULT = 0.25
"""The weight of the newest result in the failure rate. Three failures in a row bring it to 0.58."""
_RATE_TO_EJECT = 0.55
_RATE_TO_SLOW = 0.3
_RATE_TO_FORGET = 0.05
_NEVER = float("-inf")


class Standing(StrEnum):
    GOOD = "up"
    SUSPECT = "suspect"
    """It shows no progress, but a long prefill could explain that. Its peers get the new requests."""
    FAILING = "failing"
    """It would be ejected, but keeps a small share: too many are ejected, or real requests are testing it."""
    EJECTED = "ejected"
    HUNG = "hung"
    ASLEEP = "asleep"


class Event(Enum):
    FAILED = auto()
    FAILED_AT_CAP = auto()
    TRIAL_DUE = auto()
    """Its probes have failed for so long that the probe itself may be the problem."""
    RECOVERED = auto()
    STALLED = auto()
    HANG_PROVED = auto()
    PROGRESSED = auto()
    FELL_ASLEEP = auto()
    WOKE = auto()
    RESTARTED = auto()


_GOOD, _SUSPECT, _FAILING, _EJECTED, _HUNG, _ASLEEP = Standing
OUT = (_EJECTED, _HUNG, _ASLEEP)
LIFECYCLE: dict[Event, tuple[Collection[Standing], Standing]] = {
    # event: (the standings in which it counts, the standing that it leads to)
    Event.FAILED: ({_GOOD, _SUSPECT, _FAILING}, _EJECTED),
    Event.FAILED_AT_CAP: ({_GOOD, _SUSPECT}, _FAILING),
    Event.TRIAL_DUE: ({_EJECTED, _HUNG}, _FAILING),
    Event.RECOVERED: ({_FAILING, _EJECTED}, _GOOD),
    Event.STALLED: ({_GOOD}, _SUSPECT),
    Event.HANG_PROVED: ({_GOOD, _SUSPECT, _FAILING, _EJECTED}, _HUNG),
    Event.PROGRESSED: ({_SUSPECT, _HUNG, _ASLEEP}, _GOOD),
    Event.FELL_ASLEEP: ({_GOOD, _SUSPECT, _FAILING, _EJECTED, _HUNG}, _ASLEEP),
    Event.WOKE: ({_ASLEEP}, _GOOD),
    Event.RESTARTED: ({_SUSPECT, _FAILING, _EJECTED, _HUNG, _ASLEEP}, _GOOD),
}


class Results:
    """One endpoint's recent results, and its *standing*: the state that follows from them."""

    def __init__(self) -> None:
        self.standing = Standing.GOOD
        self.changed_at = _NEVER
        self.problem: str | None = None
        """Why its standing is not good."""
        self.recheck_at = _NEVER
        """When an ejected or failing endpoint may next be probed."""
        self.probed_at = self.probe_passed_at = _NEVER
        self.probe_failed = False
        """It failed its last one-token probe, so its failures are not the requests' fault."""
        self.streak = 0
        """Failures since its last success, whoever was at fault."""
        self.streak_began_at = self.succeeded_at = _NEVER
        self.last_failure = ""
        self.has_errors = False
        """The streak holds more than refusals and busy replies, which a sound engine also gives."""
        self._failure_rate = 0.0
        self._blamed_at = self._back_at = _NEVER
        self._partners: set[str | None] = set()
        self._ejections = 0

    def on(self, event: Event, now: float, problem: str | None = None) -> bool:
        """Apply the lifecycle. True if the standing changed."""
        before, (counts_in, after) = self.standing, LIFECYCLE[event]
        if before not in counts_in:
            return False
        self.standing, self.changed_at, self.problem = after, now, problem
        if event in (Event.FAILED, Event.FAILED_AT_CAP):
            self.recheck_at = now + ejection_s(self._ejections)
            self._ejections += 1
        elif event is Event.TRIAL_DUE:
            self.streak = FAILURES_TO_EJECT - 1
        elif after is Standing.GOOD and before is not Standing.SUSPECT:
            self._back_at, self.streak, self.probe_failed = now, 0, False
            if event is Event.RESTARTED:
                self._failure_rate, self._ejections = 0.0, 0
        return True

    def succeeded(self, now: float) -> None:
        self.succeeded_at, self.streak, self.probe_failed = now, 0, False
        if self._failure_rate:
            self._failure_rate *= 1 - _NEWEST_RESULT
            if self._failure_rate < _RATE_TO_FORGET:
                self._failure_rate, self._ejections = 0.0, 0
                self._partners.clear()

    def probe_passed(self, now: float) -> None:
        self.probe_passed_at, self.streak, self.probe_failed = now, 0, False

    def failed(self, what: str, now: float, *, is_error: bool) -> None:
        """A request failed here. It is not yet known whose fault that was."""
        if not self.streak:
            self.streak_began_at, self.has_errors = now, False
        self.streak += 1
        self.last_failure = what
        self.has_errors |= is_error

    def forgive(self) -> None:
        """A failure of its streak has turned out to be the request's fault."""
        self.streak = max(0, self.streak - 1)

    def blame(self, now: float, partner: str | None = None) -> bool:
        """Count a failure against it. True if that makes it an outlier.

        `partner` is the other end of a failed KV transfer. Failures with one partner alone may be that
        partner's fault, or the link's, so they make no outlier.
        """
        self._failure_rate += (1 - self._failure_rate) * _NEWEST_RESULT
        if len(self._partners) < 2:
            self._partners.add(partner)
        if None not in self._partners and len(self._partners) < 2:
            return False
        self._blamed_at = now
        return self.is_outlier

    @property
    def is_outlier(self) -> bool:
        return self._failure_rate >= _RATE_TO_EJECT

    @property
    def needs_probe(self) -> bool:
        return self.streak >= FAILURES_TO_EJECT

    def weight(self, now: float) -> float:
        """Its share of a full load. An endpoint that fails fast holds no load, and must not look idle."""
        if self.standing is Standing.FAILING:
            return LEAST_WEIGHT
        slowed_at = self._blamed_at if self._failure_rate > _RATE_TO_SLOW else _NEVER
        return slow_start_weight(now - max(self._back_at, slowed_at))


def may_eject(role: Collection[Results]) -> bool:
    """Whether one more endpoint of a role may be ejected only for doing worse than its peers."""
    out = sum(each.standing in OUT for each in role)
    return out + 1 <= MAX_EJECTED_SHARE * len(role)
