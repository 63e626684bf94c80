"""One pipelined connection to Redis that hands over replies and events in the order they came.

That order is what keeps a mirror exact, and redis-py cannot give it: it reads subscriptions on a
connection of their own. A call here also takes a third of its CPU; bench/ledger.py compares the two.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from ssl import SSLContext
from typing import Any, cast

import hiredis

from pdproxy.ledger.url import Address, Login

Argument = str | bytes | int


class LinkError(Exception):
    """Redis cannot be used over this connection."""


class Link(asyncio.Protocol):
    """Any error reply ends the link, since later calls build on earlier ones."""

    _transport: asyncio.Transport

    def __init__(self, address: Address) -> None:
        self.address = address
        self.on_event: Callable[[bytes], None] = _ignore
        self.on_end: Callable[[], None] = lambda: None
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Resolves to the reason."""
        self._reader = hiredis.Reader(notEnoughData=_INCOMPLETE)
        self._on_replies: deque[Callable[[Any], None]] = deque()

    def send(self, command: tuple[Argument, ...], on_reply: Callable[[Any], None]) -> None:
        """`on_reply` runs before any later event is handled, or never if the link ends first."""
        if not self._transport.is_closing():
            self._on_replies.append(on_reply)
            self._transport.write(hiredis.pack_command(command))  # type: ignore[arg-type]

    async def ask(self, *commands: tuple[Argument, ...]) -> list[Any]:
        """Send the commands together, and return their replies."""
        replies: list[asyncio.Future[Any]] = [asyncio.Future() for _ in commands]
        for command, reply in zip(commands, replies, strict=True):
            self.send(command, reply.set_result)
        await self.wait(replies[-1])
        return [reply.result() for reply in replies]

    async def wait(self, future: asyncio.Future[Any]) -> None:
        """Wait for the future, or raise if the link ends first."""
        await asyncio.wait([future, self.ended], return_when=asyncio.FIRST_COMPLETED)
        if not future.done():
            raise LinkError(self.ended.result())

    def ignore_pending(self) -> None:
        """Drop the replies to what was sent so far, and all further events."""
        self.on_event = _ignore
        self._on_replies = deque([_ignore] * len(self._on_replies))

    def end(self, reason: str) -> None:
        if not self.ended.done():
            self.ended.set_result(reason)
            self._transport.abort()
            self.on_end()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.end(str(exc or "Redis closed the connection"))

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        try:
            while not self.ended.done() and (message := self._reader.gets()) is not _INCOMPLETE:
                self._dispatch(message)
        except hiredis.ProtocolError:
            self.end("the server does not speak Redis's protocol")
        except LinkError as error:
            self.end(str(error))

    def _dispatch(self, message: Any) -> None:
        if isinstance(message, hiredis.ReplyError):
            raise LinkError(_explain(str(message)))
        if not isinstance(message, hiredis.PushNotification) or message[0] == b"ssubscribe":
            self._on_replies.popleft()(message)
        elif message[0] == b"smessage":
            self.on_event(message[2])
        elif message[0] == b"sunsubscribe":
            raise LinkError("the pool's slot moved to another shard")


_INCOMPLETE = object()


def _ignore(message: Any) -> None:
    pass


def _explain(error: str) -> str:
    if error.startswith("ERR unknown command"):  # The rest quotes the arguments, and so the password.
        return "the server lacks a command; pdproxy needs Redis 7 or Valkey"
    if error.startswith("NOAUTH"):
        return "the server wants a password; add :PASSWORD@ to the URL, or sentinel_password for a Sentinel"
    if error.startswith("MOVED"):
        return f"{error} (for Redis Cluster, the URL must start with redis+cluster://)"
    return error


async def open_link(address: Address, login: Login, tls: SSLContext | None, db: int = 0) -> Link:
    loop = asyncio.get_running_loop()
    _, link = await loop.create_connection(lambda: Link(address), *address, ssl=tls)
    auth = ("AUTH", login.username or "default", login.password) if login.password else ()
    select = [("SELECT", db)] if db else []
    try:
        await link.ask(("HELLO", 3, *auth), *select)
    except BaseException:
        link.end("no greeting")
        raise
    return link
