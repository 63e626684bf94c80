"""The one way to start a background task. The linter refuses `asyncio.create_task` anywhere else.

Every task has a name and an owner that ends it. A task that fails is logged, and a task that must
keep running is started again.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from time import monotonic
from typing import Any, TypeVar

import structlog

FIRST_RESTART_S = 0.1
LONGEST_RESTART_S = 10.0

T = TypeVar("T")

log = structlog.get_logger()


class Tasks:
    """The background tasks of one owner, which calls `close` when it stops."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._running)

    def spawn(self, work: Coroutine[Any, Any, T], name: str) -> asyncio.Task[T]:
        """Run `work` once. An exception that escapes it is a bug, and is logged."""
        task = asyncio.create_task(work, name=name)  # noqa: TID251
        self._running.add(task)
        task.add_done_callback(self._ended)
        return task

    def keep_running(self, work: Callable[[], Awaitable[object]], name: str) -> asyncio.Task[None]:
        """Run `work()` until it returns. After each failure, log it, pause, and run it again."""
        return self.spawn(_restarting(work, name), name)

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def wait(self, timeout_s: float) -> None:
        """Give the tasks this long to end by themselves."""
        if self._running:
            await asyncio.wait(self._running, timeout=timeout_s)

    async def close(self) -> None:
        """Cancel the tasks, and wait until they have ended."""
        self.cancel()
        while self._running:
            await asyncio.wait(self._running)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            log.error("task_failed", task=task.get_name(), exc_info=error)


async def _restarting(work: Callable[[], Awaitable[object]], name: str) -> None:
    pause_s = FIRST_RESTART_S
    while True:
        began = monotonic()
        try:
            await work()
            return
        except Exception:
            if monotonic() - began > LONGEST_RESTART_S:
                pause_s = FIRST_RESTART_S
            log.exception("task_failed", task=name, restart_in_s=pause_s)
        if (task := asyncio.current_task()) and task.cancelling():  # It failed while it was being ended.
            raise asyncio.CancelledError
        await asyncio.sleep(pause_s)
        pause_s = min(2 * pause_s, LONGEST_RESTART_S)
