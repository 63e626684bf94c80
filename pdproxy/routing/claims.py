"""What routing asks of the ledger, and what the ledger gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, NamedTuple

from msgspec import Struct

Gauge = Literal["requests", "tokens", "work"]
"""A field of `Load`."""


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"


PREFILL, DECODE = Role
"""Python 3.11 reads a global much faster than an enum's member."""

LENT, FLEX = " (lent)", " (flex)"
"""These follow an endpoint's name in the names of its tallies. `FLEX` also ends the name of a flex line."""


@dataclass(slots=True)
class Load:
    """The sum of the bookings on one endpoint."""

    requests: int = 0
    tokens: int = 0
    """Context that the endpoint holds for them: prompts, and the output so far."""
    work: int = 0
    """Prompt tokens that it has yet to compute for them."""


class Candidate(NamedTuple):
    endpoint: str
    tokens: int
    work: int
    ceiling: float
    """The candidate stays the right choice while its load, before this booking, is at most this."""


class Claim(Struct, frozen=True, gc=False):
    """A request to book one leg on the first of the ranked candidates whose `gauge` is within its ceiling."""

    role: Role
    gauge: Gauge
    candidates: Sequence[Candidate]
    session: str | None = None
    """The session to pin to the booked endpoint, for this role."""
    pinned: str | None = None
    """The pin that the policy saw. If another replica has set a different one meanwhile, that one wins."""


class Booking(Struct, eq=False, gc=False):
    """A request's claim on one endpoint. Only the ledger changes it."""

    id: int
    endpoint: str
    tokens: int
    work: int


class Waiting(NamedTuple):
    """What waits in one line of a replica's queue."""

    requests: int
    work: int
    best_rank: float
    """The rank of the request that would go first; lower goes earlier. Comparable between replicas."""


class CachedPrompt(Struct, frozen=True, gc=False):
    """The news that an endpoint has a prompt in its prefix cache."""

    endpoint: str
    chain: bytes
    """The prompt's chained fingerprints, 8 bytes for each block."""
    tokens: int
    session: str = ""
