"""Nothing that one tenant sends changes what another gets."""

import asyncio
import json

import pytest

from pdproxy import config
from pdproxy.apis import APIS
from pdproxy.apis.body import Body
from pdproxy.flow import history, retry
from pdproxy.routing.prompts import Estimator
from pdproxy.tenants.isolation import isolating_edits
from tests.sim.legs import CHAT, MESSAGES, body_for
from tests.support.rig import Rig, until
from tests.tenants.test_auth import ENDPOINTS, LONG, SHARING, bearing, tenants

A, B = bearing("a"), bearing("b")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_by_default_a_right_guess_at_anothers_prompt_is_not_confirmed(engine):
    async with Rig(engine, tenants=tenants(a={}, b={}), api_keys=["plain"]) as rig:
        for key in ("a", "b", "plain", "a", "b", "plain"):
            await rig.post(CHAT, body_for(CHAT, LONG), bearing(key))
    assert [bool(report.usage.cached) for report in rig.reports] == [False] * 3 + [True] * 3


async def test_a_single_tenant_needs_no_salt():
    async with Rig(tenants=tenants(a={})) as rig:
        await rig.post(CHAT, body_for(CHAT), A)
        assert "cache_salt" not in rig.prefill.requests[0].body


def test_an_engine_that_cannot_isolate_is_refused_at_start_unless_no_two_caches_meet_there():
    pool = ENDPOINTS | {"engine": "llamacpp"}
    with pytest.raises(config.ConfigError, match="cannot keep the cached prompts of a and b apart"):
        config.load(pool | {"tenants": tenants(a={}, b={})}, None)
    config.load(pool | {"tenants": tenants(a=SHARING, b=SHARING)}, None)
    pools = {
        name: {"engine": "llamacpp", "models": [name], "prefill": [f"{name}:1"], "decode": [f"{name}:2"]}
        for name in "xy"
    }
    apart = {"pools": pools, "tenants": tenants(a={"models": ["x", "also-y"]}, b={"models": ["y"]})}
    config.load(apart, None)
    with pytest.raises(config.ConfigError, match="cannot keep"):
        config.load(apart | {"aliases": {"also-y": "y"}}, None)


@pytest.mark.parametrize(("terms", "status"), [({}, 500), (SHARING, 200)])
async def test_an_unsplit_engine_that_turns_out_not_to_isolate_serves_only_tenants_that_share(terms, status):
    async with Rig("llamacpp", 0, 0, wholes=1, tenants=tenants(a=terms, b=terms)) as rig:
        for model in ("sim", "any name"):
            assert (await rig.post(CHAT, body_for(CHAT, model=model), A)).status == status


@pytest.mark.parametrize(
    ("maker", "settings", "status"),
    [("vllm", {}, 200), ("acme", {}, 500), ("acme", {"trust_cache_salt": True}, 200)],
)
async def test_an_unknown_engine_is_not_taken_to_honour_the_salt(maker, settings, status):
    async with Rig("vllm", 0, 0, wholes=2, tenants=tenants(a={}, b={}), **settings) as rig:
        rig.pool.endpoints[rig.engines[0].url].models["sim"]["owned_by"] = maker
        assert (await rig.post(CHAT, body_for(CHAT), A)).status == status


@pytest.mark.parametrize("key", ['"uuid"', r'"\u0075u\u0069d" '])
def test_a_media_id_is_its_tenants_own_and_text_about_one_is_left_alone(key):
    parts = '{"type":"image_url",%s: "logo"},{"type":"text","text":"{\\"uuid\\": \\"x\\"}"}' % key  # noqa: UP031
    body = Body.parse(b'{"messages":[{"role":"user","content":[%b]}]}' % parts.encode())

    def sent(tenant, path=CHAT):
        edited = body.edited(isolating_edits((True, tenant), APIS[path], body))
        return json.loads(edited.encode())["messages"][0]["content"]

    assert sent("a") == sent("a")
    assert len({sent("a")[0]["uuid"], sent("b")[0]["uuid"], "logo"}) == 3
    assert sent("a")[1]["text"] == '{"uuid": "x"}'
    assert sent("a", MESSAGES)[0]["uuid"] == "logo"


@pytest.mark.parametrize("how", ["truncated", "padded"])
async def test_prompts_that_count_for_little_do_not_stretch_anothers_token_limit(how):
    body = json.dumps(body_for(CHAT, "word " * 5000)).replace("[{", "[" + " " * 150_000 + "{").encode()
    if how == "truncated":
        body = body_for(CHAT, "word " * 200_000, truncate_prompt_tokens=1000)
    async with Rig(tenants=tenants(a={}, b={"tokens_per_minute": 20_000})) as rig:
        for _ in range(3):
            assert (await rig.post(CHAT, body, A)).status == 200
        hold = rig.prefill.inject("hold", times=None)
        burst = [rig.start(CHAT, body_for(CHAT, f"{n} " + "word " * 6400), B) for n in range(10)]
        await until(lambda: rig.app.state()["open_requests"] + sum(each.done() for each in burst) == 10)
        await until(lambda: sum(each.done() for each in burst) >= 7, timeout_s=3)
        hold.release.set()
        assert [each.status for each in await asyncio.gather(*burst)].count(200) == 3


