"""Makes an engine's error message fit for a client: the cause stays, and internal addresses go."""

import re

from pdproxy.apis.body import Body

MAX_MESSAGE_CHARS = 500
_MAX_LOOKUPS = 8
_HIDDEN = "[hidden]"
_ADDRESS = re.compile(
    r"""
    [a-z][a-z0-9+.-]*://[^\s'"<>]*[^\s'"<>.,;:)]        # a URL
    | \[?[0-9a-f]*(?::[0-9a-f]*){2,}(?:\.\d+)*\]?(?::\d+)?  # an IPv6 address
    | [\w.-]+:\d{2,5}\b                                 # a host and a port
    | \b\d{1,3}(?:\.\d{1,3}){3}\b                       # an IPv4 address
    | \b[\w-]+(?:\.[\w-]+)*\.[a-z][\w-]+                # a dotted name
    | (?<!\w)(?:/[\w.@+-]+){2,}                         # a path
    | (?<=host=)['"]?[\w.-]+['"]? | \bport[=\s]\d+
    | \b(?:bootstrap_)?room[=\s]\d+
    """,
    re.VERBOSE | re.IGNORECASE,
)


def for_client(message: str, request: Body) -> str:
    """An address stays only if the client's own request has it, as it has an image's URL."""
    if "Traceback (most recent call last)" in message:
        message = message.strip().rpartition("\n")[2]
    lookups = _MAX_LOOKUPS  # Each reads the whole request.

    def shown(found: re.Match[str]) -> str:
        nonlocal lookups
        lookups -= 1
        text = found[0].encode(errors="replace")
        return found[0] if lookups >= 0 and any(text in raw for raw in request.fields.values()) else _HIDDEN

    # An address must not be cut in two before it is found.
    return _ADDRESS.sub(shown, " ".join(message[: 2 * MAX_MESSAGE_CHARS].split()))[:MAX_MESSAGE_CHARS]
