"""OpenAI's completions and chat, whose answers are made of choices."""

from pdsim.engine import model
from pdsim.engine.calls import Choice, is_true
from pdsim.engine.prompts import Json
from pdsim.engine.writers.base import DONE, LOGPROB, Writer, data_event


def _logprobs(text: bytes) -> Json:
    starts = range(0, len(text), model.TOKEN_BYTES)
    tokens = [text[start : start + model.TOKEN_BYTES].decode(errors="replace") for start in starts]
    return {
        "text_offset": list(starts),
        "token_logprobs": [LOGPROB] * len(tokens),
        "tokens": tokens,
        "top_logprobs": [{token: LOGPROB} for token in tokens],
    }


def _counts(prompt: int, output: int) -> Json:
    return {"prompt_tokens": prompt, "total_tokens": prompt + output, "completion_tokens": output}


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
            own = self.call.choices[entry["index"]]
            chunk["usage"] = _counts(own.prompt_tokens, own.output_tokens)
        return data_event(chunk)

    def head(self, kind: str) -> Json:
        return {"id": self.call.id, "object": kind, "created": self.created, "model": self.model}

    def option(self, name: str) -> bool:
        options = self.call.body.get("stream_options")
        return isinstance(options, dict) and is_true(options.get(name))

    def counts(self) -> Json:
        return _counts(self.call.prompt_tokens, self.call.output_tokens)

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
