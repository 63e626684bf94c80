"""The sign of life on a quiet stream, in a form that the API's clients see and its SDK accepts."""

import secrets
from collections.abc import Callable

from pdproxy.apis import sse
from pdproxy.apis.base import Api
from pdproxy.apis.events import Json
from pdproxy.apis.rawjson import dumps, loads

_CREATED = "response.created"


class KeepAlive:
    """A comment, which every reader of server-sent events skips. Chat and completions have no idle event."""

    def event(self) -> bytes:
        return b": keep-alive\n\n"

    def fit(self, events: bytes) -> bytes:
        """Is given all that the stream sends from its first sign of life on, and returns what goes out."""
        return events


class _Ping(KeepAlive):
    def event(self) -> bytes:
        return _frame({"type": "ping"})


class _ForResponses(KeepAlive):
    """Codex does not count a comment as life, and OpenAI's SDK takes no event before `response.created`.

    So if no engine has opened the response yet, the proxy does. The engine's events then get that
    response's id, and are numbered so as to leave room for the proxy's.
    """

    def __init__(self, sent: int, opening: Json | None) -> None:
        self._number = sent
        self._opening = opening

    def event(self) -> bytes:
        return _frame(self._opening if self._opening and not self._number else {"type": "keepalive"})

    def fit(self, events: bytes) -> bytes:
        return b"".join(map(self._fit, sse.Splitter().feed(events)))

    def _fit(self, event: bytes) -> bytes:
        fields, data = sse.parse(event)
        if data is None or data == b"[DONE]":
            return event
        payload = loads(data)
        if self._opening is not None and self._number:
            if payload.get("type") == _CREATED:
                return b""
            if isinstance(response := payload.get("response"), dict):
                response["id"] = self._opening["response"]["id"]
        payload["sequence_number"] = self._number
        self._number += 1
        return sse.frame(dumps(payload), fields)


def keep_alive_for(api: Api, model: str, sent: int, unix_s: float, edit: Callable[[Json], bool]) -> KeepAlive:
    """For a stream that has had `sent` events. `edit` changes the proxy's event as it does an engine's."""
    if api.name != "responses":
        return _Ping() if api.name == "messages" else KeepAlive()
    if sent:
        return _ForResponses(sent, None)
    response = {
        "id": f"resp_{secrets.token_hex(16)}",
        "object": "response",
        "created_at": int(unix_s),
        "model": model,
        "status": "in_progress",
        "output": [],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }
    opening = {"type": _CREATED, "response": response}
    edit(opening)
    return _ForResponses(0, opening)


def _frame(payload: Json) -> bytes:
    return sse.frame(dumps(payload), b"event: %b\n" % payload["type"].encode())
