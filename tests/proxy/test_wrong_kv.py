"""A decode never answers from KV that has expired, or that belongs to another prompt."""

import asyncio
import itertools
import time
from contextlib import nullcontext
from dataclasses import replace

import pytest

from pdproxy.apis import APIS
from pdproxy.apis.body import Body
from pdproxy.fleet import leases
from pdproxy.fleet.leases import Lease
from pdproxy.fleet.salts import EVERY_CACHE, Salts, cache_of
from pdproxy.tenants.isolation import isolating_edits
from tests.handshakes.rigs import request, rig_for, right_text
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, post, prefill_params
from tests.support.redis import RedisServer
from tests.support.rig import Rig, until

LEASE_S = 0.4
STREAMS = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def redis_server():
    with RedisServer() as server:
        yield server


class ShortLease(Rig):
    def __init__(self, **options):
        super().__init__(sim={"lease_s": LEASE_S}, disaggregate="always", **options)

    async def __aenter__(self):
        await super().__aenter__()
        self.pool.handshake.lease_s = LEASE_S
        return self

    async def is_right(self, path, body):
        return (await self.post(path, body)).text == right_text(self, path, body)


@pytest.mark.parametrize(
    ("path", "stream"), [(CHAT, False), (CHAT, True), (RESPONSES, True), (MESSAGES, True)]
)
async def test_a_decode_that_reads_after_the_lease_is_not_believed_then_or_later(path, stream):
    async with ShortLease() as rig:
        hold, body = rig.decode.inject("hold"), request(path, stream=stream)
        answer = rig.start(path, body)
        await until(lambda: rig.prefill.counters["expired"])
        hold.release.set()
        assert (await answer).text == right_text(rig, path, body)
        assert rig.prefill.counters["stale_reads"] == 1
        assert (await rig.report()).retries[0] == "lease"
        assert await rig.is_right(path, body)


@STREAMS
async def test_an_engine_that_was_given_a_shorter_lease_than_its_default_is_not_believed_either(stream):
    async with Rig(sim={"lease_s": 1}, disaggregate="always") as rig:
        hold, body = rig.decode.inject("hold"), request(CHAT, stream=stream)
        answer = rig.start(CHAT, body)
        await until(lambda: rig.prefill.counters["expired"])
        hold.release.set()
        assert (await answer).text == right_text(rig, CHAT, body)
        assert (rig.prefill.counters["stale_reads"], (await rig.report()).retries[0]) == (1, "lease")
        assert (await rig.post(CHAT, body)).text == right_text(rig, CHAT, body)


async def test_kv_that_expired_while_prefills_answer_was_held_up_is_not_offered_to_decode():
    async with ShortLease() as rig:
        pin = rig.prefill.dialect._pin

        def pin_and_stand_still(*arguments):  # As if the proxy had been stopped.
            rig.prefill.dialect._pin, params = pin, pin(*arguments)
            time.sleep(1.2 * LEASE_S)
            return params

        rig.prefill.dialect._pin = pin_and_stand_still
        assert await rig.is_right(CHAT, request(CHAT))
        assert rig.prefill.counters["expired"] and not rig.prefill.counters["stale_reads"]


@STREAMS
@pytest.mark.parametrize("slow", ["prefill", "queue", "answer"])
async def test_a_request_that_only_takes_longer_than_a_lease_is_served_once(slow, stream):
    async with ShortLease() as rig:
        rig.prefill.settings.lease_s = 30  # A busy machine must not end it.
        engine, after_tokens = {"prefill": (rig.prefill, None), "queue": (rig.decode, 0)}.get(
            slow, (rig.decode, 2)
        )
        engine.inject("delay", seconds=1.2 * LEASE_S, after_tokens=after_tokens)
        assert await rig.is_right(CHAT, request(CHAT, stream=stream))
        assert not (await rig.report()).retries and not rig.pool.salts.spoiled_at_ms


