"""A tenant's terms, through the proxy."""

import hashlib
from pathlib import Path

import openai
import pytest

from pdproxy import config
from pdproxy.app import App
from pdproxy.tenants.settings import Tenant
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for
from tests.support.rig import Rig

LONG = "A prompt of several blocks. " * 40
SHARING = {"cache_salt": False}
ENDPOINTS = {"prefill": ["http://127.0.0.1:1"], "decode": ["http://127.0.0.1:2"]}


def bearing(key):
    return {"Authorization": f"Bearer {key}"}


def tenants(**terms):
    """Each tenant's key is its name."""
    return {name: {"keys": [name], **own} for name, own in terms.items()}


async def test_a_key_names_its_tenant():
    digest = "SHA256:" + hashlib.sha256(b"hidden").hexdigest().upper()
    known = {"a": {"keys": ["first", "second"]}, "b": {"keys": digest}}
    async with Rig(tenants=known, api_keys=["plain"]) as rig:
        for headers, tenant in (
            (bearing("first"), "a"),
            ({"x-api-key": "second"}, "a"),
            (bearing("hidden"), "b"),
            (bearing("plain"), ""),
        ):
            assert (await rig.post(CHAT, body_for(CHAT), headers)).status == 200
            assert (await rig.report()).tenant == tenant
        for headers in (None, bearing("third"), bearing(digest)):
            assert (await rig.post(CHAT, body_for(CHAT), headers)).status == 401


async def test_a_tenant_sees_and_uses_only_its_models():
    async with Rig(tenants=tenants(a={"models": ["s*"]}, b={"models": ["other"]})) as rig:
        assert [m["id"] for m in (await rig.get("/v1/models", bearing("a"))).json["data"]] == ["sim"]
        assert (await rig.get("/v1/models", bearing("b"))).json["data"] == []
        assert (await rig.get("/v1/models/sim", bearing("b"))).status == 404
        for body in (body_for(CHAT), body_for(CHAT, model=None), body_for(CHAT, model="")):
            assert (await rig.post(CHAT, body, bearing("b"))).status == 404
            assert (await rig.post("/tokenize", body, bearing("b"))).status == 404
        assert (await rig.post(CHAT, body_for(CHAT, lora_path="theirs"), bearing("a"))).status == 400
        assert not rig.prefill.requests
        assert (await rig.post(CHAT, body_for(CHAT), bearing("a"))).status == 200


async def test_routing_gets_the_tenants_terms_and_the_engine_not_the_clients_priority():
    async with Rig(tenants=tenants(a={"priority": 3, "share": 2})) as rig:
        scheduler, jobs = next(iter(rig.app.pools.flows.values())).dispatcher.scheduler, []
        submit = scheduler.submit
        scheduler.submit = lambda job, *rest: (jobs.append(job), submit(job, *rest))
        await rig.post(CHAT, body_for(CHAT, priority=-100), bearing("a"))
        assert (jobs[0].tenant, jobs[0].priority, jobs[0].share) == ("a", 3, 2)
        assert "priority" not in rig.prefill.requests[0].body


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, MESSAGES])
async def test_a_salt_keeps_a_cache_to_its_tenant(path):
    async with Rig(tenants=tenants(a={"cache_salt": "pepper"}, b=SHARING, c=SHARING)) as rig:

        async def hits(tenant, **more):
            await rig.post(path, body_for(path, LONG, **more), bearing(tenant))
            return bool((await rig.report()).usage.cached)

        assert [await hits("a"), await hits("a")] == [False, True]
        sent = rig.prefill.requests[0].body["cache_salt"]
        assert sent == rig.decode.requests[0].body["cache_salt"]
        assert [await hits("b", cache_salt=salt) for salt in ("pepper", sent)] == [False, False]
        assert [await hits("b"), await hits("c")] == [False, True]
        assert not await hits("a", cache_salt="one of its own users")


async def test_true_is_a_salt_of_its_own():
    salts = {"a": True, "b": "True", "c": "team", "d": "team", "e": "no", "f": False}
    async with Rig(tenants=tenants(**{name: {"cache_salt": salt} for name, salt in salts.items()})) as rig:
        for name in salts:
            await rig.post(CHAT, body_for(CHAT, LONG), bearing(name))
    assert [report.tenant for report in rig.reports if report.usage.cached] == ["d", "f"]


