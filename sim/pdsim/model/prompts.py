"""What pdproxy reads from a simulated request: an estimate of its length, and its fingerprints."""

from bisect import bisect_right
from functools import lru_cache
from hashlib import shake_128

from pdproxy.routing.prompts import FINGERPRINT_BYTES, OFFSETS, Estimator, Prompt
from pdsim.model.flight import Flight
from pdsim.workloads import BLOCK_TOKENS

_BYTES_PER_TOKEN = 3.5  # This is not the estimator's first guess, so it has to learn.
_MODEL = "sim"


def read_prompt(flight: Flight, estimator: Estimator) -> Prompt:
    """Two chains agree exactly as far as the prompts do. No text is made, as hashing it would be slow."""
    size_bytes = int(flight.request.input_tokens * _BYTES_PER_TOKEN)
    parts, blocks, start = [], 0, 0
    for first, count in flight.runs:
        blocks += count
        end = bisect_right(OFFSETS, min(size_bytes, blocks * BLOCK_TOKENS * _BYTES_PER_TOKEN)) - 1
        parts.append(_fingerprints(first, end // 256)[start * FINGERPRINT_BYTES : end * FINGERPRINT_BYTES])
        start = end
    return Prompt(estimator.estimate(_MODEL, size_bytes), b"".join(parts), size_bytes, _MODEL)


@lru_cache(maxsize=16384)
def _fingerprints(first_block: int, size: int) -> bytes:
    """A fingerprint for each position that a run could cover. A larger `size` only adds to the end."""
    return shake_128(b"%d" % first_block).digest(256 * (size + 1) * FINGERPRINT_BYTES)
