"""What SkyRL and slime send to a router."""

import asyncio
from base64 import b64decode, b64encode

import pytest

from pdproxy.apis import APIS
from tests.fleet.trainer import ROLLOUTS, abort, trained_fleet, written_by
from tests.sim.legs import TOKEN_IDS, body_for, post
from tests.support.rig import until

ENGINES = pytest.mark.parametrize("engine", ["vllm", "sglang"])
LONG = "The orchard was planted before the war. " * 400


def finish_of(answer):
    last = answer.json if answer.raw.startswith(b"{") else answer.events[-1]
    return (
        last["meta_info"]["finish_reason"]["type"]
        if "meta_info" in last
        else last["choices"][0]["finish_reason"]
    )


async def test_token_ids_and_logprobs_pass_through_the_split_intact():
    sampling = {
        "max_tokens": 9,
        "min_tokens": 9,
        "logprobs": 0,
        "extra_args": {"kv_transfer_params": "forged"},
    }
    body = body_for(TOKEN_IDS, LONG, sampling_params=sampling)
    async with trained_fleet("vllm") as rig:
        answer = (await rig.post(TOKEN_IDS, body)).json
        assert (await rig.report()).mode == "split" and rig.decode.counters["transfers"] == 1
        assert not any(b"forged" in each.raw for engine in rig.engines for each in engine.requests)
        assert answer["choices"] == (await post(rig.decode, TOKEN_IDS, body)).json["choices"]
        assert len(answer["choices"][0]["logprobs"]["content"]) == 9
        for needs_the_prompt in ({"prompt_logprobs": 1}, {"n": 2}):
            assert (await rig.post(TOKEN_IDS, body | {"sampling_params": needs_the_prompt})).status == 200
            assert (await rig.report()).mode == "whole"


def test_the_prompts_routed_experts_come_from_prefill():
    def answer(rows):
        return {"output_ids": [7], "meta_info": {"routed_experts": b64encode(rows).decode()}}

    assert APIS["/generate"].graft(decodes := answer(b"output"), answer(b"prompt."))
    assert b64decode(decodes["meta_info"]["routed_experts"]) == b"prompt.output"


@ENGINES
@pytest.mark.parametrize("stream", [False, True])
async def test_an_aborted_rollout_has_its_partial_output_and_blames_nobody(engine, stream):
    path = ROLLOUTS[engine]
    body = body_for(path, tokens=30, stream=stream)
    async with trained_fleet(engine, 2, 2) as rig:
        for each in rig.decodes:
            each.inject("stall", after_tokens=3, times=None)
        requests = [rig.start(path, body) for _ in range(8)]
        await until(lambda: sum(each.counters["output_tokens"] for each in rig.decodes) == 24)
        await abort(*rig.engines)
        for answer in await asyncio.gather(*requests):
            assert (answer.text, finish_of(answer)) == (
                written_by("default", path, body_for(path, tokens=3)),
                "abort",
            )
        assert not rig.pool.monitor.ejections and not any(each.retries for each in rig.reports)


@ENGINES
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("first", ["prefill", "decode"])
async def test_a_rollout_that_is_aborted_in_prefill_is_not_run_again(engine, stream, first):
    path = ROLLOUTS[engine]
    async with trained_fleet(engine, sim={"speed": 1, "prefill_tokens_per_s": 100}, slicing=False) as rig:
        request = rig.start(path, body_for(path, LONG, stream=stream))
        await until(lambda: rig.prefill.dialect.gpu.begun)
        await abort(*sorted(rig.engines, key=lambda each: each.role != first))
        answer = await request
        assert (answer.status, answer.text, finish_of(answer)) == (200, "", "abort")
        assert not (await rig.report()).retries


@pytest.mark.parametrize("how", ["query", "body", "header"])
async def test_a_finished_session_frees_its_cache_room_on_every_replica_and_on_sglang(site, redis, how):
    prefill, decode = await site.pair("sglang", session_cache=True)
    tenants = {name: {"keys": [f"key-{name}"]} for name in "ab"}
    settings = {"engine": "sglang", "prefill": [prefill.url], "decode": [decode.url], "tenants": tenants}
    replicas = [await site.replica(**settings, redis_url=redis.url) for _ in range(2)]

    def cached():
        return [each.endpoints[prefill.url]["cached_tokens"] for each in replicas]

    async def finish(tenant):
        named = {"query": ("?session_id=done", None, {}), "body": ("", {"session_id": "done"}, {})}
        query, body, headers = named.get(how, ("", None, {"X-Session-ID": "done"}))
        headers["x-api-key"] = f"key-{tenant}"
        assert (await replicas[1].call("POST", f"/finish_session{query}", body, headers)).status == 200

    kept = await replicas[0].chat("live", {"x-api-key": "key-a"}, text=f"live {LONG}")
    await replicas[0].chat("done", {"x-api-key": "key-a"}, text=f"done {LONG}")
    await until(lambda: cached() == [2 * kept.usage.prompt] * 2)
    await finish("b")
    assert cached()[1] == 2 * kept.usage.prompt and len(prefill.dialect.sessions) == 2
    await finish("a")
    await until(lambda: cached() == [kept.usage.prompt] * 2 and prefill.dialect.sessions == {kept.session})
    assert (await replicas[0].call("POST", "/finish_session", None, {"x-api-key": "key-a"})).status == 400
    assert (await replicas[0].call("POST", "/finish_session?session_id=live")).status == 401


async def test_slime_manages_its_workers_on_the_client_port(site):
    prefill, decode = await site.pair("sglang", ranks=2)
    replica = await site.replica(False, engine="sglang", start_empty=True, trainer_networks=["127.0.0.0/8"])
    for each in (prefill, decode):
        worker = {"url": each.url, "worker_type": each.role, "bootstrap_port": each.bootstrap_port}
        assert (await replica.call("POST", "/workers", worker)).status == 202
    await until(lambda: len(replica.usable) == 4)
    await replica.chat()
    workers = (await replica.call("GET", "/workers")).json["workers"]
    assert [each["url"] for each in workers] == [prefill.url, decode.url]
    assert (await replica.call("DELETE", f"/workers/{workers[1]['id']}")).status == 202
    await until(lambda: len(replica.endpoints) == 2)


@pytest.mark.parametrize(
    ("settings", "headers", "status"),
    [
        ({}, {}, 404),
        ({"trainer_networks": ["10.0.0.0/8"]}, {}, 403),
        ({"trainer_networks": ["127.0.0.1"]}, {"Origin": "http://page.example"}, 403),
        ({"trainer_networks": ["127.0.0.1"], "admin_token": "t", "api_keys": ["k"]}, {"x-api-key": "k"}, 401),
        ({"trainer_networks": ["127.0.0.1"], "admin_token": "t"}, {"x-api-key": "t"}, 200),
    ],
)
async def test_workers_are_offered_only_to_those_with_the_admins_rights(site, settings, headers, status):
    replica = await site.replica(False, start_empty=True, **settings)
    assert (await replica.call("GET", "/workers", None, headers)).status == status
