"""Telling a waiting request that it does not fit the model's context, so that it need not wait to learn that.

A request that goes straight to an engine is refused there at once, and pays nothing for this.
"""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import TypeVar

from pdproxy.apis.errors import Refusal
from pdproxy.common.tasks import Tasks
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.pool import Pool
from pdproxy.flow.context import RequestContext
from pdproxy.flow.tokenizer import refuse_if_too_long
from pdproxy.routing.claims import DECODE, PREFILL

_ASK_AFTER_S = 0.1
_CLOSE_SHARE = 0.8
"""An engine is asked when the estimated prompt fills this share of the room that its output leaves."""

T = TypeVar("T")


def is_close_to_limit(context: RequestContext, pool: Pool) -> bool:
    """Whether a request that has not been sent to any engine yet may be too long."""
    if context.progress.attempts or not (endpoints := _readers(pool)):
        return False
    limit, job = endpoints[0].facts.context_tokens, context.job
    return bool(limit and job.prompt.tokens >= _CLOSE_SHARE * (limit - (job.max_output or 0)))


async def unless_too_long(waiting: Awaitable[T], context: RequestContext, pool: Pool) -> T:
    """Wait for `waiting`, but give up with an engine's own Refusal if it finds the request too long."""
    refusals: list[Refusal] = []

    async def ask(wait: asyncio.Timeout) -> None:
        await asyncio.sleep(_ASK_AFTER_S)
        if endpoints := _readers(pool):
            try:
                await _check(context, pool, max(endpoints, key=lambda each: _suitability(each, context)))
            except Refusal as refusal:
                refusals.append(refusal)
                wait.reschedule(0)

    tasks = Tasks()
    try:
        async with asyncio.timeout(None) as wait:
            tasks.spawn(ask(wait), f"length of {context.id}")
            return await waiting
    except TimeoutError:
        if not refusals:
            raise
        raise refusals.pop() from None
    finally:
        tasks.cancel()


def _readers(pool: Pool) -> Sequence[Endpoint]:
    """The endpoints that would read the prompt first."""
    return pool.usable[PREFILL] or pool.usable[DECODE]


def _suitability(endpoint: Endpoint, context: RequestContext) -> tuple[bool, int, int]:
    """Ask an endpoint that has the model and the longest context, and spread the calls among those."""
    return (
        endpoint.name not in context.progress.avoid,
        endpoint.facts.context_tokens or 0,
        hash((endpoint.name, context.id)),
    )


async def _check(context: RequestContext, pool: Pool, endpoint: Endpoint) -> None:
    if usage := await refuse_if_too_long(pool.handshake, endpoint, context.api, context.body):
        context.meter.add_slice(usage)
