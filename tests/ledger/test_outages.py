"""No outage of Redis or of a replica costs a request, and the ledger is exact again afterwards."""

import asyncio
import random

import pytest
from structlog.testing import capture_logs

from pdproxy.routing.claims import Role, Waiting
from tests.ledger.rig import A, B, C, Replicas, becomes, book, least_loaded, loads, on, place, total, until

HASTY = {"wait_s": 0.05, "missed_beats": 10}


def demote(server):
    server.client.replicaof("127.0.0.1", server.port)


OUTAGES = {
    "killed": (lambda server: server.kill(), lambda server: server.start()),
    "frozen": (lambda server: server.freeze(), lambda server: server.thaw()),
    "full": (
        lambda server: server.client.config_set("maxmemory", 1),
        lambda server: server.client.config_set("maxmemory", 0),
    ),
    "read-only": (demote, lambda server: server.client.replicaof("NO", "ONE")),
}

MISHAPS = {
    "flushed": lambda client: client.flushall(),
    "scripts flushed": lambda client: client.script_flush(),
    "clients killed": lambda client: client.client_kill_filter(_type="pubsub"),
}


def is_warning(entry):
    return (entry["event"], entry["log_level"]) == ("ledger degraded", "warning")


async def agree(replicas, client, ledgers):
    live = total(booking for ledger in ledgers for booking in ledger.bookings.values())
    await becomes(lambda: [replicas.in_redis(client), *map(loads, ledgers)], [live] * (len(ledgers) + 1))
    await becomes(lambda: {replicas.state(ledger) for ledger in ledgers}, {"connected"})


@pytest.mark.parametrize(("begin", "end"), OUTAGES.values(), ids=OUTAGES)
async def test_replicas_carry_on_through_an_outage_and_say_so(own_server, begin, end):
    async with Replicas(own_server.url) as replicas:
        one, two = await replicas.start(**HASTY), await replicas.start(**HASTY)
        ended = await book(one, on(A, tokens=1))
        growing = await book(two, on(B, tokens=2))
        await agree(replicas, own_server.client, [one, two])
        store = replicas.stores[one]
        with capture_logs() as logs:
            begin(own_server)
            for _ in range(25):
                await book(one, on(C, tokens=3))
            one.release(ended)
            two.update(growing, 20, 0)
            await until(lambda: store.degraded and any(map(is_warning, logs)))
            await until(lambda: store.counters.errors)
        assert store.status()["problem"]
        end(own_server)
        await agree(replicas, own_server.client, [one, two])
        assert loads(one) == {B: (1, 20, 0), C: (25, 75, 0)}


@pytest.mark.parametrize("mishap", MISHAPS.values(), ids=MISHAPS)
async def test_the_ledger_is_rebuilt_after_a_mishap(own_server, mishap):
    async with Replicas(own_server.url) as replicas:
        one, two = await replicas.start(), await replicas.start()
        await book(one, on(A, session="s"))
        two.announce({A: Waiting(1, 5, 0.0)})
        await book(two, on(B))
        mishap(own_server.client)
        await book(two, on(B))
        await until(lambda: any(store.counters.errors for store in replicas.stores.values()))
        await agree(replicas, own_server.client, [one, two])
        await becomes(lambda: one.mirror.waiting_elsewhere, {A: (1, 5, 0.0)})
        assert (await place(two, lambda: [least_loaded(two, [C], "s", Role.PREFILL)]))[0].endpoint == A


async def test_pins_from_before_and_during_an_outage_reach_redis_again(own_server):
    async with Replicas(own_server.url) as replicas:
        ledger = await replicas.start()
        await book(ledger, on(B, session="before"))
        own_server.kill()
        await book(ledger, on(C, session="during"))
        own_server.start()
        await agree(replicas, own_server.client, [ledger])
        new = await replicas.start()
        assert (await book(new, on(A, B, C, session="before"))).endpoint == B
        assert (await book(new, on(A, B, C, session="during"))).endpoint == C


async def test_a_redis_that_falls_ever_further_behind_is_given_up(replicas, relay):
    ledger = await replicas.start(relay.url, missed_beats=10)
    while not replicas.stores[ledger].counters.errors:
        relay.delay_s += 0.01
        await asyncio.sleep(0.01)
    assert replicas.stores[ledger].status()["problem"] == "Redis stopped answering"


async def test_a_ledger_rolled_back_as_by_a_failover_is_noticed(replicas, redis_server):
    ledger, client, key = await replicas.start(), redis_server.client, replicas.key("state")
    ghost = await book(ledger, on(A))
    earlier = client.dump(key)
    ledger.release(ghost)
    await book(ledger, on(B))
    client.restore(key, 60_000, earlier, replace=True)
    await agree(replicas, client, [ledger])


@pytest.mark.parametrize("outage", ["killed", "frozen"])
async def test_a_replica_starts_and_stops_while_redis_is_down(own_server, outage):
    begin, end = OUTAGES[outage]
    begin(own_server)
    async with Replicas(own_server.url) as replicas:
        ledger = await replicas.start(synced=False)
        await book(ledger, on(A))
        assert replicas.state(ledger) != "connected"
        end(own_server)
        await agree(replicas, own_server.client, [ledger])
        begin(own_server)


