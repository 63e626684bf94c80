"""What the shared ledger costs, and how evenly replicas book, against a real Redis.

python -m bench.ledger [calls] [sweep] [shard] [replay]

All replicas run in this process, each with its own connection and mirror. The policy is the one that
conflicts most: the fewest requests, with no tolerance for a stale choice.
"""

import asyncio
import heapq
import logging
import os
import random
import statistics
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack

import structlog
import uvloop

from pdproxy.ledger.servers import Servers
from pdproxy.ledger.settings import RedisSettings
from pdproxy.ledger.store import Ledgers
from pdproxy.ledger.url import parse_url
from pdproxy.routing.claims import CachedPrompt, Candidate, Claim, Role
from tests.support.redis import RedisServer

CANDIDATES = 4
ATTEMPTS = 8  # as in the proxy
CHAIN_BYTES = 1280  # a prompt of about 100,000 tokens
RATE_PER_S = 200
SECONDS = 4


async def start(stack, url, count, prefix):
    stores = [
        Ledgers(RedisSettings(redis_url=url, redis_prefix=prefix, redis_wait_s=5)) for _ in range(count)
    ]
    for store in stores:
        stack.push_async_callback(store.close)
        store.open("pool")
        await store.start()
        while not store.synced:
            await asyncio.sleep(0.005)
    return stores


