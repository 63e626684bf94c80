"""The loads. Each returns what it measured of one router."""

import asyncio
import contextlib
import itertools
import statistics
import time

from bench.overhead.client import Connection, Conversation

SMALL, AGENT = 1024, 224_000


def conversations(count, size, prefix="s"):
    return itertools.cycle([Conversation(f"{prefix}{size}x{number}", size) for number in range(count)])


async def keep_asking(port, talks, seconds, pause_s=0.0):
    """One connection's requests, one after another. Returns each one's time to its first token."""
    connection, until, times = await Connection.open(port), time.monotonic() + seconds, []
    while time.monotonic() < until:
        times.append(await asyncio.wait_for(connection.ask(next(talks).request()), 10))
        if pause_s:
            await asyncio.sleep(pause_s)
    connection.hang_up()
    return times


async def request_cpu_us(router, talks, connections, seconds):
    """The router's, and its Redis's."""
    before, redis_before = router.cpu_s(), router.redis_cpu_s()
    done = sum(
        map(
            len, await asyncio.gather(*(keep_asking(router.port, talks, seconds) for _ in range(connections)))
        )
    )
    return (router.cpu_s() - before) / done * 1e6, (router.redis_cpu_s() - redis_before) / done * 1e6


async def first_token_us(router, talks, seconds):
    return statistics.median(await keep_asking(router.port, talks, seconds, pause_s=0.01)) * 1e6, 0.0


@contextlib.asynccontextmanager
async def open_streams(port, talks, count, pause_ms):
    connections = []

    async def open_some(how_many):
        for _ in range(how_many):
            connections.append(connection := await Connection.open(port))
            connection.ask(next(talks).request(1_000_000, pause_ms))
            await asyncio.wait_for(connection.flowing, 10)

    try:
        await asyncio.gather(*(open_some(count // 4) for _ in range(4)))
        yield
    finally:
        for connection in connections:
            connection.hang_up()


async def token_cpu_us(router, talks, seconds):
    async with open_streams(router.port, talks, 300, pause_ms=25):
        await asyncio.sleep(0.3)
        before, redis_before, tokens = router.cpu_s(), router.redis_cpu_s(), Connection.tokens
        await asyncio.sleep(seconds)
        tokens = Connection.tokens - tokens
        return (router.cpu_s() - before) / tokens * 1e6, (router.redis_cpu_s() - redis_before) / tokens * 1e6


async def token_delays_s(port, talks, meanwhile, streams=300):
    """From the engine's write to the client's read, sorted, while `meanwhile` runs."""
    async with open_streams(port, talks, streams, pause_ms=25):
        await asyncio.sleep(0.3)
        delays = Connection.delays_s = []
        await meanwhile
        Connection.delays_s = None
    return sorted(delays)
