"""Routing's reasons and the causes of failures, in the words that the page and `pdproxy explain` show."""

from pdproxy.flow.record import OLD_ROUTER, AccessRecord, AttemptRecord

REASONS = {
    "session": "Its session is there",
    "cache": "Its prefix is cached there",
    "load": "Least loaded",
    "spill": "The endpoint with its cache was too busy or full",
    "moved": "Its session's endpoint could not serve it",
    "retry": "Placed again after a failure",
    "local": "Cheaper on decode",
    "lent": "Lent, since the other role was full",
    "round_robin": "Round robin",
    "hash": "Hash of its session",
}
CAUSES = {
    "unreachable": "could not be reached",
    "stale": "had closed the connection",
    "dropped": "dropped the connection",
    "malformed": "sent an answer that makes no sense",
    "busy": "was too busy",
    "error": "reported an error",
    "timeout": "sent no first token in time",
    "silent": "froze, hung or fell asleep",
    "refused": "refused the request",
    "lease": "may not have read the prefill's KV before it expired",
    "pull": "did not get the prefix from its peer in time",
    "mismatch": "counted another prompt length than the prefill",
    "weights": "had other weights than those that computed the KV",
    "paused": "was being paused or changed",
    "aborted": "was told to abort it",
}
KINDS = {
    "generate": "answer",
    "slice": "slice of the prompt",
    "measure": "helper call",
    "resume": "rest of the answer",
    "forward": "forwarded call",
    "fanout": "one request for each choice",
    "region": "call to another region",
    "old_router": "call to the old router",
}
MISSES = {
    "new_conversation": "a new conversation",
    "new_turn": "the new turn",
    "tools_changed": "the tools changed",
    "system_prompt_changed": "the system prompt changed",
    "history_changed": "the history changed",
    "evicted": "evicted from a full cache",
    "moved": "moved to another endpoint",
    "moved_or_evicted": "moved or evicted behind the old router",
    "restarted": "the engine restarted",
    "flushed": "the engine's cache was flushed",
}
_RESULTS = {"ok": "Succeeded", "open": "Under way", "client_closed": "The client hung up"}


def reason(code: str) -> str:
    return REASONS.get(code) or _words(code)


def why_there(record: AccessRecord) -> str:
    if record.to_region:
        return f"Sent to region {record.to_region}"
    return "Passed to the old router" if record.pool == OLD_ROUTER else reason(record.placement)


def misses(tokens: dict[str, int]) -> str:
    """Such as "9,000 tokens: the system prompt changed; 40 tokens: the new turn"."""
    return "; ".join(f"{count:,} tokens: {MISSES.get(cause, cause)}" for cause, count in tokens.items())


def result(attempt: AttemptRecord) -> str:
    """How an attempt ended, such as "http://d1:8000 reported an error (HTTP 500)"."""
    code, status = attempt.outcome, f" (HTTP {attempt.engine_status})" if attempt.engine_status else ""
    if attempt.failed_endpoint:
        cause = CAUSES.get(code) or f"failed: {_words(code).lower()}"
        return f"{attempt.failed_endpoint} {cause}{status}"
    return _RESULTS.get(code) or _words(code) + status


def _words(code: str) -> str:
    return code.replace("_", " ").capitalize()
