"""Telling a waiting request that it does not fit the model's context, so that it need not wait to learn that.

A request that goes straight to an engine is refused there at once, and pays nothing for this.
"""

import asyncio

from pdproxy.apis.errors import Refusal
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.pool import Pool
from pdproxy.flow.context import RequestContext
from pdproxy.flow.dispatch import Dispatcher
from pdproxy.flow.tokenizer import refuse_if_too_long
from pdproxy.routing.claims import DECODE, PREFILL

_ASK_AFTER_S = 0.1
_CLOSE_SHARE = 0.8
"""An engine is asked when the estimated prompt fills this share of the room that its output leaves."""


def is_close_to_limit(context: RequestContext, pool: Pool) -> bool:
    """Whether a request that has not been sent to any engine yet may be too long."""
    if context.progress.attempts or not (endpoints := pool.usable[PREFILL] or pool.usable[DECODE]):
        return False
    limit, job = endpoints[0].facts.context_tokens, context.job
    return bool(limit and job.prompt.tokens >= _CLOSE_SHARE * (limit - (job.max_output or 0)))


async def check_while_waiting(context: RequestContext, dispatcher: Dispatcher) -> None:
    """End the request's wait with an engine's own Refusal, if that finds it too long."""

    def suitability(each: Endpoint) -> tuple[bool, int, int]:
        """Ask an endpoint that has the model and the longest context, and spread the calls among those."""
        is_fit = each.name not in context.progress.avoid
        return is_fit, each.facts.context_tokens or 0, hash((each.name, context.id))

    await asyncio.sleep(_ASK_AFTER_S)
    pool = dispatcher.pool
    if endpoint := max(pool.usable[PREFILL] or pool.usable[DECODE], key=suitability, default=None):
        try:
            if usage := await refuse_if_too_long(pool, endpoint, context.api, context.body):
                context.meter.add_slice(usage)
        except Refusal as refusal:
            dispatcher.refuse(context.job, refusal)