def endpoints(count):
    return {role: [f"http://{role}-{number}.fleet:8000" for number in range(count // 2)] for role in Role}


def choose(ledger, fleet, session):
    claims, loads = [], ledger.mirror.loads
    for role, names in fleet.items():
        best = heapq.nsmallest(CANDIDATES, names, key=lambda name: (loads[name].requests, random.random()))
        work = 1000 if role is Role.PREFILL else 0
        ceiling = loads[best[0]].requests
        candidates = [Candidate(name, 1000, work, ceiling) for name in best]
        claims.append(Claim(role, "requests", candidates, session))
    return claims


async def place(ledger, fleet):
    """Return the bookings, and the seconds spent waiting for verdicts."""
    session, waited_s = os.urandom(8).hex(), 0.0
    for attempt in range(1, ATTEMPTS + 1):
        claims = choose(ledger, fleet, session)
        bookings, began = ledger.hold(claims), time.perf_counter()
        accepted = await ledger.confirm(claims, bookings, force=attempt == ATTEMPTS)
        waited_s += time.perf_counter() - began
        if accepted:
            break
        for booking in bookings:
            ledger.release(booking)
    return bookings, waited_s


async def request(ledger, fleet, prefill_s, decode_s, chain_bytes=CHAIN_BYTES):
    (prefill, decode), waited_s = await place(ledger, fleet)
    await asyncio.sleep(prefill_s)
    ledger.release(prefill)
    ledger.remember(CachedPrompt(prefill.endpoint, os.urandom(chain_bytes), 1000))
    await asyncio.sleep(decode_s)
    ledger.release(decode)
    return waited_s


def redis_cpu_s(server):
    info = server.client.info("cpu")
    return info["used_cpu_sys"] + info["used_cpu_user"]


async def cpu_us(action, times):
    began = time.process_time()
    for _ in range(times):
        await action()
    return (time.process_time() - began) / times * 1e6


async def calls(server):
    """The CPU of this process: for one call, and for a whole request with and without Redis."""
    async with AsyncExitStack() as stack:
        (store,) = await start(stack, server.url, 1, "calls")
        servers = Servers(parse_url(server.url))
        link = await servers.connect(servers.url.addresses[0])

        def echo():
            reply = asyncio.Future()
            link.send(("ECHO", b"x" * 200), reply.set_result)
            return reply

        theirs, ours = await cpu_us(lambda: store.client.echo(b"x" * 200), 5000), await cpu_us(echo, 5000)
        link.end("done")
    print(f"One call: redis-py with hiredis {theirs:.0f} µs, Link {ours:.0f} µs\n")

    print("| CPU per request, over all replicas | 1 at a time | 32 at a time |\n|---|---|---|")
    for name, url, count in [
        ("memory", None, 1),
        *((f"Redis, {n} replicas", server.url, n) for n in (1, 2, 4)),
    ]:
        cells = [await request_cpu_us(url, count, clients) for clients in (1, 32)]
        print(f"| {name} | {cells[0]:.0f} µs | {cells[1]:.0f} µs |")


async def request_cpu_us(url, count, clients):
    async with AsyncExitStack() as stack:
        stores, fleet = await start(stack, url, count, f"cpu{count}-{clients}"), endpoints(16)
        ledger, each = stores[0].open("pool"), 600 if clients == 1 else 200

        async def client():
            for _ in range(each):
                await request(ledger, fleet, 0.001, 0.001, chain_bytes=32)

        return await cpu_us(lambda: asyncio.gather(*(client() for _ in range(clients))), 1) / each / clients


async def sweep(server):
    print(
        "| Replicas | Endpoints | Wait p50 | Wait p99 | Chose again | Redis CPU per request "
        "| Burst: chose again | Burst: requests per endpoint |\n|---|---|---|---|---|---|---|---|"
    )
    for endpoint_count in (16, 256):
        for count in (1, 4, 16):
            async with AsyncExitStack() as stack:
                stores = await start(stack, server.url, count, f"sweep{count}-{endpoint_count}")
                fleet = endpoints(endpoint_count)
                cells = [await steady(server, stores, fleet), await burst(stores, fleet)]
                assert not any(store.counters.errors or store.counters.unconfirmed for store in stores)
                print(f"| {count} | {endpoint_count} | {' | '.join(cells)} |")


def refusals(stores):
    return sum(store.counters.refusals for store in stores)


async def steady(server, stores, fleet):
    """Poisson arrivals at random replicas: 0.1 s of prefill and 0.5 s of decode on average."""
    tasks, cpu_s, due = [], redis_cpu_s(server), time.monotonic()
    for _ in range(RATE_PER_S * SECONDS):
        due += random.expovariate(RATE_PER_S)
        await asyncio.sleep(max(0, due - time.monotonic()))
        ledger = random.choice(stores).open("pool")
        tasks.append(asyncio.create_task(request(ledger, fleet, random.uniform(0, 0.2), random.random())))
    waits_ms = statistics.quantiles([1000 * wait for wait in await asyncio.gather(*tasks)], n=100)
    await asyncio.sleep(0.05)
    redis_us = (redis_cpu_s(server) - cpu_s) / len(tasks) * 1e6
    again = refusals(stores) / len(tasks)
    return f"{waits_ms[49]:.2f} ms | {waits_ms[98]:.1f} ms | {again:.1%} | {redis_us:.0f} µs"


async def burst(stores, fleet):
    """Two requests for each decode endpoint, all chosen before any replica hears of another's."""
    decodes, before = fleet[Role.DECODE], refusals(stores)
    ledgers = [stores[number % len(stores)].open("pool") for number in range(2 * len(decodes))]
    placed = await asyncio.gather(*(place(ledger, fleet) for ledger in ledgers))
    counts = Counter(decode.endpoint for (_, decode), _ in placed)
    spread = [counts[name] for name in decodes]
    return f"{(refusals(stores) - before) / len(placed):.0%} | {min(spread)} to {max(spread)}"


async def shard(server):
    """Redis's CPU when it is kept busy, which is what decides how far a shard goes."""
    print("| Replicas | Redis CPU per request | Requests per second of Redis CPU |\n|---|---|---|")
    for count in (1, 4, 16):
        async with AsyncExitStack() as stack:
            stores, fleet = await start(stack, server.url, count, f"shard{count}"), endpoints(256)

            async def client(ledger, fleet=fleet):
                for _ in range(40):
                    await request(ledger, fleet, random.uniform(0, 0.01), random.uniform(0, 0.01))

            cpu_s = redis_cpu_s(server)
            await asyncio.gather(*(client(stores[number % count].open("pool")) for number in range(64)))
            each_s = (redis_cpu_s(server) - cpu_s) / (64 * 40)
            print(f"| {count} | {each_s * 1e6:.0f} µs | {1 / each_s:,.0f} |")


async def replay(server):
    """How long a new replica takes to load an index that is as full as Redis lets it get."""
    print("| Endpoints | Prompt tokens | Prompts loaded | Redis memory | Time |\n|---|---|---|---|---|")
    for count in (16, 256):
        for tokens, chain_bytes, each in [(250, 32, 700), (100_000, CHAIN_BYTES, 126)]:
            server.client.flushall()
            empty = server.client.info("memory")["used_memory"]
            async with AsyncExitStack() as stack:
                (old,) = await start(stack, server.url, 1, "replay")
                ledger = old.open("pool")
                for number in range(count):
                    for _ in range(each):
                        ledger.remember(CachedPrompt(f"http://p{number}", os.urandom(chain_bytes), tokens))
                    ledger.mirror.index.forget(f"http://p{number}")
                    await place(ledger, endpoints(2))
            megabytes = (server.client.info("memory")["used_memory"] - empty) / 1e6
            async with AsyncExitStack() as stack:
                began = time.monotonic()
                (new,) = await start(stack, server.url, 1, "replay")
                took_s, loaded = time.monotonic() - began, len(new.open("pool").mirror.index)
            print(f"| {count} | {tokens:,} | {loaded:,} | {megabytes:.0f} MB | {took_s:.2f} s |")


def main():
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))
    random.seed(1)
    parts = {part.__name__: part for part in (calls, sweep, shard, replay)}
    with RedisServer() as server:
        print(f"Redis {server.client.info()['redis_version']}, {os.cpu_count()} cores")
        for name in sys.argv[1:] or parts:
            print()
            uvloop.run(parts[name](server))


if __name__ == "__main__":
    main()
