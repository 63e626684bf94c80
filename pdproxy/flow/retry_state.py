"""What the retry policy remembers about one request, and whom its failures count against in the end."""

import asyncio
import math
from typing import NamedTuple

from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.outliers import Standing
from pdproxy.fleet.pool import Pool
from pdproxy.flow.failure import Cause
from pdproxy.routing.claims import Role

_BACK_AT_ONCE_S = 2.0


class FailedAttempt(NamedTuple):
    pool: Pool
    endpoint: Endpoint
    partner: Endpoint | None
    """The other end of the KV transfer, if the fault may lie there."""
    cause: Cause
    status: int
    at: float

    def is_like(self, other: "FailedAttempt") -> bool:
        """Either leg may be the first to refuse a request, or to report the failure of a transfer."""
        either_leg = self.cause is Cause.REFUSED or bool(self.partner and other.partner)
        same_leg = either_leg or self.endpoint.role is other.endpoint.role
        return same_leg and (self.cause, self.status) == (other.cause, other.status)

    @property
    def suspects(self) -> tuple[Endpoint, ...]:
        return (self.endpoint, self.partner) if self.partner else (self.endpoint,)


class Deaths:
    """The servers that died while they had a request. The choices of a fan-out share one record.

    Choices run side by side, so one outage can take several of their servers. The request is taken for the
    cause only when another server dies under an attempt that began after the first death.
    """

    def __init__(self) -> None:
        self.request_is_the_cause = False
        self.a_choice_has_finished = asyncio.Event()
        self._servers: list[str] = []
        self._first_at = math.inf

    def add(self, url: str, attempt_began_at: float, failed_at: float) -> bool:
        """Returns whether this is another server than the first, lost in the same outage."""
        if not self._servers:
            self._first_at = failed_at
        began_later = attempt_began_at > self._first_at
        if url not in self._servers:
            self._servers.append(url)
            self.request_is_the_cause |= began_later
        return not began_later and url != self._servers[0]


class RetryState:
    """Made at a request's first failure or first helper call, so an ordinary request has none."""

    def __init__(self) -> None:
        self.failures = 0
        self.attempts = 0
        """The failures that reached an engine."""
        self.deaths = Deaths()
        self.hangs: list[FailedAttempt] = []
        self.unexplained: list[FailedAttempt] = []
        """Failures that may be the endpoints' fault or the request's."""
        self.counted: set[Endpoint] = set()
        """A request counts against an endpoint once, so that one bad request cannot eject it."""
        self.stale: dict[Endpoint, Pool] = {}

    def for_sample(self) -> "RetryState":
        """One choice of a fan-out has its own attempts, since one fault can fail all the choices at once."""
        state = RetryState()
        state.deaths, state.counted = self.deaths, self.counted
        return state

    def looks_like_a_hang(self, role: Role) -> bool:
        """An endpoint of this role that seemed hung worked again as soon as this request had left it."""
        return any(
            (results := each.endpoint.health.results).standing is Standing.GOOD
            and results.changed_at - each.at < _BACK_AT_ONCE_S
            for each in self.hangs
            if each.endpoint.role is role
        )

    def served_by(self, *endpoints: Endpoint | None) -> None:
        """The request is sound, so its failures count against the endpoints that did not serve it."""
        failures, self.unexplained = self.unexplained, []
        for failure in {each.suspects: each for each in failures}.values():
            pool, endpoint, partner = failure.pool, failure.endpoint, failure.partner
            if partner is None or endpoint.health.results.probe_failed:
                if endpoint not in endpoints:
                    pool.monitor.blame(endpoint, failure.at)
            elif endpoint not in endpoints or partner not in endpoints:
                pool.transfer_failed(endpoint, partner)
                for one, other in ((endpoint, partner), (partner, endpoint)):
                    if one not in endpoints:
                        pool.monitor.blame(one, failure.at, other)
