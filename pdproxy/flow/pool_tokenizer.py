"""Tokenizing for a request that has met trouble, when some endpoints may have died unnoticed."""

from pdproxy.apis import Api
from pdproxy.apis.body import Body
from pdproxy.engines.base import Tokens
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.pool import Pool
from pdproxy.flow.attempts.forward import least_busy
from pdproxy.flow.context import RequestContext
from pdproxy.flow.dispatch import Dispatcher
from pdproxy.flow.record import OK
from pdproxy.flow.tokenizer import tokenize


async def tokenize_in_pool(
    context: RequestContext, dispatcher: Dispatcher, api: Api, body: Body, *, timeout_s: float
) -> Tokens | None:
    """Asks up to two endpoints, for `timeout_s` each. Raises a Refusal if the pool has none.

    The least busy one comes first. A dead endpoint looks idle, so the second is one that has just answered.
    """
    pool = dispatcher.pool
    avoid = context.avoid.union(each.failed_endpoint for each in context.attempts if each.failed_endpoint)
    first = least_busy(dispatcher, avoid, context.model)
    if tokens := await tokenize(pool.handshake, first, api, body, timeout_s=timeout_s):
        return tokens
    second = _last_to_answer(context, pool, first) or least_busy(
        dispatcher, avoid | {first.name}, context.model
    )
    return await tokenize(pool.handshake, second, api, body, timeout_s=timeout_s)


def _last_to_answer(context: RequestContext, pool: Pool, but_not: Endpoint) -> Endpoint | None:
    for attempt in reversed(context.attempts):
        if not attempt.failed_endpoint and (attempt.first_token_at or attempt.outcome == OK):
            endpoint = pool.endpoints.get(attempt.decode or attempt.prefill or "")
            if endpoint is not None and endpoint is not but_not and endpoint in pool.usable[endpoint.role]:
                return endpoint
    return None
