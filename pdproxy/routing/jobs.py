"""What the scheduler is given, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from msgspec import Struct

from pdproxy.routing.claims import Booking, Claim, Role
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
    LENT = "lent"
    """On an endpoint that does the other role's work too, because that role is full."""
    ROUND_ROBIN = "round_robin"
    HASH = "hash"


class Scheduling(StrEnum):
    """The order in which an engine computes the prompts that it has been sent."""

    UNKNOWN = "unknown"
    ARRIVAL_ORDER = "arrival_order"
    INTERLEAVED = "interleaved"
    """Several prompts share each step, so a short one passes a long one."""
    SHORTEST_FIRST = "shortest_first"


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
    offloads: bool = False
    """The engine reports that it has a cache tier in host memory."""
    offload_tokens: int | None = None
    """The size of that tier, if the engine reports it."""
    can_skip_host: bool = False
    """A request can ask not to be stored in that tier."""
    has_store: bool = False
    """The engine reports that it uses a KV store which other endpoints share."""
    scheduling: Scheduling = Scheduling.UNKNOWN
    """As the engine reports it."""
    step_tokens: int | None = None
    """The most prompt tokens that it computes in one step."""
    page_tokens: int = 1
    """Its cache keeps only whole pages of this many tokens."""
    context_tokens: int | None = None
    """The longest prompt that it accepts."""
    server: str = ""
    """Endpoints with the same text here are ranks that step together. Empty: it steps alone."""
    slices_alone: bool = True
    """If not, a slice is a split request for one token, so it needs a decode endpoint too."""
    answers_alike: bool = False
    """There is evidence that this prefill endpoint gives the answers that the decode endpoints give."""
    pulls: bool = False
    """It can pull a prefix from a peer."""

    def booked(self, tokens: int) -> int:
        """A longer prompt is cut or refused, so one wrong estimate cannot fill the endpoint."""
        return min(tokens, self.context_tokens or tokens)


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
    """Its tenant's weight among the tenants that wait for the same thing."""
    excluded: frozenset[str] = frozenset()
    """Endpoints that cannot serve it at all, such as those that lack its model."""
    flex: bool = False
    """It runs only on spare capacity. It also needs a priority below all other jobs'."""
    may_pull: bool = True

    # Routing keeps the rest.
    arrived_at: float | None = None
    number: int = 0
    """It breaks ties in the order."""
    warmed: tuple[str, int] | None = None
    """The endpoint that computed its last slice, and how many tokens of the prompt that slice covered."""
    queued_s: float = 0.0
    """Its finished waits in the queue, summed over slices and attempts."""
    reason: Reason | None = None
    """The reason for its last placement that was carried out."""
    rejections: int = 0
    """How often in a row the ledger has rejected its placement."""
    was_held: bool = False
    """It has had to wait for room in a cache."""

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
    """A job's booked endpoints: for both legs, for a slice, or for the whole request on one endpoint."""

    job: Job
    claims: Sequence[Claim]
    bookings: Sequence[Booking]
    """One for each claim: the `legs`, and then a tally if the work is lent or flex."""
    legs: Sequence[Booking]
    reason: Reason
    placed_at: float
    expected_cached: int
    is_whole: bool = False
    slice_tokens: int | None = None
    """If set, compute only this many tokens from the start of the prompt, and then submit the job again."""
    source: str | None = None
    """The endpoint from which the prefix is to be pulled."""
    skips_host: bool = False
    """The prompt is to stay out of the host tier, where it would evict live conversations."""
    lent_by: Role | None = None
    """The role of the endpoint, if it does the other role's work."""

    ahead_tokens: float = 0.0
    """The work that was left on the endpoint when this was placed."""
    prefilled_at: float | None = None
    decoded_at: float | None = None
    output_tokens: int = 0
    done: bool = False
    sighting: Sighting | None = None

    @property
    def prefill(self) -> str | None:
        """The endpoint, of either role, that gets a prefill leg or a slice."""
        return None if self.is_whole else self.legs[0].endpoint

    @property
    def decode(self) -> str | None:
        """The endpoint, of either role, that writes the answer."""
        return self.legs[-1].endpoint if self.is_whole or len(self.legs) > 1 else None
