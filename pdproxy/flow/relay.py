"""Decode's events on their way to the client, from the engine's socket straight to the client's."""

from collections.abc import Callable

from pdproxy.apis.stream import Stream
from pdproxy.flow.writer import ResponseWriter
from pdproxy.upstream.exchange import Exchange

_TOKENS_BETWEEN_REPORTS = 128


class Relay:
    __slots__ = ("_due", "_exchange", "_on_progress", "_on_stopped", "_stream", "_writer")

    def __init__(
        self,
        stream: Stream,
        writer: ResponseWriter,
        on_progress: Callable[[int], None],
        on_stopped: Callable[[], None] | None = None,
    ) -> None:
        """`on_progress` gets the number of output tokens: at the first, and then about every 128.

        `on_stopped` is called when the stream has to wait for prefill's answer.
        """
        self._stream = stream
        self._writer = writer
        self._on_progress = on_progress
        self._on_stopped = on_stopped
        self._due = stream.position + 1
        self._exchange: Exchange | None = None

    def attach(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._writer.on_congestion = self._throttle

    def detach(self) -> None:
        self._writer.on_congestion = None

    def feed(self, data: bytes) -> None:
        """This runs for every token."""
        stream = self._stream
        stream.feed(data)
        if stream.position >= self._due:
            events, tokens = stream.position, stream.output_estimate()
            self._due = events + max(1, min(events, _TOKENS_BETWEEN_REPORTS * events // tokens))
            self._on_progress(tokens)
            if self._writer.congested:  # It may have been so before this attempt began.
                self._throttle()
        if stream.ended:
            if self._exchange is not None:
                self._exchange.finish()
        elif stream.backlog:
            self._throttle()
            if self._on_stopped is not None:
                self._on_stopped()

    def prefill_settled(self) -> None:
        self._stream.prefill_pending = False
        if self._stream.backlog:
            self.feed(b"")
            self._throttle()

    def _throttle(self) -> None:
        if self._exchange is not None:
            self._exchange.set_paused(self._writer.congested or bool(self._stream.backlog))
