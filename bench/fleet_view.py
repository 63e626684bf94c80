"""What the fleet view costs: CPU for one refresh of the page and for a search, and memory for the records.

The replicas share this process and a real Redis. Their engines are simulated, and their history is one real
request repeated, with varied times.
"""

import argparse
import asyncio
import gc
import logging
import random
import time
import tracemalloc
from unittest.mock import patch

import structlog
import uvloop
from msgspec import msgpack
from msgspec.structs import replace

from pdproxy.observe import activity, peers, timeline
from tests.fleet.site import Site
from tests.observe.traffic import CHAT, chat, covers, once, read
from tests.support.redis import RedisServer


def fill(replica, record):
    """Ten minutes of history, and more requests than a replica keeps."""
    encoded, now = msgpack.encode(record), time.time()
    count = activity.KEPT_REQUESTS + 1000
    observers = [
        each
        for each in replica.app.observers
        if isinstance(getattr(each, "__self__", None), activity.Activity)
    ]
    clock = [now]
    with patch("time.time", lambda: clock[0]):
        for number in range(count):
            clock[0] = now - timeline.STEP_S * timeline.KEPT_STEPS * (1 - number / count)
            copy = msgpack.decode(encoded, type=type(record))
            first_token_at = record.arrived_at + random.lognormvariate(-1, 1)
            observers[0](
                replace(copy, id=f"{number:032x}", first_token_at=first_token_at, ended_at=first_token_at + 3)
            )


async def cpu_ms(replica, path):
    """All replicas' CPU for one call, and the longest turn of the loop that they share."""
    longest, call = 0.0, asyncio.ensure_future(read(replica, path))
    began = last = time.process_time()
    while not call.done():
        await asyncio.sleep(0.001)
        longest, last = max(longest, time.process_time() - last), time.process_time()
    assert call.result()["coverage"]["complete"]
    return f"{(last - began) * 1000:6.0f} ms of CPU in all, longest turn {longest * 1000:.0f} ms"


async def measure(arguments):
    async with Site() as site:
        redis = site.enter_context(RedisServer())
        urls = [(await site.engine("whole")).url for _ in range(arguments.endpoints)]
        settings = {"unsplit": urls, "redis_url": redis.url, "probe_interval_s": 600, "probe_timeout_s": 60}
        replicas = [await site.replica(**settings) for _ in range(arguments.replicas)]
        await once(replicas[1], "/admin/activity", covers(len(replicas)))
        await replicas[0].call("POST", CHAT, chat("Read this file. " * 12_000), {"x-session-id": "a"})
        tracemalloc.start()
        fill(replicas[0], replicas[0].reports[0])
        print(f"memory of one replica's history: {tracemalloc.get_traced_memory()[0] / 1e6:.0f} MB")
        tracemalloc.stop()
        for replica in replicas[1:]:
            fill(replica, replicas[0].reports[0])
        await once(replicas[0], "/admin/requests?id=absent", covers(len(replicas)))
        gc.disable()  # As in `pdproxy serve`, which runs the collector itself.
        for name, path in (
            ("first refresh", "/admin/activity"),
            ("next refresh", "/admin/activity"),
            ("search by id", "/admin/requests?id=absent"),
            ("search by text", "/admin/requests?q=absent"),
        ):
            print(f"{name:15}{await cpu_ms(replicas[0], path)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=16)
    parser.add_argument("--endpoints", type=int, default=16)
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    peers.ANSWER_TIMEOUT_S = 30  # One process does the work of all.
    uvloop.run(measure(parser.parse_args()))
