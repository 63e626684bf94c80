"""Two regions under seeded faults, with every answer and every bill checked: `make chaos`."""

import argparse
import asyncio
import contextlib
import io
import json
import sys
import time
from collections import Counter
from pathlib import Path

import uvloop

from pdproxy.settings import Settings
from tests.chaos import bills, traffic
from tests.chaos.faults import FAULTS, Faults
from tests.chaos.sabotage import FEATURES
from tests.chaos.site import Site
from tests.replicas.processes import eventually
from tests.support.redis import RedisServer

EXPECTED = ("ok", "hung_up", "over_its_limit", "poisoned", "unresumable", "on_killed_replica")
MUST_BE_ZERO = ("wrong", "misbilled", "hung", "failed", "not_resumed", "disconnected", "leaked")
PATIENCE_S = 600
"""In the fleet's time, a request that is open for longer has hung."""
_MAX_LOOP_LAG_S = 0.03
_AFTER_A_STALL_S = 10
_BROKEN = ("unresumable", "not_resumed")
_BAD_LUCK = ("no_token_ids", "server_defaults", "limit_reached")
"""The reasons for not resuming a stream that a second fault, or the moment of the first, can give."""
_FAILED_AGAIN = ("engines_failed", "region_lost")
"""These are bad luck only if the log shows that resuming was tried, and failed too."""


