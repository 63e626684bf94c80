"""Rights and prices follow the model that really serves."""

import pytest

from pdproxy.tenants.settings import TenantSettings
from tests.billing.test_charges import Billed
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for
from tests.support.rig import Rig, until
from tests.tenants.test_auth import bearing, tenants

GENERATE = "/generate"
SIM = {"input": 1_000_000, "output": 0}


async def load_adapters(rig, *names):
    for engine in rig.engines:
        engine.adapters += names
    await until(lambda: set(names) <= rig.pool.models.keys() - rig.pool.lacking.keys())


async def test_a_waiting_request_goes_to_an_endpoint_that_has_loaded_its_adapter_meanwhile():
    async with Rig(probe_interval_s=0.01, outage_wait_s=5) as rig:
        rig.prefill.adapters.append("sql")
        await until(lambda: rig.pool.lacking.get("sql"))
        answer = rig.start(CHAT, body_for(CHAT, model="sql"))
        await until(lambda: rig.app.state()["queued_requests"])
        rig.decode.adapters.append("sql")
        assert (await answer).status == 200


def adapter_served(rig):
    """What the simulated SGLang made of the last request."""
    dialect, last = rig.decode.dialect, rig.decode.requests[-1]
    call = dialect.parse(
        {GENERATE: "generate", CHAT: "chat", COMPLETIONS: "completions"}[last.path], last.body
    )
    dialect.check(call)
    return call.adapter


@pytest.mark.parametrize(
    ("allowed", "model", "status"),
    [
        ("sim*", "sim", 200),
        ("sim*", "sim:acme-private", 404),
        ("sim*", "simple: acme-private ", 404),
        ("sim*", "sim:not-yet-listed", 404),
        ("*-mini", "x-mini", 404),
        ("*-mini", "sim-mini:acme-private", 404),
        ("*-mini", "alias-mini", 200),
        ("tuned", "tuned", 200),
        ("other:*", "other:acme-private", 404),
        ("acme-*", "sim", 404),
        ("acme-*", "acme-private", 200),
        ("acme-*", "sim:acme-private", 200),
        ("sim:acme-*", "sim:acme-private", 200),
    ],
)
async def test_a_pattern_grants_only_the_listed_models_that_it_matches(allowed, model, status):
    known, aliases = tenants(a={"models": [allowed]}), {"alias-mini": "sim", "tuned": "sim:acme-private"}
    async with Rig("sglang", tenants=known, aliases=aliases, probe_interval_s=0.01) as rig:
        await load_adapters(rig, "acme-private")
        assert (await rig.post(CHAT, body_for(CHAT, model=model), bearing("a"))).status == status
        assert bool(rig.prefill.requests) == (status == 200)


async def test_no_other_field_chooses_an_adapter_for_a_tenant_with_models():
    async with Rig(tenants=tenants(a={"models": ["sim"]})) as rig:
        for field in ({"lora_path": "x"}, {"lora_request": {"lora_name": "x"}}, {"lora": [{"id": 0}]}):
            assert (await rig.post(CHAT, body_for(CHAT, **field), bearing("a"))).status == 400


async def test_sglang_serves_the_adapter_that_is_billed(tmp_path):
    cases = [
        (CHAT, {"model": "dear"}, "dear"),
        (CHAT, {"model": "anything: dear"}, "dear"),
        (CHAT, {"lora_path": "dear"}, "dear"),
        (CHAT, {"model": "sim:plain", "lora_path": "dear"}, "plain"),
        (COMPLETIONS, {"model": "sim:", "lora_path": ["dear"]}, "dear"),
        (GENERATE, {"model": "dear"}, "dear"),
        (GENERATE, {"model": None, "lora_path": "dear"}, "dear"),
        (GENERATE, {"model": "sim:plain", "lora_path": "dear"}, "plain"),
        (CHAT, {"model": "unknown"}, ""),
    ]
    prices = {"sim": SIM, "dear": SIM | {"input": 5_000_000}}
    async with Billed(tmp_path, "sglang", prices=prices, probe_interval_s=0.01) as rig:
        await load_adapters(rig, "dear", "plain")
        for path, fields, adapter in cases:
            assert (await rig.post(path, body_for(path, **fields))).status == 200
            assert adapter_served(rig) == adapter
        for fields in ({"lora_path": ["dear", "plain"]}, {"model": "sim:" + " " * 70_000 + "dear"}):
            assert (await rig.post(COMPLETIONS, body_for(COMPLETIONS, **fields))).status == 400
    for (_, _, adapter), record in zip(cases, rig.records, strict=True):
        price = 5 if adapter == "dear" else 1
        assert (record["model"], float(record["cost"])) == (adapter or "sim", price * record["input_tokens"])


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
async def test_an_adapter_has_its_parents_price_before_that_of_all_other_models(tmp_path, path):
    prices = {"sim": SIM, "*": {"input": 0, "output": 0}}
    async with Billed(tmp_path, prices=prices, probe_interval_s=0.01) as rig:
        await load_adapters(rig, "sql")
        await rig.post(path, body_for(path, model="sql"))
    (record,) = rig.records
    assert (record["model"], float(record["cost"])) == ("sql", record["input_tokens"]) != ("sql", 0)


async def test_an_adapter_keeps_its_parents_price_if_it_is_unloaded_before_the_answer_ends(tmp_path):
    async with Billed(tmp_path, prices={"sim": SIM}, probe_interval_s=0.01) as rig:
        await load_adapters(rig, "sql")
        hold = rig.decode.inject("hold", after_tokens=2)
        answer = rig.start(CHAT, body_for(CHAT, model="sql"))
        await hold.reached.wait()
        for engine in rig.engines:
            engine.adapters.clear()
        await until(lambda: "sql" not in rig.pool.models)
        hold.release.set()
        await answer
    (record,) = rig.records
    assert (record["model"], record["cost"]) == ("sql", str(record["input_tokens"]))


def test_tenants_that_may_use_only_a_models_adapters_are_kept_apart_on_its_engines():
    settings = TenantSettings(tenants=tenants(a={"models": ["sim:*"]}, b={"models": ["sim:sql"]}))
    assert (settings.kept_apart(["sim"]), settings.kept_apart(["other"])) == (["a", "b"], [])
