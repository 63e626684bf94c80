"""Asking vLLM for a request's token ids.

The render routes take the real request, so their ids are the real prompt's. They exist only with
`--enable-scale-out`. `/tokenize` is always there, but it knows fewer of a chat request's fields.
"""

import re

from pdproxy.apis.body import Body
from pdproxy.engines.base import Ask, Leg, Request, Tokens, only, unstreamed
from pdproxy.engines.tokens import count_messages, given_ids, read_ids

_KNOWN_TO_TOKENIZE = (
    *("model", "messages", "tools", "add_generation_prompt", "continue_final_message"),
    *("add_special_tokens", "chat_template", "chat_template_kwargs", "mm_processor_kwargs"),
    *("media_io_kwargs", "reasoning_effort"),  # Harmony models have no template to take the latter.
)
_CHANGE_A_PLAIN_PROMPT = ("suffix", "truncate_prompt_tokens", "prompt_embeds")
# Inside a JSON string every quote is escaped, so these match keys only.
_OLD_REASONING_KEY = re.compile(rb'"reasoning_content"(?=\s*:)')
_REASONING_KEY = re.compile(rb'"reasoning"\s*:')


async def tokenize(request: Request, ask: Ask) -> Tokens | None:
    if request.api.turns_field is not None:
        rendered = await ask(Leg(f"{request.api.path}/render", unstreamed(request.body)))
        if tokens := read_ids(rendered, "token_ids"):
            return tokens
    return await without_render_routes(request, ask)


async def without_render_routes(request: Request, ask: Ask) -> Tokens | None:
    api, body = request.api, request.body
    if api.name == "completions":
        return await _plain(body, ask)
    if api.name == "token_ids":
        return given_ids(body, "token_ids")
    if api.name == "chat":
        as_chat, exact = _for_tokenize(body)
        return read_ids(await ask(Leg("/tokenize", as_chat)), "tokens", exact=exact)
    return await count_messages(body, ask) if api.name == "messages" else None


async def _plain(body: Body, ask: Ask) -> Tokens | None:
    if any(map(body.raw, _CHANGE_A_PLAIN_PROMPT)):
        return None
    if not (body.raw("prompt") or b"").startswith(b'"'):
        return given_ids(body, "prompt")
    answer = await ask(Leg("/tokenize", only(body, "model", "prompt", "add_special_tokens")))
    return read_ids(answer, "tokens")


def _for_tokenize(chat: Body) -> tuple[Body, bool]:
    """A chat request as `/tokenize` must be given it, and whether that renders the same prompt."""
    # The chat route hands these fields to the template, and `/tokenize` does not.
    given = chat.child("chat_template_kwargs")
    arguments = given.edited(only(chat, "documents", "reasoning_effort").fields)
    if (effort := chat.text("reasoning_effort")) and "enable_thinking" not in given.fields:
        arguments = arguments.edited({"enable_thinking": effort != "none"})
    # The chat route reads `reasoning_content` as `reasoning`, and `/tokenize` drops it.
    original = chat.raw("messages") or b"[]"
    messages, renamed = _OLD_REASONING_KEY.subn(b'"reasoning"', original)
    body = only(chat, *_KNOWN_TO_TOKENIZE).edited({"messages": messages})
    if arguments.fields:
        body = body.edited({"chat_template_kwargs": arguments.encode()})
    differs = (
        (renamed and _REASONING_KEY.search(original))
        or chat.raw("truncate_prompt_tokens")
        # Some renderers write these two into the prompt, or leave the tools out.
        or chat.raw("response_format")
        or (chat.raw("tools") and chat.raw("tool_choice") not in (None, b'"auto"'))
    )
    return body, not differs
