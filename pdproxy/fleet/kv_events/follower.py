"""Follow the endpoints' KV events, and tell the prefix index what their caches have really lost.

Importing this module needs pyzmq. Nothing here is awaited by a request.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

import structlog
import zmq.asyncio

from pdproxy.common.tasks import Tasks
from pdproxy.fleet.kv_events.blocks import Blocks, Loss, Prefill
from pdproxy.fleet.kv_events.feed import Break, Feed
from pdproxy.fleet.kv_events.index import IndexEditor
from pdproxy.fleet.kv_events.settings import KvEventsSettings
from pdproxy.fleet.kv_events.sources import GetJson, Source, discover
from pdproxy.fleet.kv_events.wire import Removed, Stored, decode_batch
from pdproxy.routing.index import PrefixIndex

SETTLE_S = 0.25
"""How long after a prefill's answer its last event may still arrive."""
RECHECK_S = 10.0
"""How often a silent engine is asked where its events are; a restart can move them."""
MAX_WATCHED_BLOCKS = 10_000

log = structlog.get_logger()

Count = Callable[[str, str], None]
"""Takes an endpoint and the kind of thing that happened."""


class KvEvents:
    def __init__(self, settings: KvEventsSettings, count: Count) -> None:
        self._settings = settings
        self._count = count
        self._context = zmq.asyncio.Context()
        self._followers: dict[str, _Follower] = {}
        self._tasks = Tasks()

    def follow(self, endpoint: str, url: str, rank: int, index: PrefixIndex, get_json: GetJson) -> None:
        """Start to follow an endpoint, unless it is followed already."""

        async def locate() -> Source | None:
            return self._settings.source_of(url, rank) or await discover(url, rank, get_json)

        if endpoint not in self._followers:
            follower = _Follower(endpoint, IndexEditor(index, endpoint), self._count, self._context, locate)
            self._followers[endpoint] = follower
            follower.task = self._tasks.keep_running(follower.run, f"kv-events:{endpoint}")

    def unfollow(self, endpoint: str) -> None:
        if follower := self._followers.pop(endpoint, None):
            follower.task.cancel()

    def prefilled(
        self, endpoint: str, chain: bytes, prompt_tokens: int, cached_tokens: int, took_s: float
    ) -> None:
        """Note a prefill that has just answered. If it was sliced, the figures cover all its steps."""
        follower = self._followers.get(endpoint)
        if follower and follower.feed and chain and 0 <= cached_tokens < prompt_tokens:
            prefill = Prefill(chain, prompt_tokens, cached_tokens, time.monotonic() - took_s)
            asyncio.get_running_loop().call_later(SETTLE_S, follower.claim, prefill)

    async def close(self) -> None:
        self._followers.clear()
        await self._tasks.close()
        self._context.destroy()


class _Follower:
    task: asyncio.Task[None]

    def __init__(
        self,
        endpoint: str,
        index: IndexEditor,
        count: Count,
        context: zmq.asyncio.Context,
        locate: Callable[[], Awaitable[Source | None]],
    ) -> None:
        self._endpoint = endpoint
        self._index = index
        self._count = partial(count, endpoint)
        self._context = context
        self._locate = locate
        self._blocks = Blocks(MAX_WATCHED_BLOCKS)
        self.feed: Feed | None = None

    def claim(self, prefill: Prefill) -> None:
        if self.feed:
            lost = self._blocks.claim(prefill)
            self._count("prefill_unmatched" if lost is None else "prefill_matched")
            self._evict(lost or [])

    async def run(self) -> None:
        try:
            while True:
                try:
                    await self._subscribe()
                    await self._read_until_silent()
                except Exception as error:  # events only refine routing, so no failure is final
                    self._count("error")
                    log.warning("kv_events_failed", endpoint=self._endpoint, error=repr(error))
                    await asyncio.sleep(RECHECK_S)
        finally:
            self._unsubscribe()

    async def _subscribe(self) -> None:
        source = await self._locate()
        if source is None or (self.feed and self.feed.source == source):
            return
        if self.feed:
            self._reset(Break.RESTART)
        self._unsubscribe()
        self.feed = Feed(self._context, source)
        self._count("subscribed")
        log.info("kv_events_subscribed", endpoint=self._endpoint, address=source.address, bind=source.bind)

    def _unsubscribe(self) -> None:
        if self.feed:
            self.feed.close()
        self.feed = None

    async def _read_until_silent(self) -> None:
        if not self.feed:
            await asyncio.sleep(RECHECK_S)
        while self.feed and await self.feed.wait(RECHECK_S):
            interruption, payloads = await self.feed.read()
            if interruption is Break.REPLAYED:
                self._count(interruption)
            elif interruption:
                self._reset(interruption)
            for payload in payloads:
                self._apply(payload)
                await asyncio.sleep(0)
            await asyncio.sleep(0)  # a socket that is always ready never yields to the requests

    def _apply(self, payload: bytes) -> None:
        try:
            events = decode_batch(payload)
        except ValueError:
            self._count("malformed")
            return
        for event in events:
            if isinstance(event, Stored):
                self._blocks.store(event, time.monotonic())
            elif isinstance(event, Removed):
                self._evict(self._blocks.remove(event))
            else:
                self._reset("cleared")
        self._count("batch")

    def _evict(self, lost: list[Loss]) -> None:
        for loss in lost:
            if self._index.apply(loss):
                self._count("evicted")

    def _reset(self, cause: str) -> None:
        self._blocks.clear()
        self._index.forget()
        self._count(cause)
