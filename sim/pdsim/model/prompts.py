"""What pdproxy reads from a simulated request: an estimate of its length, and its fingerprints."""

import math
from bisect import bisect_right
from functools import lru_cache
from hashlib import shake_128

from pdproxy.routing.prompts import FINGERPRINT_BYTES, OFFSETS, Estimator, Prompt
from pdsim.model.flight import Flight
from pdsim.workloads.requests import BLOCK_TOKENS, COMMON_IDS

_COMMON_BYTES_PER_TOKEN = 3.5  # This is not the estimator's first guess, so it has to learn.
_OWN_BYTES_PER_TOKEN = (3.1, 3.9, 3.3, 3.7, 3.5)  # Conversations differ, so every estimate is somewhat wrong.
_MODEL = "sim"


def read_prompt(flight: Flight, estimator: Estimator) -> Prompt:
    """Two chains agree exactly as far as the prompts do. No text is made, as hashing it would be slow."""
    parts, left, size_bytes, start = [], flight.request.input_tokens, 0.0, 0
    rate = _COMMON_BYTES_PER_TOKEN
    for first, count in flight.runs:
        if first >= COMMON_IDS:
            rate = _OWN_BYTES_PER_TOKEN[first // (2 * COMMON_IDS) % len(_OWN_BYTES_PER_TOKEN)]
        tokens = min(left, count * BLOCK_TOKENS)
        left, size_bytes = left - tokens, size_bytes + tokens * rate
        end = bisect_right(OFFSETS, size_bytes) - 1
        parts.append(_fingerprints(first, end // 256)[start * FINGERPRINT_BYTES : end * FINGERPRINT_BYTES])
        start = end
    size = math.ceil(size_bytes + left * rate)
    return Prompt(estimator.estimate(_MODEL, size), b"".join(parts), size, _MODEL)


@lru_cache(maxsize=16384)
def _fingerprints(first_block: int, size: int) -> bytes:
    """A fingerprint for each position that a run could cover. A larger `size` only adds to the end."""
    return shake_128(b"%d" % first_block).digest(256 * (size + 1) * FINGERPRINT_BYTES)