@pytest.mark.parametrize(("roles", "stream"), [((1, 1), False), ((0, 0), False), ((0, 0), True)])
async def test_a_prompt_that_only_looks_long_does_not_make_a_sound_engine_seem_hung(roles, stream):
    sim = {"speed": 1, "prefill_tokens_per_s": 8000, "max_model_len": 10**6}
    settings = {"tenants": tenants(a={}, b={}), "disaggregate": "always", "slicing": False}
    async with Rig("vllm", *roles, sim, wholes=0 if roles[0] else 1, **settings) as rig:
        for number in range(4):
            raw = json.dumps(body_for(CHAT, f"{number} " + "word " * 300, 1, stream=stream))
            assert (
                await rig.post(CHAT, raw.replace("}]", "}" + " " * 2_000_000 + "]").encode(), A)
            ).status == 200
        endpoint = rig.pool.endpoints[rig.engines[0].url]
        assert rig.pool.hangs.longest_prefill_s(endpoint, 100_000) > 100_000 / 8000


async def test_a_tenant_cannot_talk_down_the_time_that_its_own_prompts_are_allowed():
    async with Rig(tenants=tenants(a={}, b={}), disaggregate="always") as rig:
        raw = json.dumps(body_for(CHAT, "word " * 5000)).replace("[{", "[" + " " * 150_000 + "{")
        await rig.post(CHAT, raw.encode(), A)
        hold = rig.prefill.inject("hold")
        dense = rig.start(CHAT, body_for(CHAT, "other " * 8000), A)
        await hold.reached.wait()
        (call,) = rig.pool.endpoints[rig.prefill.url].progress.calls
        hold.release.set()
        counted = (await dense).json["usage"]["prompt_tokens"]
        assert (await rig.report()).prompt.tokens < counted / 4 and call.uncached_tokens >= counted


@pytest.mark.parametrize("known", [tenants(a={}, b={}), {}], ids=["tenants", "no tenants"])
async def test_bad_requests_do_not_spend_the_retries_that_others_need(monkeypatch, known):
    monkeypatch.setattr(retry, "_BUDGET_LIMIT", 5.0)
    async with Rig("vllm", 1, 2, tenants=known, disaggregate="always") as rig:
        for _ in range(4):
            refused = await asyncio.gather(*(rig.post(CHAT, body_for(CHAT, top_p=5), A) for _ in range(20)))
            assert {each.status for each in refused} == {400}
            rig.prefill.inject("refuse", status=500)  # It has no peer, so the retry needs the budget.
            assert (await rig.post(CHAT, body_for(CHAT), B)).status == 200


def test_a_flood_does_not_push_out_anothers_prompt_lengths(monkeypatch):
    monkeypatch.setattr(history, "MAX_PROMPTS", 10)
    known, prompts = history.PromptHistory(), [Estimator().read("m", b"", b"%d" % n * 999) for n in range(99)]
    known.note(prompts[0], 123, 0, "b")
    for prompt in prompts[1:]:
        known.note(prompt, 5, 0, "a")
    assert [known.expected_hit(prompts[n], 1).tokens for n in (0, 1, 98)] == [123, 0, 5]


def with_image(size_bytes):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * size_bytes}}
    return body_for(CHAT, [image])


@pytest.mark.parametrize(
    ("low", "high", "where"),
    [(-10, 10, "queued"), (0, 0, "queued"), (-10, 10, "running"), (0, 0, "running")],
)
async def test_when_memory_is_full_the_tenant_that_filled_it_gives_way(low, high, where):
    known = tenants(a={"priority": low}, b={"priority": high})
    async with Rig(tenants=known, max_buffered_bytes=1_000_000, outage_wait_s=30) as rig:
        hold = rig.decode.inject("hold", times=None)
        if where == "queued":
            await rig.decode.kill()
            await until(lambda: not rig.state_of(rig.decode)["healthy"])
        flood = [rig.start(CHAT, with_image(100_000), A) for _ in range(12)]
        await until(lambda: sum(each.done() for each in flood) == 3)
        await until(lambda: (rig.app.state()["queued_requests"] or len(rig.decode.requests)) == 9)
        other = rig.start(CHAT, with_image(250_000), B)
        await until(lambda: other.done() or sum(each.done() for each in flood) == 5)
        assert (await rig.post(CHAT, with_image(100_000), A)).json["error"]["code"] == "memory_full"
        assert rig.app.state()["buffered_bytes"] <= 1_000_000
        hold.release.set()
        if where == "queued":
            await rig.decode.restart()
        assert (await other).status == 200
        assert sorted(each.status for each in await asyncio.gather(*flood)) == [200] * 7 + [503] * 5
