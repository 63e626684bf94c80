"""Engines and weights change under traffic."""

import asyncio
from collections import Counter

import pytest

from pdproxy.fleet.pods import read_pod
from pdproxy.fleet.settings import KubernetesSettings
from tests.fleet.api_server import pod
from tests.fleet.test_discovery import SELECTORS, cluster  # noqa: F401
from tests.fleet.trainer import ROLLOUTS, SIM, flush, load, pause, resume, trained_fleet, written_by
from tests.proxy.test_client_errors import make_requests_wait
from tests.sim.legs import CHAT, body_for
from tests.support.rig import Rig, until

ENGINES = pytest.mark.parametrize("engine", ["vllm", "sglang"])
LONG = "The orchard was planted before the war. " * 400


def headline(activity):
    return activity["headline"]["text"], " ".join(each["text"] for each in activity["problems"])


async def sees(rig, engine, weights):
    await until(lambda: rig.state_of(engine)["version"].endswith(weights))


@pytest.mark.parametrize("order", ["PPDD", "DDPP", "PDPD"])
async def test_a_rolling_update_of_pods_loses_no_request_and_keeps_every_decode_busy(site, cluster, order):  # noqa: F811
    pods = {f"old-{at}": await site.engine(role) for at, role in enumerate(["prefill", "decode"] * 2)}
    for name, engine in pods.items():
        cluster.put(pod(name, engine))
    replica = await site.replica(**SELECTORS)
    await replica.using(*pods.values())

    async def traffic():
        await replica.using(*pods.values())
        reports = await asyncio.gather(*(replica.chat(f"s{n}", text=f"question {n}") for n in range(40)))
        assert not any(each.retries for each in reports)
        shares = Counter(each.version for each in reports)
        decodes = Counter(e.settings.version or "0.32.0" for e in pods.values() if e.role == "decode")
        assert all(
            abs(shares[version] / 40 - count / decodes.total()) < 0.3 for version, count in decodes.items()
        )

    for at, role in enumerate({"P": "prefill", "D": "decode"}[letter] for letter in order):
        old = next(name for name, engine in pods.items() if engine.role == role and name.startswith("old"))
        pods[f"new-{at}"] = await site.engine(role, version="0.33.0")
        cluster.put(pod(f"new-{at}", pods[f"new-{at}"]))
        await traffic()
        cluster.delete(old)
        del pods[old]
        await traffic()
    assert not replica.app.state()["pools"][0]["ejections"]
    assert {(await replica.chat(text=f"{n} {LONG}")).mode for n in range(3)} == {"split"}


async def test_an_engine_that_restarts_as_another_version_between_checks_costs_nothing(logged):
    async with Rig("vllm", 1, 2, probe_interval_s=60, disaggregate="always") as rig:
        rig.prefill.settings.version = "0.33.0"
        await rig.prefill.restart()
        answers = await asyncio.gather(*(rig.post(CHAT, body_for(CHAT)) for _ in range(12)))
        assert {each.text for each in answers} == {written_by("default", CHAT, body_for(CHAT))}
        assert not rig.pool.monitor.ejections and rig.state_of(rig.prefill)["version"] == "0.33.0"
    assert [(line["endpoint"], line["now"]) for line in logged("version_changed")] == [
        (rig.prefill.url, "0.33.0")
    ]


@ENGINES
async def test_while_no_pair_matches_the_status_says_why(site, engine):
    prefill = await site.engine("prefill", engine, version="1.1", **SIM)
    decode = await site.engine("decode", engine, version="1.2", **SIM)
    endpoints = {"prefill": [prefill.url], "decode": [decode.url], "engine": engine, "outage_wait_s": 0}
    replica = await site.replica(ready=False, **endpoints)
    await replica.using(prefill, decode)
    assert (await replica.post()).status == {"vllm": 200, "sglang": 503}[engine]
    _, problems = headline((await replica.admin("GET", "/admin/activity")).json)
    assert "prefill has engine=1.1, and decode has engine=1.2" in problems
    await replica.reload(**endpoints, converts_kv=True)
    assert replica.app.state()["pools"][0]["problem"] is None
    await load("step-1", decode)
    await until(lambda: "weights=step-1" in (replica.app.state()["pools"][0]["problem"] or ""))


