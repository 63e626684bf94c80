"""pdproxy, the two Rust routers and nginx under the same loads, taking turns."""

import asyncio
import contextlib
import statistics
from collections import defaultdict

from bench.overhead import loads
from bench.overhead.routers import stand_ins, started

OURS, RIVALS = ("pdproxy", "pdproxy+redis"), ("vllm-router", "smg")


async def race(args):
    small, agents = loads.conversations(256, loads.SMALL), loads.conversations(32, loads.AGENT)
    measures = {
        "CPU for a 224 KB request": lambda router, seconds: loads.request_cpu_us(router, agents, 8, seconds),
        "First token for it, idle": lambda router, seconds: loads.first_token_us(router, agents, seconds),
        "CPU for a streamed token": lambda router, seconds: loads.token_cpu_us(router, small, seconds),
        "CPU for a 1 KB request": lambda router, seconds: loads.request_cpu_us(router, small, 32, seconds),
    }
    results = defaultdict(list)
    async with contextlib.AsyncExitStack() as stack:
        routers = []
        for name in args.routers:  # Each has engines of its own, whose caches it alone has warmed.
            routers.append(await stack.enter_async_context(started(name, stack.enter_context(stand_ins()))))
        await asyncio.sleep(5)  # A rival is ready with its first pair; let it register the rest.
        for router in routers:
            await loads.request_cpu_us(router, agents, 8, 1)
            await loads.request_cpu_us(router, small, 32, 0.5)
        for _ in range(args.rounds):
            for title, measure in measures.items():
                for router in routers:
                    results[title, router.name].append(await _measured(measure, router, args.seconds))
    _print(measures, args.routers, results)


async def _measured(measure, router, seconds):
    try:
        return await measure(router, seconds)
    except TimeoutError:
        if router.name in OURS:
            raise
        print(f"{router.name} left a request unanswered, so its turn is run again.")
        return await measure(router, seconds)


def _print(titles, names, results):
    ours = [name for name in OURS if name in names] if set(RIVALS) & set(names) else []
    print("| µs, median |", " | ".join([*names, *(f"{name} ÷ better rival" for name in ours)]), "|")
    print("|---" * (1 + len(names) + len(ours)) + "|")
    for title in titles:
        own, redis = (
            {name: statistics.median(run[at] for run in results[title, name]) for name in names}
            for at in (0, 1)
        )
        cells = [
            _figure(own[name]) + (f" + {_figure(redis[name])} in Redis" if redis[name] else "")
            for name in names
        ]
        for name in ours:  # Round by round, because the machine's speed drifts.
            better = results[title, min(set(RIVALS) & set(names), key=own.get)]
            ratios = sorted(a[0] / b[0] for a, b in zip(results[title, name], better, strict=True))
            cells.append(f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")
        print(f"| {title} |", " | ".join(cells), "|")


def _figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"
