"""Why an attempt failed, and on whose side: classified once, where it happens."""

from collections.abc import Mapping
from enum import StrEnum

from pdproxy.apis.answer import PromptMismatch, WeightsMismatch
from pdproxy.apis.errors import Refusal, busy
from pdproxy.apis.events import Aborted, EngineError
from pdproxy.apis.rawjson import dumps, loads
from pdproxy.apis.splice import Diverged
from pdproxy.engines.private import ANSWER_FIELDS
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.upstream.exchange import Exchange, UpstreamError

REGION_BUSY, REGION_FAILED = "region_busy", "region_failed"

REASON_HEADER = "x-pdproxy-reason"
"""On a refusal for another region, since not every API's error has a code."""

_BUSY = 503
_NO_ROOM = 421
"""Not a 5xx, which would make a balancer think that the replica has failed."""
_KEPT_REASONS = (
    *("engines_died", "engine_failed", "stream_broken", "timeout"),
    *("model_not_found", "line_full", "no_endpoint"),
)
"""Another region's refusal keeps these reasons here."""
_PASSED_HEADERS = {"Retry-After": bytes.isdigit, "X-Should-Retry": bytes.isalpha}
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


class ChoiceOutdated(Exception):
    """While a request waited, its pool was replaced or came to list its model."""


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
    return by_status(exchange.status, exchange.body, exchange.headers, endpoint)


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
        return by_status(
            error.status, dumps(error.payload or {"error": {"message": str(error)}}), {}, endpoint
        )
    if isinstance(error, Diverged):
        return broken_stream()
    return error


def broken_stream() -> Refusal:
    return Refusal(503, "stream_broken", "The engine failed in mid-answer. Send the request again.")


def no_room() -> Refusal:
    """A region's first answer when it is overloaded. No client sees it: the request comes back to queue."""
    return Refusal(_NO_ROOM, REGION_BUSY, "This region has no room now.")


def region_failed() -> Refusal:
    return busy(503, REGION_FAILED, "No region could serve this request. Send it again.")


def is_refusal(status: int) -> bool:
    """The server blames the request, and not itself."""
    return 400 <= status < 500


def is_turned_away(status: int) -> bool:
    """The server says so at once, before it has touched the prompt."""
    return status == _BUSY or is_refusal(status)


def by_status(
    status: int, body: bytes, headers: Mapping[bytes, bytes], endpoint: Endpoint | None
) -> Failure | Refusal:
    """What an error answer means for its request. Without an `endpoint`, it is from another region.

    A region has made its own retries, so even its 5xx is a Refusal: the one that the client would get there.
    """
    text = body[:_MAX_ERROR_BYTES].decode(errors="replace")
    message, intact = error_message(text), len(body) <= _MAX_ERROR_BYTES
    # A validation error can quote the whole body, and with it the handshake's addresses.
    if any(word in text for word in _HANDSHAKE_WORDS):
        intact = False
        for word in _HANDSHAKE_WORDS:
            message = message.partition(word)[0]
    if endpoint is not None:
        if not is_refusal(status):
            return Failure(Cause.BUSY if status == _BUSY else Cause.ERROR, endpoint, status, message)
        reason = "engine_refused"
    elif status == _NO_ROOM:
        return no_room()
    elif status < 400 or status in (401, 403) or (code := _in_error(text, "code")) is None:
        return region_failed()  # That is between the regions, or it is a page from a load balancer.
    elif (code := headers.get(REASON_HEADER.encode(), b"").decode("latin-1") or code) in _KEPT_REASONS:
        reason = str(code)
    else:
        reason = "engine_refused" if is_refusal(status) else REGION_FAILED
    passed = {
        name: value.decode()
        for name, is_valid in _PASSED_HEADERS.items()
        if is_valid(value := headers.get(name.lower().encode(), b""))
    }
    return Refusal(status, reason, message, headers=passed, engine_body=body if intact else None)


def error_message(text: str) -> str:
    return found if isinstance(found := _in_error(text, "message"), str) else text


def _in_error(text: str, key: str) -> object:
    """A field of a body's error object, or the object if it lacks that. None if the body is not JSON."""
    try:
        found = loads(text.encode())
    except ValueError:
        return None
    for each in ("error", key):
        if isinstance(found, dict) and found.get(each) is not None:
            found = found[each]
    return found
