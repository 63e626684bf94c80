"""Asking each engine for the tokens of a request."""

import pytest

from pdproxy.apis import APIS
from pdproxy.apis.body import Body
from pdproxy.apis.rawjson import dumps
from pdproxy.flow.tokenizer import tokenize
from pdproxy.routing.claims import Role
from pdsim.engine import model
from tests.handshakes.rigs import paths_of, request, rig_for
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, TOKEN_IDS

IDS, COUNT = "ids", "count"


async def ask(rig, path, body):
    (endpoint,) = rig.pool.usable[Role.PREFILL]
    return await tokenize(rig.pool.handshake, endpoint, APIS[path], Body.parse(dumps(body)))


def real_ids(rig, path, body):
    return model.to_ids(rig.prefill.dialect.parse(APIS[path].name, body).choices[0].prompt)


@pytest.mark.parametrize(
    ("name", "sim", "offers"),
    [
        (
            "vllm",
            {"scale_out": True},
            {CHAT: IDS, COMPLETIONS: IDS, MESSAGES: IDS, RESPONSES: IDS, TOKEN_IDS: IDS},
        ),
        ("vllm", {}, {CHAT: IDS, COMPLETIONS: IDS, MESSAGES: COUNT, TOKEN_IDS: IDS}),
        ("sglang", {}, {CHAT: IDS, COMPLETIONS: IDS, MESSAGES: COUNT, "/generate": IDS}),
        ("llamacpp", {}, {CHAT: IDS, COMPLETIONS: IDS, MESSAGES: COUNT}),
        ("trtllm", {}, {}),
    ],
)
async def test_each_engine_gives_what_it_can_without_computing(name, sim, offers, tmp_path):
    async with rig_for(name, tmp_path, sim=sim) as rig:
        for path in paths_of(rig):
            body = request(path, stream=True)
            ids = real_ids(rig, path, body)
            expected = {IDS: (len(ids), ids, True), COUNT: (len(ids), None, True), None: None}
            assert await ask(rig, path, body) == expected[offers.get(path)], path
        assert not rig.prefill.counters["computed_tokens"]


@pytest.mark.parametrize("name", ["vllm", "sglang", "llamacpp"])
async def test_a_prompt_of_ids_needs_no_call_and_a_batch_has_no_answer(name, tmp_path):
    async with rig_for(name, tmp_path) as rig:
        assert await ask(rig, COMPLETIONS, {"prompt": [5, 6, 7]}) == (3, [5, 6, 7], True)
        for batch in (["a", "b"], [[1], [2]], None):
            assert await ask(rig, COMPLETIONS, {"prompt": batch}) is None
        assert not rig.prefill.requests


async def test_vllms_tokenize_is_given_what_the_chat_route_would_render(tmp_path):
    turns = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "reasoning_content": "Hm", "content": "A"},
    ]
    body = {"messages": turns, "reasoning_effort": "none", "chat_template_kwargs": {"style": 1}}
    async with rig_for("vllm", tmp_path, sim={"drops_old_reasoning": True}) as rig:
        assert (await ask(rig, CHAT, body)).ids == real_ids(rig, CHAT, body)
        arguments = rig.prefill.requests[-1].body["chat_template_kwargs"]
        assert arguments == {"style": 1, "reasoning_effort": "none", "enable_thinking": False}
        assert not (await ask(rig, CHAT, body | {"response_format": {"type": "json_object"}})).exact


@pytest.mark.parametrize(
    "fault",
    [
        {"kind": "stall"},
        {"kind": "reset"},
        {"kind": "refuse", "status": 500},
        *({"kind": "refuse", "status": 200, "body": body} for body in ("<", [], {"tokens": [1, "2"]})),
    ],
)
async def test_a_broken_tokenizer_gives_no_answer(fault, tmp_path, monkeypatch):
    monkeypatch.setattr("pdproxy.flow.aside._TIMEOUT_S", 0.1)
    async with rig_for("sglang", tmp_path) as rig:
        rig.prefill.inject(**fault, path="/tokenize")
        assert await ask(rig, CHAT, request(CHAT)) is None
