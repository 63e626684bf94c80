"""The connections to one engine server."""

import asyncio
import ssl
from collections.abc import Callable, Mapping, Sequence

from yarl import URL

from pdproxy.common.tasks import Tasks
from pdproxy.upstream.connection import Connection
from pdproxy.upstream.exchange import Exchange, Fault, UpstreamError

IDLE_S = 3.0
"""The engines close a connection that has been idle for 5 s."""
_JOINED_BYTES = 32 * 1024  # Up to this size, a copy is cheaper than writing in pieces.


class Origin:
    def __init__(
        self, url: str, headers: Mapping[str, str], tls: ssl.SSLContext | None, connect_timeout_s: float
    ) -> None:
        parsed = URL(url)
        self._address = parsed.raw_host or "", parsed.port or 0
        self._tls = (tls or True) if parsed.scheme == "https" else None
        self._prefix = parsed.raw_path.rstrip("/")
        self._headers = _lines({"Host": parsed.host_port_subcomponent or "", **headers})
        self._connect_timeout_s = connect_timeout_s
        self._loop = asyncio.get_running_loop()
        self._open: set[Connection] = set()
        self._idle: dict[Connection, float] = {}
        self._tasks = Tasks()
        self._closed_reads = 0

    def post(
        self,
        path: str,
        headers: Mapping[str, str],
        body: Sequence[bytes],
        on_events: Callable[[bytes], None] | None = None,
        *,
        fresh: bool = False,
    ) -> Exchange:
        """Start a JSON request, on a new connection if `fresh`. The caller must `abort` it in the end."""
        size = sum(map(len, body))
        head = (
            f"POST {self._prefix}{path} HTTP/1.1\r\n{self._headers}{_lines(headers)}"
            f"Content-Type: application/json\r\nContent-Length: {size}\r\n\r\n"
        ).encode("utf-8", "surrogateescape")
        request = [head, *body] if size > _JOINED_BYTES else [b"".join((head, *body))]
        exchange = Exchange(on_events)
        if not fresh and (connection := self._take()):
            connection.send(exchange, request)
        else:
            exchange.connecting = self._tasks.spawn(self._connect(exchange, request), "connect")
        return exchange

    async def call(
        self, path: str, headers: Mapping[str, str], body: Sequence[bytes], *, fresh: bool = False
    ) -> Exchange:
        """The same, but it waits for the whole response. A caller that is cancelled aborts the request."""
        exchange = self.post(path, headers, body, fresh=fresh)
        try:
            await exchange.wait()
        finally:
            exchange.abort()
        return exchange

    def reads(self) -> int:
        """Grows whenever the server sends anything."""
        return self._closed_reads + sum(connection.reads for connection in self._open)

    def close_idle(self, older_than_s: float = 0.0) -> None:
        for connection, since in list(self._idle.items()):
            if self._loop.time() - since >= older_than_s:
                connection.abandon()

    def _take(self) -> Connection | None:
        while self._idle:
            connection, since = self._idle.popitem()
            if not connection.is_closing() and self._loop.time() - since < IDLE_S:
                return connection
            connection.abandon()
        return None

    async def _connect(self, exchange: Exchange, request: Sequence[bytes]) -> None:
        try:
            async with asyncio.timeout(self._connect_timeout_s):
                _, connection = await self._loop.create_connection(
                    lambda: Connection(self._on_idle, self._on_closed), *self._address, ssl=self._tls
                )
        except OSError as error:
            exchange.settle(UpstreamError(Fault.UNREACHABLE, f"cannot connect: {error or 'timed out'}"))
            return
        exchange.connecting = None
        if not connection.is_closing():
            self._open.add(connection)
            connection.send(exchange, request)
        else:
            exchange.settle(UpstreamError(Fault.UNREACHABLE, "the connection closed before the request"))

    def _on_idle(self, connection: Connection) -> None:
        self._idle[connection] = self._loop.time()

    def _on_closed(self, connection: Connection) -> None:
        self._open.discard(connection)
        self._idle.pop(connection, None)
        self._closed_reads += connection.reads


def _lines(headers: Mapping[str, str]) -> str:
    lines = ""
    for name, value in headers.items():
        lines += f"{name}: {value}\r\n"
    return lines