async def test_another_requests_expired_lease_does_not_cost_a_long_answer():
    async with ShortLease() as rig:
        hold, body = rig.decode.inject("hold", after_tokens=2), request(CHAT)
        answer = rig.start(CHAT, body)
        await hold.reached.wait()
        await prefill_params(rig.prefill, CHAT, request(CHAT, "stranded"))
        await until(lambda: rig.prefill.counters["expired"])
        hold.release.set()
        assert (await answer).text == right_text(rig, CHAT, body)
        assert not (await rig.report()).retries


async def test_another_requests_expired_lease_does_not_cost_a_long_prefill(monkeypatch):
    monkeypatch.setattr(leases, "SHORTEST_LEASE_S", 0)
    async with Rig(sim={"lease_s": 0.05}, disaggregate="always") as rig:
        hold, body = rig.prefill.inject("hold"), request(CHAT)
        answer = rig.start(CHAT, body)
        await hold.reached.wait()
        await prefill_params(rig.prefill, CHAT, request(CHAT, "stranded"))
        await until(lambda: rig.prefill.counters["expired"])
        rig.prefill.settings.lease_s = 30
        hold.release.set()
        assert (await answer).text == right_text(rig, CHAT, body)
        assert not (await rig.report()).retries


async def test_slow_requests_cannot_flood_prefill_with_reads_of_its_counters(monkeypatch):
    monkeypatch.setattr(leases, "SHORTEST_LEASE_S", 0)
    async with Rig(disaggregate="always", probe_interval_s=60) as rig:
        rig.prefill.probes.clear()
        began_at = time.monotonic()
        for _ in range(4):
            await asyncio.gather(*(rig.post(CHAT, request(CHAT)) for _ in range(3)))
        reads = sum(each.path == "/metrics" for each in rig.prefill.probes)
        assert 4 <= reads <= 1 + 10 * (time.monotonic() - began_at)


async def test_without_counters_a_late_answer_is_computed_again_by_decode_alone():
    async with ShortLease() as rig:
        rig.prefill.bare = True
        rig.decode.inject("delay", seconds=1.5 * LEASE_S)
        assert await rig.is_right(CHAT, request(CHAT))
        report = await rig.report()
        assert (report.retries, report.prefill) == (["lease"], None)


@pytest.mark.parametrize(("failed_reads", "retries"), [(1, []), (6, ["lease"])])
async def test_counters_that_do_not_answer_are_asked_again_and_the_request_stays_split(failed_reads, retries):
    async with ShortLease(probe_interval_s=60) as rig:
        rig.prefill.settings.lease_s = 30
        rig.prefill.inject("refuse", status=503, path="/metrics", times=failed_reads)
        rig.decode.inject("delay", seconds=1.2 * LEASE_S, after_tokens=2)
        assert await rig.is_right(CHAT, request(CHAT))
        report = await rig.report()
        assert (report.retries, report.mode) == (retries, "split")


def another_proxy(rig, **settings):
    """In front of the same engines, and with the same Redis if there is one."""
    other = Rig(rig.engine, prefills=0, decodes=0, **rig.settings)
    other.settings |= {"prefill": [rig.prefill.url], "decode": [rig.decode.url]} | settings
    return other


async def test_a_leg_that_arrives_after_its_client_left_spoils_no_answer_on_any_replica(redis_server):
    async with ShortLease(redis_url=redis_server.url) as rig, another_proxy(rig) as other:
        rig.decode.dialect.leave = lambda call: None  # The leg is still in the network.
        stall, body = rig.decode.inject("stall"), request(CHAT)
        client = rig.start(CHAT, body)
        await stall.reached.wait()
        client.cancel()
        await until(lambda: other.pool.salts.spoiled_at_ms)
        late = await post(rig.decode, CHAT, rig.decode.requests[0].body)
        assert late.text != right_text(rig, CHAT, body)
        for replica in (rig, other):
            assert (await replica.post(CHAT, body)).text == right_text(rig, CHAT, body)


