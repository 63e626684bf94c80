"""Server-sent events: finding whole events in bytes that arrive cut anywhere."""

import re

from msgspec import Struct

from pdproxy.apis.events import EngineError

MAX_EVENT_BYTES = 32 * 1024 * 1024
DONE = b"data: [DONE]\n\n"

_CR, _LF = b"\r\n"
_FRAME_BYTES = len(b"data: \n\n")
_BLANK_LINE = re.compile(rb"\n\r?\n")


class Splitter(Struct, gc=False):
    pending: bytearray = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """The events that `data` completes, each with its blank line."""
        pending = self.pending
        if not pending and _CR not in data:  # The usual case, without a copy or a regular expression.
            whole = data.split(b"\n\n")
            if not whole.pop():
                return [event + b"\n\n" for event in whole]
        searched = max(0, len(pending) - 2)
        pending += data
        events, start = [], 0
        for blank_line in _BLANK_LINE.finditer(pending, searched):
            events.append(bytes(pending[start : blank_line.end()]))
            start = blank_line.end()
        del pending[:start]
        if len(pending) > MAX_EVENT_BYTES:
            raise EngineError(f"an event is larger than {MAX_EVENT_BYTES} bytes")
        return events


def parse(event: bytes) -> tuple[bytes, bytes | None]:
    """An event's other fields as lines, and its data; a comment has no data."""
    only = event.removeprefix(b"data: ").removesuffix(b"\n\n")
    if len(only) == len(event) - _FRAME_BYTES and _LF not in only and _CR not in only:
        return b"", only.strip() or None
    fields, data = b"", []
    for line in event.splitlines():
        if line.startswith(b"data:"):
            data.append(line[5:].strip())
        elif line:
            fields += line + b"\n"
    return fields, b"\n".join(data) or None


def frame(data: bytes, fields: bytes = b"") -> bytes:
    return b"%bdata: %b\n\n" % (fields, data)
