"""A request that another region serves has the same guarantees as one that is served here."""

import asyncio
import json
from time import monotonic

import pytest

from pdproxy.apis.errors import Refusal
from pdproxy.fleet.health import State
from pdproxy.flow.context import replace
from pdproxy.flow.failure import by_status
from pdproxy.regions.settings import RegionSettings
from pdproxy.regions.tokens import PeerToken, Signer, body_digest
from pdsim.engine import expected_prompt_tokens, expected_text
from tests.fleet.test_regions import LONG, homed
from tests.fleet.world import KEY, World
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Answer, body_for
from tests.support.redis import RedisServer, Relay
from tests.support.rig import until


async def test_choices_that_have_begun_to_stream_are_never_spilled(site):
    world = await World.start(site, lambda name: {"engine": "sglang"}, dialect="sglang")
    prefill, decode = world.engines["us"]
    body = body_for(CHAT, tokens=8, stream=True, n=2, seed=70)
    prefill.inject("refuse", status=503, times=None, containing='"seed":70')
    decode.inject("hold", after_tokens=4, containing='"seed":71')
    answer = await world["us"].call("POST", CHAT, body)
    assert answer.text and "error" in answer.events[-1]
    assert not any(engine.requests for name in ("eu", "ap") for engine in world.engines[name])


@pytest.mark.parametrize("stream", [False, True])
async def test_a_silent_connection_has_a_deadline_and_a_slow_region_has_none(site, stream):
    world = await World.start(site, lambda name: {"keep_alive_s": 0.2})
    session, (home, second, third) = await homed(world, "eu")
    relay = await site.enter_async_context(Relay(world[home].app.port))
    settings = world.settings(third) | {"port": 0, "probe_interval_s": 60}  # The probes notice nothing.
    settings["regions"][home]["url"] = f"127.0.0.1:{relay.port}"
    entry = await site.replica(**settings)

    world.engines[home][1].inject("delay", seconds=1.2)
    assert (await entry.chat(session, stream=stream)).to_region == home

    relay.freeze()
    report = await asyncio.wait_for(entry.chat(session, stream=stream), 15)
    assert (report.to_region, report.retries) == (second, ["region_failed"])


async def cut_between_regions(site, path, cuts=1, meanwhile=lambda engines, peer: None, **fields):
    """Streams an answer from another region, and cuts the connection to it after three tokens."""
    world = await World.start(site, lambda name: {"prices": {"*": {"input": 1, "output": 1}}})
    session, (home, _, third) = await homed(world, "eu")
    relay = await site.enter_async_context(Relay(world[home].app.port))
    settings = world.settings(third) | {"port": 0, "probe_interval_s": 60}
    settings["regions"][home]["url"] = f"127.0.0.1:{relay.port}"
    entry, body = await site.replica(**settings), body_for(path, LONG, 12, stream=True, **fields)
    stalls = [world.engines[home][1].inject("stall", after_tokens=3) for _ in range(cuts)]
    async with site.http.post(entry.url + path, json=body, headers={"x-session-id": session}) as response:
        raw = await response.content.readany()
        meanwhile(world.engines[home], entry.app.pools.regions.peers[home])
        for stall in stalls:
            await until(stall.reached.is_set)
            relay.cut()
        raw += await response.content.read()
    await until(lambda: entry.reports)
    return body, Answer(response.status, raw), entry.reports[-1]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, MESSAGES, RESPONSES])
async def test_a_stream_whose_connection_to_a_region_is_lost_is_replayed_and_billed_once(site, path):
    body, answer, report = await cut_between_regions(site, path, temperature=0)
    assert (answer.text, report.outcome, report.resumes) == (expected_text(path, body), "ok", ["replay"])
    assert report.charge[:3] == (expected_prompt_tokens(path, body), 0, 12)