async def test_a_proxy_that_starts_after_a_late_read_does_not_use_the_cache_that_it_spoiled():
    async with ShortLease() as rig:
        hold, body = rig.decode.inject("hold"), request(CHAT)
        answer = rig.start(CHAT, body)
        await until(lambda: rig.prefill.counters["expired"])
        hold.release.set()
        await answer
        async with another_proxy(rig) as later:
            assert (await later.post(CHAT, body)).text == right_text(rig, CHAT, body)
        assert "cache_salt" not in rig.prefill.requests[-1].body  # It has never been handed any KV.


async def poison(rig, body):
    """Have the first decode read a request's KV too late, without the proxy's knowledge."""
    expired = rig.prefill.counters["expired"]
    params = await prefill_params(rig.prefill, CHAT, body)
    await until(lambda: rig.prefill.counters["expired"] > expired)
    late = await post(rig.decode, CHAT, body | params)
    assert late.text != right_text(rig, CHAT, body)
    rig.prefill.settings.lease_s = rig.decode.settings.lease_s = 30


@pytest.mark.parametrize("spoil", ["before", "before, and crowded out", "every cache, after"])
async def test_a_decode_that_becomes_a_prefill_never_serves_its_spoiled_cache(spoil):
    async with ShortLease(decodes=2, probe_interval_s=60) as rig:
        pool, url, body = rig.pool, rig.decode.url, request(CHAT)
        await poison(rig, body)
        if spoil != "every cache, after":
            pool.spoil(cache_of(url, Body({})))
        first, second = pool.settings.decode
        pool.configure(pool.settings.model_copy(update={"prefill": [first], "decode": [second]}))
        await until(lambda: [each.name for each in pool.usable["prefill"]] == [url])
        if spoil == "before, and crowded out":
            pool.salts.merge({f"{number}/0": 1 for number in range(2000)})
        elif spoil == "every cache, after":
            pool.spoil(EVERY_CACHE)
        assert await rig.is_right(CHAT, body)
        assert (await rig.report()).prefill == url


async def test_a_proxy_that_never_knew_a_prefill_as_a_decode_does_not_use_its_spoiled_cache_either():
    async with ShortLease(decodes=2, probe_interval_s=60) as rig:
        await poison(rig, body := request(CHAT))
        await prefill_params(rig.prefill, CHAT, request(CHAT, "A step, in which it counts the late read."))
        async with another_proxy(rig, prefill=[rig.decode.url], decode=[rig.prefill.url]) as later:
            assert (await later.post(CHAT, body)).text == right_text(rig, CHAT, body)


async def poison_and_count(rig, body):
    rig.prefill.settings.lease_s = LEASE_S
    await poison(rig, body)
    await post(rig.prefill, CHAT, request(CHAT, "A step, in which it counts the late read."))


def salt_of(engine):
    return engine.requests[-1].body.get("cache_salt")


def claim_a_shared_store(rig, on_decode=True):
    read_facts = rig.pool.handshake.read_facts
    rig.pool.handshake.read_facts = lambda raw, prefill: replace(
        read_facts(raw, prefill=prefill), shared_store=on_decode or prefill
    )


@pytest.mark.parametrize("proxy_starts", ["before", "meanwhile"])
async def test_a_late_read_by_a_decode_that_was_frozen_is_heeded_before_prefill_counts_it(
    proxy_starts, redis_server
):
    async with ShortLease(redis_url=redis_server.url, probe_timeout_s=0.2) as rig:
        await rig.post(CHAT, request(CHAT, "Another prompt."))
        rig.prefill.inject("refuse", status=503, path="/metrics", times=None)
        await poison(rig, body := request(CHAT))  # Stands for the leg of a replica that has been killed.
        rig.decode.freeze()
        if proxy_starts == "meanwhile":
            await rig.pool.close()
            proxy = another_proxy(rig)
            proxy.wait_until_ready = False
        async with proxy if proxy_starts == "meanwhile" else nullcontext(proxy := rig):
            await until(lambda: proxy.pool.endpoints[rig.decode.url].server.health.is_silent)
            assert bool(proxy.pool.salts.spoiled_at_ms) == (proxy_starts == "before")  # A last resort.
            rig.decode.thaw()
            await until(lambda: proxy.state_of(rig.decode)["state"] == "up")
            assert (await proxy.post(CHAT, body)).text == right_text(rig, CHAT, body)
        assert salt_of(rig.prefill) is None


