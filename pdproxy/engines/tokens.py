"""Reading the answers of the engines' tokenizer routes."""

from contextlib import suppress
from typing import Any

from pdproxy.apis.base import count_token_ids
from pdproxy.apis.body import Body
from pdproxy.apis.rawjson import loads
from pdproxy.apis.usage import count
from pdproxy.engines.base import Ask, Leg, Tokens, only


def read_ids(answer: Any, key: str, *, exact: bool = True) -> Tokens | None:
    """The token ids under `key`. None unless they are the ids of one prompt."""
    ids = answer.get(key) if isinstance(answer, dict) else None
    if not isinstance(ids, list) or set(map(type, ids)) != {int} or not 0 <= min(ids) <= max(ids) < 2**32:
        return None
    return Tokens(len(ids), ids, exact)


def given_ids(body: Body, field: str) -> Tokens | None:
    """The prompt, if the client sent it as token ids."""
    raw = body.raw(field) or b""
    with suppress(ValueError):
        return read_ids({field: loads(raw)}, field) if count_token_ids(raw) else None
    return None


async def count_messages(body: Body, ask: Ask) -> Tokens | None:
    """The length of a Messages prompt, from Anthropic's own counting route."""
    fields = ("model", "messages", "system", "tools", "tool_choice", "thinking", "output_config")
    answer = await ask(Leg("/v1/messages/count_tokens", only(body, *fields, "chat_template_kwargs")))
    tokens = count(answer, "input_tokens")
    return Tokens(tokens, None) if tokens else None
