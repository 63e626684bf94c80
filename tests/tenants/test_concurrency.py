"""The limit on a tenant's open requests, on one replica and across replicas through a real Redis."""

import asyncio
from contextlib import asynccontextmanager

import openai
import pytest

from pdproxy.observe.tally import is_failure
from pdproxy.tenants import concurrency
from tests.sim.legs import CHAT, body_for
from tests.support.redis import RedisServer, Relay
from tests.support.rig import Rig, until
from tests.tenants.test_auth import bearing, tenants

TENANTS = tenants(none={"max_concurrent_requests": 4}, other={})
KEY = bearing("none")


async def hold_open(rig, count):
    """Send `count` requests at once, and return those that were let in, which stay open."""
    rig.decode.inject("hold", times=None, containing="Stay")
    before = len(rig.decode.requests)
    tasks = [rig.start(CHAT, body_for(CHAT, "Stay"), KEY) for _ in range(count)]
    await until(lambda: sum(task.done() for task in tasks) + len(rig.decode.requests) - before == count)
    assert all(task.result().json["error"]["code"] == "concurrency_limit" for task in tasks if task.done())
    return [task for task in tasks if not task.done()]


def hang_up(*groups):
    for group in groups:
        for task in group:
            task.cancel()


@asynccontextmanager
async def two_replicas(url, other_url=None, limit=4):
    known = tenants(none={"max_concurrent_requests": limit})
    async with (
        Rig(redis_url=url, tenants=known) as one,
        Rig(redis_url=other_url or url, tenants=known) as other,
    ):
        await until(lambda: one.app.ledgers.replicas == other.app.ledgers.replicas == 2)
        yield one, other


async def test_the_excess_is_refused_until_a_request_ends_and_other_tenants_are_not():
    async with Rig(tenants=TENANTS) as rig:
        held = await hold_open(rig, 9)
        assert len(held) == 4
        with pytest.raises(openai.RateLimitError, match="4 open requests") as refusal:
            await rig.openai().chat.completions.create(**body_for(CHAT))
        assert refusal.value.response.headers["Retry-After"] == "1"
        assert (await rig.post(CHAT, body_for(CHAT), bearing("other"))).status == 200
        assert not any(is_failure(each.status, each.outcome) for each in rig.reports)
        held.pop().cancel()
        for body, status in ((body_for(CHAT), 200), (b"{", 400), (body_for(CHAT, stream=True), 200)):
            assert (await rig.post(CHAT, body, KEY)).status == status
        hang_up(held)


async def test_a_burst_on_two_replicas_gets_exactly_the_limit_even_after_a_flush():
    with RedisServer() as redis:
        async with two_replicas(redis.url) as (one, other):
            held = await asyncio.gather(hold_open(one, 20), hold_open(other, 20))
            assert sum(map(len, held)) == 4
            stated = len(redis.client.hgetall(key := one.app.ledgers.key("open", "none")))
            redis.client.flushall()
            await until(lambda: len(redis.client.hgetall(key)) == stated)
            assert await hold_open(one, 1) == await hold_open(other, 1) == []
            hang_up(*held)
            await until(lambda: not redis.client.exists(key))


async def test_a_client_at_its_limit_may_go_from_one_replica_straight_to_the_other():
    with RedisServer() as redis:
        async with two_replicas(redis.url, limit=1) as rigs:
            for turn in range(20):
                assert (await rigs[turn % 2].post(CHAT, body_for(CHAT, stream=True), KEY)).status == 200


async def test_a_lost_replicas_places_are_freed_and_alone_it_allows_its_share(monkeypatch):
    monkeypatch.setattr(concurrency, "RESTATE_S", 0.1)
    monkeypatch.setattr(concurrency, "STALE_S", 1.0)
    with RedisServer() as redis:
        async with Relay(redis.port) as relay, two_replicas(relay.url, redis.url) as (lost, other):
            held = await hold_open(lost, 4)
            assert (len(held), await hold_open(other, 1)) == (4, [])
            relay.freeze()
            async with asyncio.timeout(10):
                while (await other.post(CHAT, body_for(CHAT), KEY)).status == 429:
                    pass
            hang_up(held)
            await lost.idle()
            held = await hold_open(lost, 4)
            assert len(held) == 2
            hang_up(held)
            relay.thaw()
