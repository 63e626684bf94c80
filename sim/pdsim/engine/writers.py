"""Each API's answer and event stream in its common form. Dialects subclass these to add their own fields."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import orjson
from aiohttp import web

from pdsim.engine import model
from pdsim.engine.calls import Call, Choice, is_true
from pdsim.engine.prompts import Json
from pdsim.engine.settings import Settings

DONE = b"data: [DONE]\n\n"
LOGPROB = -0.25


def dumps(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except TypeError:  # an echoed lone surrogate or huge integer
        return json.dumps(value, separators=(",", ":")).encode()


def json_response(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=dumps(value), status=status, content_type="application/json")


def data_event(value: Json) -> bytes:
    return b"data: %b\n\n" % dumps(value)


def named_event(kind: str, **fields: Any) -> bytes:
    return b"event: %b\n%b" % (kind.encode(), data_event({"type": kind, **fields}))


def nulls(*names: str) -> Json:
    return dict.fromkeys(names)


def _logprobs(text: bytes) -> Json:
    starts = range(0, len(text), model.TOKEN_BYTES)
    tokens = [text[start : start + model.TOKEN_BYTES].decode(errors="replace") for start in starts]
    return {
        "text_offset": list(starts),
        "token_logprobs": [LOGPROB] * len(tokens),
        "tokens": tokens,
        "top_logprobs": [{token: LOGPROB} for token in tokens],
    }


class Writer(ABC):
    # Constant fields that an engine adds, by the place where they go.
    extras: ClassVar[dict[str, Json]] = {}

    def __init__(self, call: Call, settings: Settings) -> None:
        self.call = call
        self.settings = settings
        self.first = call.choices[0]
        self.model = call.body.get("model") or settings.model
        self.created = int(time.time())

    @abstractmethod
    def whole(self) -> Any:
        """The unstreamed answer."""

    def opening(self) -> bytes:
        return b""

    def thought(self, choice: Choice, reasoning: str) -> bytes:
        """The events for new reasoning, all of which comes before the text."""
        return b""

    @abstractmethod
    def delta(self, choice: Choice, text: str) -> bytes:
        """The events for new text. `choice.finish` is set on the last call."""

    @abstractmethod
    def closing(self) -> bytes: ...

    def error(self, body: Json) -> bytes:
        return b"data: %b\n\n%b" % (json.dumps(body).encode(), DONE)

    def extra(self, place: str) -> Json:
        return self.extras.get(place, {})


class Completions(Writer):
    kind, chunk_kind = "text_completion", "text_completion"

    def whole(self) -> Json:
        choices = [self.choice(choice) | self.extra("choice") for choice in self.call.choices]
        answer = self.head(self.kind) | {"choices": choices, "usage": self.usage(streamed=False)}
        return answer | self.extra("answer") | self.call.handoff

    def choice(self, choice: Choice) -> Json:
        if not self.call.flag("echo"):
            return self.entry(choice, choice.text)
        entry = self.entry(choice, choice.prompt.decode(errors="replace") + choice.text)
        if entry["logprobs"]:
            # Only the engine that computed the prompt has its logprobs.
            scored = (b"" if self.call.collected else choice.prompt) + choice.text.encode()
            entry["logprobs"] = _logprobs(scored)
        return entry

    def entry(self, choice: Choice, text: str) -> Json:
        logprobs = None if self.call.body.get("logprobs") is None else _logprobs(text.encode())
        return {"index": choice.index, "text": text, "logprobs": logprobs, "finish_reason": choice.finish}

    def delta(self, choice: Choice, text: str) -> bytes:
        return self.chunk(self.entry(choice, text) | self.extra("chunk_choice"))

    def closing(self) -> bytes:
        if not self.option("include_usage"):
            return DONE
        usage = {"choices": [], "usage": self.usage(streamed=True)}
        return data_event(self.head(self.chunk_kind) | usage | self.extra("last_chunk")) + DONE

    def chunk(self, entry: Json, place: str = "chunk") -> bytes:
        chunk = self.head(self.chunk_kind) | {"choices": [entry]} | self.extra(place)
        if entry["finish_reason"] and not self.option("include_usage"):
            chunk |= self.extra("last_chunk")
        if self.option("include_usage") and self.option("continuous_usage_stats"):
            chunk["usage"] = self.counts()
        return data_event(chunk)

    def head(self, kind: str) -> Json:
        return {"id": self.call.id, "object": kind, "created": self.created, "model": self.model}

    def option(self, name: str) -> bool:
        options = self.call.body.get("stream_options")
        return isinstance(options, dict) and is_true(options.get(name))

    def counts(self) -> Json:
        prompt, output = self.call.prompt_tokens, self.call.output_tokens
        return {"prompt_tokens": prompt, "total_tokens": prompt + output, "completion_tokens": output}

    def usage(self, streamed: bool) -> Json:
        return self.counts()


class Chat(Completions):
    kind, chunk_kind = "chat.completion", "chat.completion.chunk"
    reasoning_key = "reasoning_content"

    def choice(self, choice: Choice) -> Json:
        said: Json = {"role": "assistant", "content": choice.text, **self.extra("message")}
        if choice.reasoning:
            said[self.reasoning_key] = choice.reasoning
        if self.call.tool:
            said |= {"content": None, "tool_calls": [self.tool_call(choice, choice.text)]}
        return self.around(choice, "message", said, self.finish(choice))

    def opening(self) -> bytes:
        role = self.extra("delta") | {"role": "assistant", "content": ""}
        entries = (self.around(choice, "delta", role, None) for choice in self.call.choices)
        return b"".join(self.chunk(entry | self.extra("role_choice"), "role_chunk") for entry in entries)

    def delta(self, choice: Choice, text: str) -> bytes:
        return self.piece(choice, self.change(choice, text), self.finish(choice))

    def thought(self, choice: Choice, reasoning: str) -> bytes:
        return self.piece(choice, {self.reasoning_key: reasoning}, None)

    def piece(self, choice: Choice, change: Json, finish: str | None) -> bytes:
        entry = self.around(choice, "delta", self.extra("delta") | change, finish) | self.extra(
            "chunk_choice"
        )
        return self.chunk(entry | self.extra("finish_choice") if finish else entry)

    def change(self, choice: Choice, text: str) -> Json:
        if not self.call.tool:
            return {"content": text}
        call = self.tool_call(choice, text) if text == choice.text else {"function": {"arguments": text}}
        return {"tool_calls": [call | {"index": 0}]}

    def tool_call(self, choice: Choice, arguments: str) -> Json:
        function = {"name": self.call.tool, "arguments": arguments}
        return {"id": f"call_{self.call.id[-8:]}_{choice.index}", "type": "function", "function": function}

    def around(self, choice: Choice, key: str, value: Json, finish: str | None) -> Json:
        logprobs = None
        if self.call.body.get("logprobs"):
            tokens = [f" {word}" for word in (value.get("content") or "").split()]
            logprobs = {"content": [{"token": t, "logprob": LOGPROB, "top_logprobs": []} for t in tokens]}
        return {"index": choice.index, key: value, "logprobs": logprobs, "finish_reason": finish}

    def finish(self, choice: Choice) -> str | None:
        return "tool_calls" if self.call.tool and choice.finish == "stop" else choice.finish


class Messages(Writer):
    _started = _in_text = False

    @property
    def index(self) -> int:
        """Of the block that holds the text or the tool call."""
        return 1 if self.first.reasoning else 0

    def whole(self) -> Json:
        thinking = [self.thinking(self.first.reasoning) | self.signature()] if self.first.reasoning else []
        ending = {"content": [*thinking, self.block(self.first.text)], "stop_reason": self.stop_reason()}
        return self.head() | ending | {"usage": self.usage()} | self.call.handoff

    def start(self, usage: Json) -> bytes:
        message: Json = self.head() | {"content": [], "usage": usage} | self.extra("message")
        return named_event("message_start", message=message)

    def _start_once(self) -> bytes:
        started, self._started = self._started, True
        return b"" if started else self.start(self.opening_usage() | {"output_tokens": 0})

    def thinking(self, reasoning: str) -> Json:
        return {"type": "thinking", "thinking": reasoning}

    def signature(self) -> Json:
        """Like vLLM's, it is random, so it differs between two runs of one request."""
        return {"signature": secrets.token_hex(16)}

    def thought(self, choice: Choice, reasoning: str) -> bytes:
        events = self._start_once()
        if reasoning == choice.reasoning:
            events += named_event("content_block_start", content_block=self.thinking(""), index=0)
        delta = {"type": "thinking_delta", "thinking": reasoning}
        return events + named_event("content_block_delta", delta=delta, index=0)

    def delta(self, choice: Choice, text: str) -> bytes:
        events = self._start_once()
        if not self._in_text:
            self._in_text = True
            if choice.reasoning:
                signed = {"type": "signature_delta"} | self.signature()
                events += named_event("content_block_delta", delta=signed, index=0)
                events += named_event("content_block_stop", index=0)
            events += named_event("content_block_start", content_block=self.block(""), index=self.index)
        if not text:
            return events
        kind, key = ("input_json_delta", "partial_json") if self.call.tool else ("text_delta", "text")
        return events + named_event("content_block_delta", delta={"type": kind, key: text}, index=self.index)

    def closing(self) -> bytes:
        ending = {"stop_reason": self.stop_reason()} | self.extra("ending")
        return (
            named_event("content_block_stop", index=self.index)
            + named_event("message_delta", delta=ending, usage=self.closing_usage())
            + named_event("message_stop")
        )

    def error(self, body: Json) -> bytes:
        return named_event("error", error=body["error"])

    def head(self) -> Json:
        return {"id": self.call.id, "type": "message", "role": "assistant", "model": self.model}

    def block(self, text: str) -> Json:
        if not self.call.tool:
            return {"type": "text", "text": text}
        arguments = json.loads(text) if text.endswith("}") else {}
        return {
            "type": "tool_use",
            "id": f"toolu_{self.call.id[-8:]}",
            "name": self.call.tool,
            "input": arguments,
        }

    def stop_reason(self) -> str:
        if self.first.finish == "length":
            return "max_tokens"
        return "tool_use" if self.call.tool else "end_turn"

    @abstractmethod
    def usage(self) -> Json: ...

    @abstractmethod
    def opening_usage(self) -> Json: ...

    @abstractmethod
    def closing_usage(self) -> Json: ...


