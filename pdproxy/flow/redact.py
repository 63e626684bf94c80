"""Makes an engine's error fit for a client: the cause stays, and internal addresses go."""

import re
from typing import Any

from pdproxy.apis.body import Body
from pdproxy.apis.errors import Refusal
from pdproxy.apis.rawjson import dumps, loads

MAX_MESSAGE_CHARS = 500
MAX_REFUSAL_BYTES = 16 * 1024
_MAX_LOOKUPS = 8
_HIDDEN = "[hidden]"
# A pattern starts only at the start of a word, so that a long word is read once.
_ADDRESSES = r"""
    [a-z][a-z0-9+.-]{0,30}://[^\s'"<>]*[^\s'"<>.,;:)]                    # a URL
    | (?<![\w:])\[?[0-9a-f]*(?::[0-9a-f]*){2,}(?:\.\d+)*\]?(?::\d+)?       # an IPv6 address
    | (?<![\w.-])[\w.-]+:\d{2,5}\b                                       # a host and a port
    | \b\d{1,3}(?:\.\d{1,3}){3}\b                                        # an IPv4 address
    | (?<!\w)(?!/v1/)(?:/[\w.@+-]+){2,}                                  # a path, other than a route
    | (?<=host=)['"]?[\w.-]+['"]? | \bport[=\s]\d+
    | \b(?:bootstrap_)?room[=\s]\d+
    | (?<![\w.-])[\w-]+(?:\.[\w-]+)*\.                                   # a dotted name, with this ending:
"""
_IN_FAILURE = re.compile(_ADDRESSES + r"[a-z][\w-]+", re.VERBOSE | re.IGNORECASE)
# A refusal names fields such as `body.messages`, which the client needs.
_IN_REFUSAL = re.compile(
    _ADDRESSES + r"(?:local|localdomain|internal|svc|lan|corp|cluster|cloud|com|net|org|io)\b",
    re.VERBOSE | re.IGNORECASE,
)


class _Hider:
    """An address stays only if the client's own request has it, as it has an image's URL."""

    def __init__(self, addresses: re.Pattern[str], request: Body) -> None:
        self._addresses = addresses
        self._request = request
        self._shown: dict[str, str] = {}

    def hide(self, value: Any) -> Any:
        """In a text, or in every text of a JSON value."""
        if isinstance(value, dict):
            return {key: self.hide(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.hide(each) for each in value]
        return self._addresses.sub(self._show, value) if isinstance(value, str) else value

    def _show(self, found: re.Match[str]) -> str:
        if found[0] not in self._shown and len(self._shown) < _MAX_LOOKUPS:  # Each reads the whole request.
            text = found[0].encode(errors="replace")
            is_own = any(text in raw for raw in self._request.fields.values())
            self._shown[found[0]] = found[0] if is_own else _HIDDEN
        return self._shown.get(found[0], _HIDDEN)


def for_client(message: str, request: Body) -> str:
    """The cause that an engine gave for a failure, in one short line."""
    if "Traceback (most recent call last)" in message:
        message = message.strip().rpartition("\n")[2]
    line = " ".join(message[: 2 * MAX_MESSAGE_CHARS].split())  # An address is found before the line is cut.
    return str(_Hider(_IN_FAILURE, request).hide(line))[:MAX_MESSAGE_CHARS]


def refusal_for_client(refusal: Refusal, request: Body) -> Refusal:
    """An engine's 4xx. Its body is kept byte for byte, unless it holds an address or is very long."""
    hider, body = _Hider(_IN_REFUSAL, request), refusal.engine_body
    message = hider.hide(refusal.message[:MAX_REFUSAL_BYTES])[: MAX_REFUSAL_BYTES // 2]
    if body is not None:
        body = _without_addresses(body, hider) if len(body) <= MAX_REFUSAL_BYTES else None
    return Refusal(refusal.status, refusal.reason, message, headers=refusal.headers, engine_body=body)


def _without_addresses(body: bytes, hider: _Hider) -> bytes | None:
    try:
        value = loads(body)
        return body if (hidden := hider.hide(value)) == value else dumps(hidden)
    except (ValueError, RecursionError):
        text = body.decode(errors="replace")
        return body if hider.hide(text) == text else None
