"""What the router is given, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from msgspec import Struct

from pdproxy.routing.claims import Booking, Claim, Role
from pdproxy.routing.prompts import Prompt


class Reason(StrEnum):
    """Why a prompt is computed where it is."""

    SESSION = "session"
    CACHE = "cache"
    LOAD = "load"
    SPILL = "spill"
    """Away from its session or its longest cached prefix."""
    LOCAL = "local"
    """On the decode endpoint, by `auto`."""
    ROUND_ROBIN = "round_robin"
    HASH = "hash"


@dataclass(slots=True, frozen=True)
class Spec:
    """An endpoint that is usable now."""

    name: str
    role: Role
    weight: float = 1.0
    """Below 1 during slow start, when it takes less."""
    capacity_tokens: int | None = None
    tokens_per_s: float | None = None
    """Its prefill speed; learned if not given."""
    caches: bool = True
    """It keeps a prefix cache."""
    serves_whole: bool = True
    """It answers requests that carry no handshake."""
    group: str = ""
    """Legs pair only within a group."""


class Job(Struct, eq=False):
    """A request that needs endpoints."""

    prompt: Prompt
    session: str | None = None
    max_output: int | None = None
    split: bool = True
    """False: one decode endpoint must serve it whole."""
    sliceable: bool = False
    avoid: frozenset[str] = frozenset()
    """Endpoints that failed it, used only if nothing else is left."""
    group: str | None = None
    tenant: str = ""
    priority: int = 0
    """Higher goes first."""
    share: float = 1.0
    """Its tenant's weight, when several flood the line."""

    arrived_at: float | None = None
    warmed: tuple[str, int] | None = None
    """The endpoint and the length of its last slice."""

    def waited_s(self, now: float) -> float:
        return 0.0 if self.arrived_at is None else now - self.arrived_at


class Placement(Struct, eq=False):
    """A job's booked endpoints: both legs, a slice (prefill alone), or the whole request (decode alone)."""

    job: Job
    claims: Sequence[Claim]
    bookings: Sequence[Booking]
    reason: Reason
    placed_at: float
    expected_cached: int
    slice_tokens: int | None = None
    """Warm only this many estimated tokens, then submit the job again."""

    ahead_tokens: float = 0.0
    """The work that was left on the endpoint when this was placed."""
    prefilled_at: float | None = None
    decoded_at: float | None = None
    output_tokens: int = 0
    done: bool = False

    @property
    def prefill(self) -> str | None:
        return self.bookings[0].endpoint if self.claims[0].role is Role.PREFILL else None

    @property
    def decode(self) -> str | None:
        return self.bookings[-1].endpoint if self.claims[-1].role is Role.DECODE else None