class Chaos:
    def __init__(self, site, seed, clients=48):
        self.site, self.seed, self.clients = site, seed, clients
        self.faults = Faults(self)
        self.results, self.misbilled, self.leaked = [], [], 0
        self.timeline = []
        """For each fault: its name, the requests so far, and the oldest replica's memory in MB."""
        self.asked = 0
        self.out_of_cpu = set()
        """The ids of the requests that failed just after a stall. They are failures all the same."""
        self._unrecovered = []
        self._stalled_at = float("-inf")

    @contextlib.asynccontextmanager
    async def traffic(self):
        """Clients send requests until the block ends. Then the leaks and the bills are checked."""
        ended = asyncio.Event()
        async with asyncio.TaskGroup() as self._requests:
            for _ in range(self.clients):
                self._requests.create_task(self._client(ended))
            self._requests.create_task(self._watch_for_stalls(ended))
            yield
            ended.set()
        with contextlib.suppress(AssertionError):
            await eventually(self.site.held, 0, timeout_s=20)
        self.leaked = await self.site.held()
        await self.site.stop_replicas()
        self._find_cut_tool_calls()
        self._find_true_hits()
        self._find_sampled_streams_of_lost_regions()
        self.misbilled = bills.misbilled(self.results, self.site.usage_file)

    def _find_cut_tool_calls(self):
        """Another fault may break a held-back tool call, but its own silence must not."""
        timed_out = {
            line["request_id"] for line in self.site.logged("attempt_failed") if line["cause"] == "timeout"
        }
        for result in self.results:
            if result.kind == traffic.HELD_BACK and result.id in timed_out:
                result.verdict = "failed"

    def _find_true_hits(self):
        """After a failed attempt, the hit to bill is the one that it would have had, which no engine saw."""
        lines = self.site.logged("request")
        undisturbed = {line["request_id"] for line in lines} - {
            line["request_id"] for line in lines if "attempts" in line
        }
        for result in self.results:
            if result.id in undisturbed:
                result.least_cached = self.site.hits.get(result.id, 0)

    def _find_sampled_streams_of_lost_regions(self):
        """The region that has the client can only replay a stream."""
        reasons = self._reasons()
        for result in self.results:
            is_lost = result.verdict == "not_resumed" and reasons.get(result.id) == "region_lost"
            if is_lost and result.kind.startswith("sampled"):
                result.verdict = "unresumable"

    async def play(self, faults, requests=0):
        """One fault at a time, until each has come once and there have been that many requests."""
        async with self.traffic():
            while self.asked < requests or len(self.timeline) < len(faults):
                await self.faults.wait(1, 2)
                name = faults[len(self.timeline) % len(faults)]
                self.timeline.append((name, self.asked, _resident_mb(self.site.replicas[0].process.pid)))
                print(f"{name}, from request {self.asked}", file=sys.stderr)
                await getattr(self.faults, name)()
                if unhealthy := await self.site.recovered():
                    self._unrecovered = [f"no recovery from {name}: {unhealthy}"]
                    break

    async def _client(self, ended):
        while not ended.is_set():
            await _engines_have_cpu()
            self.asked += 1
            replica = self.site.replicas[self.asked % len(self.site.replicas)]
            await self._ask(replica, traffic.question(self.seed, self.asked))

    async def _watch_for_stalls(self, ended):
        """When this process gets no CPU, all the engines freeze at once, and that is not a single fault."""
        longest_s = Settings.model_fields["probe_timeout_s"].default / self.site.speed
        while not ended.is_set():
            began = time.monotonic()
            await asyncio.sleep(0.02)
            if time.monotonic() - began > longest_s:
                self._stalled_at = time.monotonic()

    async def more_requests(self, count):
        """Lets a fault meet the same traffic on a busy machine as on a quiet one."""
        target = self.asked + count
        async with asyncio.timeout(PATIENCE_S):
            while self.asked < target:
                await asyncio.sleep(0.01)

    def send(self, asked, replica=None):
        """A request of a fault's own, beside the clients'."""
        return self._requests.create_task(self._ask(replica or self.site.replicas[0], asked))

    async def _ask(self, replica, asked):
        fault = self.timeline[-1][0] if self.timeline else "no fault"
        began = time.monotonic()
        result = await traffic.ask(self.site.http, replica.url, asked, PATIENCE_S / self.site.speed)
        result.replica, result.began_under, result.ended_at = replica, fault, time.monotonic()
        if result.verdict == "disconnected" and replica.killed_at < result.ended_at:
            result.verdict = "on_killed_replica"
        elif result.verdict == "unresumable" and asked.can_be_resumed(self.site.engine):
            result.verdict = "not_resumed"
        after_a_stall = self._stalled_at > began - _AFTER_A_STALL_S / self.site.speed
        if after_a_stall and result.verdict in ("failed", "not_resumed"):
            self.out_of_cpu.add(result.id)
        self.results.append(result)

    @property
    def verdicts(self):
        counts = Counter(result.verdict for result in self.results)
        return counts + Counter(misbilled=len(self.misbilled), leaked=self.leaked)

    def excused(self):
        """The ids of the broken streams that do not count. It is none of them if there are too many."""
        resumed = sum(count for count, _ in self.resumes().values())
        broken = {each.id for each in self.results if each.verdict == "not_resumed"}
        unlucky = broken & self._had_bad_luck() - self.faults.cut_in_calm
        return unlucky if len(unlucky) <= max(2, resumed // 4) else set()

    def _had_bad_luck(self):
        """The fault that broke a stream can also take the engines that would have resumed it."""
        failed_twice = {
            line["request_id"]
            for line in self.site.logged("request")
            if sum(attempt["outcome"] != "ok" for attempt in line.get("attempts", ())) > 1
        }
        return {
            request_id
            for request_id, reason in self._reasons().items()
            if reason in _BAD_LUCK or (reason in _FAILED_AGAIN and request_id in failed_twice)
        }

    def problems(self, most=10, apart_from=frozenset()):
        """What must not happen, each with the fault that it began under and what the replicas logged."""
        excused = self.excused() | apart_from
        wrong = (each for each in self.results if each.verdict in MUST_BE_ZERO and each.id not in excused)
        bad = [(each, each.detail) for each in wrong]
        found = bad[:most] + self.misbilled[:most]
        lines = self.site.logged("attempt_failed") + self.site.logged("request") if found else []
        problems = [f"{self.leaked} things are still booked or open"] if self.leaked else []
        for result, sentence in found:
            heading = (
                f"{result.id} ({result.kind}, begun under {result.began_under}) {result.verdict}: {sentence}"
            )
            logged = [json.dumps(line) for line in lines if line["request_id"] == result.id]
            problems.append("\n    ".join([heading, *logged]))
        return problems + self._unrecovered

    def resumes(self):
        """For each kind of answer: how many streams were resumed, and how many broke in mid-answer."""
        resumed_ids = {line["request_id"] for line in self.site.logged("request") if line.get("resumes")}
        resumed = Counter(
            each.kind for each in self.results if each.verdict == "ok" and each.id in resumed_ids
        )
        broken = resumed + Counter(each.kind for each in self.results if each.verdict in _BROKEN)
        return {kind: (resumed[kind], count) for kind, count in sorted(broken.items())}

    def reasons_not_resumed(self):
        """For each kind of answer and each reason in the replicas' logs: how many streams it ended."""
        reasons = self._reasons()
        broken = (each for each in self.results if each.verdict in _BROKEN)
        return Counter((each.kind, reasons.get(each.id, "no reason logged")) for each in broken)

    def _reasons(self):
        # Of a spilled request's two lines, the one from the region that served it comes last and counts.
        lines = sorted(self.site.logged("request"), key=lambda line: bool(line.get("from_region")))
        return {line["request_id"]: line["not_resumed"] for line in lines if line.get("not_resumed")}


async def _engines_have_cpu():
    """The engines run on the clients' event loop. If that fell behind, all of them would seem to freeze."""
    while True:
        began = time.monotonic()
        await asyncio.sleep(0.01)
        if time.monotonic() - began < 0.01 + _MAX_LOOP_LAG_S:
            return
        await asyncio.sleep(0.1)


def _resident_mb(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096 / 1e6


def _summary(chaos):
    lines = chaos.site.logged("request")
    paths = Counter(line["mode"] for line in lines if line.get("mode"))
    paths.update(key for line in lines for key in ("to_region", "slices", "retries") if line.get(key))
    samples = chaos.timeline[:: max(1, len(chaos.timeline) // 8)]
    faults = Counter(name for name, _, _ in chaos.timeline)
    return [
        "Faults: " + ", ".join(f"{count} {name}" for name, count in faults.items()),
        *(f"{verdict:>18} {chaos.verdicts[verdict]}" for verdict in EXPECTED + MUST_BE_ZERO),
        f"Failures that are excused: {len(chaos.excused())}; just after a stall: {len(chaos.out_of_cpu)}",
        f"Hits compared with the engines' own: {sum(bool(each.least_cached) for each in chaos.results)}",
        "Requests by path: " + ", ".join(f"{name} {count}" for name, count in paths.items()),
        "Resumed, of the streams that broke: "
        + "; ".join(f"{kind} {a}/{b}" for kind, (a, b) in chaos.resumes().items()),
        "Why the others were not: "
        + "; ".join(f"{kind}, {why} {n}" for (kind, why), n in sorted(chaos.reasons_not_resumed().items())),
        "The oldest replica's MB, by request: " + ", ".join(f"{asked}: {mb:.0f}" for _, asked, mb in samples),
    ]


async def main(args):
    began = time.monotonic()
    with contextlib.redirect_stdout(io.StringIO()):  # Each process prints the end of its log.
        async with Site(args.engine, args.speed, args.broken) as site:
            await site.open(RedisServer())
            chaos = Chaos(site, args.seed, args.clients)
            await chaos.play(["rolling_restart"] if args.rolling else args.faults, args.requests)
            problems, summary = chaos.problems(), _summary(chaos)
    heading = f"{args.engine}, seed {args.seed}: {chaos.asked} requests in {time.monotonic() - began:.0f} s"
    print(*problems, heading, *summary, sep="\n")
    if chaos.out_of_cpu:
        print("The machine stalled just before some of these failures. Use a quiet one, or lower --speed.")
    return bool(problems)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=("vllm", "sglang"), default="vllm")
    parser.add_argument("--requests", type=int, default=12_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--clients", type=int, default=48)
    parser.add_argument("--speed", type=float, default=4, help="how many times as fast all clocks run")
    parser.add_argument(
        "--faults", nargs="+", choices=FAULTS, default=FAULTS, metavar="FAULT", help="only these"
    )
    parser.add_argument(
        "--rolling", action="store_true", help="restart every replica and engine in turn instead"
    )
    parser.add_argument(
        "--break", dest="broken", choices=FEATURES, help="break this feature, to see the run fail"
    )
    sys.exit(uvloop.run(main(parser.parse_args())))
