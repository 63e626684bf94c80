"""A request as the admin API shows it. Times are relative, so that replicas' clocks need not agree."""

from typing import Any

from xxhash import xxh3_64_hexdigest

from pdproxy.flow.record import OPEN, AccessRecord, AttemptRecord
from pdproxy.observe import wording
from pdproxy.observe.tally import is_failure

REPLICA_SILENT = "replica_silent"
"""The outcome of a request that was open when its replica was last heard of."""


Row = dict[str, Any]

_OF_THE_RECORD = (
    *("route", "method", "path", "outcome", "error_message", "client", "key_id", "tenant", "pool"),
    *("group", "version", "model", "unlisted_model", "session", "session_tag", "stream", "flex", "trace_id"),
    *("prefill", "decode", "mode", "placement", "slices", "retries", "resumes", "not_resumed", "anomalies"),
    *("from_region", "to_region", "misses", "expected_cached_tokens", "usage_is_estimate"),
    *("ttft_s", "phases_s", "tpot_s"),
)
_OF_THE_ATTEMPT = (
    *("kind", "prefill", "decode", "group", "placement", "expected_cached_tokens", "cached_tokens"),
    *("outcome", "failed_endpoint"),
)


def make_row(record: AccessRecord, replica: str, now: float) -> Row:
    is_open = record.outcome == OPEN
    return {
        "request_id": record.id,
        # It tells apart requests that have the same id, and is the same while the request is open and after.
        "key": xxh3_64_hexdigest(ascii((replica, record.arrived_at, record.id)).encode()),
        "replica": replica,
        "open": is_open,
        "age_s": 0.0 if is_open else now - record.ended_at,
        "duration_s": record.ended_at - record.arrived_at,
        "status": record.status or None,
        "failed": is_failure(record.status, record.outcome),  # The fleet's doing, and not the client's.
        **{name: getattr(record, name) for name in _OF_THE_RECORD},
        "why": wording.why_there(record),
        "prompt_tokens": record.usage.prompt,
        "cached_tokens": record.found_tokens,
        "billed_cached_tokens": record.usage.cached,  # After a retry, this may not be what its engine found.
        "why_missed": wording.misses(record.misses),
        "output_tokens": record.usage.output,
        "attempts": [_attempt_row(attempt, record) for attempt in record.attempts],
    }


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


def _attempt_row(attempt: AttemptRecord, record: AccessRecord) -> Row:
    return {
        **{name: getattr(attempt, name) for name in _OF_THE_ATTEMPT},
        "purpose": wording.KINDS.get(attempt.kind, attempt.kind),
        "version": attempt.version.label,
        "region": attempt.region or None,
        "why": wording.reason(attempt.placement),
        "began_s": attempt.queued_at - record.arrived_at,  # When it began to wait for endpoints.
        "phases_s": attempt_phases_s(attempt, record),
        "engine_status": attempt.engine_status or None,
        "what_happened": wording.result(attempt),
    }
