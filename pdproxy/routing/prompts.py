"""A prompt's size in tokens and its chained fingerprints, both without a tokenizer."""

from bisect import bisect_right
from collections import OrderedDict
from dataclasses import dataclass
from itertools import pairwise

from msgspec import Struct
from xxhash import xxh3_64

FINGERPRINT_BYTES = 8
_CLOSING_BYTES = 8  # the next turn continues where this one closes its brackets
_BYTES_PER_TOKEN = 4.0
_TOKENS_PER_MEDIA = 1000.0
_MEMORY_TOKENS = 1_000_000  # calibration follows about this much recent text
_MAX_MODELS = 1024
_MOST_BYTES_PER_TOKEN = 32
"""Escaped Cyrillic takes about 18. Beyond this, the engine cannot have read most of the bytes as text."""
_DENSE_BYTES_PER_TOKEN = 3


def _block_offsets() -> list[int]:
    offsets = [0]
    while (end := offsets[-1]) < 2**32:
        offsets.append(end + max(256, min(end // 8, 4096), end // 64))
    return offsets


OFFSETS = _block_offsets()
"""Where each block starts, in bytes. Blocks grow, so short prompts match finely and long ones cheaply.

Replicas compare chains, so these offsets and the hash are a stored format.
"""
_BLOCKS = [slice(start, end) for start, end in pairwise(OFFSETS)]


class Prompt(Struct, frozen=True, gc=False):
    tokens: int
    chain: bytes = b""
    """A fingerprint for each whole block, of everything up to that block's end."""
    size_bytes: int = 0
    model: str = ""
    media: int = 0
    exact: bool = False

    @property
    def cautious_tokens(self) -> int:
        """For deadlines and health: an estimate that no earlier prompt can have talked down."""
        return self.tokens if self.exact else max(self.tokens, self.size_bytes // _DENSE_BYTES_PER_TOKEN)

    def tokens_in(self, blocks: int) -> int:
        """The estimated length of the first `blocks` blocks."""
        return self.tokens * OFFSETS[blocks] // self.size_bytes if blocks else 0

    def chain_of(self, tokens: int) -> bytes:
        """The chain of the first `tokens` estimated tokens."""
        blocks = bisect_right(OFFSETS, self.size_bytes * tokens // max(1, self.tokens)) - 1
        return self.chain[: blocks * FINGERPRINT_BYTES]


def fingerprints(scope: bytes, text: bytes) -> bytes:
    """The chain of `text`. Chains of different scopes share nothing."""
    state = xxh3_64(scope)
    view, chain = memoryview(text), []
    for block in _BLOCKS[: bisect_right(OFFSETS, len(text) - _CLOSING_BYTES, 1) - 1]:
        state.update(view[block])
        chain.append(state.digest())
    return b"".join(chain)


@dataclass(slots=True)
class _Calibration:
    """One model's recent text, as sums that start from a small prior."""

    size_bytes: float = 256 * _BYTES_PER_TOKEN
    tokens: float = 256.0
    tokens_per_media: float = _TOKENS_PER_MEDIA

    def text_tokens(self, size_bytes: int) -> float:
        return size_bytes * self.tokens / self.size_bytes


_UNCALIBRATED = _Calibration()


class Estimator:
    """Reads one tenant's prompts, and learns each model's bytes per token from what the engines report."""

    def __init__(self) -> None:
        self._models: OrderedDict[str, _Calibration] = OrderedDict()

    def read(self, model: str, salt: bytes, text: bytes, *, media: int = 0, token_ids: int = 0) -> Prompt:
        """`media` counts the images and the like cut from `text`; `token_ids` is an exact length."""
        known = self._models.get(model, _UNCALIBRATED)
        tokens = token_ids or round(known.text_tokens(len(text)) + media * known.tokens_per_media)
        name = model.encode(errors="surrogatepass")
        chain = fingerprints(b"%d:%d:%b%b" % (len(name), len(salt), name, salt), text)
        return Prompt(max(1, tokens), chain, len(text), model, media, exact=token_ids > 0)

    def estimate(self, model: str, size_bytes: int) -> int:
        """The tokens in this many bytes of the model's text."""
        return max(1, round(self._models.get(model, _UNCALIBRATED).text_tokens(size_bytes)))

    def learn(self, prompt: Prompt, real_tokens: int) -> None:
        if prompt.exact or not 0 < prompt.size_bytes <= real_tokens * _MOST_BYTES_PER_TOKEN:
            return
        if (known := self._models.get(prompt.model)) is None:
            known = self._models[prompt.model] = _Calibration()
        self._models.move_to_end(prompt.model)
        if len(self._models) > _MAX_MODELS:
            self._models.popitem(last=False)
        if prompt.media:
            each = max(0.0, real_tokens - known.text_tokens(prompt.size_bytes)) / prompt.media
            known.tokens_per_media += 0.2 * (each - known.tokens_per_media)
            return
        keep = min(1.0, _MEMORY_TOKENS / known.tokens)
        known.size_bytes = keep * known.size_bytes + prompt.size_bytes
        known.tokens = keep * known.tokens + real_tokens