@pytest.mark.parametrize("fleet", [{"prefills": 0, "decodes": 0, "wholes": 1}, {"engine": "vllm-push"}])
async def test_silence_does_not_cost_its_cache_to_a_server_that_cannot_read_late(fleet):
    async with Rig(probe_timeout_s=0.2, **fleet) as rig:
        rig.decode.freeze()
        await until(lambda: rig.state_of(rig.decode)["state"] == "silent")
        rig.decode.thaw()
        await until(lambda: rig.state_of(rig.decode)["state"] == "up")
        assert not rig.pool.salts.spoiled_at_ms


@pytest.mark.parametrize("on_decode", [False, True])
async def test_kv_that_is_known_to_be_wrong_costs_its_tenant_a_store_that_decode_shares(on_decode):
    async with Rig(disaggregate="always", tenants={name: {"keys": [name]} for name in "ab"}) as rig:
        claim_a_shared_store(rig, on_decode)
        await until(lambda: rig.pool.endpoints[rig.prefill.url].facts.shared_store)
        await until(lambda: rig.pool.endpoints[rig.decode.url].facts.shared_store == on_decode)

        async def salts(tenant):
            await rig.post(CHAT, request(CHAT), {"x-api-key": tenant})
            return salt_of(rig.prefill), salt_of(rig.decode)

        ours, theirs = await salts("a"), await salts("b")
        rig.decode.inject("misreport", prompt_tokens=7)
        await rig.post(CHAT, request(CHAT, truncate_prompt_tokens=-1), {"x-api-key": "a"})
        prefills, decodes = await salts("a")
        assert decodes != ours[1] and prefills == (decodes if on_decode else ours[0])
        assert await salts("b") == theirs


@pytest.mark.parametrize("shared_store", [False, True])
async def test_every_late_read_is_heeded_although_no_replica_knows_whose_it_was(shared_store):
    async with ShortLease() as rig:
        rig.pool.spoil(cache_of("http://another-decode", Body({})))
        claim_a_shared_store(rig, shared_store)
        salt = None
        for prompt in ("first", "second"):
            body, before = request(CHAT, f"The {prompt} prompt. " * 40), dict(rig.pool.salts.spoiled_at_ms)
            await poison_and_count(rig, body | {"cache_salt": salt})
            await until(lambda before=before: rig.pool.salts.spoiled_at_ms != before)
            assert await rig.is_right(CHAT, body)
            salt = salt_of(rig.decode)
        # Prefill's store goes cold only if decode may have written to it.
        assert (salt_of(rig.prefill) is not None) == shared_store


async def test_replicas_heed_a_late_read_once_between_them(redis_server):
    async with ShortLease(redis_url=redis_server.url) as rig:
        await poison_and_count(rig, body := request(CHAT))
        await until(lambda: rig.pool.salts.spoiled_at_ms)
        assert await rig.is_right(CHAT, body)
        first = salt_of(rig.decode)
        await rig.app.pool_manager.edits.done("share")
        async with another_proxy(rig) as later:
            await later.post(CHAT, body)
        assert salt_of(rig.decode) == first


