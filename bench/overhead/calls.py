"""The function calls of a small request on an idle pool. Unlike a time, a count does not depend on load."""

import asyncio
import os
import pstats
import signal

from bench.overhead import loads
from bench.overhead.client import Connection
from bench.overhead.routers import checked_out, stand_ins, started

REQUESTS = 1000


async def calls(args):
    print(f"A 1 KB request makes {await _count(None):,.0f} calls.")
    if args.against:
        with checked_out(args.against) as source:
            print(f"In {args.against} it makes {await _count(source):,.0f}.")


async def _count(source):
    talks = loads.conversations(256, loads.SMALL)
    with stand_ins() as engines:
        async with started("pdproxy", engines, source=source) as router:
            connection, profile = await Connection.open(router.port), router.folder / "pauses.profile"
            for _ in range(2):  # The first round only warms the caches.
                for _ in range(REQUESTS):
                    await asyncio.wait_for(connection.ask(next(talks).request()), 10)
                os.kill(router.pid, signal.SIGUSR1)
            async with asyncio.timeout(10):
                while not profile.exists():
                    await asyncio.sleep(0.05)
            connection.hang_up()
            return pstats.Stats(str(profile)).total_calls / REQUESTS
