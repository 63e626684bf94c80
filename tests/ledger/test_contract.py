"""One suite for both ledgers. With Redis, the checks are made on a second replica's mirror as well."""

import asyncio

import pytest

from pdproxy.ledger.settings import RedisSettings
from pdproxy.ledger.store import Ledgers
from pdproxy.routing.claims import Role
from tests.ledger.rig import A, B, C, becomes, book, least_loaded, loads, on, place, prompt


class Views:
    def __init__(self, ledger, *others):
        self.ledger = ledger
        self.others = others

    async def show(self, read, expected):
        assert read(self.ledger) == expected
        for other in self.others:
            await becomes(lambda other=other: read(other), expected)


@pytest.fixture(params=["memory", "redis"])
async def views(request, replicas):
    if request.param == "memory":
        yield Views(Ledgers(RedisSettings()).open("pool"))
    else:
        yield Views(await replicas.start(), await replicas.start())
        assert [store.counters.errors for store in replicas.stores.values()] == [0, 0]


async def test_a_booking_counts_until_it_is_released(views):
    booking = await book(views.ledger, on(A, tokens=900, work=700))
    await views.show(loads, {A: (1, 900, 700)})
    views.ledger.release(booking)
    await views.show(loads, {})


async def test_progress_changes_the_load(views):
    booking = await book(views.ledger, on(A, tokens=900, work=700))
    views.ledger.update(booking, 900, 0)
    await views.show(loads, {A: (1, 900, 0)})
    views.ledger.update(booking, 1500, 0)
    await views.show(loads, {A: (1, 1500, 0)})


async def test_a_second_release_or_a_late_update_leaves_other_load_alone(views):
    await book(views.ledger, on(A, tokens=40, work=4))
    booking = await book(views.ledger, on(A, tokens=900, work=700))
    views.ledger.release(booking)
    views.ledger.release(booking)
    views.ledger.update(booking, 5, 5)
    await book(views.ledger, on(B))
    await views.show(loads, {A: (1, 40, 4), B: (1, 100, 0)})


async def test_both_legs_are_booked_together_even_on_one_endpoint(views):
    claims = [on(A, work=50, ceiling=0), on(A, role=Role.DECODE, ceiling=0)]
    assert await views.ledger.confirm(claims, views.ledger.hold(claims), force=False)
    await views.show(loads, {A: (2, 200, 50)})


@pytest.mark.parametrize("turns", range(4))
async def test_a_booking_released_before_or_during_confirm_leaves_nothing(views, turns):
    claims = [on(A, work=50), on(B, role=Role.DECODE)]
    prefill, decode = views.ledger.hold(claims)
    confirm = asyncio.create_task(views.ledger.confirm(claims, [prefill, decode], force=False))
    for _ in range(turns):
        await asyncio.sleep(0)
    views.ledger.release(prefill)
    views.ledger.update(decode, 120, 0)
    assert await confirm
    await book(views.ledger, on(C))
    await views.show(loads, {B: (1, 120, 0), C: (1, 100, 0)})


async def test_a_burst_spreads_evenly(views):
    def choose():
        return [least_loaded(views.ledger, [A, B, C])]

    await asyncio.gather(*(place(views.ledger, choose) for _ in range(12)))
    await views.show(loads, dict.fromkeys([A, B, C], (4, 400, 0)))


async def test_a_session_has_a_pin_for_each_role_and_can_move(views):
    def pins(ledger):
        return [ledger.mirror.pins.get(role, "s") for role in Role]

    await book(views.ledger, on(A, session="s"))
    await book(views.ledger, on(B, session="s", role=Role.DECODE))
    await views.show(pins, [A, B])
    await book(views.ledger, on(C, A, session="s", pinned=A))
    await views.show(pins, [C, B])


async def test_prompts_are_remembered_until_their_endpoint_is_forgotten(views, indexed):
    first, second, third = prompt(A, [1, 2**63 + 255]), prompt(B, [3]), prompt(A, [4])
    views.ledger.remember(first)
    views.ledger.remember(second)
    await views.show(lambda ledger: list(indexed(ledger)), [first, second])
    views.ledger.remember(prompt(A, [5]))
    views.ledger.forget(A)
    views.ledger.remember(third)
    await views.show(lambda ledger: list(indexed(ledger)), [second, third])
