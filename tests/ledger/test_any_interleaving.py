"""After any interleaving of book, progress, release, cancel and crash, the ledger is the live requests."""

import asyncio
import random
from dataclasses import dataclass, field

import pytest

from pdproxy.ledger.settings import RedisSettings
from pdproxy.ledger.store import Ledgers
from pdproxy.routing.claims import Role, Waiting
from tests.ledger.rig import ENDPOINTS, becomes, least_loaded, loads, place
from tests.support.redis import Relay


@dataclass(eq=False)
class Replica:
    ledger: object
    relay: Relay | None = None
    placing: list = field(default_factory=list)
    live: dict = field(default_factory=dict)
    """The test's own account: each booking's endpoint, tokens and work."""
    waiting: int = 0


class Story:
    def __init__(self, seed, replicas=None, redis_server=None, **limits):
        self.chance = random.Random(seed)
        self.replicas, self.redis_server, self.limits = replicas, redis_server, limits
        self.members = []
        self.steps = [self.book] * 4 + [self.progress, self.release] * 3 + [self.cancel, self.announce]

    async def add_replica(self):
        if self.replicas is None:
            self.members.append(Replica(Ledgers(RedisSettings()).open("pool")))
        else:
            relay = await self.replicas.enter_async_context(Relay(self.redis_server.port))
            self.members.append(Replica(await self.replicas.start(relay.url, **self.limits), relay))

    async def play(self, replica_count):
        for _ in range(replica_count):
            await self.add_replica()
        for _ in range(3):
            for _ in range(150):
                await self.chance.choice(self.steps)(self.chance.choice(self.members))
                if (pause_s := self.chance.choice([None, None, None, 0, 0, 0, 0, 0.001])) is not None:
                    await asyncio.sleep(pause_s)
            await self.check()

    async def book(self, replica):
        session, tokens = self.chance.choice([None, None, "s", "t"]), self.chance.randrange(1, 1000)
        ledger = replica.ledger

        def choose():
            prefill = least_loaded(ledger, ENDPOINTS, session, Role.PREFILL, tokens, tokens // 2)
            return [prefill, least_loaded(ledger, ENDPOINTS, session, Role.DECODE, tokens)]

        async def request():
            prefill, decode = await place(ledger, choose)
            replica.live[prefill] = prefill.endpoint, tokens, tokens // 2
            replica.live[decode] = decode.endpoint, tokens, 0

        replica.placing.append(asyncio.create_task(request()))

    async def progress(self, replica):
        if replica.live:
            booking = self.chance.choice(list(replica.live))
            endpoint, tokens, work = replica.live[booking]
            replica.live[booking] = endpoint, tokens + self.chance.randrange(50), work // 2
            replica.ledger.update(booking, *replica.live[booking][1:])

    async def release(self, replica):
        if replica.live:
            booking = self.chance.choice(list(replica.live))
            del replica.live[booking]
            for _ in range(self.chance.choice([1, 2])):
                replica.ledger.release(booking)

    async def cancel(self, replica):
        if replica.placing:
            replica.placing[-1].cancel()

    async def announce(self, replica):
        replica.waiting = self.chance.randrange(3)
        replica.ledger.announce({ENDPOINTS[0]: Waiting(replica.waiting, 1, 0.0)} if replica.waiting else {})

    async def stall(self, replica):
        self.chance.choice([replica.relay.freeze, replica.relay.hold_replies, *[replica.relay.thaw] * 3])()

    async def mishap(self, replica):
        match self.chance.randrange(8):
            case 0:
                self.redis_server.client.delete(self.replicas.key("state"))
            case 1:
                await self.crash(replica)
            case 2 | 3:
                replica.relay.cut()

    async def crash(self, replica):
        await replica.relay.__aexit__()
        self.members.remove(replica)
        await self.add_replica()

    async def check(self):
        expected = {}
        for replica in self.members:
            if replica.relay:
                replica.relay.thaw()
            outcomes = await asyncio.gather(*replica.placing, return_exceptions=True)
            assert not [outcome for outcome in outcomes if isinstance(outcome, Exception)]
            for endpoint, tokens, work in replica.live.values():
                sums = expected.get(endpoint, (0, 0, 0))
                expected[endpoint] = sums[0] + 1, sums[1] + tokens, sums[2] + work
        waiting = sum(replica.waiting for replica in self.members)
        for replica in self.members:
            await becomes(lambda replica=replica: self.view(replica), (expected, waiting))
        if self.replicas:
            await becomes(lambda: self.replicas.in_redis(self.redis_server.client), expected)

    @staticmethod
    def view(replica):
        elsewhere = sum(waiting.requests for waiting in replica.ledger.mirror.waiting_elsewhere.values())
        return loads(replica.ledger), replica.waiting + elsewhere


@pytest.mark.parametrize("seed", range(2))
async def test_in_memory(seed):
    await Story(seed).play(1)


@pytest.mark.parametrize("seed", range(4))
async def test_with_late_replies_and_never_a_second_join(seed, replicas, redis_server):
    """A join repairs any drift, and would hide it."""
    story = Story(seed, replicas, redis_server, wait_s=0.01)
    story.steps.append(story.stall)
    await story.play(3)
    assert not any(store.counters.errors for store in replicas.stores.values())


@pytest.mark.parametrize("seed", range(3))
async def test_with_crashes_cuts_and_flushes(seed, replicas, redis_server):
    story = Story(seed, replicas, redis_server, wait_s=0.01, lease_s=0.2)
    story.steps += [story.stall, story.mishap]
    await story.play(3)
