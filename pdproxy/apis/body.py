"""A request body whose large values are never decoded."""

from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any, Final

from msgspec import Struct

from pdproxy.apis.errors import Refusal
from pdproxy.apis.rawjson import dumps, loads, split_object

REMOVE: Final = object()
"""In `Edits`: drop this field."""

Edits = Mapping[str, Any]
"""New values by field. Bytes stand for JSON that is already encoded."""

HUGE_BYTES = 4 * 1024 * 1024
"""Each pass over a larger body takes milliseconds, so it is made in a thread, and tokens flow in between."""

_MAX_DECODED_BYTES = 64 * 1024
_REMEMBERED_BYTES = 128
"""Short values, such as the model or the stream's options, are read often and repeat, so are decoded once."""
_TRUE_WORDS = frozenset({"1", "on", "t", "true", "y", "yes"})


class _Keys(dict[str, bytes]):
    """Each key as JSON, with the punctuation round it. The usual ones are encoded once."""

    def __missing__(self, key: str) -> bytes:
        encoded = b",%b:" % dumps(key)
        if len(self) < 512 and len(key) < 64:
            self[key] = encoded
        return encoded


_ENCODED_KEYS = _Keys()


class Body(Struct, frozen=True, eq=False, gc=False):
    """A JSON object as its raw top-level values, in the client's order. It is never changed in place."""

    fields: dict[str, bytes]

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

    def raw(self, key: str) -> bytes | None:
        """A field's JSON; None when it is absent or null."""
        return self.fields[key] if key in self.fields and self.fields[key] != b"null" else None

    def get(self, key: str) -> Any:
        """A small field's value. A large or unreadable one is the engine's to judge, and reads as None."""
        if key not in self.fields or (size := len(raw := self.fields[key])) > _MAX_DECODED_BYTES:
            return None
        try:
            return _scalar(raw) if size <= _REMEMBERED_BYTES and raw[:1] not in b"[{" else loads(raw)
        except ValueError:
            return None

    def text(self, key: str) -> str | None:
        value = self.get(key)
        return value if isinstance(value, str) else None

    def flag(self, key: str) -> bool:
        """The engines also take 1 and "true" for true."""
        if key not in self.fields or self.fields[key] == b"true":
            return key in self.fields
        value = self.get(key)
        return value.lower() in _TRUE_WORDS if isinstance(value, str) else value == 1

    def integer(self, key: str) -> int | None:
        """The engines also take 2.0 and "2" for 2."""
        value = self.get(key) if key in self.fields else None
        if value is None or isinstance(value, int):
            return value
        try:
            number = float(value)
        except (TypeError, ValueError):
            return None
        return int(number) if number.is_integer() else None

    def child(self, key: str) -> "Body":
        """A field that holds an object; empty when it holds anything else."""
        if key not in self.fields or (raw := self.fields[key])[:1] != b"{":
            return EMPTY
        return _small_object(raw) if len(raw) <= _REMEMBERED_BYTES else Body.parse(raw)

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
_scalar = lru_cache(1024)(loads)
_small_object = lru_cache(256)(Body.parse)
