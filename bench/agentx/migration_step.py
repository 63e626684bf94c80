"""One step of a move from vllm-router to pdproxy, on fresh servers and in namespaces of its own."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path

from bench.agentx import load, servers
from bench.agentx.fleets import FLEETS
from bench.agentx.run import PORT, Run, logged, router_command
from pdsim.launch import LOOPBACK, PDPROXY, LaunchError, running

OLD_ROUTER, OLD_PORT = "vllm-router-sticky", 8010
POOL_PERCENT = {"watch": 0, "compare": 50, "cut-over": 100}


async def _pdproxy_compare() -> str:
    command = (*PDPROXY, "compare", "--admin-port", str(PORT + 1))
    return await asyncio.to_thread(subprocess.check_output, command, text=True)


async def _step(run: Run) -> dict:
    """`run.router` names the step. Each side that gets requests has a whole fleet of its own."""
    folder, fleet, percent = Path(run.folder), FLEETS[run.fleet], POOL_PERCENT[run.router]
    url, old_url, at_edges = f"http://{LOOPBACK}:{PORT}", f"http://{LOOPBACK}:{OLD_PORT}", []

    async def look() -> None:
        comparison = await _pdproxy_compare() if 0 < percent < 100 else None
        at_edges.append({"load_average": os.getloadavg()[0], "comparison": comparison})

    async with AsyncExitStack() as stack:
        own = await stack.enter_async_context(servers.started(fleet, folder)) if percent else []
        flags = ["--record", str(folder / "trace.jsonl")]
        if percent < 100:
            flags += ["--old-router", old_url, "--pool-percent", str(percent)]
            old = await stack.enter_async_context(servers.started(fleet, folder))
            command, ready = router_command(OLD_ROUTER, old, OLD_PORT)
            await stack.enter_async_context(
                running(logged(command, folder / "old-router.log"), old_url + ready)
            )
        command, ready = router_command("pdproxy", own)
        command += flags
        await stack.enter_async_context(running(logged(command, folder / "pdproxy.log"), url + ready))
        result = await load.play(
            url, Path(run.traces), run.conversations, run.duration_s, run.seed, folder, look
        )
        await asyncio.sleep(1)  # The trace is written in the background.
        return result | {"at_edges": at_edges}


if __name__ == "__main__":
    try:
        print(json.dumps(asyncio.run(_step(Run(**json.loads(sys.argv[1]))))))
    except LaunchError as error:
        sys.exit(str(error))
