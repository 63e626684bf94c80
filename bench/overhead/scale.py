"""pdproxy alone: memory, delays, growth with size, garbage collection and start-up."""

import asyncio
import resource
import statistics

from bench.overhead import loads
from bench.overhead.client import Connection, Conversation
from bench.overhead.routers import stand_ins, started


async def memory():
    # A stream takes two of the proxy's descriptors.
    most = min(10_000, (resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 200) // 2)
    with stand_ins() as engines:
        for count, size in ((most, loads.SMALL), (2_000, 200_000)):
            talks = loads.conversations(256, size)
            async with started("pdproxy", engines) as router:
                await loads.keep_asking(router.port, talks, 0.5)
                before, pauses = router.memory_bytes(), len(router.gc_pauses_s())
                async with loads.open_streams(router.port, talks, count, pause_ms=5000):
                    each = (router.memory_bytes() - before) / count
                    longest_ms = max(router.gc_pauses_s()[pauses:], default=0) * 1000
                    ratio = (
                        f", {each / len(next(talks).request()[2]):.2f} times the body"
                        if size > loads.SMALL
                        else ""
                    )
                    print(f"{count:,} streams of {size:,} bytes: {each / 1000:.1f} KB each{ratio}")
                    print(f"  longest garbage collection while they opened: {longest_ms:.1f} ms")


async def delays(seconds):
    small, agents = loads.conversations(256, loads.SMALL), loads.conversations(32, loads.AGENT)
    with stand_ins() as engines:
        async with started("pdproxy", engines) as router:
            await loads.request_cpu_us(router, agents, 8, 1)
            pauses = len(router.gc_pauses_s())
            for name, port in (("no proxy", engines[0]), ("pdproxy", router.port)):
                seen = await loads.token_delays_s(
                    port, small, loads.keep_asking(port, agents, seconds, pause_s=0.02)
                )
                p50, p99 = (seen[int(len(seen) * share)] * 1000 for share in (0.5, 0.99))
                print(f"Token delay beside 224 KB requests, {name}: p50 {p50:.2f} ms, p99 {p99:.2f} ms")
            await loads.request_cpu_us(router, small, 32, seconds)
            paused = router.gc_pauses_s()[pauses:]
            print(f"Collections under load: {len(paused)}, longest {max(paused, default=0) * 1000:.1f} ms")


async def sizes():
    small = loads.conversations(256, loads.SMALL)
    with stand_ins() as engines:
        for size in (loads.AGENT, 10 * loads.AGENT, 60_000_000):
            async with started("pdproxy", engines, "--no-slicing") as router:
                talk, connection = Conversation(f"big{size}", size), await Connection.open(router.port)
                requests, before = [talk.request() for _ in range(3)], router.memory_bytes()
                await connection.ask(requests[0])
                cpu_s, repeats = router.cpu_s(), max(1, 20_000_000 // size)
                for _ in range(repeats):
                    await connection.ask(requests[1])
                cpu_ms, peak = (
                    (router.cpu_s() - cpu_s) / repeats * 1000,
                    router.memory_bytes("VmHWM") - before,
                )

                async def one_more(connection=connection, request=requests[2]):
                    await connection.ask(request)
                    await asyncio.sleep(0.1)

                worst_ms = (await loads.token_delays_s(router.port, small, one_more(), streams=20))[-1] * 1000
                print(
                    f"A {size:,}-byte prompt: {cpu_ms:.2f} ms of CPU, {peak / 1e6:.1f} MB at the peak, ",
                    end="",
                )
                print(f"other streams' tokens delayed by at most {worst_ms:.0f} ms")
                connection.hang_up()


async def growth(seconds):
    for endpoints, sessions in ((8, 1000), (80, 1000), (8, 10_000)):
        talks = loads.conversations(sessions, loads.SMALL)
        with stand_ins(endpoints // 2, endpoints // 2) as engines:
            async with started("pdproxy", engines) as router:
                await loads.request_cpu_us(router, talks, 32, seconds)
                cpu_us, _ = await loads.request_cpu_us(router, talks, 32, seconds)
                print(f"A 1 KB request, {endpoints} endpoints, {sessions:,} sessions: {cpu_us:.0f} µs")


async def start_up():
    times = []
    with stand_ins() as engines:
        for _ in range(5):
            async with started("pdproxy", engines) as router:
                times.append(router.ready_after_s)
    print(f"From the command to /ready: {statistics.median(times):.2f} s")
