"""Three regions on loopback, which share nothing but a key."""

import asyncio
import itertools
import json
import time

import pytest

from pdproxy.common.rendezvous import rank_by_hash
from pdproxy.regions.settings import RegionSettings
from pdproxy.regions.tokens import HEADER, PeerToken, Signer, body_digest
from pdsim.engine import expected_text
from tests.fleet.world import KEY, NAMES, World
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for
from tests.support.redis import Relay
from tests.support.rig import until

LONG = "The lighthouse keeper kept a diary of storms. " * 40


async def homed(world, name):
    """A session, and its regions in order, of which `name` is the first."""
    for number in range(100):
        report = await world[name].chat(session := f"session {number}")
        if not report.to_region:
            return session, rank_by_hash(dict.fromkeys(NAMES, 1.0), report.session)
    raise AssertionError(f"no session has its home in {name}")


async def served_by(world, entry, session, **fields):
    return (await world[entry].chat(session, **fields)).to_region or entry


async def test_a_session_finds_its_cache_by_any_door(site):
    world = await World.start(site)
    homes = set()
    for number in range(8):
        text = f"{number} {LONG}"
        reports = [await world[entry].chat(f"s{number}", text=text + entry) for entry in NAMES]
        (home,) = {report.to_region or entry for report, entry in zip(reports, NAMES, strict=True)}
        homes.add(home)
        assert [report.usage.cached > 400 for report in reports] == [False, True, True]
    assert len(homes) > 1
    assert [await served_by(world, entry, None) for entry in NAMES] == list(NAMES)


async def test_a_flex_request_is_flex_in_the_other_region_too(site):
    world = await World.start(site)
    session, _ = await homed(world, "eu")
    report = await world["us"].chat(session, service_tier="flex")
    await world.idle()
    assert (report.to_region, report.flex, world["eu"].reports[-1].flex) == ("eu", True, True)


async def test_every_api_crosses_unchanged_with_the_prefills_counts(site):
    world = await World.start(site)
    session, _ = await homed(world, "eu")
    for path, stream in itertools.product((CHAT, COMPLETIONS, RESPONSES, MESSAGES), (False, True)):
        body = body_for(path, f"{path} {stream} {LONG}", stream=stream)
        if stream and path in (CHAT, COMPLETIONS):
            body["stream_options"] = {"include_usage": True}
        answer = await world["us"].call("POST", path, body, {"x-session-id": session})
        assert answer.text == expected_text(path, body)
        await world.idle()
        here, there = world["us"].reports[-1], world["eu"].reports[-1]
        assert (here.to_region, there.from_region, here.id) == ("eu", "us", there.id)
        assert (here.usage.prompt, here.usage.output) == (there.usage.prompt, 6)
        assert (here.usage.cached or 0) == there.usage.cached < 20
    refused = await world["us"].post({"x-session-id": session}, text="x" * 1_300_000)
    assert (refused.status, "maximum context length" in refused.json["error"]["message"]) == (400, True)


async def test_usage_is_billed_once_where_the_client_called(site, tmp_path):
    def own(name):
        return {"usage_file": tmp_path / name, "tenants": {"acme": {"keys": [f"key-for-{name}"]}}}

    world = await World.start(site, own)
    headers = {"Authorization": "Bearer key-for-us"}
    reports = [await world["us"].chat(f"s{number}", headers, stream=True) for number in range(6)]
    assert any(report.to_region for report in reports)
    assert b"usage" not in (await world["us"].post(headers | {"x-session-id": "s0"}, stream=True)).raw
    await world.idle()
    assert [report.tenant for name in ("eu", "ap") for report in world[name].reports][:1] == ["acme"]
    assert all(report.usage.output == 6 and not report.usage_is_estimate for report in reports)
    for name in NAMES:
        await world[name].stop()
    records = {name: (tmp_path / name).read_text().count('"acme"') for name in NAMES}
    assert records == {"us": 7, "eu": 0, "ap": 0}


