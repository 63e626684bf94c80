"""Reads the config again when its file changes, or on SIGHUP.

A file that cannot be loaded leaves the old settings in force, except that keys deleted from it are revoked.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import structlog

from pdproxy.app.replica import App
from pdproxy.common.repeat import wait_for_event
from pdproxy.common.tasks import Tasks
from pdproxy.config import ConfigError, Source
from pdproxy.config.revocation import without_deleted_keys
from pdproxy.settings import Settings

LOOK_S = 0.5

log = structlog.get_logger()


class Reloader:
    def __init__(self, source: Source, settings: Settings) -> None:
        """`settings` are those of the start, also in a worker that is restarted later."""
        self._source = source
        self._first = self._current = settings
        self._asked = asyncio.Event()
        self._accepted = self._contents()
        """The contents of the last file that could be loaded."""

    def ask(self) -> None:
        self._asked.set()

    async def catch_up(self, app: App) -> None:
        """A restarted worker must not serve on keys and prices that the file has since lost.

        Like a new process, it raises ConfigError if the file cannot be loaded.
        """
        if not self._is_pipe():
            await self._load(app, self._contents())

    @asynccontextmanager
    async def watching(self, app: App) -> AsyncIterator[None]:
        tasks = Tasks()
        tasks.keep_running(lambda: self._watch(app), "reload")
        try:
            yield
        finally:
            await tasks.close()

    async def _watch(self, app: App) -> None:
        """Contents are compared, not times, since a ConfigMap changes by a swap of links."""
        if self._is_pipe():
            return
        loaded: bytes | None = None
        seen: bytes | None = None
        while True:
            await wait_for_event(self._asked, LOOK_S if self._source.file else None)
            before, seen = seen, await asyncio.to_thread(self._contents)
            # Half a file can be valid, so one that is still changing is left alone.
            if self._asked.is_set() or before == seen != loaded:
                loaded = seen
                self._asked.clear()
                await self._reload(app, seen)

    def _is_pipe(self) -> bool:
        """It can be read only once."""
        return (file := self._source.file) is not None and file.exists() and not file.is_file()

    def _contents(self) -> bytes:
        with suppress(OSError):
            return file.read_bytes() if (file := self._source.file) and file.is_file() else b""
        return b""

    async def _reload(self, app: App, contents: bytes) -> None:
        state = app.config_state
        try:
            await self._load(app, contents)
        except Exception as error:  # Whatever went wrong, the next change must still be noticed.
            expected = isinstance(error, ConfigError)
            revoked = await self._revoke_deleted_keys(app, contents)
            state["problem"] = str(error) if expected else type(error).__name__
            log.error(
                "config_rejected", problem=state["problem"], revoked_keys=revoked, exc_info=not expected
            )

    async def _load(self, app: App, contents: bytes) -> None:
        settings, state = await asyncio.to_thread(self._source.load), app.config_state
        if changed := _differences(self._current, settings):
            await app.reload(settings)
        self._current, self._accepted, state["problem"] = settings, contents, None
        if changed:
            state["reloads"] += 1
            stale = [name for name in _differences(self._first, settings) if name not in app.live_settings]
            state["needs_restart"] = stale
            (log.warning if stale else log.info)("config_reloaded", changed=changed, needs_restart=stale)

    async def _revoke_deleted_keys(self, app: App, rejected: bytes) -> int:
        settings, count = await asyncio.to_thread(
            without_deleted_keys, self._current, self._accepted, rejected
        )
        if count:
            self._current = settings
            for apply in app.on_reload:
                apply(settings)
        return count


def _differences(old: Settings, new: Settings) -> list[str]:
    return [name for name, value in new if value != getattr(old, name)]
