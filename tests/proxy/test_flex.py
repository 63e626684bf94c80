"""The flex tier, as clients, bills and dashboards see it."""

import asyncio
import json
from decimal import Decimal

import pytest

from pdsim.engine import expected_text
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for
from tests.support.rig import Rig, until

TENANTS = {"night": {"keys": ["night"], "flex": True, "priority": 1000}, "day": {"keys": ["day"]}}
MESSAGE = [{"role": "user", "content": "Name a river."}]


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
async def test_the_sdk_reads_the_tier_in_every_kind_of_answer(engine):
    async with Rig(engine) as rig:
        chat = rig.openai().chat.completions.create
        asked = {"model": "sim", "messages": MESSAGE, "max_tokens": 6}
        assert (await chat(**asked, service_tier="flex")).service_tier == "flex"
        chunks = [chunk async for chunk in await chat(**asked, service_tier="flex", stream=True)]
        assert {chunk.service_tier for chunk in chunks} == {"flex"}
        assert "".join(each.choices[0].delta.content or "" for each in chunks) == expected_text(CHAT, asked)
        assert (await chat(**asked)).service_tier is None
        assert not any("service_tier" in leg.body for each in rig.engines for leg in each.requests)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_a_response_names_its_tier_also_when_it_is_stored(engine):
    async with Rig(engine, store_responses=True) as rig:
        responses = rig.openai().responses
        asked = {"model": "sim", "input": "Name a river.", "max_output_tokens": 6, "service_tier": "flex"}
        whole = await responses.create(**asked)
        events = [event async for event in await responses.create(**asked, stream=True)]
        stored = await responses.retrieve(whole.id)
        assert {each.service_tier for each in (whole, stored, events[0].response, events[-1].response)} == {
            "flex"
        }


async def test_the_choices_of_a_fan_out_and_a_resumed_stream_stay_flex():
    async with Rig("sglang", decodes=2) as rig:
        answer = await rig.post(CHAT, body_for(CHAT, n=2, service_tier="flex"))
        assert answer.json["service_tier"] == "flex"
        for each in rig.decodes:
            each.inject("reset", after_tokens=3)
        body = body_for(CHAT, tokens=12, stream=True, temperature=0, service_tier="flex")
        answer = await rig.post(CHAT, body)
        assert answer.text == expected_text(CHAT, body) and (await rig.report()).resumes
        assert {event["service_tier"] for event in answer.events} == {"flex"}


async def test_a_flex_tenant_cannot_ask_for_more():
    async with Rig(tenants=TENANTS) as rig:
        night = {"x-api-key": "night"}
        answer = await rig.post(COMPLETIONS, body_for(COMPLETIONS, service_tier="priority"), night)
        assert answer.json["service_tier"] == "flex"
        assert (await rig.post(MESSAGES, body_for(MESSAGES), night)).json["usage"]["service_tier"] == "flex"
        assert (await rig.post("/tokenize", {"prompt": "Hello"}, night)).status == 200
        await rig.post(CHAT, body_for(CHAT), {"x-api-key": "day"})
        await rig.report()
        assert [report.flex for report in rig.reports] == [True, True, False, False]


@pytest.mark.parametrize(("flex_price", "cost"), [({"input": 0, "output": 1}, 6), (None, 24)])
async def test_it_has_a_price_of_its_own(tmp_path, flex_price, cost):
    file, prices = tmp_path / "usage.jsonl", {"*": {"input": 0, "output": 4, "flex": flex_price}}
    async with Rig(prices=prices, usage_file=file) as rig:
        await rig.post(RESPONSES, body_for(RESPONSES, service_tier="flex"))
        await rig.post(RESPONSES, body_for(RESPONSES, service_tier="auto"))
        async with rig.http.get(rig.admin_url + "/admin/usage") as response:
            (row,) = (await response.json())["totals"]
    bills = [(each["service_tier"], Decimal(each["cost"]) * 10**6) for each in map(json.loads, file.open())]
    assert bills == [("flex", cost), ("default", 24)]
    assert (row["requests"], row["flex_requests"], Decimal(row["flex_cost"]) * 10**6) == (2, 1, cost)