@pytest.mark.parametrize("lost", ["proxy", "engines"])
async def test_a_session_stays_where_it_spilled_after_home_is_back(site, lost):
    world = await World.start(site)
    session, (home, second, third) = await homed(world, "eu")
    if lost == "proxy":
        await world[home].stop()
    else:
        await world.engines[home][1].kill()
    assert await served_by(world, third, session, text=LONG) == second

    if lost == "proxy":
        await world.open(home)
    else:
        await world.engines[home][1].restart()
    await world.settled()
    await world.agreed(world[third].reports[-1].session, second)
    for entry in NAMES:
        report = await world[entry].chat(session, text=LONG)
        assert (report.to_region or entry, report.usage.cached > 400) == (second, True)


async def test_a_session_goes_home_once_its_spill_has_gone_cold(site):
    world = await World.start(site, lambda name: {"region_warm_s": 0.3})
    session, (home, second, third) = await homed(world, "us")
    await world[home].stop()
    assert await served_by(world, third, session) == second
    digest = world[third].reports[-1].session
    await world.open(home)
    await world.settled()
    await world.agreed(digest, None)
    assert [await served_by(world, entry, session) for entry in NAMES] == [home] * 3


async def test_a_crowded_home_spills_and_when_all_are_crowded_the_request_waits(site):
    world = await World.start(site, lambda _: {"ttft_target": 0.05, "lend_prefill": "never"}, kv_tokens=1000)
    session, (home, second, third) = await homed(world, "ap")

    async def crowd(name):
        """One stream fills the decode engine, and another waits behind it."""
        finish = await world[name].held_stream(world.engines[name][1], text=LONG + LONG[:900])
        waiting = asyncio.create_task(world[name].chat(text=LONG))
        await until(lambda: next(iter(world[name].app.pools.flows.values())).dispatcher.overloaded)
        return finish, waiting

    crowds = [await crowd(home)]
    report = await world[third].chat(session)
    assert (report.to_region, report.retries) == (second, ["region_busy"])

    crowds += [await crowd(second), await crowd(third)]
    patient = asyncio.create_task(world[third].chat(session, text=LONG))
    await until(lambda: world[second].app.state()["queued_requests"] == 2)
    for finish, _ in crowds:
        await finish()
    await asyncio.gather(*(waiting for _, waiting in crowds))
    assert ((await patient).to_region, len((await patient).retries)) == (second, 3)


async def test_replicas_of_a_region_tell_each_other_of_its_guests(redis, site):
    world = await World.start(site, lambda name: {"redis_url": redis.url, "redis_prefix": name})
    session, (home, second, _) = await homed(world, "eu")
    unlisted = await site.replica(**world.settings(second) | {"port": 0})
    await world[home].stop()
    report = await unlisted.chat(session)
    assert not report.to_region
    await world.open(home)
    await world.agreed(report.session, second)


async def test_regions_that_disagree_on_a_home_do_not_loop(site):
    world = await World.start(site, weights=lambda owner, name: 0 if owner == name else 1)
    for entry in NAMES:
        await world[entry].chat("s")
    await world.idle()
    reports = [report for name in NAMES for report in world[name].reports]
    assert not any(report.from_region and report.to_region for report in reports)
    assert sum(len(pair[1].requests) for pair in world.engines.values()) == 3


async def test_a_model_that_only_another_region_has_is_served_there(site):
    world = await World.start(site)
    for engine in world.engines["ap"]:
        engine.settings.model = "rare"
    await until(lambda: "rare" in world["us"].app.pools.models())
    assert await served_by(world, "us", None, model="rare") == "ap"
    assert (await world["us"].post(model="absent")).status == 404


