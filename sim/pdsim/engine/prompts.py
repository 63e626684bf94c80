"""The chat template: each API's request body as the bytes that the model reads."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import xxhash

from pdsim.engine import model
from pdsim.engine.settings import Settings

Json = dict[str, Any]

IMAGE_TOKENS = 256
_MEDIA = ("image", "image_url", "input_image", "input_audio", "video_url")
_END = "<|end|>\n"


@dataclass(frozen=True)
class Template:
    """Where engines read the same body differently. The defaults are vLLM's."""

    truncates: bool = True
    continues_responses: bool = True
    strips_billing_line: bool = True
    final_message: str = "open"
    drops_old_reasoning: bool = False

    def set_up(self, settings: Settings) -> "Template":
        return replace(
            self, final_message=settings.final_message, drops_old_reasoning=settings.drops_old_reasoning
        )


def render(api: str, body: Json, template: Template) -> list[bytes]:
    """One prompt, or several for a batch. A malformed body raises a built-in error."""
    if api == "completions":
        return _plain(body["prompt"])
    if api == "token_ids":
        return _plain([int(each) for each in body["token_ids"]])
    if api == "generate":
        return _plain(body.get("text") or body["input_ids"])
    if template.drops_old_reasoning:
        key = "input" if api == "responses" else "messages"
        body = body | {key: _with_recent_reasoning(body[key])} if isinstance(body[key], list) else body
    if api == "responses":
        items = body["input"]
        messages = [{"role": "user", "content": items}] if isinstance(items, str) else items
        for kind in (item.get("type") for item in messages):
            if kind in ("item_reference", "mcp_call", "web_search_call", "code_interpreter_call"):
                raise ValueError(f"Unknown input type: {kind}")
        continues = template.continues_responses and messages[-1].get("status") in (
            "incomplete",
            "in_progress",
        )
        return [_conversation(body, body.get("instructions"), messages, template if continues else None)]
    if not isinstance(body["messages"], list) or not body["messages"]:
        raise ValueError("messages must be a list that is not empty")
    if api == "messages":
        system = body.get("system")
        if template.strips_billing_line and isinstance(system, list):
            system = [block for block in system if not block["text"].startswith("x-anthropic-billing-header")]
        return [_conversation(body, system, body["messages"])]
    if body.get("continue_final_message") and body.get("add_generation_prompt", True):
        raise ValueError("Cannot set both `continue_final_message` and `add_generation_prompt` to True.")
    continues = bool(body.get("continue_final_message"))
    effort = body.get("reasoning_effort")  # Harmony writes it into the system message.
    return [
        _conversation(
            body, effort and f"Reasoning: {effort}", body["messages"], template if continues else None
        )
    ]


def _with_recent_reasoning(messages: list[Json]) -> list[Json]:
    """The conversation with the assistant's reasoning only after the last message from a person."""
    last = max((at for at, message in enumerate(messages) if _is_from_a_person(message)), default=-1)
    kept = []
    for position, message in enumerate(messages):
        content, is_recent = message.get("content"), position > last
        if reasoning := message.get("reasoning") or message.get("reasoning_content"):
            content = [{"type": "thinking", "thinking": reasoning}, {"text": "".join(_content(content))}]
        if not is_recent and isinstance(content, list):
            content = [part for part in content if part.get("type") != "thinking"]
        if is_recent or message.get("type") != "reasoning":
            kept.append(message | {"content": content})
    return kept


def _is_from_a_person(message: Json) -> bool:
    content = message.get("content")
    is_result = isinstance(content, list) and all(part.get("type") == "tool_result" for part in content)
    return message.get("role") == "user" and not is_result


def _plain(prompt: Any) -> list[bytes]:
    if not prompt:
        raise ValueError("the prompt cannot be empty")
    if isinstance(prompt, str):
        return [_encode(prompt)]
    if isinstance(prompt[0], int):
        return [model.from_ids(prompt)]
    return [rendered for one in prompt for rendered in _plain(one)]


def _conversation(body: Json, system: Any, messages: list[Json], continues: Template | None = None) -> bytes:
    """`continues` is the template that leaves the last message open, if the request asks for that."""
    parts = []
    if body.get("tools"):
        tools = [
            {key: value for key, value in tool.items() if key != "cache_control"} for tool in body["tools"]
        ]
        parts += ["<|tools|>\n", json.dumps(tools), _END]
    if system:
        parts += ["<|system|>\n", *_content(system), _END]
    for message in messages:
        parts += [f"<|{message.get('role') or message['type']}|>\n", "".join(_message(message)), _END]
    if continues:
        parts[-2:] = [_final_message(parts[-2], continues.final_message)]
    elif body.get("add_generation_prompt", True):
        parts.append("<|assistant|>\n")
    return _encode("".join(parts))


def _final_message(text: str, style: str) -> str:
    match style:
        case "trimmed":
            return text.strip()
        case "closed":
            return text + _END
        case "rewritten" if model.THINK_END not in text:
            return model.THINK_START + model.THINK_END + text.replace(model.THINK_START, "")
    return text


def _message(message: Json) -> Iterator[str]:
    for key in ("content", "name", "arguments", "output"):
        yield from _content(message.get(key))
    for call in message.get("tool_calls") or ():
        yield json.dumps(call["function"])


def _content(content: Any) -> Iterator[str]:
    if isinstance(content, str):
        yield content
        return
    for part in content or ():
        if part.get("type") in _MEDIA:
            source = json.dumps([part.get(key) for key in ("source", *_MEDIA)])
            yield xxhash.xxh32_hexdigest(source.encode()) * (IMAGE_TOKENS * model.TOKEN_BYTES // 8)
        elif part.get("type") == "tool_use":
            yield json.dumps([part.get("name"), part.get("input")])
        else:
            yield from _content(part.get("text") or part.get("thinking") or part.get("content"))


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
