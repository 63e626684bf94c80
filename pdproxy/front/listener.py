"""The client port: it accepts connections, and looks at each now and then, so that none needs a timer."""

import asyncio
import socket
import ssl
from functools import partial
from time import monotonic

from pdproxy.common.repeat import repeat
from pdproxy.common.tasks import Tasks
from pdproxy.front.connection import IDLE_S, ClientConnection, Handle, Port
from pdproxy.front.settings import FrontSettings

_BACKLOG = 8192
_LAST_ANSWERS_S = 2.0
_LOOKS_PER_LIMIT = 8
_LOOKS_PER_TURN = 128


class Listener:
    def __init__(self, handle: Handle, settings: FrontSettings) -> None:
        self._port = Port(handle, settings)
        self._looking = Tasks()

    async def start(self, tls: ssl.SSLContext | None = None, *, reuse_port: bool = False) -> int:
        """Returns the port."""
        settings = self._port.settings
        self._server = await asyncio.get_running_loop().create_server(
            partial(ClientConnection, self._port),
            settings.host,
            settings.port,
            ssl=tls,
            backlog=_BACKLOG,
            reuse_port=reuse_port,
        )
        for listening in self._server.sockets:  # Each connection inherits this.
            listening.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        pause_s = min(settings.client_timeout_s, settings.keep_alive_s, IDLE_S) / _LOOKS_PER_LIMIT
        self._looking.keep_running(partial(repeat, self._look, pause_s), "connections")
        return int(self._server.sockets[0].getsockname()[1])

    async def close(self) -> None:
        self._server.close()
        await self._port.requests.wait(_LAST_ANSWERS_S)
        await self._looking.close()
        for connection in [*self._port.connections]:
            connection.transport.close()
        await self._port.requests.close()

    async def _look(self) -> None:
        for number, connection in enumerate([*self._port.connections], 1):
            if connection in self._port.connections:
                connection.look(monotonic())
            if number % _LOOKS_PER_TURN == 0:
                await asyncio.sleep(0)
