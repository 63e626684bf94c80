"""Real pdproxy processes on a real Redis: what sharing costs them, and how long failures last.

python -m bench.replicas [costs] [outages]
"""

import asyncio
import contextlib
import io
import itertools
import statistics
import sys
import time
from functools import partial

import aiohttp
import uvloop

from tests.replicas.processes import Fleet, chat, eventually
from tests.support.redis import RedisServer

REQUESTS = 512

_numbers = itertools.count()
say = partial(print, file=sys.__stdout__, flush=True)


async def ask(replica):
    """A 1 KB request of a new session. Returns its seconds."""
    began, number = time.perf_counter(), next(_numbers)
    await replica.ask(chat(f"{number:09} " * 100), session=str(number))
    return time.perf_counter() - began


async def cpu_us(replica, clients):
    async def client():
        for _ in range(REQUESTS // clients):
            await ask(replica)

    before = await replica.metric("process_cpu_seconds_total")
    await asyncio.gather(*(client() for _ in range(clients)))
    return (await replica.metric("process_cpu_seconds_total") - before) / REQUESTS * 1e6


async def costs(fleet, server):
    alone = await fleet.replica("")
    single = await fleet.replica(server.url, "--redis-prefix", "single")
    paired, listener = [await fleet.replica(server.url, "--redis-prefix", "pair") for _ in range(2)]
    rows = {"No Redis": alone, "The only replica": single, "One of two replicas": paired}
    figures = {(name, clients): [] for name in [*rows, "listener"] for clients in (1, 32)}
    for _, clients, (name, replica) in itertools.product(range(7), (1, 32), rows.items()):
        before = await listener.metric("process_cpu_seconds_total")
        figures[name, clients].append(await cpu_us(replica, clients))
        if replica is paired:
            spent_s = await listener.metric("process_cpu_seconds_total") - before
            figures["listener", clients].append(spent_s / REQUESTS * 1e6)
    say("| Proxy CPU per 1 KB request, median of 7 | 1 connection | 32 connections |\n|---|---|---|")
    for name in [*rows, "listener"]:
        cells = " | ".join(f"{statistics.median(figures[name, clients]):.0f} µs" for clients in (1, 32))
        say(f"| {name.replace('listener', 'The other replica, hearing of it')} | {cells} |")


async def seconds_until(read, expected):
    began = time.monotonic()
    await eventually(read, expected)
    return time.monotonic() - began


async def outages(fleet, server):
    one, two = [await fleet.replica(server.url) for _ in range(2)]
    say("\n| Redis is | Requests | Slower than 50 ms | Slowest | Shared again after |\n|---|---|---|---|---|")
    for name, begin, end in [
        ("healthy", lambda: None, lambda: None),
        ("frozen", server.freeze, server.thaw),
        ("killed", server.kill, server.start),
        ("flushed", server.client.flushall, lambda: None),
        ("full", *(partial(server.client.config_set, "maxmemory", size) for size in (1, 0))),
    ]:
        begin()
        until, took_s = time.monotonic() + 6, []
        while time.monotonic() < until:
            took_s.append(await ask(one))
        end()
        back_s = sum([await seconds_until(each.ledger, ("connected", 2)) for each in (one, two)])
        slow = sum(each > 0.05 for each in took_s)
        say(f"| {name} | {len(took_s):,} | {slow} | {max(took_s) * 1000:.0f} ms | {back_s:.1f} s |")

    fleet.hold_decodes()
    fleet.start(one.ask(chat("a long answer", stream=True)))
    await eventually(partial(two.booked, "decode"), 1)
    one.process.kill()
    say(f"\nA killed replica's load is gone after {await seconds_until(two.booked, 0):.1f} s.")


async def main():
    parts = {part.__name__: part for part in (costs, outages)}
    for name in sys.argv[1:] or parts:
        with RedisServer() as server:
            async with Fleet() as fleet:
                await fleet.open(prefills=2, decodes=2)
                fleet.http = await fleet.enter_async_context(aiohttp.ClientSession())
                await parts[name](fleet, server)


if __name__ == "__main__":
    with contextlib.redirect_stdout(io.StringIO()):  # The replicas' logs.
        uvloop.run(main())
