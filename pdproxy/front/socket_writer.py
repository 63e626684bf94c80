"""An answer written straight to the client's socket, so that a token needs no task and no await."""

import asyncio
from collections.abc import Callable, Mapping
from http import HTTPStatus
from time import monotonic

from pdproxy.apis.keep_alive import KeepAlive
from pdproxy.flow.writer import DONE, IDLE, STREAMING, ResponseWriter
from pdproxy.front import deferred
from pdproxy.front.request import HttpRequest

_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_PIECE_BYTES = 256 * 1024
_NOTHING = memoryview(b"")
_STREAM_HEADERS = (
    "Content-Type: text/event-stream; charset=utf-8\r\nCache-Control: no-cache\r\nX-Accel-Buffering: no\r\n"
)


class SocketWriter(ResponseWriter):
    def __init__(self, request: HttpRequest, *, congested: bool) -> None:
        super().__init__()
        self.headers: dict[str, str] = {}
        self.congested = congested
        self.request = request
        self._transport = request.transport
        self._chunked = request.is_http_1_1
        self._unsent = _NOTHING
        """The rest of a reply, while the client is not keeping up."""
        self._wrote, self._quiet_since = False, 0.0
        self._make_signs: Callable[[], KeepAlive] | None = None
        self._may_defer = self._deferred = False
        self._signs: KeepAlive | None = None
        """Set from a stream's first sign of life on."""

    def write(self, events: bytes, last: bool = False) -> None:
        """This runs for every token. A write in mid-stream changes no state, so it goes out at once."""
        if last or self.state is not STREAMING or self._signs is not None:
            super().write(events, last)
        elif not self._transport.is_closing():
            self._wrote = True
            self._transport.write(b"%x\r\n%b\r\n" % (len(events), events) if self._chunked else events)

    def keep_stream_alive(self, make_signs: Callable[[], KeepAlive]) -> None:
        """From now on, send a sign of life whenever it has been quiet. The first one sends the headers."""
        self._make_signs, self._quiet_since = make_signs, monotonic()

    def keep_reply_alive(self) -> None:
        """The same for an unstreamed answer to another region. A slow answer becomes a deferred reply."""
        self._may_defer, self._quiet_since = self._chunked, monotonic()

    def show_life(self, now: float, quiet_s: float) -> None:
        """The listener calls this a few times in each `quiet_s`."""
        if self._wrote or self.congested:
            self._wrote, self._quiet_since = False, now
        elif now - self._quiet_since >= quiet_s:
            self._quiet_since = now
            self._send_sign()
            self._wrote = False

    def _send_sign(self) -> None:
        if self._make_signs is not None and not self.answered:
            self._signs = self._signs or self._make_signs()
            self._send_events(self._signs.event(), self._step("keep_alive") is IDLE, False)
        elif self._may_defer and self.state is not DONE:
            head = b"" if self._deferred else self._head(200, deferred.HEADERS)
            self._deferred = True
            self._send(head + b"1\r\n%b\r\n" % deferred.HEARTBEAT)

    def pass_head(self, status: int, reason: str, headers: list[tuple[str, str]]) -> None:
        """Begin another server's response, with none of our own headers. `write` then takes its body."""
        self._step("keep_alive")
        has_body = self.request.method != "HEAD" and status not in (204, 304)
        self._chunked &= has_body and all(name.lower() != "content-length" for name, _ in headers)
        ours = [("Transfer-Encoding", "chunked")] * self._chunked
        ours += [("Connection", "close")] * (not self.request.keep_alive)
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers + ours)
        self._send(f"HTTP/1.1 {status} {reason}\r\n{lines}\r\n".encode("utf-8", "surrogateescape"))

    @property
    def unread_bytes(self) -> int:
        if self._transport.is_closing():
            return 0
        return self._transport.get_write_buffer_size() + len(self._unsent)

    async def wait_for_client(self) -> None:
        """Return when the client has caught up. One that stops reading is cut off by the listener."""
        while self.congested and self.unread_bytes:
            changed = asyncio.Event()
            self.on_congestion = changed.set
            await changed.wait()

    def abort(self) -> None:
        self._transport.abort()

    def set_congested(self, congested: bool) -> None:
        self.congested = congested
        self._send_unsent()
        if self.on_congestion is not None:
            self.on_congestion()

    def close(self) -> bool:
        """Returns whether the connection can take another request."""
        self._make_signs = None  # A cycle would keep the prompt in memory.
        return self.request.keep_alive and self.state is DONE and not self._unsent

    def _send_reply(self, status: int, body: bytes, headers: Mapping[str, str] | None) -> None:
        if self._deferred:
            wrapped = deferred.wrap(status, headers or {}, body)
            reply = b"%x\r\n%b\r\n0\r\n\r\n" % (len(wrapped), wrapped)
        else:
            self.headers.update(headers or {})
            length = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n"
            reply = self._head(status, "" if status == 204 else length)
            reply += b"" if self.request.method == "HEAD" else body
        self._unsent = memoryview(reply)
        self._send_unsent()

    def _send_unsent(self) -> None:
        """In pieces, since a TLS transport takes a write of any size and reports none of it as unread."""
        while self._unsent and not self.congested:
            piece, self._unsent = self._unsent[:_PIECE_BYTES], self._unsent[_PIECE_BYTES:]
            self._send(piece)

    def _send(self, data: bytes | memoryview) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def _send_events(self, events: bytes, first: bool, last: bool) -> None:
        if self._signs is not None:
            events = self._signs.fit(events)
        if self._chunked:
            events = b"%x\r\n%b\r\n" % (len(events), events) if events else b""
            if last:
                events += b"0\r\n\r\n"
        if first:
            framing = "Transfer-Encoding: chunked\r\n" if self._chunked else ""
            events = self._head(200, _STREAM_HEADERS + framing) + events
        self._wrote = True
        self._send(events)

    def _head(self, status: int, own_lines: str) -> bytes:
        lines = ""
        for name, value in self.headers.items():
            lines += f"{name}: {value}\r\n"
        closing = "" if self.request.keep_alive else "Connection: close\r\n"
        head = f"HTTP/1.1 {status} {_PHRASES.get(status, 'Error')}\r\n{own_lines}{lines}{closing}\r\n"
        return head.encode("utf-8", "surrogateescape")
