"""Stored Responses, token counts and context overflows on real vLLM and SGLang pairs."""

import json
import secrets

import openai
import pytest

from tests.real_engines.clients import STORY, post
from tests.real_engines.launches import CONTEXT_TOKENS, MODEL
from tests.real_engines.proxy import serving
from tests.real_engines.splits import SPLITS
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for
from tests.support.redis import RedisServer

BRIEF = {"model": MODEL, "temperature": 0, "max_output_tokens": 6}


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def replicas(engine, shared_pair):
    prefill, decode = shared_pair(engine)
    flags = ("--engine", engine, "--prefill", prefill.url, "--decode", decode.url, "--disaggregate", "always")
    with RedisServer() as redis:
        flags += ("--store-responses", "--redis-url", redis.url)
        with serving(*flags) as one, serving(*flags) as two:
            yield one, two


def sdk(proxy):
    return openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="none", max_retries=0)


def test_a_chain_gets_the_answers_of_its_whole_conversation_from_the_cache(engine, replicas):
    one, two = map(sdk, replicas)
    opening, question = f"{secrets.token_hex(4)} {STORY} What is my dog called?", "What does he steal?"
    first = one.responses.create(input=opening, instructions="Be brief.", **BRIEF)
    turn = {"input": question, "instructions": "Be brief.", "previous_response_id": first.id}
    second = list(two.responses.create(stream=True, **turn, **BRIEF))[-1].response
    assert (first.store, second.store, second.previous_response_id) == (True, True, first.id)
    block, before = SPLITS[engine].block_tokens, first.usage.input_tokens
    assert second.usage.input_tokens_details.cached_tokens == before - before % block > 0
    assert one.responses.retrieve(second.id) == second

    said = [("user", opening), ("assistant", first.output_text), ("user", question)]
    items = [{"role": role, "content": text} for role, text in said]
    whole = one.responses.create(input=items, instructions="Be brief.", store=False, **BRIEF)
    assert (whole.output_text, whole.usage.input_tokens) == (second.output_text, second.usage.input_tokens)
    listed = one.responses.input_items.list(second.id, order="asc")
    assert [(item.role, item.content[0].text) for item in listed] == said
    assert two.responses.input_tokens.count(model=MODEL, **turn).input_tokens == second.usage.input_tokens

    one.responses.delete(first.id)
    assert two.responses.create(input="Why?", previous_response_id=second.id, **BRIEF).output_text


def test_a_tool_call_that_the_engine_made_can_be_answered(replicas):
    client = sdk(replicas[0])
    schema = {"type": "object", "properties": {"day": {"enum": ["Monday"]}}, "required": ["day"]}
    tools = [{"type": "function", "name": "weather", "parameters": schema | {"additionalProperties": False}}]
    forced = {"tool_choice": {"type": "function", "name": "weather"}, "max_output_tokens": 40}
    first = client.responses.create(input="Monday's weather?", tools=tools, **BRIEF | forced)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Rain."}
    turn = {"input": [result], "previous_response_id": first.id}
    second = client.responses.create(**turn, **BRIEF)
    assert client.responses.input_tokens.count(model=MODEL, **turn).input_tokens == second.usage.input_tokens


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, MESSAGES])
def test_an_overflow_is_recognised(replicas, path, stream):
    body = body_for(path, "7" * (CONTEXT_TOKENS + 50), model=MODEL, stream=stream)
    status, answer = post(replicas[0].url + path, body)
    error = json.loads(answer)["error"]
    assert status == 400
    if path == MESSAGES:
        assert error["message"].startswith("prompt is too long: ")
    else:
        assert error["code"] == "context_length_exceeded"
