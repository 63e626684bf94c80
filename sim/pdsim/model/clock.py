"""Simulated time."""

import itertools
from collections.abc import Callable
from heapq import heappop, heappush
from typing import TypeVarTuple

_Args = TypeVarTuple("_Args")


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[..., object], tuple[object, ...]]] = []
        self._numbers = itertools.count()

    def after(self, delay_s: float, action: Callable[[*_Args], object], *args: *_Args) -> None:
        heappush(self._events, (self.now + max(0.0, delay_s), next(self._numbers), action, args))

    def run_until(self, end_s: float) -> None:
        events = self._events
        while events and events[0][0] <= end_s:
            self.now, _, action, args = heappop(events)
            action(*args)
        self.now = end_s
