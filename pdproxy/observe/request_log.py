"""The log line of each request."""

from datetime import UTC, datetime
from itertools import compress
from math import trunc  # It takes a fifth of the time of `int`.
from operator import attrgetter
from typing import Any

from pdproxy.flow.record import AccessRecord, AttemptRecord
from pdproxy.observe import logs
from pdproxy.observe.rows import attempt_phases_s

_ONLY_IF_SET = (
    *("group", "version"),
    *("tenant", "key_id", "session_tag", "slices", "retries", "resumes", "not_resumed", "anomalies"),
    *("usage_is_estimate", "error_message", "trace_id", "from_region", "to_region", "misses", "flex"),
)
_optional_values = attrgetter(*_ONLY_IF_SET)
_ATTEMPT_FIELDS = (
    "prefill",
    "decode",
    "group",
    "region",
    "mode",
    "placement",
    "source",
    "failed_endpoint",
    "engine_status",
)


def log_request(record: AccessRecord) -> None:
    if not logs.logs_requests():
        return
    usage, ttft_s, attempts = record.usage, record.ttft_s, record.attempts
    line: dict[str, Any] = {
        "time": datetime.now(UTC),
        "level": "info",
        "event": "request",
        "request_id": record.id,
        "client": record.client,
        "method": record.method,
        "path": record.path,
        "route": record.route,
        "status": record.status,
        "outcome": record.outcome,
        "pool": record.pool,
        "model": record.model,
        "session": record.session,
        "stream": record.stream,
        "prefill": record.prefill,
        "decode": record.decode,
        "mode": record.mode,
        "placement": record.placement,
        "prompt_tokens": usage.prompt,
        "cached_tokens": usage.cached,
        "output_tokens": usage.output,
        "waited_ms": trunc(record.waited_s * 1000),
        "ttft_ms": None if ttft_s is None else trunc(ttft_s * 1000),
        "duration_ms": trunc((record.ended_at - record.arrived_at) * 1000),
    }
    for name in compress(_ONLY_IF_SET, _optional_values(record)):
        line[name] = getattr(record, name)
    if (record.found_tokens or 0) != (usage.cached or 0):
        line["found_tokens"] = record.found_tokens
    if attempts:
        line["phases_ms"] = _phases_ms(attempts[-1], record)
        # Otherwise the line has said all of it.
        if len(attempts) > 1 or record.outcome != "ok" or attempts[0].source:
            line["attempts"] = [_attempt(attempt, record) for attempt in attempts]
    logs.write_info(line)


def _attempt(attempt: AttemptRecord, record: AccessRecord) -> dict[str, Any]:
    return {
        "kind": attempt.kind,
        "outcome": attempt.outcome,
        **{name: value for name in _ATTEMPT_FIELDS if (value := getattr(attempt, name))},
        "phases_ms": _phases_ms(attempt, record),
    }


def _phases_ms(attempt: AttemptRecord, record: AccessRecord) -> dict[str, int]:
    return {phase: trunc(seconds * 1000) for phase, seconds in attempt_phases_s(attempt, record).items()}
