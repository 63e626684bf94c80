"""Real Redis servers for tests, alone, under Sentinel or as a Cluster, and a relay that can misbehave."""

import asyncio
import contextlib
import itertools
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

HOST = "127.0.0.1"

_ports = itertools.cycle(random.SystemRandom().sample(range(10_000, 28_000), 2000))


def server_program():
    """TEST_REDIS_SERVER names another build to test against."""
    names = [os.environ.get("TEST_REDIS_SERVER"), "redis-server", "valkey-server"]
    for name in filter(None, names):
        if path := shutil.which(name):
            return path
    raise RuntimeError("the tests need redis-server or valkey-server; `make redis` installs one")


def free_port():
    """For programs that cannot take port 0. Below the ports that the system gives out, so it stays free."""
    for port in itertools.islice(_ports, 2000):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((HOST, port))
            return port
    raise OSError("no port is free")


def wait_for(condition, what, timeout_s=20):
    deadline = time.monotonic() + timeout_s
    while True:
        with contextlib.suppress(redis.RedisError):
            if result := condition():
                return result
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.01)


class RedisServer:
    """`with RedisServer("maxmemory 1mb") as server`: `server.url` for pdproxy, `server.client` for the test.

    In the lines of configuration, `{port}` is the server's port and `{spare_port}` another free one.
    """

    def __init__(self, *config, sentinel=False, **client_options):
        self._config = config
        self._flags = ["--sentinel"] if sentinel else []
        self._client_options = client_options
        self._folder = tempfile.TemporaryDirectory(prefix="redis-")
        self._process = None

    def __enter__(self):
        for _ in range(5):  # Another process may take the port first.
            self.port = free_port()
            self.url = f"redis://{HOST}:{self.port}/0"
            self.client = redis.Redis(
                HOST, self.port, socket_timeout=5, retry=Retry(NoBackoff(), 1), **self._client_options
            )
            lines = [f"bind {HOST}", "port {port}", 'save ""', "repl-diskless-sync-delay 0", *self._config]
            text = (
                "\n".join(lines).replace("{port}", str(self.port)).replace("{spare_port}", str(free_port()))
            )
            Path(self._folder.name, "redis.conf").write_text(text + "\n")
            if self._launch():
                return self
        raise RuntimeError(f"Redis did not start:\n{self._log()}")

    def __exit__(self, *_):
        self.kill()
        self.client.close()
        self._folder.cleanup()

    def start(self):
        """Start again after `kill`, on the same port and empty."""
        wait_for(self._launch, "Redis to get its port back")

    def kill(self):
        self._process.kill()
        self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def _launch(self):
        folder = Path(self._folder.name)
        with (folder / "log").open("w") as log:
            command = [server_program(), folder / "redis.conf", *self._flags]
            self._process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        wait_for(lambda: self._process.poll() is not None or self._is_up(), "Redis to start")
        return self._process.poll() is None

    def _is_up(self):
        log = self._log()
        return ("Ready to accept" in log or "Sentinel ID" in log) and self.client.ping()

    def _log(self):
        return Path(self._folder.name, "log").read_text()


class SentinelGroup(contextlib.ExitStack):
    """A master, its standby and one Sentinel, which all want passwords."""

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            login = ["requirepass data-secret", "masterauth data-secret"]
            self.master = stack.enter_context(RedisServer(*login, password="data-secret"))
            follow = f"replicaof {HOST} {self.master.port}"
            self.standby = stack.enter_context(RedisServer(*login, follow, password="data-secret"))
            wait_for(lambda: self.standby.client.info()["master_link_status"] == "up", "replication")
            watch = [
                "requirepass watch-secret",
                f"sentinel monitor main {HOST} {self.master.port} 1",
                "sentinel auth-pass main data-secret",
                "sentinel down-after-milliseconds main 1000",
                "sentinel failover-timeout main 2000",
            ]
            self.sentinel = stack.enter_context(RedisServer(*watch, sentinel=True, password="watch-secret"))
            self.push(stack.pop_all())
        self.url = (
            f"redis+sentinel://:data-secret@{HOST}:{self.sentinel.port}/main?sentinel_password=watch-secret"
        )
        return self

    def fail_over(self):
        """Have Sentinel promote the standby. The old master stays up."""
        wait_for(lambda: self.sentinel.client.execute_command("SENTINEL", "FAILOVER", "main"), "a standby")


