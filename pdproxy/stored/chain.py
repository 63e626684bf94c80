"""A conversation as a chain of stored responses: its records, and the input that they add up to. No I/O."""

import re
import secrets
from typing import Any

import msgspec
import xxhash

from pdproxy.apis.body import Body
from pdproxy.apis.errors import Refusal
from pdproxy.apis.events import Json
from pdproxy.apis.rawjson import dumps, loads
from pdproxy.stored.items import replayed
from pdproxy.stored.store import Found

RECORD_VERSION = 1
MAX_LENGTH = 1000
"""A response that would make a chain longer is stored with the whole conversation, and starts a new chain."""

_ID = re.compile(r"resp_([0-9a-f]{8})[0-9a-f]{40}")
_ECHOED_FIELDS = ("instructions", "tools")
"""Large fields that every response repeats from its request, and that seldom change between turns."""


def region_tag(region: str) -> str:
    return xxhash.xxh32_hexdigest(region.encode(errors="surrogatepass"))


def new_id(tag: str) -> str:
    """A response's id starts with the tag of the region that stores it."""
    return f"resp_{tag}{secrets.token_hex(20)}"


def tag_of(response_id: str) -> str | None:
    """None for text that pdproxy cannot have given out as an id."""
    found = _ID.fullmatch(response_id)
    return found[1] if found else None


class Record(msgspec.Struct):
    """What one response adds to its chain. This is a stored format: a new field needs a default."""

    version: int
    session: str
    model: bytes
    """The request's `model`, as JSON."""
    input: bytes
    """The request's own items, as JSON without the brackets, in the bytes that the client sent."""
    output: bytes
    """The response's items, in the same form."""
    response: bytes
    """The response's other fields, less those that are named in `unchanged`."""
    unchanged: list[str]
    """The fields whose values are those of the previous response."""


class _Versioned(msgspec.Struct):
    version: int


def _decode(raw: bytes) -> Record:
    if msgspec.msgpack.decode(raw, type=_Versioned).version > RECORD_VERSION:
        message = "This response was stored by a newer release of pdproxy. Try again shortly."
        raise Refusal(503, "store_unavailable", message)
    return msgspec.msgpack.decode(raw, type=Record)


def input_items(body: Body) -> bytes:
    """A request's own items. A plain string becomes the message that it stands for."""
    given = body.raw("input") or b"[]"
    if given.startswith(b'"'):
        return b'{"role":"user","content":%b}' % given
    if not given.startswith(b"["):
        raise Refusal(400, "invalid_type", "`input` must be a string or a list of items.", param="input")
    return given[1:-1].strip()


class Chain:
    """The responses so far, oldest first. A conversation's first request has an empty chain."""

    def __init__(self, found: Found | None = None) -> None:
        self.ids = found.ids if found else []
        self.records = [_decode(raw) for raw in found.records] if found else []
        self._continued, self._branch = (found.continued, found.branch) if found else (False, False)

    @property
    def branches(self) -> bool:
        """Whether the next turn would share the chain's session with another conversation.

        Many conversations may grow from one response, and they must not all be tied to one engine. Those
        that began at the same moment could not know of each other, so they separate at their second turn.
        """
        return self._continued or (self._branch and self.records[-1].session == self.records[-2].session)

    def full_input(self, new_items: bytes) -> bytes:
        """The `input` for the engine. It starts with the last turn's bytes, so routing sees the prefix."""
        return b"[%b]" % self._joined(new_items)

    def record(self, response: Json, session: str, model: bytes, new_items: bytes, *, alone: bool) -> bytes:
        """The record of the next response. If it is to stand `alone`, it holds the whole conversation."""
        fields = {key: dumps(value) for key, value in response.items()}
        output = fields.pop("output", b"[]")
        unchanged = [
            key for key in _ECHOED_FIELDS if not alone and key in fields and fields[key] == self._latest(key)
        ]
        return msgspec.msgpack.encode(
            Record(
                RECORD_VERSION,
                session,
                model,
                self._joined(new_items) if alone else new_items,
                output[1:-1] if output.startswith(b"[") else b"",
                Body(fields).without(unchanged).encode(),
                unchanged,
            )
        )

    def last_response(self) -> bytes:
        last = self.records[-1]
        restored = {key: self._latest(key) for key in last.unchanged}
        return Body.parse(last.response).edited({**restored, "output": b"[%b]" % last.output}).encode()

    def last_input(self) -> list[Json]:
        """All that the last response was generated from, in the form in which OpenAI lists input items."""
        parts = [part for record in self.records for part in (record.input, record.output)][:-1]
        items = [item for part in parts for item in loads(b"[%b]" % part) if isinstance(item, dict)]
        seen: set[str] = set()
        for position, item in enumerate(items):
            _fill_in(item)
            # Ids are the cursors of a listing, so each item needs one of its own.
            if not isinstance(given := item.get("id"), str) or given in seen:
                digest = xxhash.xxh3_128_hexdigest(f"{self.ids[0]}:{position}".encode())
                item["id"] = f"{'msg' if item['type'] == 'message' else 'item'}_{digest}"
            seen.add(item["id"])
        return items

    def _joined(self, new_items: bytes) -> bytes:
        earlier = (part for record in self.records for part in (record.input, replayed(record.output)))
        return b",".join(filter(None, (*earlier, new_items)))

    def _latest(self, key: str) -> bytes | None:
        """The value of one of the `_ECHOED_FIELDS` in the last response."""
        record = next((each for each in reversed(self.records) if key not in each.unchanged), None)
        return Body.parse(record.response).fields.get(key) if record else None


def _fill_in(item: dict[str, Any]) -> None:
    """Spell out what a request may leave out of an item."""
    item["type"] = item.get("type") or "message"
    item["status"] = item.get("status") or "completed"
    if item["type"] == "message" and isinstance(text := item.get("content"), str):
        if item.get("role") == "assistant":
            item["content"] = [{"type": "output_text", "text": text, "annotations": []}]
        else:
            item["content"] = [{"type": "input_text", "text": text}]
