"""The stand-in model: a token is four bytes, and the next word is a hash of every byte before it."""

import struct
from typing import NamedTuple
from zlib import crc32

TOKEN_BYTES = 4
# Each word is exactly one token, so a prompt followed by part of its answer continues that answer.
_SPELLINGS = (
    "ant ape arc ash bay bee bog cod cub dew doe eel elk elm emu fen fig fir fog fox gnu hay hen ice ivy jay "
    "koi log mud nut oak oat orb owl pea ram ray rye sap sea sky sun tar tea urn vat wax web yak yew 山 海"
)
_WORDS = [f" {word}".encode() for word in _SPELLINGS.split()]
_VOCABULARY = frozenset(_WORDS)


class Kv(NamedTuple):
    """All that the model remembers of its context, and all that moves from prefill to decode."""

    digest: int
    answered_tokens: int

    def corrupted(self) -> "Kv":
        return Kv(self.digest ^ 0x5EED_BAD5, self.answered_tokens)


def read(prompt: bytes) -> Kv:
    end = len(prompt)
    while end >= TOKEN_BYTES and prompt[end - TOKEN_BYTES : end] in _VOCABULARY:
        end -= TOKEN_BYTES
    return Kv(crc32(prompt), (len(prompt) - end) // TOKEN_BYTES)


def write(kv: Kv, tokens: int) -> tuple[str, Kv]:
    digest = kv.digest
    words = []
    for _ in range(tokens):
        word = _WORDS[digest % len(_WORDS)]
        words.append(word)
        digest = crc32(word, digest)
    return b"".join(words).decode(), Kv(digest, kv.answered_tokens + tokens)


def count_tokens(prompt: bytes) -> int:
    return -(-len(prompt) // TOKEN_BYTES)


def to_ids(prompt: bytes) -> list[int]:
    tokens = count_tokens(prompt)
    return list(struct.unpack(f"<{tokens}I", prompt.ljust(tokens * TOKEN_BYTES, b"\0")))


def from_ids(ids: list[int]) -> bytes:
    padded = struct.pack(f"<{len(ids)}I", *ids)
    return padded[: 1 - TOKEN_BYTES] + padded[1 - TOKEN_BYTES :].rstrip(b"\0")
