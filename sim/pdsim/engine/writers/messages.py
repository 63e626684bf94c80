"""Anthropic's Messages."""

import json
import secrets
from abc import abstractmethod

from pdsim.engine.calls import Choice
from pdsim.engine.prompts import Json
from pdsim.engine.writers.base import Writer, named_event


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
