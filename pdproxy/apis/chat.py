"""OpenAI's chat completions."""

from collections.abc import Iterable, Iterator

from pdproxy.apis.base import appended
from pdproxy.apis.body import Body
from pdproxy.apis.choices import ChoicesApi, text_piece
from pdproxy.apis.events import OPENING, TEXT, Json, Piece, Stamp
from pdproxy.apis.usage import count

_CHANNELS = {"role": OPENING, "content": TEXT}


class Chat(ChoicesApi):
    name = "chat"
    path = "/v1/chat/completions"
    prompt_fields = ("documents", "tools", "messages")
    limit_fields = ("max_completion_tokens", "max_tokens")
    turns_field = "messages"

    def needs_prompt_pass(self, body: Body) -> bool:
        return super().needs_prompt_pass(body) or body.flag("echo")

    def continued(self, body: Body, text: str) -> Body | None:
        messages = appended(body.raw("messages"), {"role": "assistant", "content": text})
        if (
            messages is None
            or body.flag("continue_final_message")
            or body.raw("add_generation_prompt") == b"false"
        ):
            return None
        return body.edited(
            {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
        )

    def pieces(self, choice: Json) -> list[Piece]:
        delta = choice.get("delta") or {}
        pieces = []
        for key, value in delta.items():
            if not value:
                continue
            if isinstance(value, str):
                pieces.append(Piece(_CHANNELS.get(key, key), value, delta, key))
            elif key == "tool_calls":
                pieces += _call_pieces(value)
            else:
                pieces.append(Piece(key, repr(value), delta, key))
        return pieces

    def stamps(self, payload: Json) -> Iterable[Stamp]:
        stamps = [*super().stamps(payload)]
        for choice in payload.get("choices") or ():
            for call in (choice.get("delta") or {}).get("tool_calls") or ():
                stamps.append((("call", count(call, "index")), call, "id"))
        return stamps


def _call_pieces(calls: list[Json]) -> Iterator[Piece]:
    for call in calls:
        index, function = count(call, "index"), call.get("function") or {}
        yield from text_piece((index, "id"), call, "id")
        yield from text_piece((index, "name"), function, "name")
        yield from text_piece((index, "arguments"), function, "arguments")
