"""Usage shows the prefill's cached tokens, in whatever shape decode reports it."""

import pytest

from tests.sim.legs import CHAT, MESSAGES, RESPONSES, body_for
from tests.support.rig import Rig
from tests.support.wire import DONE, chunk, usage, usage_chunk

ENGINES = pytest.mark.parametrize("engine", ["vllm", "sglang"])
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


async def usage_of(rig, stream):
    answer = await rig.post(CHAT, body_for(CHAT, tokens=20, **(WITH_USAGE if stream else {})))
    return (answer.events[-1] if stream else answer.json)["usage"]


@ENGINES
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prompt", "on_prefill", "on_decode", "cached"),
    [
        (1000, 256, 1000, 256),
        (1000, 0, 1000, 0),
        (1000, None, 1000, 0),
        (87, 64, 128, 64),
        (87, None, 128, 0),
        (87, 99, 0, 87),
    ],
)
async def test_cached_is_the_prefills_and_within_the_prompt(
    engine, stream, prompt, on_prefill, on_decode, cached
):
    async with Rig(engine) as rig:
        rig.prefill.settings.reports_cached = on_prefill is not None
        rig.prefill.inject("misreport", prompt_tokens=prompt, cached_tokens=on_prefill)
        rig.decode.inject("misreport", prompt_tokens=prompt, cached_tokens=on_decode)
        got = await usage_of(rig, stream)
        assert got["prompt_tokens_details"]["cached_tokens"] == cached
        assert (got["prompt_tokens"], got["completion_tokens"], got["total_tokens"]) == (
            prompt,
            20,
            prompt + 20,
        )


@ENGINES
async def test_a_decode_that_reports_no_details_gets_the_prefills(engine):
    async with Rig(engine) as rig:
        rig.decode.settings.reports_cached = False
        rig.prefill.inject("misreport", cached_tokens=3)
        assert (await usage_of(rig, True))["prompt_tokens_details"]["cached_tokens"] == 3


@pytest.mark.parametrize(
    "chunks",
    [
        [chunk("a"), chunk(finish="stop"), usage_chunk()],
        [chunk("a"), chunk(finish="stop", usage=usage())],
        [chunk("a", usage=usage(output=19)), chunk(finish="stop", usage=usage())],
        [chunk("a", usage=None), chunk(finish="stop", usage=None), usage_chunk()],
    ],
)
async def test_usage_is_found_wherever_it_stands(chunks):
    async with Rig() as rig:
        rig.prefill.inject("misreport", prompt_tokens=1000)
        rig.decode.inject("raw", status=200, chunks=[*chunks, DONE])
        answer = await rig.post(CHAT, body_for(CHAT, **WITH_USAGE))
        usages = [event["usage"] for event in answer.events if event.get("usage")]
        assert len(usages) == b"".join(chunks).count(b"prompt_tokens_details")
        assert all(each["prompt_tokens_details"]["cached_tokens"] == 0 for each in usages)
        assert all(each["completion_tokens_details"] == {"reasoning_tokens": 7} for each in usages)
        assert (answer.text, usages[-1]["completion_tokens"], usages[-1]["total_tokens"]) == ("a", 20, 1020)


async def test_cache_writes_are_the_prefills_too():
    text = "The museum opens at nine. " * 20
    async with Rig() as rig:
        cold = (await rig.post(MESSAGES, body_for(MESSAGES, text))).json["usage"]
        assert (
            cold["cache_creation_input_tokens"]
            > 100
            > cold["input_tokens"]
            >= cold["cache_read_input_tokens"]
            == 0
        )
        details = (await rig.post(RESPONSES, body_for(RESPONSES, "?" + text))).json["usage"][
            "input_tokens_details"
        ]
        assert details["cache_write_tokens"] > 100


@ENGINES
async def test_a_client_that_asked_for_no_usage_sees_none_and_the_report_has_the_prefills(engine):
    async with Rig(engine) as rig:
        rig.prefill.inject("misreport", cached_tokens=3)
        answer = await rig.post(CHAT, body_for(CHAT, stream=True))
        assert not any(event.get("usage") for event in answer.events)
        assert (await rig.report()).usage.cached == 3


async def test_a_retry_does_not_count_the_cache_that_the_first_attempt_warmed():
    async with Rig(disaggregate="always") as rig:
        rig.decode.inject("error")
        answer = await rig.post(CHAT, body_for(CHAT, "long " * 200))
        assert rig.prefill.counters["cached_tokens"] > 200
        assert answer.json["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
