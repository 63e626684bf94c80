"""What the retry policy remembers about one request, and whom its failures count against in the end."""

import asyncio
from typing import NamedTuple

from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.health import State
from pdproxy.fleet.monitor import Monitor
from pdproxy.flow.failure import Cause
from pdproxy.routing.claims import Role

NOT_ATTEMPTS = (Cause.UNREACHABLE, Cause.STALE, Cause.LEASE, Cause.WEIGHTS, Cause.PAUSED)
"""The request was never really tried."""
_BACK_AT_ONCE_S = 2.0
_WHAT_HAPPENED = {
    Cause.UNREACHABLE: "could not connect",
    Cause.DROPPED: "lost its connection",
    Cause.MALFORMED: "got a malformed answer",
    Cause.TIMEOUT: "timed out",
}


class FailedAttempt(NamedTuple):
    monitor: Monitor
    endpoint: Endpoint
    partner: Endpoint | None
    """The other end of the KV transfer, if the fault may lie there."""
    cause: Cause
    status: int
    gave_output: bool
    began_at: float
    at: float

    @property
    def suspects(self) -> tuple[Endpoint, ...]:
        return (self.endpoint, self.partner) if self.partner else (self.endpoint,)

    @property
    def is_made_good(self) -> bool:
        """A server of its role has come up since, as one does at each step of a rolling restart."""
        return self.monitor.last_start_at[self.endpoint.role] > self.at

    def is_like(self, other: "FailedAttempt") -> bool:
        """Either leg may be the first to refuse a request, or to report the failure of a transfer."""
        either_leg = self.cause is Cause.REFUSED or bool(self.partner and other.partner)
        same_leg = either_leg or self.endpoint.role is other.endpoint.role
        return same_leg and (self.cause, self.status) == (other.cause, other.status)

    def blame(self, served_by: tuple[Endpoint | None, ...]) -> None:
        endpoint, partner = self.endpoint, self.partner
        what = _WHAT_HAPPENED.get(self.cause) or f"failed with status {self.status or 500}"
        if partner is None or endpoint.health.failed_probe:
            if endpoint not in served_by:
                self.monitor.blame(endpoint, what, self.at)
        elif endpoint not in served_by or partner not in served_by:
            prefill, decode = (endpoint, partner) if endpoint.role is Role.PREFILL else (partner, endpoint)
            self.monitor.blame_transfer(prefill, decode, what, self.at)


class RetryState:
    """Made at a request's first failure or first helper call, so an ordinary request has none."""

    def __init__(self) -> None:
        self.failures: list[FailedAttempt] = []
        self.unexplained: list[FailedAttempt] = []
        """Those that may be the endpoints' fault or the request's."""
        self.outages: list[FailedAttempt] = []
        """Each names an endpoint that died or hung while it had the request, or another of its choices."""
        self.a_choice_has_finished = asyncio.Event()

    def for_sample(self) -> "RetryState":
        """One choice of a fan-out has its own attempts, since one fault can fail all the choices at once."""
        state = RetryState()
        state.outages, state.a_choice_has_finished = self.outages, self.a_choice_has_finished
        return state

    @property
    def attempts(self) -> int:
        """The failures that count towards `max_attempts`."""
        return sum(not (each.cause in NOT_ATTEMPTS or each.is_made_good) for each in self.failures)

    def looks_like_a_hang(self, role: Role) -> bool:
        """An endpoint of this role that seemed hung worked again as soon as this request had left it."""
        return any(
            (health := each.endpoint.health).state is State.UP
            and health.changed_at - each.at < _BACK_AT_ONCE_S
            for each in self.outages
            if each.cause is Cause.SILENT and each.endpoint.role is role
        )

    def served_by(self, *endpoints: Endpoint | None, to_the_end: bool) -> None:
        """The request is sound, so its failures count against the endpoints that did not serve it.

        A first token explains only the failures that came before any output.
        """
        proved = [each for each in self.unexplained if to_the_end or not each.gave_output]
        self.unexplained = [each for each in self.unexplained if each not in proved]
        for failure in {each.suspects: each for each in proved}.values():
            failure.blame(endpoints)
