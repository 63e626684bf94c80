"""One request to an engine and its response."""

import asyncio
from collections.abc import Callable
from enum import StrEnum
from typing import Protocol

from msgspec import Struct

MAX_ANSWER_BYTES = 256 * 1024 * 1024


class Fault(StrEnum):
    UNREACHABLE = "unreachable"
    """No connection was made, so the engine cannot have seen the request."""
    STALE = "stale"
    """A reused connection closed at once, as when the engine had just given up on it."""
    DROPPED = "dropped"
    MALFORMED = "malformed"


class UpstreamError(Exception):
    def __init__(self, fault: Fault, detail: str) -> None:
        super().__init__(detail)
        self.fault = fault


class Carrier(Protocol):
    """What an exchange needs of its connection."""

    reads: int

    def abandon(self) -> None: ...
    def linger(self) -> None: ...
    def set_paused(self, paused: bool) -> None: ...


class Exchange(Struct, eq=False):
    """The body of a successful event stream goes to `on_events` from the socket's own callback. Any other
    body is collected. Closing the connection is how an engine is told to abort.
    """

    on_events: Callable[[bytes], None] | None
    on_done: Callable[[], None] | None = None
    done: bool = False
    error: Exception | None = None
    """What went wrong, if it ended without a complete response."""
    sent: bool = False
    """Whether any of the request was written."""
    status: int = 0
    headers: dict[bytes, bytes] = {}
    streaming: bool = False
    _chunks: list[bytes] = []
    _size_bytes: int = 0
    carrier: Carrier | None = None
    connecting: asyncio.Task[None] | None = None
    _waiter: asyncio.Future[None] | None = None

    @property
    def body(self) -> bytes:
        if len(self._chunks) != 1:
            self._chunks = [b"".join(self._chunks)]
        return self._chunks[0]

    @property
    def succeeded(self) -> bool:
        return self.done and self.error is None and self.status == 200

    async def wait(self) -> None:
        if not self.done:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter

    def wake(self) -> None:
        """End a `wait`, even if the exchange goes on."""
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def collect(self, data: bytes) -> None:
        self._chunks.append(data)
        self._size_bytes += len(data)
        if self._size_bytes > MAX_ANSWER_BYTES:
            raise UpstreamError(Fault.MALFORMED, f"the answer is larger than {MAX_ANSWER_BYTES} bytes")

    def abort(self) -> None:
        """End the exchange and close its connection. Does nothing to one that is complete."""
        if self.done:
            return
        carrier, connecting = self.carrier, self.connecting
        self.settle(UpstreamError(Fault.DROPPED, "aborted"))
        if carrier is not None:
            carrier.abandon()
        if connecting is not None:
            connecting.cancel()

    def finish(self) -> None:
        """All that matters has been read. The connection is reused if the response's end follows soon."""
        carrier = self.carrier
        self.settle(None)
        if carrier is not None:
            carrier.linger()

    def reads(self) -> int:
        """Changes whenever the server sends anything on this connection."""
        return 0 if self.carrier is None else self.carrier.reads

    def set_paused(self, paused: bool) -> None:
        if self.carrier is not None:
            self.carrier.set_paused(paused)

    def settle(self, error: Exception | None) -> None:
        if self.done:
            return
        on_done, self.done, self.error = self.on_done, True, error
        self.carrier = self.connecting = self.on_events = self.on_done = None
        self.wake()
        if on_done is not None:
            on_done()
