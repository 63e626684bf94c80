"""A Responses request written as a chat request, so that an engine's chat tokenizer can count it.

vLLM and SGLang serve Responses by turning its items into chat messages, but their tokenizer routes take
only chat. This does the same, for counting alone: no answer is ever generated from the result.
"""

from collections.abc import Iterator
from typing import Any

from pdproxy.apis.answer import SHAPE_ERRORS
from pdproxy.apis.body import Body
from pdproxy.apis.events import Json
from pdproxy.apis.rawjson import dumps, loads

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


def responses_as_chat(body: Body) -> Body | None:
    """None if the request is malformed, or holds something other than text and function calls."""
    try:
        fields: Json = {"messages": _messages(body)}
        if tools := [*_functions(loads(body.raw("tools") or b"[]"))]:
            fields["tools"] = tools
    except SHAPE_ERRORS:
        return None
    if effort := body.child("reasoning").raw("effort"):
        fields["reasoning_effort"] = effort
    kept = {key: raw for key in ("model", "chat_template_kwargs") if (raw := body.raw(key))}
    return Body(kept).edited(fields)


def _messages(body: Body) -> list[Json]:
    instructions, items = loads(body.raw("instructions") or b"null"), loads(body.raw("input") or b"[]")
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        match item.get("type") or "message":
            case "message" if item["role"] == "assistant":
                _assistant(messages, lacking="content")["content"] = _text(item["content"])
            case "message":
                role = "system" if item["role"] == "developer" else item["role"]
                messages.append({"role": role, "content": _text(item["content"])})
            case "reasoning":
                text = _text(item.get("content") or item.get("summary") or "")
                _assistant(messages, lacking="reasoning_content")["reasoning_content"] = text
            case "function_call" | "custom_tool_call":
                arguments = item.get("arguments") or dumps({"input": item.get("input")}).decode()
                function = {"name": item["name"], "arguments": arguments}
                call = {"id": item["call_id"], "type": "function", "function": function}
                _assistant(messages).setdefault("tool_calls", []).append(call)
            case "function_call_output" | "custom_tool_call_output":
                result = _text(item["output"])
                messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": result})
            case other:
                raise ValueError(other)
    return messages


def _assistant(messages: list[Json], lacking: str = "") -> Json:
    """The assistant's current message. Its reasoning, text and calls are separate items in Responses."""
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(lacking):
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not all(part["type"] in _TEXT_PARTS for part in content):
        raise ValueError("not text")
    return "\n".join(part["text"] for part in content)


def _functions(tools: list[Json]) -> Iterator[Json]:
    """Built-in tools, such as web search, are not part of the prompt."""
    for tool in tools:
        if tool["type"] == "namespace":
            yield from _functions([each for each in tool["tools"] if each["type"] == "function"])
        elif tool["type"] in ("function", "custom"):
            function = {
                key: tool[key] for key in ("name", "description", "parameters", "strict") if key in tool
            }
            yield {"type": "function", "function": function}
