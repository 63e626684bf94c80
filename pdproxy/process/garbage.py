"""When the garbage collector runs.

A request that ends well leaves no cycles, so there is little to find. Left to itself, Python still
scans everything whenever a quarter of it is new. With 10,000 streams open, that takes most of a second.
"""

import asyncio
import gc
import sys
from collections.abc import Callable
from itertools import count

_YOUNG_EVERY_S = 0.1
_YOUNG_OBJECTS = 10_000
"""New objects are scanned once this many have piled up. Most are freed with their request before that."""
_YOUNG_PER_LOOK = 100
_KEPT_HEAP_BYTES = 16 * 1024**2
_BLOCKS_PER_REQUEST = 1000  # an open stream holds about a third of this


async def collect_garbage(open_requests: Callable[[], int]) -> None:
    """Scan the new objects often, and all only when memory has grown by more than open requests explain."""
    # Once glibc has freed a block this large, it keeps freed memory for reuse. Otherwise it gives each large
    # prompt's buffers back to the kernel, and the next request pays for fresh pages.
    bytes(_KEPT_HEAP_BYTES // 2)
    gc.disable()
    gc.freeze()  # What start-up made lives on, and need not be scanned again.
    settled = sys.getallocatedblocks()
    for turn in count(1):
        await asyncio.sleep(_YOUNG_EVERY_S)
        if gc.get_count()[0] > _YOUNG_OBJECTS or turn % _YOUNG_PER_LOOK == 0:
            gc.collect(1)
        if turn % _YOUNG_PER_LOOK == 0 and (
            sys.getallocatedblocks() > 2 * settled + _BLOCKS_PER_REQUEST * open_requests()
        ):
            gc.collect()
            settled = sys.getallocatedblocks()
