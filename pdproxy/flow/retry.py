"""The retry policy. After a failed attempt: whose fault it may be, and whether to try again."""

import asyncio
import random
from collections import Counter, defaultdict
from time import monotonic

import structlog

from pdproxy.apis.errors import Refusal, busy
from pdproxy.fleet.endpoint import Endpoint, Server
from pdproxy.fleet.health import State
from pdproxy.fleet.pool import Pool
from pdproxy.flow.attempt import EngineAttempt
from pdproxy.flow.context import RequestContext
from pdproxy.flow.failure import Cause, Failure
from pdproxy.flow.redact import for_client
from pdproxy.flow.retry_state import NOT_ATTEMPTS, FailedAttempt
from pdproxy.routing.claims import Role

_BUDGET_LIMIT = 200.0
_EARNED_PER_REQUEST = 0.2
_MAX_FAILURES = 10
"""Of any kind, unless they brought the answer forward."""
_SURVIVED_S = 1.0
"""An engine that went on working for this long after it got a request was hardly killed by that."""
_SAME_FAILURES = 3
"""Sound engines fail a request now and then, so two equal errors may still be chance."""
_PAUSE_S = 0.05
_NO_RETRY = {"X-Should-Retry": "false"}
_TURNED_AWAY = (Cause.BUSY, Cause.REFUSED)
"""A healthy engine also turns requests away, and doing so costs it no work."""
_MAY_BE_A_PAUSE = (Cause.ERROR, Cause.ABORTED, Cause.TIMEOUT)
_MAY_BE_THE_REQUEST = (Cause.ERROR, Cause.MALFORMED, Cause.DROPPED)

log = structlog.get_logger()


class RetryBudget:
    """Retries are earned by traffic, so that they cannot multiply an overload."""

    def __init__(self) -> None:
        self._balance, self._requests = _BUDGET_LIMIT, 0

    def spend(self, requests: int) -> bool:
        """`requests` is the number of requests so far."""
        earned, self._requests = _EARNED_PER_REQUEST * (requests - self._requests), requests
        self._balance = min(_BUDGET_LIMIT, self._balance + earned)
        if self._balance < 1:
            return False
        self._balance -= 1
        return True


