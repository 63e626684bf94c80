"""Following an engine over real ZMQ sockets: gaps, replay, restarts, and engines that misbehave."""

import asyncio
import json
from collections import Counter

import pytest
import zmq.asyncio

from pdproxy.fleet.kv_events import feed, follower
from pdproxy.fleet.kv_events.follower import KvEvents
from pdproxy.fleet.kv_events.settings import KvEventsSettings
from pdproxy.routing.claims import CachedPrompt
from pdproxy.routing.index import PrefixIndex
from tests.kv_events.rig import BLOCK, Publisher, chain, removed, stored, until

URL = "http://127.0.0.1:8000"
X = chain(4)


class Rig:
    """Prompt X is in the index: all of it on p1, whose events are followed, and half of it on p2."""

    def __init__(self):
        self.context = zmq.asyncio.Context()
        self.publishers = []
        self.config = None
        self.index = PrefixIndex()
        self.index.add(CachedPrompt("p2", X[: len(X) // 2], 2 * BLOCK), now=0)
        self.index.add(CachedPrompt("p1", X, 4 * BLOCK), now=0)
        self.counts = Counter()
        self.events = KvEvents(KvEventsSettings(enabled=True), lambda _, kind: self.counts.update([kind]))

    def best(self):
        hits = self.index.match(X)
        return max(hits, key=hits.get)

    async def get_json(self, path):
        return {"kv_events_config": json.dumps(self.config)} if path == "/server_info" else None

    def follow(self):
        self.events.follow("p1", URL, 0, self.index, self.get_json)

    def publisher(self, connect_to=None):
        self.publishers.append(Publisher(self.context, connect_to))
        return self.publishers[-1]

    async def engine(self, replay=True):
        engine = self.publisher()
        self.config = {"endpoint": engine.address, "bind": True}
        self.config["replay_endpoint"] = engine.replay_address if replay else None
        self.follow()
        await engine.subscribed()
        return engine

    async def prefill(self, engine):
        """Cache a prompt of four blocks."""
        await engine.send(stored(range(4)))
        await self.seen("batch")
        self.events.prefilled("p1", X, 4 * BLOCK + 3, 0, took_s=60)
        await self.seen("prefill_matched")
        assert self.best() == "p1"

    async def seen(self, kind, times=1):
        await until(lambda: self.counts[kind] >= times)


@pytest.fixture
async def rig(monkeypatch):
    monkeypatch.setattr(follower, "SETTLE_S", 0)
    monkeypatch.setattr(follower, "RECHECK_S", 0.02)
    rig = Rig()
    yield rig
    await rig.events.close()
    for publisher in rig.publishers:
        publisher.close()
    rig.context.destroy()


async def test_an_eviction_reaches_the_index(rig):
    engine = await rig.engine()
    await rig.prefill(engine)
    await engine.send(removed(range(4)))
    await rig.seen("evicted")
    assert rig.best() == "p2"


async def test_an_engine_that_connects_is_listened_for(rig):
    with rig.context.socket(zmq.SUB) as spare:
        address = f"tcp://127.0.0.1:{spare.bind_to_random_port('tcp://127.0.0.1')}"
    rig.config = {"endpoint": address}
    rig.follow()
    engine = rig.publisher(connect_to=address)
    await engine.subscribed()
    await engine.send({"type": "AllBlocksCleared"})
    await rig.seen("cleared")
    assert rig.best() == "p2"


@pytest.mark.parametrize("head", [[b"", b"kv"], [b""]], ids=["with a topic", "up to vLLM 0.25"])
async def test_a_gap_is_filled_by_replay_and_nothing_is_applied_twice(rig, head):
    engine = await rig.engine()
    engine.replay_head = head
    await rig.prefill(engine)
    engine.lose(removed(range(4)))
    engine.lose(stored([50]))
    for block in (51, 52):
        await engine.send(stored([block]))
    await engine.send({"type": "AllBlocksCleared"})
    await rig.seen("cleared")
    assert rig.counts["evicted"] == 1
    assert (rig.counts["gap_replayed"], rig.counts["batch"], rig.counts["restart"]) == (1, 6, 0)


@pytest.mark.parametrize("trouble", ["no replay socket", "buffer overrun", "replay never answers"])
async def test_a_gap_that_cannot_be_filled_resets_the_endpoint(rig, trouble, monkeypatch):
    engine = await rig.engine(replay=trouble != "no replay socket")
    await rig.prefill(engine)
    for block in range(50, 60):
        engine.lose(stored([block]))
    if trouble == "buffer overrun":
        del engine.buffer[0], engine.buffer[1]
    if trouble == "replay never answers":
        monkeypatch.setattr(feed, "REPLAY_TIMEOUT_S", 0.05)
        engine.replaying.cancel()
    await engine.send(stored([60]))
    await rig.seen("batch", 2)
    assert rig.best() == "p2"
    assert rig.counts["gap_lost"] == 1


@pytest.mark.parametrize("unheard", [0, 60], ids=["from zero", "already past the old count"])
async def test_a_restarted_engine_loses_the_credit_for_its_old_cache(rig, unheard):
    engine = await rig.engine()
    await rig.prefill(engine)
    while engine.sequence <= 50:
        await engine.send(stored([100 + engine.sequence]))
    await rig.seen("batch", 51)
    engine.restart()
    for block in range(unheard):
        engine.lose(stored([1000 + block]))
    await engine.send(stored([999]))
    await rig.seen("restart")
    assert rig.best() == "p2"


async def test_an_engine_that_comes_back_on_another_port_is_found(rig):
    await rig.engine()
    moved = await rig.engine()
    await moved.send(stored([1]))
    await rig.seen("batch")
    assert rig.best() == "p2"


async def test_nonsense_is_skipped(rig):
    engine = await rig.engine()
    await engine.events.send(b"one frame")
    await engine.events.send_multipart([b"kv", (0).to_bytes(8), b"\xc1"])
    engine.sequence = 1
    await rig.prefill(engine)
    assert rig.counts["malformed"] == 1


async def test_an_address_in_use_is_counted_and_tried_again(rig):
    occupant = rig.publisher()
    rig.config = {"endpoint": occupant.address}
    rig.follow()
    await rig.seen("error")
    assert not rig.counts["subscribed"]
    occupant.close()
    await rig.seen("subscribed")


async def test_an_engine_that_never_answers_holds_up_neither_requests_nor_shutdown(rig):
    asked = asyncio.Event()

    async def stall(path):
        asked.set()
        await asyncio.Future()

    rig.events.follow("p1", URL, 0, rig.index, stall)
    await asked.wait()
    rig.events.prefilled("p1", X, 64, 0, took_s=1)
    await asyncio.wait_for(rig.events.close(), 10)
    assert not rig.counts


async def test_an_unfollowed_endpoint_is_unsubscribed(rig):
    engine = await rig.engine()
    rig.events.unfollow("p1")
    assert await asyncio.wait_for(engine.events.recv(), 10) == b"\x00"