class Responses(Writer):
    _sequence = -1
    _in_text = False

    @property
    def index(self) -> int:
        """Of the item that holds the text or the tool call."""
        return 1 if self.first.reasoning else 0

    def whole(self) -> Json:
        cut = self.first.finish == "length"
        return self.head() | {
            "status": "incomplete" if cut else "cancelled" if self.first.finish == "abort" else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [*[self.reasoning_item()] * self.index, self.item(self.first.text, "completed")],
            "usage": self.usage(),
            **({} if self.call.stream else self.call.handoff),
        }

    def opening(self) -> bytes:
        head = self.head()
        return self.event("created", response=head) + self.event("in_progress", response=head)

    def reasoning_item(self) -> Json:
        content = [{"type": "reasoning_text", "text": self.first.reasoning}]
        return {"id": f"rs_{self.call.id[-16:]}", "type": "reasoning", "summary": [], "content": content}

    def thought(self, choice: Choice, reasoning: str) -> bytes:
        events, item = b"", self.reasoning_item() | {"content": None}
        if reasoning == choice.reasoning:
            events = self.event("output_item.added", item=item, output_index=0)
        place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        return events + self.event("reasoning_text.delta", delta=reasoning, **place)

    def delta(self, choice: Choice, text: str) -> bytes:
        events = b""
        if not self._in_text:
            self._in_text = True
            if choice.reasoning:
                events += self.event("output_item.done", item=self.reasoning_item(), output_index=0)
            events += self.event(
                "output_item.added", item=self.item("", "in_progress"), output_index=self.index
            )
            if not self.call.tool:
                events += self.event(
                    "content_part.added", part=self.part("") | {"logprobs": []}, **self.place()
                )
        if not text:
            return events
        if self.call.tool:
            return events + self.event("function_call_arguments.delta", delta=text, **self.place())
        return events + self.event("output_text.delta", delta=text, logprobs=[], **self.place())

    def closing(self) -> bytes:
        text = self.first.text
        if self.call.tool:
            events = self.event(
                "function_call_arguments.done", arguments=text, name=self.call.tool, **self.place()
            )
        else:
            events = self.event("output_text.done", text=text, logprobs=[], **self.place())
            events += self.event("content_part.done", part=self.part(text), **self.place())
        events += self.event("output_item.done", item=self.item(text, "completed"), output_index=self.index)
        return events + self.event(self.last_event(), response=self.whole())

    def last_event(self) -> str:
        return "completed"

    def event(self, kind: str, **fields: Any) -> bytes:
        self._sequence += 1
        return named_event(f"response.{kind}", **fields, sequence_number=self._sequence)

    def head(self) -> Json:
        echoed = ("instructions", "max_output_tokens", "temperature", "top_p", "user", "previous_response_id")
        return {
            "id": self.call.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": "in_progress",
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": self.call.body.get("tool_choice") or "auto",
            "tools": self.call.body.get("tools") or [],
            "truncation": "disabled",
            **nulls("usage", "incomplete_details", "metadata", "reasoning", "text"),
            **{name: self.call.body.get(name) for name in echoed},
            **self.extra("answer"),
        }

    def place(self) -> Json:
        return {"item_id": f"msg_{self.call.id[-16:]}", "output_index": self.index, "content_index": 0}

    def part(self, text: str) -> Json:
        return {"annotations": [], "text": text, "type": "output_text", "logprobs": None}

    def item(self, text: str, status: str) -> Json:
        item = {"id": self.place()["item_id"], "status": status}
        if self.call.tool:
            call_id = f"call_{self.call.id[-8:]}"
            return item | {
                "type": "function_call",
                "call_id": call_id,
                "name": self.call.tool,
                "arguments": text,
            }
        content = [self.part(text)] if status == "completed" else []
        return item | {"type": "message", "role": "assistant", "content": content, "phase": None}

    def usage(self) -> Json:
        details = {"cached_tokens": self.first.cached_tokens, "cache_write_tokens": self.first.written_tokens}
        return {
            "input_tokens": self.call.prompt_tokens,
            "input_tokens_details": details | self.extra("input_details"),
            "output_tokens": self.call.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0} | self.extra("output_details"),
            "total_tokens": self.call.prompt_tokens + self.call.output_tokens,
        }
