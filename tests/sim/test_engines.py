"""The simulated engines give right answers to a right handshake, and punish a wrong one as real ones do."""

import asyncio

import aiohttp
import anthropic
import openai
import pytest

from pdsim.engine import SimEngine, expected_prompt_tokens, expected_text
from tests.sim.legs import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    body_for,
    both_legs,
    get,
    post,
    prefill_params,
    room,
)

LONG = "All work and no play. " * 40


@pytest.fixture
async def vllm():
    async with SimEngine("vllm", "prefill") as prefill, SimEngine("vllm", "decode") as decode:
        yield prefill, decode


@pytest.fixture
async def sglang():
    async with SimEngine("sglang", "prefill") as prefill, SimEngine("sglang", "decode") as decode:
        yield prefill, decode


async def test_an_answer_ends_before_its_stop_string(vllm):
    body = body_for(CHAT, tokens=12)
    whole = expected_text(CHAT, body)
    answer = await both_legs("vllm", *vllm, CHAT, body | {"stop": ["?", whole[20:32]]})
    assert answer.text == whole[:20]


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
async def test_every_api_decodes_from_transferred_kv(dialect):
    async with SimEngine(dialect, "prefill") as prefill, SimEngine(dialect, "decode") as decode:
        for path in [CHAT, COMPLETIONS, RESPONSES, MESSAGES] + ["/generate"] * (dialect == "sglang"):
            for stream in (False, True):
                body = body_for(path, stream=stream)
                answer = await both_legs(dialect, prefill, decode, path, body)
                assert answer.text == expected_text(path, body)
                assert len(answer.text.encode()) == 6 * 4
        await prefill.idle()
        assert decode.counters["transfers"] == len(decode.requests)
        assert decode.counters["computed_tokens"] == 0


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
async def test_official_sdks_read_streamed_tool_calls(dialect):
    async with SimEngine(dialect, answer_tokens=3) as engine:
        messages = [{"role": "user", "content": "Look it up."}]
        async with openai.AsyncOpenAI(base_url=engine.url + "/v1", api_key="none") as client:
            tools = [{"type": "function", "function": {"name": "find"}}]
            async with client.chat.completions.stream(
                model="sim", messages=messages, tools=tools, tool_choice="required"
            ) as stream:
                call = (await stream.get_final_completion()).choices[0].message.tool_calls[0].function
            assert (call.name, call.arguments[:9], call.arguments[-2:]) == ("find", '{"text": ', '"}')
            tools = [{"type": "function", "name": "find"}]
            async with client.responses.stream(
                model="sim", input="x", tools=tools, tool_choice="required"
            ) as stream:
                assert (await stream.get_final_response()).output[0].name == "find"
        async with anthropic.AsyncAnthropic(base_url=engine.url, api_key="none") as client:
            ask = {"tools": [{"name": "find", "input_schema": {}}], "tool_choice": {"type": "any"}}
            async with client.messages.stream(model="sim", max_tokens=9, messages=messages, **ask) as stream:
                message = await stream.get_final_message()
            assert (message.stop_reason, list(message.content[0].input)) == ("tool_use", ["text"])


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES])
def test_continuing_gives_exactly_the_rest(path):
    body = body_for(path, tokens=500)
    whole = expected_text(path, body)
    sent = expected_text(path, body_for(path, tokens=5))
    said = {"role": "assistant", "content": sent}
    asked = {"role": "user", "content": "Name a river."}
    continued = (
        body
        | {
            CHAT: {"messages": [asked, said], "continue_final_message": True, "add_generation_prompt": False},
            COMPLETIONS: {"prompt": asked["content"] + sent},
            RESPONSES: {"input": [asked, said | {"status": "incomplete"}]},
        }[path]
    )
    assert sent + expected_text(path, continued) == whole
    assert expected_prompt_tokens(path, continued) == expected_prompt_tokens(path, body) + 5


async def test_reused_params_give_wrong_text_and_the_damage_lasts(vllm):
    prefill, decode = vllm
    body = body_for(CHAT, LONG)
    params = await prefill_params(prefill, CHAT, body)
    assert prefill.pinned == 1
    assert (await post(decode, CHAT, body | params | {"model": "no such"})).status == 404
    await prefill.idle()
    stale = await post(decode, CHAT, body | params)
    assert (stale.status, prefill.counters["stale_reads"]) == (200, 1)
    assert stale.text != expected_text(CHAT, body)
    assert (await both_legs("vllm", prefill, decode, CHAT, body)).text != expected_text(CHAT, body)


async def test_a_lease_runs_out(vllm):
    prefill, decode = vllm
    prefill.settings.lease_s = 0.01
    body = body_for(CHAT)
    params = await prefill_params(prefill, CHAT, body)
    await prefill.idle()
    assert prefill.counters["expired"] == 1
    assert (await post(decode, CHAT, body | params)).text != expected_text(CHAT, body)


async def test_vllm_splits_batches_and_samples_badly(vllm):
    prefill, decode = vllm
    batch = body_for(COMPLETIONS, ["Rex", "Max"])
    texts = [
        c["text"] for c in (await both_legs("vllm", prefill, decode, COMPLETIONS, batch)).json["choices"]
    ]
    assert texts == [expected_text(COMPLETIONS, batch, 0)] * 2 != [expected_text(COMPLETIONS, batch, 1)] * 2
    await both_legs("vllm", prefill, decode, CHAT, body_for(CHAT, n=3))
    assert prefill.pinned == 1 + 2


