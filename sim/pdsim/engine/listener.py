"""An HTTP port that can die abruptly and come back at the same address."""

import socket
import struct
from asyncio import BaseTransport
from contextlib import suppress

from aiohttp import web


class Listener:
    def __init__(self, host: str, port: int) -> None:
        self.host = host
        self.port = port
        self._runner: web.AppRunner | None = None
        self._placeholder: socket.socket | None = None

    async def open(self, app: web.Application, keep_alive_s: float) -> None:
        if self._placeholder is None:
            # Bound but never listening: while the engine is dead, connections are refused and the
            # kernel gives the port to nobody else.
            self._placeholder = socket.socket(socket.AF_INET6 if ":" in self.host else socket.AF_INET)
            self._placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._placeholder.bind((self.host, self.port))
            self.port = self._placeholder.getsockname()[1]
        self._runner = web.AppRunner(
            app,
            handler_cancellation=True,
            keepalive_timeout=keep_alive_s,
            access_log=None,
            shutdown_timeout=1,
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, self.host, self.port, backlog=2048, reuse_address=True).start()

    async def kill(self) -> None:
        runner, self._runner = self._runner, None
        if runner is None or runner.server is None:
            return
        for site in runner.sites:
            await site.stop()
        for connection in runner.server.connections:
            reset(connection.transport)
        await runner.cleanup()

    def free_port(self) -> None:
        if self._placeholder is not None:
            self._placeholder.close()
            self._placeholder = None


def reset(transport: BaseTransport | None) -> None:
    """Close with a TCP reset."""
    if transport is None:
        return
    with suppress(OSError):
        linger = struct.pack("ii", 1, 0)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    transport.abort()  # type: ignore[attr-defined]
