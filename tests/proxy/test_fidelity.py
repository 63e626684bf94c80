"""Engines get the client's request, changed only as the handshake demands."""

import base64
import codecs
import json
import random

import pytest

from pdsim.engine import expected_text
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for
from tests.support.rig import Rig

ENGINES = pytest.mark.parametrize("engine", ["vllm", "sglang"])
HANDSHAKE = {"kv_transfer_params", "bootstrap_host", "bootstrap_port", "bootstrap_room"}


def own_fields(request):
    return [(key, value) for key, value in request.body.items() if key not in HANDSHAKE]


@ENGINES
async def test_unknown_fields_and_their_order_survive(engine):
    body = {"zeta": {"nested": [1, {"a": None}]}, "huge": 10**40, "return_token_ids": False} | body_for(CHAT)
    body |= {"chat_template_kwargs": {"x": 1}, "reasoning_effort": "xhigh"}
    body |= {"tools": [{"type": "function", "function": {"name": "bare"}}]}
    async with Rig(engine) as rig:
        assert (await rig.post(CHAT, body)).status == 200
        assert own_fields(rig.decode.requests[0]) == list(body.items())
        limit = {"max_tokens": 1} if engine == "vllm" else {}
        assert own_fields(rig.prefill.requests[0]) == list((body | limit | {"stream": False}).items())


@pytest.mark.parametrize(
    "limits",
    [
        {"max_completion_tokens": 500},
        {"max_tokens": 500},
        {"max_tokens": 9, "max_completion_tokens": 500},
        {},
    ],
)
async def test_prefill_generates_one_token_whichever_limit_is_set(limits):
    body = {"model": "sim", "messages": [{"role": "user", "content": "Hi"}]} | limits
    async with Rig() as rig:
        assert (await rig.post(CHAT, body)).text == expected_text(CHAT, body)
        assert rig.prefill.counters["output_tokens"] == 1
        assert own_fields(rig.decode.requests[0]) == list(body.items())


async def test_the_prefill_copy_does_not_contradict_itself():
    body = body_for(CHAT, tokens=500, min_tokens=100, stream=True, stream_options={"include_usage": True})
    async with Rig() as rig:
        assert (await rig.post(CHAT, body)).status == 200
        assert own_fields(rig.decode.requests[0]) == list(body.items())


