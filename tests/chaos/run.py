"""Three replicas, Redis and eight simulated engines under seeded faults: `make chaos`."""

import argparse
import asyncio
import contextlib
import io
import json
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import aiohttp
import uvloop

from pdsim.engine import SimEngine
from tests.chaos import traffic
from tests.replicas.processes import Fleet, eventually, logged
from tests.support.redis import RedisServer

REPLICAS, CLIENTS = 3, 48
FLAGS = (
    *("--probe-interval-s", "0.2", "--probe-timeout-s", "0.7"),
    *("--first-token-timeout-s", "10", "--silence-timeout-s", "5"),
)
FAULTS = (
    *("kill_engine", "freeze_engine", "break_streams", "kill_redis"),
    *("drain_replica", "freeze_redis", "kill_engine", "kill_replica"),
)
MUST_BE_ZERO = ("wrong", "hung", "failed", "leaked")


class Chaos(Fleet):
    def __init__(self, engine, seed):
        super().__init__()
        self.engine, self.seed, self.rng = engine, seed, random.Random(seed)
        self.verdicts, self.faults = Counter(), Counter()
        self.replicas, self.retired = [], []
        self.memory = []

    async def open(self):
        self.redis = self.enter_context(RedisServer())
        settings = {"speed": 4, "log_size": 0, "lease_s": 30}
        self.prefills, self.decodes = [
            [await self.enter_async_context(SimEngine(self.engine, role, **settings)) for _ in range(4)]
            for role in ("prefill", "decode")
        ]
        self.engines = self.prefills + self.decodes
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self.http = await self.enter_async_context(aiohttp.ClientSession(connector=connector))
        await asyncio.gather(*(self.add_replica() for _ in range(REPLICAS)))

    async def add_replica(self):
        replica = await self.replica(self.redis.url, "--engine", self.engine, *FLAGS)
        replica.killed = False
        self.replicas.append(replica)

    async def play(self, requests, faults):
        """Traffic goes on until there have been that many requests, and each of the faults once."""
        self.asked, self.stop = 0, False
        async with asyncio.TaskGroup() as group:
            for _ in range(CLIENTS):
                group.create_task(self.client())
            turn = 0
            while self.asked < requests or turn < len(faults):
                await asyncio.sleep(self.rng.uniform(0.2, 0.6))
                fault = faults[turn % len(faults)]
                await getattr(self, fault)()
                await eventually(self.recovered)
                self.faults[fault] += 1
                turn += 1
                self.memory.append((self.asked, _resident_mb(self.replicas[0].process.pid)))
            self.stop = True
        self.verdicts["leaked"] = await self.leaked()

    async def client(self):
        while not self.stop:
            self.asked += 1
            asked = traffic.question(self.seed, self.asked)
            replica = self.replicas[self.asked % len(self.replicas)]
            try:
                verdict = await traffic.ask(self.http, replica.url, asked)
            except aiohttp.ClientError:
                verdict = "on_killed_replica" if replica.killed else "failed"
            self.verdicts[verdict] += 1

    async def recovered(self):
        """One fault at a time is what pdproxy promises to hide."""
        states = [await replica.state() for replica in self.replicas]
        return all(endpoint["healthy"] for state in states for endpoint in state["endpoints"])

    async def leaked(self):
        async def held():
            states = [await replica.state() for replica in self.replicas]
            booked = sum(
                e["inflight_requests"] + bool(e["inflight_tokens"]) for s in states for e in s["endpoints"]
            )
            waiting = sum(
                s["queued_requests"] + s["open_requests"] + bool(s["buffered_bytes"]) for s in states
            )
            return booked + waiting + sum(engine.open_requests for engine in self.engines)

        with contextlib.suppress(AssertionError):
            await eventually(held, 0, timeout_s=15)
        return await held()

    def broken_streams(self):
        """For each kind of answer: how many were resumed, and how many broke in mid-stream."""
        resumed, broken = Counter(), Counter()
        for replica in self.replicas + self.retired:
            for line in logged(replica.process, "request"):
                if line["outcome"] == "stream_broken" or (line.get("resumes") and line["outcome"] == "ok"):
                    broken[line["request_id"]] += 1
                    resumed[line["request_id"]] += line["outcome"] == "ok"
        return {kind: (resumed[kind], count) for kind, count in sorted(broken.items())}

    def failures(self):
        lines = (
            line for replica in self.replicas + self.retired for line in logged(replica.process, "request")
        )
        expected = ("ok", "client_closed", "stream_broken")
        hung_ms = (traffic.HANG_S - 1) * 1000
        return [line for line in lines if line["outcome"] not in expected or line["duration_ms"] > hung_ms]

    # The faults

    async def kill_engine(self, engine=None):
        engine = engine or self.rng.choice(self.engines)
        await engine.kill()
        await asyncio.sleep(self.rng.uniform(0.3, 1))
        await engine.restart()
        await asyncio.sleep(0.5)

    async def freeze_engine(self):
        engine = self.rng.choice(self.engines)
        engine.freeze()
        await asyncio.sleep(self.rng.uniform(2, 6))
        engine.thaw()

    async def break_streams(self):
        # In step with the traffic, or faults pile up and one request meets more than it has attempts.
        for _ in range(CLIENTS // 4):
            kind = self.rng.choice(["reset", "eof", "error", "abort", "stall"])
            # On a live engine, a stalled unstreamed request looks like a long one, and has an hour.
            where = {"after_tokens": self.rng.randint(0, 7), "streams_only": kind == "stall"}
            self.rng.choice(self.decodes).inject(kind, path=traffic.CHAT, **where)
            self.rng.choice(self.prefills).inject(self.rng.choice(["drop", "reset", "error"]))
            await asyncio.sleep(0.15)

    async def kill_redis(self):
        self.redis.kill()
        await asyncio.sleep(1)
        await asyncio.to_thread(self.redis.start)

    async def freeze_redis(self):
        self.redis.freeze()
        await asyncio.sleep(2)
        self.redis.thaw()

    async def kill_replica(self):
        await self.replace_replica(signal.SIGKILL, self.replicas[-1])

    async def drain_replica(self):
        await self.replace_replica(signal.SIGTERM, self.replicas[-1])

    async def replace_replica(self, signal_number, replica):
        replica.killed = signal_number == signal.SIGKILL
        replica.process.send_signal(signal_number)
        await asyncio.sleep(0.3)  # A balancer takes a moment to notice.
        self.replicas.remove(replica)
        self.retired.append(replica)
        await replica.process.wait()
        await self.add_replica()

    async def rolling_restart(self):
        for replica in list(self.replicas):
            await self.replace_replica(signal.SIGTERM, replica)
        for engine in self.engines:
            await self.set_draining(engine, True)
            await engine.until(lambda engine=engine: not engine.open_requests)
            await engine.kill()
            await engine.restart()
            await self.set_draining(engine, False)
            await eventually(self.recovered)

    async def set_draining(self, engine, draining):
        async def as_seen():
            endpoints = [
                e
                for replica in self.replicas
                for e in (await replica.state())["endpoints"]
                if e["url"] == engine.url
            ]
            return all(
                e["draining"] == draining and not (draining and e["inflight_requests"]) for e in endpoints
            )

        body = {"url": engine.url, "drain": draining}
        async with self.http.post(self.replicas[0].admin_url + "/admin/drain", json=body) as response:
            response.raise_for_status()
        await eventually(as_seen)


def _resident_mb(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096 / 1e6


async def main(args):
    began = time.monotonic()
    with contextlib.redirect_stdout(io.StringIO()):  # Each process prints the end of its log.
        async with Chaos(args.engine, args.seed) as chaos:
            await chaos.open()
            await chaos.play(args.requests, ("rolling_restart",) if args.rolling else FAULTS)
            broken, failures = chaos.broken_streams(), chaos.failures()
    print(f"{args.engine}, seed {args.seed}: {chaos.asked} requests in {time.monotonic() - began:.0f} s")
    print("faults:", ", ".join(f"{count} {name}" for name, count in chaos.faults.items()))
    for verdict in ("ok", "hung_up", "unresumable", "on_killed_replica", *MUST_BE_ZERO):
        print(f"{verdict:>18} {chaos.verdicts[verdict]}")
    print(
        "resumed, of the streams that broke:", "; ".join(f"{kind} {a}/{b}" for kind, (a, b) in broken.items())
    )
    samples = chaos.memory[:: max(1, len(chaos.memory) // 8)]
    print(
        "the oldest replica's memory, MB by request:",
        ", ".join(f"{asked}: {mb:.0f}" for asked, mb in samples),
    )
    for line in failures[:20]:
        print(json.dumps(line))
    return any(chaos.verdicts[verdict] for verdict in MUST_BE_ZERO)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=("vllm", "sglang"), default="vllm")
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--rolling", action="store_true", help="restart every replica and engine in turn instead"
    )
    sys.exit(uvloop.run(main(parser.parse_args())))
