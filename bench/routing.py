"""CPU time of routing a request, and the memory of the prefix index."""

import random
import time
import tracemalloc
from statistics import median

from pdproxy.ledger.memory import Ledger
from pdproxy.routing.claims import CachedPrompt, Role
from pdproxy.routing.index import PrefixIndex
from pdproxy.routing.jobs import Job, Spec
from pdproxy.routing.mirror import Mirror
from pdproxy.routing.prompts import Estimator
from pdproxy.routing.scheduler import Scheduler
from pdproxy.routing.settings import RoutingSettings

CAPACITY_TOKENS = 686_000
rng = random.Random(1)


def decisions(prefills: int, decodes: int, size_bytes: int, sessions: bool) -> list[float]:
    """Median µs to fingerprint, to decide and to note the answer, for the next turn of a conversation."""
    now, estimator = 0.0, Estimator()
    scheduler = Scheduler(RoutingSettings(disaggregate="always"), Ledger(Mirror(), lambda: now))
    counts = ((Role.PREFILL, prefills), (Role.DECODE, decodes))
    fleet = [Spec(f"{role}{at}", role, 1, CAPACITY_TOKENS, 10_000) for role, n in counts for at in range(n)]
    scheduler.set_endpoints(fleet, now)
    system, samples = rng.randbytes(size_bytes // 10), []
    chats = [system + rng.randbytes(size_bytes - len(system)) for _ in range(7 * prefills)]
    for turn in range(3 * len(chats) + 300):
        now += 1
        at = turn if turn < len(chats) else rng.randrange(len(chats))
        chats[at] += rng.randbytes(size_bytes // 200)
        marks = [time.thread_time()]
        job = Job(estimator.read("m", b"", chats[at]), str(at) if sessions else None)
        marks.append(time.thread_time())
        scheduler.submit(job, now, 60)
        placement = scheduler.commands(now)[0].placement
        marks.append(time.thread_time())
        scheduler.prefilled(placement, job.prompt.tokens, placement.expected_cached, now)
        scheduler.finished(placement, now)
        marks.append(time.thread_time())
        if turn >= len(chats):
            samples.append([(marks[step + 1] - marks[step]) * 1e6 for step in range(3)])
    return [median(column) for column in zip(*samples, strict=True)]


def index_megabytes(prompt_tokens: int, prompts: int, capacity_tokens: float) -> float:
    blocks = len(Estimator().read("m", b"", bytes(4 * prompt_tokens)).chain) // 8
    tracemalloc.start()
    index = PrefixIndex()
    for at in range(64):
        index.cache(str(at)).resize(capacity_tokens)
    for at in range(prompts):
        index.add(CachedPrompt(str(at % 64), rng.randbytes(8 * blocks), prompt_tokens), at)
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return size / 1e6


if __name__ == "__main__":
    print("| Prompt | Endpoints | Session header | Fingerprint | Decide | Note the answer |")
    for prefills, decodes, size_bytes in ((64, 32, 400_000), (8, 4, 224_000), (8, 4, 1000)):
        for sessions in (False, True):
            times = " | ".join(
                f"{each:.0f} µs" for each in decisions(prefills, decodes, size_bytes, sessions)
            )
            print(f"| {size_bytes // 1000} KB | {prefills}+{decodes} | {sessions} | {times} |")
    print(
        f"64 full caches of 100,000-token prompts: {index_megabytes(100_000, 3000, CAPACITY_TOKENS):.1f} MB"
    )
    print(f"At its bound, with no capacity known: {index_megabytes(100_000, 70_000, float('inf')):.0f} MB")