async def test_incomplete_params_kill_the_engine_and_a_restart_forgets(vllm):
    prefill, decode = vllm
    body = body_for(CHAT)
    await post(decode, CHAT, body | {"kv_transfer_params": {"do_remote_prefill": True}})
    await decode.dead.wait()
    with pytest.raises(aiohttp.ClientConnectorError):
        await get(decode, "/health")
    params = await prefill_params(prefill, CHAT, body)
    await asyncio.gather(prefill.restart(), decode.restart())
    assert (await post(decode, CHAT, body | params)).status == 500
    assert (await both_legs("vllm", prefill, decode, CHAT, body)).text == expected_text(CHAT, body)


@pytest.mark.parametrize(
    "more", [{"min_tokens": 7}, {"stream_options": {"include_usage": True}}, {"messages": 3}]
)
async def test_vllm_refuses(vllm, more):
    assert (await post(vllm[0], CHAT, body_for(CHAT, **more))).status == 400


async def test_slices_warm_the_cache_and_decode_claims_the_whole_prompt(vllm):
    prefill, decode = vllm
    body = body_for(CHAT, LONG)
    await post(prefill, CHAT, body | {"truncate_prompt_tokens": 100, "truncation_side": "right"})
    assert (await post(prefill, CHAT, body)).json["usage"]["prompt_tokens_details"]["cached_tokens"] == 96
    usage = (await both_legs("vllm", prefill, decode, CHAT, body)).json["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"]


async def test_the_cache_evicts_the_least_recently_used():
    async with SimEngine(kv_tokens=64) as engine:

        async def cached(letter):
            answer = await post(engine, COMPLETIONS, body_for(COMPLETIONS, letter * 33 * 4))
            return answer.json["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert [await cached(letter) for letter in "abacab"] == [0, 0, 32, 0, 32, 0]


async def test_a_full_decode_engine_queues():
    async with SimEngine("vllm", "decode", kv_tokens=300) as engine:
        held = engine.inject("hold", after_tokens=1)
        first = asyncio.create_task(post(engine, CHAT, body_for(CHAT, LONG)))
        await held.reached.wait()
        second = asyncio.create_task(post(engine, CHAT, body_for(CHAT, LONG)))
        await engine.until(lambda: engine.dialect.gpu.waiting == 1)
        held.release.set()
        assert (await first).text == (await second).text


async def test_sglang_decodes_from_whatever_prefill_put_in_the_room(sglang):
    prefill, decode = sglang
    rex, other, shared = body_for(CHAT, "Rex"), body_for(CHAT, "Max"), room(prefill)
    _, answer = await asyncio.gather(post(prefill, CHAT, rex | shared), post(decode, CHAT, other | shared))
    assert answer.text == expected_text(CHAT, rex) != expected_text(CHAT, other)


async def test_sglang_room_zero_never_pairs(sglang):
    prefill, decode = sglang
    prefill.settings.room_timeout_s = decode.settings.room_timeout_s = 0.05
    body = body_for(CHAT) | room(prefill, 0)
    assert [a.status for a in await asyncio.gather(post(prefill, CHAT, body), post(decode, CHAT, body))] == [
        500
    ] * 2


async def test_hanging_up_aborts_and_frees_the_other_side(sglang):
    prefill, decode = sglang
    leg = asyncio.create_task(post(decode, CHAT, body_for(CHAT) | room(prefill)))
    await prefill.until(lambda: prefill.pinned == 1)
    leg.cancel()
    await asyncio.gather(prefill.idle(), decode.idle())
    assert decode.requests[0].hung_up


@pytest.mark.parametrize(
    ("kind", "last"), [("eof", b'"token_ids":null}]}'), ("error", b"[DONE]"), ("abort", b"[DONE]")]
)
async def test_faults_strike_after_the_given_token(kind, last):
    async with SimEngine(tokens_per_step=4) as engine:
        engine.inject(kind, after_tokens=3)
        body = body_for(CHAT, stream=True)
        answer = await post(engine, CHAT, body)
        assert answer.text == expected_text(CHAT, body_for(CHAT, tokens=3))
        assert answer.raw.strip().endswith(last)
        assert (await post(engine, CHAT, body)).text == expected_text(CHAT, body)


@pytest.mark.parametrize("after_tokens", [None, 0, 2])
async def test_reset(after_tokens):
    async with SimEngine() as engine:
        engine.inject("reset", after_tokens=after_tokens)
        with pytest.raises(aiohttp.ClientError):
            await post(engine, CHAT, body_for(CHAT, stream=True))


async def test_control_routes_and_api_key():
    key = {"headers": {"authorization": "Bearer k"}}
    async with SimEngine(api_key="k") as engine:
        assert (await get(engine, "/v1/models")).status == 401
        assert (await post(engine, "/sim/fault", {"kind": "typo"}, **key)).status == 400
        await post(
            engine, "/sim/fault", {"kind": "refuse", "status": 503, "path": "/health", "times": 2}, **key
        )
        assert [(await get(engine, "/health")).status for _ in range(3)] == [503, 503, 200]
        await post(engine, "/sim/freeze", {}, **key)
        frozen = asyncio.create_task(post(engine, CHAT, body_for(CHAT), **key))
        await engine.until(lambda: engine.open_requests)
        assert (await get(engine, "/sim/state", **key)).json["counters"] == {"requests": 1}
        await post(engine, "/sim/thaw", {}, **key)
        assert (await frozen).status == 200