@pytest.mark.parametrize("stream", [False, True])
async def test_it_outwaits_every_limit_goes_last_and_shows_in_no_latency(stream):
    limits, sizes = {"max_wait_s": 0.3, "request_timeout_s": 0.5}, {"kv_tokens": 1000, "host_kv_tokens": 9000}
    async with Rig(tenants=TENANTS, sim=sizes, disaggregate="always", **limits) as rig:

        def start(key, word, words, **more):
            return rig.start(CHAT, body_for(CHAT, f"{word} " * words, **more), {"x-api-key": key})

        hold = rig.decode.inject("hold", after_tokens=1)
        first = start("day", "first", 500, stream=True)
        await hold.reached.wait()
        flex = start("night", "night", 300, stream=stream)
        await asyncio.sleep(0.6)
        later = start("day", "later", 500, stream=True)
        await until(lambda: rig.app.state()["queued_requests"] == 1)
        hold.release.set()
        assert [answer.status for answer in await asyncio.gather(first, flex, later)] == [200] * 3
        assert [report.flex for report in [*rig.reports[:2], await rig.report()]] == [False, False, True]
        assert await rig.metric("pdproxy_ttft_seconds_count") == 2
        assert await rig.metric("pdproxy_tenant_ttft_seconds_count", tenant="night") == 0
        assert await rig.metric("pdproxy_flex_requests_total", outcome="ok") == 1
        assert await rig.metric("pdproxy_flex_tokens_total", kind="output") == 6


async def test_it_gives_way_in_a_full_queue():
    async with Rig(sim={"kv_tokens": 1000}, max_queued_requests=1, disaggregate="always") as rig:
        hold = rig.decode.inject("hold", after_tokens=1)
        first = rig.start(CHAT, body_for(CHAT, "first " * 500))
        await hold.reached.wait()
        flex = rig.start(CHAT, body_for(CHAT, "night " * 300, service_tier="flex"))
        await until(lambda: len(rig.app.clients.drain.open) == 2)
        later = rig.start(CHAT, body_for(CHAT, "later " * 500))
        assert (await flex).status == 429
        hold.release.set()
        assert [answer.status for answer in await asyncio.gather(first, later)] == [200, 200]


async def test_a_shutdown_sends_it_away_while_it_waits_and_lets_it_finish_once_it_runs():
    sizes = {"kv_tokens": 1000, "host_kv_tokens": 9000}
    async with Rig(sim=sizes, disaggregate="always") as rig:
        hold = rig.decode.inject("hold", after_tokens=1)
        running = rig.start(CHAT, body_for(CHAT, "first " * 500, service_tier="flex"))
        await hold.reached.wait()
        ordinary = rig.start(CHAT, body_for(CHAT, "later " * 500))
        waiting = rig.start(CHAT, body_for(CHAT, "night " * 300, service_tier="flex"))
        await until(lambda: len(rig.app.clients.drain.open) == 3)
        draining = asyncio.create_task(rig.app.clients.drain.run(20, asyncio.Event()))
        assert (await waiting).json["error"]["code"] == "shutting_down"
        hold.release.set()
        assert [answer.status for answer in await asyncio.gather(running, ordinary)] == [200, 200]
        await draining


async def test_it_never_colours_the_headline_by_giving_way():
    async with Rig(sim={"kv_tokens": 1000}, max_queued_requests=1, disaggregate="always") as rig:
        hold = rig.decode.inject("hold", after_tokens=1)
        first = rig.start(CHAT, body_for(CHAT, "first " * 500))
        await hold.reached.wait()
        flex = [rig.start(CHAT, body_for(CHAT, "night " * 300, service_tier="flex")) for _ in range(7)]
        await until(lambda: len(rig.reports) == 6)
        draining = asyncio.create_task(rig.app.clients.drain.run(20, asyncio.Event()))
        assert sorted(each.status for each in await asyncio.gather(*flex)) == [429] * 6 + [503]
        hold.release.set()
        await asyncio.gather(first, draining)
        async with rig.http.get(rig.admin_url + "/admin/activity") as response:
            problems = (await response.json())["problems"]
        assert [each["text"].partition(":")[0] for each in problems] == ["Not ready for requests"]


async def test_it_evicts_no_conversation_from_a_full_host_tier():
    sizes = {"kv_tokens": 4000, "host_kv_tokens": 8000}
    async with Rig(sim=sizes, cache_tokens=5500, disaggregate="always", slicing=False) as rig:
        live = [body_for(CHAT, f"live {number} " * 1000) for number in range(3)]
        for body in (*live * 4, *(body_for(CHAT, f"job {n} " * 1000, service_tier="flex") for n in range(6))):
            assert (await rig.post(CHAT, body)).status == 200
        for body in live:
            await rig.post(CHAT, body)
            usage = (await rig.report()).usage
            assert usage.cached > 0.9 * usage.prompt
