"""Noticing that an answer has not begun, or has gone quiet, at no cost for each token."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic
from typing import ClassVar

from pdproxy.flow.writer import ResponseWriter

_LOOKS = 4
_MOST_IN_A_ROUND = 256


class Silence:
    """Calls `on_silent` when nothing has arrived for `limit_s`, and again at every look while that lasts."""

    __slots__ = ("_activity", "_on_silent", "_round", "_seen", "_since", "_writer", "limit_s", "look_s")

    def __init__(
        self,
        limit_s: float,
        later_limit_s: float,
        activity: Callable[[], int],
        writer: ResponseWriter,
        on_silent: Callable[[], None],
    ) -> None:
        """`activity` changes whenever something arrives.

        The looks are frequent enough for `later_limit_s` too, so the owner may set `limit_s` to that.
        """
        self.limit_s, self.look_s = limit_s, min(limit_s, later_limit_s) / _LOOKS
        self._activity, self._writer, self._on_silent = activity, writer, on_silent
        self._seen, self._since = activity(), monotonic()
        self._round = _Round.join(self, self._since, self.look_s)

    def cancel(self) -> None:
        self._round.silences.discard(self)

    def look(self, now: float) -> None:
        activity = self._activity()
        # While the client is slow we do not read, and the other side is not to blame.
        if activity != self._seen or self._writer.congested:
            self._seen, self._since = activity, now
        if (left_s := self._since + self.limit_s - now) <= 0:
            self._on_silent()
        self._round = _Round.join(self, now, left_s if 0 < left_s < self.look_s else self.look_s)


class _Round:
    """The looks that share a timer. One for each attempt would cost a few percent of a request's CPU."""

    _newest: ClassVar["_Round | None"] = None

    def __init__(self, now: float, delay_s: float) -> None:
        self.silences: set[Silence] = set()
        self._loop, self._at = asyncio.get_running_loop(), now + delay_s
        self._loop.call_later(delay_s, self._look)

    @classmethod
    def join(cls, silence: Silence, now: float, within_s: float) -> "_Round":
        """A look that comes early does no harm, so any round in the second half of that time will do."""
        if not (
            (chosen := cls._newest)
            and within_s / 2 < chosen._at - now <= within_s
            and len(chosen.silences) < _MOST_IN_A_ROUND
            and chosen._loop is asyncio.get_running_loop()
        ):
            chosen = cls._newest = cls(now, within_s)
        chosen.silences.add(silence)
        return chosen

    def _look(self) -> None:
        self._at, now = -math.inf, monotonic()
        try:
            while self.silences:
                self.silences.pop().look(now)
        finally:
            if self.silences:  # One attempt's bug must not leave the others without a limit.
                self._loop.call_soon(self._look)
