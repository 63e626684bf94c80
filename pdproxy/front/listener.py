"""The client port: it accepts connections, and looks at each now and then, so that none needs a timer."""

import asyncio
import socket
import ssl
from time import monotonic

from pdproxy.common.tasks import Tasks
from pdproxy.front.connection import LINGER_S, ClientConnection, Handle

_BACKLOG = 8192
_LAST_ANSWERS_S = 2.0


class Listener:
    def __init__(self, handle: Handle, timeout_s: float) -> None:
        self._handle = handle
        self._timeout_s = timeout_s
        self._connections: set[ClientConnection] = set()
        self._requests = Tasks()

    async def start(self, host: str, port: int, tls: ssl.SSLContext | None, *, reuse_port: bool) -> int:
        """Returns the port."""
        self._server = await asyncio.get_running_loop().create_server(
            lambda: ClientConnection(self._handle, self._requests, self._connections, self._timeout_s),
            host,
            port,
            ssl=tls,
            backlog=_BACKLOG,
            reuse_port=reuse_port,
        )
        for listening in self._server.sockets:  # Each connection inherits this.
            listening.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._sweep()
        return int(self._server.sockets[0].getsockname()[1])

    async def close(self) -> None:
        self._timer.cancel()
        self._server.close()
        await self._requests.wait(_LAST_ANSWERS_S)
        for connection in [*self._connections]:
            connection.transport.close()
        await self._requests.close()

    def _sweep(self) -> None:
        now = monotonic()
        for connection in [*self._connections]:
            connection.check_pace(now)
        self._timer = asyncio.get_running_loop().call_later(min(self._timeout_s, LINGER_S) / 4, self._sweep)