@pytest.mark.parametrize("redis", ["none", "emptied", "away"])
@pytest.mark.parametrize("engine", ["vllm", "vllm-push", "vllm-mooncake"])
async def test_a_proxy_that_cannot_know_what_was_spoiled_uses_nothing_that_a_decode_was_handed(
    engine, redis, redis_server
):
    async with Rig(engine, disaggregate="always") as rig:
        body = request(CHAT)
        await rig.post(CHAT, body)
        assert salt_of(rig.decode) is None  # The engines were new.
        rig.decode.dialect.controls.load_weights(rig.decode.settings.weights)  # Its cache is now wrong.
        assert (await rig.post(CHAT, body)).text != right_text(rig, CHAT, body)
        if redis == "away":
            redis_server.kill()
        async with another_proxy(rig, redis_url=None if redis == "none" else redis_server.url) as later:
            answer = await later.post(CHAT, body)
        assert answer.text == right_text(rig, CHAT, body)
        assert salt_of(rig.prefill) is None


async def test_a_proxy_that_joins_redis_but_never_reads_its_decodes_vouches_for_nothing(redis_server):
    async with Rig(disaggregate="always") as rig:
        await rig.post(CHAT, request(CHAT))
        rig.decode.inject("refuse", status=503, path="/health", times=None)
        first = another_proxy(rig, redis_url=redis_server.url)
        first.wait_until_ready = False
        async with first:
            await until(lambda: first.app.ledgers.synced)
        rig.decode.heal()
        salts = []
        for _ in range(2):
            async with another_proxy(rig, redis_url=redis_server.url) as later:
                await later.post(CHAT, request(CHAT))
            salts.append(salt_of(rig.decode))
        assert salts[0] == salts[1] is not None  # The doubt costs the cache only once.


async def test_a_reload_does_not_end_the_doubt_about_a_decode_that_has_yet_to_be_read():
    async with Rig(disaggregate="always") as rig:
        await rig.post(CHAT, request(CHAT))
        rig.decode.inject("refuse", status=503, path="/health", times=None)
        later = another_proxy(rig)
        later.wait_until_ready = False
        async with later:
            await until(lambda: later.pool.probed)
            await later.app.reload(later.app.settings.model_copy(update={"hang_timeout_s": 99}))
            rig.decode.heal()
            await until(lambda: later.state_of(rig.decode)["state"] == "up")
            await later.post(CHAT, request(CHAT))
        assert salt_of(rig.decode)


async def test_a_pool_that_starts_empty_distrusts_the_used_decodes_that_it_is_given():
    async with Rig(disaggregate="always") as rig:
        await rig.post(CHAT, request(CHAT))
        later = another_proxy(rig, prefill=[], decode=[], start_empty=True)
        later.wait_until_ready = False
        async with later:
            await until(lambda: later.pool.probed)
            for engine in rig.engines:
                await later.app.pool_manager.edits.add({"url": engine.url, "role": engine.role})
            await until(lambda: all(later.pool.usable.values()))
            await later.post(CHAT, request(CHAT))
        assert salt_of(rig.decode) and not salt_of(rig.prefill)


async def test_a_shared_store_goes_cold_although_the_decode_that_has_it_is_read_only_after_the_late_read():
    async with ShortLease() as rig:
        await poison_and_count(rig, request(CHAT))
        await until(lambda: rig.pool.salts.spoiled_at_ms)
        claim_a_shared_store(rig)
        await until(lambda: all(each.facts.shared_store for each in rig.pool.endpoints.values()))
        await until(lambda: EVERY_CACHE in rig.pool.salts.spoiled_at_ms)
        await rig.post(CHAT, request(CHAT))
        assert salt_of(rig.prefill) == salt_of(rig.decode) is not None


async def test_an_old_reading_of_late_reads_does_not_undo_another_replicas_newer_one():
    async with ShortLease(probe_interval_s=60) as rig:
        await poison_and_count(rig, request(CHAT))
        caches, server = rig.pool.caches, rig.pool.endpoints[rig.prefill.url].server
        await server.counters.read()
        caches.look_at(server)
        assert (before := dict(caches.salts.spoiled_at_ms))
        caches.late_reads[server.url] = "a newer count"
        caches.look_at(server)
        assert caches.salts.spoiled_at_ms == before


