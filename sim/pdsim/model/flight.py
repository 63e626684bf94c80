"""One request on its way through the fleet, and what its client sees."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from pdsim.workloads.requests import Request, Runs, merged


def _ignore(*_: object) -> None:
    pass


@dataclass(slots=True, eq=False)
class Flight:
    request: Request
    arrived_at: float
    """When it was first sent. Its TTFT counts from here, however often it is sent again."""
    conversation: str | int = 0
    """The same for all requests of one conversation, even if the client sends no session."""
    on_end: Callable[["Flight"], None] = _ignore
    on_refusal: Callable[["Flight", float], None] = _ignore
    """The router calls this in place of `end`, with its Retry-After in seconds."""
    runs: Runs = field(init=False)
    computed_tokens: int = 0
    """Prompt tokens computed for it, over all slices."""
    local: bool = False
    """Its prompt was computed on the decode endpoint."""
    lent: bool = False
    """One role did the other's work for it, because that one was full."""
    skips_host: bool = False
    """It asks the engines not to store it in their host tiers."""
    refusals: int = 0
    refused: bool = False
    """Its client gave up without an answer."""
    ttft_s: float = math.inf
    tpot_s: float = math.inf
    longest_gap_s: float = 0.0
    """Between two of its tokens."""
    ended_at: float = math.inf

    def __post_init__(self) -> None:
        self.runs = merged(self.request.runs)

    @property
    def ended(self) -> bool:
        return self.ended_at < math.inf

    def end(self, now: float) -> None:
        self.ended_at = now
        if not self.refused:
            self.tpot_s = (now - self.arrived_at - self.ttft_s) / max(1, self.request.output_tokens - 1)
        on_end, self.on_end = self.on_end, _ignore  # A run keeps its flights, but not their callbacks.
        on_end(self)
