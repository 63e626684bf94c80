"""The access record: what happened to one request. Logs, metrics, traces and bills are made from it alone.

It is built when the request has ended, and nothing that serves a request reads it.
"""

from time import monotonic

from msgspec import Struct
from xxhash import xxh3_64_hexdigest

from pdproxy.apis.errors import Refusal
from pdproxy.apis.usage import FREE, UNKNOWN, Charge, Usage
from pdproxy.flow.context import RequestContext
from pdproxy.routing.prompts import Prompt

OK, OPEN, CLIENT_CLOSED = "ok", "open", "client_closed"
_MAX_PATH_LENGTH = 200
_MAX_ATTEMPTS = 64
_QUOTING_AN_ENGINE = ("engine_refused", "request_failed")


class AttemptRecord(Struct, gc=False):
    """One attempt. Times are on the monotonic clock."""

    kind: str
    """`generate`, `slice`, `resume`, `measure` (a helper call), `forward`, `region`, or `fanout`,
    which is followed by the attempts of its choices."""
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
    trace_id: str | None = None
    """Set if its spans are exported."""
    from_region: str = ""
    """The region that sent it here, and that counts and bills it."""
    to_region: str = ""
    """The region that served it. It is counted and billed here."""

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

    prompt: Prompt | None = None
    """Routing's estimate and fingerprints of it. No text."""
    expected_cached_tokens: int = 0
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
    def ttft_s(self) -> float | None:
        return None if self.first_token_at is None else self.first_token_at - self.arrived_at

    @property
    def tpot_s(self) -> float | None:
        if self.first_token_at is None or self.outcome != OK or (self.usage.output or 0) < 2:
            return None
        return (self.ended_at - self.first_token_at) / ((self.usage.output or 0) - 1)

    @property
    def prefill_began_at(self) -> float:
        """What came before counts as waiting: the upload, the queue, and attempts that failed."""
        earliest = self.arrived_at + self.waited_s
        if self.prefilled_at is None:
            return earliest
        if earliest > self.prefilled_at:
            return self.prefilled_at
        began_at = self.prefilled_at - self.prefill_s
        return began_at if began_at > earliest else earliest

    @property
    def phases_s(self) -> tuple[float, float, float] | None:
        """Waiting, prefill and handover, which add up to the time to first token."""
        if self.first_token_at is None or self.to_region:
            return None
        began_at, prefilled_at = self.prefill_began_at, self.prefilled_at or self.first_token_at
        return began_at - self.arrived_at, prefilled_at - began_at, self.first_token_at - prefilled_at


class Ending(Struct, gc=False):
    """How a request ended, for its client."""

    at: float
    status: int = 200
    outcome: str = OK
    message: str = ""

    @classmethod
    def refused(cls, refusal: Refusal) -> "Ending":
        ours = refusal.engine_body is None and refusal.reason not in _QUOTING_AN_ENGINE
        return cls(monotonic(), refusal.status, refusal.reason, _printable(refusal.message) if ours else "")


def _printable(text: str) -> str:
    """A client's text may hold lone surrogates, which no encoder takes, and a terminal's control codes."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def session_tag(name: str) -> str:
    return xxh3_64_hexdigest(name.encode(errors="surrogatepass"))


def build_record(context: RequestContext, ending: Ending | None = None) -> AccessRecord:
    """Without an `ending`, the record of a request that is still open."""
    ending = ending or Ending(monotonic(), 0, OPEN)
    meter, name = context.meter, context.session_name
    record = AccessRecord(
        context.id,
        context.route,
        context.arrived_at,
        context.method,
        _printable(context.path[:_MAX_PATH_LENGTH]),
        context.client_address,
        context.key_id,
        context.tenant,
        context.pool,
        context.model,
        context.session,
        None if name is None else session_tag(name),
        context.stream,
        context.trace_id,
        context.from_region,
        attempts=context.attempts,
        retries=context.retries,
        resumes=context.resumes,
        not_resumed=context.not_resumed,
        anomalies=[*context.anomalies, "impossible_usage"] if meter.saw_impossible else context.anomalies,
        waited_s=context.waited_s,
        ended_at=ending.at,
        prompt=context.prompt if context.pool else None,
        events_sent=context.events_sent,
        status=ending.status,
        outcome=ending.outcome,
        error_message=ending.message,
    )
    if context.attempts:
        _summarize_attempts(record)
        if context.is_metered and ending.outcome != OPEN:
            completed, hung_up = ending.outcome == OK, ending.outcome == CLIENT_CLOSED
            record.usage, record.charge = meter.final(completed=completed, hung_up=hung_up)
            record.usage_is_estimate = record.charge.estimated
    return record


def _summarize_attempts(record: AccessRecord) -> None:
    attempts = record.attempts
    last = first_there = attempts[0]
    for attempt in attempts:
        if attempt.kind in ("measure", "fanout"):
            continue
        last = attempt
        if (attempt.prefill or attempt.decode) != (first_there.prefill or first_there.decode):
            first_there = attempt
        record.slices += attempt.kind == "slice" and attempt.prefilled_at is not None
        if record.first_token_at is None:
            record.first_token_at = attempt.first_token_at
            if (prefilled_at := attempt.prefilled_at) is not None:
                record.prefill_s += prefilled_at - attempt.began_at
                if attempt.kind != "slice" and prefilled_at <= (attempt.first_token_at or prefilled_at):
                    record.prefilled_at = prefilled_at
    record.prefill, record.decode, record.mode = last.prefill, last.decode, last.mode
    record.to_region = last.region if not record.pool else ""
    record.placement = first_there.placement
    record.expected_cached_tokens = first_there.expected_cached_tokens
    if len(attempts) > _MAX_ATTEMPTS:
        record.attempts = attempts[: _MAX_ATTEMPTS // 2] + attempts[-_MAX_ATTEMPTS // 2 :]
