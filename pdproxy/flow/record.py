"""The access record: what happened to one request. Logs, metrics, traces and bills are made from it alone.

It is built when the request has ended, and nothing that serves a request reads it.
"""

from msgspec import Struct
from xxhash import xxh3_64_hexdigest

from pdproxy.apis.outline import Outline
from pdproxy.apis.usage import FREE, UNKNOWN, Charge, Usage
from pdproxy.fleet.versions import Version
from pdproxy.routing.prompts import Prompt

OK, OPEN, CLIENT_CLOSED = "ok", "open", "client_closed"
_NOBODYS_FAULT = ("taken_back", "paused", "weights", "aborted", "refused")
_NO_VERSION = Version()
PROBE = "probe"
"""The kind of an attempt that is no client's, and is in no access record."""
OLD_ROUTER = "(old router)"
"""The pool of a request that was passed on to `old_router`."""


class AttemptRecord(Struct, gc=False):
    """One attempt. Times are on the monotonic clock."""

    kind: str
    """`generate`, `slice`, `resume`, `measure` (a helper call), `forward`, `region`, `old_router`, or
    `fanout`, which is followed by the attempts of its choices."""
    queued_at: float
    began_at: float
    mode: str = ""
    """`split`, or why not: `auto` (routing's choice), `whole` (the request's need), `fallback`, `region`."""
    prefill: str | None = None
    decode: str | None = None
    region: str = ""
    placement: str = ""
    """Routing's reason for these endpoints."""
    expected_cached_tokens: int = 0
    cached_tokens: int | None = None
    """The cache hit that the engine reported for this attempt."""
    tier_hits: tuple[int, int] | None = None
    """How much of that hit was loaded from host memory and from a store, if the engine says."""
    prefilled_at: float | None = None
    first_token_at: float | None = None
    ended_at: float | None = None
    outcome: str = OPEN
    """`ok`, `open`, `client_closed`, a failure's cause, or a refusal's reason."""
    failed_endpoint: str | None = None
    engine_status: int = 0
    source: str | None = None
    """The endpoint from which it was to pull its prefix."""
    group: str = ""
    version: Version = _NO_VERSION
    """Those of its decode, or of its only endpoint."""


class AccessRecord(Struct, gc=False):
    id: str
    route: str
    arrived_at: float
    """On the monotonic clock, like every time here."""
    method: str = "POST"
    path: str = ""
    client: str = ""
    """The address at the other end of the connection."""
    key_id: str = ""
    tenant: str = ""
    pool: str = ""
    model: str = ""
    """Empty unless a pool lists it, so that it can be a label."""
    session: str | None = None
    """A digest, never the client's own text."""
    session_tag: str | None = None
    """A digest of the session's name alone, by which an operator can search."""
    stream: bool = False
    flex: bool = False
    trace_id: str | None = None
    """Set if its spans are exported."""
    from_region: str = ""
    """The region that sent it here, and that counts and bills it."""
    to_region: str = ""
    """The region that served it. It is counted and billed here."""
    unlisted_model: str = ""
    """The start of the name that the client gave, if `model` is empty."""
    base_model: str = ""
    """An adapter's parent, or the model that answers to `unlisted_model`."""
    group: str = ""
    version: str = ""
    """Those of the endpoint that wrote its answer, or that it last tried."""

    attempts: list[AttemptRecord] = []
    """In order. Of a very long list, the first and the last are kept."""
    prefill: str | None = None
    decode: str | None = None
    placement: str = ""
    """Why routing first chose the endpoint that finally computed the prompt."""
    mode: str = ""
    """That of the last attempt."""
    slices: int = 0
    retries: list[str] = []
    """The cause of each."""
    resumes: list[str] = []
    """The method of each."""
    not_resumed: str = ""
    """Why a broken stream was not resumed."""
    anomalies: list[str] = []

    waited_s: float = 0.0
    prefill_s: float = 0.0
    prefilled_at: float | None = None
    """When the prefill leg answered, if that was before the first token."""
    first_token_at: float | None = None
    ended_at: float = 0.0
    ttft_s: float | None = None
    tpot_s: float | None = None
    phases_s: tuple[float, float, float] | None = None
    """Waiting, prefill and handover, which add up to the time to first token."""

    prompt: Prompt | None = None
    """Routing's estimate and fingerprints of it. No text."""
    outline: Outline | None = None
    """None for a short prompt, which counts as a conversation of its own unless it has a session."""
    expected_cached_tokens: int = 0
    found_tokens: int | None = None
    """The cache hit of the endpoint that computed the prompt. After a retry, `usage` has the billed one."""
    misses: dict[str, int] = {}
    """The rest of the prompt's tokens, by cause. `observe/misses.py` fills this in."""
    usage: Usage = UNKNOWN
    usage_is_estimate: bool = False
    charge: Charge = FREE

    events_sent: int = 0
    status: int = 200
    outcome: str = OK
    """`ok`, `open`, `client_closed`, or a refusal's reason."""
    error_message: str = ""
    """What the client was told, unless those were an engine's words, which can quote a prompt."""

    @property
    def failed_attempts(self) -> list[AttemptRecord]:
        """A retry on another group can hide from clients that a canary fails."""
        return [each for each in self.attempts if each.failed_endpoint and each.outcome not in _NOBODYS_FAULT]

    @property
    def prefill_began_at(self) -> float:
        """What came before counts as waiting: the upload, the queue, and attempts that failed."""
        earliest = self.arrived_at + self.waited_s
        if self.prefilled_at is None:
            return earliest
        return min(self.prefilled_at, max(earliest, self.prefilled_at - self.prefill_s))

    def work_out_times(self) -> None:
        """Fill in `ttft_s`, `tpot_s` and `phases_s`, which every observer reads."""
        if (first_token_at := self.first_token_at) is None:
            return
        self.ttft_s = first_token_at - self.arrived_at
        if self.outcome == OK and (output := self.usage.output or 0) > 1:
            self.tpot_s = (self.ended_at - first_token_at) / (output - 1)
        if not self.to_region and self.pool != OLD_ROUTER:
            began_at, prefilled_at = self.prefill_began_at, self.prefilled_at or first_token_at
            self.phases_s = began_at - self.arrived_at, prefilled_at - began_at, first_token_at - prefilled_at


def session_tag(name: str) -> str:
    return xxh3_64_hexdigest(name.encode(errors="surrogatepass"))
