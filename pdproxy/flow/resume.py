"""Planning how a broken stream goes on."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from pdproxy.apis.body import Body
from pdproxy.apis.errors import Refusal
from pdproxy.apis.splice import Splice, Transcript
from pdproxy.apis.usage import Usage
from pdproxy.engines.base import one_token
from pdproxy.flow.attempt import RunAttempts
from pdproxy.flow.context import RequestContext
from pdproxy.flow.failure import broken_stream
from pdproxy.flow.writer import BufferWriter

if TYPE_CHECKING:
    from pdproxy.flow.pool_flow import Flow

Measure = Callable[[Body], Awaitable[Usage]]
"""Has the pool compute a request's prompt, and returns the usage."""


async def plan_resume(context: RequestContext, flow: "Flow", run: RunAttempts) -> None:
    """Set the request up for its next attempt, or raise the Refusal that ends the stream."""

    async def measure(body: Body) -> Usage:
        helper = context.helper(one_token(context.api, body), BufferWriter())
        await run(helper, flow)
        return helper.meter.usage

    api, original, transcript = context.api, context.body, context.events.transcript
    enabled = context.deadlines.settings.resume
    if transcript is None or not enabled or api.choices(original) * api.prompts(original) > 1:
        raise broken_stream()
    replay = Splice.replay(api, original, transcript)
    # A continuation would restart a seed's sequence, and a stop string may have cut the text inside a token.
    if replay is None or not (original.raw("seed") or original.raw("stop")):
        try:
            if flow.pool.handshake.can_continue(api) and await _continue(
                context, original, transcript, measure
            ):
                context.resumes.append("continue")
                return
        except Refusal as refusal:
            if refusal.reason != "engine_refused":
                raise
    if replay is None:
        raise broken_stream()
    context.splice, context.engine_body, context.meter.resumed_output = replay, original, 0
    context.resumes.append("replay")


async def _continue(
    context: RequestContext, original: Body, transcript: Transcript, measure: Measure
) -> bool:
    api, meter = context.api, context.meter
    splice = Splice.continuation(api, original, transcript)
    if splice is None or not splice.lead:
        return False
    # The engines count tokens and we cannot. The output so far is what the prompt has grown by.
    if meter.prefill is None:
        meter.add_prefill(await measure(original))
    before, after = meter.prefill and meter.prefill.prompt, (await measure(splice.body)).prompt
    if splice.lead[-1].isspace() and (padded := api.continued(original, splice.lead + " \n" * 8)):
        trimmed = (await measure(padded)).prompt == after
        splice = Splice.continuation(api, original, transcript, trimmed=trimmed)
    limit = api.limit(original)
    if splice is None or not before or not after or after < before or (limit and after - before >= limit):
        return False
    meter.resumed_output = after - before
    context.splice = splice
    context.engine_body = (
        splice.body if limit is None else api.with_limit(splice.body, limit - meter.resumed_output)
    )
    return True