async def test_a_replica_that_stops_shares_what_it_has_just_spoiled(redis_server):
    async with Rig(redis_url=redis_server.url) as rig:
        async with another_proxy(rig) as other:
            other.pool.spoil(EVERY_CACHE)
        await until(lambda: rig.pool.salts.spoiled_at_ms)


async def test_a_proxy_keeps_the_caches_that_redis_or_its_pool_before_a_reload_has_watched(redis_server):
    async with Rig(disaggregate="always", redis_url=redis_server.url) as rig:
        await rig.post(CHAT, request(CHAT))
        await rig.app.pool_manager.edits.done("share")
        async with another_proxy(rig) as later:
            await later.post(CHAT, request(CHAT))
        assert salt_of(rig.decode) is None
    async with Rig(disaggregate="always") as rig:
        await rig.post(CHAT, request(CHAT))
        pool = rig.pool
        await rig.app.reload(rig.app.settings.model_copy(update={"hang_timeout_s": 99}))
        await rig.post(CHAT, request(CHAT))
        assert rig.pool is not pool and salt_of(rig.decode) is None


async def test_a_hang_up_that_frees_the_kv_keeps_decodes_cache():
    async with ShortLease() as rig:
        rig.prefill.settings.lease_s = 30
        stall, client = rig.decode.inject("stall"), rig.start(CHAT, request(CHAT))
        await stall.reached.wait()
        client.cancel()
        await asyncio.sleep(1.5 * LEASE_S)
        assert not rig.pool.salts.spoiled_at_ms


def test_only_the_spoiled_cache_gets_a_new_salt_until_there_are_too_many():
    salts, ours, theirs = Salts(), Body({"cache_salt": b'"a"'}), Body({"cache_salt": b'"b"'})
    seen = {"a"}
    for _ in range(2):
        salts.spoil(cache_of("d1", ours))
        seen.add(salts.salted("d1", ours).text("cache_salt"))
    assert salts.salted("d1", theirs) is theirs and salts.salted("d2", ours) is ours
    salts.merge({f"{number}/0": 1 for number in range(2000)})
    assert len(salts.spoiled_at_ms) == 1
    assert len(seen | {salts.salted("d1", each).text("cache_salt") for each in (ours, theirs)}) == 5


def test_a_tenant_that_spoils_too_many_salts_loses_only_its_own_caches():
    def request_of(tenant, own_salt):
        body = Body({}).edited({"cache_salt": own_salt})
        return body.edited(isolating_edits((True, tenant), APIS[CHAT], body))

    salts, spoiled, sound = Salts(), request_of("b", "spoiled"), request_of("b", "sound")
    salts.spoil(cache_of("d1", spoiled))
    before = salts.salted("d1", spoiled).text("cache_salt")
    flood = [request_of("a", str(number)) for number in range(3000)]
    salts.merge({cache_of("d1", body): 1 for body in flood})
    assert len(salts.spoiled_at_ms) == 2
    assert all(salts.salted("d1", body) is not body for body in flood)
    assert salts.salted("d1", sound) is sound and salts.salted("d1", spoiled).text("cache_salt") == before


@pytest.mark.parametrize("name", ["vllm", "vllm-mooncake", "sglang", "declared"])
async def test_engines_that_count_other_prompt_lengths_are_not_paired_again(name, tmp_path, logged):
    async with rig_for(name, tmp_path, decodes=2, decode_policy="round_robin") as rig:
        rig.decode.inject("misreport", prompt_tokens=7, times=None)
        for number in range(6):
            answer = await rig.post(COMPLETIONS, body := request(COMPLETIONS, str(number)))
            assert answer.text == right_text(rig, COMPLETIONS, body)
            assert answer.json["usage"]["prompt_tokens"] > 7
        assert len(rig.decode.requests) == 1
        assert await rig.metric("pdproxy_anomalies_total", kind="prompt_mismatch") == 1
    assert [line["decode"] for line in logged("pair_unlike")] == [rig.decode.url]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
