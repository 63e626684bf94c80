"""An HTTP request on the client port. Its head has arrived, and its body may still be on its way."""

import asyncio
from collections.abc import Callable, Mapping
from time import monotonic

from msgspec import Struct
from multidict import CIMultiDict
from yarl import URL

from pdproxy.apis.errors import Refusal

_SHORT_BODY_BYTES = 1024 * 1024
_SHORT_BODY_S = 10.0


class HttpRequest(Struct, eq=False):
    method: str
    target: str
    """The path and the query, as they were sent."""
    path: str
    """Without its percent escapes."""
    address: str
    headers: CIMultiDict[str]
    is_http_1_1: bool
    keep_alive: bool
    """Whether the connection takes another request after this one."""
    transport: asyncio.Transport
    _on_taken: Callable[[], None]
    has_ended: bool = False
    """All of its body has arrived."""
    is_broken: bool = False
    """The rest of its body is not valid HTTP."""
    chunks: list[bytes] = []
    """What has arrived of its body, and has not been taken."""
    _waiter: asyncio.Future[None] | None = None

    def __repr__(self) -> str:
        return f"<{self.method} request>"  # The fields hold prompts and keys.

    @property
    def query(self) -> Mapping[str, str]:
        return URL.build(query_string=self.target.partition("?")[2], encoded=True).query

    def take(self) -> bytes:
        """What has arrived of the body since the last call. The connection reads on only as it is taken."""
        taken, self.chunks = self.chunks, []
        self._on_taken()
        return b"".join(taken)

    async def wait(self, until: float) -> None:
        """Wait for more of the body, or raise a Refusal. It needs no timer, since the listener wakes it."""
        if self._waiter is None and self.is_http_1_1 and "Expect" in self.headers:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while not (self.chunks or self.has_ended):
            if self.is_broken:
                raise self._refused(400, "invalid_http", "The body's chunking is broken.")
            if monotonic() > until:
                raise self._refused(408, "slow_client", "The request's body came too slowly.")
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def read(self) -> bytes:
        """A short body, for a route that has no request context. `BodyReader` reads the others."""
        body, until = b"", monotonic() + _SHORT_BODY_S
        while len(body := body + self.take()) <= _SHORT_BODY_BYTES:
            if self.has_ended:
                return body
            await self.wait(until)
        raise self.too_large(_SHORT_BODY_BYTES)

    def too_large(self, most_bytes: int) -> Refusal:
        return self._refused(413, "body_too_large", f"The body is larger than {most_bytes} bytes.")

    def _refused(self, status: int, reason: str, message: str) -> Refusal:
        self.keep_alive = False  # The rest of its body will not be read.
        return Refusal(status, reason, message)
