"""Reading request bodies, within bounds on each one's size and pace and on their sum."""

import asyncio
from time import monotonic

from pdproxy.apis.body import HUGE_BYTES
from pdproxy.flow.context import RequestContext
from pdproxy.front import compression
from pdproxy.front.memory import Memory
from pdproxy.front.request import HttpRequest
from pdproxy.front.settings import FrontSettings

_SLOWEST_BYTES_PER_S = 16 * 1024


class BodyReader:
    def __init__(self, settings: FrontSettings, memory: Memory) -> None:
        self._memory = memory
        self._settings = settings

    async def read(self, request: HttpRequest, context: RequestContext) -> bytes:
        """The body, decompressed. The caller must release its memory, whether or not this raises."""
        if not (encoding := request.headers.get("content-encoding")):
            return await self.receive(request, context)
        compression.check(encoding)
        return await self.decompress(request, await self.receive(request, context), context)

    async def receive(self, request: HttpRequest, context: RequestContext) -> bytes:
        """The first half of `read`: the body as it was sent."""
        most_bytes, chunks, size = self._settings.max_body_bytes, [], 0
        if not request.has_ended and float(request.headers.get("content-length", 0)) > most_bytes:
            raise request.too_large(most_bytes)
        while True:
            chunks.append(chunk := request.take())
            if (size := size + len(chunk)) > most_bytes:
                raise request.too_large(most_bytes)
            self._memory.hold(context, len(chunk))
            if request.has_ended:
                return await asyncio.to_thread(b"".join, chunks) if size > HUGE_BYTES else b"".join(chunks)
            # A sender is timed out both for a long pause and for sending too slowly.
            on_pace_at = min(monotonic(), context.arrived_at + size / _SLOWEST_BYTES_PER_S)
            await request.wait(on_pace_at + self._settings.client_timeout_s)

    async def decompress(self, request: HttpRequest, raw: bytes, context: RequestContext) -> bytes:
        """A piece at a time, so that a body which expands hugely is stopped early, and stalls nobody."""
        if not (encoding := request.headers.get("content-encoding")):
            return raw
        compression.check(encoding)
        self._memory.release(context)
        pieces = []
        for piece in compression.decompress(raw, encoding):
            pieces.append(piece)
            if context.progress.buffered_bytes + len(piece) > self._settings.max_body_bytes:
                raise request.too_large(self._settings.max_body_bytes)
            self._memory.hold(context, len(piece))
            await asyncio.sleep(0)
        huge = context.progress.buffered_bytes > HUGE_BYTES
        return await asyncio.to_thread(b"".join, pieces) if huge else b"".join(pieces)
