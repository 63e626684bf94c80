"""Compressed request bodies."""

import zlib
from collections.abc import Callable, Iterator

import zstandard

from pdproxy.apis.errors import Refusal

_PIECE_BYTES = 512 * 1024


def _zstd(raw: bytes) -> Iterator[bytes]:
    reader = zstandard.ZstdDecompressor().stream_reader(raw, read_across_frames=True)
    return iter(lambda: reader.read(_PIECE_BYTES), b"")


def _zlib(raw: bytes, window_bits: int) -> Iterator[bytes]:
    """The input is fed in pieces too, since zlib copies whatever it has not used yet."""
    inflater = zlib.decompressobj(window_bits)
    for start in range(0, len(raw), _PIECE_BYTES):
        rest = raw[start : start + _PIECE_BYTES]
        while rest and not inflater.eof:
            yield inflater.decompress(rest, _PIECE_BYTES)
            rest = inflater.unconsumed_tail
    yield inflater.flush()
    if not inflater.eof:
        raise EOFError


def _deflate(raw: bytes) -> Iterator[bytes]:
    has_header = raw[:1] and raw[0] & 0xF == zlib.DEFLATED  # Some clients leave it out.
    return _zlib(raw, zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)


_DECODERS: dict[str, Callable[[bytes], Iterator[bytes]]] = {
    "gzip": lambda raw: _zlib(raw, 16 + zlib.MAX_WBITS),
    "deflate": _deflate,
    "zstd": _zstd,
    "identity": lambda raw: iter([raw]),
}


def check(encoding: str) -> None:
    """Raises a Refusal for a Content-Encoding that cannot be read."""
    if encoding.lower() not in _DECODERS:
        message = f"Content-Encoding {encoding[:40]!a} is not supported. Use gzip, deflate, zstd, or none."
        raise Refusal(
            415, "unsupported_encoding", message, headers={"Accept-Encoding": "gzip, deflate, zstd"}
        )


def decompress(raw: bytes, encoding: str) -> Iterator[bytes]:
    """The body in pieces of at most half a megabyte."""
    try:
        yield from _DECODERS[encoding.lower()](raw)
    except (zlib.error, zstandard.ZstdError, EOFError):
        raise Refusal(400, "invalid_http", f"The body is not valid {encoding.lower()}.") from None
