"""vLLM's own fields in each API's answer."""

from typing import ClassVar

from pdsim.engine import model, writers
from pdsim.engine.calls import Call, Choice, EngineError
from pdsim.engine.prompts import Json
from pdsim.engine.writers import LOGPROB, nulls

VERSION = "0.32.0"
_FINGERPRINT = {"system_fingerprint": f"vllm-{VERSION}-pdsim"}
_TRANSFER = nulls("kv_transfer_params", "ec_transfer_params")
_ANSWER = _FINGERPRINT | _TRANSFER | nulls("service_tier", "metrics")
_CHOICE = nulls("stop_reason", "token_ids", "routed_experts")


def wants_prompt_logprobs(call: Call) -> bool:
    echoes_them = call.flag("echo") and (call.api == "chat" or call.body.get("logprobs") is not None)
    return echoes_them or call.body.get("prompt_logprobs") is not None


def _about_prompt(call: Call, choice: Choice) -> Json:
    about = nulls("prompt_logprobs", "prompt_token_ids")
    if wants_prompt_logprobs(call):
        ids = model.to_ids(choice.prompt)[1:]
        about["prompt_logprobs"] = [None, *({str(token): {"logprob": LOGPROB, "rank": 1}} for token in ids)]
    if call.body.get("return_token_ids"):
        about["prompt_token_ids"] = model.to_ids(choice.prompt)
    return about


def _usage(writer: writers.Completions, streamed: bool, written_tokens: int | None) -> Json:
    details = {
        "cached_tokens": writer.first.cached_tokens,
        "created_cache_tokens": written_tokens,
        "multimodal_tokens": None,
    }
    reports = writer.settings.reports_cached
    if not streamed:
        parses = writer.settings.reasoning_parser != "none" and writer.call.api == "chat"
        thought = {"reasoning_tokens": writer.settings.reasoning_tokens} if parses else None
        both = {"prompt_tokens_details": details if reports else None, "completion_tokens_details": thought}
        return writer.counts() | both
    details = {name: count for name, count in details.items() if count is not None}
    return writer.counts() | ({"prompt_tokens_details": details} if reports else {})


class Completions(writers.Completions):
    extras: ClassVar = {
        "answer": _ANSWER,
        "choice": _CHOICE,
        "chunk_choice": nulls("stop_reason", "prompt_token_ids", "token_ids"),
        "last_chunk": _FINGERPRINT,
    }

    def choice(self, choice: Choice) -> Json:
        return super().choice(choice) | _about_prompt(self.call, choice)

    def usage(self, streamed: bool) -> Json:
        return _usage(self, streamed, None)


class Chat(writers.Chat):
    reasoning_key = "reasoning"
    extras: ClassVar = {
        "answer": _ANSWER | nulls("prompt_text"),
        "choice": _CHOICE,
        "message": nulls("refusal", "annotations", "audio", "function_call", "reasoning"),
        "role_chunk": nulls("prompt_token_ids", "prompt_text"),
        "chunk_choice": nulls("token_ids"),
        "finish_choice": nulls("stop_reason"),
        "last_chunk": _FINGERPRINT,
    }

    def whole(self) -> Json:
        return super().whole() | _about_prompt(self.call, self.first)

    def usage(self, streamed: bool) -> Json:
        return _usage(self, streamed, self.first.written_tokens)


class Messages(writers.Messages):
    extras: ClassVar = {"message": nulls("stop_reason", "stop_sequence"), "ending": nulls("stop_sequence")}

    def whole(self) -> Json:
        choice, stops = self.call.body.get("tool_choice"), self.call.body.get("stop_sequences") or ()
        names_a_tool = isinstance(choice, dict) and choice.get("type") == "tool"
        # vLLM parses whatever was generated as the named tool's arguments, and one token is only a brace.
        if names_a_tool and self.call.max_tokens == 1 and "{" not in stops:
            raise EngineError(400, "Expecting property name enclosed in double quotes: line 1 column 2")
        return super().whole()

    def usage(self) -> Json:
        usage = {"input_tokens": self.call.prompt_tokens, "output_tokens": self.call.output_tokens}
        if self.settings.reports_cached:
            read, written = self.first.cached_tokens, self.first.written_tokens
            usage["input_tokens"] = max(0, self.call.prompt_tokens - read - written)
            usage |= {"cache_creation_input_tokens": written, "cache_read_input_tokens": read}
        return usage

    def opening_usage(self) -> Json:
        return {"input_tokens": self.call.prompt_tokens}

    def closing_usage(self) -> Json:
        return self.usage()


class Responses(writers.Responses):
    extras: ClassVar = {
        "answer": {
            "background": False,
            "service_tier": "auto",
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
        }
        | nulls("max_tool_calls", "prompt", "top_logprobs", "input_messages", "output_messages")
        | _TRANSFER,
        "input_details": {"input_tokens_per_turn": [], "cached_tokens_per_turn": []},
        "output_details": {
            "tool_output_tokens": 0,
            "output_tokens_per_turn": [],
            "tool_output_tokens_per_turn": [],
        },
    }

    def head(self) -> Json:
        room = self.settings.max_model_len - self.call.prompt_tokens
        limit = min(filter(None, (self.call.max_tokens, self.settings.most_output_tokens, room)), default=0)
        return super().head() | {
            "max_output_tokens": limit,
            "presence_penalty": self.settings.default_penalty,
        }

    def error(self, body: Json) -> bytes:
        return b""  # vLLM has no error event here: the stream just ends


class TokenIds(Completions):
    extras: ClassVar = {"answer": _TRANSFER | nulls("prompt_logprobs", "prompt_token_ids", "metrics")}

    def head(self, kind: str) -> Json:
        return {"request_id": self.call.id, "output_mode": "tokens"}

    def choice(self, choice: Choice) -> Json:
        return self.entry(choice, choice.text)

    def entry(self, choice: Choice, text: str) -> Json:
        ids = model.to_ids(text.encode())
        scored = {"content": [{"token_id": token, "logprob": LOGPROB, "top_logprobs": []} for token in ids]}
        return {
            "index": choice.index,
            "token_ids": ids,
            "logprobs": None if self.call.body["sampling_params"].get("logprobs") is None else scored,
            "finish_reason": choice.finish,
            "weight_versions": choice.weight_versions or None if choice.finish else None,
        }


WRITERS: dict[str, type[writers.Writer]] = {
    "chat": Chat,
    "completions": Completions,
    "messages": Messages,
    "responses": Responses,
    "token_ids": TokenIds,
}
