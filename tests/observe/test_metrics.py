"""What the metrics say after known traffic."""

import asyncio
import random

import pytest

from pdproxy.observe import metrics
from pdproxy.observe.metrics import BatchHistogram
from tests.observe.traffic import CHAT, admin, chat, families
from tests.support.rig import Rig, until


async def phases(rig):
    name = "pdproxy_ttft_phase_seconds_sum"
    return {phase: await rig.metric(name, phase=phase) for phase in ("waiting", "prefill", "handover")}


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_the_phases_add_up_and_a_slow_prefill_shows_as_prefill(engine):
    async with Rig(engine) as rig:
        rig.prefill.inject("delay", seconds=0.2, path=CHAT)
        await rig.post(CHAT, chat())
        await rig.report()
        seconds = await phases(rig)
        assert seconds["prefill"] >= 0.19
        assert sum(seconds.values()) == pytest.approx(await rig.metric("pdproxy_ttft_seconds_sum"))


async def test_a_slow_decode_shows_as_handover():
    async with Rig() as rig:
        rig.decode.inject("delay", seconds=0.2, path=CHAT)
        await rig.post(CHAT, chat())
        await rig.report()
        assert (await phases(rig))["handover"] >= 0.19


async def test_a_resume_adds_nothing_to_the_phases():
    async with Rig() as rig:
        rig.decode.inject("reset", after_tokens=3, path=CHAT)
        await rig.post(CHAT, chat())
        report = await rig.report()
        assert min(report.phases_s) >= 0
        assert sum(report.phases_s) == pytest.approx(report.ttft_s)
        assert await rig.metric("pdproxy_resumes_total") == await rig.metric("pdproxy_retries_total") == 1


async def test_tokens_are_counted_and_set_against_the_predictions():
    async with Rig() as rig:
        for _ in range(2):
            await rig.post(CHAT, chat())
            await rig.report()
        cold, warm = rig.reports
        assert cold.usage.cached == 0 < warm.usage.cached
        for name, expected in {
            "prompt_tokens": cold.usage.prompt * 2,
            "cached_tokens": warm.usage.cached,
            "output_tokens": 16,
        }.items():
            assert await rig.metric(f"pdproxy_{name}_total", pool="default", model="sim") == expected
        predicted, reported, gap = [
            await rig.metric(f"pdproxy_{name}_tokens_total", kind="cached")
            for name in ("predicted", "reported", "mispredicted")
        ]
        assert (predicted, reported) == (warm.expected_cached_tokens, warm.usage.cached)
        assert predicted > 0
        assert gap == abs(predicted - reported)
        assert await rig.metric("pdproxy_reported_tokens_total", kind="prompt") == cold.usage.prompt * 2


async def test_hits_that_sglang_loaded_from_host_memory_are_counted():
    async with Rig("sglang", sim={"kv_tokens": 32, "host_kv_tokens": 10_000}) as rig:
        for _ in range(2):
            await rig.post(CHAT, chat())
        cached = (await rig.report()).usage.cached
        assert await rig.metric("pdproxy_loaded_tokens_total", tier="host") == cached - 32 > 0


async def test_fallbacks_and_refusals_have_their_reasons():
    async with Rig() as rig:
        rig.prefill.inject("null_params")
        await rig.post(CHAT, chat())
        await rig.prefill.kill()
        await until(lambda: not rig.state_of(rig.prefill)["healthy"])
        await rig.post(CHAT, chat())
        await rig.post(CHAT, chat(max_tokens=10**9))
        await rig.report()
        assert await rig.metric("pdproxy_fallbacks_total", reason="no_handoff") == 1
        assert await rig.metric("pdproxy_fallbacks_total", reason="no_prefill") == 2
        assert await rig.metric("pdproxy_refusals_total", reason="engine_refused") == 1
        assert await rig.metric("pdproxy_refusals_total") == 1
        assert await rig.metric("pdproxy_saturation_ratio", role="prefill") == 1


async def test_clients_cannot_add_series():
    async def series_after(numbers):
        for number in numbers:
            await rig.post(CHAT, chat(model=f"model-{number}"), {"x-session-affinity": str(number)})
            await rig.get(f"/v1/models/{number}")
            await rig.get(f"/{number}")
        await rig.report()
        return sum(len(family.samples) for family in await families(rig))

    async with Rig(prefill_policy="round_robin") as rig:
        assert await series_after(range(2)) == await series_after(range(2, 12))


