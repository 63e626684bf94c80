"""Doing something with Redis again and again, until the task is cancelled."""

import asyncio
from collections.abc import Awaitable, Callable


async def repeat(action: Callable[[], Awaitable[object]], interval_s: float) -> None:
    """On Python 3.11 redis-py can swallow a cancellation (it uses `wait_for`), so the task is asked."""
    task = asyncio.current_task()
    assert task is not None
    while True:
        await action()
        if task.cancelling():
            raise asyncio.CancelledError
        await asyncio.sleep(interval_s)
