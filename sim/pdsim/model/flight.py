"""One request on its way through the fleet, and what its client sees."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from pdsim.workloads import BLOCK_TOKENS, Request

STRIDE = 8
PAGE_TOKENS = STRIDE * BLOCK_TOKENS
"""Caches are modelled in pages of several blocks, for speed."""


@dataclass(slots=True, eq=False)
class Flight:
    request: Request
    pages: list[int]
    arrived_at: float
    on_end: Callable[["Flight"], None]
    computed_tokens: int = 0
    """Prompt tokens computed for it, over all slices."""
    local: bool = False
    """Its prompt was computed on the decode endpoint."""
    refused: bool = False
    ttft_s: float = math.inf
    tpot_s: float = math.inf

    def end(self, now: float) -> None:
        if not self.refused:
            self.tpot_s = (now - self.arrived_at - self.ttft_s) / max(1, self.request.output_tokens - 1)
        self.pages = []
        self.on_end(self)
