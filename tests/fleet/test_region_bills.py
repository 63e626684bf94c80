"""A request that ends without output in another region costs what it would have cost here."""

import asyncio
import json
from time import monotonic

import pytest

from pdproxy.regions import charges
from pdproxy.regions.tokens import PeerToken, body_digest
from pdsim.engine import expected_prompt_tokens
from tests.fleet.test_regions import LONG, homed
from tests.fleet.world import World
from tests.sim.legs import CHAT, body_for
from tests.support.rig import until

PRICED = {"prices": {"*": {"input": 1, "output": 1}}, "disaggregate": "always"}


async def charge_after_leaving(world, session, body, is_time):
    entry, earlier = world["us"], len(world["us"].reports)
    call = asyncio.create_task(entry.call("POST", CHAT, body, {"x-session-id": session}))
    await until(is_time)
    call.cancel()
    await until(lambda: len(entry.reports) > earlier)
    assert (entry.reports[-1].to_region, entry.reports[-1].status) == ("eu", 499)
    return entry.reports[-1].charge


@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_that_only_waited_there_is_free(site, stream):
    world = await World.start(site, lambda name: PRICED)
    session, _ = await homed(world, "eu")
    hold = world.engines["eu"][0].inject("hold")
    busy = asyncio.create_task(world["eu"].call("POST", CHAT, body_for(CHAT, "Busy. " * 40_000)))
    await hold.reached.wait()
    waits = next(iter(world["eu"].app.pools.flows.values())).dispatcher.scheduler.limits.waits

    def has_waited():
        return any(job.flex and job.waited_s(monotonic()) > 0.4 for job in waits)

    body = body_for(CHAT, LONG, stream=stream, service_tier="flex")
    assert not any(await charge_after_leaving(world, session, body, has_waited))
    busy.cancel()


@pytest.mark.parametrize("stream", [False, True])
async def test_a_prompt_that_was_computed_there_is_billed(site, stream):
    world = await World.start(site, lambda name: PRICED)
    session, _ = await homed(world, "eu")
    hold, body = world.engines["eu"][1].inject("hold", after_tokens=0), body_for(CHAT, LONG, stream=stream)
    got = await charge_after_leaving(world, session, body, hold.reached.is_set)
    assert (got.input_tokens, got.output_tokens) == (expected_prompt_tokens(CHAT, body), 0)


async def test_the_part_of_a_prompt_that_was_billed_is_not_taken_for_its_length(site):
    world = await World.start(site, lambda name: PRICED, step_tokens=100)
    session, _ = await homed(world, "eu")
    prefill, body = world.engines["eu"][0], body_for(CHAT, "A long entry. " * 4000)
    prefill.settings.speed, prefill.settings.prefill_tokens_per_s = 1, 5000
    estimator = world["us"].app.pools.estimators[""]
    before = estimator.estimate("sim", 100_000)
    got = await charge_after_leaving(world, session, body, lambda: prefill.dialect.gpu.held_tokens)
    assert 0 < got.input_tokens < expected_prompt_tokens(CHAT, body)
    assert estimator.estimate("sim", 100_000) == before


async def test_the_output_of_an_unstreamed_answer_is_billed(site):
    world = await World.start(site, lambda name: PRICED, speed=1, answer_tokens=1000)
    session, _ = await homed(world, "eu")
    counters, body = world.engines["eu"][1].counters, body_for(CHAT, tokens=1000)
    before = counters["output_tokens"]
    got = await charge_after_leaving(world, session, body, lambda: counters["output_tokens"] >= before + 30)
    assert 15 <= got.output_tokens <= counters["output_tokens"]


async def test_a_prefill_is_billed_if_a_sound_decode_then_refuses_the_request(site):
    world = await World.start(site, lambda name: PRICED)
    session, _ = await homed(world, "eu")
    world.engines["eu"][1].inject("refuse", status=400, times=None, containing="diary")
    body = body_for(CHAT, LONG)
    assert (await world["us"].call("POST", CHAT, body, {"x-session-id": session})).status == 400
    await world.idle()
    assert world["us"].reports[-1].charge.input_tokens == expected_prompt_tokens(CHAT, body)


async def test_any_replica_can_tell_a_charge_and_a_request_that_never_came_cannot_come_later(redis, site):
    world = await World.start(site, lambda name: {"redis_url": redis.url, "redis_prefix": name})
    other = await site.replica(**world.settings("eu") | {"port": 0})
    peer, body = world["us"].app.pools.regions.peers["eu"], body_for(CHAT, LONG)
    digest = body_digest([json.dumps(body).encode()])
    served, late = (PeerToken("us", "eu", path=CHAT, body_sha256=digest, billed=True) for _ in range(2))
    assert (await other.call("POST", CHAT, body, peer.signer.headers(served))).status == 200
    assert (await other.call("POST", CHAT, body, peer.signer.headers(served))).status == 401
    assert (await charges.ask_charge(peer, served)).input_tokens == expected_prompt_tokens(CHAT, body)
    assert not any(await charges.ask_charge(peer, late))
    assert (await other.call("POST", CHAT, body, peer.signer.headers(late))).status == 401
    assert (await other.call("POST", charges.CHARGE_PATH, {})).status == 401
