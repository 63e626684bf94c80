"""Standard error for the supervisor, which must keep working when nobody reads it.

A write to a full pipe blocks. The workers log from a thread, but the supervisor forks and so cannot have
one. Nor can it make the pipe non-blocking, since other processes share it. So a timer ends a slow write.
"""

import os
import signal
import sys
from contextlib import suppress

WRITE_TIMEOUT_S = 0.1


def write_or_drop(line: bytes) -> None:
    """Write a line, or drop it if the reader is too slow or has gone. Call it from the main thread."""
    previous = signal.signal(signal.SIGALRM, _give_up)
    with suppress(OSError):
        try:
            signal.setitimer(signal.ITIMER_REAL, WRITE_TIMEOUT_S, WRITE_TIMEOUT_S)
            os.write(sys.stderr.fileno(), line + b"\n")
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous)


def _give_up(*_: object) -> None:
    signal.setitimer(signal.ITIMER_REAL, 0)
    raise TimeoutError
