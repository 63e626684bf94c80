"""Doing something again and again, until the task is cancelled or a condition holds."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

_LOOK_S = 0.01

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


async def wait_until(holds: Callable[[], object], timeout_s: float | None = None) -> bool:
    """For a state whose change nothing announces. False if the time ran out first."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while not holds():
                await asyncio.sleep(_LOOK_S)
    return bool(holds())


async def wait_for_event(event: asyncio.Event, timeout_s: float | None) -> bool:
    """False if the time ran out first."""
    try:
        async with asyncio.timeout(timeout_s):
            return await event.wait()
    except TimeoutError:
        return False
