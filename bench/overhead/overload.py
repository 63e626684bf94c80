"""Goodput and memory below, at and far beyond what two simulated prefill engines can take."""

import asyncio
import contextlib
import json
import subprocess
import sys

from bench.overhead.routers import started
from pdsim.engine import SimEngine

SPEED, DURATION_S = 20, 600
CAPACITY_PER_S = 2 / (0.02 + 8192 / 10_160)


async def overload():
    targets = f"--ttft-target {5 / SPEED} --tpot-target {0.05 / SPEED} --max-wait-s {60 / SPEED}".split()
    for times in (0.8, 0.9, 3):
        async with contextlib.AsyncExitStack() as stack:
            flags = []
            for role in ("prefill", "prefill", "decode"):
                engine = SimEngine("vllm", role, speed=SPEED, block_tokens=256, log_size=0)
                flags += [f"--{role}", (await stack.enter_async_context(engine)).url]
            router = await stack.enter_async_context(started("pdproxy", (None, flags), *targets))
            good_per_s, megabytes = await _replay(router, times * CAPACITY_PER_S)
        print(f"At {times} times capacity: {good_per_s:.2f} requests a second in target; MB: {megabytes}")


async def _replay(router, load):
    report = router.folder / "replay.json"
    flags = f"--url http://127.0.0.1:{router.port} --load {load} --speed {SPEED} --duration {DURATION_S}"
    command = [sys.executable, "-m", "pdsim", "replay", "uniform", "--json", report, *flags.split()]
    replay = await asyncio.create_subprocess_exec(*command, stdout=subprocess.DEVNULL)
    ending, megabytes = asyncio.create_task(replay.wait()), []
    while not (await asyncio.wait([ending], timeout=DURATION_S / SPEED / 5))[0]:
        megabytes.append(round(router.memory_bytes() / 1e6))
    return json.loads(report.read_text())["good_per_s"], megabytes
