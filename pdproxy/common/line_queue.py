"""Lines that wait in memory for a thread to write them, so that a slow disk or reader stalls no request."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections import deque
from concurrent.futures import Future


class LineQueue(ABC):
    """A subclass says where the lines go, and how many may wait."""

    def __init__(self, name: str, flush_every_s: float) -> None:
        self._lines: deque[bytes] = deque()
        self._closing = False
        self._woken = threading.Event()
        self._waiters: deque[Future[None]] = deque()
        self._thread = threading.Thread(target=self._run, args=(flush_every_s,), name=name, daemon=True)
        self._thread.start()

    @property
    def waiting_lines(self) -> int:
        return len(self._lines)

    async def _flushed(self) -> None:
        """Flush now, and wait until the thread has dealt with the lines so far."""
        self._waiters.append(waiter := Future[None]())
        self._woken.set()
        await asyncio.wrap_future(waiter)

    def _stop(self, timeout_s: float) -> None:
        """Flush once more. This blocks, and whatever is in `_lines` afterwards was not written."""
        self._closing = True
        self._woken.set()
        self._thread.join(timeout_s)

    def _run(self, flush_every_s: float) -> None:
        closing = False
        while not closing:
            self._woken.wait(flush_every_s)
            self._woken.clear()
            closing = self._closing
            waiters = [self._waiters.popleft() for _ in range(len(self._waiters))]
            if self._lines:
                self._flush()
            for waiter in waiters:
                if waiter.set_running_or_notify_cancel():
                    waiter.set_result(None)

    @abstractmethod
    def _flush(self) -> None:
        """Write the waiting lines and remove them. It runs in the thread, and must not raise."""
