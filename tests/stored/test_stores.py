"""The rules that every store of responses follows, in memory and in a real Redis."""

import asyncio
import random
import secrets

import pytest

from pdproxy.apis.errors import Refusal
from pdproxy.stored.in_memory import MemoryStore
from pdproxy.stored.in_redis import RedisStore
from pdproxy.stored.store import RECORD_OVERHEAD_BYTES, Limits, Saved
from tests.support.redis import Cluster, RedisServer, Relay

KB = b"x" * (1000 - RECORD_OVERHEAD_BYTES)


@pytest.fixture(params=["memory", "redis"])
async def open_store(request, redis_server):
    opened = []

    def open_store(ttl_s=600, tenant_bytes=10**6, chain_bytes=None):
        limits = Limits(ttl_s, tenant_bytes, chain_bytes or tenant_bytes)
        if request.param == "memory":
            return MemoryStore(limits)
        opened.append(RedisStore(redis_server.url, secrets.token_hex(4), limits))
        return opened[-1]

    yield open_store
    for store in opened:
        await store.close()


async def save_chain(store, ids, tenant="t"):
    for length in range(1, len(ids) + 1):
        assert await store.save(tenant, list(ids[:length]), KB) is Saved.YES


async def present(store, ids, tenant="t"):
    return "".join([each for each in ids if await store.load(tenant, each)])


async def test_a_full_tenant_loses_its_idlest_chain_from_the_end_and_other_tenants_nothing(open_store):
    store = open_store(tenant_bytes=6000)
    await save_chain(store, "abc", tenant="other")
    await save_chain(store, "ab")
    await save_chain(store, "klm")
    await save_chain(store, "abcd")
    assert await present(store, "abcdklm") == "abcdkl"
    assert await present(store, "abcd", tenant="other") == "abc"


async def test_a_chain_that_outgrows_its_limit_is_refused_and_costs_nothing(open_store):
    store = open_store(tenant_bytes=4000, chain_bytes=3000)
    await save_chain(store, "k")
    await save_chain(store, "abc")
    assert await store.save("t", list("abcd"), KB) is Saved.TOO_LARGE
    assert await present(store, "abcdk") == "abck"


async def test_a_response_expires(open_store):
    store = open_store(ttl_s=0.05)
    await save_chain(store, "a")
    await asyncio.sleep(0.1)
    assert await present(store, "a") == ""
    assert await store.delete("t", "a") is False
    assert await store.save("t", list("ab"), KB) is Saved.CHAIN_GONE


async def test_continuing_renews_the_whole_chain_and_deleting_the_last_response_frees_it(redis_server):
    brief, lasting = (RedisStore(redis_server.url, "renew", Limits(s, 10**6, 10**6)) for s in (100, 1000))
    await save_chain(brief, "ab")
    await lasting.save("t", list("abc"), KB)
    client = redis_server.client
    assert [client.ttl(key) > 100 for key in client.keys("renew:*")] == [True] * 5
    for each in "abc":
        assert await brief.delete("t", each)
    assert client.keys("renew:*") == [b"renew:v1:{responses/t}:links"]
    assert client.hgetall("renew:v1:{responses/t}:links") == {b"bytes": b"0"}
    await asyncio.gather(brief.close(), lasting.close())


@pytest.mark.parametrize("seed", range(4))
async def test_memory_and_redis_agree_on_any_history(redis_server, seed):
    rng, limits = random.Random(seed), Limits(600, 15_000, 8000)
    memory, redis = MemoryStore(limits), RedisStore(redis_server.url, f"agree{seed}", limits)
    chains, records = [], {}
    for step in range(250):
        tenant, ids = rng.choice(chains[-12:]) if chains and rng.random() < 0.85 else (rng.choice("tu"), [])
        action = rng.choice(["save", "save", "load", "delete"]) if ids else "save"
        if action == "save":
            ids = [*ids, f"r{step}"]
            records[ids[-1]] = rng.randbytes(rng.randrange(1500))
            arguments = (ids, records[ids[-1]])
        else:
            arguments = (ids[-1] if action == "load" else rng.choice(ids),)
        result = await getattr(memory, action)(tenant, *arguments)
        assert await getattr(redis, action)(tenant, *arguments) == result
        if result is Saved.YES:
            chains.append((tenant, ids))
        elif action == "load" and result:
            assert (result.ids, result.records) == (ids, [records[each] for each in ids])
    for tenant in "tu":
        start, client = f"agree{seed}:v1:{{responses/{tenant}}}", redis_server.client
        held = sum(client.strlen(key) + RECORD_OVERHEAD_BYTES for key in client.keys(f"{start}:r*"))
        assert held == int(client.hget(f"{start}:links", "bytes")) <= limits.tenant_bytes
    await redis.close()


async def test_a_chain_with_a_record_that_redis_evicted_is_never_served_in_part(redis_server):
    store = RedisStore(redis_server.url, "evicted", Limits(600, 10**6, 10**6))
    await save_chain(store, "abc")
    redis_server.client.delete("evicted:v1:{responses/t}:b")
    assert await present(store, "abc") == "a"
    await store.close()


async def test_a_full_redis_refuses_new_responses_and_still_serves_old_ones():
    with RedisServer() as server:
        store = RedisStore(server.url, "p", Limits(600, 10**6, 10**6))
        await save_chain(store, "a")
        server.client.config_set("maxmemory", 1)
        with pytest.raises(Refusal, match="cannot be reached"):
            await store.save("t", list("ab"), KB)
        assert (await store.load("t", "a")).records == [KB]
        assert await store.delete("t", "a")
        await store.close()


async def test_on_a_redis_cluster():
    with Cluster() as cluster:
        store = RedisStore(cluster.url, "p", Limits(600, 3000, 3000))
        for tenant in ("", "a}b{", "third"):
            await save_chain(store, "kl", tenant)
            await save_chain(store, "ab", tenant)
            assert await store.delete(tenant, "a")
            assert await present(store, "abkl", tenant) == "bk"
        await store.close()


@pytest.mark.parametrize("fault", ["silence", "cut"])
async def test_nothing_is_lost_when_the_idle_connections_stop_working(redis_server, fault):
    async with Relay(redis_server.port) as relay:
        store = RedisStore(relay.url, secrets.token_hex(4), Limits(600, 10**6, 10**6))
        await asyncio.gather(*(store.save("t", [f"old{n}"], KB) for n in range(30)))
        getattr(relay, fault)()
        assert set(await asyncio.gather(*(store.save("t", [f"new{n}"], KB) for n in range(30)))) == {
            Saved.YES
        }
        assert await store.load("t", "new7")
        await store.close()
