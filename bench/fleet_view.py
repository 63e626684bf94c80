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

from pdproxy.observe import activity, fleet_view, redis_record, timeline
from tests.fleet.site import Site
from tests.observe.traffic import CHAT, chat, covers, once, read
from tests.support.redis import RedisServer


async def fill(replicas, record):
    """Ten minutes of counts, and more requests than are kept."""
    encoded, now = msgpack.encode(record), time.monotonic()
    reports = int(timeline.KEPT_S / redis_record.REPORT_EVERY_S)
    for replica in replicas:
        owners = (getattr(each, "__self__", None) for each in replica.app.observers)
        (kept,) = [each for each in owners if isinstance(each, activity.Activity)]
        for number in range(reports):
            copy = msgpack.decode(encoded, type=type(record))
            first_token_at = record.arrived_at + random.lognormvariate(-1, 1)
            kept.observe(
                replace(copy, id=f"{number:032x}", first_token_at=first_token_at, ended_at=first_token_at + 3)
            )
            with patch.object(
                activity, "monotonic", lambda at=now - timeline.KEPT_S * (1 - number / reports): at
            ):
                kept.close_counts(0)
        while any(stream.unsent for stream in kept.streams):
            await asyncio.sleep(0.1)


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
        await fill(replicas, replicas[0].reports[0])
        print(f"Redis holds {redis.client.info('memory')['used_memory'] / 1e6:.0f} MB")
        tracemalloc.start()
        await once(replicas[1], "/admin/activity", covers(len(replicas)))
        print(f"a replica that has read it holds {tracemalloc.get_traced_memory()[0] / 1e6:.0f} MB more")
        tracemalloc.stop()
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
    redis_record.SILENT_AFTER_S = fleet_view._TIMEOUT_S = 30  # One process does the work of all.
    uvloop.run(measure(parser.parse_args()))