@pytest.mark.parametrize(("cuts", "fields", "replays"), [(1, {}, 0), (4, {"temperature": 0}, 3)])
async def test_such_a_stream_ends_if_it_is_sampled_or_keeps_being_cut(site, cuts, fields, replays):
    _, answer, report = await cut_between_regions(site, CHAT, cuts, **fields)
    assert answer.events[-1]["error"]["code"] == "stream_broken"
    assert (report.not_resumed, len(report.resumes)) == ("region_lost", replays)


@pytest.mark.parametrize(("cuts", "not_resumed"), [(1, ""), (2, "region_lost")])
async def test_a_region_that_seems_silent_is_given_one_new_connection(site, cuts, not_resumed):
    """Whatever cut the stream's connection may have cut that of the health checks too."""

    def seem_silent(engines, peer):
        peer.health.worsen(State.SILENT, "no answer", monotonic())

    _, _, report = await cut_between_regions(site, CHAT, cuts, seem_silent, temperature=0)
    assert (report.resumes, report.not_resumed) == (["replay"], not_resumed)


async def test_such_a_stream_ends_if_the_region_then_gives_another_answer(site):
    def change_weights(engines, peer):
        for engine in engines:
            engine.settings.weights = "upgraded"

    body, answer, report = await cut_between_regions(site, CHAT, meanwhile=change_weights, temperature=0)
    assert expected_text(CHAT, body).startswith(answer.text)
    assert (answer.events[-1]["error"]["code"], report.not_resumed) == ("stream_broken", "diverged")


async def test_an_unstreamed_answer_may_outlast_the_first_token_deadline_in_another_region(site):
    world = await World.start(site)
    session, (home, _, third) = await homed(world, "eu")
    entry = await site.replica(**world.settings(third) | {"port": 0, "first_token_timeout_s": 0.2})
    world.engines[home][1].inject("delay", seconds=0.6)
    assert (await entry.chat(session)).to_region == home


@pytest.mark.parametrize("slowly", [False, True])
async def test_a_regions_refusal_keeps_its_status_and_its_advice(site, slowly):
    world = await World.start(site, lambda name: {"keep_alive_s": 0.05 if slowly else 15})
    session, _ = await homed(world, "eu")

    async def refuse(context):
        async def give_up(ending):
            await asyncio.sleep(0.2 * slowly)
            raise Refusal(502, "engines_died", "Two engines died.", headers={"X-Should-Retry": "false"})

        return replace(context, finalize=give_up)

    world["eu"].app.preparers.append(refuse)
    url, headers = world["us"].url + CHAT, {"x-session-id": session}
    async with site.http.post(url, json=body_for(CHAT), headers=headers) as answer:
        assert (answer.status, answer.headers["X-Should-Retry"]) == (502, "false")
        assert (await answer.json())["error"]["code"] == "engines_died"


async def test_a_spill_does_not_cost_the_client_its_discount(site):
    world = await World.start(site, lambda name: {"prices": {"*": {"input": 1, "output": 1}}})
    session, (home, second, third) = await homed(world, "eu")
    await world[third].chat(session, text=LONG)
    warm = await world[third].chat(session, text=LONG)
    await world[home].stop()
    spilled = await world[third].chat(session, text=LONG)
    assert (spilled.to_region, spilled.charge.estimated) == (second, True)
    assert spilled.charge.cached_tokens == pytest.approx(warm.charge.cached_tokens, abs=16)


async def test_the_discount_is_kept_when_another_replica_served_the_previous_turn(redis, site):
    prices = {"*": {"input": 1, "output": 1}}
    world = await World.start(
        site, lambda name: {"prices": prices, "redis_url": redis.url, "redis_prefix": name}
    )
    session, (home, _, third) = await homed(world, "eu")
    other = await site.replica(**world.settings(third) | {"port": 0})
    await world[third].chat(session, text=LONG)
    warm = await world[third].chat(session, text=LONG)
    prompt = world[home].reports[-1].prompt
    await until(lambda: other.app.pools.history.expected_hit(prompt, monotonic()).tokens)
    await world[home].stop()
    spilled = await other.chat(session, text=LONG)
    assert spilled.charge.cached_tokens == pytest.approx(warm.charge.cached_tokens, abs=16)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("engines_here", ["have died", "serve another model"])
