"""A Responses request as the chat request that is counted in its place."""

import json

import pytest

from pdproxy.apis.as_chat import responses_as_chat
from pdproxy.apis.body import Body


def as_chat(**request):
    body = responses_as_chat(Body.parse(json.dumps(request).encode()))
    return body and json.loads(body.encode())


def test_the_items_of_one_answer_become_one_message():
    look = {"name": "look", "parameters": {}}
    chat = as_chat(
        model="m",
        instructions="Be brief.",
        reasoning={"effort": "low"},
        tools=[{"type": "web_search"}, {"type": "namespace", "tools": [{"type": "function", **look}]}],
        input=[
            {"role": "user", "content": [{"type": "input_text", "text": "Go."}]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
            {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "Found."},
        ],
    )
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    assert chat == {
        "model": "m",
        "reasoning_effort": "low",
        "tools": [{"type": "function", "function": look}],
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Go."},
            {"role": "assistant", "reasoning_content": "Hm.", "content": "Wait.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": "Found."},
        ],
    }


@pytest.mark.parametrize(
    "given",
    [
        5,
        [5],
        [{"content": "Nobody said this."}],
        [{"type": "item_reference", "id": "msg_1"}],
        [{"role": "user", "content": [{"type": "input_image", "image_url": "https://example.com/a.png"}]}],
    ],
)
def test_what_cannot_be_counted_as_text_is_not_guessed(given):
    assert as_chat(input=given) is None
