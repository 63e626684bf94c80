"""JSON as the engines read it, at msgspec's speed.

The engines use Python's own parser, which takes lone surrogate escapes, NaN, Infinity, a BOM and UTF-16.
msgspec takes none of them, so every function here has a second path with the same result.
"""

import json
import secrets
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec
import stringzilla

MAX_FIELDS = 1024

# What msgspec refuses is replaced by a *mask*, a run of digits that no client can guess, and is put back in
# the parts after the split. Digits are valid both inside and outside a string, so masking needs no parser.
_NONCE = b"1%030d" % secrets.randbelow(10**30)
_MASKS = (
    (b"\\ud", b"\\b" + _NONCE + b"0"),
    (b"\\uD", b"\\b" + _NONCE + b"1"),
    (b"NaN", _NONCE + b"2"),
    (b"Infinity", _NONCE + b"3"),
)
_MAX_MASKS = 1_000_000
_SMALL_BYTES = 4 * MAX_FIELDS

_decode_any = msgspec.json.Decoder().decode
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_array = msgspec.json.Decoder(list[msgspec.Raw]).decode
_encode = msgspec.json.Encoder().encode


class _Key(str):
    """A key type of our own, so that msgspec calls back for each key and we can count them."""


class _FieldReader(threading.local):
    """Making a decoder costs more than using one, so each thread keeps its own."""

    def __init__(self) -> None:
        self._decode = msgspec.json.Decoder(dict[_Key, msgspec.Raw], dec_hook=self._count).decode

    def read(self, raw: bytes) -> Mapping[Any, msgspec.Raw]:
        """The keys may be of a subclass of str."""
        if len(raw) <= _SMALL_BYTES:
            return _decode_object(raw)
        self._fields = 0
        return self._decode(raw)

    def _count(self, _: type, key: str) -> _Key:
        self._fields += 1
        if self._fields > MAX_FIELDS:
            raise ValueError(f"it has more than {MAX_FIELDS} fields")
        return _Key(key)


_fields = _FieldReader().read


def loads(raw: bytes) -> Any:
    """Raises ValueError for what is not JSON."""
    try:
        try:
            return _decode_any(raw)
        except ValueError:
            return json.loads(raw, parse_constant=msgspec.Raw)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def dumps(value: Any) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return json.dumps(value, separators=(",", ":"), default=lambda raw: float(bytes(raw))).encode()


def split_object(raw: bytes) -> dict[str, bytes]:
    """An object's values, undecoded. Of a repeated key the last value counts, as in the engines."""
    try:
        try:
            return {str(key): bytes(value) for key, value in _fields(raw).items()}
        except (msgspec.DecodeError, UnicodeError):
            fields = _fields(_mask(_as_utf8(raw)))
            keys = (json.loads(_unmask(_encode(str(key)))) for key in fields)
            return {key: _unmask(bytes(value)) for key, value in zip(keys, fields.values(), strict=True)}
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def split_array(raw: bytes) -> list[bytes]:
    """An array's items, undecoded."""
    try:
        return [bytes(item) for item in _decode_array(raw)]
    except msgspec.DecodeError:
        return [_unmask(bytes(item)) for item in _decode_array(_mask(raw))]


def has_more_items(raw: bytes | None, limit: int) -> bool:
    """Whether it is an array of over `limit` items. Counting stops there, so a huge array costs no more."""
    if raw is None or len(raw) <= 2 * limit or not raw.startswith(b"["):
        return False
    try:
        _decode_leniently(_decoder_of_at_most(limit), raw)
    except msgspec.ValidationError:
        return True
    return False


def has_more_objects(raw: bytes | None, limit: int) -> bool:
    """The same for an array of objects, and for a limit that is too large to be spelled out as a type.

    Counting also stops at an item that is no object, and the array is then taken to be too long.
    """
    if not raw or len(raw) <= 3 * limit or not raw.startswith(b"[") or stringzilla.count(raw, b",") < limit:
        return False
    count = 0

    class Counted(msgspec.Struct, gc=False):
        def __post_init__(self) -> None:
            nonlocal count
            count += 1
            if count > limit:
                raise ValueError

    def decode(text: bytes) -> None:
        nonlocal count
        count = 0
        msgspec.json.decode(text, type=list[Counted])

    try:
        _decode_leniently(decode, raw)
    except msgspec.ValidationError:
        return True
    return False


def _decode_leniently(decode: Callable[[bytes], object], raw: bytes) -> None:
    try:
        decode(raw)
    except msgspec.ValidationError:
        raise
    except (msgspec.DecodeError, UnicodeError):
        decode(_mask(raw))


@cache
def _decoder_of_at_most(limit: int) -> Callable[[bytes], object]:
    places = [(f"item_{number}", msgspec.Raw, msgspec.Raw()) for number in range(limit)]
    array = msgspec.defstruct("Array", places, array_like=True, forbid_unknown_fields=True)
    return msgspec.json.Decoder(array).decode


def loads_except(raw: bytes, key: str) -> Any:
    """Like `loads`, but a long list of numbers under the top-level `key` stays encoded, ready for `dumps`.

    Decoding and encoding 56,000 token ids costs more than all the rest of a request.
    """
    opening = b'"%b":[' % key.encode()  # Inside a string the quotes would be escaped, so this is a real key.
    if len(raw) > _SMALL_BYTES and (at := raw.find(opening)) >= 0:
        start = at + len(opening) - 1
        if end := raw.find(b"]", start) + 1:
            with suppress(ValueError):
                value = _decode_any(b'%b"%b"%b' % (raw[:start], _NONCE, raw[end:]))
                if isinstance(value, dict) and value.get(key) == _NONCE.decode():
                    return value | {key: msgspec.Raw(memoryview(raw)[start:end])}
    return loads(raw)


def _as_utf8(raw: bytes) -> bytes:
    encoding = json.detect_encoding(raw)
    return (
        raw if encoding == "utf-8" else raw.decode(encoding, "surrogatepass").encode(errors="surrogatepass")
    )


def _mask(raw: bytes) -> bytes:
    if sum(raw.count(plain) for plain, _ in _MASKS) > _MAX_MASKS:
        raise ValueError("it is malformed, or has over a million surrogate escapes and non-finite numbers")
    for plain, mask in _MASKS:
        raw = raw.replace(plain, mask)
    return raw


def _unmask(raw: bytes) -> bytes:
    for plain, mask in _MASKS:
        raw = raw.replace(mask, plain)
    return raw
