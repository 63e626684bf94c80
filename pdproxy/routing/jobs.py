"""What the router is given, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from pdproxy.routing.claims import DECODE, PREFILL, Booking, Claim, Role
from pdproxy.routing.prompts import Prompt


class Reason(StrEnum):
    """Why a prompt is computed where it is."""

    SESSION = "session"
    """On the endpoint that its session is pinned to."""
    CACHE = "cache"
    """On an endpoint that has more of it cached than others have."""
    LOAD = "load"
    """There was nothing to choose by but load and cache space."""
    SPILL = "spill"
    """Away from its session or its longest cached prefix, because that endpoint was too busy or too full."""
    MOVED = "moved"
    """Its session's endpoint is gone, or cannot serve it."""
    RETRY = "retry"
    """An earlier attempt failed, and it was placed again."""
    LOCAL = "local"
    """On the decode endpoint, by `auto`."""
    ROUND_ROBIN = "round_robin"
    HASH = "hash"


class Scheduling(StrEnum):
    """The order in which an engine computes the prompts that it has been sent."""

    UNKNOWN = "unknown"
    ARRIVAL_ORDER = "arrival_order"
    INTERLEAVED = "interleaved"
    """Several prompts share each step, so a short one passes a long one."""
    SHORTEST_FIRST = "shortest_first"


class Slicing(StrEnum):
    """What it takes to make a prefill endpoint compute and cache the start of a prompt."""

    NONE = "none"
    PREFILL_ONLY = "prefill_only"
    BOTH_LEGS = "both_legs"
    """A slice is a split request for one token, so it needs a decode endpoint too."""


@dataclass(slots=True, frozen=True)
class Spec:
    """An endpoint that is usable now."""

    name: str
    role: Role
    weight: float = 1.0
    """Below 1 while it should take less than its share, as during slow start."""
    capacity_tokens: int | None = None
    """The KV that its GPUs hold. Its prefix cache holds at least this much."""
    tokens_per_s: float | None = None
    """Its prefill speed; learned if not given."""
    caches: bool = True
    """It keeps a prefix cache."""
    serves_whole: bool = True
    """It answers requests that carry no handshake."""
    group: str = ""
    """Legs pair only within a group."""
    offload_tokens: int | None = None
    """The size of its cache tier in host memory, if the engine reports one."""
    has_store: bool = False
    """The engine reports that it uses a KV store which other endpoints share."""
    scheduling: Scheduling = Scheduling.UNKNOWN
    """As the engine reports it."""
    step_tokens: int | None = None
    """The most prompt tokens that it computes in one step."""
    server: str = ""
    """Endpoints with the same text here are ranks that step together. Empty: it steps alone."""
    slices: Slicing | None = None
    """None: `PREFILL_ONLY` if it serves whole requests, otherwise `NONE`."""

    @property
    def slicing(self) -> Slicing:
        return self.slices or (Slicing.PREFILL_ONLY if self.serves_whole else Slicing.NONE)


class Job(Struct, eq=False, gc=False):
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
    """Its tenant's weight, when several flood the queue."""

    arrived_at: float | None = None
    warmed: tuple[str, int] | None = None
    """The endpoint that computed its last slice, and how many tokens of the prompt that slice covered."""
    excluded: frozenset[str] = frozenset()
    """Endpoints that cannot serve it at all, such as those that lack its model."""

    # Routing keeps the rest.
    admitted_at: float | None = None
    """When it passed admission."""
    progressed_at: float = 0.0
    """When it was admitted, or when its last slice or attempt ended."""
    queued_s: float = 0.0
    """Its finished waits in the queue, summed over slices and attempts."""
    reason: Reason | None = None
    """The reason for its last placement that was carried out."""
    first_try_at: float = 0.0
    """When it arrived or, if it was refused before, when its client first sent it."""
    starved: bool = False
    """It has waited so long, over all its tries, that nothing of its priority may pass it any more."""

    def measured(self, prompt_tokens: int) -> None:
        """Replace the estimated length of the prompt with the length that an engine has counted."""
        self.prompt = replace(self.prompt, tokens=max(1, prompt_tokens))

    def waited_s(self, now: float) -> float:
        return 0.0 if self.arrived_at is None else now - self.arrived_at


class Sighting(Struct, frozen=True, gc=False):
    """Where a prompt had been seen when it was placed. Its reported hit is compared with this."""

    anywhere: int
    """The tokens of its longest prefix that any endpoint has had."""
    here: int = 0
    """The same for the chosen endpoint."""
    own: int = 0
    """The last part of `here`, which no newer prompt has used."""
    used_at: float = 0.0
    """When the endpoint last used that part."""


class Placement(Struct, eq=False, gc=False):
    """A job's booked endpoints: for both legs, for a slice, or for the whole request on a decode endpoint."""

    job: Job
    claims: Sequence[Claim]
    bookings: Sequence[Booking]
    reason: Reason
    placed_at: float
    expected_cached: int
    slice_tokens: int | None = None
    """If set, compute only this many tokens from the start of the prompt, and then submit the job again."""

    ahead_tokens: float = 0.0
    """The work that was left on the endpoint when this was placed."""
    prefilled_at: float | None = None
    decoded_at: float | None = None
    output_tokens: int = 0
    done: bool = False
    sighting: Sighting | None = None
    done_before: int = 0
    """The work that the endpoint had completed when this was placed."""

    @property
    def prefill(self) -> str | None:
        return self.bookings[0].endpoint if self.claims[0].role is PREFILL else None

    @property
    def decode(self) -> str | None:
        return self.bookings[-1].endpoint if self.claims[-1].role is DECODE else None
