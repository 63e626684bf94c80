"""What health checks and fleet changes cost the event loop in a large pool.

    make bench-fleet [ARGS=SERVERS]

The servers are stand-ins in another process, each on its own port, with a real vLLM's `/metrics`.
Times are CPU times, so a busy machine changes them little.
"""

import asyncio
import gc
import logging
import multiprocessing
import resource
import socket
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path
from typing import Any

import structlog

from pdproxy.app import App
from pdproxy.fleet.endpoint import Endpoint, EndpointSpec
from pdproxy.fleet.progress import Call
from pdproxy.fleet.settings import EndpointSettings
from pdproxy.settings import Settings

METRICS = (Path(__file__).parents[1] / "tests/captures/vllm-0.32.0/metrics.decode.txt").read_bytes()
BODIES = {b"/health": b"", b"/v1/models": b'{"data":[{"id":"m"}]}', b"/metrics": METRICS}


def serve(sockets: list[socket.socket], health_status: "Synchronized[int]") -> None:
    class StandIn(asyncio.Protocol):
        def connection_made(self, transport: Any) -> None:
            self.write = transport.write

        def data_received(self, data: bytes) -> None:
            if not data.startswith(b"GET"):  # No probe is ever answered.
                return
            path = data.split(b" ", 2)[1]
            status = health_status.value if path == b"/health" else 200 if path in BODIES else 404
            body = BODIES.get(path, b"")
            self.write(b"HTTP/1.1 %d -\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body))

    loop = asyncio.new_event_loop()
    for each in sockets:
        loop.run_until_complete(loop.create_server(StandIn, sock=each))
    loop.run_forever()


class Waiting:
    """A request on an endpoint that will never answer it."""

    events_relayed, holds_kv_lease = 0, True

    def __init__(self, endpoint: Endpoint) -> None:
        self._progress, self._call = endpoint.progress, Call(self, time.monotonic(), 100, 100)
        self._progress.opened(self._call)

    def looks_like_a_hang(self, role: str) -> bool:
        return False

    def weights_changed(self, endpoint_name: str) -> None:
        self.leave(endpoint_name)

    def leave(self, endpoint_name: str) -> None:
        self._progress.closed(self._call)


class TimedLoop(asyncio.SelectorEventLoop):
    longest_turn_s = 0.0

    def _run_once(self) -> None:
        began = time.thread_time()
        super()._run_once()  # type: ignore[misc]
        self.longest_turn_s = max(self.longest_turn_s, time.thread_time() - began)


@asynccontextmanager
async def phase(name: str) -> AsyncIterator[None]:
    loop = asyncio.get_running_loop()
    assert isinstance(loop, TimedLoop)
    gc.collect()
    await asyncio.sleep(0)
    loop.longest_turn_s, began, cpu_s = 0.0, time.monotonic(), time.thread_time()
    yield
    await asyncio.sleep(0)
    took_s, cpu_s = time.monotonic() - began, time.thread_time() - cpu_s
    print(f"| {name} | {1000 * loop.longest_turn_s:.0f} ms | {took_s:.1f} s | {cpu_s:.2f} s |", flush=True)


async def until(condition: Callable[[], object]) -> None:
    async with asyncio.timeout(300):
        while not condition():
            await asyncio.sleep(0.05)


async def measure(urls: list[str], health_status: "Synchronized[int]") -> None:
    specs = [
        EndpointSpec("decode" if number % 2 else "prefill", EndpointSettings(url=url), "kubernetes")
        for number, url in enumerate(urls)
    ]
    async with App(Settings(port=0, admin_port=0, start_empty=True)) as app:
        (pool,) = (flow.pool for flow in app.pools.flows.values())

        def usable() -> int:
            return sum(map(len, pool.usable.values()))

        print(f"| With {len(urls)} servers | Longest turn of the loop | Took | CPU |\n|---|---|---|---|")
        async with phase("All are discovered at once"):
            pool.set_source("pods", specs)
            await until(lambda: usable() == len(urls))
        async with phase("Nothing changes"):
            await asyncio.sleep(10)
        async with phase("Half are drained, one by one"):
            for count in range(len(urls) // 2):
                pool.set_drained(frozenset(urls[: count + 1]))
                await asyncio.sleep(0)
            pool.set_drained(frozenset())
        async with phase("All hang, with 10 requests each"):
            for endpoint in pool.endpoints.values():
                for _ in range(10):
                    Waiting(endpoint)
            await until(lambda: not any(each.open_calls for each in pool.endpoints.values()))
        async with phase("All fail their health checks"):
            health_status.value = 503
            await until(lambda: all(each.server.health.state == "down" for each in pool.endpoints.values()))
        async with phase("All recover"):
            health_status.value = 200
            await until(lambda: usable() == len(urls))
        async with phase("All leave"):
            pool.set_source("pods", [])
            await until(lambda: not pool.endpoints)


def main() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    sockets = [
        socket.create_server(("127.0.0.1", 0)) for _ in range(int(sys.argv[1]) if sys.argv[1:] else 512)
    ]
    urls = [f"http://127.0.0.1:{each.getsockname()[1]}" for each in sockets]
    health_status = multiprocessing.Value("i", 200)
    servers = multiprocessing.Process(target=serve, args=(sockets, health_status))
    servers.start()
    gc.disable()  # As in `pdproxy serve`.
    try:
        with asyncio.Runner(loop_factory=TimedLoop) as runner:
            runner.run(measure(urls, health_status))
    finally:
        servers.kill()


if __name__ == "__main__":
    main()
