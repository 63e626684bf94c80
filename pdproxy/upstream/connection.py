"""A keep-alive connection to an engine, on httptools.

aiohttp's client costs several times the CPU for a request, and twice for a token: see docs/results.md.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import cast

import httptools

from pdproxy.upstream.exchange import Exchange, Fault, UpstreamError

_MAX_HEAD_BYTES = 1024 * 1024
_STALE_WITHIN_S = 1.0
_LINGER_S = 1.0
_KEPT_HEADERS = frozenset(
    {b"content-type", b"content-length", b"transfer-encoding"}
    | {b"retry-after", b"x-should-retry", b"x-pdproxy-reason"}
)


class Connection(asyncio.Protocol):
    __slots__ = (
        *("_chunks", "_complete", "_exchange", "_head_bytes", "_lingering", "_loop", "_on_closed"),
        *("_on_idle", "_own_chunks", "_parser", "_paused", "_reusable", "_reused_at", "_transport"),
        *("is_closing", "on_body", "reads"),
    )

    def __init__(
        self, on_idle: Callable[["Connection"], None], on_closed: Callable[["Connection"], None]
    ) -> None:
        self.reads = 0
        self._on_idle = on_idle
        self._on_closed = on_closed
        self._loop = asyncio.get_running_loop()
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append  # httptools calls this for every token.
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._exchange: Exchange | None = None
        self._lingering: asyncio.TimerHandle | None = None
        self._reused_at: float | None = None
        self._head_bytes = self._own_chunks = 0
        self._complete = self._reusable = self._paused = False

    def send(self, exchange: Exchange, request: Sequence[bytes]) -> None:
        self._exchange, exchange.carrier, exchange.sent = exchange, self, True
        self._reused_at = self._loop.time() if self.reads else None
        self._head_bytes = 0
        self._complete = False
        self._transport.writelines(request)

    def abandon(self) -> None:
        self._exchange = None
        self._transport.abort()

    def linger(self) -> None:
        if not self._complete:
            self.set_paused(False)
            self._lingering = self._loop.call_later(_LINGER_S, self.abandon)

    def set_paused(self, paused: bool) -> None:
        if paused != self._paused and not self.is_closing():
            self._paused = paused
            (self._transport.pause_reading if paused else self._transport.resume_reading)()

    # asyncio's callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self.is_closing = cast(asyncio.Transport, transport), transport.is_closing

    def data_received(self, data: bytes) -> None:
        """This runs for every token. A read's chunks go on together, so they cost the client one write."""
        self.reads += 1
        exchange, chunks = self._exchange, self._chunks
        if exchange is None or self._parser is None:
            self.abandon()
            return
        try:
            try:
                self._parser.feed_data(data)
            finally:
                if chunks:
                    body = b"".join(chunks[: self._own_chunks] if self._complete else chunks)
                    chunks.clear()
                    if not exchange.streaming:
                        exchange.collect(body)
                    elif exchange.on_events is not None:
                        exchange.on_events(body)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fail(UpstreamError(Fault.MALFORMED, f"the response is not HTTP: {error}"))
        except Exception as error:  # It belongs to whoever reads the events, and `error` takes it there.
            self._fail(error)
        else:
            if self._complete:
                self._end(exchange)
            elif not exchange.status:
                self._head_bytes += len(data)
                if self._head_bytes > _MAX_HEAD_BYTES:
                    self._fail(UpstreamError(Fault.MALFORMED, "the response's headers have no end"))

    def connection_lost(self, exc: Exception | None) -> None:
        exchange, self._exchange, self._parser = self._exchange, None, None
        self._on_closed(self)
        if exchange is None:
            return
        framed = exchange.headers.keys() & {b"content-length", b"transfer-encoding"}
        if exchange.status and not framed and exc is None:
            exchange.settle(None)
            return
        silent = not (exchange.status or self._head_bytes)
        stale = (
            silent and self._reused_at is not None and self._loop.time() - self._reused_at < _STALE_WITHIN_S
        )
        exchange.settle(UpstreamError(Fault.STALE if stale else Fault.DROPPED, "the connection closed"))

    # httptools' callbacks

    def on_message_begin(self) -> None:
        if self._complete:  # A response that nobody asked for must never reach the next request.
            self._reusable = False

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._exchange is not None and not self._complete and (name := name.lower()) in _KEPT_HEADERS:
            self._exchange.headers[name] = value

    def on_headers_complete(self) -> None:
        exchange = self._exchange
        if exchange is None or self._parser is None or self._complete:
            return
        if (status := self._parser.get_status_code()) >= 200:
            exchange.status = status
            if status == 200 and exchange.on_events is not None:
                content_type = exchange.headers.get(b"content-type", b"")
                exchange.streaming = content_type.lower().startswith(b"text/event-stream")

    def on_message_complete(self) -> None:
        if self._exchange is not None and self._exchange.status and self._parser and not self._complete:
            self._complete, self._reusable = True, self._parser.should_keep_alive()
            self._own_chunks = len(self._chunks)

    # After each read

    def _end(self, exchange: Exchange) -> None:
        self._exchange = None
        if self._lingering is not None:
            self._lingering.cancel()
            self._lingering = None
        # An engine may answer before it has read the whole request; what is left would open the next one.
        if self._reusable and not (self.is_closing() or self._transport.get_write_buffer_size()):
            if self._paused:
                self.set_paused(False)
            self._on_idle(self)
        else:
            self.abandon()
        exchange.settle(None)

    def _fail(self, error: Exception) -> None:
        if self._exchange is not None:
            self._exchange.settle(error)
        self.abandon()
