"""Several replicas on a healthy Redis behave as one router."""

import asyncio
from collections import Counter

import pytest
from msgspec.structs import replace

from pdproxy.routing.claims import Role, Waiting
from tests.ledger.rig import A, B, C, becomes, book, least_loaded, loads, on, place, prompt, until

DECODES = [f"http://d{number}:8000" for number in range(8)]


async def test_a_burst_of_16_over_4_replicas_gives_8_endpoints_2_each(replicas):
    ledgers = [await replicas.start() for _ in range(4)]
    burst = [place(ledger, lambda ledger=ledger: [least_loaded(ledger, DECODES)]) for ledger in ledgers * 4]
    placed = await asyncio.gather(*burst)
    assert Counter(booking.endpoint for (booking,) in placed) == dict.fromkeys(DECODES, 2)


@pytest.fixture
async def race(replicas, relay):
    """`await race(winner's claim, loser's claims)`: the loser chose before it heard of the winner."""
    winner, loser = await replicas.start(), await replicas.start(relay.url)

    async def run(won, claims, force=False):
        relay.freeze()
        bookings = loser.hold(claims)
        confirm = asyncio.create_task(loser.confirm(claims, bookings, force=force))
        for claim in won:
            await book(winner, claim)
        relay.thaw()
        return await confirm, bookings, loser

    return run


async def test_a_booking_moves_to_the_next_candidate_that_fits(race):
    claim = replace(on(A, ceiling=0), candidates=[*on(A, ceiling=0).candidates, *on(B, work=70).candidates])
    accepted, (booking,), loser = await race([on(A)], [claim])
    assert accepted
    assert (booking.endpoint, booking.work) == (B, 70)
    assert loads(loser) == {A: (1, 100, 0), B: (1, 100, 70)}


@pytest.mark.parametrize(("gauge", "load"), [("requests", 1), ("tokens", 100), ("work", 30)])
@pytest.mark.parametrize("margin", [0, -0.5])
async def test_the_ceiling_is_inclusive_and_applies_to_the_claims_gauge(race, gauge, load, margin):
    claim = replace(on(A, ceiling=load + margin), gauge=gauge)
    accepted, _, _ = await race([on(A, tokens=100, work=30)], [claim])
    assert accepted == (margin == 0)


async def test_a_refusal_books_neither_leg_and_leaves_the_mirror_fresh(race, replicas, redis_server):
    claims = [on(A, session="s"), on(B, role=Role.DECODE, ceiling=0)]
    accepted, bookings, loser = await race([on(B)], claims)
    assert not accepted
    for booking in bookings:
        loser.release(booking)
    assert loads(loser) == replicas.in_redis(redis_server.client) == {B: (1, 100, 0)}
    assert loser.mirror.pins.get(Role.PREFILL, "s") is None
    assert replicas.stores[loser].counters.refusals == 1


async def test_forcing_takes_the_candidate_least_over_its_ceiling(race):
    accepted, (booking,), _ = await race([on(A), on(A), on(B)], [on(A, B, ceiling=0)], force=True)
    assert accepted
    assert booking.endpoint == B


async def test_the_first_pin_of_a_session_wins_whatever_the_load(race):
    accepted, (booking,), loser = await race([on(B, session="s")], [on(A, B, session="s", ceiling=0)])
    assert accepted
    assert booking.endpoint == loser.mirror.pins.get(Role.PREFILL, "s") == B


async def test_a_pin_outside_the_candidates_makes_the_replica_choose_again(race):
    accepted, _, loser = await race([on(C, session="s")], [on(A, B, session="s")])
    assert not accepted
    assert loser.mirror.pins.get(Role.PREFILL, "s") == C


