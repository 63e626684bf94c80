"""Requests that make the small model reason, call a tool or follow a schema, and a strict reading of them."""

import uuid

from tests.combinations import answers
from tests.real_engines.clients import post, transcript, user
from tests.real_engines.launches import MODEL
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES

STORY = [user("Write a long story about a lighthouse keeper and her dog.")]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
_CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
_WEATHER = {"name": "weather", "description": "The weather in a city."}
FORCED_CALL = {
    CHAT: {
        "tools": [{"type": "function", "function": _WEATHER | {"parameters": _CITY}}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
    },
    RESPONSES: {
        "tools": [{"type": "function", **_WEATHER, "parameters": _CITY}],
        "tool_choice": {"type": "function", "name": "weather"},
    },
    MESSAGES: {
        "tools": [_WEATHER | {"input_schema": _CITY}],
        "tool_choice": {"type": "tool", "name": "weather"},
    },
}
SCHEMA = {
    CHAT: {"response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": _CITY}}},
    RESPONSES: {"text": {"format": {"type": "json_schema", "name": "city", "schema": _CITY}}},
    MESSAGES: {"output_config": {"format": {"type": "json_schema", "schema": _CITY}}},
}


def copying(answer: str) -> list[dict]:
    """The model was never taught to think, but it repeats an answer that it has given three times.

    Those turns are spelled out inside one message, since the template drops earlier turns' think blocks.
    """
    turn = f"Say it.<|im_end|>\n<|im_start|>assistant\n{answer}<|im_end|>\n<|im_start|>user\n"
    return [user(turn * 3 + "Say it.")]


THOUGHT = copying("<think>The dog is small and brown.</think>Rex sleeps by the stove and hides from thunder.")


def request(path: str, turns: list[dict], limit: int, **more: object) -> dict:
    """A greedy request."""
    own = {
        CHAT: {"messages": turns, "max_tokens": limit},
        COMPLETIONS: {"prompt": transcript(turns), "max_tokens": limit},
        RESPONSES: {"input": turns, "max_output_tokens": limit},
        MESSAGES: {"messages": turns, "max_tokens": limit},
    }
    usage = (
        {"stream_options": {"include_usage": True}}
        if more.get("stream") and path in (CHAT, COMPLETIONS)
        else {}
    )
    return {"model": MODEL, "temperature": 0} | own[path] | usage | more


def ask(url: str, path: str, body: dict) -> answers.Said:
    """Each request has a cache salt of its own, so it starts cold."""
    status, text = post(url + path, body | {"cache_salt": uuid.uuid4().hex})
    assert status == 200, text
    return answers.read(path, text.encode(), stream=bool(body.get("stream")))


def essence(said: answers.Said) -> tuple:
    """What must be equal in two answers to one request."""
    return said.error, dict(said.parts), said.finishes, said.counts
