"""The one guard round calls to Redis, other than the ledger's own. An outage must not hold anything up."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import NamedTuple, TypeVar

import structlog

from pdproxy.ledger.client import REDIS_ERRORS

T = TypeVar("T")

log = structlog.get_logger()


class RedisAway(ConnectionError):
    """It names no cause, since Redis quotes a refused command's arguments, which can hold prompts."""


class Events(NamedTuple):
    """What is logged when calls begin to fail, and when they work again."""

    down: str
    up: str


class Guard:
    def __init__(
        self, timeout_s: float | None, *, at_once: int = 1, rest_s: float = 0.0, events: Events | None = None
    ) -> None:
        """`timeout_s` includes the wait for a turn. After a failure, Redis is left alone for `rest_s`."""
        self.failing = False
        """The last call failed. Some of it may have reached Redis, and Redis may have lost its data."""
        self._timeout_s = timeout_s
        self._turns = asyncio.Semaphore(at_once)
        self._rest_s = rest_s
        self._rests_until = 0.0
        self._events = events

    @property
    def is_busy(self) -> bool:
        return self._turns.locked()

    async def call(self, action: Callable[[], Awaitable[T]]) -> T:
        """Raises RedisAway."""
        if monotonic() < self._rests_until:
            raise RedisAway
        try:
            async with asyncio.timeout(self._timeout_s), self._turns:
                result = await action()
        except REDIS_ERRORS as error:  # They include TimeoutError.
            if self._events and not self.failing:
                log.warning(self._events.down, cause=type(error).__name__)
            self.failing, self._rests_until = True, monotonic() + self._rest_s
            raise RedisAway from None
        if self._events and self.failing:
            log.info(self._events.up)
        self.failing = False
        return result
