"""The client listener's connections: aiohttp's server, with bounds on slow senders and readers."""

import asyncio
import logging
import ssl
from collections.abc import Awaitable, Callable
from time import monotonic

from aiohttp import web

from pdproxy.apis import Chat
from pdproxy.apis.errors import Refusal

MAX_HEADERS = 128
MAX_HEADER_BYTES = 32 * 1024
_IDLE_S = 75.0
_BACKLOG = 8192

# aiohttp's complaints about malformed requests quote them, keys and all.
_quiet = logging.getLogger(__name__)
_quiet.disabled = True


class ClientConnection(web.RequestHandler):
    __slots__ = ("on_pressure", "unread", "waiting_since")

    def __init__(self, server: web.Server) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=_IDLE_S,
            access_log=None,  # type: ignore[arg-type]
            logger=_quiet,
            auto_decompress=False,  # The body reader does it, and only for a request that was let in.
            max_headers=MAX_HEADERS,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )
        self.on_pressure: Callable[[bool], None] | None = None
        self.waiting_since: float | None = monotonic()
        """Until its first request has come."""
        self.unread = 0, 0.0
        """The bytes that the client has yet to take, and since when it has taken none."""

    def pause_writing(self) -> None:
        super().pause_writing()
        if self.on_pressure is not None:
            self.on_pressure(True)

    def resume_writing(self) -> None:
        super().resume_writing()
        self.unread = 0, 0.0
        if self.on_pressure is not None:
            self.on_pressure(False)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        text = f"Invalid HTTP, or over {MAX_HEADERS} headers, or one of over {MAX_HEADER_BYTES} bytes."
        body = Chat().error_body(Refusal(400, "invalid_http", text))
        response = web.Response(status=400, body=body, content_type="application/json")
        response.force_close()
        return response


class Listener:
    def __init__(
        self, handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]], timeout_s: float
    ) -> None:
        self._server = web.Server(handle, handler_cancellation=True)
        self._timeout_s = timeout_s

    async def start(self, host: str, port: int, tls: ssl.SSLContext | None, *, reuse_port: bool) -> int:
        """Returns the port."""
        loop = asyncio.get_running_loop()
        self._socket = await loop.create_server(
            lambda: ClientConnection(self._server),
            host,
            port,
            ssl=tls,
            backlog=_BACKLOG,
            reuse_port=reuse_port,
        )
        self._timer = loop.call_later(self._timeout_s / 4, self._sweep)
        return int(self._socket.sockets[0].getsockname()[1])

    async def close(self) -> None:
        self._timer.cancel()
        self._socket.close()
        self._server.pre_shutdown()
        await self._server.shutdown(1.0)

    def _sweep(self) -> None:
        now = monotonic()
        for connection in self._server.connections:
            if not isinstance(connection, ClientConnection) or connection.transport is None:
                continue
            unread, (before, since) = connection.transport.get_write_buffer_size(), connection.unread
            if not before or unread < before:
                since = now
            connection.unread = unread, since
            if now - min(since, connection.waiting_since or now) > self._timeout_s:
                connection.transport.abort()
        self._timer = asyncio.get_running_loop().call_later(self._timeout_s / 4, self._sweep)
