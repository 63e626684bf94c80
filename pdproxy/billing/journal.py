"""An append-only file of lines. Any number of processes can write to it, each from a thread of its own."""

import asyncio
import fcntl
import os
import stat
from contextlib import suppress
from pathlib import Path

import structlog

from pdproxy.common.line_queue import LineQueue

FLUSH_EVERY_S = 0.1
MAX_WAITING_BYTES = 64 * 1024**2
_BATCH_LINES = 4096
_CLOSE_TIMEOUT_S = 5.0

log = structlog.get_logger()


class Journal(LineQueue):
    """Lines wait in memory while the disk fails."""

    def __init__(self, path: Path) -> None:
        """Raises OSError if the file cannot be appended to."""
        self.failing = False
        self.dropped_lines = 0
        self._path = path.expanduser().absolute()
        self._added_bytes = self._written_bytes = 0  # Each is changed by one thread only.
        os.close(self._open())
        super().__init__(f"journal {path.name}", FLUSH_EVERY_S)

    def append(self, line: bytes) -> None:
        """The line includes its newline."""
        if self._added_bytes - self._written_bytes > MAX_WAITING_BYTES:
            self.dropped_lines += 1
        else:
            self._added_bytes += len(line)
            self._lines.append(line)

    async def written(self, timeout_s: float) -> bool:
        """Whether the lines that wait now get to the disk. It does not wait for one that is failing."""
        wanted_bytes = self._added_bytes
        try:
            if not self.failing:
                await asyncio.wait_for(self._flushed(), timeout_s)
        except TimeoutError:
            self._fail("the disk does not answer")
        return self._written_bytes >= wanted_bytes

    def close(self) -> None:
        """Blocks until the lines are on disk, or it is clear that they will not be."""
        self._stop(_CLOSE_TIMEOUT_S)

    def _flush(self) -> None:
        try:
            self._append_waiting()
        except OSError as error:
            self._fail(error.strerror)
        else:
            if self.failing:
                log.info("journal_caught_up", file=str(self._path))
            self.failing = False

    def _fail(self, cause: str | None) -> None:
        if not self.failing:
            log.error("journal_failing", file=str(self._path), cause=cause)
        self.failing = True

    def _open(self) -> int:
        file = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o640)
        if not stat.S_ISREG(os.fstat(file).st_mode):
            os.close(file)
            raise OSError(0, "It is not a regular file")
        return file

    def _append_waiting(self) -> None:
        """The file is opened anew each time, so that renaming it is all that rotation takes."""
        file = self._open()
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            for _ in range(0, len(self._lines), _BATCH_LINES):
                self._write_batch(file)
        finally:
            os.close(file)

    def _write_batch(self, file: int) -> None:
        batch = [self._lines[at] for at in range(min(len(self._lines), _BATCH_LINES))]
        size = os.fstat(file).st_size
        torn = size > 0 and os.pread(file, 1, size - 1) != b"\n"  # A crash cut the last line short.
        rest = memoryview(b"\n" * torn + b"".join(batch))
        try:
            while rest:
                rest = rest[os.write(file, rest) :]
            os.fsync(file)  # A network file system tells only now that it is full.
        except OSError:
            with suppress(OSError):  # We hold the lock, so this removes only our half-written batch.
                os.ftruncate(file, size)
            raise
        for _ in batch:
            self._written_bytes += len(self._lines.popleft())