async def test_a_stream_from_another_prompts_kv_ends_in_an_error_until_an_engine_restarts(path):
    async with Rig("sglang") as rig:
        rig.prefill.inject("misreport", prompt_tokens=7)
        body = request(path, temperature=0) | {"stream": True}
        assert b'"error"' in (await rig.post(path, body)).raw
        assert (await rig.report()).not_resumed in ("", "engines_failed")  # Empty if no token came first.
        assert (await rig.post(path, body)).status == 502
        assert len(rig.decode.requests) == 1
        await rig.decode.restart()
        await until(lambda: not rig.pool.unlike_pairs)
        assert (await rig.post(path, body)).text == right_text(rig, path, body)


@pytest.mark.parametrize("causes", [["mismatch", "dropped"], ["dropped", "mismatch"]])
async def test_a_mismatch_whose_output_the_client_never_got_does_not_end_its_stream(causes):
    faults = {
        "mismatch": {"kind": "misreport", "prompt_tokens": 7},
        "dropped": {"kind": "reset", "after_tokens": 2},
    }
    async with Rig(disaggregate="always") as rig:
        for cause in causes:
            rig.decode.inject(**faults[cause], streams_only=True)
        body = request(CHAT, stream=True, temperature=0)
        assert (await rig.post(CHAT, body)).text == right_text(rig, CHAT, body)
        assert (await rig.report()).retries == causes


async def test_a_mismatch_that_a_request_can_cause_does_not_part_the_engines():
    async with Rig(disaggregate="always") as rig:
        rig.decode.inject("misreport", prompt_tokens=7)
        await rig.post(CHAT, request(CHAT, truncate_prompt_tokens=-1))
        assert ((await rig.report()).retries, rig.reports[-1].prefill) == (["mismatch"], None)
        await rig.post(CHAT, request(CHAT))
        assert (await rig.report()).mode == "split"


async def test_an_odd_prefill_is_found_out_too():
    async with Rig("sglang", prefills=2, decodes=3, prefill_policy="round_robin") as rig:
        rig.prefill.inject("misreport", prompt_tokens=7, times=None)
        for number in range(8):
            assert (await rig.post(CHAT, request(CHAT, str(number)))).status == 200
        assert len(rig.prefill.requests) <= 2


async def test_one_tenants_mismatch_parts_no_engines_for_another():
    async with Rig("sglang", tenants={name: {"keys": [name]} for name in "ab"}) as rig:
        rig.decode.inject("misreport", prompt_tokens=7)
        answers = [await rig.post(CHAT, request(CHAT), {"x-api-key": name}) for name in "aba"]
        assert [each.status for each in answers] == [502, 200, 502]


async def test_output_that_was_held_for_the_lease_is_dropped_if_its_attempt_ends_meanwhile(monkeypatch):
    async def take_back_meanwhile(lease):
        if next(looks):  # The first look is for the stream's opening, which has no token.
            monkeypatch.undo()
            ((_, take_back),) = rig.app.pools.flows[rig.pool.name].dispatcher.engine_queues.unstarted.values()
            take_back()
        return True

    looks = itertools.count()
    monkeypatch.setattr(Lease, "may_have_ended", True)
    monkeypatch.setattr(Lease, "was_read_in_time", take_back_meanwhile)
    async with Rig(sim={"speed": 1, "answer_tokens": 8}, disaggregate="always") as rig:
        body = request(CHAT, stream=True)
        assert (await rig.post(CHAT, body)).text == right_text(rig, CHAT, body)
        report = await rig.report()
        assert (report.retries, report.resumes) == (["taken_back"], [])
