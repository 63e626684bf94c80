"""OpenAI's Responses."""

from typing import Any

from pdsim.engine.calls import Choice
from pdsim.engine.prompts import Json
from pdsim.engine.writers.base import Writer, named_event, nulls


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