async def test_a_hang_up_crosses_and_a_dying_region_breaks_the_stream_honestly(site):
    world = await World.start(site)
    session, _ = await homed(world, "eu")
    decode, body = world.engines["eu"][1], body_for(CHAT, stream=True)
    decode.inject("stall", after_tokens=2, times=2)
    async with site.http.post(world["us"].url + CHAT, json=body, headers={"x-session-id": session}) as answer:
        await answer.content.readany()
    await until(lambda: decode.counters["hung_up"] == 1)

    async with site.http.post(world["us"].url + CHAT, json=body, headers={"x-session-id": session}) as answer:
        await answer.content.readany()
        await world["eu"].stop()
        rest = await answer.content.read()
    assert b'"error"' in rest
    assert b'"finish_reason":"length"' not in rest
    await until(lambda: len(world["us"].reports) == 2)
    assert [report.usage_is_estimate for report in world["us"].reports] == [True, True]


async def test_a_request_moves_on_from_a_region_that_freezes_under_it(site):
    world = await World.start(site)
    session, (home, second, third) = await homed(world, "eu")
    relay = await site.enter_async_context(Relay(world[home].app.port))
    settings = world.settings(third) | {"port": 0, "probe_timeout_s": 0.5}
    settings["regions"][home]["url"] = f"127.0.0.1:{relay.port}"
    entry = await site.replica(**settings)
    await until(lambda: all(region["healthy"] for region in entry.app.state()["regions"]))
    relay.freeze()
    report = await entry.chat(session, stream=True)
    assert (report.to_region, report.retries) == (second, ["region_failed"])


async def test_a_region_with_another_key_gets_no_prompt(site):
    world = await World.start(
        site, lambda name: {"region_keys": ["a-different-secret"]} if name == "ap" else {}, settle=False
    )
    await until(lambda: "region_keys" in str(world["us"].app.state()["regions"]))
    for number in range(8):
        assert await served_by(world, "us", f"s{number}") != "ap"
    assert not world["ap"].reports


async def test_keys_can_be_rotated_one_region_at_a_time(site):
    keys = {"us": [KEY, KEY.upper()], "eu": [KEY.upper(), KEY], "ap": [KEY.upper(), KEY]}
    world = await World.start(site, lambda name: {"region_keys": keys[name]})
    assert {await served_by(world, "us", f"s{number}") for number in range(12)} == set(NAMES)


async def test_only_a_good_passport_passes(site):
    world = await World.start(site, lambda name: {"api_keys": ["client-key"]})
    signer = Signer(RegionSettings(region_keys=[KEY]))
    body = body_for(CHAT)
    scope = {"path": CHAT, "body_sha256": body_digest([json.dumps(body).encode()])}
    good = signer.headers(PeerToken("us", "eu", **scope))
    assert (await world["eu"].call("POST", CHAT, body, good)).status == 200
    for bad in (
        good | {HEADER: json.dumps(json.loads(good[HEADER]) | {"tenant": "other"})},
        {HEADER: good[HEADER], "Authorization": "Bearer client-key"},
        signer.headers(PeerToken("us", "ap", **scope)),
        signer.headers(PeerToken("us", "eu", path=CHAT)),
        signer.headers(PeerToken("us", "eu", body_sha256=scope["body_sha256"])),
        signer.headers(PeerToken("us", "eu", issued_at=time.time() - 3600, **scope)),
    ):
        assert (await world["eu"].call("POST", CHAT, body, bad)).status == 401
        assert (await world["eu"].call("GET", "/pdproxy/v1/region", headers=bad)).status == 401


async def test_without_regions_a_passport_means_nothing(site):
    engine = await site.engine("whole")
    replica = await site.replica(unsplit=[engine.url], api_keys=["client-key"], region_keys=[KEY])
    passport = Signer(RegionSettings(region_keys=[KEY])).headers(PeerToken("us", "", tenant="acme"))
    assert (await replica.post(passport)).status == 401
    report = await replica.chat(headers=passport | {"Authorization": "Bearer client-key"})
    assert (report.from_region, report.tenant) == ("", "")
