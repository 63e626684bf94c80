"""While one role is full the other does its work, with the same answers and the same bills."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from pdproxy.fleet.salts import EVERY_CACHE
from pdproxy.routing import ratio
from pdsim.engine import expected_prompt_tokens, expected_text
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for
from tests.support.rig import Rig, until

STORY = "The lighthouse keeper kept a diary of storms. " * 200


@asynccontextmanager
async def with_decode_full(engine="vllm", prefills=1, on_prefill=None, **settings):
    """Yields the rig, and the request that fills decode until it is cancelled."""
    rig = Rig(engine, prefills, **settings)
    rig.decode.settings.kv_tokens = 3_000
    vars(rig.prefill.settings).update(on_prefill or {})
    async with rig:
        rig.decode.inject("stall", after_tokens=1)
        filler = rig.start(CHAT, body_for(CHAT, "Fill it. " * 1000, stream=True))
        await until(lambda: rig.decode.requests)
        try:
            yield rig, filler
        finally:
            filler.cancel()
            await asyncio.wait([filler])


@pytest.mark.parametrize(("path", "stream"), [(CHAT, True), (MESSAGES, False), (RESPONSES, True)])
async def test_a_prefill_that_answers_alike_is_lent_while_decode_is_full(path, stream):
    async with with_decode_full() as (rig, filler):
        for hit in (0, 1):
            body = body_for(path, STORY, stream=stream)
            assert (await rig.post(path, body)).text == expected_text(path, body)
            await until(lambda hit=hit: len(rig.reports) > hit)
            report = rig.reports[-1]
            assert (report.mode, report.prefill, report.decode) == ("lent", None, rig.prefill.url)
            assert report.charge.input_tokens == expected_prompt_tokens(path, body)
            assert report.charge.cached_tokens == pytest.approx(hit * report.charge.input_tokens, abs=32)
        filler.cancel()
        await rig.report()
        await rig.post(path, body_for(path, "Another story. " * 100))
        assert (await rig.report()).decode == rig.decode.url


async def test_a_recording_leaves_flex_work_out_and_gives_no_lent_answer_to_a_fit(tmp_path):
    async with with_decode_full(lend_prefill="always", record=tmp_path / "trace") as (rig, _):
        await rig.post(CHAT, body_for(CHAT, STORY))
        await until(lambda: [each.mode for each in rig.reports] == ["lent"])
    async with Rig(record=tmp_path / "trace") as rig:
        for tier in ("flex", "auto"):
            assert (await rig.post(CHAT, body_for(CHAT, service_tier=tier))).status == 200
    entries = map(json.loads, (tmp_path / "trace").read_text().splitlines())
    assert [each["plain"] for each in entries if each["outcome"] == "ok"] == [False, True]


async def test_a_lender_keeps_its_cache_when_those_of_decode_are_spoiled():
    async with with_decode_full(lend_prefill="always") as (rig, _):
        await rig.post(CHAT, body_for(CHAT, STORY))
        rig.pool.spoil(EVERY_CACHE)
        await rig.post(CHAT, body_for(CHAT, STORY))
        await until(lambda: [each.mode for each in rig.reports] == ["lent", "lent"])
        assert rig.reports[1].charge.cached_tokens > 0.9 * rig.reports[1].charge.input_tokens


async def test_a_lender_that_fails_an_answer_is_not_given_it_again():
    async with with_decode_full(lend_prefill="always") as (rig, filler):
        rig.prefill.inject("refuse", status=500, times=None, streams_only=True)
        request = rig.start(CHAT, body := body_for(CHAT, STORY, stream=True))
        await until(lambda: request.done() or rig.app.state()["queued_requests"])
        filler.cancel()
        assert (await request).text == expected_text(CHAT, body)
        assert [each.mode for each in (await rig.report()).attempts] == ["lent", "split"]


@asynccontextmanager
async def with_prefill_full(decodes=1):
    async with Rig("vllm", 1, decodes, ttft_target=0.5) as rig:
        rig.prefill.inject("stall", containing="Fill")
        filler = rig.start(CHAT, body_for(CHAT, "Fill it. " * 40_000))
        await until(lambda: rig.prefill.open_requests)
        try:
            yield rig
        finally:
            filler.cancel()
            await asyncio.wait([filler])


async def test_slices_on_decode_go_to_the_cache_that_the_answer_reads():
    async with with_prefill_full() as rig:
        rig.pool.spoil(EVERY_CACHE)
        await rig.post(CHAT, body_for(CHAT, STORY * 3))
        await until(lambda: rig.reports)
        assert rig.reports[0].slices and rig.reports[0].mode == "lent"
        legs = [each.body for each in rig.decode.requests if each.path in (CHAT, COMPLETIONS)]
        assert len({each.get("cache_salt") for each in legs}) == 1 and legs[0]["cache_salt"]


async def test_a_slice_that_fails_on_decode_counts_against_that_server():
    async with with_prefill_full(2) as rig:
        for each in rig.decodes:
            each.inject("refuse", status=500, path=COMPLETIONS)
        assert (await rig.post(CHAT, body_for(CHAT, STORY * 3))).status == 200
        await until(lambda: rig.reports)
        (failed,) = rig.reports[0].failed_attempts
        assert failed.kind == "slice" and not rig.pool.monitor.pairs
        assert rig.pool.endpoints[failed.failed_endpoint].health.breaker.strikes


async def test_operators_see_what_is_lent():
    async with with_decode_full(lend_prefill="always") as (rig, _):
        rig.prefill.inject("stall")
        lent = rig.start(CHAT, body_for(CHAT, STORY, stream=True))
        await until(lambda: rig.state_of(rig.prefill)["lent_requests"] == 1)
        assert await rig.metric("pdproxy_endpoint_lent_requests", role="prefill") == 1
        assert await rig.metric("pdproxy_saturation_ratio", role="decode") == 2
        lent.cancel()
        await until(lambda: rig.state_of(rig.prefill)["lent_requests"] == 0)


@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        ({"tool_parser": False}, "--tool-call-parser"),
        ({"reasoning_parser": "shown"}, "--reasoning-parser"),
        ({"max_model_len": 100_000}, "--max-model-len"),
    ],
)
async def test_a_prefill_that_answers_otherwise_is_not_lent(flags, difference):
    async with with_decode_full(on_prefill=flags) as (rig, filler):
        waiting = rig.start(CHAT, body_for(CHAT, STORY))
        likeness = rig.app.pools.flows[rig.pool.name].dispatcher.likeness
        await until(lambda: likeness.differences(rig.pool.endpoints[rig.prefill.url]) == [difference])
        assert rig.app.state()["queued_requests"] == 1
        filler.cancel()
        await waiting
        assert (await rig.report()).mode == "split"


async def test_a_fleet_that_needs_no_lending_is_asked_nothing():
    async with Rig() as rig:
        await rig.post(CHAT, body_for(CHAT, STORY))
        assert len(rig.prefill.requests) == len(rig.decode.requests) == 1


async def test_sglang_cannot_lend_so_the_state_names_a_server_that_should_change_role(monkeypatch):
    monkeypatch.setattr(ratio, "_SAMPLES", 4)
    async with with_decode_full("sglang", 2, lend_prefill="always", ttft_target=0.05) as (rig, filler):
        waiting = rig.start(CHAT, body_for(CHAT, STORY))
        await until(lambda: rig.app.state()["pools"][0]["change_role"])
        advice = rig.app.state()["pools"][0]["change_role"]
        assert advice["to"] == "decode" and advice["endpoints"] in [[each.url] for each in rig.prefills]
        filler.cancel()
        await waiting
