"""Reads an answer in any API as a strict client would. It shares no code with the proxy."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES

GENERATE = "/generate"
_FINISHES = ("stop", "length", "tool_calls", "end_turn", "max_tokens", "tool_use", "completed", "incomplete")


class Malformed(Exception):
    """An official SDK would fail on this answer, or be misled by it."""


class Counts(NamedTuple):
    prompt: int = 0
    cached: int = 0
    output: int = 0


@dataclass
class Said:
    """What a client has been told."""

    parts: dict = field(default_factory=lambda: defaultdict(str))
    """By choice and kind, where the kind is text, reasoning, tool or arguments."""
    finishes: dict = field(default_factory=dict)
    usages: dict = field(default_factory=lambda: defaultdict(dict))
    """By choice on /generate. The other APIs have one, under 0."""
    ids: set = field(default_factory=set)
    error: dict | None = None
    ended: bool = False

    def add(self, choice, kind, text):
        if text and choice in self.finishes:
            raise Malformed(f"choice {choice} goes on after its finish")
        if text:
            self.parts[choice, kind] += text

    def finish(self, choice, reason):
        if reason and (choice in self.finishes or reason not in _FINISHES):
            raise Malformed(f"choice {choice} ends twice, or with the reason {reason}")
        if reason:
            self.finishes[choice] = reason

    def is_start_of(self, whole):
        return all(whole.parts.get(key, "").startswith(text) for key, text in self.parts.items())

    @property
    def visible_tokens(self):
        """Each word of the simulated model is a token of four bytes."""
        kinds = ("text", "reasoning")
        return sum(len(text.encode()) // 4 for (_, kind), text in self.parts.items() if kind in kinds)

    @property
    def counts(self):
        """None if the answer has no usage."""
        each = [_counts(usage) for usage in self.usages.values() if usage]
        return Counts(*map(sum, zip(*each, strict=True))) if each else None


def read(path, raw, *, stream):
    """A stream may have been cut off by its client. `Said.ended` tells whether its last event came."""
    said = Said()
    try:
        if stream:
            for event in raw.split(b"\n\n")[:-1]:
                _read_event(path, event, said)
        else:
            answer = json.loads(raw)
            for index, payload in enumerate(answer if isinstance(answer, list) else [answer]):
                _read_payload(path, {"index": index} | payload, said)
            said.ended = True
    except (ValueError, LookupError, TypeError, AttributeError) as problem:
        raise Malformed(f"{problem!r} in {raw[-300:]!r}") from problem
    if len(said.ids) > 1:
        raise Malformed(f"one answer has the ids {said.ids}")
    return said


def _read_event(path, event, said):
    for line in event.splitlines():
        name, _, value = line.partition(b":")
        if name not in (b"", b"event", b"data"):
            raise Malformed(f"a stream has the line {line[:80]!r}")
        if name == b"data" and value.strip() == b"[DONE]":
            said.ended = True
        elif name == b"data" and not said.error:
            if said.ended:
                raise Malformed("a stream goes on after its last event")
            _read_payload(path, json.loads(value), said)


def _read_payload(path, payload, said):
    said.error = payload.get("error") or (payload.get("response") or {}).get("error")
    if not said.error:
        _READERS[path](payload, said)


def _read_choices(payload, said):
    said.ids |= {payload["id"]} if "id" in payload else set()
    said.usages[0] |= payload.get("usage") or {}
    for choice in payload["choices"]:
        index, message = choice["index"], choice.get("delta") or choice.get("message") or {}
        said.add(index, "reasoning", message.get("reasoning") or message.get("reasoning_content"))
        said.add(index, "text", choice.get("text") or message.get("content"))
        for call in message.get("tool_calls") or ():
            said.add(index, "tool", call["function"].get("name"))
            said.add(index, "arguments", call["function"].get("arguments"))
        said.finish(index, choice["finish_reason"])


def _read_messages(payload, said):
    kind, message = payload["type"], payload.get("message") or payload
    said.usages[0] |= message.get("usage") or {}
    if kind in ("message", "message_start"):
        said.ids.add(message["id"])
    for block in message.get("content") or [payload.get("content_block") or payload.get("delta") or {}]:
        said.add(0, "reasoning", block.get("thinking"))
        said.add(0, "signatures", block.get("signature") and "+")
        said.add(0, "text", block.get("text"))
        said.add(0, "tool", block.get("name"))
        said.add(
            0, "arguments", block.get("partial_json") or (block.get("input") and json.dumps(block["input"]))
        )
    said.finish(0, (payload.get("delta") or payload).get("stop_reason"))
    said.ended = kind == "message_stop"


def _read_responses(payload, said):
    kind, response = payload.get("type"), payload.get("response") or payload
    if kind == "response.output_item.added":
        said.add(0, "tool", payload["item"].get("name"))
    elif kind and kind.endswith(".delta"):
        part = {"output_text": "text", "reasoning_text": "reasoning"}.get(kind.split(".")[1], "arguments")
        said.add(0, part, payload["delta"])
    if "output" not in response:
        return
    said.ids.add(response["id"])
    if response["status"] != "in_progress":
        whole = _items(response["output"])
        if kind and whole != said.parts:
            raise Malformed(f"the last event has {whole}, but the deltas gave {dict(said.parts)}")
        said.parts, said.usages[0], said.ended = whole, response["usage"], True
        said.finish(0, response["status"])


def _items(items):
    said = Said()
    for item in items:
        said.add(0, "tool", item.get("name"))
        said.add(0, "arguments", item.get("arguments"))
        for part in item.get("content") or ():
            said.add(0, "reasoning" if item["type"] == "reasoning" else "text", part["text"])
    return said.parts


def _read_generate(payload, said):
    """Each event repeats all of its choice's text so far."""
    index, meta = payload.get("index", 0), payload["meta_info"]
    before = said.parts.get((index, "text"), "")
    if not payload["text"].startswith(before):
        raise Malformed(f"the text of choice {index} went from {before!r} to {payload['text']!r}")
    said.add(index, "text", payload["text"].removeprefix(before))
    said.finish(index, (meta["finish_reason"] or {}).get("type"))
    said.usages[index] = meta


def _counts(usage):
    output = usage.get("completion_tokens", usage.get("output_tokens", 0))
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or usage
    # Only Messages leaves its cache counts out of the input.
    read, written = usage.get("cache_read_input_tokens") or 0, usage.get("cache_creation_input_tokens") or 0
    prompt = usage.get("prompt_tokens", usage.get("input_tokens", 0)) + read + written
    return Counts(prompt, read or details.get("cached_tokens") or 0, output)


_READERS = {
    CHAT: _read_choices,
    COMPLETIONS: _read_choices,
    MESSAGES: _read_messages,
    RESPONSES: _read_responses,
    GENERATE: _read_generate,
}
