"""Reading request bodies, within bounds on each one's size and pace and on their sum."""

import asyncio
from time import monotonic

from aiohttp import web
from aiohttp.http import HttpProcessingError

from pdproxy.apis.body import HUGE_BYTES
from pdproxy.apis.errors import Refusal
from pdproxy.flow.context import RequestContext
from pdproxy.front import compression
from pdproxy.front.memory import Memory
from pdproxy.front.settings import FrontSettings

_SLOWEST_BYTES_PER_S = 16 * 1024


class BodyReader:
    def __init__(self, settings: FrontSettings, memory: Memory) -> None:
        self._memory = memory
        self._settings = settings

    async def read(self, request: web.BaseRequest, context: RequestContext) -> bytes:
        """The body, decompressed. The caller must release its memory, whether or not this raises."""
        if not (encoding := request.headers.get("content-encoding")):
            return await self.receive(request, context)
        compression.check(encoding)
        return await self.decompress(request, await self.receive(request, context), context)

    async def receive(self, request: web.BaseRequest, context: RequestContext) -> bytes:
        """The first half of `read`: the body as it was sent."""
        if (request.content_length or 0) > self._settings.max_body_bytes:
            raise self._too_large()
        content, chunks, size = request.content, [], 0
        if "Expect" in request.headers and request.transport is not None and not content.is_eof():
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            while not content.at_eof():
                chunk = content.read_nowait() or await self._more(request, context, size)
                chunks.append(chunk)
                size += len(chunk)
                if size > self._settings.max_body_bytes:
                    raise self._too_large()
                self._memory.hold(context, len(chunk))
        except (web.RequestPayloadError, HttpProcessingError):
            raise Refusal(400, "invalid_http", "The body's chunking is broken.") from None
        return await asyncio.to_thread(b"".join, chunks) if size > HUGE_BYTES else b"".join(chunks)

    async def _more(self, request: web.BaseRequest, context: RequestContext, size: int) -> bytes:
        """A sender is timed out both for a long pause and for sending too slowly."""
        behind_s = max(0.0, monotonic() - context.arrived_at - size / _SLOWEST_BYTES_PER_S)
        try:
            async with asyncio.timeout(self._settings.client_timeout_s - behind_s):
                return await request.content.readany()
        except TimeoutError:
            raise Refusal(408, "slow_client", "The request's body came too slowly.") from None

    async def decompress(self, request: web.BaseRequest, raw: bytes, context: RequestContext) -> bytes:
        """A piece at a time, so that a body which expands hugely is stopped early, and stalls nobody."""
        if not (encoding := request.headers.get("content-encoding")):
            return raw
        compression.check(encoding)
        self._memory.release(context)
        pieces = []
        for piece in compression.decompress(raw, encoding):
            pieces.append(piece)
            if context.progress.buffered_bytes + len(piece) > self._settings.max_body_bytes:
                raise self._too_large()
            self._memory.hold(context, len(piece))
            await asyncio.sleep(0)
        huge = context.progress.buffered_bytes > HUGE_BYTES
        return await asyncio.to_thread(b"".join, pieces) if huge else b"".join(pieces)

    def _too_large(self) -> Refusal:
        return Refusal(
            413, "body_too_large", f"The body is larger than {self._settings.max_body_bytes} bytes."
        )
