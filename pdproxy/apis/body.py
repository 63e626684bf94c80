"""A request body whose large values are never decoded."""

from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, Final, TypeVar

from pdproxy.apis.errors import Refusal
from pdproxy.apis.rawjson import dumps, loads, split_object

REMOVE: Final = object()
"""In `Edits`: drop this field."""

T = TypeVar("T")
Edits = Mapping[str, Any]
"""New values by field. Bytes stand for JSON that is already encoded."""
NO_EDITS: Edits = {}

HUGE_BYTES = 4 * 1024 * 1024
"""Each pass over a larger body takes milliseconds, so it is made in a thread, and tokens flow in between."""

MAX_DECODED_BYTES = 64 * 1024
_LONGEST_INTEGER = 19
_REMEMBERED_BYTES = 256
_TRUE_WORDS = frozenset({"1", "on", "t", "true", "y", "yes"})


def _text(raw: bytes) -> str | None:
    with suppress(ValueError):
        return loads(raw) if raw.startswith(b'"') and len(raw) <= MAX_DECODED_BYTES else None
    return None


_recalled_text = lru_cache(256)(_text)
"""Several steps ask for a request's model, and most requests name the same few."""


class _Keys(dict[str, bytes]):
    """Each key as JSON, with the punctuation round it. The usual ones are encoded once."""

    def __missing__(self, key: str) -> bytes:
        encoded = b",%b:" % dumps(key)
        if len(self) < 512 and len(key) < 64:
            self[key] = encoded
        return encoded


_ENCODED_KEYS = _Keys()


class Body:
    """A JSON object as its raw top-level values, in the client's order. It is never changed in place."""

    __slots__ = ("fields", "raw")

    def __init__(self, fields: dict[str, bytes]) -> None:
        self.fields: Final = fields
        if b"null" in fields.values():
            fields = {key: raw for key, raw in fields.items() if raw != b"null"}
        self.raw: Final[Callable[[str], bytes | None]] = fields.get
        """Gives a field's JSON; None when it is absent or null."""

    def __repr__(self) -> str:
        return f"<body of {self.size_bytes} bytes>"  # The fields hold prompts.

    @classmethod
    def parse(cls, raw: bytes) -> "Body":
        try:
            return cls(split_object(raw))
        except ValueError as error:
            raise Refusal(400, "invalid_json", f"The body must be a JSON object: {error}.") from None

    @property
    def size_bytes(self) -> int:
        return sum(map(len, self.fields.values()))

    def get(self, key: str) -> Any:
        """A small field's value. A large or unreadable one is the engine's to judge, and reads as None."""
        if (raw := self.raw(key)) is None or len(raw) > MAX_DECODED_BYTES:
            return None
        try:
            return loads(raw)
        except ValueError:
            return None

    def text(self, key: str) -> str | None:
        if (raw := self.raw(key)) is None:
            return None
        return _recalled_text(raw) if len(raw) <= _REMEMBERED_BYTES else _text(raw)

    def flag(self, key: str) -> bool:
        """The engines also take 1 and "true" for true."""
        if (raw := self.raw(key)) is None or raw == b"true":
            return raw is not None
        value = self.get(key)
        return value.lower() in _TRUE_WORDS if isinstance(value, str) else value == 1

    def integer(self, key: str) -> int | None:
        """The engines also take 2.0 and "2" for 2."""
        if (raw := self.raw(key)) is None:
            return None
        value = int(raw) if len(raw) < _LONGEST_INTEGER and raw.isdigit() else self.get(key)
        if value is None or isinstance(value, int):
            return value
        try:
            number = float(value)
        except (TypeError, ValueError):
            return None
        return int(number) if number.is_integer() else None

    def child(self, key: str) -> "Body":
        """A field that holds an object; empty when it holds anything else."""
        raw = self.raw(key)
        return Body.parse(raw) if raw and raw.startswith(b"{") else EMPTY

    def edited(self, edits: Edits) -> "Body":
        fields = self.fields.copy()
        for key, value in edits.items():
            if value is REMOVE:
                fields.pop(key, None)
            else:
                fields[key] = value if isinstance(value, bytes) else dumps(value)
        return Body(fields)

    def without(self, keys: Collection[str]) -> "Body":
        if self.fields.keys().isdisjoint(keys):
            return self
        return self.edited(dict.fromkeys(keys, REMOVE))

    def encode(self) -> bytes:
        return b"".join(self.parts())

    def parts(self) -> list[bytes]:
        """Its JSON in pieces, among which the large values are not copied."""
        if not (fields := self.fields):
            return [b"{}"]
        parts = [b"}"] * (2 * len(fields) + 1)  # Keys and values take every place but the last.
        parts[:-1:2] = map(_ENCODED_KEYS.__getitem__, fields)
        parts[1::2] = fields.values()
        parts[0] = b"{" + parts[0][1:]  # In place of the first comma.
        return parts


EMPTY = Body({})


def remembered(*keys: str) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """For a function of a body's short fields, whose values most requests repeat. It is shown only those."""

    def decorate(work: Callable[..., T]) -> Callable[..., T]:
        def on_values(values: tuple[bytes | None, ...], *more: Hashable) -> T:
            return work(Body({key: raw for key, raw in zip(keys, values, strict=True) if raw}), *more)

        recall = lru_cache(256)(on_values)

        def on_body(body: Body, *more: Hashable) -> T:
            values = tuple(map(body.fields.get, keys))
            is_short = sum(map(len, filter(None, values))) <= _REMEMBERED_BYTES
            return recall(values, *more) if is_short else on_values(values, *more)

        return on_body

    return decorate