async def test_the_request_rate_refuses_with_a_time_to_wait():
    async with Rig(tenants=tenants(none={"requests_per_minute": 3}, b={"requests_per_minute": 3})) as rig:
        client = rig.openai()
        for _ in range(3):
            await client.chat.completions.create(**body_for(CHAT))
        with pytest.raises(openai.RateLimitError, match="3 requests a minute") as refusal:
            await client.chat.completions.create(**body_for(CHAT))
        assert refusal.value.code == "request_rate"
        assert 1 <= int(refusal.value.response.headers["Retry-After"]) <= 20
        assert (await rig.post(CHAT, body_for(CHAT), bearing("b"))).status == 200


async def test_the_token_rate_counts_a_prompt_at_once_and_output_at_the_end():
    async with Rig(tenants=tenants(a={"tokens_per_minute": 100}, b={"tokens_per_minute": 30})) as rig:
        hold = rig.prefill.inject("hold")
        large = rig.start(CHAT, body_for(CHAT, LONG), bearing("a"))
        await hold.reached.wait()
        assert (await rig.post(CHAT, body_for(CHAT), bearing("a"))).json["error"]["code"] == "token_rate"
        hold.release.set()
        assert (await large).status == 200

        await rig.post(CHAT, body_for(CHAT, "Hi", tokens=60, stream=True), bearing("b"))
        assert (await rig.report()).usage.output == 60
        assert (await rig.post(CHAT, body_for(CHAT), bearing("b"))).status == 429


async def test_a_failed_request_gets_its_tokens_back():
    async with Rig(tenants=tenants(a={"tokens_per_minute": 100})) as rig:
        rig.prefill.inject("refuse", status=400)
        assert (await rig.post(CHAT, body_for(CHAT, LONG), bearing("a"))).status == 400
        assert (await rig.post(CHAT, body_for(CHAT), bearing("a"))).status == 200


async def test_a_reload_changes_keys_and_rates_and_never_opens_the_door():
    async with Rig(tenants=tenants(a={})) as rig:

        async def statuses(new_tenants, *keys):
            known = {name: Tenant(**terms) for name, terms in new_tenants.items()}
            await rig.app.reload(rig.app.settings.model_copy(update={"tenants": known}))
            return [(await rig.post(CHAT, body_for(CHAT), bearing(key))).status for key in keys]

        assert await statuses(tenants(b={"tokens_per_minute": 1}), *"abb") == [401, 200, 429]
        assert await statuses(tenants(b={"tokens_per_minute": 1000}), "b") == [200]
        assert await statuses({}, "b", "") == [401, 401]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (
            {"tenants": {"a": {"keys": "secret"}, "b": {"keys": "secret"}}},
            "tenants.a.keys and tenants.b.keys",
        ),
        ({"tenants": {"a": {"keys": "secret"}}, "api_keys": "secret"}, "the same key"),
        ({"tenants": {"a": {"keys": "sha256:secret"}}}, "64 hex digits"),
        ({"admin_token": "sha256:secret"}, "64 hex digits"),
        ({"tenants": {"a": {"keys": []}}}, "at least 1"),
        ({"tenants": {"a\n": {"keys": "secret"}}}, "printable"),
        ({"tenants": {"a": {"keys": "secret", "token_per_minute": 1}}}, "tokens_per_minute"),
    ],
)
def test_a_mistake_is_named_without_the_key(settings, complaint):
    with pytest.raises(config.ConfigError, match=complaint) as error:
        config.load(ENDPOINTS | settings, None)
    assert "secret" not in str(error.value)


def test_the_example_loads(monkeypatch):
    for name in ("PRODUCT_KEY", "ACME_KEY", "TRIAL_KEY"):
        monkeypatch.setenv(name, name.lower())
    settings = config.load(ENDPOINTS, Path(__file__).parents[2] / "config/tenants.yaml")
    assert settings.tenants["trial"].requests_per_minute == 60
    assert str(settings.prices["*"].cached_input) == "0.02"


async def test_the_record_tells_a_tenants_keys_apart():
    async with Rig(tenants={"acme": {"keys": ["old", "new"]}}) as rig:
        for key in ("old", "new"):
            await rig.post(CHAT, body_for(CHAT), {"x-api-key": key})
        await rig.report()
    assert [(each.tenant, each.key_id) for each in rig.reports] == [
        ("acme", "cba06b57"),
        ("acme", "11507a0e"),
    ]


async def test_a_proxy_that_requires_keys_does_not_start_without_any():
    settings = ENDPOINTS | {"require_keys": True, "start_empty": True, "prefill": [], "decode": []}
    with pytest.raises(config.ConfigError, match="there are no keys"):
        App(config.load(settings, None))
    async with Rig(require_keys=True, api_keys=["key"]) as rig:
        assert (await rig.post(CHAT, body_for(CHAT), bearing("key"))).status == 200
