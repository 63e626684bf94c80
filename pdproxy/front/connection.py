"""A client's connection, on httptools. It serves its requests in turn, each in a task of its own.

aiohttp's server costs more CPU for a request: see docs/results.md.
"""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import cast
from urllib.parse import unquote

import httptools
from multidict import CIMultiDict

from pdproxy.apis import Chat
from pdproxy.apis.errors import Refusal
from pdproxy.common.tasks import Tasks
from pdproxy.front.request import HttpRequest
from pdproxy.front.settings import FrontSettings
from pdproxy.front.socket_writer import SocketWriter

MAX_HEADERS = 128
MAX_HEADER_BYTES = 32 * 1024
MAX_PIPELINED = 32
IDLE_S = 75.0
LINGER_S = 10.0
"""How long a client may go on sending what nobody will read. Closing at once could destroy its answer."""
_READ_BYTES = 256 * 1024
_READ_AHEAD_BYTES = 2 * _READ_BYTES
_INVALID = (
    f"Invalid HTTP, or over {MAX_HEADERS} headers, or one of over {MAX_HEADER_BYTES} bytes, or over "
    f"{MAX_PIPELINED} pipelined requests."
)

Handle = Callable[[HttpRequest, SocketWriter], Awaitable[None]]
"""Answers a request. It is cancelled if the client hangs up."""


class Port:
    """What the connections of one listener share."""

    def __init__(self, handle: Handle, settings: FrontSettings) -> None:
        self.handle = handle
        self.settings = settings
        self.connections: set[ClientConnection] = set()
        self.requests = Tasks()
        self.buffer = memoryview(bytearray(_READ_BYTES))
        """Each read is parsed before the next begins. A buffer of its own would be one more copy."""


