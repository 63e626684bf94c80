"""pdproxy, the two Rust routers and nginx under the same loads, taking turns."""

import asyncio
import contextlib
import random
import statistics
from collections import defaultdict

from bench.overhead import loads
from bench.overhead.routers import stand_ins, started

OURS, RIVALS = ("pdproxy", "pdproxy+redis"), ("vllm-router", "smg")
SHAPES = {"1p1d": (1, 1), "2p2d": (2, 2)}


async def race(args):
    for shape in args.shapes:
        print("\nWith {} prefill and {} decode:\n".format(*SHAPES[shape]))
        await _race(args, SHAPES[shape])


async def _race(args, shape):
    names = args.routers
    small, agents = loads.conversations(256, loads.SMALL), loads.conversations(32, loads.AGENT)
    with_ids = loads.conversations(32, loads.AGENT, "ids")
    measures = {
        "CPU for a 224 KB request": lambda router, seconds: loads.request_cpu_us(router, agents, 8, seconds),
        "First token for it, idle": lambda router, seconds: loads.first_token_us(router, agents, seconds),
        # Only pdproxy asks for the ids. They spare the decode engine from tokenizing the prompt again.
        "CPU for it, passing token ids on": lambda router, seconds: loads.request_cpu_us(
            router, with_ids, 8, seconds
        ),
        "CPU for a streamed token": lambda router, seconds: loads.token_cpu_us(router, small, seconds),
        "CPU for a 1 KB request": lambda router, seconds: loads.request_cpu_us(router, small, 32, seconds),
    }
    results = defaultdict(list)
    async with contextlib.AsyncExitStack() as stack:
        routers = []
        for name in names:  # Each has engines of its own, whose caches it alone has warmed.
            engines = stack.enter_context(stand_ins(*shape))
            routers.append(await stack.enter_async_context(started(name, engines)))
        if set(RIVALS) & set(names):
            await asyncio.sleep(5)  # A rival is ready with its first pair; let it register the rest.
        for router in routers:
            await loads.request_cpu_us(router, agents, 8, 1)
            await loads.request_cpu_us(router, with_ids, 8, 0.5)
            await loads.request_cpu_us(router, small, 32, 0.5)
        rng = random.Random(0)
        for _ in range(args.rounds):
            for title, measure in measures.items():
                # In a fixed order, the same router would always run while the last load is cleared away.
                for router in rng.sample(routers, len(routers)):
                    results[title, router.name].append(await _measured(measure, router, args.seconds))
    _print(measures, names, results)


async def _measured(measure, router, seconds):
    try:
        return await measure(router, seconds)
    except TimeoutError:
        if router.name in OURS:
            raise
        print(f"{router.name} left a request unanswered, so its turn is run again.")
        return await measure(router, seconds)


def _print(titles, names, results):
    rivals = [name for name in RIVALS if name in names]
    pairs = {f"{name} ÷ better rival": (name, rivals) for name in OURS if name in names and rivals}
    print("| µs, median |", " | ".join([*names, *pairs]), "|")
    print("|---" * (1 + len(names) + len(pairs)) + "|")
    for title in titles:
        own, redis = (
            {name: statistics.median(run[at] for run in results[title, name]) for name in names}
            for at in (0, 1)
        )
        cells = [
            _figure(own[name]) + (f" + {_figure(redis[name])} in Redis" if redis[name] else "")
            for name in names
        ]
        for name, others in pairs.values():  # Round by round, because the machine's speed drifts.
            better = results[title, min(others, key=own.get)]
            ratios = sorted(a[0] / b[0] for a, b in zip(results[title, name], better, strict=True))
            cells.append(f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")
        print(f"| {title} |", " | ".join(cells), "|")


def _figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"
