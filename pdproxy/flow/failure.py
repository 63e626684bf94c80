"""Why an attempt failed, and on whose side: classified once, where it happens."""

from enum import StrEnum

from pdproxy.apis.answer import PromptMismatch, WeightsMismatch
from pdproxy.apis.errors import Refusal
from pdproxy.apis.events import Aborted, EngineError
from pdproxy.apis.rawjson import dumps, loads
from pdproxy.apis.splice import Diverged
from pdproxy.engines.private import ANSWER_FIELDS
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.upstream.exchange import Exchange, UpstreamError

REGION_BUSY = "region_busy"

_MAX_ERROR_BYTES = 1024 * 1024
_HANDSHAKE_WORDS = (*ANSWER_FIELDS, "remote_engine_id", "remote_host")


class Cause(StrEnum):
    UNREACHABLE = "unreachable"
    STALE = "stale"
    DROPPED = "dropped"
    MALFORMED = "malformed"
    BUSY = "busy"
    ERROR = "error"
    """The engine said that it failed."""
    TIMEOUT = "timeout"
    SILENT = "silent"
    """The endpoint froze, hung or fell asleep, so the request was taken off it."""
    REFUSED = "refused"
    """A 4xx that another endpoint may not give."""
    LEASE = "lease"
    """Decode did not read the KV while prefill still kept it, or may not have."""
    TAKEN_BACK = "taken_back"
    """Decode's batch was full, so the request was taken out of the engine's queue to wait in ours."""
    PULL = "pull"
    """A call that was to pull its prefix from a peer took too long, so the prefix is computed."""
    MISMATCH = "mismatch"
    """Prefill and decode counted different prompt lengths, so the KV is not that of decode's prompt."""
    WEIGHTS = "weights"
    """An endpoint's weights changed, so the KV may not be theirs."""
    PAUSED = "paused"
    """It failed while one of its endpoints was being paused or changed."""
    ABORTED = "aborted"
    """Somebody told the engine to end it."""


NOT_FAILURES = (REGION_BUSY, Cause.TAKEN_BACK)
"""With these causes of a retry, the request only goes on waiting somewhere else."""


class AttemptFailed(Exception):
    """An attempt failed in a way that another attempt may not."""

    cause: str


class Failure(AttemptFailed):
    """An endpoint failed the attempt. `message` is what its engine said, and may name internal addresses."""

    cause: Cause
    refusal: Refusal | None = None
    """With `Cause.REFUSED`, what the client gets unless another endpoint serves it."""

    def __init__(self, cause: Cause, endpoint: Endpoint, status: int = 0, message: str = "") -> None:
        super().__init__(f"{cause} at {endpoint.name}")
        self.cause = cause
        self.endpoint = endpoint
        self.status = status
        self.message = message


def verdict(exchange: Exchange, endpoint: Endpoint) -> Exception | None:
    """What a finished exchange means for its request: None, a Failure or a Refusal."""
    if exchange.error is not None:
        return classified(exchange.error, endpoint)
    if exchange.status == 200:
        return None
    retry_after = exchange.headers.get(b"retry-after", b"")
    headers = {"Retry-After": retry_after.decode()} if retry_after.isdigit() else {}
    return _by_status(exchange.status, exchange.body, endpoint, headers)


def classified(error: Exception, endpoint: Endpoint) -> Exception:
    if isinstance(error, UpstreamError):
        return Failure(Cause(error.fault), endpoint)
    if isinstance(error, PromptMismatch):
        return Failure(Cause.MISMATCH, endpoint)
    if isinstance(error, WeightsMismatch):
        return Failure(Cause.WEIGHTS, endpoint)
    if isinstance(error, Aborted):
        return Failure(Cause.ABORTED, endpoint)
    if isinstance(error, EngineError):
        return _by_status(
            error.status, dumps(error.payload or {"error": {"message": str(error)}}), endpoint, {}
        )
    if isinstance(error, Diverged):
        return broken_stream()
    return error


def broken_stream() -> Refusal:
    return Refusal(503, "stream_broken", "The engine failed in mid-answer. Send the request again.")


def _by_status(status: int, body: bytes, endpoint: Endpoint, headers: dict[str, str]) -> Exception:
    text = body[:_MAX_ERROR_BYTES].decode(errors="replace")
    message, intact = error_message(text), len(body) <= _MAX_ERROR_BYTES
    # A validation error can quote the whole body, and with it the handshake's addresses.
    if any(word in text for word in _HANDSHAKE_WORDS):
        intact = False
        for word in _HANDSHAKE_WORDS:
            message = message.partition(word)[0]
    if not 400 <= status < 500:
        return Failure(Cause.BUSY if status == 503 else Cause.ERROR, endpoint, status, message)
    return Refusal(status, "engine_refused", message, headers=headers, engine_body=body if intact else None)


def error_message(text: str) -> str:
    try:
        found = loads(text.encode())
    except ValueError:
        return text
    for key in ("error", "message"):
        found = found.get(key, found) if isinstance(found, dict) else found
    return found if isinstance(found, str) else text