async def test_the_serving_region_counts_a_prompt_that_no_engine_here_can(site, engine, engines_here):
    own = {"engine": engine, "prices": {"*": {"input": 1, "output": 1}}, "disaggregate": "always"}
    world = await World.start(site, lambda name: own, dialect=engine)
    entry = world["us"]
    for each in world.engines["ap"] + (world.engines["us"] if engines_here == "have died" else []):
        each.settings.model = "rare"
    await until(lambda: "rare" in entry.app.pools.regions.peers["ap"].status.serving)
    if engines_here == "have died":
        await asyncio.gather(*(each.kill() for each in world.engines["us"]))
        await until(lambda: not any(each["healthy"] for each in entry.app.state()["endpoints"]))
    for done, path in enumerate([CHAT, COMPLETIONS, MESSAGES, RESPONSES]):
        body = body_for(path, "A short question.", stream=True, model="rare")
        world.engines["ap"][1].inject("stall", after_tokens=2)
        async with site.http.post(entry.url + path, json=body) as answer:
            await answer.content.readany()
        await until(lambda done=done: len(entry.reports) > done)
        assert entry.reports[-1].charge.input_tokens == expected_prompt_tokens(path, body)
    assert not any(each.requests for each in world.engines["us"])  # SGLang would tokenize for any model name.


async def test_a_token_is_good_once_and_only_for_its_own_route_and_body(site):
    world = await World.start(site, lambda name: {"api_keys": ["client-key"]})
    signer, body = Signer(RegionSettings(region_keys=[KEY])), body_for(CHAT)

    def token(path=CHAT, of=body):
        return signer.headers(
            PeerToken("us", "eu", path=path, body_sha256=body_digest([json.dumps(of).encode()]))
        )

    good = token()
    assert (await world["eu"].call("POST", CHAT, body, good)).text == expected_text(CHAT, body)
    for bad in (good, token("/pdproxy/v1/region"), token(of=body_for(CHAT, "Another."))):
        assert (await world["eu"].call("POST", CHAT, body, bad)).status == 401
    await until(lambda: len(world["eu"].reports) == 4)
    assert len(world.engines["eu"][1].requests) == 1


async def test_a_token_that_one_replica_has_taken_is_refused_by_the_others(site):
    body = body_for(CHAT)
    token = PeerToken("us", "eu", path=CHAT, body_sha256=body_digest([json.dumps(body).encode()]))
    headers = Signer(RegionSettings(region_keys=[KEY])).headers(token)
    redis = site.enter_context(RedisServer())
    world = await World.start(site, lambda name: {"redis_url": redis.url, "redis_prefix": name})
    other = await site.replica(**world.settings("eu") | {"port": 0})
    assert (await world["eu"].call("POST", CHAT, body, headers)).status == 200
    assert (await other.call("POST", CHAT, body, headers)).status == 401


async def test_an_engine_that_cannot_isolate_tenants_is_not_reached_through_another_region(site):
    tenants = {name: {"keys": [name]} for name in "ab"}
    whole = await site.engine("whole", "llamacpp", model="small")
    unsplit = {"prefill": [], "decode": [], "unsplit": [whole.url]}
    world = await World.start(site, lambda name: {"tenants": tenants} | (unsplit if name == "eu" else {}))
    for region in ("eu", "us"):
        answer = await world[region].post({"x-api-key": "a"}, model="small")
        assert (answer.status, answer.json["error"]["code"]) == (500, "cache_not_isolated")