class Cluster(contextlib.ExitStack):
    """Two shards. The first has a standby."""

    def __enter__(self):
        config = ["cluster-enabled yes", "cluster-port {spare_port}", "cluster-require-full-coverage no"]
        with contextlib.ExitStack() as stack:
            nodes = [stack.enter_context(RedisServer(*config)) for _ in range(3)]
            *self.masters, self.standby = nodes
            self._form(nodes)
            self.push(stack.pop_all())
        self.url = f"redis+cluster://{HOST}:{self.masters[0].port}"
        return self

    def fail_over(self):
        """Kill the first shard's master, which is also the only node in the URL, and promote its standby."""
        self.masters[0].kill()
        self._ask(self.standby, "FAILOVER", "TAKEOVER")

    def _form(self, nodes):
        for epoch, (node, slots) in enumerate(zip(self.masters, [(0, 8191), (8192, 16383)], strict=True), 1):
            self._ask(node, "SET-CONFIG-EPOCH", epoch)
            self._ask(node, "ADDSLOTSRANGE", *slots)
        for position, node in enumerate(nodes):
            bus_port = node.client.config_get("cluster-port")["cluster-port"]
            for other in nodes[:position]:
                self._ask(other, "MEET", HOST, node.port, bus_port)
        master_id = self._ask(self.masters[0], "MYID")
        wait_for(lambda: self._ask(self.standby, "REPLICATE", master_id), "the nodes to meet")

        def formed(node):
            healthy = b"cluster_state:ok" in self._ask(node, "INFO")
            return healthy and len(self._ask(node, "SLOTS")) == 2

        wait_for(lambda: all(map(formed, nodes)), "the cluster to form")

    @staticmethod
    def _ask(node, *words):
        return node.client.execute_command("CLUSTER", *words)


class Relay:
    """`async with Relay(server.port) as relay`: a TCP relay that can delay, freeze and cut."""

    def __init__(self, port):
        self.delay_s = 0.0
        """Added to each round trip."""
        self.sent = bytearray()
        """Everything that clients have sent."""
        self._target_port = port
        self._requests_flow, self._replies_flow = asyncio.Event(), asyncio.Event()
        self._writers = []
        self._tasks = set()
        self.thaw()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, HOST, 0)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"redis://{HOST}:{self.port}/0"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def freeze(self):
        """Forward nothing, with the sockets open. It all arrives after `thaw`, even if its sender left."""
        self._requests_flow.clear()
        self.hold_replies()

    def hold_replies(self):
        self._replies_flow.clear()

    def thaw(self):
        self._requests_flow.set()
        self._replies_flow.set()

    def silence(self):
        """The connections that are open now carry nothing any more, as when a firewall has forgotten them."""
        self.freeze()
        self._requests_flow, self._replies_flow = asyncio.Event(), asyncio.Event()
        self.thaw()

    def cut(self):
        for writer in self._writers:
            writer.transport.abort()
        self._writers.clear()

    def _accept(self, reader, writer):
        if not self._server.is_serving():
            writer.transport.abort()
            return
        self._writers.append(writer)
        task = asyncio.create_task(self._serve(reader, writer))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _serve(self, client_reader, client_writer):
        try:
            server_reader, server_writer = await asyncio.open_connection(HOST, self._target_port)
        except OSError:
            client_writer.close()
            return
        self._writers.append(server_writer)
        requests, replies = asyncio.Queue(), asyncio.Queue()
        await asyncio.gather(
            self._read(client_reader, requests, self.sent),
            self._write(server_writer, requests, self._requests_flow),
            self._read(server_reader, replies),
            self._write(client_writer, replies, self._replies_flow),
        )

    async def _read(self, reader, queue, record=None):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                if record is not None:
                    record += data
                queue.put_nowait((time.monotonic() + self.delay_s / 2, data))
        queue.put_nowait((0, b""))

    @staticmethod
    async def _write(writer, queue, flowing):
        while True:
            due, data = await queue.get()
            await asyncio.sleep(max(0, due - time.monotonic()))
            await flowing.wait()
            if not data or writer.is_closing():
                writer.close()
                return
            writer.write(data)
