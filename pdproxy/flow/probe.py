"""A one-token probe as an attempt like any other, on endpoints that the fleet names. It books nothing."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from pdproxy.apis.errors import Refusal
from pdproxy.common.ids import random_id
from pdproxy.fleet.catalogue import base_models
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.pool import Pool
from pdproxy.fleet.token_probe import Outcome, Result
from pdproxy.flow.attempt import Attempt
from pdproxy.flow.context import RequestContext, own_context, replace
from pdproxy.flow.failure import Cause, Failure
from pdproxy.flow.job import make_job
from pdproxy.flow.record import PROBE, AttemptRecord
from pdproxy.flow.settings import FlowSettings
from pdproxy.routing.claims import PREFILL
from pdproxy.routing.jobs import Placement, Reason

_PROMPTS: dict[str, dict[str, Any]] = {
    # A base model has no chat template, and some servers have only chat.
    "/v1/completions": {"prompt": "Hello"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}]},
}
_OUTCOMES = {
    **dict.fromkeys((Cause.UNREACHABLE, Cause.DROPPED, Cause.MALFORMED, Cause.ERROR), Outcome.FAILED),
    Cause.BUSY: Outcome.BUSY,
    Cause.REFUSED: Outcome.REFUSED,
    Cause.TIMEOUT: Outcome.TIMED_OUT,
}
"""Any other cause says nothing about the endpoint's health."""
_SAID_OF_A_PROBE = {429: Outcome.BUSY, 501: Outcome.REFUSED}
"""No client is at fault for a probe's 429, and no engine for lacking its route."""
_TIMED_OUT = Result(Outcome.TIMED_OUT, "got no answer")

MakeAttempt = Callable[[RequestContext, AttemptRecord, Placement], Attempt]


async def send_probe(
    pool: Pool, limits: FlowSettings, make_attempt: MakeAttempt, endpoint: Endpoint, partner: Endpoint | None
) -> Result:
    """Whole, or split with `partner`."""
    model = next(iter(base_models(endpoint.models) or pool.settings.models), "")
    prefill, decode = (endpoint, partner) if partner and endpoint.role is PREFILL else (partner, endpoint)
    result = Result(Outcome.UNKNOWN)
    for path in (path for path in _PROMPTS if path in pool.handshake.paths):
        if any(pool.endpoints.get(each.name) is not each for each in (prefill, decode) if each):
            break
        context, now = _open(pool, limits, path, model), monotonic()
        record = AttemptRecord(PROBE, now, now, prefill=prefill.name if prefill else None, decode=decode.name)
        nothing_booked = Placement(context.job, (), (), (), Reason.LOAD, now, 0, done=True)
        try:
            await make_attempt(context, record, nothing_booked).run()
            if endpoint is prefill and record.prefilled_at is None:  # Decode's answer can do without it.
                return _TIMED_OUT
            if endpoint is prefill or record.decode:  # It may have ended in prefill.
                return Result(Outcome.PASSED)
        except Failure as failure:
            result = _result_of(failure) if failure.endpoint is endpoint else Result(Outcome.UNKNOWN)
        except Refusal as refusal:
            result = _TIMED_OUT if refusal.reason == "timeout" else Result(Outcome.UNKNOWN)
        finally:
            context.progress.release_kv()
        if result.outcome not in (Outcome.REFUSED, Outcome.UNKNOWN):
            break
    return result


def _open(pool: Pool, limits: FlowSettings, path: str, model: str) -> RequestContext:
    context = own_context(random_id(), path, limits, {"model": model, "max_tokens": 1, **_PROMPTS[path]})
    context = replace(context, is_metered=False)
    context.editor.start(context.body, frozenset())
    return replace(context, job=make_job(context, pool))


def _result_of(failure: Failure) -> Result:
    outcome = _SAID_OF_A_PROBE.get(failure.status, _OUTCOMES.get(failure.cause, Outcome.UNKNOWN))
    if failure.cause in (Cause.UNREACHABLE, Cause.DROPPED):
        return Result(outcome, "lost its connection")
    return Result(outcome, f"got status {failure.status}" if failure.status else "got a malformed answer")