async def test_a_new_replica_knows_the_loads_lines_and_pins(replicas):
    old = await replicas.start()
    old.announce({B: Waiting(2, 600, 1.5)})
    await book(old, on(B, work=9, session="s"))
    new = await replicas.start()
    assert loads(new) == {B: (1, 100, 9)}
    assert new.mirror.waiting_elsewhere == {B: Waiting(2, 600, 1.5)}
    assert (await book(new, on(A, B, session="s"))).endpoint == B
    await becomes(lambda: [store.replicas for store in replicas.stores.values()], [2, 2])


async def test_waiting_lines_are_summed_over_the_other_replicas(replicas):
    one, two, three = [await replicas.start() for _ in range(3)]
    one.announce({A: Waiting(1, 10, 3.0), B: Waiting(1, 5, -1.0)})
    two.announce({A: Waiting(2, 20, 0.5)})
    await becomes(lambda: three.mirror.waiting_elsewhere, {A: (3, 30, 0.5), B: (1, 5, -1.0)})
    await becomes(lambda: one.mirror.waiting_elsewhere, {A: (2, 20, 0.5)})
    two.announce({})
    await becomes(lambda: three.mirror.waiting_elsewhere, {A: (1, 10, 3.0), B: (1, 5, -1.0)})


async def test_the_end_of_a_prefill_wakes_other_replicas_without_a_beat(replicas):
    one, two = await replicas.start(beat_s=60), await replicas.start(beat_s=60)
    booking = await book(one, on(A, work=500))
    await until(lambda: loads(two))
    seen = []
    two.on_room = lambda: seen.append(loads(two))
    one.release(booking)
    await becomes(lambda: seen, [{}])


async def test_a_request_costs_three_calls_however_many_tokens_and_announcements(replicas, relay):
    watcher, ledger = await replicas.start(), await replicas.start(relay.url, beat_s=60)
    relay.sent.clear()
    for waiting in range(50, -1, -1):
        ledger.announce({A: Waiting(waiting, 10, 0.0)} if waiting else {})
    prefill, decode = await place(ledger, lambda: [on(A, work=100), on(B, role=Role.DECODE)])
    ledger.release(prefill)
    ledger.remember(prompt(A, [1, 2]))
    await becomes(lambda: loads(watcher), {B: (1, 100, 0)})
    for tokens in range(100, 600):
        ledger.update(decode, tokens, 0)
        await asyncio.sleep(0)
    ledger.release(decode)
    await becomes(lambda: loads(watcher), {})
    assert relay.sent.count(b"EVALSHA") == 3


async def test_closing_releases_the_share_at_once(replicas, redis_server):
    leaver, stayer = await replicas.start(), await replicas.start()
    leaver.announce({A: Waiting(1, 1, 0.0)})
    booking = await book(leaver, on(A))
    await book(stayer, on(A, tokens=7))
    await replicas.stores[leaver].close()
    assert replicas.in_redis(redis_server.client) == {A: (1, 7, 0)}
    await becomes(lambda: (loads(stayer), stayer.mirror.waiting_elsewhere), ({A: (1, 7, 0)}, {}))
    leaver.release(booking)
    assert not leaver.bookings


async def test_pools_come_and_go_and_any_text_names_one(replicas):
    stores = [replicas.stores[await replicas.start()] for _ in range(2)]
    name = "a:{b} \ud83d"
    here, there = [store.open(name) for store in stores]
    await book(here, on(A))
    await becomes(lambda: loads(there), {A: (1, 100, 0)})
    assert loads(stores[1].open("pool")) == {}
    await stores[0].close_pool(name)
    await becomes(lambda: loads(there), {})
    assert stores[0].open(name) is not here


async def test_another_database_is_another_router(replicas):
    here = [await replicas.start() for _ in range(2)]
    there = [await replicas.start(replicas.url.removesuffix("0") + "3") for _ in range(2)]
    await book(here[0], on(A))
    await book(there[0], on(B))
    await becomes(lambda: [loads(here[1]), loads(there[1])], [{A: (1, 100, 0)}, {B: (1, 100, 0)}])
    assert not any(store.counters.errors for store in replicas.stores.values())
