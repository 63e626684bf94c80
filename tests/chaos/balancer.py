"""A TCP balancer in front of a region's replicas. Other regions call it. Its connections can go silent."""

import asyncio
import contextlib
import itertools


class Balancer:
    def __init__(self, ports):
        """`ports` is a function that gives the replicas' ports."""
        self._ports, self._turns = ports, itertools.count()
        self._connections = set()
        self._silent = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def silence(self):
        """Drop all that the open connections carry from now on, as a NAT does that has lost its table."""
        self._silent |= self._connections

    async def _serve(self, reader, writer):
        connection, ports = asyncio.current_task(), self._ports()
        self._connections.add(connection)
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            if ports:
                port = ports[next(self._turns) % len(ports)]
                replica_reader, replica_writer = await asyncio.open_connection("127.0.0.1", port)
                with contextlib.closing(replica_writer):
                    await asyncio.gather(
                        self._copy(connection, reader, replica_writer, closes_when_silent=True),
                        self._copy(connection, replica_reader, writer, closes_when_silent=False),
                    )
        self._connections.discard(connection)
        self._silent.discard(connection)

    async def _copy(self, connection, reader, writer, closes_when_silent):
        """The caller of a silent connection never learns that the replica has closed it."""
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                if connection not in self._silent and not writer.is_closing():
                    writer.write(data)
        if closes_when_silent or connection not in self._silent:
            writer.close()
