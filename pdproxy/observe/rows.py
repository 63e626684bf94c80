"""A request as the admin API shows it. Times are relative, so that replicas' clocks need not agree."""

from msgspec import Struct, field
from xxhash import xxh3_64_hexdigest

from pdproxy.flow.record import AccessRecord, AttemptRecord
from pdproxy.observe import wording
from pdproxy.observe.tally import is_failure

REPLICA_SILENT = "replica_silent"
"""The outcome of a request that was open when its replica was last heard of."""


class AttemptRow(Struct, kw_only=True):
    kind: str
    purpose: str
    prefill: str | None
    decode: str | None
    group: str
    version: str
    region: str | None
    placement: str
    why: str
    expected_cached_tokens: int
    cached_tokens: int | None
    began_s: float
    """When it began to wait for endpoints, counted from the request's arrival."""
    phases_s: dict[str, float]
    outcome: str
    failed_endpoint: str | None
    engine_status: int | None
    what_happened: str


class Row(Struct, kw_only=True):
    id: str = field(name="request_id")
    key: str
    """Tells apart requests that have the same id. It is the same while the request is open and after."""
    replica: str
    open: bool
    age_s: float
    """Since it ended, or 0 while it is open."""
    duration_s: float
    route: str
    method: str
    path: str
    status: int | None
    outcome: str
    error_message: str
    failed: bool
    """Whether the error was the fleet's doing, and not the client's."""
    client: str
    key_id: str
    tenant: str
    pool: str
    group: str
    version: str
    model: str
    unlisted_model: str
    session: str | None
    session_tag: str | None
    stream: bool
    flex: bool
    trace_id: str | None
    prefill: str | None
    decode: str | None
    mode: str
    placement: str
    why: str
    slices: int
    retries: list[str]
    resumes: list[str]
    not_resumed: str
    anomalies: list[str]
    from_region: str
    to_region: str
    prompt_tokens: int | None
    cached_tokens: int | None
    """What its engine found. After a retry, the bill may have another figure."""
    billed_cached_tokens: int | None
    misses: dict[str, int]
    why_missed: str
    output_tokens: int | None
    expected_cached_tokens: int
    usage_is_estimate: bool
    ttft_s: float | None
    phases_s: tuple[float, float, float] | None
    tpot_s: float | None
    attempts: list[AttemptRow]


_COPIED = (
    *(
        "id",
        "route",
        "path",
        "outcome",
        "client",
        "key_id",
        "tenant",
        "pool",
        "model",
        "session",
        "session_tag",
    ),
    *("stream", "trace_id", "prefill", "decode", "mode", "placement", "slices", "retries", "resumes"),
    *(
        "group",
        "version",
        "anomalies",
        "from_region",
        "to_region",
        "expected_cached_tokens",
        "usage_is_estimate",
    ),
    *("ttft_s", "phases_s", "tpot_s", "method", "error_message", "not_resumed", "flex"),
)


def make_row(record: AccessRecord, replica: str, now: float) -> Row:
    is_open = record.outcome == "open"
    return Row(
        key=xxh3_64_hexdigest(ascii((replica, record.arrived_at, record.id)).encode()),
        replica=replica,
        open=is_open,
        age_s=0.0 if is_open else now - record.ended_at,
        duration_s=record.ended_at - record.arrived_at,
        status=record.status or None,
        failed=is_failure(record.status, record.outcome),
        why=wording.why_there(record),
        prompt_tokens=record.usage.prompt,
        cached_tokens=record.found_tokens,
        billed_cached_tokens=record.usage.cached,
        misses=record.misses,
        why_missed=wording.misses(record.misses),
        unlisted_model=record.unlisted_model,
        output_tokens=record.usage.output,
        attempts=[_attempt_row(attempt, record) for attempt in record.attempts],
        **{name: getattr(record, name) for name in _COPIED},
    )


def attempt_phases_s(attempt: AttemptRecord, record: AccessRecord) -> dict[str, float]:
    """The phases that the attempt reached, in order. They add up to its whole time.

    An unstreamed answer shows no first token. If it was split, its handover counts as `decode`. If one
    endpoint served it, its prefill and decode cannot be told apart, and are `engine`.
    """
    began_at, ended_at = attempt.began_at, attempt.ended_at or record.ended_at
    prefilled_at, first_token_at = attempt.prefilled_at, attempt.first_token_at
    phases = {"waiting": began_at - attempt.queued_at}
    if attempt.kind == "slice":
        phases["prefill"] = ended_at - began_at
    elif prefilled_at and first_token_at and prefilled_at <= first_token_at:
        phases["prefill"] = prefilled_at - began_at
        phases["handover"] = first_token_at - prefilled_at
        phases["decode"] = ended_at - first_token_at
    elif computed_at := first_token_at or prefilled_at:
        phases["prefill"] = computed_at - began_at
        awaited_token = record.stream and not first_token_at and attempt.kind != "measure"
        phases["handover" if awaited_token else "decode"] = ended_at - computed_at
    else:
        phases["prefill" if attempt.prefill else "engine"] = ended_at - began_at
    return phases


def _attempt_row(attempt: AttemptRecord, record: AccessRecord) -> AttemptRow:
    return AttemptRow(
        kind=attempt.kind,
        purpose=wording.KINDS.get(attempt.kind, attempt.kind),
        prefill=attempt.prefill,
        decode=attempt.decode,
        group=attempt.group,
        version=attempt.version.label,
        region=attempt.region or None,
        placement=attempt.placement,
        why=wording.reason(attempt.placement),
        expected_cached_tokens=attempt.expected_cached_tokens,
        cached_tokens=attempt.cached_tokens,
        began_s=attempt.queued_at - record.arrived_at,
        phases_s=attempt_phases_s(attempt, record),
        outcome=attempt.outcome,
        failed_endpoint=attempt.failed_endpoint,
        engine_status=attempt.engine_status or None,
        what_happened=wording.result(attempt),
    )
