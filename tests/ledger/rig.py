"""What the ledger's tests share: replicas in one process, a small policy, and Redis's own view."""

import asyncio
import contextlib
import itertools
import time
from dataclasses import replace

import msgspec

from pdproxy.ledger.keys import key_name
from pdproxy.ledger.settings import RedisSettings
from pdproxy.ledger.store import Ledgers
from pdproxy.ledger.wire import Limits
from pdproxy.routing.claims import CachedPrompt, Candidate, Claim, Role

POOL = "pool"
A, B, C = ENDPOINTS = ["http://a:8000", "http://b:8000", "http://c:8000"]
PATIENT = Limits(beat_s=0.02, missed_beats=1000, lease_s=60)
"""No stall of a busy test machine passes for an outage."""

_prefixes = (f"test{number}" for number in itertools.count())


class Replicas(contextlib.AsyncExitStack):
    """Starts replicas that share one prefix, and closes them at the end."""

    def __init__(self, url):
        super().__init__()
        self.url = url
        self.prefix = next(_prefixes)
        self.stores = {}

    async def start(self, url=None, *, pool=POOL, wait_s=10, synced=True, **limits):
        settings = RedisSettings(redis_url=url or self.url, redis_prefix=self.prefix, redis_wait_s=wait_s)
        store = Ledgers(settings, replace(PATIENT, **limits))
        self.push_async_callback(store.close)
        ledger = store.open(pool)
        self.stores[ledger] = store
        await store.start()
        if synced:
            await until(lambda: store.synced)
        return ledger

    def state(self, ledger):
        return self.stores[ledger].status()["state"]

    def key(self, name, pool=POOL):
        return f"{key_name(self.prefix, f'pool/{pool}')}:{name}"

    def in_redis(self, client, pool=POOL):
        """The loads as Redis has them, in the shape of `loads`."""
        fields = client.hgetall(self.key("state", pool))
        return {
            name.decode().removeprefix("load "): tuple(msgspec.msgpack.decode(value))
            for name, value in fields.items()
            if name.startswith(b"load ")
        }


def loads(ledger):
    """Requests, tokens and work of each endpoint that is not idle."""
    figures = {name: (load.requests, load.tokens, load.work) for name, load in ledger.mirror.loads.items()}
    return {name: load for name, load in figures.items() if any(load)}


def total(bookings):
    sums = {}
    for booking in bookings:
        requests, tokens, work = sums.get(booking.endpoint, (0, 0, 0))
        sums[booking.endpoint] = requests + 1, tokens + booking.tokens, work + booking.work
    return sums


def on(*endpoints, tokens=100, work=0, ceiling=float("inf"), role=Role.PREFILL, session=None, pinned=None):
    candidates = [Candidate(endpoint, tokens, work, ceiling) for endpoint in endpoints]
    return Claim(role, "requests", candidates, session, pinned)


def least_loaded(ledger, endpoints, session=None, role=Role.DECODE, tokens=100, work=0):
    """The session's pin if it has one. Otherwise an endpoint with the fewest requests."""
    if pinned := session and ledger.mirror.pins.get(role, session):
        return on(pinned, role=role, session=session, pinned=pinned, tokens=tokens, work=work)
    ranked = sorted(endpoints, key=lambda endpoint: ledger.mirror.loads[endpoint].requests)
    ceiling = ledger.mirror.loads[ranked[0]].requests
    return on(*ranked, role=role, session=session, ceiling=ceiling, tokens=tokens, work=work)


async def book(ledger, claim):
    (booking,) = ledger.hold([claim])
    assert await ledger.confirm([claim], [booking], force=False)
    return booking


async def place(ledger, choose, attempts=3):
    """As a request does: choose, hold and confirm, and force it at the last attempt."""
    for attempt in range(1, attempts + 1):
        claims = choose()
        bookings, confirmed = ledger.hold(claims), False
        try:
            confirmed = await ledger.confirm(claims, bookings, force=attempt == attempts)
        finally:
            for booking in () if confirmed else bookings:
                ledger.release(booking)
        if confirmed:
            return bookings
    raise AssertionError("a forced confirm was refused")


def prompt(endpoint, blocks):
    """A prompt whose fingerprints are the given numbers."""
    prints = [block.to_bytes(8, "little") for block in blocks]
    return CachedPrompt(endpoint, b"".join(prints), 256 * len(prints))


async def until(condition, timeout_s=15):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.002)


async def becomes(read, expected, timeout_s=15):
    with contextlib.suppress(AssertionError):
        await until(lambda: read() == expected, timeout_s)
        return
    raise AssertionError(f"{read()} never became {expected}")
