"""This version's CPU as a ratio to another's, to about one percent.

One process can be a few percent faster than the next of the same code, and the machine's speed drifts. So
each round starts a fresh pair of processes, and the two take many short turns at the same work.
"""

import asyncio
import math
import random
import statistics
from contextlib import AsyncExitStack
from itertools import tee

from bench.overhead import loads
from bench.overhead.client import Connection
from bench.overhead.routers import checked_out, stand_ins, started

TURNS = 24
WARMING_TURNS = 8
LOADS = {
    # The prompts' size and tag, the connections, the requests on each in a turn, and the tokens in an answer.
    "A 224 KB request": (loads.AGENT, "s", 8, 4, 1),
    "The same, passing token ids on": (loads.AGENT, "ids", 8, 3, 1),
    "A 1 KB request": (loads.SMALL, "s", 32, 3, 1),
    "A 1 KB request with 40 streamed tokens": (loads.SMALL, "s", 32, 1, 40),
}


async def versions(args):
    if not args.against:
        return
    ratios, rng = {title: [] for title in LOADS}, random.Random(0)
    with checked_out(args.against) as other:
        for _ in range(args.rounds):
            async with AsyncExitStack() as stack:
                engines = stack.enter_context(stand_ins(1, 1))
                pair = [
                    await stack.enter_async_context(started("pdproxy", engines, source=each))
                    for each in (None, other)
                ]
                for title, load in LOADS.items():
                    ratios[title].append(await _ratio(pair, rng, *load))
    print(f"\n| CPU | This version ÷ {args.against} | Standard error |\n|---|---|---|")
    for title, each in ratios.items():
        error = statistics.stdev(each) / math.sqrt(len(each)) if len(each) > 1 else math.nan
        print(f"| {title} | {statistics.mean(each):.3f} | {error:.3f} |")


async def _ratio(pair, rng, size, tag, connections, requests, tokens):
    talks, spent_s = tee(loads.conversations(8 * connections, size, tag)), [0.0, 0.0]
    clients = [[await Connection.open(router.port) for _ in range(connections)] for router in pair]

    async def ask(side, connection):
        for _ in range(requests):
            await asyncio.wait_for(connection.ask(next(talks[side]).request(tokens, pause_ms=2)), 10)

    for turn in range(WARMING_TURNS + TURNS):
        for side in rng.sample((0, 1), 2):
            before_s = pair[side].cpu_s()
            await asyncio.gather(*(ask(side, each) for each in clients[side]))
            await asyncio.sleep(0.002)  # The last records are written after the last answers.
            if turn >= WARMING_TURNS:
                spent_s[side] += pair[side].cpu_s() - before_s
    for connection in clients[0] + clients[1]:
        connection.hang_up()
    return spent_s[0] / spent_s[1]
