"""The stand-in model: a token is four bytes, and the next word is a hash of every byte before it."""

import struct
from collections.abc import Mapping
from typing import NamedTuple
from zlib import crc32

TOKEN_BYTES = 4
# Each word is exactly one token, so a prompt followed by part of its answer continues that answer.
_SPELLINGS = (
    "ant ape arc ash bay bee bog cod cub dew doe eel elk elm emu fen fig fir fog fox gnu hay hen ice ivy jay "
    "koi log mud nut oak oat orb owl pea ram ray rye sap sea sky sun tar tea urn vat wax web yak yew 山 海"
)
_WORDS = [f" {word}".encode() for word in _SPELLINGS.split()]
THINK_START, THINK_END, SPECIAL = "<th>", "</t>", "<sp>"
_VOCABULARY = frozenset([*_WORDS, *(marker.encode() for marker in (THINK_START, THINK_END, SPECIAL))])


class Kv(NamedTuple):
    """All that the model remembers of its context, and all that moves from prefill to decode."""

    digest: int
    answered_tokens: int

    def corrupted(self) -> "Kv":
        return Kv(self.digest ^ 0x5EED_BAD5, self.answered_tokens)


def answer_in(prompt: bytes) -> bytes:
    """The end of the prompt that is made of the model's own tokens, as after a partial answer."""
    end = len(prompt)
    while end >= TOKEN_BYTES and prompt[end - TOKEN_BYTES : end] in _VOCABULARY:
        end -= TOKEN_BYTES
    return prompt[end:]


def _seed(weights: str) -> int:
    return 0 if weights == "default" else crc32(weights.encode())


def read(prompt: bytes, weights: str = "default") -> Kv:
    return Kv(crc32(prompt, _seed(weights)), len(answer_in(prompt)) // TOKEN_BYTES)


def markers(reasoning_tokens: int, special_token_at: int) -> dict[int, bytes]:
    """The tokens that are not words, by their position in the answer."""
    think = {0: THINK_START, reasoning_tokens + 1: THINK_END} if reasoning_tokens else {}
    special = {special_token_at - 1: SPECIAL} if special_token_at else {}
    return {position: marker.encode() for position, marker in (think | special).items()}


def write(kv: Kv, tokens: int, markers: Mapping[int, bytes] = {}, weights: str = "default") -> tuple[str, Kv]:
    digest, seed = kv.digest, _seed(weights)
    words = []
    for position in range(kv.answered_tokens, kv.answered_tokens + tokens):
        word = markers.get(position) or _WORDS[(digest + seed) % len(_WORDS)]
        words.append(word)
        digest = crc32(word, digest)
    return b"".join(words).decode(), Kv(digest, kv.answered_tokens + tokens)


def count_tokens(prompt: bytes) -> int:
    return -(-len(prompt) // TOKEN_BYTES)


def to_ids(prompt: bytes) -> list[int]:
    """The padding goes before a partial answer, so that its words keep the ids that the model gave them."""
    tokens, answer = count_tokens(prompt), answer_in(prompt)
    question = prompt.removesuffix(answer).ljust(tokens * TOKEN_BYTES - len(answer), b"\0")
    return list(struct.unpack(f"<{tokens}I", question + answer))


def from_ids(ids: list[int]) -> bytes:
    padded = struct.pack(f"<{len(ids)}I", *ids)
    answer = answer_in(padded)
    question = padded.removesuffix(answer)
    return question[: 1 - TOKEN_BYTES] + question[1 - TOKEN_BYTES :].rstrip(b"\0") + answer
