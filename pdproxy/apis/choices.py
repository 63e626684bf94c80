"""What OpenAI's chat and completions share: answers made of choices, and usage on request."""

from abc import abstractmethod
from collections.abc import Hashable, Iterable

from pdproxy.apis.base import Api, first_weights
from pdproxy.apis.body import Body, remembered
from pdproxy.apis.events import (
    FINISH,
    FRAME,
    OPENING,
    TOKENS,
    Aborted,
    EngineError,
    Event,
    Json,
    Piece,
    Stamp,
)
from pdproxy.apis.usage import count


class ChoicesApi(Api):
    has_choices = True

    @abstractmethod
    def pieces(self, choice: Json) -> list[Piece]: ...

    def needs_prompt_pass(self, body: Body) -> bool:
        return body.raw("prompt_logprobs") is not None or body.flag("use_beam_search")

    def with_usage(self, body: Body) -> Body | None:
        options = _options_for_usage(body)
        return body.edited({"stream_options": options}) if options else None

    def with_running_usage(self, body: Body) -> Body | None:
        options = _options_for_running_usage(body)
        return body.edited({"stream_options": options}) if options else None

    def read_event(self, payload: Json) -> Event:
        kind = FRAME
        pieces: list[Piece] = []
        for choice in payload.get("choices") or ():
            own = self.pieces(choice)
            if choice.get("finish_reason"):
                kind = FINISH
                reason = self._finish_reason(choice)
                own.append(Piece(("finish", count(choice, "index")), reason, choice, "finish_reason"))
            elif kind is FRAME and not (len(own) == 1 and own[0].channel == OPENING):
                kind = TOKENS  # With no piece, it is a token that ends inside a character.
            pieces += own
        return Event(kind, pieces)

    def check_answer(self, payload: Json) -> None:
        for choice in payload.get("choices") or ():
            self._finish_reason(choice)

    def stamps(self, payload: Json) -> Iterable[Stamp]:
        return ("id", payload, "id"), ("created", payload, "created")

    def is_aborted(self, payload: Json) -> bool:
        return any(choice.get("finish_reason") == "abort" for choice in payload.get("choices") or ())

    def weights(self, payload: Json) -> str | None:
        return first_weights(payload["metadata"]) if "metadata" in payload else None

    def _finish_reason(self, choice: Json) -> str:
        reason = choice.get("finish_reason")
        if reason == "error":
            raise EngineError("the engine ended the answer with finish reason error")
        if reason == "abort" and not self.is_for_trainers:
            raise Aborted("the engine ended the answer with finish reason abort")
        if reason and choice.get("stop_reason") == "recomputed":
            # This is how vllm-ascend hands back a request that it has preempted. The answer is not complete.
            raise EngineError("the engine preempted the request", 503)
        return str(reason)


@remembered("stream", "stream_options")
def _options_for_usage(body: Body) -> bytes | None:
    options = body.child("stream_options")
    if options.flag("include_usage") or not body.flag("stream"):
        return None
    return options.without(["continuous_usage_stats"]).edited({"include_usage": True}).encode()


@remembered("stream_options")
def _options_for_running_usage(body: Body) -> bytes | None:
    options = body.child("stream_options")
    if options.flag("continuous_usage_stats") or not options.flag("include_usage"):
        return None
    return options.edited({"continuous_usage_stats": True}).encode()


def text_piece(channel: Hashable, holder: Json, key: str) -> list[Piece]:
    text = holder.get(key)
    return [Piece(channel, text, holder, key)] if text and isinstance(text, str) else []
