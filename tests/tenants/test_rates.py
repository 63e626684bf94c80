"""Rates alone on a fake clock, and across replicas through a real Redis."""

import asyncio
import random
from contextlib import AsyncExitStack
from functools import partial
from time import monotonic

import pytest

from pdproxy.ledger import client, store
from pdproxy.tenants.rates import Bucket, Rates
from tests.sim.legs import CHAT, body_for
from tests.support.redis import RedisServer, Relay
from tests.support.rig import Rig, until

KEY = {"Authorization": "Bearer key"}


@pytest.mark.parametrize("seed", range(10))
def test_a_greedy_client_gets_its_rate_and_one_bucket(seed):
    rng, rates = random.Random(seed), Rates()
    bucket = Bucket.of("a", "token", rng.choice([1, 7, 1000, 10**6]))
    largest = max(1, bucket.per_minute // rng.choice([1, 20]))
    now = spent = 0
    while now < 3600:
        now += rates.wait_s(bucket, now)
        assert rates.wait_s(bucket, now) == 0
        rates.spend(bucket, amount := rng.randint(1, largest), now)
        spent += amount
    earned = bucket.per_minute * (1 + now / 60)
    assert earned - 1.001 <= spent <= earned + largest


def test_idleness_and_refunds_earn_no_more_than_one_bucket():
    rates, bucket = Rates(), Bucket.of("a", "request", 10)
    rates.spend(bucket, -1000, 0)
    for _ in range(10):
        assert rates.wait_s(bucket, 9999) == 0
        rates.spend(bucket, 1, 9999)
    assert rates.wait_s(bucket, 9999) == pytest.approx(6)


class Replicas(AsyncExitStack):
    """Two of them, and a tenant that earns a request every 10 s."""

    def __init__(self, url):
        super().__init__()
        tenants = {"a": {"keys": "key", "requests_per_minute": 6}}
        self.rigs = [Rig(redis_url=url, tenants=tenants) for _ in range(2)]

    async def __aenter__(self):
        for rig in self.rigs:
            await self.enter_async_context(rig)
        self.rates = [rig.app.clients._auth.limiter.rates for rig in self.rigs]
        await until(lambda: all(rig.app.ledgers.replicas == 2 for rig in self.rigs))
        return self

    async def served(self, replica, count):
        answers = [await self.rigs[replica].post(CHAT, body_for(CHAT), KEY) for _ in range(count)]
        return [answer.status for answer in answers].count(200)

    async def all_know_of(self, requests):
        def debt_s(rates):
            return sum(rates.debts_s(monotonic()).values())

        await until(lambda: all(debt_s(rates) > 10 * (requests - 1) for rates in self.rates))

    async def weigh(self, weight):
        await until(lambda: all(rates.weight == weight for rates in self.rates))


async def test_replicas_share_one_bucket():
    with RedisServer() as redis:
        async with Replicas(redis.url) as replicas:
            assert await replicas.served(0, 4) == 4
            await replicas.all_know_of(4)
            assert await replicas.served(1, 4) == 2
            await replicas.all_know_of(6)
            assert await replicas.served(0, 1) == 0


async def test_without_redis_each_allows_its_share_and_an_empty_redis_forgives_nothing():
    with RedisServer() as redis:
        async with Replicas(redis.url) as replicas:
            assert await replicas.served(0, 2) == 2
            await replicas.all_know_of(2)
            redis.kill()
            await replicas.weigh(2)
            assert [await replicas.served(0, 5), await replicas.served(1, 5)] == [2, 2]
            redis.start()
            await replicas.weigh(1)
            assert [await replicas.served(0, 1), await replicas.served(1, 1)] == [0, 0]


async def test_requests_pass_a_silent_redis_and_are_counted_once():
    with RedisServer() as redis:
        async with Relay(redis.port) as relay, Replicas(relay.url) as replicas:
            relay.hold_replies()
            assert await replicas.served(0, 1) == 1
            await replicas.weigh(2)
            relay.thaw()
            await replicas.weigh(1)
            await replicas.all_know_of(1)
            assert await replicas.served(1, 5) == 5


async def test_a_flushed_redis_forgives_nothing():
    with RedisServer() as redis:
        async with Replicas(redis.url) as replicas:
            served = 0
            for replica in (0, 1, 0):
                served += await replicas.served(replica, 1)
                await replicas.all_know_of(served)
                redis.client.flushall()
                served += await replicas.served(1 - replica, 1)
                await replicas.all_know_of(served)
            assert (served, await replicas.served(0, 3), await replicas.served(1, 3)) == (6, 0, 0)


async def test_when_the_clock_of_redis_is_set_back_nobody_owes_more():
    set_ahead = """
    redis.call('INCRBYFLOAT', KEYS[2], 600)
    redis.call('ZINCRBY', KEYS[1], 600, redis.call('ZRANGE', KEYS[1], 0, 0)[1])
    """  # To a script, this is the same as a clock that is ten minutes behind what it wrote.
    with RedisServer() as redis:
        async with Replicas(redis.url) as replicas:
            assert await replicas.served(0, 2) == 2
            await replicas.all_know_of(2)
            key = replicas.rigs[0].app.ledgers.key
            redis.client.eval(set_ahead, 2, key("rates"), key("rates", "clock"))
            assert await replicas.served(1, 6) == 4


EMBEDDINGS = "/v1/embeddings"
BURSTS = {
    "embeddings": (EMBEDDINGS, {"model": "sim", "input": "word " * 1600}),
    "long answers": (CHAT, body_for(CHAT, tokens=2000)),
    "several choices": (CHAT, body_for(CHAT, tokens=500, n=4)),
    "no output limit": (CHAT, body_for(CHAT, tokens=None)),
}


@pytest.mark.parametrize("burst", BURSTS)
async def test_a_burst_overshoots_by_about_one_request_for_each_replica(burst, monkeypatch):
    # The engines share this event loop. If they hold it up, that must not pass for an outage of Redis.
    monkeypatch.setattr(store, "make_client", partial(client.make_client, timeout_s=60))
    monkeypatch.setattr(client, "CONNECT_TIMEOUT_S", 60)
    path, body = BURSTS[burst]
    tenants = {"a": {"keys": "key", "tokens_per_minute": 20_000}}
    async with AsyncExitStack() as stack:
        url = stack.enter_context(RedisServer()).url
        rigs = [Rig(redis_url=url, tenants=tenants, sim={"answer_tokens": 2000}) for _ in range(3)]
        for rig in rigs:
            await stack.enter_async_context(rig)
        began = monotonic()
        answers = await asyncio.gather(*(rigs[number % 3].post(path, body, KEY) for number in range(99)))
        allowed = 20_000 * (1 + (monotonic() - began) / 60)
    used = [answer.json["usage"]["total_tokens"] for answer in answers if answer.status == 200]
    assert {answer.status for answer in answers} == {200, 429}
    assert max(used) > 1000
    assert 8000 <= sum(used) <= allowed + (len(rigs) + 1) * max(used)


async def test_unused_output_comes_back_and_the_advice_counts_on_it():
    async with Rig(
        tenants={"a": {"keys": "key", "tokens_per_minute": 1000}}, sim={"answer_tokens": 8}
    ) as rig:
        body = body_for(CHAT, "word " * 100, tokens=30_000, stream=True)
        hold = rig.decode.inject("hold", after_tokens=1)
        first = rig.start(CHAT, body, KEY)
        await hold.reached.wait()
        refused = await rig.post(CHAT, body, KEY)
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        hold.release.set()
        assert (await first).status == 200
        await rig.report()
        assert (await rig.post(CHAT, body, KEY)).status == 200


async def test_a_refund_of_more_than_is_still_owed_reaches_the_other_replicas():
    bucket = Bucket.of("a", "request", 6)
    with RedisServer() as redis:
        async with Replicas(redis.url) as replicas:
            one, other = replicas.rates
            one.spend(bucket, 12, monotonic())
            await until(lambda: other.wait_s(bucket, monotonic()))
            one.spend(bucket, -24, monotonic())
            await until(lambda: not other.wait_s(bucket, monotonic()), timeout_s=5)


async def test_a_reservation_is_given_back_at_the_weight_at_which_it_was_made():
    async with Rig(tenants={"a": {"keys": "key", "tokens_per_minute": 60_000}}) as rig:
        rates, hold = rig.app.clients._auth.limiter.rates, rig.decode.inject("hold")
        rates.weight = 4
        answer = rig.start(CHAT, body_for(CHAT, tokens=32_000), KEY)
        await hold.reached.wait()
        rates.weight = 1
        answer.cancel()
        await rig.report()
        assert sum(rates.debts_s(monotonic()).values()) < 1
