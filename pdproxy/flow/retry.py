"""The retry policy. After a failed attempt: whose fault it may be, and whether to try again."""

import asyncio
import random
from collections import defaultdict
from time import monotonic

import structlog

from pdproxy.apis.errors import Refusal, busy
from pdproxy.fleet.endpoint import Endpoint, Server
from pdproxy.fleet.outliers import Standing
from pdproxy.fleet.pool import Pool
from pdproxy.flow.attempt import EngineAttempt
from pdproxy.flow.context import RequestContext
from pdproxy.flow.failure import Cause, Failure
from pdproxy.flow.redact import for_client
from pdproxy.flow.retry_state import FailedAttempt
from pdproxy.routing.claims import Role

_BUDGET_LIMIT = 200.0
_EARNED_PER_REQUEST = 0.2
_MAX_FAILURES = 10
_HANGS_TO_GIVE_UP = 2
_SAME_FAILURES = 3
"""Sound engines fail a request now and then, so two equal errors may still be chance."""
_PAUSE_S = 0.05
_NO_RETRY = {"X-Should-Retry": "false"}
_NEVER_ARRIVED = (Cause.UNREACHABLE, Cause.STALE, Cause.LEASE)
_TURNED_AWAY = (Cause.BUSY, Cause.REFUSED)
"""A healthy engine also turns requests away, and doing so costs it no work."""
_MAY_BE_THE_REQUEST = (Cause.ERROR, Cause.MALFORMED, Cause.DROPPED)
_WHAT_HAPPENED = {
    Cause.UNREACHABLE: "could not connect",
    Cause.STALE: "lost its connection",
    Cause.DROPPED: "lost its connection",
    Cause.MALFORMED: "got a malformed answer",
    Cause.TIMEOUT: "timed out",
}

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
        self._budgets: defaultdict[tuple[str, bool], RetryBudget] = defaultdict(RetryBudget)
        """Each tenant has two. Second opinions on 4xx answers have their own, since clients cause those."""

    def request_began(self, context: RequestContext) -> None:
        self._budgets[context.tenant, False].earn()
        self._budgets[context.tenant, True].earn()

    async def check(self, context: RequestContext, attempt: EngineAttempt, failure: Failure) -> None:
        """Returns if there should be another attempt, and raises a Refusal if not."""
        state, cause = context.retry, failure.cause
        if cause is Cause.TAKEN_BACK:  # Nothing has failed.
            return
        partner = _partner(attempt, failure)
        failed = FailedAttempt(self._pool, failure.endpoint, partner, cause, failure.status, monotonic())
        dead = [] if cause in (*_TURNED_AWAY, Cause.SILENT) else await self._dead_among(failed.suspects)
        log.warning(
            "attempt_failed",
            request_id=context.id,
            cause=cause,
            endpoint=failure.endpoint.name,
            engine_status=failure.status or None,
            dead=[endpoint.name for endpoint in dead],
        )
        state.failures += 1
        state.attempts += cause not in _NEVER_ARRIVED
        died_with_another = False
        if dead and cause is not Cause.UNREACHABLE:
            died_with_another = state.deaths.add(dead[0].server.url, attempt.record.began_at, failed.at)
        if dead or cause is Cause.SILENT:
            self._note_outage(context, failed, dead)
        elif cause is Cause.STALE:
            state.stale[failure.endpoint] = self._pool
        elif cause not in (Cause.LEASE, Cause.MISMATCH):
            self._note_failure(context, attempt, failed)
            await self._stop_if_at_fault(context, failed, failure)

        # Moving the requests of one bad endpoint to its peers adds no load, however many there are.
        free = bool(dead) or cause in (*_NEVER_ARRIVED, Cause.SILENT, Cause.MISMATCH)
        free = free or (state.attempts == 1 and self._is_alone_in_failing(failed))
        spent = state.attempts >= context.deadlines.settings.max_attempts or state.failures >= _MAX_FAILURES
        if spent or not (free or self._budgets[context.tenant, cause is Cause.REFUSED].spend()):
            raise _refusal(failure)
        if not free:
            await asyncio.sleep(random.uniform(0, _PAUSE_S * state.attempts))
        if died_with_another:  # The request may have killed both, so only the first one's choices go on now.
            await state.deaths.a_choice_has_finished.wait()

    def request_failed(self, context: RequestContext) -> None:
        """Only a success excuses an endpoint for closing a connection as it was reused."""
        stale = context.retry.stale
        while stale:
            endpoint, pool = stale.popitem()
            pool.monitor.failed(endpoint, _WHAT_HAPPENED[Cause.STALE], is_error=True)

    async def _dead_among(self, suspects: tuple[Endpoint, ...]) -> list[Endpoint]:
        verdicts = await asyncio.gather(*map(self._pool.is_dead, suspects))
        return [endpoint for endpoint, dead in zip(suspects, verdicts, strict=True) if dead]

    def _note_outage(self, context: RequestContext, failed: FailedAttempt, dead: list[Endpoint]) -> None:
        """A request that seems to kill or hang the engines that it reaches must not reach them all."""
        state, endpoint = context.retry, failed.endpoint
        context.progress.avoid.update(each.name for each in dead or [endpoint])
        if not dead and endpoint.health.state not in (Standing.SUSPECT, Standing.ASLEEP):
            state.hangs.append(failed)
        hung = {each.endpoint.server for each in state.hangs if each.endpoint.role is endpoint.role}
        hangs_engines = len(hung) >= _HANGS_TO_GIVE_UP and self._most_others_work(endpoint.role, hung)
        if state.deaths.request_is_the_cause or hangs_engines:
            message = "Two engines died while serving this request, so it was not sent to a third."
            raise Refusal(502, "engines_died", message, headers=_NO_RETRY)

    def _most_others_work(self, role: Role, servers: set[Server]) -> bool:
        """If the role's other servers have stopped too, as in a network outage, no request is the cause."""
        others = [e for e in self._pool.endpoints.values() if e.role is role and e.server not in servers]
        return 2 * sum(each.health.is_healthy(monotonic()) for each in others) > len(others)

    def _note_failure(self, context: RequestContext, attempt: EngineAttempt, failed: FailedAttempt) -> None:
        state, endpoint, monitor = context.retry, failed.endpoint, self._pool.monitor
        # The failed endpoint's partner may have the prompt cached, so it is avoided only at a second failure.
        context.progress.avoid.update(
            each.name for each in (failed.suspects if state.attempts > 1 else [endpoint])
        )
        if failed.cause is Cause.REFUSED and context.generates:
            context.job.sliceable = False  # The peer would compute every slice before it refused too.
        if not context.is_metered:  # A route that an engine lacks says nothing about its health.
            return
        if not attempt.flowing:
            state.unexplained.append(failed)
        if endpoint not in state.counted:
            state.counted.add(endpoint)
            what = _WHAT_HAPPENED.get(failed.cause) or f"failed with status {failed.status or 500}"
            monitor.failed(endpoint, what, is_error=failed.cause not in _TURNED_AWAY)
            if attempt.flowing:  # The engine had accepted the request, and no peer may get to confirm this.
                monitor.blame(endpoint, failed.at)

    async def _stop_if_at_fault(
        self, context: RequestContext, failed: FailedAttempt, failure: Failure
    ) -> None:
        """Raises a Refusal if the request fails in the same way on endpoints that serve others."""
        state, refusal = context.retry, failure.refusal
        if refusal is not None:
            has_asked_a_peer = state.attempts > 1 and not context.is_metered
            if has_asked_a_peer or not self._has_untried(context, failed.endpoint):
                raise refusal
        alike = [each for each in state.unexplained if each.is_like(failed)]
        if failed not in alike or not self._failed_everywhere(context, alike):
            return
        if refusal is not None:
            if any(each.endpoint.health.results.standing is Standing.EJECTED for each in alike):
                return
            _forgive(alike)
            raise refusal
        is_last = state.attempts >= context.deadlines.settings.max_attempts
        if len(alike) < _SAME_FAILURES and not is_last and self._has_untried(context, failed.endpoint):
            return
        monitor = self._pool.monitor
        if failed.cause in _MAY_BE_THE_REQUEST and await monitor.is_sound(failed.endpoint, failed.partner):
            _forgive(alike)
            cause = for_client(failure.message, context.body) or "The engine gave no reason."
            message = f"This request fails on engines that serve others, so a retry will not help. {cause}"
            raise Refusal(502, "request_failed", message, headers=_NO_RETRY)

    def _failed_everywhere(self, context: RequestContext, alike: list[FailedAttempt]) -> bool:
        """No one endpoint can explain these failures, unless there is no other to try in its place."""
        common = set.intersection(*(set(each.suspects) for each in alike))
        if len(alike) < 2 or any(self._has_untried(context, each) for each in common):
            return False
        return len(common) < len(alike[-1].suspects) or len(alike) >= _SAME_FAILURES

    def _has_untried(self, context: RequestContext, endpoint: Endpoint) -> bool:
        barred = context.progress.avoid.union(
            self._pool.lacking.get(context.progress.model, ()), [endpoint.name]
        )
        return any(each.name not in barred for each in self._pool.usable[endpoint.role])

    def _is_alone_in_failing(self, failed: FailedAttempt) -> bool:
        """Most of its peers have had no failure since their last success."""
        peers = [each for each in self._pool.usable[failed.endpoint.role] if each is not failed.endpoint]
        results = [each.health.results for each in peers]
        # Any client can make sound endpoints refuse requests, so that says nothing about an error.
        failing = [
            each for each in results if each.streak and (each.has_errors or failed.cause in _TURNED_AWAY)
        ]
        return 2 * len(failing) < len(peers)


def _forgive(failures: list[FailedAttempt]) -> None:
    for endpoint in {each.endpoint for each in failures}:
        endpoint.health.results.forgive()


def _partner(attempt: EngineAttempt, failure: Failure) -> Endpoint | None:
    """The endpoint at the other end of the transfer, if the failure may have come from there."""
    role = failure.endpoint.role
    transferring = not attempt.flowing and (role is Role.DECODE or attempt.pool.handshake.concurrent)
    if transferring and failure.cause in (Cause.ERROR, Cause.TIMEOUT):
        return attempt.prefill if role is Role.DECODE else attempt.decode
    return None


def _refusal(failure: Failure) -> Refusal:
    role = failure.endpoint.role
    if failure.refusal is not None:
        return failure.refusal
    if failure.cause is Cause.BUSY:
        return busy(503, "engine_busy", f"The {role} engines are too busy to take this request now.")
    if failure.cause in (Cause.TIMEOUT, Cause.SILENT):
        return Refusal(504, "timeout", f"The {role} engine did not answer in time.")
    return Refusal(502, "engine_failed", f"The {role} engine failed. Send the request again.")
