"""Workers share a port, come back when they die, and end with their parent."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest

from pdproxy.process.workers import claim_port
from pdsim.engine import SimEngine
from tests.replicas.processes import Client, eventually
from tests.support.redis import HOST, RedisServer, free_port, wait_for

PROGRAM = """
import os, signal, socket, sys
from pdproxy.process.workers import claim_port, supervise

def serve_one(index):
    if index == 1 and len(sys.argv) > 1:
        raise SystemExit(sys.argv[1])
    def drain(*_):
        os.write(1, b"drained\\n")
        sys.exit()
    signal.signal(signal.SIGTERM, drain)
    with socket.create_server(("127.0.0.1", port), reuse_port=True) as server:
        while True:
            with server.accept()[0] as client:
                client.sendall(b"%d %d" % (index, os.getpid()))

port = claim_port("127.0.0.1", 0)
print(port, flush=True)
sys.exit(supervise(2, serve_one))
"""


@contextlib.contextmanager
def supervisor(*arguments):
    command = [sys.executable, "-c", PROGRAM, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, int(process.stdout.readline())
        finally:
            process.kill()


def meet_both(port):
    """Each worker's process id."""
    seen = {}

    def knock():
        with contextlib.suppress(OSError, ValueError), socket.create_connection((HOST, port)) as client:
            index, pid = map(int, client.recv(100).split())
            seen[index] = pid
        return len(seen) == 2

    wait_for(knock, "both workers to answer")
    return seen


def test_a_killed_worker_is_replaced_and_sigterm_drains_them_all():
    with supervisor() as (process, port):
        before = meet_both(port)
        os.kill(before[1], signal.SIGKILL)
        wait_for(lambda: meet_both(port)[1] != before[1], "a new worker")
        assert meet_both(port)[0] == before[0]
        process.terminate()
        output, _ = process.communicate(timeout=20)
        assert (process.returncode, output.count("drained"), output.count("worker ended")) == (0, 2, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the workers in /proc")
@pytest.mark.parametrize("reader", ["stuck", "gone"])
async def test_a_worker_is_replaced_and_sigterm_works_when_nobody_reads_standard_error(reader):
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writing, b"\n" * 4096)
    os.set_blocking(writing, True)
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(os.close, reading) if reader == "stuck" else os.close(reading)
        redis, port = stack.enter_context(RedisServer()), free_port()
        engine = await stack.enter_async_context(SimEngine("vllm", "whole"))
        flags = f"--unsplit {engine.url} --port {port} --admin-port 0 --workers 2 --redis-url {redis.url}"
        command = sys.executable, "-m", "pdproxy", "serve", *flags.split()
        process = stack.enter_context(subprocess.Popen(command, stderr=writing))
        stack.callback(process.kill)
        os.close(writing)
        client = Client(await stack.enter_async_context(aiohttp.ClientSession()), f"http://{HOST}:{port}")

        async def workers():
            return set(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split())

        async def replaced():
            return len(await workers() - {victim}) == 2

        await eventually(client.ready)
        os.kill(int(victim := min(await workers())), signal.SIGKILL)
        await eventually(replaced)
        process.terminate()
        assert await asyncio.to_thread(process.wait, 60) == 0


def test_workers_die_with_a_killed_parent():
    with supervisor() as (process, port):
        meet_both(port)
        process.kill()
        output, _ = process.communicate(timeout=20)  # The pipes close with the last worker.
        assert "drained" not in output


def test_one_worker_that_cannot_start_ends_them_all_with_its_message():
    with supervisor("no such certificate") as (process, _):
        _, errors = process.communicate(timeout=20)
        assert (process.returncode, errors) == (1, "no such certificate\n")


def test_a_port_that_other_workers_listen_on_is_taken():
    with socket.create_server((HOST, 0), reuse_port=True) as other, pytest.raises(OSError, match="in use"):
        claim_port(HOST, other.getsockname()[1])
