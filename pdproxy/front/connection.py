"""A client's connection. It serves its requests in turn, each in a task of its own.

aiohttp's server costs more CPU for a request: see docs/results.md.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import cast

from multidict import CIMultiDict

from pdproxy.apis import Chat
from pdproxy.apis.errors import Refusal
from pdproxy.common.tasks import Tasks
from pdproxy.front.parser import INVALID, RequestParser
from pdproxy.front.request import HttpRequest
from pdproxy.front.settings import FrontSettings
from pdproxy.front.socket_writer import SocketWriter

IDLE_S = 75.0
LINGER_S = 10.0
"""How long a client may go on sending what nobody will read. Closing at once could destroy its answer."""
_READ_BYTES = 256 * 1024
_READ_AHEAD_BYTES = 2 * _READ_BYTES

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
    _parser: RequestParser

    def __init__(self, port: Port) -> None:
        self._port = port
        self._idle_until = monotonic() + port.settings.client_timeout_s
        """It is closed then. Infinite while a request is being served."""
        self._unread_bytes, self._unread_since = 0, 0.0
        """What the client has yet to take, and since when it has taken none."""
        self._task: asyncio.Task[None] | None = None
        self._writer: SocketWriter | None = None
        self._congested = False
        self._ahead_bytes = 0
        """Read since the request that is being served last took some of its body."""
        self._discarded: HttpRequest | None = None
        """A request that has been answered, and whose body is still on its way."""

    def look(self, now: float) -> None:
        """End it if it is idle or its client has stopped reading, and time its body and its signs of life."""
        before, self._unread_bytes = self._unread_bytes, self.transport.get_write_buffer_size()
        if not before or self._unread_bytes < before:
            self._unread_since = now
        if now - self._unread_since > self._port.settings.client_timeout_s:
            self.transport.abort()
        elif now > self._idle_until and not self.transport.is_closing():
            self.transport.close()
        elif self._parser.arriving is not None:
            self._parser.arriving.wake()  # Its reader knows how long the body may take.
        if self._writer is not None:
            self._writer.show_life(now, self._port.settings.keep_alive_s)

    # asyncio's callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._parser = RequestParser(self.transport, self._read_on)
        self._port.connections.add(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._port.buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self._parser.has_stopped:
            return
        self._ahead_bytes += nbytes
        self._parser.feed(self._port.buffer[:nbytes])
        if self._discarded is not None:
            self._discard(self._discarded)
        if self._task is None:
            self._serve_next()
        elif self._ahead_bytes > _READ_AHEAD_BYTES:
            self.transport.pause_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._port.connections.discard(self)
        self._parser.stop()
        if self._task is not None:
            self._task.cancel()
        self._task, self._ahead_bytes = None, 0
        del self.transport, self._parser, self._discarded  # A cycle would keep their buffers in memory.

    def pause_writing(self) -> None:
        self._set_congested(True)

    def resume_writing(self) -> None:
        self._unread_bytes = 0
        self._set_congested(False)

    def _set_congested(self, congested: bool) -> None:
        self._congested = congested
        if self._writer is not None:
            self._writer.set_congested(congested)

    # Reading

    def _read_on(self) -> None:
        if self._ahead_bytes > _READ_AHEAD_BYTES and not self.transport.is_closing():
            self.transport.resume_reading()
        self._ahead_bytes = 0

    def _discard(self, request: HttpRequest) -> None:
        request.chunks.clear()
        if request.has_ended:
            self._discarded, self._idle_until = None, monotonic() + IDLE_S

    # Serving

    def _serve_next(self) -> None:
        parser = self._parser
        if parser.requests:
            self._idle_until = math.inf
            self._task = self._port.requests.spawn(self._serve(parser.requests.popleft()), "request")
        elif parser.has_stopped:
            if parser.arriving is None:  # Otherwise the request whose body broke has had its answer.
                self._refuse_invalid()
            self._close()

    def _refuse_invalid(self) -> None:
        request = HttpRequest("", "", "", "", CIMultiDict(), True, False, self.transport, self._read_on)
        body = Chat().error_body(Refusal(400, "invalid_http", INVALID))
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
            self._discarded = None if request.has_ended else request
            self._idle_until = monotonic() + (IDLE_S if request.has_ended else LINGER_S)
            self._serve_next()
        else:
            self._close()

    def _close(self) -> None:
        may_be_sending = self._parser.arriving is not None or self._parser.has_stopped
        self._parser.stop()
        self._idle_until = monotonic() + LINGER_S
        if not may_be_sending:
            self.transport.close()
        elif self.transport.can_write_eof():
            self.transport.write_eof()