async def test_sglang_keeps_its_name_and_its_partner_when_it_loads_weights_from_a_path(site):
    engines = [await site.engine(role, "sglang", **SIM) for role in ("prefill", "decode")]
    replica = await site.replica(engine="sglang", prefill=[engines[0].url], decode=[engines[1].url])
    for engine in engines:
        await load("step-1", engine, path=f"/checkpoints/{engine.role}")
    endpoints = replica.app.pools.flows["default"].pool.endpoints.values()
    await until(lambda: all(f"/checkpoints/{each.role}" in each.models for each in endpoints))
    assert all(engines[0].settings.model in each.models for each in endpoints)
    assert (await replica.post()).text == written_by("step-1", CHAT, body_for(CHAT))


@pytest.mark.parametrize(
    ("prefills", "decodes", "pairings"),
    [
        ([{"revision": "a"}], [{"revision": "b"}], 2),
        ([{"image": "a"}, {"image": "b"}], [{"image": "a"}], 2),
        ([{"image": "for-prefill"}], [{"image": "for-decode"}], 1),
    ],
)
async def test_revisions_and_images_tell_engines_apart_that_report_no_version(
    site, prefills, decodes, pairings
):
    endpoints = {"prefill": [], "decode": []}
    for role, settings in (("prefill", prefills), ("decode", decodes)):
        for each in settings:
            (engine := await site.engine(role)).bare = True
            endpoints[role].append({"url": engine.url} | each)
    replica = await site.replica(**endpoints)
    assert len({each["pairing"] for each in replica.endpoints.values()}) == pairings


def test_a_pods_revision_is_one_that_both_roles_share():
    labels = {"pod-template-hash": "5d7", "disaggregatedset.x-k8s.io/revision": "a1b2"}
    described = {"metadata": {"labels": labels}, "spec": {"containers": [{"image": "vllm:1"}]}}
    (address,) = read_pod(described | {"status": {"podIP": "127.0.0.1"}}, KubernetesSettings()).addresses
    assert (address.settings.revision, address.settings.image) == ("a1b2", "vllm:1")


@ENGINES
@pytest.mark.parametrize("changed", ["prefill", "decode"])
async def test_marks_catch_a_change_of_weights_that_no_check_has_seen(engine, changed):
    path = ROLLOUTS[engine]
    async with trained_fleet(engine, probe_interval_s=60) as rig:
        await load("step-1", getattr(rig, changed))
        request = rig.start(path, body := body_for(path, LONG))
        await sees(rig, getattr(rig, changed), "step-1")
        if engine == "sglang":  # Its decode cannot serve alone, so the request waits for a pair.
            await load("step-1", *rig.engines)
            await asyncio.gather(*(each.server.versions.read() for each in rig.pool.endpoints.values()))
        weights = rig.decode.settings.weights
        assert (await request).text == written_by(weights, path, body)
        assert (await rig.report()).retries == ["weights"]
        assert (await rig.post(path, body)).text == written_by(weights, path, body)  # Not from a bad cache.


@ENGINES
@pytest.mark.parametrize("stream", [False, True])
async def test_kv_that_waits_out_a_change_of_weights_is_not_used(engine, stream):
    body = body_for(CHAT, LONG, stream=stream)
    async with trained_fleet(engine) as rig:
        hold = rig.decode.inject("hold") if engine == "vllm" else rig.prefill.inject("hold")
        request = rig.start(CHAT, body)
        await hold.reached.wait()
        await pause(*rig.engines)
        await load("step-1", *rig.engines)
        await sees(rig, rig.decode, "step-1")
        hold.release.set()
        await resume(*rig.engines)
        assert (await request).text == written_by("step-1", CHAT, body)


@ENGINES
@pytest.mark.parametrize("is_seen", [False, True])
async def test_new_weights_never_find_the_old_ones_kv_even_without_a_flush(engine, is_seen):
    path = CHAT if is_seen else ROLLOUTS[engine]
    async with trained_fleet(engine, probe_interval_s=0.02 if is_seen else 60) as rig:
        for weights in ("default", "step-1", "step-2"):
            await load(weights, *rig.engines, flushed=False)
            if is_seen and weights != "default":
                await asyncio.gather(*(sees(rig, each, weights) for each in rig.engines))
            for _ in range(2):
                assert (await rig.post(path, body := body_for(path, LONG))).text == written_by(
                    weights, path, body
                )
            assert (report := await rig.report()).usage.cached > 1000 and report.mode == "split"


