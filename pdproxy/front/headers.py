"""What pdproxy reads from a client's headers: its session, its request id, its origin."""

from collections.abc import Iterable, Mapping

import xxhash

from pdproxy.apis.body import Body
from pdproxy.common.ids import random_id

# An allow-list: engines obey headers that place, pair or prioritise a request, and new ones keep coming.
_FORWARDED = ("anthropic-version", "anthropic-beta", "openai-beta", "traceparent", "tracestate")
_SESSION_HEADERS = (
    *("x-session-affinity", "x-claude-code-session-id", "thread-id", "session-id", "session_id"),
    *("x-session-id", "x-smg-routing-key", "x-dynamo-session-id"),
)
_MAX_ID_LENGTH = 256


def forwarded(headers: Mapping[str, str], names: Iterable[str] = _FORWARDED) -> dict[str, str]:
    given = filter(headers.get, names)
    return {name: headers[name] for name in given if headers[name].isprintable()}


def of_session(headers: Mapping[str, str]) -> dict[str, str]:
    return forwarded(headers, (*_SESSION_HEADERS, "x-claude-code-agent-id"))


def request_id(headers: Mapping[str, str]) -> str:
    given = headers.get("x-request-id", "")
    return given if given and given.isprintable() and len(given) <= _MAX_ID_LENGTH else random_id()


def session_name(headers: Mapping[str, str], body: Body) -> str | None:
    """What the client calls its session."""
    return (
        next(filter(None, map(headers.get, _SESSION_HEADERS)), None) or body.text("prompt_cache_key") or None
    )


def session(name: str, headers: Mapping[str, str], tenant: str, model: str) -> str:
    """A digest, so that whatever a client sends is safe in a log or a Redis key. It is a stored format."""
    if not headers.get("x-session-affinity") and headers.get("x-claude-code-session-id"):
        name += "\n" + headers.get("x-claude-code-agent-id", "")  # A sub-agent has a context of its own.
    return xxhash.xxh3_128_hexdigest(repr((tenant, model, name)).encode())


def cors(headers: Mapping[str, str], allowed: list[str]) -> dict[str, str]:
    origin = headers.get("origin", "")
    if not origin or not origin.isprintable():
        return {}
    if not any(each == "*" or each.rstrip("/").lower() == origin.lower() for each in allowed):
        return {"Vary": "Origin"}
    granted = {"Access-Control-Allow-Origin": origin, "Vary": "Origin"}
    if "access-control-request-method" not in headers:
        return granted | {"Access-Control-Expose-Headers": "x-request-id, retry-after"}
    wanted = headers.get("access-control-request-headers", "")
    return granted | {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": wanted if wanted.isprintable() else "",
        "Access-Control-Max-Age": "600",
    }