async def test_only_the_region_that_bills_a_request_makes_it_flex(site):
    world, body = await World.start(site), body_for(CHAT, service_tier="flex")
    token = PeerToken("us", "eu", path=CHAT, body_sha256=body_digest([json.dumps(body).encode()]))
    answer = await world["eu"].call(
        "POST", CHAT, body, Signer(RegionSettings(region_keys=[KEY])).headers(token)
    )
    assert answer.status == 200 and answer.json.get("service_tier") != "flex"


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (400, b'{"error":{"message":"Too hot.","code":null}}', (400, "engine_refused")),
        (404, b'{"error":{"message":"None.","code":"model_not_found"}}', (404, "model_not_found")),
        (502, b'{"type":"error","error":{"message":"It failed."}}', (502, "region_failed")),
        (421, b"", (421, "region_busy")),
        (401, b'{"error":{"message":"A bad token."}}', (503, "region_failed")),
        (302, b"{}", (503, "region_failed")),
        (413, b"<html>A balancer's page</html>", (503, "region_failed")),
    ],
)
def test_only_a_regions_own_refusal_is_passed_on(status, body, expected):
    refusal = by_status(status, body, {}, None)
    assert (refusal.status, refusal.reason) == expected
    assert refusal.engine_body == (body if refusal.status == status != 421 else None)


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
async def test_a_stream_spills_from_a_region_that_refuses_it_after_a_keep_alive(site, path):
    world = await World.start(site, lambda name: {"keep_alive_s": 0.05, "outage_wait_s": 0.3})
    session, (home, second, third) = await homed(world, "eu")
    hold = world.engines[home][1].inject("hold")
    answer = asyncio.create_task(world[third].post({"x-session-id": session}, path, stream=True))
    await hold.reached.wait()
    await asyncio.gather(*(each.kill() for each in world.engines[home]))
    assert (await answer).text == expected_text(path, body_for(path))
    await world.idle()
    assert world[third].reports[-1].to_region == second


async def test_a_spill_is_not_held_to_the_weights_of_the_engines_that_turned_it_away(site):
    world = await World.start(site, lambda name: {"engine": "sglang"}, dialect="sglang")
    session, (home, second, _) = await homed(world, "us")
    for name, engines in world.engines.items():
        for engine in engines:
            engine.settings.weights = f"of-{name}"
            await engine.restart()
    world.engines[home][0].inject("refuse", status=503, path=CHAT, times=None)
    pools = [flow.pool for replica in world.values() for flow in replica.app.pools.flows.values()]
    await asyncio.gather(*(each.server.versions.read() for pool in pools for each in pool.endpoints.values()))
    await asyncio.gather(*(world[name].using(*engines) for name, engines in world.engines.items()))
    await world.settled()
    assert (await world[home].post({"x-session-id": session})).status == 200
    await world.idle()
    assert world[home].reports[-1].to_region == second


async def test_unsplit_endpoints_get_the_session_headers_in_any_region(site):
    whole = await site.engine("whole")
    only_unsplit = {"prefill": [], "decode": [], "unsplit": [whole.url]}
    world = await World.start(site, lambda name: only_unsplit if name == "eu" else {})
    for home, engine in (("eu", whole), ("us", world.engines["us"][1])):
        session, _ = await homed(world, home)
        for replica in world.values():
            await replica.chat(session)
            assert engine.requests[-1].headers.get("x-session-id") == (session if engine is whole else None)


async def test_a_stream_that_another_region_ends_has_the_error_that_it_would_have_there(site):
    world = await World.start(site, lambda name: {"max_attempts": 1})
    session, (home, entry, _) = await homed(world, "eu")
    codes = set()
    for name in (home, entry):
        world.engines[home][1].inject("reset", after_tokens=2)
        answer = await world[name].post({"x-session-id": session}, stream=True, temperature=0)
        codes.add(answer.events[-1]["error"]["code"])
    assert codes == {"engine_failed"}


async def test_another_regions_reason_is_known_although_an_error_of_messages_has_no_code(site):
    world = await World.start(site)
    session, (home, entry, _) = await homed(world, "eu")

    def refuse(*_):
        raise Refusal(404, "model_not_found", "No such model is served here.")

    world[home].app.pools.choose = refuse
    assert (await world[entry].post({"x-session-id": session}, MESSAGES)).status == 200
