"""A rolling upgrade: a replica of the last release and one of today's code share a Redis under traffic."""

import asyncio
import itertools
from decimal import Decimal

import pytest

from tests.replicas.processes import eventually, logged
from tests.sim.legs import CHAT
from tests.upgrade.site import (
    CHECKOUT,
    RELEASED,
    RELEASED_COMMIT,
    Site,
    conversation,
    read_lines,
    unpack_release,
)

SPLIT = ("--disaggregate", "always")


@pytest.fixture
def released(tmp_path):
    return unpack_release(tmp_path / "released") or pytest.skip(f"this checkout lacks {RELEASED_COMMIT}")


async def test_both_versions_share_load_sessions_caches_and_rates(released, tmp_path):
    async with Site(tmp_path) as site:
        old, new = both = await asyncio.gather(
            *(site.start_replica(each, *SPLIT) for each in (released, CHECKOUT))
        )
        assert (await old.state())["version"] == RELEASED
        for replica in both:
            await eventually(replica.ledger, ("connected", 2))

        go_on, held = site.hold_decodes(), []
        for number, replica in enumerate([old, new, new, old] * 2, 1):
            held.append(site.start(replica.send(CHAT, f"Held stream {number}. " * 50, stream=True)))
            for each in both:
                await eventually(lambda each=each: each.booked("decode"), number)
        await eventually(site.decoding, [2] * 4)
        go_on()
        assert [answer.status for (answer,) in await asyncio.gather(*held)] == [200] * 8

        for number in range(12):
            first, second = both[:: 1 if number < 6 else -1]
            path, text, session = conversation(number)
            await first.send(path, text, session)
            await eventually(second.booked, 0)
            await second.send(path, conversation(number, turn=1)[1])
            await second.send(path, other := f"Another topic {number:2}.", session)
            assert len({*site.prefills_that_saw(text), *site.prefills_that_saw(other)}) == 1

        for replica in (old, new, old, new):
            assert (await replica.send(CHAT, "Hello", key="trial-key")).status == 200
        await asyncio.sleep(1)  # Replicas look at each other's spending four times a second.
        assert [(await each.send(CHAT, "Hello", key="trial-key")).status for each in both] == [429, 429]


async def test_an_upgrade_and_a_rollback_under_traffic_lose_nothing(released, tmp_path):
    async with Site(tmp_path) as site:
        serving, every, answered, done = [], [], [], asyncio.Event()
        chain = {"ids": [], "items": []}

        async def join(source):
            every.append(await site.start_replica(source))
            serving.append(every[-1])

        async def client(number):
            for turn in itertools.count():
                if done.is_set():
                    return
                replica = serving[(number + turn) % len(serving)]
                answer = await replica.send(*conversation(number, turn % 5), stream=bool(turn % 2))
                answered.append(answer.status)
                await asyncio.sleep(0.02)

        async def chained_client():
            while not done.is_set():
                text = "And then?" if chain["ids"] else conversation(6)[1]
                await serving[len(chain["ids"]) % len(serving)].extend(chain, text)
                answered.append(200)
                await asyncio.sleep(0.1)

        async def some_traffic():
            wanted = len(answered) + 60
            while len(answered) < wanted and not traffic.done():
                await asyncio.sleep(0.01)

        await join(released)
        traffic = site.start(*map(client, range(6)), chained_client())
        for source in (CHECKOUT, released):
            await join(source)
            await some_traffic()
            await serving.pop(0).stop()
            await some_traffic()
        done.set()
        assert (await traffic, set(answered)) == ([None] * 7, {200})
        assert [(await serving[0].stored(each))["id"] for each in chain["ids"]] == chain["ids"]

        async def counted():
            return sum(row["requests"] for row in await serving[0].totals())

        await eventually(counted, len(answered))
        totals = await serving[0].totals()
        await serving[0].stop()
        records = read_lines(tmp_path / "usage.jsonl")
        assert len(records) == len(answered)
        cold = [each for each in records if each["cached_tokens"] < each["input_tokens"] / 2]
        assert len(cold) == 7  # Only the first turn of each conversation.
        for column in ("input_tokens", "cached_tokens", "output_tokens", "cost"):
            assert sum(Decimal(row[column]) for row in totals) == sum(
                Decimal(each[column]) for each in records
            )
        for replica in every:
            assert logged(replica.process, "request")
            assert not logged(replica.process, "ledger degraded") + logged(replica.process, "ledger failed")
