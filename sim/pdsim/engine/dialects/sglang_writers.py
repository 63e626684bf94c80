"""SGLang's own fields in each API's answer, and its native /generate."""

from typing import Any, ClassVar

from pdsim.engine import model, writers
from pdsim.engine.calls import Choice
from pdsim.engine.prompts import Json
from pdsim.engine.settings import Settings
from pdsim.engine.writers import DONE, LOGPROB, data_event, nulls

_MATCHED = nulls("matched_stop")


def _marks(choice: Choice, settings: Settings) -> Json:
    spans = choice.weight_versions or [{"version": settings.weights, "start": 0, "end": 0}]
    return {"weight_version": spans[-1]["version"], "weight_versions": spans}


def _tiers(choice: Choice, settings: Settings) -> Json | None:
    host = choice.host_tokens * settings.reports_tiers
    return {"device": choice.cached_tokens - host, "host": host} if choice.cached_tokens else None


class Completions(writers.Completions):
    extras: ClassVar = {
        "choice": _MATCHED,
        "chunk_choice": _MATCHED,
        "chunk": nulls("usage"),
    }

    def whole(self) -> Json:
        answer: Json = super().whole() | {"metadata": _marks(self.first, self.settings)}
        if self.call.flag("return_token_ids"):
            for entry, choice in zip(answer["choices"], self.call.choices, strict=True):
                entry["prompt_token_ids"] = model.to_ids(choice.prompt)
        if self.call.flag("return_cached_tokens_details") and (tiers := _tiers(self.first, self.settings)):
            answer["sglext"] = {"cached_tokens_details": tiers}
        return answer

    def delta(self, choice: Choice, text: str) -> bytes:
        return super().delta(choice, text) if text or choice.finish else b""

    def usage(self, streamed: bool) -> Json:
        cached = sum(choice.cached_tokens for choice in self.call.choices[:: self.call.samples])
        return self.counts() | {
            "prompt_tokens_details": {"cached_tokens": cached} if self.settings.reports_cached else None,
            "reasoning_tokens": 0,
            "completion_tokens_details": {"reasoning_tokens": 0},
        }

    def error(self, body: Json) -> bytes:
        return super().error({"error": body | {"type": "INTERNAL_SERVER_ERROR"}})


class Chat(writers.Chat, Completions):
    extras: ClassVar = {
        "choice": _MATCHED,
        "role_choice": _MATCHED,
        "chunk_choice": _MATCHED,
        "message": nulls("reasoning_content"),
        "delta": nulls("reasoning_content"),
    }

    def delta(self, choice: Choice, text: str) -> bytes:
        events = self.piece(choice, self.change(choice, text), None) if text else b""
        return events + self.piece(choice, {}, self.finish(choice)) if choice.finish else events


class Messages(writers.Messages):
    def usage(self) -> Json:
        return self.opening_usage() | self.closing_usage()

    def opening_usage(self) -> Json:
        cached = self.first.cached_tokens if self.settings.reports_cached else 0
        uncached = {"input_tokens": max(0, self.call.prompt_tokens - cached)}
        return uncached | {"cache_read_input_tokens": cached} if cached else uncached

    def closing_usage(self) -> Json:
        return {"output_tokens": self.call.output_tokens}


class Responses(writers.Responses):
    extras: ClassVar = {"answer": {"error": None, "store": True}, "input_details": {"cache_write_tokens": 0}}

    def last_event(self) -> str:
        return "incomplete" if self.first.finish == "length" else "completed"

    def error(self, body: Json) -> bytes:
        failure = {"code": "server_error", "message": body["error"]["message"]}
        return self.event("failed", response=self.head() | {"status": "failed", "error": failure})


class Generate(writers.Writer):
    def whole(self) -> Any:
        answers = [self.state(choice) for choice in self.call.choices]
        return answers if len(answers) > 1 else answers[0]

    def delta(self, choice: Choice, text: str) -> bytes:
        index = {"index": choice.index} if len(self.call.choices) > 1 else {}
        return data_event(self.state(choice) | index)

    def closing(self) -> bytes:
        return DONE

    def error(self, body: Json) -> bytes:
        reason = {"type": "abort", "message": body["message"], "status_code": body["code"], "err_type": None}
        meta = {"id": self.call.id, "finish_reason": reason}
        return data_event({"text": "", "output_ids": [], "meta_info": meta}) + DONE

    def state(self, choice: Choice) -> Json:
        """Everything so far: this API's chunks are cumulative."""
        ids = model.to_ids(choice.text.encode())
        meta: Json = {
            "id": self.call.id,
            "finish_reason": {"type": choice.finish} if choice.finish else None,
            "prompt_tokens": choice.prompt_tokens,
            "completion_tokens": choice.output_tokens,
            "cached_tokens": choice.cached_tokens,
            "cached_tokens_details": _tiers(choice, self.settings),
            **_marks(choice, self.settings),
        }
        if choice.finish == "length":
            meta["finish_reason"]["length"] = choice.output_tokens
        if self.call.body.get("return_logprob"):
            start = self.call.body.get("logprob_start_len", -1)
            # Only the engine that computed the prompt has its logprobs.
            has_them = isinstance(start, int) and start >= 0 and not self.call.collected
            prompt_ids = model.to_ids(choice.prompt)[start:] if has_them else []
            meta["input_token_logprobs"] = [[LOGPROB, token, None] for token in prompt_ids]
            meta["output_token_logprobs"] = [[LOGPROB, token, None] for token in ids]
        return {"text": choice.text, "output_ids": ids, "meta_info": meta}


WRITERS: dict[str, type[writers.Writer]] = {
    "chat": Chat,
    "completions": Completions,
    "messages": Messages,
    "responses": Responses,
    "generate": Generate,
}
