"""The figures that replicas add up, and the headline that is made from them."""

import asyncio
import random

import pytest

from pdproxy.apis.usage import Usage
from pdproxy.flow.record import AccessRecord
from pdproxy.observe.tally import Tally, total, total_of_pools
from pdproxy.observe.timeline import Timeline
from tests.handshakes.test_slices import long_request, slicing
from tests.observe.traffic import CHAT, admin, chat, once, read


def record(ttft_s=0.1, usage=(100, 50, None, 10), **fields):
    times = {"first_token_at": 1 + ttft_s, "ended_at": 2 + ttft_s}
    made = AccessRecord("id", CHAT, 1.0, usage=Usage(*usage), found_tokens=usage[1], **times | fields)
    made.work_out_times()
    return made


@pytest.mark.parametrize("seed", range(5))
def test_percentiles_of_unequal_replicas_are_within_2_percent_of_the_true_ones(seed):
    rng, tallies, every = random.Random(seed), [], []
    for _ in range(rng.randint(1, 6)):
        tallies.append(Tally())
        middle = rng.uniform(-4, 3)
        for _ in range(rng.randint(1, 400)):
            every.append(rng.lognormvariate(middle, 1))
            tallies[-1].count(record(every[-1]))
    every.sort()
    true = {f"p{share}": every[len(every) * share // 100] for share in (50, 90, 99)}
    assert total(tallies).describe()["ttft_s"] == pytest.approx(true, rel=0.021)


def test_what_no_engine_reported_is_unknown_and_does_not_dilute_the_rest():
    tally = Tally()
    tally.count(record(usage=(1000, None, None, None)))
    assert tally.hit_ratio is None
    tally.count(record(usage=(100, 91, None, 7)))
    assert (tally.hit_ratio, tally.output_tokens, tally.with_cached) == (0.91, 7, 1)


def test_a_missing_cached_count_is_zero_only_in_a_pool_that_reports_others():
    omits_zero, never_reports = Tally(), Tally()
    for tally, cached in ((omits_zero, None), (omits_zero, 80), (never_reports, None)):
        tally.count(record(usage=(100, cached, None, 1)))
    assert total_of_pools([never_reports]).hit_ratio is None
    assert total_of_pools([omits_zero, never_reports]).hit_ratio == 0.4


def test_the_timeline_has_ten_minutes_and_sums_up_five():
    now, timeline = 1_000_000.0, Timeline()
    for second in range(1, 901):
        now += 1
        timeline.add(now, {"pool": Tally(1)})
        if second == 200:
            assert timeline.describe(now, second)["summary"]["requests"] == 200
    timeline.add(now - 700, {"pool": Tally(1)})
    seen = timeline.describe(now, 900)
    assert 300 <= seen["summary"]["requests"] <= 305
    assert seen["history"]["requests_per_s"] == [1] * 120


def test_the_latest_failures_of_a_quiet_fleet_count_until_a_later_success_or_for_5_minutes():
    timeline, failed, served = Timeline(), Tally(1, failures={"engine_failed": 1}), Tally(1)
    timeline.add(500, {"pool": failed})
    assert timeline.lately(500 + 200) == {"pool": failed}
    assert timeline.lately(500 + 310) == {}
    timeline.add(550, {"pool": served})
    assert timeline.lately(550) == {"pool": served}


async def test_streams_without_usage_show_unknown_cache_hits(site):
    replica = await site.replica(unsplit=[(await site.engine("whole")).url])
    for _ in range(2):
        await replica.call("POST", CHAT, chat(stream_options=None))
    seen = await read(replica, "/admin/activity")
    assert (seen["summary"]["requests"], seen["summary"]["hit_ratio"]) == (2, None)
    assert seen["requests"][0]["cached_tokens"] is None


async def test_the_headline_is_red_when_requests_fail_but_not_when_a_client_errs(site):
    engine = await site.engine("whole")
    replica = await site.replica(unsplit=[engine.url], max_attempts=1)
    await replica.call("POST", CHAT, chat(max_tokens=10**9))
    assert (await read(replica, "/admin/activity"))["headline"] == {"level": "good", "text": "Ready"}
    engine.inject("refuse", status=500, path=CHAT)
    assert (await replica.call("POST", CHAT, chat())).status >= 500
    seen = await read(replica, "/admin/activity")
    assert seen["headline"] == {"level": "bad", "text": "Requests are failing"}
    assert "1 of the last 2 requests" in seen["problems"][0]["text"]


async def test_the_headline_is_red_when_every_prefill_is_down_though_decode_still_serves(site):
    prefill, decode = await site.pair()
    replica = await site.replica(prefill=[prefill.url], decode=[decode.url])
    await prefill.kill()
    seen = await once(replica, "/admin/activity", lambda seen: seen["headline"]["level"] != "good")
    assert seen["headline"] == {"level": "bad", "text": "No prefill endpoint is up"}
    assert (await replica.chat()).mode == "fallback"


async def test_a_conversation_that_waits_for_cache_room_shows_on_every_replica(site, shared):
    settings = {"cache_tokens": 12_000, "ttft_target": 1}
    engine = await site.engine("whole")
    endpoint = {"url": engine.url, "tokens_per_s": 1000}
    first, second = [await site.replica(unsplit=[endpoint], **settings, **shared) for _ in range(2)]
    for turn in range(2):
        await second.call("POST", CHAT, chat("live " * 8000 + "more " * turn), {"x-session-id": "live"})
    engine.inject("stall", path=CHAT)
    calls = [
        asyncio.ensure_future(second.call("POST", CHAT, chat(word * 8000))) for word in ("cold ", "late ")
    ]
    await once(first, "/admin/activity", lambda seen: seen["headline"]["text"] == "Conversations are waiting")
    (pool,) = (await read(first, "/admin/state"))["pools"]
    assert (pool["routing"]["waiting_conversations"], pool["queued_requests"]) == (1, 1)
    assert pool["saturation"]["unsplit"] > 1.5
    assert b'pdproxy_waiting_conversations{pool="default"} 1.0' in (await first.admin("GET", "/metrics")).raw
    assert (
        b'pdproxy_conversations_held_total{pool="default"} 1.0' in (await second.admin("GET", "/metrics")).raw
    )
    for call in calls:
        call.cancel()


async def test_a_sliced_cold_prompt_is_not_said_to_have_been_cached(tmp_path):
    async with slicing("vllm", tmp_path) as rig:
        await rig.post(CHAT, long_request(CHAT), {"x-request-id": "cold"})
        await rig.report()
        (row,) = (await admin(rig, "/admin/requests?id=cold"))["requests"]
    slices = [attempt for attempt in row["attempts"] if attempt["kind"] == "slice"]
    assert (row["why"], row["cached_tokens"], row["expected_cached_tokens"]) == ("Least loaded", 0, 0)
    assert len(slices) == row["slices"] > 1
    assert all(list(each["phases_s"]) == ["waiting", "prefill"] for each in slices)
