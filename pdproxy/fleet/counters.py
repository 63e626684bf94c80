"""The one reader of a server's counters. Hang detection, leases, bills and routing share its readings."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from pdproxy.engines.vitals import Vitals, is_loading_weights, read_vitals
from pdproxy.fleet.checking import UNREADABLE, Readings, ServerRoutes

_REST_S = 0.1
"""Every slow request wants a reading, and vLLM writes its metrics in the process that takes the requests."""


class Counters:
    def __init__(self, routes: ServerRoutes, paths: Sequence[str]) -> None:
        """`paths` are the routes on which the engine may publish them."""
        self.latest: list[Vitals] = []
        """The last reading that the server gave, by rank."""
        self.loads_weights = False
        self._routes = routes
        self._paths = paths
        self._readings = Readings(self._fetch, routes.access, f"counters {routes.url}", _REST_S)

    @property
    def exist(self) -> bool:
        """False once the server is known to publish none."""
        return bool(self._routes.among(self._paths))

    async def read(self) -> list[Vitals]:
        """A reading that begins after this call. Empty if the server has no counters, or does not answer."""
        if not self.exist:
            return []
        await asyncio.wait([reading := self._readings.ask()])
        return [] if reading.cancelled() else reading.result()

    def refresh(self, max_age_s: float) -> None:
        """Have `latest` renewed in the background, if it is older than this."""
        if self.exist:
            self._readings.refresh(max_age_s)

    def take(self, path: str, raw: bytes) -> list[Vitals]:
        """Read the server's answer on `path`, which may have been fetched for another purpose."""
        readings = read_vitals(path, raw) if path in self._paths else []
        self.latest = readings or self.latest
        self.loads_weights = bool(readings) and is_loading_weights(raw)
        return readings

    def close(self) -> None:
        """The server has left. Whatever answers at its URL from now on is another."""
        self._paths = ()

    async def _fetch(self) -> list[Vitals]:
        for path in self._routes.among(self._paths):
            with suppress(*UNREADABLE):
                status, raw = await self._routes.get(path)
                if status == 200 and (readings := self.take(path, raw)):
                    return readings
                if status == 200 and not self.latest:
                    self._routes.lacking.add(path)
        return []
