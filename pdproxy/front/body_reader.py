"""Reading request bodies, within bounds on each one's size and pace and on their sum."""

import asyncio
from collections.abc import Awaitable
from functools import partial

from pdproxy.apis.body import HUGE_BYTES
from pdproxy.flow.context import RequestContext
from pdproxy.front import compression
from pdproxy.front.memory import Memory
from pdproxy.front.request import HttpRequest, too_large
from pdproxy.front.settings import FrontSettings


class BodyReader:
    def __init__(self, settings: FrontSettings, memory: Memory) -> None:
        self._memory = memory
        self._settings = settings

    def read(self, request: HttpRequest, context: RequestContext) -> Awaitable[bytes]:
        """The body, decompressed. The caller must release its memory, whether or not this raises."""
        if not (encoding := request.headers.get("content-encoding")):
            return self.receive(request, context)
        compression.check(encoding)
        return self._read_compressed(request, context)

    def receive(self, request: HttpRequest, context: RequestContext) -> Awaitable[bytes]:
        """The first half of `read`: the body as it was sent."""
        settings = self._settings
        return request.read(
            settings.max_body_bytes, settings.client_timeout_s, partial(self._memory.hold, context)
        )

    async def _read_compressed(self, request: HttpRequest, context: RequestContext) -> bytes:
        return await self.decompress(request, await self.receive(request, context), context)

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
                raise too_large(self._settings.max_body_bytes)
            self._memory.hold(context, len(piece))
            await asyncio.sleep(0)
        huge = context.progress.buffered_bytes > HUGE_BYTES
        return await asyncio.to_thread(b"".join, pieces) if huge else b"".join(pieces)