async def test_only_the_first_requests_wait_for_a_frozen_redis(replicas, relay, redis_server):
    ledger = await replicas.start(relay.url, wait_s=0.05)
    relay.freeze()
    await book(ledger, on(A))
    assert replicas.stores[ledger].degraded
    for _ in range(50):
        claims = [on(B, session="s")]
        with pytest.raises(StopIteration) as returned:
            ledger.confirm(claims, ledger.hold(claims), force=False).send(None)
        assert returned.value.value is True
    relay.thaw()
    await agree(replicas, redis_server.client, [ledger])
    counters = replicas.stores[ledger].counters
    assert (counters.unconfirmed, counters.errors) == (51, 0)
    assert (await book(await replicas.start(), on(A, B, session="s"))).endpoint == B


@pytest.mark.parametrize("candidates", [[A, B], [A]], ids=["moved", "refused"])
async def test_a_late_verdict_yields_to_where_the_request_went(replicas, relay, redis_server, candidates):
    steady, late = await replicas.start(), await replicas.start(relay.url, wait_s=0.05)
    relay.freeze()
    await book(steady, on(A))
    booking = await book(late, on(*candidates, ceiling=0))
    relay.thaw()
    await agree(replicas, redis_server.client, [steady, late])
    assert booking.endpoint == A
    assert replicas.stores[late].counters.errors == 0


async def test_a_lost_reply_books_once(replicas, relay, redis_server):
    ledger = await replicas.start(relay.url)
    relay.hold_replies()
    booking = asyncio.create_task(book(ledger, on(A)))
    await until(lambda: replicas.in_redis(redis_server.client))
    relay.cut()
    relay.thaw()
    await booking
    await becomes(lambda: replicas.state(ledger), "connected")
    await agree(replicas, redis_server.client, [ledger])


async def test_calls_that_arrive_after_a_newer_join_leave_no_ghost(replicas, relay, redis_server):
    ledger = await replicas.start(relay.url)
    ghost = await book(ledger, on(A))
    old_calls = bytes(relay.sent)
    ledger.release(ghost)
    relay.cut()
    await until(lambda: replicas.stores[ledger].counters.errors and replicas.state(ledger) == "connected")

    reader, writer = await asyncio.open_connection("127.0.0.1", redis_server.port)
    writer.write(old_calls + b"PING\r\n")
    assert (await reader.readuntil(b"+PONG")).count(b"LAPSED") == old_calls.count(b"EVALSHA") >= 2
    writer.close()
    assert replicas.in_redis(redis_server.client) == {}


async def test_a_silent_replica_loses_its_share_and_books_it_again_on_return(replicas, relay, redis_server):
    steady, paused = await replicas.start(lease_s=0.3), await replicas.start(relay.url, lease_s=0.3)
    paused.announce({A: Waiting(1, 5, 0.0)})
    await book(paused, on(A, work=5))
    await book(steady, on(A, tokens=7))
    await agree(replicas, redis_server.client, [steady, paused])
    relay.freeze()
    await becomes(lambda: (loads(steady), steady.mirror.waiting_elsewhere), ({A: (1, 7, 0)}, {}))
    relay.thaw()
    await agree(replicas, redis_server.client, [steady, paused])


async def test_nobody_waits_for_news_that_cannot_come(replicas, relay):
    steady, alone = await replicas.start(), await replicas.start(relay.url, wait_s=0.05, missed_beats=250)
    steady.announce({A: Waiting(1, 5, 0.0)})
    await place(steady, lambda: [on(A, work=500), on(B, role=Role.DECODE)])
    await becomes(lambda: (len(loads(alone)), replicas.state(alone)), (2, "connected"))
    seen = []
    alone.on_room = lambda: seen.append((loads(alone), dict(alone.mirror.waiting_elsewhere)))
    relay.freeze()
    await until(lambda: ({B: (1, 100, 0)}, {}) in seen)
    relay.thaw()
    await becomes(lambda: (len(loads(alone)), len(alone.mirror.waiting_elsewhere)), (2, 1))


async def test_a_replica_that_stays_cut_off_forgets_the_others_load(replicas, relay):
    steady, alone = await replicas.start(), await replicas.start(relay.url, lease_s=0.2)
    await book(steady, on(B))
    await until(lambda: loads(alone))
    await relay.__aexit__()
    await becomes(lambda: loads(alone), {})


async def test_200_cancellations_on_a_slow_redis_leave_only_the_background(replicas, relay, redis_server):
    ledger, watcher = await replicas.start(relay.url), await replicas.start()
    await book(ledger, on(A, tokens=7))
    relay.delay_s = 0.1
    chance = random.Random(1)

    async def request(number):
        await asyncio.sleep(chance.uniform(0, 0.1))
        bookings = await place(ledger, lambda: [least_loaded(ledger, [A, B, C], f"s{number % 20}", work=9)])
        try:
            await asyncio.Event().wait()
        finally:
            ledger.release(*bookings)

    tasks = [asyncio.create_task(request(number)) for number in range(200)]
    for task in tasks:
        asyncio.get_running_loop().call_later(chance.uniform(0, 0.3), task.cancel)
    await asyncio.wait(tasks)
    assert all(task.cancelled() for task in tasks)
    await book(ledger, on(B, tokens=8))
    await agree(replicas, redis_server.client, [ledger, watcher])
    assert loads(watcher) == {A: (1, 7, 0), B: (1, 8, 0)}
    assert replicas.stores[ledger].counters.errors == 0
    assert all(redis_server.client.ttl(key) > 0 for key in redis_server.client.keys(replicas.key("*")))
