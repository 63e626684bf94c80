"""A deferred reply: an unstreamed answer between regions that shows signs of life while it is computed.

Without them, a connection that has silently died looks like a long answer. The response is a 200 whose body
is any number of newlines, then a line of JSON with the real status and headers, and then the real body.
A stream has its keep-alives, so it needs only an error event that has the real status and headers too.
"""

from collections.abc import Mapping

import msgspec

from pdproxy.apis import sse
from pdproxy.apis.events import Json
from pdproxy.apis.rawjson import dumps, loads

CONTENT_TYPE = b"application/x-pdproxy-deferred"
HEADERS = f"Content-Type: {CONTENT_TYPE.decode()}\r\nX-Accel-Buffering: no\r\nTransfer-Encoding: chunked\r\n"
HEARTBEAT = b"\n"
_HEAD_FIELD = "pdproxy_reply"

Reply = tuple[int, dict[bytes, bytes], bytes]
"""The status, the headers by lower-case name, and the body."""


def wrap(status: int, headers: Mapping[str, str], body: bytes) -> bytes:
    return b"%b\n%b" % (msgspec.json.encode([status, headers]), body)


def unwrap(raw: bytes) -> Reply:
    """Raises ValueError if it is malformed."""
    head, _, body = raw.lstrip(HEARTBEAT).partition(b"\n")
    return _reply(loads(head), body)


def wrap_event(status: int, headers: Mapping[str, str], error_body: bytes) -> bytes:
    return sse.frame(dumps({**loads(error_body), _HEAD_FIELD: [status, headers]}))


def unwrap_event(payload: Json, status: int) -> Reply:
    """`status` is taken for an event that does not state its own."""
    head = payload.pop(_HEAD_FIELD, [status, {}])
    return _reply(head, dumps(payload))


def _reply(head: object, body: bytes) -> Reply:
    status, headers = msgspec.convert(head, tuple[int, dict[str, str]])
    return status, {name.lower().encode(): value.encode() for name, value in headers.items()}, body