class RetryPolicy:
    """One for each pool. What it knows about a request is in that request's `RetryState`."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.requests: Counter[str] = Counter()
        """By tenant, those that have begun."""
        self._budgets: defaultdict[tuple[str, bool], RetryBudget] = defaultdict(RetryBudget)
        """Each tenant has two. Second opinions on 4xx answers have their own, since clients cause those."""

    async def check(self, context: RequestContext, attempt: EngineAttempt, failure: Failure) -> None:
        """Returns if there should be another attempt, and raises a Refusal if not."""
        state, cause = context.retry, failure.cause
        if cause is Cause.TAKEN_BACK:  # Nothing has failed.
            return
        failed = FailedAttempt(
            self._pool.monitor,
            failure.endpoint,
            _partner(attempt, failure),
            cause,
            failure.status,
            attempt.flowing,
            attempt.record.began_at,
            monotonic(),
        )
        dead = [] if cause in (*_TURNED_AWAY, Cause.SILENT) else await self._dead_among(failed.suspects)
        disturbed = (each.server.versions.was_disturbed(failed.began_at) for each in failed.suspects)
        if not dead and cause in _MAY_BE_A_PAUSE and any(disturbed):
            failed = failed._replace(cause=(cause := Cause.PAUSED))
        log.warning(
            "attempt_failed",
            request_id=context.id,
            cause=cause,
            endpoint=failure.endpoint.name,
            engine_status=failure.status or None,
            dead=[endpoint.name for endpoint in dead],
        )
        state.failures.append(failed)
        if dead or cause is Cause.SILENT:
            for endpoint in dead or [failed.endpoint]:
                self._note_outage(context, failed._replace(endpoint=endpoint))
        elif cause is Cause.UNREACHABLE or cause not in (*NOT_ATTEMPTS, Cause.MISMATCH):
            self._note_failure(context, failed)
            await self._stop_if_at_fault(context, failed, failure)

        # Moving the requests of one bad endpoint to its peers adds no load, however many there are.
        free = bool(dead) or cause in (*NOT_ATTEMPTS, Cause.SILENT, Cause.MISMATCH)
        free = free or (state.attempts == 1 and self._is_alone_in_failing(failed))
        spent = state.attempts >= context.deadlines.settings.max_attempts
        spent = spent or sum(not each.gave_output for each in state.failures) >= _MAX_FAILURES
        budget = self._budgets[context.tenant, cause is Cause.REFUSED]
        if spent or not (free or budget.spend(self.requests[context.tenant])):
            raise _refusal(failure)
        if not free:
            await asyncio.sleep(random.uniform(0, _PAUSE_S * state.attempts))
        first = next((each for each in state.outages if each.cause is not Cause.SILENT), None)
        if dead and first and failed.began_at < first.at and first.endpoint.server is not dead[0].server:
            # Its choices may have killed both servers, so only those that were on the first go on now.
            await state.a_choice_has_finished.wait()

    def request_failed(self, context: RequestContext) -> None:
        """Only a success excuses an endpoint for closing a connection as it was reused."""
        for each in context.retry.failures:
            if each.cause is Cause.STALE and each.monitor is self._pool.monitor:
                each.monitor.failed(each.endpoint, turned_away=False)

    async def _dead_among(self, suspects: tuple[Endpoint, ...]) -> list[Endpoint]:
        verdicts = await asyncio.gather(*map(self._pool.is_dead, suspects))
        return [endpoint for endpoint, dead in zip(suspects, verdicts, strict=True) if dead]

    # An engine died or hung

    def _note_outage(self, context: RequestContext, lost: FailedAttempt) -> None:
        """A request that seems to kill or hang the engines that it reaches must not reach them all."""
        outages, endpoint, is_hang = context.retry.outages, lost.endpoint, lost.cause is Cause.SILENT
        self._avoid(context, endpoint)
        is_stuck = endpoint.health.overall.state in (State.HUNG, State.SILENT)
        if lost.cause is Cause.UNREACHABLE or (is_hang and not is_stuck):
            return
        outages.append(lost)
        servers = {endpoint.server} | {
            each.endpoint.server
            for each in outages
            if each.endpoint.role is endpoint.role and each.at < lost.began_at and not each.is_made_good
        }
        survived = endpoint.role is Role.DECODE and endpoint.progress.made_at > lost.began_at + _SURVIVED_S
        enough = 3 if lost.gave_output or survived else 2
        if len(servers) >= enough and (not is_hang or self._most_others_work(endpoint.role, servers)):
            message = "Engines died one after another while serving this request, so it was not sent to more."
            raise Refusal(502, "engines_died", message, headers=_NO_RETRY)

    def _most_others_work(self, role: Role, servers: set[Server]) -> bool:
        """If the role's other servers have stopped too, as in a network outage, no request is the cause."""
        others = [e for e in self._pool.endpoints.values() if e.role is role and e.server not in servers]
        return 2 * sum(each.health.is_healthy for each in others) > len(others)

    # An engine that lives failed the request

    def _note_failure(self, context: RequestContext, failed: FailedAttempt) -> None:
        # The failed endpoint's partner may have the prompt cached, so it is avoided only at a second failure.
        for endpoint in failed.suspects if context.retry.attempts > 1 else [failed.endpoint]:
            self._avoid(context, endpoint)
        if failed.cause is Cause.REFUSED and context.generates:
            context.job.sliceable = False  # The peer would compute every slice before it refused too.
        # A route that an engine lacks says nothing about its health, and neither does an order to abort.
        if context.is_metered and failed.cause is not Cause.ABORTED:
            context.retry.unexplained.append(failed)
            failed.monitor.failed(failed.endpoint, turned_away=failed.cause in _TURNED_AWAY)

    async def _stop_if_at_fault(
        self, context: RequestContext, failed: FailedAttempt, failure: Failure
    ) -> None:
        """Raises a Refusal if the request fails in the same way on servers that serve others."""
        state, is_refusal = context.retry, failed.cause is Cause.REFUSED
        untried = self._untried(context, failed.endpoint.role)
        if is_refusal and (not untried or (state.attempts > 1 and not context.is_metered)):
            raise _refusal(failure)
        alike = [each for each in state.unexplained if each.is_like(failed) and not each.gave_output]
        if failed not in alike or not self._failed_everywhere(context, alike):
            return
        if is_refusal:
            if any(each.endpoint.health.state is State.EJECTED for each in alike):
                return
            raise _refusal(failure)
        is_last = state.attempts >= context.deadlines.settings.max_attempts
        if failed.cause not in _MAY_BE_THE_REQUEST or (
            len(alike) < _SAME_FAILURES and untried and not is_last
        ):
            return
        if await failed.monitor.is_sound(failed.endpoint, failed.partner):
            cause = for_client(failure.message, context.body) or "The engine gave no reason."
            message = f"This request fails on engines that serve others, so a retry will not help. {cause}"
            raise Refusal(502, "request_failed", message, headers=_NO_RETRY)

    def _failed_everywhere(self, context: RequestContext, alike: list[FailedAttempt]) -> bool:
        """No one server can explain these failures, unless there is no other to try in its place."""
        common = set.intersection(*({endpoint.server for endpoint in each.suspects} for each in alike))
        if len(alike) < 2 or any(self._untried(context, each.role) - {each} for each in common):
            return False
        last = alike[-1]
        return last.cause is Cause.REFUSED or len(common) < len(last.suspects) or len(alike) >= _SAME_FAILURES

    def _is_alone_in_failing(self, failed: FailedAttempt) -> bool:
        """Most of its peers have had no such failure since their last answer."""
        usable = [each for each in self._pool.usable[failed.endpoint.role] if each is not failed.endpoint]
        peers = [each for each in usable if each.server is not failed.endpoint.server] or usable
        # Any client can make sound endpoints refuse requests, so that says nothing about an error.
        turned_away = failed.cause in _TURNED_AWAY
        failing = [each for each in peers if each.health.errors or (turned_away and each.health.turns_away)]
        return 2 * len(failing) < len(peers)

    # Where to try next

    def _avoid(self, context: RequestContext, endpoint: Endpoint) -> None:
        """A server's ranks share its faults, so they stand in for each other only if no other server can."""
        has_others = self._untried(context, endpoint.role) - {endpoint.server}
        ranks = endpoint.server.endpoints.values() if has_others else [endpoint]
        context.progress.avoid.update(each.name for each in ranks)

    def _untried(self, context: RequestContext, role: Role) -> set[Server]:
        barred = context.progress.avoid.union(self._pool.endpoints_lacking(context.progress.model))
        return {each.server for each in self._pool.usable[role] if each.name not in barred}


def _partner(attempt: EngineAttempt, failure: Failure) -> Endpoint | None:
    """The endpoint at the other end of the transfer, if the failure may have come from there."""
    is_decode = failure.endpoint is attempt.decode  # An endpoint of either role may have either leg.
    transferring = not attempt.flowing and (is_decode or attempt.pool.handshake.concurrent)
    if failure.cause is Cause.WEIGHTS or (transferring and failure.cause in (Cause.ERROR, Cause.TIMEOUT)):
        return attempt.prefill if is_decode else attempt.decode
    return None


def _refusal(failure: Failure) -> Refusal:
    role = failure.endpoint.role
    if (refusal := failure.refusal) is not None:
        failure.refusal = None  # The two would form a cycle, which keeps the prompt in memory.
        return refusal
    if failure.cause is Cause.BUSY:
        return busy(503, "engine_busy", f"The {role} engines are too busy to take this request now.")
    if failure.cause in (Cause.TIMEOUT, Cause.SILENT):
        return Refusal(504, "timeout", f"The {role} engine did not answer in time.")
    return Refusal(502, "engine_failed", f"The {role} engine failed. Send the request again.")