@ENGINES
async def test_a_check_of_a_prompts_length_uses_the_cache_of_the_present_weights(engine):
    """An engine may compute the prompt that it is asked about."""
    async with trained_fleet(engine, probe_interval_s=0.02, outage_wait_s=20) as rig:
        await load("step-1", *rig.engines)
        await asyncio.gather(*(sees(rig, each, "step-1") for each in rig.engines))
        await rig.post(CHAT, body_for(CHAT))
        salt = rig.prefill.requests[-1].body["cache_salt"]
        await make_requests_wait(rig)
        too_long = body_for(CHAT, "word " * 2 * rig.prefill.settings.max_model_len)
        assert (await rig.post(CHAT, too_long)).status == 400
        assert rig.prefill.requests[-1].body.get("cache_salt") == salt


async def test_a_drain_closes_the_gap_where_answers_have_no_marks():
    async with trained_fleet("vllm", probe_interval_s=60) as rig:
        for drain in (True, False):
            (
                await rig.http.post(
                    rig.admin_url + "/admin/drain", json={"url": rig.decode.url, "drain": drain}
                )
            ).close()
            if drain:
                await load("step-1", rig.decode)
        assert (await rig.post(CHAT, body_for(CHAT))).text == written_by("step-1", CHAT, body_for(CHAT))
        assert not rig.prefill.requests


@pytest.mark.parametrize("other", [{"weights": "step-1"}, {"version": "0.33.0"}])
async def test_a_broken_stream_is_not_finished_by_another_version(site, other):
    old, new = await site.pair(**SIM), await site.pair(**SIM, **other)
    endpoints = {"prefill": [old[0].url, new[0].url], "decode": [old[1].url]}
    replica = await site.replica(**endpoints, outage_wait_s=0)
    hold = old[1].inject("hold", after_tokens=2)
    request = asyncio.create_task(replica.post(stream=True, temperature=0))
    await hold.reached.wait()
    await replica.admin("POST", "/admin/endpoints", {"url": new[1].url, "role": "decode"})
    await replica.using(*old, *new)
    await old[1].kill()
    assert "error" in (await request).events[-1]
    assert not new[1].counters["output_tokens"]


async def test_the_choices_of_a_request_come_from_one_version():
    async with trained_fleet("sglang", 2, 2) as rig:
        await load("step-1", rig.prefills[1], rig.decodes[1])
        await until(lambda: len(rig.pool.pairings) == 2 and all(e.serves(True) for e in rig.pool.pairings))
        for number in range(8):
            answer = await rig.post(CHAT, body_for(CHAT, f"question {number}", n=6))
            assert len({choice["message"]["content"] for choice in answer.json["choices"]}) == 1


@pytest.mark.parametrize("how", ["weights", "sleep", "pause", "flush"])
async def test_a_cache_that_has_been_voided_is_forgotten(how):
    async with trained_fleet("vllm", probe_interval_s=0.02, hang_timeout_s=1) as rig:

        async def expected_hit(number):
            await rig.post(CHAT, body_for(CHAT, f"{number} {LONG}"))
            return (await rig.report()).expected_cached_tokens

        assert [bool(await expected_hit(number)) for number in (0, 1, 2, 3, 3)] == [False] * 4 + [True]
        if how == "weights":
            await load("step-1", *rig.engines)
            await until(lambda: {rig.state_of(each)["version"] for each in rig.engines} == {"0.32.0/step-1"})
        elif how == "flush":  # Nothing shows it but the misses.
            await flush(rig.prefill)
            assert all([await expected_hit(number) for number in (0, 1, 2)])
        else:
            rig.prefill.sicken("asleep") if how == "sleep" else await pause(rig.prefill, keep=False)
            await until(lambda: not rig.state_of(rig.prefill)["healthy"])
            rig.prefill.heal()
            await resume(rig.prefill)
            await until(lambda: rig.state_of(rig.prefill)["healthy"])
        assert await expected_hit(3) == 0
