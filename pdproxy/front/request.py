"""An HTTP request on the client port. Its head has arrived, and its body may still be on its way."""

import asyncio
from collections.abc import Callable, Mapping
from time import monotonic

from msgspec import Struct
from multidict import CIMultiDict
from yarl import URL

from pdproxy.apis.body import HUGE_BYTES
from pdproxy.apis.errors import Refusal

_SLOWEST_BYTES_PER_S = 16 * 1024


class HttpRequest(Struct, eq=False):
    method: str
    target: str
    """The path and the query, as they were sent."""
    path: str
    """Without its percent escapes."""
    address: str
    headers: CIMultiDict[str]
    is_http_1_1: bool
    may_keep_alive: bool
    transport: asyncio.Transport
    _on_taken: Callable[[], None]
    has_ended: bool = False
    """All of its body has arrived."""
    is_broken: bool = False
    """The rest of its body is not valid HTTP."""
    chunks: list[bytes] = []
    """What has arrived of its body, and has not been taken."""
    _was_read: bool = False
    _waiter: asyncio.Future[None] | None = None

    def __repr__(self) -> str:
        return f"<{self.method} request>"  # The fields hold prompts and keys.

    @property
    def query(self) -> Mapping[str, str]:
        return URL.build(query_string=self.target.partition("?")[2], encoded=True).query

    @property
    def keep_alive(self) -> bool:
        """Whether the connection takes another request after this one.

        An unread body is discarded, but not one that was given up half way, or that may never come.
        """
        is_whole = self.has_ended or not (self._was_read or self.is_broken or "Expect" in self.headers)
        return is_whole and self.may_keep_alive

    async def read(
        self,
        most_bytes: int = 1024 * 1024,
        timeout_s: float = 10.0,
        hold: Callable[[int], None] | None = None,
    ) -> bytes:
        """The body as it was sent, or a Refusal. `hold` is told the size of each part, and may refuse it."""
        self._was_read, began_at, parts, size = True, monotonic(), [], 0
        if not self.has_ended and float(self.headers.get("content-length", 0)) > most_bytes:
            raise too_large(most_bytes)
        while True:
            part, self.chunks = b"".join(self.chunks), []
            self._on_taken()  # The connection reads on only as the body is taken.
            if (size := size + len(part)) > most_bytes:
                raise too_large(most_bytes)
            if hold is not None:
                hold(len(part))
            if part:  # Joining a single part copies nothing.
                parts.append(part)
            if self.has_ended:
                return await asyncio.to_thread(b"".join, parts) if size > HUGE_BYTES else b"".join(parts)
            # A sender is timed out both for a long pause and for sending too slowly.
            await self._wait(min(monotonic(), began_at + size / _SLOWEST_BYTES_PER_S) + timeout_s)

    async def _wait(self, until: float) -> None:
        """Wait for more of the body. It needs no timer, since the listener wakes it."""
        if self._waiter is None and self.is_http_1_1 and "Expect" in self.headers:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while not (self.chunks or self.has_ended):
            if self.is_broken:
                raise Refusal(400, "invalid_http", "The body's chunking is broken.")
            if monotonic() > until:
                raise Refusal(408, "slow_client", "The request's body came too slowly.")
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


def too_large(most_bytes: int) -> Refusal:
    return Refusal(413, "body_too_large", f"The body is larger than {most_bytes} bytes.")
