"""Puts each usage record where it outlives the process: in the usage file, or else in the log."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic

from pdproxy.apis.errors import Refusal, busy
from pdproxy.billing.journal import Journal
from pdproxy.common.repeat import wait_for_event
from pdproxy.common.tasks import Tasks

DISK_TIMEOUT_S = 10.0
"""A disk that takes longer is treated like a full one."""
KEEP_TIMEOUT_S = 30.0
"""How long the end of an answer waits for its record."""
_RETRY_S = 1.0


class UsageFile:
    """The records that come in during one write share the next, so a slow disk delays each by two at most."""

    def __init__(self, journal: Journal, write_to_log: Callable[[list[bytes]], Awaitable[bool]]) -> None:
        self._journal = journal
        self._write_to_log = write_to_log
        self._lines: list[bytes] = []
        self._has_lines = asyncio.Event()
        self._lines_kept = asyncio.Event()
        """For the lines that are still in `_lines`."""
        self._all_kept = asyncio.Event()
        """For every line so far."""
        self._all_kept.set()
        self._writing_since: float | None = None
        self._tasks = Tasks()
        self._tasks.keep_running(self._run, "usage file")

    def append(self, line: bytes) -> None:
        self._journal.append(line)
        self._lines.append(line)
        self._all_kept = self._lines_kept
        self._has_lines.set()

    async def wait_until_kept(self) -> None:
        """Wait for the records so far. Raises a Refusal if neither the file nor the log takes them."""
        if not await wait_for_event(self._all_kept, KEEP_TIMEOUT_S):
            raise _unrecorded()

    def check(self) -> None:
        """Raises a Refusal while no record can be kept, so that no work is done in vain."""
        if self._writing_since is not None and monotonic() - self._writing_since > KEEP_TIMEOUT_S:
            raise _unrecorded()

    async def close(self) -> bool:
        """Whether every record was kept."""
        await wait_for_event(self._all_kept, KEEP_TIMEOUT_S)
        await self._tasks.close()
        return self._all_kept.is_set()

    async def _run(self) -> None:
        dropped_lines = 0
        while True:
            await self._has_lines.wait()
            self._has_lines.clear()
            lines, kept, self._writing_since = self._lines, self._lines_kept, monotonic()
            self._lines, self._lines_kept = [], asyncio.Event()
            dropped_before, dropped_lines = dropped_lines, self._journal.dropped_lines
            if dropped_lines > dropped_before or not await self._journal.written(DISK_TIMEOUT_S):
                while not await self._write_to_log(lines):
                    await asyncio.sleep(_RETRY_S)
            self._writing_since = None
            kept.set()


def _unrecorded() -> Refusal:
    return busy(503, "usage_unwritable", "The proxy cannot record usage now.", 10)
