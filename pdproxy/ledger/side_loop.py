"""Keeping some state in step with Redis, away from the requests' path.

Rate limits, usage totals, the admin API's changes, spilled sessions and prompt lengths each have one.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from pdproxy.common.repeat import Pause, repeat
from pdproxy.common.tasks import Tasks
from pdproxy.ledger.guard import Events, Guard, RedisAway


class SideLoop(Guard):
    def __init__(
        self,
        name: str,
        exchange: Callable[[], Awaitable[None]],
        *,
        timeout_s: float | None = None,
        events: Events | None = None,
    ) -> None:
        super().__init__(timeout_s, events=events)
        self._name = name
        self._exchange = exchange
        self._tasks = Tasks()

    def start(self, pause: Pause) -> None:
        self._tasks.keep_running(lambda: repeat(self.exchange, pause), self._name)

    async def close(self) -> None:
        await self._tasks.close()

    async def exchange(self) -> bool:
        """Run one exchange now, after any that is under way. False if Redis could not be used."""
        with suppress(RedisAway):
            await self.call(self._exchange)
        return not self.failing
