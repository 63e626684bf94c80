"""The one reader of a server's counters. Hang detection, leases, bills and routing share its readings."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from pdproxy.engines.vitals import Vitals, read_vitals
from pdproxy.fleet.checking import NO_SUCH_ROUTE, UNREADABLE, Access
from pdproxy.fleet.health import LONG_AGO


class Counters:
    def __init__(self, url: str, paths: Sequence[str], access: Access) -> None:
        """`paths` are the routes on which the engine may publish them."""
        self.latest: list[Vitals] = []
        """The last reading that the server gave, by rank."""
        self._url = url
        self._all_paths = paths
        self._paths = list(paths)
        self._access = access
        self._one_at_a_time = asyncio.Lock()
        self._next: asyncio.Task[list[Vitals]] | None = None
        """The reading that has been asked for, and has not begun."""
        self._read_at = LONG_AGO

    @property
    def exist(self) -> bool:
        """False once the server is known to publish none."""
        return bool(self._paths)

    async def read(self) -> list[Vitals]:
        """A reading that begins after this call. Empty if the server has no counters, or does not answer."""
        if not self.exist:
            return []
        await asyncio.wait([reading := self._ask()])
        return [] if reading.cancelled() else reading.result()

    def refresh(self, max_age_s: float) -> None:
        """Have `latest` renewed in the background, if it is older than this."""
        if self.exist and not self._one_at_a_time.locked() and monotonic() - self._read_at >= max_age_s:
            self._ask()

    def take(self, path: str, raw: bytes) -> list[Vitals]:
        """Read the server's answer on `path`, which may have been fetched for another purpose."""
        readings = read_vitals(path, raw) if path in self._all_paths else []
        self.latest = readings or self.latest
        return readings

    def restarted(self) -> None:
        """It may have come back with other flags."""
        self._paths = list(self._all_paths)

    def close(self) -> None:
        """The server has left. Whatever answers at its URL from now on is another."""
        self._paths = []

    def _ask(self) -> asyncio.Task[list[Vitals]]:
        self._next = self._next or self._access.tasks.spawn(self._read(), f"counters {self._url}")
        return self._next

    async def _read(self) -> list[Vitals]:
        async with self._one_at_a_time:
            await self._access.take_turn()
            self._next = None
            readings = await self._fetch()
            self._read_at = monotonic()
            return readings

    async def _fetch(self) -> list[Vitals]:
        for path in self._paths:
            with suppress(*UNREADABLE):
                status, raw = await self._access.get(self._url + path)
                if status == 200 and (readings := self.take(path, raw)):
                    return readings
                if status in NO_SUCH_ROUTE or (status == 200 and not self.latest):
                    self._paths = [each for each in self._paths if each != path]
        return []
