"""The headline is amber while users wait or something is missing, and says since when."""

import asyncio
from time import monotonic

import pytest

from tests.observe.traffic import CHAT, admin, chat
from tests.support.rig import Rig, until


async def headline(rig, text):
    async with asyncio.timeout(15):
        while (activity := await admin(rig, "/admin/activity"))["headline"]["text"] != text:
            await asyncio.sleep(0.05)
    return activity["headline"] | {"since_s": activity["since_s"]}


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("roles", [(1, 1, None, 0), (0, 0, None, 1)], ids=["split", "unsplit"])
async def test_requests_that_wait_turn_it_amber_although_none_has_ended(roles, stream):
    async with Rig("vllm", *roles, ttft_target=0.2, tpot_target=0.01) as rig:
        hold, began_at = rig.engines[0].inject("hold", times=None), monotonic()
        calls = [
            rig.start(CHAT, chat(f"{number} " * 500, stream=stream, stream_options=None))
            for number in range(6)
        ]
        await headline(rig, "Users wait too long")
        await asyncio.sleep(0.5)
        late = await headline(rig, "Users wait too long")
        assert late["level"] == "warn" and 0.5 <= late["since_s"] < monotonic() - began_at
        hold.release.set()
        await asyncio.gather(*calls)


async def test_a_long_answer_that_is_under_way_is_no_wait_and_its_tokens_count_as_they_flow():
    async with Rig(ttft_target=0.05, sim={"answer_tokens": 100}) as rig:
        hold = rig.decode.inject("hold", after_tokens=60, times=None)
        calls = [
            rig.start(CHAT, chat(max_tokens=100, stream=stream, stream_options=None))
            for stream in (True, False)
        ]
        await until(lambda: any(each.events.position for each in rig.app.clients.drain.open.values()))
        await asyncio.sleep(0.3)
        activity = await admin(rig, "/admin/activity")
        assert activity["headline"]["text"] == "Ready" and activity["summary"]["output_tokens_per_s"] > 0
        hold.release.set()
        await asyncio.gather(*calls)
        await rig.report()
        summary = (await admin(rig, "/admin/activity"))["summary"]
        assert summary["output_tokens_per_s"] / summary["requests_per_s"] == pytest.approx(100)


async def test_ended_requests_over_the_target_turn_it_amber_from_when_nobody_was_looking(monkeypatch):
    monkeypatch.setattr("pdproxy.observe.fleet_view._JUDGE_EVERY_S", 0.05)
    async with Rig(ttft_target=0.0001) as rig:
        await asyncio.gather(*(rig.post(CHAT, chat()) for _ in range(5)))
        await asyncio.sleep(1)
        assert (await headline(rig, "Users wait too long"))["since_s"] > 0.5


async def test_an_engine_that_is_replaced_at_a_drained_url_is_not_hidden_under_a_green_headline():
    async with Rig(decodes=2) as rig:
        await rig.app.pool_manager.edits.drain(rig.decode.url, True)
        await rig.decode.restart()
        await headline(rig, "An endpoint is drained")
        assert "--undo" in (await admin(rig, "/admin/activity"))["problems"][0]["text"]
        await rig.app.pool_manager.edits.drain(rig.decode.url, False)
        await headline(rig, "Ready")


async def test_a_search_finds_a_status_and_a_model_that_nobody_serves():
    async with Rig() as rig:
        for model in ("sim", "gpt-missing"):
            await rig.post(CHAT, chat(model=model), {"x-request-id": model[:3]})
        await rig.report()
        for text, found in (("gpt-missing", ["gpt"]), ("404", ["gpt"]), ("中" * 1000, [])):
            rows = (await admin(rig, f"/admin/requests?q={text}"))["requests"]
            assert [row["request_id"] for row in rows if text != "404" or row["status"] == 404] == found
