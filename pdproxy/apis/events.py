"""What a stream's events mean, in terms that hold for every API."""

from collections.abc import Hashable, Sequence
from enum import Enum, auto
from typing import Any

from msgspec import Struct

from pdproxy.apis.errors import read_overflow

Json = dict[str, Any]

TEXT = "text"
"""The channel of the answer's plain text."""
OPENING = "opening"
"""The channel of the events that come before that text in every answer."""


class Kind(Enum):
    FRAME = auto()
    """Carries no token and proves nothing: a role chunk, a block's start or end, usage."""
    TOKENS = auto()
    FINISH = auto()
    """Says why the answer ended; it may carry the last tokens."""
    END = auto()


FRAME, TOKENS, FINISH, END = Kind
"""Python 3.11 reads a global much faster than an enum's member."""


class Piece(Struct, gc=False):
    """A part of the answer. The pieces of one channel add up to one text, however the events are cut."""

    channel: Hashable
    text: str
    holder: Json | None = None
    """Where the text stands in the event. None for a mark: a fact about the event as a whole."""
    key: str = ""


class Event(Struct, gc=False):
    kind: Kind
    pieces: Sequence[Piece] = ()


Stamp = tuple[Hashable, Json, str]
"""A value that an engine makes up anew for each run, such as an id. A resumed stream must keep the first.
The tuple has a name for the value, the object of the event that holds it, and its key there."""


class EngineError(Exception):
    """An answer that began with status 200 and then failed."""

    def __init__(self, message: str, status: int = 500, payload: Json | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.payload = payload
        """The engine's own error object, if it sent one."""


class Aborted(EngineError):
    """Somebody told the engine to end the answer."""


def raise_if_error(payload: Json) -> None:
    """Raise for the error objects of vLLM, SGLang and Anthropic's API."""
    error = payload.get("error")
    if not error and payload.get("object") != "error" and payload.get("type") != "error":
        return
    details = error if isinstance(error, dict) else payload
    status, message = details.get("code"), str(details.get("message", error))
    if read_overflow(message):
        status = 400  # Whatever the engine calls it, sending the same prompt again cannot help.
    elif type(status) is not int or not 400 <= status < 600:
        status = 400 if details.get("type") == "invalid_request_error" else 500
    raise EngineError(message, status, payload)
