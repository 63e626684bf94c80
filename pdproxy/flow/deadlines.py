"""The timers that keep an attempt from hanging."""

import asyncio
from collections.abc import Callable

from pdproxy.apis.stream import Stream
from pdproxy.flow.call import Sink

_LOOKS_PER_SILENCE = 4


class Deadline:
    """First a fixed wait; then, once tokens flow, a watch for silence that costs nothing per token."""

    __slots__ = ("_expire", "_timer")

    def __init__(self, wait_s: float, expire: Callable[[], None]) -> None:
        self._expire = expire
        self._timer = asyncio.get_running_loop().call_later(wait_s, expire)

    def watch(self, stream: Stream, sink: Sink, silence_s: float, quiet_looks: int = 0) -> None:
        self._timer.cancel()
        # While the client is slow we do not read, and the engine is not to blame.
        quiet_looks = 0 if stream.stirred or sink.congested else quiet_looks + 1
        stream.stirred = False
        if quiet_looks >= _LOOKS_PER_SILENCE:
            self._expire()
            return
        self._timer = asyncio.get_running_loop().call_later(
            silence_s / _LOOKS_PER_SILENCE, self.watch, stream, sink, silence_s, quiet_looks
        )

    def cancel(self) -> None:
        self._timer.cancel()
        self._expire = nothing  # Its owner holds the prompt, which a cycle would keep in memory.


def nothing() -> None:
    pass
