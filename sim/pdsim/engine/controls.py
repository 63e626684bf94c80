"""What a trainer does to an engine: pause it, abort its requests, change its weights and flush its cache."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pdsim.engine.gpu import Gpu


class Aborted(Exception):
    """The request was told to end."""


class Controls:
    def __init__(self, gpu: Gpu) -> None:
        self.admits = asyncio.Event()
        self.steps = asyncio.Event()
        self._gpu = gpu
        self._open: set[asyncio.Timeout] = set()
        self.resume()

    @property
    def is_paused(self) -> bool:
        return not self.admits.is_set()

    async def pause(self, mode: str) -> None:
        """`abort` ends the open requests, `wait` lets the running ones finish, and `keep` freezes them."""
        self.admits.clear()
        if mode == "abort":
            self.abort_all()
        elif mode == "keep":
            self.steps.clear()
        while mode != "keep" and self._gpu.reservations:
            await asyncio.sleep(0.002)

    def resume(self) -> None:
        self.admits.set()
        self.steps.set()

    def abort_all(self) -> None:
        while self._open:
            self._open.pop().reschedule(0)

    @asynccontextmanager
    async def abortable(self) -> AsyncIterator[None]:
        """Raises Aborted from wherever the request is waiting."""
        try:
            async with asyncio.timeout(None) as scope:
                self._open.add(scope)
                yield
        except TimeoutError:
            raise Aborted from None
        finally:
            self._open.discard(scope)

    def load_weights(self, version: str) -> None:
        """The cache is not flushed, so each hit on what it holds now gives a wrong answer."""
        self._gpu.settings.weights = version
        for tiers in self._gpu.caches:
            for cache in filter(None, (tiers.gpu, tiers.host)):
                cache.spoil()

    def flush(self) -> None:
        for tiers in self._gpu.caches:
            for cache in filter(None, (tiers.gpu, tiers.host)):
                cache.clear()
