"""Noticing that an answer has gone quiet, at no cost for each token."""

import asyncio
from collections.abc import Callable

from pdproxy.flow.writer import ResponseWriter

_LOOKS = 4


class Silence:
    """Looks a few times in each `limit_s`, and calls `on_silent` at every look beyond that limit."""

    def __init__(
        self,
        limit_s: float,
        activity: Callable[[], int],
        writer: ResponseWriter,
        on_silent: Callable[[], None],
    ) -> None:
        """`activity` changes whenever something arrives."""
        self.limit_s = limit_s
        self._activity = activity
        self._writer = writer
        self._on_silent = on_silent
        self._look(None, 0)

    def cancel(self) -> None:
        self._timer.cancel()

    def _look(self, before: int | None, quiet_looks: int) -> None:
        activity = self._activity()
        # While the client is slow we do not read, and the other side is not to blame.
        quiet_looks = 0 if activity != before or self._writer.congested else quiet_looks + 1
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(self.limit_s / _LOOKS, self._look, activity, quiet_looks)
        if quiet_looks >= _LOOKS:
            self._on_silent()
