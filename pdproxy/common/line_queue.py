"""Lines that wait in memory for a thread to write them, so that a slow disk or reader stalls no request."""

import threading
from abc import ABC, abstractmethod
from collections import deque


class LineQueue(ABC):
    """A subclass says where the lines go, and how many may wait."""

    def __init__(self, name: str, flush_every_s: float) -> None:
        self._lines: deque[bytes] = deque()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(flush_every_s,), name=name, daemon=True)
        self._thread.start()

    @property
    def waiting_lines(self) -> int:
        return len(self._lines)

    def _stop(self, timeout_s: float) -> None:
        """Flush once more. This blocks, and whatever is in `_lines` afterwards was not written."""
        self._closing.set()
        self._thread.join(timeout_s)

    def _run(self, flush_every_s: float) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(flush_every_s)
            if self._lines:
                self._flush()

    @abstractmethod
    def _flush(self) -> None:
        """Write the waiting lines and remove them. It runs in the thread, and must not raise."""
