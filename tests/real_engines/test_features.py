"""Tool calls, reasoning and JSON schemas through a real pair, against one server's answer."""

import json

import pytest

from tests.real_engines.clients import user
from tests.real_engines.features import FORCED_CALL, SCHEMA, THINKING, THOUGHT, ask, essence, request
from tests.sim.legs import CHAT, MESSAGES, RESPONSES

QUESTION = [user("What is the weather in Paris?")]
pytestmark = pytest.mark.parametrize(
    ("stack", "path", "stream"),
    [
        *(("vllm", path, True) for path in (CHAT, RESPONSES, MESSAGES)),
        ("vllm", CHAT, False),
        ("sglang", CHAT, True),
        ("sglang", MESSAGES, False),
    ],
    indirect=["stack"],
    scope="module",
)


def same_as_direct(stack, path, body):
    said = ask(stack.proxy.url, path, body)
    assert essence(said) == essence(ask(stack.single.url, path, body))
    return said.parts


def test_a_forced_tool_call(stack, path, stream):
    parts = same_as_direct(stack, path, request(path, QUESTION, 32, stream=stream, **FORCED_CALL[path]))
    assert parts[0, "tool"] == "weather"
    assert json.loads(parts[0, "arguments"]).keys() == {"city"}


def test_a_json_schema(stack, path, stream):
    parts = same_as_direct(stack, path, request(path, QUESTION, 24, stream=stream, **SCHEMA[path]))
    assert json.loads(parts[0, "text"]).keys() == {"city"}


def test_reasoning(stack, path, stream):
    parts = same_as_direct(stack, path, request(path, THOUGHT, 18, stream=stream, **THINKING))
    assert "small and brown" in parts[0, "reasoning"]
    assert parts[0, "text"].startswith("Rex")
