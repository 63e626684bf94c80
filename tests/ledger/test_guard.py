"""The guard round the calls to Redis that the proxy can do without."""

import asyncio

import pytest
from redis.exceptions import ResponseError
from structlog.testing import capture_logs

from pdproxy.ledger import guard
from pdproxy.ledger.guard import Events, Guard, RedisAway
from pdproxy.ledger.settings import RedisSettings
from pdproxy.ledger.store import Ledgers


async def works():
    return "an answer"


async def refuses():
    raise ResponseError("It quotes a prompt.")


async def test_an_outage_is_logged_at_its_start_and_its_end_without_redis_words():
    guarded = Guard(1, events=Events("down", "up"))
    with capture_logs() as lines:
        for _ in range(2):
            with pytest.raises(RedisAway):
                await guarded.call(refuses)
        assert [await guarded.call(works) for _ in range(2)] == ["an answer"] * 2
    assert [(line["event"], line.get("cause")) for line in lines] == [("down", "ResponseError"), ("up", None)]


async def test_a_hang_ends_the_call_and_those_that_wait_behind_it():
    guarded = Guard(0.01)
    calls = (guarded.call(asyncio.Event().wait) for _ in range(3))
    assert [type(each) for each in await asyncio.gather(*calls, return_exceptions=True)] == [RedisAway] * 3
    assert guarded.failing and not guarded.is_busy


async def test_after_a_failure_requests_do_without_redis_for_a_while(monkeypatch):
    ledgers = Ledgers(RedisSettings(redis_url="redis://127.0.0.1"))  # None of these commands connects.
    monkeypatch.setattr(guard, "monotonic", lambda: now)
    now = 100
    assert await ledgers.ask(lambda _: refuses(), "without") == "without"
    assert await ledgers.ask(lambda _: works(), "without") == "without"
    now = 110
    assert await ledgers.ask(lambda _: works(), "without") == "an answer"
    await ledgers.close()
