"""Reading request bodies, within bounds on each one's size and pace and on their sum."""

import asyncio

from aiohttp import web
from aiohttp.http import HttpProcessingError

from pdproxy.apis.body import HUGE_BYTES
from pdproxy.apis.errors import Refusal, busy
from pdproxy.front.settings import FrontSettings

_SLOWEST_BYTES_PER_S = 16 * 1024


class Intake:
    def __init__(self, settings: FrontSettings) -> None:
        self.buffered_bytes = 0
        self._settings = settings

    async def read(self, request: web.BaseRequest) -> bytes:
        """The caller must `release` the body's length when the request has ended."""
        if (request.content_length or 0) > self._settings.max_body_bytes:
            raise self._too_large()
        content, chunks, size = request.content, [], 0
        try:
            if "Expect" in request.headers and request.transport is not None and not content.is_eof():
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            started_at = asyncio.get_running_loop().time()
            while not content.at_eof():
                chunk = content.read_nowait() or await self._more(request, started_at, size)
                chunks.append(chunk)
                size += len(chunk)
                self.buffered_bytes += len(chunk)
                if size > self._settings.max_body_bytes:
                    raise self._too_large()
                if self.buffered_bytes > self._settings.max_buffered_bytes:
                    raise busy(503, "memory_full", "The proxy holds too many requests. Try again shortly.")
            return await asyncio.to_thread(b"".join, chunks) if size > HUGE_BYTES else b"".join(chunks)
        except BaseException as error:
            self.release(size)
            if isinstance(error, web.RequestPayloadError | HttpProcessingError):
                raise Refusal(400, "invalid_http", "The body's chunking or compression is broken.") from None
            raise

    def release(self, size: int) -> None:
        self.buffered_bytes -= size

    async def _more(self, request: web.BaseRequest, started_at: float, size: int) -> bytes:
        """A pause has a limit, and so has a trickle."""
        earned = min(asyncio.get_running_loop().time(), started_at + size / _SLOWEST_BYTES_PER_S)
        try:
            async with asyncio.timeout_at(earned + self._settings.client_timeout_s):
                return await request.content.readany()
        except TimeoutError:
            raise Refusal(408, "slow_client", "The request's body came too slowly.") from None

    def _too_large(self) -> Refusal:
        return Refusal(
            413, "body_too_large", f"The body is larger than {self._settings.max_body_bytes} bytes."
        )
