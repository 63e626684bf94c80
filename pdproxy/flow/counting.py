"""Counting the tokens that no engine reported, so that a bill rests on a tokenizer and not on a guess."""

import asyncio
from contextlib import suppress

from pdproxy.apis import APIS, last_resort
from pdproxy.apis.as_chat import responses_as_chat
from pdproxy.apis.body import Body
from pdproxy.apis.errors import Refusal
from pdproxy.apis.events import OPENING
from pdproxy.apis.usage import Usage
from pdproxy.flow.context import RequestContext
from pdproxy.flow.pool_flow import Flow
from pdproxy.flow.pool_tokenizer import tokenize_in_pool

TIMEOUT_S = 10.0
"""For all of a request's counts. Each endpoint that is asked gets half of it."""
MAX_AT_ONCE = 256
"""Beyond this many requests that wait for a count, the last-resort estimate is used at once."""


async def count_tokens(context: RequestContext, flow: Flow | None, *, completed: bool) -> None:
    """Fill in the meter's `counted`, with what can be had within TIMEOUT_S."""
    meter, prompt, output = context.meter, None, None
    if flow is not None and context.generates:
        with suppress(TimeoutError, Refusal):
            async with asyncio.timeout(TIMEOUT_S):
                if meter.lacks_prompt() and not context.api.token_ids(context.body):
                    prompt = await _count_prompt(context, flow)
                if meter.lacks_output(completed=completed) and (text := _output_text(context)):
                    fields = {"model": context.body.raw("model"), "prompt": text, "add_special_tokens": False}
                    output = await _count(context, flow, "/v1/completions", Body({}).edited(fields))
    prompt, _, _, output = meter.checked(Usage(prompt, None, None, output))
    if prompt is None and meter.lacks_prompt():
        prompt = await asyncio.to_thread(last_resort.prompt_tokens, context.api, context.body)
    meter.counted = Usage(prompt=prompt, output=output)


async def _count_prompt(context: RequestContext, flow: Flow) -> int | None:
    """SGLang and llama.cpp cannot tokenize a Responses request, but can tokenize the same one as chat."""
    tokens = await _count(context, flow, context.route, context.body)
    if tokens is None and context.api.name == "responses":
        as_chat = await asyncio.to_thread(responses_as_chat, context.body)
        return await _count(context, flow, "/v1/chat/completions", as_chat) if as_chat else None
    return tokens


async def _count(context: RequestContext, flow: Flow, route: str, body: Body) -> int | None:
    tokens = await tokenize_in_pool(context, flow.dispatcher, APIS[route], body, timeout_s=TIMEOUT_S / 2)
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
