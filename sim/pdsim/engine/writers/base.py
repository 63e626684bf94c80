"""What the writers of all APIs share."""

import json
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import orjson
from aiohttp import web

from pdsim.engine.calls import Call, Choice
from pdsim.engine.prompts import Json
from pdsim.engine.settings import Settings

DONE = b"data: [DONE]\n\n"
LOGPROB = -0.25


def dumps(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except TypeError:  # an echoed lone surrogate or huge integer
        return json.dumps(value, separators=(",", ":")).encode()


def json_response(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=dumps(value), status=status, content_type="application/json")


def data_event(value: Json) -> bytes:
    return b"data: %b\n\n" % dumps(value)


def named_event(kind: str, **fields: Any) -> bytes:
    return b"event: %b\n%b" % (kind.encode(), data_event({"type": kind, **fields}))


def nulls(*names: str) -> Json:
    return dict.fromkeys(names)


class Writer(ABC):
    # Constant fields that an engine adds, by the place where they go.
    extras: ClassVar[dict[str, Json]] = {}

    def __init__(self, call: Call, settings: Settings) -> None:
        self.call = call
        self.settings = settings
        self.first = call.choices[0]
        self.model = call.body.get("model") or settings.model
        self.created = int(time.time())

    @abstractmethod
    def whole(self) -> Any:
        """The unstreamed answer."""

    def opening(self) -> bytes:
        return b""

    def thought(self, choice: Choice, reasoning: str) -> bytes:
        """The events for new reasoning, all of which comes before the text."""
        return b""

    @abstractmethod
    def delta(self, choice: Choice, text: str) -> bytes:
        """The events for new text. `choice.finish` is set on the last call."""

    @abstractmethod
    def closing(self) -> bytes: ...

    def error(self, body: Json) -> bytes:
        return b"data: %b\n\n%b" % (json.dumps(body).encode(), DONE)

    def extra(self, place: str) -> Json:
        return self.extras.get(place, {})
