"""OpenAI's Responses."""

from collections.abc import Iterable

from pdproxy.apis import sse
from pdproxy.apis.base import Api, error_type
from pdproxy.apis.body import Body
from pdproxy.apis.errors import CONTEXT_LENGTH_EXCEEDED, Refusal, read_overflow
from pdproxy.apis.events import OPENING, TEXT, EngineError, Event, Json, Kind, Piece, Stamp
from pdproxy.apis.rawjson import dumps
from pdproxy.apis.usage import count

_NOT_SERVED = {
    # With the flag, this field has been replaced by the stored input before a request is checked.
    "previous_response_id": "`previous_response_id` works only if pdproxy runs with --store-responses. "
    "Without it, send the whole conversation in `input`.",
    "conversation": "`conversation` is not supported. Send the whole conversation in `input`, "
    "or use `previous_response_id` if pdproxy was started with --store-responses.",
    "background": "`background` is not supported, because the engines keep no state. Use `stream` instead.",
}


class Responses(Api):
    name = "responses"
    path = "/v1/responses"
    prompt_fields = ("tools", "instructions", "previous_input_messages", "input")
    limit_fields = ("max_output_tokens",)
    turns_field = "input"

    prompt_key, output_key = "input_tokens", "output_tokens"
    details_key, written_key = "input_tokens_details", "cache_write_tokens"

    def check(self, body: Body) -> None:
        for field, message in _NOT_SERVED.items():
            if body.raw(field) not in (None, b'""') and (field != "background" or body.flag(field)):
                raise Refusal(400, "unsupported", message, param=field)

    def read_event(self, payload: Json) -> Event:
        kind, index = str(payload.get("type")), count(payload, "output_index")
        if kind.endswith(".delta"):
            plain = kind == "response.output_text.delta" and not index and not payload.get("content_index")
            text = payload.get("delta")
            channel = TEXT if plain else (kind, index)
            return Event(
                Kind.TOKENS,
                [Piece(channel, text, payload, "delta")] if text and isinstance(text, str) else (),
            )
        if kind in ("response.completed", "response.incomplete", "response.failed"):
            self.check_answer(payload["response"])
            return Event(Kind.END)
        item = payload.get("item") or {}
        opening = not index and not kind.endswith(".done") and item.get("type", "message") == "message"
        return Event(
            Kind.FRAME, [Piece(OPENING if opening else (kind, index), f"{kind} {item.get('name')} ")]
        )

    def check_answer(self, payload: Json) -> None:
        if payload.get("status") in ("failed", "cancelled"):
            error = payload.get("error")
            if isinstance(error, dict) and read_overflow(message := str(error.get("message"))):
                raise EngineError(message, 400, {"error": error})
            raise EngineError(f"the response {payload['status']}: {payload.get('error')}")

    def stamps(self, payload: Json) -> Iterable[Stamp]:
        index = count(payload, "output_index")
        yield (("id", index), payload, "item_id")
        items = [(index, payload["item"])] if "item" in payload else []
        if response := payload.get("response"):
            yield ("id", response, "id")
            yield ("created", response, "created_at")
            items += enumerate(response.get("output") or ())
        for index, item in items:
            yield (("id", index), item, "id")
            yield (("call", index), item, "call_id")

    def mend(self, payload: Json, position: int) -> None:
        payload["sequence_number"] = position

    def find_usage(self, payload: Json) -> Json | None:
        return super().find_usage(payload.get("response") or payload)

    def tier_holder(self, payload: Json) -> Json | None:
        return payload.get("response") if "type" in payload else payload

    def error_event(self, refusal: Refusal, position: int) -> bytes:
        """Two events: the OpenAI SDK raises only on `error`, and Codex reads only `response.failed`."""
        kind = error_type(refusal.status)
        error = self.error_object(refusal) | ({} if refusal.overflow else {"code": kind})
        first: Json = {**error, "type": "error", "sequence_number": position, "error": error}
        response = {"object": "response", "status": "failed", "output": [], "error": _failure(refusal, error)}
        # Programs that look for `error` in a stream's last event find it here too.
        second: Json = {"type": "response.failed", "sequence_number": position + 1, "response": response}
        events: tuple[Json, Json] = (first, second | {"error": error})
        return b"".join(sse.frame(dumps(event), b"event: %b\n" % event["type"].encode()) for event in events)


def _failure(refusal: Refusal, error: Json) -> Json:
    """The `error` of a failed response. Its code tells Codex to compact, to wait, to retry or to stop."""
    message = error["message"]
    if refusal.overflow:
        return {"code": CONTEXT_LENGTH_EXCEEDED, "message": message}
    if refusal.is_overload and (wait_s := refusal.headers.get("Retry-After")):
        # A stream has no Retry-After header, and Codex takes the wait from these words.
        return {"code": "rate_limit_exceeded", "message": f"{message} Please try again in {wait_s}s."}
    retryable = refusal.is_overload or (
        refusal.status >= 500 and refusal.headers.get("X-Should-Retry") != "false"
    )
    return {"code": "server_error" if retryable else "invalid_prompt", "message": message}