class ClientConnection(asyncio.BufferedProtocol):
    transport: asyncio.Transport

    def __init__(self, port: Port) -> None:
        self._port = port
        self._idle_until = monotonic() + port.settings.client_timeout_s
        """It is closed then. Infinite while a request is being served."""
        self._unread_bytes, self._unread_since = 0, 0.0
        """What the client has yet to take, and since when it has taken none."""
        self._requests: deque[HttpRequest] = deque()
        """Those that wait for their turn."""
        self._task: asyncio.Task[None] | None = None
        self._writer: SocketWriter | None = None
        self._congested = False
        self._ahead_bytes = 0
        """Read since the request that is being served last took some of its body."""

        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        """None once nothing more that the client sends will be served."""
        self._url = b""
        self._headers = CIMultiDict[str]()
        self._arriving: HttpRequest | None = None
        """The request whose body is on its way."""
        self._is_discarding = False
        """That request has been answered."""
        self._unparsed_bytes = 0
        """About what the parser holds of an unfinished header. It has no limit of its own."""

    def look(self, now: float) -> None:
        """End it if it is idle or its client has stopped reading, and time its body and its signs of life."""
        before, self._unread_bytes = self._unread_bytes, self.transport.get_write_buffer_size()
        if not before or self._unread_bytes < before:
            self._unread_since = now
        if now - self._unread_since > self._port.settings.client_timeout_s:
            self.transport.abort()
        elif now > self._idle_until and not self.transport.is_closing():
            self.transport.close()
        elif self._arriving is not None:
            self._arriving.wake()  # Its reader knows how long the body may take.
        if self._writer is not None:
            self._writer.show_life(now, self._port.settings.keep_alive_s)

    # asyncio's callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._address: str = (transport.get_extra_info("peername") or ("",))[0]
        self._port.connections.add(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._port.buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self._parser is None:
            return
        self._ahead_bytes += nbytes
        try:
            self._parse(self._parser, self._port.buffer[:nbytes])
        except (httptools.HttpParserError, _Invalid):
            self._end_as_invalid()
        if self._task is None:
            self._serve_next()
        elif self._ahead_bytes > _READ_AHEAD_BYTES:
            self.transport.pause_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._port.connections.discard(self)
        self._requests.clear()
        self._parser = self._arriving = None
        if self._task is not None:
            self._task.cancel()
        self._task, self._ahead_bytes = None, 0
        del self.transport  # With TLS, a cycle would keep its buffers in memory.

    def pause_writing(self) -> None:
        self._set_congested(True)

    def resume_writing(self) -> None:
        self._unread_bytes = 0
        self._set_congested(False)

    def _set_congested(self, congested: bool) -> None:
        self._congested = congested
        if self._writer is not None:
            self._writer.set_congested(congested)

    # httptools' callbacks

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._unparsed_bytes = 0
        self._headers.add(name.decode(), value.rstrip().decode(errors="surrogateescape"))
        if len(self._headers) > MAX_HEADERS or len(name) + len(value) > MAX_HEADER_BYTES:
            raise _Invalid

    def on_headers_complete(self) -> None:
        parser = self._parser
        assert parser is not None
        if len(self._url) > MAX_HEADER_BYTES or len(self._requests) >= MAX_PIPELINED:
            raise _Invalid
        if parser.should_upgrade():
            return
        url, is_http_1_1 = httptools.parse_url(self._url), parser.get_http_version() == "1.1"
        if not (path := url.path.decode()).startswith("/"):  # After a host's name, it could change the host.
            raise _Invalid
        self._arriving = request = HttpRequest(
            parser.get_method().decode(),
            path if url.query is None else f"{path}?{url.query.decode()}",
            unquote(path),
            self._address,
            self._headers,
            is_http_1_1,
            is_http_1_1 and parser.should_keep_alive(),
            self.transport,
            self._read_on,
        )
        self._requests.append(request)
        self._url, self._headers = b"", CIMultiDict()  # Trailers come as headers, and must not join these.

    def on_body(self, data: bytes) -> None:
        self._unparsed_bytes = 0
        if self._arriving is not None and not self._is_discarding:
            self._arriving.chunks.append(data)
            self._arriving.wake()

    def on_message_complete(self) -> None:
        if (request := self._arriving) is None:
            return
        if self._is_discarding:
            self._is_discarding, self._idle_until = False, monotonic() + IDLE_S
        self._arriving, self._unparsed_bytes, request.has_ended = None, 0, True
        self._headers.clear()
        request.wake()

    # Reading

    def _parse(self, parser: httptools.HttpRequestParser, data: bytes | memoryview) -> None:
        if self._unparsed_bytes > 2 * MAX_HEADER_BYTES:
            raise _Invalid
        self._unparsed_bytes += len(data)
        while True:
            try:
                return parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = self._without_upgrade(parser) + data[upgrade.args[0] :]
                parser = self._parser = httptools.HttpRequestParser(self)

    def _without_upgrade(self, parser: httptools.HttpRequestParser) -> bytes:
        """The head that has just been read, as that of an ordinary request.

        The parser skips the body of a request that offers an upgrade, as Java's client does for HTTP/2.
        """
        method, url, headers = parser.get_method().decode(), self._url.decode("latin-1"), self._headers
        if method == "CONNECT":
            raise _Invalid
        headers.popall("Proxy-Connection", None)
        headers["Connection"] = "keep-alive" if parser.should_keep_alive() else "close"
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._url, self._headers = b"", CIMultiDict()
        head = f"{method} {url} HTTP/{parser.get_http_version()}\r\n{lines}\r\n"
        return head.encode(errors="surrogateescape")

    def _read_on(self) -> None:
        if self._ahead_bytes > _READ_AHEAD_BYTES and not self.transport.is_closing():
            self.transport.resume_reading()
        self._ahead_bytes = 0

    def _end_as_invalid(self) -> None:
        """The requests that came before are served first."""
        self._parser = None
        if (request := self._arriving) is not None:
            request.is_broken, request.keep_alive = True, False
            request.wake()

    # Serving

    def _serve_next(self) -> None:
        if self._requests:
            self._idle_until = math.inf
            self._task = self._port.requests.spawn(self._serve(self._requests.popleft()), "request")
        elif self._parser is None:
            if self._arriving is None:  # Otherwise the request whose body broke has had its answer.
                self._refuse_invalid()
            self._close(may_be_sending=True)

    def _refuse_invalid(self) -> None:
        request = HttpRequest("", "", "", "", self._headers, True, False, self.transport, self._read_on)
        body = Chat().error_body(Refusal(400, "invalid_http", _INVALID))
        SocketWriter(request, congested=False).reply(400, body)

    async def _serve(self, request: HttpRequest) -> None:
        self._writer = writer = SocketWriter(request, congested=self._congested)
        try:
            await self._port.handle(request, writer)
            if writer.congested:  # The next request must not add to what is unread.
                await writer.wait_for_client()
        except asyncio.CancelledError:
            pass  # The task would keep the error, whose traceback holds the task and the prompt in a cycle.
        finally:
            self._task = self._writer = None
            self._go_on_after(request, keep_alive=writer.close())

    def _go_on_after(self, request: HttpRequest, *, keep_alive: bool) -> None:
        if request.transport.is_closing():
            return
        self._read_on()
        if keep_alive:
            self._is_discarding, request.chunks = request is self._arriving, []
            self._idle_until = monotonic() + (LINGER_S if self._is_discarding else IDLE_S)
            self._serve_next()
        else:
            self._close(may_be_sending=self._arriving is not None or self._parser is None)

    def _close(self, *, may_be_sending: bool) -> None:
        self._parser, self._idle_until = None, monotonic() + LINGER_S
        self._requests.clear()
        if not may_be_sending:
            self.transport.close()
        elif self.transport.can_write_eof():
            self.transport.write_eof()


class _Invalid(Exception):
    """What the client has sent is over a limit, or is not served."""
