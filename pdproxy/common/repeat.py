"""Doing something again and again, until the task is cancelled."""

import asyncio
from collections.abc import Awaitable, Callable

Pause = float | Callable[[], Awaitable[object]]
"""The seconds between two runs, or a function that returns when the next run is due."""


async def repeat(action: Callable[[], Awaitable[object]], pause: Pause) -> None:
    task = asyncio.current_task()
    assert task is not None
    while True:
        await action()
        if task.cancelling():  # On Python 3.11, redis-py can swallow a cancellation.
            raise asyncio.CancelledError
        await (pause() if callable(pause) else asyncio.sleep(pause))
