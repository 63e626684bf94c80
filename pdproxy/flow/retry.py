"""The retry policy. After a failed attempt: who is to blame, and whether to try again."""

import asyncio
import random

import structlog

from pdproxy.apis.errors import Refusal, busy
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.pool import Pool
from pdproxy.flow.attempt import EngineAttempt
from pdproxy.flow.context import RequestContext
from pdproxy.flow.failure import Cause, Failure
from pdproxy.flow.retry_state import RetryState
from pdproxy.routing.claims import Role

_BUDGET_LIMIT = 200.0
_EARNED_PER_REQUEST = 0.2
_MAX_FAILURES = 10
_DEATHS_TO_GIVE_UP = 2
_PAUSE_S = 0.05
_NEVER_ARRIVED = (Cause.UNREACHABLE, Cause.STALE, Cause.LEASE)

log = structlog.get_logger()


class RetryBudget:
    """Retries are earned by traffic, so that they cannot multiply an overload."""

    def __init__(self) -> None:
        self._balance = _BUDGET_LIMIT

    def earn(self) -> None:
        self._balance = min(_BUDGET_LIMIT, self._balance + _EARNED_PER_REQUEST)

    def spend(self) -> bool:
        if self._balance < 1:
            return False
        self._balance -= 1
        return True


class RetryPolicy:
    """One for each pool. What it knows about a request is in that request's `RetryState`."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._budget = RetryBudget()

    def request_began(self) -> None:
        self._budget.earn()

    async def check(self, context: RequestContext, attempt: EngineAttempt, failure: Failure) -> None:
        """Returns if there should be another attempt, and raises a Refusal if not."""
        state, cause = context.retry, failure.cause
        suspects = _suspects(attempt, failure)
        dead = [] if cause is Cause.BUSY else await _dead_among(attempt, suspects)
        log.warning(
            "attempt_failed",
            request_id=context.id,
            cause=cause,
            endpoint=failure.endpoint.name,
            engine_status=failure.status or None,
            dead=[endpoint.name for endpoint in dead],
        )
        if dead:
            context.avoid_endpoints(endpoint.name for endpoint in dead)
        elif cause is Cause.STALE:
            state.stale[failure.endpoint] = self._pool
        elif cause is not Cause.LEASE:
            # Its prefill's cache is warm, so the other half of a pair is avoided only the second time.
            context.avoid_endpoints(each.name for each in (suspects if state.attempts else suspects[:1]))
            if cause is not Cause.BUSY:
                self._blame(state, attempt, suspects)

        state.failures += 1
        state.attempts += cause not in _NEVER_ARRIVED
        if dead and cause is not Cause.UNREACHABLE:
            state.deaths.add(dead[0].server.url)
        if len(state.deaths) >= _DEATHS_TO_GIVE_UP:
            message = "Two engines died while serving this request, so it was not sent to a third."
            raise Refusal(502, "engines_died", message, headers={"X-Should-Retry": "false"})
        # An engine's death fails all its requests at once, and moving them adds no load.
        free = bool(dead) or cause in _NEVER_ARRIVED
        spent = state.attempts >= context.deadlines.settings.max_attempts or state.failures >= _MAX_FAILURES
        if spent or not (free or self._budget.spend()):
            raise _refusal(failure)
        if not free:
            await asyncio.sleep(random.uniform(0, _PAUSE_S * state.attempts))

    def request_failed(self, context: RequestContext) -> None:
        """Only a success excuses an endpoint for closing a connection as it was reused."""
        stale = context.retry.stale
        while stale:
            endpoint, pool = stale.popitem()
            pool.failed(endpoint)

    def _blame(self, state: RetryState, attempt: EngineAttempt, suspects: tuple[Endpoint, ...]) -> None:
        """Once for each request, so that one bad request cannot eject anything."""
        if suspects in state.blamed:
            return
        state.blamed.add(suspects)
        if len(suspects) == 2 and attempt.prefill and attempt.decode:
            self._pool.transfer_failed(attempt.prefill, attempt.decode)
        else:
            self._pool.failed(suspects[0])


def _suspects(attempt: EngineAttempt, failure: Failure) -> tuple[Endpoint, ...]:
    """The endpoint that failed, then its partner if the fault may lie in the transfer between them."""
    endpoint = failure.endpoint
    partner = attempt.prefill if endpoint.role is Role.DECODE else attempt.decode
    transferring = not attempt.flowing and (endpoint.role is Role.DECODE or attempt.pool.handshake.concurrent)
    if partner is not None and transferring and failure.cause in (Cause.ERROR, Cause.TIMEOUT):
        return endpoint, partner
    return (endpoint,)


async def _dead_among(attempt: EngineAttempt, suspects: tuple[Endpoint, ...]) -> list[Endpoint]:
    verdicts = await asyncio.gather(*map(attempt.pool.is_dead, suspects))
    return [endpoint for endpoint, dead in zip(suspects, verdicts, strict=True) if dead]


def _refusal(failure: Failure) -> Refusal:
    role = failure.endpoint.role
    if failure.cause is Cause.BUSY:
        return busy(503, "engine_busy", f"The {role} engines are too busy to take this request now.")
    if failure.cause in (Cause.TIMEOUT, Cause.SILENT):
        return Refusal(504, "timeout", f"The {role} engine did not answer in time.")
    return Refusal(502, "engine_failed", f"The {role} engine failed. Send the request again.")
