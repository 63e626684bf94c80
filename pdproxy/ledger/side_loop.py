"""Keeping some state in step with Redis, away from the requests' path.

Rate limits, usage totals, the admin API's changes, spilled sessions and prompt lengths each have one.
"""

import asyncio
from collections.abc import Awaitable, Callable

from pdproxy.common.repeat import Pause, repeat
from pdproxy.common.tasks import Tasks
from pdproxy.ledger.client import REDIS_ERRORS


class SideLoop:
    def __init__(
        self,
        name: str,
        exchange: Callable[[], Awaitable[None]],
        *,
        timeout_s: float | None = None,
        on_change: Callable[[Exception | None], None] = lambda error: None,
    ) -> None:
        """`on_change` gets the error when exchanges begin to fail, and None when they work again."""
        self.failing = False
        """The last exchange failed. Some of it may have reached Redis, and Redis may have lost its data."""
        self._name = name
        self._exchange = exchange
        self._timeout_s = timeout_s
        self._on_change = on_change
        self._turn = asyncio.Lock()
        self._tasks = Tasks()

    def start(self, pause: Pause) -> None:
        self._tasks.keep_running(lambda: repeat(self.exchange, pause), self._name)

    async def close(self) -> None:
        await self._tasks.close()

    async def exchange(self) -> bool:
        """Run one exchange now, after any that is under way. False if Redis could not be used."""
        problem = None
        try:
            async with asyncio.timeout(self._timeout_s), self._turn:
                await self._exchange()
        except REDIS_ERRORS as error:
            problem = error
        if self.failing != (problem is not None):
            self.failing = not self.failing
            self._on_change(problem)
        return not self.failing
