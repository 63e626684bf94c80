"""Counting the tokens that no engine reported, so that a bill rests on a tokenizer and not on a guess."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from pdproxy.apis import APIS, last_resort
from pdproxy.apis.body import Body
from pdproxy.apis.events import OPENING
from pdproxy.apis.usage import Usage
from pdproxy.flow.attempt import Serve
from pdproxy.flow.attempts.count_input import as_prompt, tokenize_in_pool
from pdproxy.flow.context import RequestContext

TIMEOUT_S = 10.0
"""For all of a request's counts. Each endpoint that is asked gets half of it."""
MAX_AT_ONCE = 256
"""Beyond this many requests that wait for a count, the last-resort estimate is used at once."""


Count = Callable[[str, Body], Awaitable[int | None]]
"""Gives the length of the prompt in a body for a route, if it can."""


async def count_tokens(
    context: RequestContext, in_pool: Serve | None, in_region: Count | None, *, completed: bool
) -> None:
    """Give the meter the counts that can be had within TIMEOUT_S.

    `in_region` asks the other region that served the request. It comes second, since it sends the text there.
    """

    async def count(route: str, body: Body) -> int | None:
        if in_pool and (tokens := await tokenize_in_pool(context, in_pool, APIS[route], body, TIMEOUT_S)):
            return tokens.count
        return await in_region(route, body) if in_region else None

    meter, body, prompt, output = context.meter, context.meter.body, None, None
    if context.generates:
        with suppress(TimeoutError):
            async with asyncio.timeout(TIMEOUT_S):
                if meter.lacks_prompt() and not context.api.token_ids(body):
                    prompt = await count(context.route, body)
                if meter.lacks_output(completed=completed) and (text := _output_text(context)):
                    output = await count("/v1/completions", as_prompt(body, text))
    prompt, _, _, output = meter.checked(Usage(prompt, None, None, output))
    if prompt is None and meter.lacks_prompt():
        prompt = await asyncio.to_thread(last_resort.prompt_tokens, context.api, body)
    meter.add_counts(Usage(prompt=prompt, output=output))


def _output_text(context: RequestContext) -> str:
    if (whole := context.meter.answer_text()) is not None:
        return whole
    transcript = context.events.transcript
    # Trainers' events are not taken apart, and a fan-out's choices each have their own transcript.
    if transcript is None or context.api.is_for_trainers:
        return ""
    return "".join(text for channel, text in transcript.read().items() if _is_output(channel))


def _is_output(channel: object) -> bool:
    """The other channels record a stream's framing, such as a block's start or a tool call's id."""
    parts = channel if isinstance(channel, tuple) else (channel,)
    framing = (OPENING, "finish", "start", "stop", "id", "signature")
    return not any(part in framing or str(part).endswith((".added", ".done")) for part in parts)
