"""What a server runs, and whether it is paused. Trainers change both at the engine, without telling us."""

import asyncio
from collections.abc import Callable, Sequence
from functools import lru_cache
from time import monotonic
from typing import Any, NamedTuple

from pdproxy.apis.rawjson import loads
from pdproxy.engines.base import Handshake
from pdproxy.fleet.checking import UNREADABLE, Readings, ServerRoutes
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


class Versions:
    def __init__(self, routes: ServerRoutes, handshake: Handshake) -> None:
        self.current = Version()
        self.paused_since: float | None = None
        self.changed_at = LONG_AGO
        """When it last paused, resumed, or turned out to run something else."""
        self.is_unready = False
        """Its health routes say that it is paused."""
        self.on_change: Callable[[Version], None] = lambda before: None
        self._routes = routes
        self._handshake = handshake
        self._readings = Readings(self._read, routes.access, f"versions {routes.url}")
        self._knows_engine = False

    def refresh(self) -> None:
        """In the background. A server that reports nothing that can change is left alone."""
        changing = self._routes.among(self._handshake.weights_paths + self._handshake.pause_paths)
        if changing or self.paused_since or not self._knows_engine:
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
        (engine, weights), handshake = self.current, self._handshake
        try:
            if is_paused := self.is_unready or await self._ask(handshake.pause_paths, "is_paused") is True:
                self.pause()
            if not self._knows_engine:
                engine, self._knows_engine = await self._ask(handshake.version_paths, "version"), True
            weights = await self._ask(handshake.weights_paths, "weight_version")
        except UNREADABLE:
            is_paused = True  # If it was.
        version = Version(str(engine or ""), "" if weights is None else str(weights))
        self._change(version, self.paused_since if is_paused or self.is_unready else None)

    async def _ask(self, paths: Sequence[str], field: str) -> Any:
        """None if none of these routes has the field. Raises one of UNREADABLE if it does not tell now."""
        for path in self._routes.among(paths):
            status, raw = await self._routes.get(path, _CORE_WAIT_S)
            if status >= 500:
                raise ValueError(f"{path} answered {status}")
            if status == 200:
                if (answer := loads(raw).get(field)) is not None:
                    return answer
                self._routes.lacking.add(path)
        return None

    def _change(self, version: Version, paused_since: float | None) -> None:
        before = self.current
        if (version, paused_since) != (before, self.paused_since):
            self.current, self.paused_since, self.changed_at = version, paused_since, monotonic()
            self.on_change(before)
