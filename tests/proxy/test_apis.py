"""Every API through both handshakes, as the official SDKs see it."""

import anthropic
import openai
import pytest

from pdsim.engine import expected_prompt_tokens, expected_text
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for
from tests.support.rig import Rig

ENGINES = pytest.mark.parametrize("engine", ["vllm", "sglang"])
LONG = "The harbour museum opens at nine. " * 30


async def chat(rig, body, stream):
    create = rig.openai().chat.completions.create
    if not stream:
        answer = await create(**body)
        return answer.choices[0].message.content, *openai_counts(answer.usage)
    chunks = [
        chunk async for chunk in await create(**body, stream=True, stream_options={"include_usage": True})
    ]
    text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    return text, *openai_counts(chunks[-1].usage)


async def completion(rig, body, stream):
    create = rig.openai().completions.create
    if not stream:
        answer = await create(**body)
        return answer.choices[0].text, *openai_counts(answer.usage)
    chunks = [
        chunk async for chunk in await create(**body, stream=True, stream_options={"include_usage": True})
    ]
    return "".join(choice.text for chunk in chunks for choice in chunk.choices), *openai_counts(
        chunks[-1].usage
    )


def openai_counts(usage):
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens


async def response(rig, body, stream):
    answer = await rig.openai().responses.create(**body, stream=stream)
    if stream:
        events = [event async for event in answer]
        answer = events[-1].response
        assert answer.output_text == "".join(
            e.delta for e in events if e.type == "response.output_text.delta"
        )
        assert [event.sequence_number for event in events] == list(range(len(events)))
    usage = answer.usage
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens
    return (
        answer.output_text,
        usage.input_tokens,
        usage.input_tokens_details.cached_tokens,
        usage.output_tokens,
    )


async def message(rig, body, stream):
    messages = rig.anthropic().messages
    body = dict(body)
    extra = {key: body.pop(key) for key in ("temperature",) if key in body}
    if stream:
        async with messages.stream(**body, extra_body=extra) as events:
            answer = await events.get_final_message()
    else:
        answer = await messages.create(**body, extra_body=extra)
    usage = answer.usage
    cached = usage.cache_read_input_tokens or 0
    prompt = usage.input_tokens + cached + (usage.cache_creation_input_tokens or 0)
    return answer.content[0].text, prompt, cached, usage.output_tokens


SDK = {CHAT: chat, COMPLETIONS: completion, RESPONSES: response, MESSAGES: message}


@ENGINES
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", SDK)
async def test_a_cold_and_then_a_warm_turn_report_the_prefills_count(engine, path, stream):
    async with Rig(engine, disaggregate="always") as rig:
        for text in (LONG, LONG + "And the cafe?"):
            body, hits_before = body_for(path, text), rig.prefill.counters["cached_tokens"]
            got = await SDK[path](rig, body, stream)
            hits = rig.prefill.counters["cached_tokens"] - hits_before
            assert got == (expected_text(path, body), expected_prompt_tokens(path, body), hits, 6)
            assert (hits > 200) == (text != LONG)
        assert rig.decode.counters["transfers"] == 2
        assert rig.decode.counters["computed_tokens"] == 0
        assert not rig.prefill.pinned


@pytest.mark.parametrize("stream", [False, True])
async def test_generate(stream):
    async with Rig("sglang") as rig:
        body = body_for("/generate", LONG, stream=stream)
        for expect_hit in (False, True):
            answer = await rig.post("/generate", body)
            assert answer.text == expected_text("/generate", body)
            for chunk in answer.events if stream else [answer.json]:
                assert (
                    0 < chunk["meta_info"]["cached_tokens"] < chunk["meta_info"]["prompt_tokens"]
                ) == expect_hit


async def test_generate_is_sglangs_alone():
    async with Rig() as rig:
        assert (await rig.post("/generate", body_for("/generate"))).status == 404
        assert not rig.prefill.requests


@ENGINES
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", SDK)
async def test_an_engines_refusal_makes_the_sdk_raise_with_its_status(engine, path, stream):
    async with Rig(engine, sim={"max_model_len": 100}) as rig:
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="100"):
            await SDK[path](rig, body_for(path, LONG), stream)
        assert len(rig.prefill.requests) <= 1


@ENGINES
@pytest.mark.parametrize("path", SDK)
async def test_a_broken_stream_makes_the_sdk_raise(engine, path):
    async with Rig(engine, resume=False) as rig:
        rig.decode.inject("reset", after_tokens=3)
        with pytest.raises((openai.APIError, anthropic.APIStatusError), match="mid-answer"):
            await SDK[path](rig, body_for(path), True)


@ENGINES
async def test_routes_that_need_no_split_go_to_one_endpoint(engine):
    async with Rig(engine) as rig:
        assert [model.id async for model in rig.openai().models.list()] == ["sim"]
        assert (await rig.openai().models.retrieve("sim")).id == "sim"
        assert (
            await rig.openai().embeddings.create(model="sim", input="river", encoding_format="float")
        ).data
        messages = [{"role": "user", "content": LONG}]
        assert (
            await rig.anthropic().messages.count_tokens(model="sim", messages=messages)
        ).input_tokens > 200
        tokenize = {"model": "sim", "prompt": "12345678", "kv_transfer_params": {"do_remote_prefill": True}}
        assert (await rig.post("/tokenize", tokenize)).json["count"] == 2
        received = [request for each in rig.engines for request in each.requests]
        assert len(received) == 3
        assert [report.usage.prompt for report in rig.reports if report.route == "/v1/embeddings"] == [2]
        assert not any(b"kv_transfer_params" in request.raw for request in received)


@pytest.mark.parametrize(
    "path", ["/invocations", "/flush_cache", "/v1/chat/completions/batch", "/server_info", "/metrics"]
)
async def test_other_routes_reach_no_engine(path):
    async with Rig() as rig:
        answer = await rig.post(path, {})
        assert (answer.status, answer.json["error"]["code"]) == (404, "unknown_route")
        assert not rig.prefill.requests and not rig.decode.requests


@pytest.mark.parametrize("field", [{"previous_response_id": "resp_1"}, {"background": True}])
async def test_responses_that_need_state_are_refused(field):
    async with Rig() as rig:
        answer = await rig.post(RESPONSES, body_for(RESPONSES, **field))
        assert answer.status == 400
        assert next(iter(field)) in answer.json["error"]["message"]
        assert (
            await rig.post(RESPONSES, body_for(RESPONSES, previous_response_id=None, background=False))
        ).status == 200


async def test_every_answer_carries_the_request_id_and_engines_get_our_own():
    async with Rig() as rig:
        for path in (CHAT, "/nowhere", "/health"):
            assert (await rig.post(path, body_for(CHAT), {"x-request-id": "mine"})).headers[
                "x-request-id"
            ] == "mine"
        assert len((await rig.get("/ready")).headers["x-request-id"]) == 32
        assert rig.reports[0].id == "mine"
        assert rig.prefill.requests[0].headers["x-request-id"] != "mine"


async def test_a_query_or_a_trailing_slash_changes_nothing():
    async with Rig() as rig:
        for path in (MESSAGES + "?beta=true", MESSAGES + "/"):
            assert (await rig.post(path, body_for(MESSAGES))).text == expected_text(
                MESSAGES, body_for(MESSAGES)
            )
