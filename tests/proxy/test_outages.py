"""Engines die under a request's choices: an outage costs it nothing, and a harmful request is stopped."""

import asyncio
import random

import pytest

from pdsim.engine import expected_text
from tests.combinations import answers
from tests.sim.legs import CHAT, body_for
from tests.support.rig import Rig, until

STREAMS = pytest.mark.parametrize("stream", [False, True])
ROLES = pytest.mark.parametrize("role", ["prefills", "decodes"])
IN_ORDER = {"prefill_policy": "round_robin", "decode_policy": "round_robin"}


def fleet(role, size):
    """SGLang splits one choice at a time, so each choice has engines of its own."""
    return Rig("sglang", **{role: size}, **IN_ORDER)


async def start_stalled(rig, engines, body):
    """Returns the request, and the engines on which its choices now wait."""
    for each in engines:
        each.inject("stall", times=None)
    request = rig.start(CHAT, body)
    await until(lambda: sum(each.open_requests for each in engines) == body["n"])
    return request, [each for each in engines if each.open_requests]


async def kill(engines):
    await asyncio.gather(*(each.kill() for each in engines))


def assert_right(answer, body):
    assert answer.status == 200, answer.raw
    said = answers.read(CHAT, answer.raw, stream=body["stream"])
    assert said.parts == {(choice, "text"): expected_text(CHAT, body) for choice in range(body["n"])}
    assert not said.error


@STREAMS
@ROLES
async def test_engines_that_die_together_are_not_blamed_on_the_request(role, stream):
    async with fleet(role, 4) as rig:
        engines, body = getattr(rig, role), body_for(CHAT, n=3, stream=stream)
        request, victims = await start_stalled(rig, engines, body)
        (survivor,) = set(engines) - set(victims)
        survivor.heal()
        await kill(victims)
        assert_right(await request, body)


@ROLES
async def test_choices_that_kill_their_engines_get_only_one_more(role):
    async with fleet(role, 6) as rig:
        engines = getattr(rig, role)
        request, victims = await start_stalled(rig, engines, body_for(CHAT, n=3))
        others = set(engines) - set(victims)
        await kill(victims)
        await until(lambda: any(each.open_requests for each in others))
        await until(lambda: not any(rig.state_of(each)["healthy"] for each in victims))
        await kill([each for each in others if each.open_requests])
        answer = await request
        assert (answer.status, answer.json["error"]["code"]) == (502, "engines_died")
        assert answer.headers["x-should-retry"] == "false"
        assert sum(len(each.requests) for each in others) == 1


async def test_the_choices_of_one_dead_engine_all_go_on_at_once():
    async with fleet("decodes", 2) as rig:
        body = body_for(CHAT, n=4, stream=False)
        survivor, victim = rig.decodes
        hold = survivor.inject("hold", times=None)
        victim.inject("stall", times=None)
        request = rig.start(CHAT, body)
        await until(lambda: survivor.open_requests == victim.open_requests == 2)
        await victim.kill()
        await until(lambda: survivor.open_requests == 4)
        hold.release.set()
        assert_right(await request, body)


async def test_a_client_that_hangs_up_while_choices_wait_leaves_nothing_booked():
    async with fleet("decodes", 3) as rig:
        request, victims = await start_stalled(rig, rig.decodes, body_for(CHAT, n=2))
        (survivor,) = set(rig.decodes) - set(victims)
        await kill(victims)
        await until(lambda: survivor.open_requests)
        request.cancel()
        await until(lambda: not (survivor.open_requests or rig.state_of(survivor)["inflight_requests"]))
        assert len(survivor.requests) == 1


@pytest.mark.parametrize("seed", range(8))
async def test_any_one_outage_that_leaves_an_engine_of_each_role_costs_the_request_nothing(seed):
    rng = random.Random(seed)
    async with Rig("sglang", 3, 4, **IN_ORDER) as rig:
        body = body_for(CHAT, n=rng.randint(2, 8), stream=rng.random() < 0.5)
        victims = rng.sample(rig.prefills, rng.randint(0, 2)) + rng.sample(rig.decodes, rng.randint(2, 3))
        for each in rig.prefills + rig.decodes:
            each.inject("hold", times=None)
        request = rig.start(CHAT, body)
        await until(lambda: sum(each.open_requests for each in rig.prefills + rig.decodes) == 2 * body["n"])
        await kill(victims)
        for each in rig.prefills + rig.decodes:
            each.heal()
        assert_right(await request, body)
