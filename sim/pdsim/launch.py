"""Runs a router as a child process on loopback, for the demo and the benchmarks."""

import asyncio
import socket
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress

import aiohttp

LOOPBACK = "127.0.0.1"
PDPROXY = (sys.executable, "-c", "import sys; from pdproxy.cli import main; sys.exit(main())")
START_TIMEOUT_S = 60
STOP_TIMEOUT_S = 3


class LaunchError(Exception):
    pass


def free_ports(*preferred: int) -> list[int]:
    """Each preferred port if it is free, and otherwise any free one. 0 has no preference."""
    ports = []
    with ExitStack() as held:
        for port in preferred:
            probe = held.enter_context(socket.socket())
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind((LOOPBACK, port))
            except OSError:
                probe.bind((LOOPBACK, 0))
            probe.listen()
            ports.append(probe.getsockname()[1])
    return ports


@asynccontextmanager
async def running(command: list[str], ready_url: str) -> AsyncIterator[asyncio.subprocess.Process]:
    """Start the command, wait until the URL answers 200, and stop it on the way out."""
    with tempfile.TemporaryFile() as log:
        process = await asyncio.create_subprocess_exec(*command, stdout=log, stderr=log)
        try:
            if not await _becomes_ready(process, ready_url):
                log.seek(0)
                raise LaunchError(f"the router did not start:\n{log.read()[-2000:].decode(errors='replace')}")
            yield process
        finally:
            await _stop(process)


async def _becomes_ready(process: asyncio.subprocess.Process, url: str) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(START_TIMEOUT_S), aiohttp.ClientSession() as client:
            while process.returncode is None:
                with suppress(aiohttp.ClientError):
                    async with client.get(url) as response:
                        if response.status == 200:
                            return True
                await asyncio.sleep(0.05)
    return False


async def _stop(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.terminate()
        try:
            await asyncio.wait_for(process.wait(), STOP_TIMEOUT_S)
        except TimeoutError:
            process.kill()
    await process.wait()
