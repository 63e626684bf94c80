"""A deferred reply: an unstreamed answer between regions that shows signs of life while it is computed.

Without them, a connection that has silently died looks like a long answer. The response is a 200 whose body
is any number of newlines, then a line of JSON with the real status and headers, and then the real body.
"""

from collections.abc import Mapping

import msgspec

CONTENT_TYPE = b"application/x-pdproxy-deferred"
HEADERS = f"Content-Type: {CONTENT_TYPE.decode()}\r\nX-Accel-Buffering: no\r\nTransfer-Encoding: chunked\r\n"
HEARTBEAT = b"\n"


def wrap(status: int, headers: Mapping[str, str], body: bytes) -> bytes:
    return b"%b\n%b" % (msgspec.json.encode([status, headers]), body)


def unwrap(raw: bytes) -> tuple[int, dict[bytes, bytes], bytes]:
    """The status, the headers by lower-case name, and the body. Raises ValueError if it is malformed."""
    head, _, body = raw.lstrip(HEARTBEAT).partition(b"\n")
    status, headers = msgspec.json.decode(head, type=tuple[int, dict[str, str]])
    return status, {name.lower().encode(): value.encode() for name, value in headers.items()}, body
