"""The items of a stored response: their ids, references to them, and which of them are replayed. No I/O.

An item's id holds its response's id, so a reference to it needs no index of its own.
"""

import re
from collections import Counter
from itertools import islice
from typing import NamedTuple

from pdproxy.apis.body import Body
from pdproxy.apis.errors import Refusal
from pdproxy.apis.events import Json
from pdproxy.apis.rawjson import split_array

MAX_REFERENCES = 4096

_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{48})[0-9a-f]{4,}")
# Inside a JSON string every quote is escaped, so these match structure only.
_ID_FIELD, _TYPE_FIELD = rb'\s*"id"\s*:\s*"([^"\\]{0,200})"\s*', rb'\s*"type"\s*:\s*"item_reference"\s*'
_REFERENCE = re.compile(rb"\{(?:%b,%b|%b,%b)\}" % (_TYPE_FIELD, _ID_FIELD, _ID_FIELD, _TYPE_FIELD))
_RUN_BY_ENGINE = (
    "mcp_call",
    "mcp_list_tools",
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
)
"""Engines put these in their output, but refuse them as input."""


class ItemNamer:
    """Gives one response's items their ids. They are numbered by kind, since an engine's stream may leave
    out an empty item that its last event has."""

    def __init__(self, response_id: str) -> None:
        self._stem = response_id.removeprefix("resp_")
        self._streamed: dict[int, str] = {}
        self._streamed_kinds: Counter[str] = Counter()

    def name_event(self, payload: Json) -> bool:
        """True if the event has changed."""
        if not isinstance(index := payload.get("output_index"), int):
            return False
        if isinstance(item := payload.get("item"), dict):
            if index not in self._streamed:
                self._streamed[index] = self._next_id(item, self._streamed_kinds)
            item["id"] = self._streamed[index]
        if "item_id" in payload and index in self._streamed:
            payload["item_id"] = self._streamed[index]
        return index in self._streamed

    def name_output(self, response: Json) -> None:
        """A response that has no output yet starts an attempt, whose items are numbered from the start."""
        if not response.get("output"):
            self._streamed.clear()
            self._streamed_kinds.clear()
        kinds: Counter[str] = Counter()
        for item in response.get("output") or ():
            if isinstance(item, dict):
                item["id"] = self._next_id(item, kinds)

    def _next_id(self, item: Json, kinds: Counter[str]) -> str:
        prefix = _PREFIXES.get(str(item.get("type")), "item")
        kinds[prefix] += 1
        return f"{prefix}_{self._stem}{kinds[prefix]:04x}"


class Reference(NamedTuple):
    item_id: str
    start: int
    end: int

    @property
    def response_id(self) -> str:
        found = _ITEM_ID.fullmatch(self.item_id)
        return f"resp_{found[1]}" if found else ""


def references(items: bytes) -> list[Reference]:
    if b'"item_reference"' not in items:
        return []
    matches = islice(_REFERENCE.finditer(items), MAX_REFERENCES + 1)
    found = [
        Reference((each[1] or each[2] or b"").decode(errors="replace"), *each.span()) for each in matches
    ]
    if len(found) > MAX_REFERENCES:
        message = f"`input` may hold at most {MAX_REFERENCES:,} items of type item_reference."
        raise Refusal(400, "too_many_items", message, param="input")
    return found


def by_id(output: bytes) -> dict[str, bytes]:
    """A record's output items, as an engine takes them. One that is not replayed is empty."""
    return {Body.parse(item).text("id") or "": replayed(item) for item in _objects(output)}


def with_items(items: bytes, found: list[Reference], stored: dict[str, bytes]) -> bytes:
    """A request's items, with each reference replaced by the item that it stands for."""
    parts: list[bytes] = []
    start = 0
    for reference in found:
        parts += items[start : reference.start].strip(b", \t\r\n"), stored[reference.item_id]
        start = reference.end
    return b",".join(filter(None, [*parts, items[start:].strip(b", \t\r\n")]))


def replayed(output: bytes) -> bytes:
    """Those of a response's items that an engine takes as input."""
    if not any(kind.encode() in output for kind in _RUN_BY_ENGINE):
        return output
    return b",".join(item for item in _objects(output) if Body.parse(item).text("type") not in _RUN_BY_ENGINE)


def _objects(items: bytes) -> list[bytes]:
    return [item for item in split_array(b"[%b]" % items) if item.startswith(b"{")]
