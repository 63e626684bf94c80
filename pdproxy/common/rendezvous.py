"""Weighted rendezvous hashing: every replica gives a key the same name, and when a name comes or goes, only
that name's keys move. Replicas and regions of different releases must agree, so this is a stored format.
"""

import math
import random
from collections.abc import Mapping

from xxhash import xxh3_64_intdigest


def rank_by_hash(
    weights: Mapping[str, float], key: str | None, seed: int = 0, *, separator: str = "\n"
) -> list[str]:
    """The names, best first. A name's chance to be first is its share of the weights. No key draws lots."""

    def score(name: str) -> float:
        if key is None:
            bits = random.getrandbits(52)
        else:
            bits = xxh3_64_intdigest(f"{key}{separator}{name}".encode(errors="surrogatepass"), seed) >> 12
        return -math.log((bits + 0.5) / 2**52) / weights[name] if weights[name] else math.inf

    return sorted(weights, key=score)
