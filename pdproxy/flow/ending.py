"""How a request ended, and the access record that is made from that and its context."""

from time import monotonic

from msgspec import Struct

from pdproxy.apis.errors import Refusal
from pdproxy.apis.outline import outline
from pdproxy.common.words import printable
from pdproxy.flow.context import RequestContext
from pdproxy.flow.record import CLIENT_CLOSED, OK, OPEN, AccessRecord, session_tag

_MAX_PATH_LENGTH = 200
_MAX_ATTEMPTS = 64
_SHORT_BYTES = 2048
"""Losing a shorter prompt from a cache costs an engine too little to look for the cause."""
_QUOTING_AN_ENGINE = ("engine_refused", "request_failed")


class Ending(Struct, gc=False):
    """How a request ended, for its client."""

    at: float
    status: int = 200
    outcome: str = OK
    message: str = ""

    @classmethod
    def refused(cls, refusal: Refusal) -> "Ending":
        ours = refusal.engine_body is None and refusal.reason not in _QUOTING_AN_ENGINE
        return cls(monotonic(), refusal.status, refusal.reason, printable(refusal.message) if ours else "")


def build_record(context: RequestContext, ending: Ending | None = None) -> AccessRecord:
    """Without an `ending`, the record of a request that is still open."""
    ending = ending or Ending(monotonic(), 0, OPEN)
    progress, meter, name = context.progress, context.meter, context.session_name
    unlisted_model = "" if progress.model else context.body.text("model") or ""
    record = AccessRecord(
        context.id,
        context.route,
        context.arrived_at,
        context.client.method,
        printable(context.client.path[:_MAX_PATH_LENGTH]),
        context.client.address,
        context.key_id,
        context.tenant,
        progress.pool,
        progress.model,
        context.session,
        None if name is None else session_tag(name),
        context.stream,
        context.flex,
        context.trace_id,
        context.from_region,
        unlisted_model=unlisted_model and printable(unlisted_model[:_MAX_PATH_LENGTH]),
        base_model=progress.base_model,
        attempts=progress.attempts,
        retries=progress.retries,
        resumes=progress.resumes,
        not_resumed=progress.not_resumed,
        anomalies=[*progress.anomalies, "impossible_usage"] if meter.saw_impossible else progress.anomalies,
        waited_s=progress.waited_s,
        ended_at=ending.at,
        prompt=progress.prompt if progress.pool else None,
        events_sent=progress.events_sent,
        status=ending.status,
        outcome=ending.outcome,
        error_message=ending.message,
    )
    if progress.attempts:
        _summarize_attempts(record)
        if context.is_metered and ending.outcome != OPEN:
            completed, hung_up = ending.outcome == OK, ending.outcome == CLIENT_CLOSED
            record.usage, record.charge = meter.final(completed=completed, hung_up=hung_up)
            record.usage_is_estimate = record.charge.estimated
            if record.found_tokens is None:
                record.found_tokens = meter.found_hit(record.usage)
            if (prompt := record.prompt) and (prompt.size_bytes >= _SHORT_BYTES or prompt.media):
                record.outline = outline(context.api, meter.body, has_session=bool(context.session))
        record.work_out_times()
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
    record.group, record.version = last.group, last.version.label
    record.to_region = last.region if not record.pool else ""
    record.placement = first_there.placement
    record.expected_cached_tokens = first_there.expected_cached_tokens
    if record.retries and not record.resumes:
        record.found_tokens = first_there.cached_tokens
    if len(attempts) > _MAX_ATTEMPTS:
        record.attempts = attempts[: _MAX_ATTEMPTS // 2] + attempts[-_MAX_ATTEMPTS // 2 :]
