"""Counting the tokens that no engine reported, so that a bill rests on a tokenizer and not on a guess."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from pdproxy.apis import APIS, last_resort
from pdproxy.apis.as_chat import responses_as_chat
from pdproxy.apis.body import Body
from pdproxy.apis.errors import Refusal
from pdproxy.apis.events import OPENING
from pdproxy.apis.usage import Usage
from pdproxy.flow.adapters import listed_name
from pdproxy.flow.context import RequestContext
from pdproxy.flow.pool_flow import Flow
from pdproxy.flow.pool_tokenizer import tokenize_in_pool

TIMEOUT_S = 10.0
"""For all of a request's counts. Each endpoint that is asked gets half of it."""
MAX_AT_ONCE = 256
"""Beyond this many requests that wait for a count, the last-resort estimate is used at once."""


Count = Callable[[str, Body], Awaitable[int | None]]
"""Gives the length of the prompt in a body for a route, if it can."""


async def count_tokens(
    context: RequestContext, flow: Flow | None, in_region: Count | None, *, completed: bool
) -> None:
    """Fill in the meter's `counted`, with what can be had within TIMEOUT_S.

    `in_region` asks the other region that served the request. It comes second, since it sends the text there.
    """
    if in_region is not None and flow is not None and not listed_name(context.model, flow.pool.models):
        flow = None  # Its engines might answer, but with another model's tokenizer.

    async def count(route: str, body: Body) -> int | None:
        tokens = await _count_in_pool(context, flow, route, body) if flow is not None else None
        return await in_region(route, body) if tokens is None and in_region is not None else tokens

    meter, prompt, output = context.meter, None, None
    if context.generates:
        with suppress(TimeoutError):
            async with asyncio.timeout(TIMEOUT_S):
                if meter.lacks_prompt() and not context.api.token_ids(context.body):
                    prompt = await count(context.route, context.body)
                if meter.lacks_output(completed=completed) and (text := _output_text(context)):
                    fields = {"model": context.body.raw("model"), "prompt": text, "add_special_tokens": False}
                    output = await count("/v1/completions", Body({}).edited(fields))
    prompt, _, _, output = meter.checked(Usage(prompt, None, None, output))
    if prompt is None and meter.lacks_prompt():
        prompt = await asyncio.to_thread(last_resort.prompt_tokens, context.api, context.body)
    meter.counted = Usage(prompt=prompt, output=output)


async def _count_in_pool(context: RequestContext, flow: Flow, route: str, body: Body) -> int | None:
    api = APIS[route]
    try:
        tokens = await tokenize_in_pool(context, flow.dispatcher, api, body, timeout_s=TIMEOUT_S / 2)
    except Refusal:
        return None
    if tokens is None and api.name == "responses":  # Most engines can tokenize it only as a chat request.
        as_chat = await asyncio.to_thread(responses_as_chat, body)
        return await _count_in_pool(context, flow, "/v1/chat/completions", as_chat) if as_chat else None
    return tokens and tokens.count


def _output_text(context: RequestContext) -> str:
    if context.meter.answer is not None:
        return last_resort.answer_text(context.meter.answer)
    transcript = context.events.transcript
    # The events of /generate are not taken apart, and a fan-out's choices each have their own transcript.
    if transcript is None or context.api.name == "generate":
        return ""
    return "".join(text for channel, text in transcript.read().items() if _is_output(channel))


def _is_output(channel: object) -> bool:
    """The other channels record a stream's framing, such as a block's start or a tool call's id."""
    parts = channel if isinstance(channel, tuple) else (channel,)
    framing = (OPENING, "finish", "start", "stop", "id", "signature")
    return not any(part in framing or str(part).endswith((".added", ".done")) for part in parts)
