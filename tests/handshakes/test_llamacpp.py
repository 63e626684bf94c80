"""Slots as bookings, and the files that pass between them."""

import asyncio

import pytest

from pdproxy.app import App
from pdproxy.settings import Settings
from tests.handshakes.rigs import counts, generations, request, rig_for, right_text
from tests.sim.legs import CHAT, MESSAGES
from tests.support.redis import RedisServer
from tests.support.rig import until


def slots_in_use(rig):
    ledger = next(iter(rig.app.pools.flows.values())).dispatcher.ledger
    return [booking.endpoint for booking in ledger.bookings.values() if "#slot" in booking.endpoint]


async def test_two_replicas_never_share_a_slot_and_the_files_stay_few(tmp_path):
    with RedisServer() as redis:
        # With a long wait, a slow machine cannot make a replica go ahead alone.
        shared = {"redis_url": redis.url, "redis_wait_s": 5}
        async with rig_for("llamacpp", tmp_path, sim={"slots": 2}, **shared) as rig:
            endpoints = {"prefill": [rig.prefill.url], "decode": [rig.decode.url]}
            async with App(Settings(engine="llamacpp", **endpoints, **rig.settings)) as other:
                await until(lambda: other.clients.ready)
                urls = [rig.url, f"http://127.0.0.1:{other.port}"]

                async def ask(number):
                    body = request(CHAT, f"topic {number}")
                    async with rig.http.post(urls[number % 2] + CHAT, json=body) as response:
                        text = (await response.json())["choices"][0]["message"]["content"]
                    assert text == right_text(rig, CHAT, body)

                await asyncio.gather(*map(ask, range(24)))
        # Another's prompt in its slot, or in its file, would make decode compute more than the last token.
        assert rig.decode.counters["computed_tokens"] == 24
        assert len(list(tmp_path.iterdir())) == 2


async def test_sessions_in_turn_each_come_back_to_their_slot(tmp_path):
    async with rig_for("llamacpp", tmp_path, sim={"slots": 3}) as rig:
        for turn in range(2):
            for topic in ("ash", "birch", "cedar")[:: -1 if turn else 1]:
                prompt, cached, _ = counts(CHAT, await rig.post(CHAT, request(CHAT, topic)))
                assert (cached == prompt - 1) == bool(turn)


async def test_a_request_waits_for_a_slot_and_then_gives_up(tmp_path):
    async with rig_for("llamacpp", tmp_path, sim={"slots": 1}, max_wait_s=0.05) as rig:
        hold = rig.decode.inject("hold", after_tokens=1)
        first = rig.start(MESSAGES, request(MESSAGES))
        await hold.reached.wait()
        refused = await rig.post(CHAT, request(CHAT))
        assert (refused.status, refused.json["error"]["code"]) == (503, "wait_too_long")
        second = rig.start(CHAT, request(CHAT))
        await until(lambda: len(rig.prefill.requests) == 2)
        hold.release.set()
        assert [answer.status for answer in await asyncio.gather(first, second)] == [200, 200]


async def test_a_hang_up_while_the_kv_moves_frees_the_slots(tmp_path):
    async with rig_for("llamacpp", tmp_path, sim={"slots": 1}) as rig:
        for engine, held in ((rig.prefill, 2), (rig.decode, 1)):
            stall = engine.inject("stall", path="/slots/0")
            client = rig.start(CHAT, request(CHAT))
            await stall.reached.wait()
            assert len(slots_in_use(rig)) == held
            client.cancel()
            await rig.idle()
            assert not slots_in_use(rig)


@pytest.mark.parametrize("mistake", ["no folder", "another folder", "another's file"])
async def test_a_failed_handover_costs_decode_a_prefill_and_is_reported(mistake, tmp_path):
    async with rig_for("llamacpp", tmp_path, sim={"slots": 1}) as rig:
        if mistake == "another's file":
            rig.decode.inject("refuse", path="/slots/0", status=200, body={"n_restored": 1, "n_read": 4})
        else:
            rig.prefill.settings.shared_dir = "" if mistake == "no folder" else str(tmp_path / "other")
            (tmp_path / "other").mkdir()
        body = request(CHAT)
        assert (await rig.post(CHAT, body)).text == right_text(rig, CHAT, body)
        report = await rig.report()
        assert (report.mode, report.anomalies, report.retries) == ("fallback", ["no_handoff"], [])
        distrusted = generations(rig.decode)[0].body.get("cache_prompt") is False
        assert distrusted == (mistake == "another's file")


async def test_the_engines_own_limit_does_not_make_prefill_write_the_answer(tmp_path):
    async with rig_for("llamacpp", tmp_path) as rig:
        assert counts(CHAT, await rig.post(CHAT, request(CHAT, n_predict=9)))[2] == 9
        assert rig.prefill.counters["output_tokens"] == 1