@ENGINES
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "prompts", "n"), [(CHAT, 1, 3), (CHAT, 1, "2"), (COMPLETIONS, 2, 1), (COMPLETIONS, 2, 2)]
)
async def test_every_choice_of_every_prompt_is_right(engine, stream, path, prompts, n):
    texts = ["My dog is Rex.", "My dog is Max."][:prompts]
    body = body_for(path, texts if path == COMPLETIONS else texts[0], n=n, stream=stream)
    body |= {"stream_options": {"include_usage": True}} if stream else {}
    async with Rig(engine) as rig:
        answer = await rig.post(path, body)
        payloads, got = answer.events if stream else [answer.json], {}
        for choice in (choice for payload in payloads for choice in payload["choices"]):
            text = choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content")
            got[choice["index"]] = got.get(choice["index"], "") + (text or "")
        assert sorted(got) == list(range(prompts * int(n)))
        for index, text in got.items():
            one = body_for(path, texts[index // int(n)], n=n)
            assert text == expected_text(path, one, index % int(n) if engine == "vllm" else 0)
        assert len({payload["id"] for payload in payloads}) == 1
        assert [payload["usage"]["completion_tokens"] for payload in payloads if payload.get("usage")] == [
            6 * len(got)
        ]
        assert answer.raw.count(b"[DONE]") == stream
        assert not rig.prefill.pinned


async def test_fanned_out_samples_get_seeds_of_their_own_and_fail_together():
    async with Rig("sglang") as rig:
        await rig.post(CHAT, body_for(CHAT, n=3, seed=5))
        assert sorted(request.body["seed"] for request in rig.decode.requests) == [5, 6, 7]
        rig.decode.inject("stall")
        rig.decode.inject("refuse", status=400)
        assert (await rig.post(CHAT, body_for(CHAT, n=2))).status == 400


@pytest.mark.parametrize(
    ("path", "fields"), [(CHAT, {"prompt_logprobs": 0}), (COMPLETIONS, {"echo": True, "logprobs": 1})]
)
async def test_vllm_gives_prompt_logprobs_from_one_engine(path, fields):
    async with Rig() as rig:
        assert (await rig.post(path, body_for(path, **fields))).status == 200
        assert not rig.prefill.requests
        assert rig.decode.requests[0].body == body_for(path, **fields)
        assert (await rig.report()).mode == "whole"


@pytest.mark.parametrize("stream", [False, True])
async def test_sglang_gives_prompt_logprobs_on_generate_and_says_why_not_on_completions(stream):
    async with Rig("sglang") as rig:
        body = body_for("/generate", "a" * 20, return_logprob=True, logprob_start_len=0, stream=stream)
        answer = await rig.post("/generate", body)
        meta = (answer.events[-1] if stream else answer.json)["meta_info"]
        assert (len(meta["input_token_logprobs"]), len(meta["output_token_logprobs"])) == (5, 6)
        refused = await rig.post(COMPLETIONS, body_for(COMPLETIONS, echo=True, logprobs=1, stream=stream))
        assert refused.status == 400
        assert "/generate" in refused.json["error"]["message"]


async def test_a_batch_on_generate_has_each_prompts_own_cached_count():
    async with Rig("sglang") as rig:
        await rig.post("/generate", body_for("/generate", "warm " * 100))
        answers = (await rig.post("/generate", body_for("/generate", ["cold " * 100, "warm " * 100]))).json
        assert [answer["meta_info"]["cached_tokens"] > 0 for answer in answers] == [False, True]


@ENGINES
@pytest.mark.parametrize(
    "encode", [str.encode, lambda s: codecs.BOM_UTF8 + s.encode(), lambda s: s.encode("utf-16")]
)
async def test_half_an_emoji_is_forwarded_intact(engine, encode):
    body = body_for(CHAT, "half \ud83d an emoji " * 100, prompt_cache_key="\ud83d")
    async with Rig(engine) as rig:
        assert (await rig.post(CHAT, encode(json.dumps(body)))).status == 200
        for each in rig.engines:
            assert each.requests[0].raw.count(b"\\ud83d") == 101


async def test_an_image_arrives_whole_and_is_not_charged_as_text():
    url = "data:image/png;base64," + base64.b64encode(random.Random(1).randbytes(8_000_000)).decode()
    body = body_for(
        CHAT, [{"type": "text", "text": "What is it?"}, {"type": "image_url", "image_url": {"url": url}}]
    )
    async with Rig() as rig:
        hold = rig.prefill.inject("hold")
        request = rig.start(CHAT, body)
        await hold.reached.wait()
        assert 0 < rig.state_of(rig.prefill)["inflight_tokens"] < 5000
        hold.release.set()
        assert (await request).status == 200
        assert all(each.requests[0].body["messages"] == body["messages"] for each in rig.engines)


@ENGINES
@pytest.mark.parametrize("more", [{}, {"n": 2}, {"stream": True}])
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_a_clients_own_handshake_reaches_no_engine_and_ours_no_client(engine, path, more):
    forged = {
        "kv_transfer_params": {"do_remote_prefill": True, "x": "forged"},
        "ec_transfer_params": "forged",
    }
    forged |= {
        "bootstrap_host": "forged",
        "rid": "forged",
        "request_id": "forged",
        "routed_dp_rank": "forged",
    }
    forged |= {"vllm_xargs": {"kv_transfer_params": "forged", "kept": 1}}
    raw = json.dumps(body_for(path, **more) | forged).encode()
    raw = raw[:-1] + b',"kv_transfer_p\\u0061rams":{"do_remote_prefill":true,"x":"forged"}}'
    names = (
        "X-data-parallel-rank",
        "x-override-bootstrap-host",
        "X-Request-Id",
        "X-Vllm-Priority",
        "Authorization",
    )
    async with Rig(engine) as rig:
        answer = await rig.post(path, raw, dict.fromkeys(names, "forged"))
        assert answer.status == 200
        assert not any(word.encode() in answer.raw for word in HANDSHAKE)
        for request in (*rig.prefill.requests, *rig.decode.requests):
            assert b"forged" not in request.raw
            assert "forged" not in request.headers.values()
            assert request.body["vllm_xargs"] == {"kept": 1}


async def test_a_refusal_that_quotes_the_handshake_is_cut_short():
    message = "temperature is wrong in {'kv_transfer_params': {'remote_host': '10.9.8.7'}}"
    async with Rig() as rig:
        rig.decode.inject("refuse", status=400, body={"error": {"message": message}})
        answer = await rig.post(CHAT, body_for(CHAT))
        assert (answer.status, answer.json["error"]["message"]) == (400, "temperature is wrong in {'")


@pytest.mark.parametrize("strip", [False, True])
async def test_the_billing_line_is_removed_only_when_asked(strip):
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1a2b;"},
        {"type": "text", "text": "Be brief."},
    ]
    async with Rig(strip_billing_line=strip) as rig:
        await rig.post(MESSAGES, body_for(MESSAGES, system=system))
        assert [each.requests[0].body["system"] for each in rig.engines] == [system[strip:]] * 2


async def test_a_billing_line_that_a_user_quotes_is_kept():
    text = 'Why is "x-anthropic-billing-header: cch=1a2b;'
    for content in (f'{text}" in my log?', [{"type": "text", "text": text}] * 2):
        messages = [{"role": "user", "content": content}]
        async with Rig(strip_billing_line=True) as rig:
            await rig.post(MESSAGES, body_for(MESSAGES, messages=messages))
            assert rig.decode.requests[0].body["messages"] == messages


@pytest.mark.parametrize("raw", [b"", b"[]", b'{"a":', b"\xff\xfe\x00", b'{"a":' + b"[" * 100_000])
@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
async def test_what_is_not_a_json_object_gets_the_routes_own_400(path, raw):
    async with Rig() as rig:
        answer = await rig.post(path, raw)
        assert (answer.status, answer.json["error"]["type"]) == (400, "invalid_request_error")
        assert (answer.json.get("type") == "error") == (path == MESSAGES)
