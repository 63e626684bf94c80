"""Loads the cached prompts that Redis keeps into a mirror's prefix index."""

import asyncio
from operator import itemgetter

from pdproxy.ledger.link import Link
from pdproxy.ledger.memory import Ledger
from pdproxy.ledger.wire import decode_stored_prompt

ENDPOINTS_PER_TRIP = 8
"""The endpoints read in one round trip. It is small, so that bookings do not wait long behind the read."""

MAX_PROMPTS = 40_000
"""About a second of indexing. In a large fleet, each endpoint gets its share of these: its newest."""


async def replay(link: Link, base: str, ledger: Ledger, since_ms: int, now_ms: int) -> None:
    """Add each endpoint's prompts from `since_ms` on, oldest first. Both times are on Redis's clock."""
    epoch_s = ledger.clock() - now_ms / 1000
    (endpoints,) = await link.ask(("ZRANGE", f"{base}:endpoints", since_ms, "+inf", "BYSCORE"))
    for start in range(0, len(endpoints), ENDPOINTS_PER_TRIP):
        keys = [f"{base}:prompts:{name.decode()}" for name in endpoints[start : start + ENDPOINTS_PER_TRIP]]
        hashes = await link.ask(*(("HGETALL", key + age) for key in keys for age in (":old", "")))
        for old, young in zip(hashes[::2], hashes[1::2], strict=True):
            stored = [decode_stored_prompt(value) for tip, value in (old | young).items() if tip != b"bytes"]
            for stored_ms, prompt in sorted(stored, key=itemgetter(0))[
                -(MAX_PROMPTS // len(endpoints) + 1) :
            ]:
                if stored_ms >= since_ms:
                    ledger.mirror.index.add(prompt.cached(), epoch_s + stored_ms / 1000)
            await asyncio.sleep(0)
