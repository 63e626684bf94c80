"""A conversation that has to move pulls its cache from the server that holds it."""

import pytest

from pdproxy.apis.body import Body
from pdproxy.fleet.salts import EVERY_CACHE, cache_of
from pdproxy.flow import pulls
from pdsim.engine import expected_prompt_tokens, expected_text
from tests.sim.legs import CHAT, MESSAGES, RESPONSES, body_for
from tests.support.rig import Rig, until

PEERS = {"peer_tier": True, "host_kv_tokens": 1_000_000}
STORY = "The lighthouse keeper kept a diary of storms. " * 1500
SESSION = {"x-session-id": "keeper"}


def two_prefills(sim=PEERS, **settings):
    return Rig(prefills=2, sim=sim, **{"disaggregate": "always", "slicing": False} | settings)


async def drain(rig, *engines):
    for each in engines:
        (await rig.http.post(rig.admin_url + "/admin/drain", json={"url": each.url})).raise_for_status()


async def first_turn(rig, path=CHAT, headers=SESSION):
    """Returns the prefill that holds the conversation, which is then drained, and the other."""
    await rig.post(path, body_for(path, STORY), headers)
    used = (await rig.report()).prefill
    source, other = sorted(rig.prefills, key=lambda each: each.url != used)
    await drain(rig, source)
    return source, other


async def next_turn(rig, path=CHAT, headers=SESSION, **more):
    """Returns its record, and the share of its prompt that the client was told is cached."""
    body = body_for(path, STORY + "And then?", **more)
    assert (await rig.post(path, body, headers)).text == expected_text(path, body)
    report = await rig.report()
    assert report.charge.input_tokens == expected_prompt_tokens(path, body)
    return report, report.charge.cached_tokens / report.charge.input_tokens


@pytest.mark.parametrize(("path", "stream"), [(CHAT, True), (MESSAGES, False), (RESPONSES, True)])
async def test_a_drained_server_hands_its_conversation_over_warm(path, stream):
    async with two_prefills(PEERS | {"first_rank": 4}) as rig:
        source, other = await first_turn(rig, path)
        report, hit = await next_turn(rig, path, stream=stream)
        assert (report.prefill, report.attempts[0].source, report.retries) == (other.url, source.url, [])
        assert hit > 0.99 and other.counters["pulled_tokens"] == report.usage.cached
        assert await rig.metric("pdproxy_pulls_total", outcome="ok") == 1
        assert b"remote_kv_source" not in rig.decode.requests[-1].raw


async def test_a_decode_that_serves_it_whole_pulls_too():
    async with two_prefills() as rig:
        source, other = await first_turn(rig)
        await drain(rig, other)
        rig.decode.dialect.gpu.caches[0].__init__(1_000_000, 1_000_000, 16)
        rig.app.pools.flows[rig.pool.name].dispatcher.endpoint_restarted(rig.decode.url)
        report, hit = await next_turn(rig)
        assert (report.prefill, report.attempts[0].source) == (None, source.url)
        assert hit > 0.99 and rig.decode.counters["pulled_tokens"] == report.usage.cached


async def test_a_frozen_source_costs_a_wait_and_nothing_else(monkeypatch):
    monkeypatch.setattr(pulls, "allowed_s", lambda *_: 0.2)
    async with two_prefills(probe_interval_s=60) as rig:
        source, other = await first_turn(rig)
        source.freeze()
        report, hit = await next_turn(rig, stream=True)
        source.thaw()
        assert report.retries == ["pull"] and [each.source for each in report.attempts] == [source.url, None]
        assert hit > 0.95, "our fault must not cost the client its discount"
        assert not other.counters["pulled_tokens"] and rig.state_of(other)["state"] == "up"
        assert source.url not in rig.app.pools.flows[rig.pool.name].dispatcher.scheduler.fleet.sources
        assert await rig.metric("pdproxy_pulls_total", outcome="failed") == 1


async def test_a_source_that_has_died_unnoticed_is_a_plain_miss():
    async with two_prefills(probe_interval_s=60) as rig:
        source, _ = await first_turn(rig)
        await source.kill()
        report, hit = await next_turn(rig)
        assert (report.retries, hit) == ([], 0)
        assert await rig.metric("pdproxy_pulls_total", outcome="missed") == 1


async def test_what_is_cached_after_every_cache_was_spoiled_can_be_pulled():
    async with two_prefills() as rig:
        rig.pool.spoil(EVERY_CACHE)
        source, _ = await first_turn(rig)
        report, hit = await next_turn(rig)
        assert report.attempts[0].source == source.url and hit > 0.99


@pytest.mark.parametrize("every_cache", [False, True])
async def test_nothing_is_pulled_from_a_spoiled_cache(every_cache):
    async with two_prefills() as rig:
        source, other = await first_turn(rig)
        rig.pool.spoil(EVERY_CACHE if every_cache else cache_of(source.url, Body({})))
        assert (await next_turn(rig))[0].attempts[0].source is None
        await other.kill()
        await rig.http.post(rig.admin_url + "/admin/drain", json={"url": source.url, "drain": False})
        await next_turn(rig)
        assert "cache_salt" in source.requests[-1].body


async def test_a_decode_is_no_source_since_its_kv_may_yet_be_found_wrong():
    async with two_prefills() as rig:
        source, _ = await first_turn(rig)
        await source.kill()
        await until(lambda: rig.state_of(source)["state"] == "down")
        report, _ = await next_turn(rig)
        assert report.attempts[0].source is None


@pytest.mark.parametrize("bar", ["no tier", "other tenant", "other weights"])
async def test_nothing_is_pulled_that_may_be_wrong(bar):
    tenants = {name: {"keys": [name]} for name in ("one", "two")}
    async with two_prefills(
        {"host_kv_tokens": 1_000_000} if bar == "no tier" else PEERS, tenants=tenants
    ) as rig:
        source, other = await first_turn(rig, headers=SESSION | {"x-api-key": "one"})
        if bar == "other weights":
            rig.pool.endpoints[source.url].has_other_weights_than = lambda other: True
        forged = {"kv_request_id": "1", "remote_host": source.host, "remote_port": source.peer_port}
        headers = SESSION | {"x-api-key": "two" if bar == "other tenant" else "one"}
        _, hit = await next_turn(rig, headers=headers, kv_transfer_params={"remote_kv_source": forged})
        assert hit == 0 and not any(b"remote_kv_source" in each.raw for each in other.requests)
