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

    def with_usage(self, body: Body, *, running: bool = False) -> tuple[Body, bool, bool]:
        options, adds_final, adds_running = _options_for_usage(body, running)
        body = body.edited({"stream_options": options}) if adds_final or adds_running else body
        return body, adds_final, adds_running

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


@remembered("stream_options")
def _options_for_usage(body: Body, running: bool) -> tuple[bytes, bool, bool]:
    options = body.child("stream_options")
    if adds_final := not options.flag("include_usage"):
        options = options.without(["continuous_usage_stats"]).edited({"include_usage": True})
    if adds_running := running and not options.flag("continuous_usage_stats"):
        options = options.edited({"continuous_usage_stats": True})
    return options.encode(), adds_final, adds_running


def text_piece(channel: Hashable, holder: Json, key: str) -> list[Piece]:
    text = holder.get(key)
    return [Piece(channel, text, holder, key)] if text and isinstance(text, str) else []
