"""KV that a prefill engine keeps until decode fetches it, or until its lease runs out."""

import asyncio
from collections import Counter
from typing import Generic, TypeVar

from pdsim.engine.settings import Settings

T = TypeVar("T")


class Leases(Generic[T]):
    def __init__(self, settings: Settings, counters: Counter[str]) -> None:
        self._settings = settings
        self._counters = counters
        self._held: dict[str, tuple[T, asyncio.TimerHandle]] = {}

    def __len__(self) -> int:
        return len(self._held)

    def add(self, key: str, value: T) -> None:
        """Adding a key again renews its lease."""
        if key in self._held:
            self._held[key][1].cancel()
        lease = asyncio.get_running_loop().call_later(self._settings.lease_s, self.end, key, "expired")
        self._held[key] = value, lease

    def get(self, key: str) -> T | None:
        return self._held[key][0] if key in self._held else None

    def end(self, key: str, counter: str) -> T | None:
        if key not in self._held:
            return None
        value, lease = self._held.pop(key)
        lease.cancel()
        self._counters[counter] += 1
        return value

    def clear(self) -> None:
        while self._held:
            self._held.popitem()[1][1].cancel()
