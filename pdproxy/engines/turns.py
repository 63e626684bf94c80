"""Cutting a conversation between turns, for an engine that gives no token ids.

The first turns are a useful slice only if the chat template renders them just as it does inside the whole
conversation. Two things break that:

- Reasoning templates (Qwen3, GLM, DeepSeek) keep the assistant's reasoning only after the last message that
  a person wrote. A slice that ends in a tool result keeps reasoning which a later message would remove.
- Engines and templates may move every system message to the top.

So a slice ends with a person's message, or with a tool result that no person's message follows. No system
message may come after it.
"""

from enum import Enum, auto
from itertools import accumulate

from pdproxy.apis import Api
from pdproxy.apis.body import Body
from pdproxy.apis.rawjson import split_array


class _Speaker(Enum):
    SYSTEM = auto()
    PERSON = auto()
    TOOL = auto()
    ASSISTANT = auto()


def has_turns(api: Api, body: Body) -> bool:
    return (body.raw(api.turns_field or "") or b"").startswith(b"[")


def prompt_bytes(api: Api, body: Body) -> int:
    return sum(len(body.raw(field) or b"") for field in api.prompt_fields)


def first_turns(api: Api, body: Body, share: float) -> Body | None:
    """The request cut at the first safe place at or after `share` of its prompt. None if there is none."""
    if api.turns_field is None or not has_turns(api, body):
        return None
    raw, whole = body.fields[api.turns_field], prompt_bytes(api, body)
    wanted_bytes = share * whole - (whole - len(raw))
    turns = split_array(raw)
    sizes = list(accumulate(len(turn) + 1 for turn in turns))
    for last in _safe_ends([_speaker(turn) for turn in turns]):
        if sizes[last] >= wanted_bytes:
            return body.edited({api.turns_field: b"[%b]" % b",".join(turns[: last + 1])})
    return None


def _safe_ends(speakers: list[_Speaker]) -> list[int]:
    """The positions of the turns with which a slice may end."""
    last = {speaker: position for position, speaker in enumerate(speakers)}
    last_person = last.get(_Speaker.PERSON, -1)
    return [
        position
        for position in range(last.get(_Speaker.SYSTEM, -1) + 1, len(speakers) - 1)
        # Templates join neighbouring results and messages into one turn, which must not be cut.
        if speakers[position + 1] is _Speaker.ASSISTANT
        and (
            speakers[position] is _Speaker.PERSON
            or (speakers[position] is _Speaker.TOOL and position > last_person)
        )
    ]


def _speaker(raw: bytes) -> _Speaker:
    """Reads a message of chat or Messages, or an input item of Responses."""
    turn = _object(raw)
    role = turn.text("role")
    if role in ("system", "developer"):
        return _Speaker.SYSTEM
    if role == "user":
        return _Speaker.TOOL if _holds_only_results(turn.raw("content") or b"") else _Speaker.PERSON
    if role in ("tool", "function") or (turn.text("type") or "").endswith("_output"):
        return _Speaker.TOOL
    return _Speaker.ASSISTANT


def _holds_only_results(content: bytes) -> bool:
    if content.startswith(b"["):
        return all(_object(block).text("type") == "tool_result" for block in split_array(content))
    return content.startswith(b'"<tool_response>')  # Qwen's templates read this as a tool's turn.


def _object(raw: bytes) -> Body:
    return Body.parse(raw) if raw.startswith(b"{") else Body({})
