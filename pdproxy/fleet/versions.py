"""What a server runs, and whether it is paused. Trainers change both at the engine, without telling us."""

import asyncio
from collections.abc import Callable, Sequence
from functools import lru_cache
from time import monotonic
from typing import Any, NamedTuple

from pdproxy.apis.rawjson import loads
from pdproxy.engines.base import Handshake
from pdproxy.fleet.checking import NO_SUCH_ROUTE, UNREADABLE, Access, Readings
from pdproxy.fleet.health import LONG_AGO

_CORE_WAIT_S = 60.0
"""vLLM asks its core, which answers only between two steps."""
_MAX_LABEL_LENGTH = 64


class Version(NamedTuple):
    """A part that the server does not report is empty."""

    engine: str = ""
    weights: str = ""

    @property
    def named_weights(self) -> str:
        return "" if self.weights == "default" else self.weights

    @property
    @lru_cache(256)  # noqa: B019 (Every request's record has one.)
    def label(self) -> str:
        """Such as `0.32.0/step-7`."""
        text = "/".join(part[:_MAX_LABEL_LENGTH] for part in (self.engine, self.named_weights) if part)
        return text if text.isprintable() else ascii(text)

    def differs_from(self, other: "Version") -> bool:
        return any(ours and theirs and ours != theirs for ours, theirs in zip(self, other, strict=True))


class _Question:
    """One field, on the first of several routes that the server has."""

    def __init__(self, paths: Sequence[str], field: str) -> None:
        self.paths = list(paths)
        self._field = field

    async def ask(self, url: str, access: Access) -> Any:
        """None if it has no such route or field. Raises one of UNREADABLE if it does not tell now."""
        for path in self.paths:
            status, raw = await access.get(url + path, _CORE_WAIT_S)
            if status >= 500:
                raise ValueError(f"{path} answered {status}")
            if status == 200 and (answer := loads(raw).get(self._field)) is not None:
                return answer
            if status in (200, *NO_SUCH_ROUTE):
                self.paths = [each for each in self.paths if each != path]
        return None


class Versions:
    def __init__(self, url: str, handshake: Handshake, access: Access) -> None:
        self.current = Version()
        self.paused_since: float | None = None
        self.changed_at = LONG_AGO
        """When it last paused, resumed, or turned out to run something else."""
        self.is_unready = False
        """Its health routes say that it is paused."""
        self.on_change: Callable[[Version], None] = lambda before: None
        self._url = url
        self._handshake = handshake
        self._access = access
        self._readings = Readings(self._read, access, f"versions {url}")
        self.restarted()

    def restarted(self) -> None:
        """It may be another program now, with other routes."""
        self._engine = _Question(self._handshake.version_paths, "version")
        self._weights = _Question(self._handshake.weights_paths, "weight_version")
        self._pause = _Question(self._handshake.pause_paths, "is_paused")
        self._knows_engine = False

    def refresh(self) -> None:
        """In the background. A server that reports nothing that can change is left alone."""
        if self._weights.paths or self._pause.paths or self.paused_since or not self._knows_engine:
            self._readings.refresh(0)

    async def read(self, wait_s: float | None = None) -> None:
        """Everything, anew. The reading goes on even if the wait for it ends."""
        self._knows_engine = False
        await asyncio.wait([self._readings.ask()], timeout=wait_s)

    def pause(self) -> None:
        if self.paused_since is None:
            self._change(self.current, monotonic())

    def was_disturbed(self, since: float) -> bool:
        return self.paused_since is not None or self.changed_at > since

    async def _read(self) -> None:
        """A pause counts at once. Its end counts only with the weights that the server then has."""
        engine, weights = self.current
        try:
            if is_paused := self.is_unready or await self._pause.ask(self._url, self._access) is True:
                self.pause()
            if not self._knows_engine:
                engine, self._knows_engine = await self._engine.ask(self._url, self._access), True
            weights = await self._weights.ask(self._url, self._access)
        except UNREADABLE:
            is_paused = True  # If it was.
        version = Version(str(engine or ""), "" if weights is None else str(weights))
        self._change(version, self.paused_since if is_paused or self.is_unready else None)

    def _change(self, version: Version, paused_since: float | None) -> None:
        before = self.current
        if (version, paused_since) != (before, self.paused_since):
            self.current, self.paused_since, self.changed_at = version, paused_since, monotonic()
            self.on_change(before)
