"""What happened to one request. The flow fills it in; logs and metrics are made from it alone."""

from msgspec import Struct

from pdproxy.apis.usage import UNKNOWN, Usage
from pdproxy.routing.prompts import Prompt


class Report(Struct):
    id: str
    route: str
    arrived_at: float
    """On the monotonic clock, like every time here."""
    tenant: str = ""
    pool: str = ""
    model: str = ""
    """Empty unless a pool lists it, so that it can be a label."""
    session: str | None = None
    """A digest, never the client's own text."""
    stream: bool = False
    trace_id: str | None = None
    """Set if its spans are exported."""
    from_region: str = ""
    """The region that sent it here, and that counts and bills it."""
    to_region: str = ""
    """The region that served it. It is counted and billed here."""

    prefill: str | None = None
    decode: str | None = None
    placement: str = ""
    """Routing's reason for the last attempt."""
    mode: str = ""
    """`split`, or why not: `auto` (routing's choice), `whole` (the request's need), `fallback`."""
    slices: int = 0
    retries: list[str] = []
    """The cause of each."""
    resumes: list[str] = []
    """The method of each."""
    anomalies: list[str] = []

    waited_s: float = 0.0
    prefill_s: float = 0.0
    prefilled_at: float | None = None
    """When the prefill leg answered, if that was before the first token."""
    first_token_at: float | None = None
    ended_at: float = 0.0

    prompt: Prompt | None = None
    """Routing's estimate and fingerprints of it. No text."""
    expected_cached_tokens: int = 0
    usage: Usage = UNKNOWN
    usage_is_estimate: bool = False

    events_sent: int = 0
    status: int = 200
    outcome: str = "ok"
    """`ok`, `client_closed`, or a refusal's reason."""

    @property
    def ttft_s(self) -> float | None:
        return None if self.first_token_at is None else self.first_token_at - self.arrived_at

    @property
    def tpot_s(self) -> float | None:
        if self.first_token_at is None or self.outcome != "ok" or (self.usage.output or 0) < 2:
            return None
        return (self.ended_at - self.first_token_at) / ((self.usage.output or 0) - 1)

    @property
    def prefill_began_at(self) -> float:
        """What came before counts as waiting: the upload, the line, and attempts that failed."""
        earliest = self.arrived_at + self.waited_s
        if self.prefilled_at is None:
            return earliest
        return min(self.prefilled_at, max(earliest, self.prefilled_at - self.prefill_s))

    @property
    def phases_s(self) -> tuple[float, float, float] | None:
        """Waiting, prefill and handover, which add up to the time to first token."""
        if self.first_token_at is None or self.to_region:
            return None
        began_at, prefilled_at = self.prefill_began_at, self.prefilled_at or self.first_token_at
        return began_at - self.arrived_at, prefilled_at - began_at, self.first_token_at - prefilled_at
