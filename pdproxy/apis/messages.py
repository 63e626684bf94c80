"""Anthropic's Messages."""

from datetime import UTC, datetime

from pdproxy.apis import sse
from pdproxy.apis.base import Api, error_type, put
from pdproxy.apis.errors import Overflow, Refusal
from pdproxy.apis.events import OPENING, TEXT, EngineError, Event, Json, Kind, Piece
from pdproxy.apis.rawjson import dumps
from pdproxy.apis.usage import Usage, count

_READ, _WRITTEN = "cache_read_input_tokens", "cache_creation_input_tokens"
_ERROR_TYPES = {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}


class Messages(Api):
    name = "messages"
    path = "/v1/messages"
    prompt_fields = ("tools", "system", "messages")
    turns_field = "messages"

    def read_event(self, payload: Json) -> Event:
        index = count(payload, "index")
        match payload.get("type"):
            case "content_block_delta":
                delta = payload["delta"]
                plain = index == 0 and delta.get("type") == "text_delta"
                pieces = [
                    Piece(TEXT if plain else (index, key), value, delta, key)
                    for key, value in delta.items()
                    if key != "type" and value and isinstance(value, str)
                ]
                return Event(Kind.TOKENS, pieces)
            case "message_start":
                return Event(Kind.FRAME, [Piece(OPENING, "message ")])
            case "content_block_start":
                block = payload["content_block"]
                channel = OPENING if index == 0 and block.get("type") == "text" else (index, "start")
                mark = Piece(channel, f"{block.get('type')} {block.get('name')} ")
                return Event(Kind.TOKENS if block.get("name") else Kind.FRAME, [mark])
            case "content_block_stop":
                return Event(Kind.FRAME, [Piece((index, "stop"), "stop")])
            case "message_delta":
                self.check_answer({**(payload.get("delta") or {}), "usage": payload.get("usage")})
                return Event(Kind.FINISH, [Piece("finish", "finish")])
            case "message_stop":
                return Event(Kind.END)
        return Event(Kind.FRAME)

    def check_answer(self, payload: Json) -> None:
        # vLLM gives an aborted answer no stop reason at all.
        if payload.get("stop_reason") in (None, "abort", "error"):
            raise EngineError("the engine aborted the answer")
        # SGLang calls an abort `end_turn`. A real end takes at least one token.
        if payload["stop_reason"] == "end_turn" and count(payload.get("usage"), "output_tokens") == 0:
            raise EngineError("the engine aborted the answer")
        if payload.get("stop_sequence") == "recomputed":  # How vllm-ascend hands back a preempted request.
            raise EngineError("the engine preempted the request", 503)

    def find_usage(self, payload: Json) -> Json | None:
        return super().find_usage(payload["message"] if payload.get("type") == "message_start" else payload)

    def tier_holder(self, payload: Json) -> Json | None:
        return self.find_usage(payload)

    def read_usage(self, usage: Json) -> Usage:
        fresh, read, written = count(usage, "input_tokens"), count(usage, _READ), count(usage, _WRITTEN)
        prompt = None if fresh is None else fresh + (read or 0) + (written or 0)
        return Usage(prompt, read, written, count(usage, "output_tokens"))

    def write_usage(self, usage: Json, counts: Usage) -> None:
        if counts.prompt is not None:
            usage["input_tokens"] = counts.prompt - (counts.cached or 0) - (counts.written or 0)
        put(usage, {_READ: counts.cached, _WRITTEN: counts.written, "output_tokens": counts.output})

    def describe_models(self, models: dict[str, Json], one: str = "") -> Json:
        if one:
            return _model_info(one, models[one])
        return {
            "object": "list",
            "data": [_model_info(name, entry) for name, entry in models.items()],
            "has_more": False,
            "first_id": next(iter(models), None),
            "last_id": next(reversed(models), None),
        }

    def error_body(self, refusal: Refusal) -> bytes:
        usual = error_type(refusal.status) if refusal.status < 500 else "api_error"
        overflow = refusal.overflow
        message = refusal.message if overflow is None else _overflow_message(overflow)
        error = {"type": _ERROR_TYPES.get(refusal.status, usual), "message": message}
        return dumps({"type": "error", "error": error})

    def error_event(self, refusal: Refusal, position: int) -> bytes:
        return sse.frame(self.error_body(refusal), b"event: error\n")


def _overflow_message(overflow: Overflow) -> str:
    """Anthropic's own wording. Claude Code reads the figures in it to decide how much to drop."""
    tokens, limit, output = overflow
    if tokens is None or limit is None:
        return "prompt is too long" + (f": the maximum is {limit} tokens" if limit else "")
    if output is not None and tokens < limit:
        return (
            f"input length and `max_tokens` exceed context limit: {tokens} + {output} > {limit}, "
            "decrease input length or `max_tokens` and try again"
        )
    return f"prompt is too long: {tokens} tokens > {min(limit, tokens - 1)} maximum"


def _model_info(name: str, entry: Json) -> Json:
    """An engine's entry for a model, with the fields of Anthropic's API added."""
    created = min(count(entry, "created") or 0, 2**32)
    return entry | {
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "lifecycle": "active",
        "max_input_tokens": count(entry, "max_model_len"),
        "max_tokens": count(entry, "max_model_len"),
    }