async def test_each_tenant_has_its_own_series_up_to_a_limit_and_loses_them_when_it_is_removed(monkeypatch):
    monkeypatch.setattr(metrics, "MAX_TENANTS", 2)
    tenants = {name: {"keys": [f"key-{name}"]} for name in "abcd"}
    async with Rig(tenants=tenants) as rig:
        for name in "aabcd":
            await rig.post(CHAT, chat(), {"x-api-key": f"key-{name}"})
        await rig.report()

        async def requests():
            (family,) = [each for each in await families(rig) if each.name == "pdproxy_tenant_requests"]
            return {sample.labels["tenant"]: sample.value for sample in family.samples}

        assert await requests() == {"a": 2, "b": 1, "(others)": 2}
        assert await rig.metric("pdproxy_tenant_tokens_total", tenant="a", kind="output") == 16
        assert await rig.metric("pdproxy_tenant_tokens_total") == sum(
            sum(each.charge[:3]) for each in rig.reports
        )
        assert await rig.metric("pdproxy_tenant_ttft_seconds_count", tenant="b") == 1
        kept = {name: rig.app.settings.tenants[name] for name in "bcd"}
        await rig.app.reload(rig.app.settings.model_copy(update={"tenants": kept}))
        await rig.post(CHAT, chat(), {"x-api-key": "key-d"})
        await rig.report()
        assert await requests() == {"b": 1, "d": 1, "(others)": 2}


async def test_saturation_rises_with_the_work_that_waits_for_prefill():
    async def waiting(count):
        before = rig.app.state()["open_requests"]
        requests.extend(rig.start(CHAT, chat(f"{before + n} " + "word " * 16000)) for n in range(count))
        await until(lambda: rig.app.state()["queued_requests"] == before + count - 1)
        return await rig.metric("pdproxy_saturation_ratio", role="prefill")

    requests = []
    async with Rig(slicing=False, ttft_target=100) as rig:
        assert await rig.metric("pdproxy_saturation_ratio") == 0
        held = rig.prefill.inject("hold", times=None, path=CHAT)
        few, many = await waiting(4), await waiting(12)
        # 20,000 tokens each, at the 50,000 tokens per target that routing assumes at first.
        assert few == pytest.approx(1.6, rel=0.3)
        assert many == pytest.approx(6.4, rel=0.3)
        assert rig.state_of(rig.prefill)["queued_requests"] == 15
        held.release.set()
        await asyncio.gather(*requests)
        await rig.idle()
        assert await rig.metric("pdproxy_saturation_ratio") == 0


async def test_requests_that_wait_for_kv_count_against_decode_and_not_prefill():
    async with Rig(sim={"kv_tokens": 3000}, lend_prefill="never") as rig:
        held = rig.decode.inject("hold", after_tokens=1, path=CHAT)
        requests = [rig.start(CHAT, chat("a" * 8000))]
        await held.reached.wait()
        assert await rig.metric("pdproxy_saturation_ratio", role="decode") == pytest.approx(2 / 3, rel=0.05)
        requests.append(rig.start(CHAT, chat("b" * 8000)))
        await until(lambda: rig.app.state()["queued_requests"] == 1)
        assert await rig.metric("pdproxy_saturation_ratio", role="decode") == pytest.approx(4 / 3, rel=0.05)
        assert await rig.metric("pdproxy_saturation_ratio", role="prefill") == 0
        held.release.set()
        await asyncio.gather(*requests)


async def test_errors_outlast_the_requests_after_them():
    async with Rig() as rig:
        await rig.post(CHAT, chat(max_tokens=10**9), {"x-request-id": "bad"})
        await rig.post(CHAT, chat("a secret prompt"))
        good = await rig.report()
        for _ in range(1000):
            for observe in rig.app.observers:
                observe(good)
        activity = await admin(rig, "/admin/activity")
        assert [row["request_id"] for row in activity["troubled"]] == ["bad"]
        assert {row["request_id"] for row in activity["requests"]} == {good.id}
        assert (len(activity["requests"]), activity["summary"]["requests"]) == (100, 1002)
        assert activity["summary"]["ttft_s"]["p90"] == pytest.approx(good.ttft_s, rel=0.021)
        assert "secret" not in str(activity)


def test_a_batch_fills_a_histogram_as_single_values_do():
    values = sorted([0, 0.005, 0.0051, 1, 1, 7, 1e9, *(random.Random(n).expovariate(1) for n in range(200))])
    batched, single = (BatchHistogram("seconds", "", registry=None) for _ in range(2))
    batched.observe_all(values)
    for value in values:
        single.observe(value)
    assert batched.collect()[0].samples == single.collect()[0].samples
