"""Every field from which an engine builds the prompt is either counted or removed."""

import json

import pytest

from pdproxy.apis import APIS
from pdproxy.apis.body import Body
from pdproxy.apis.prompt import read_prompt
from tests.sim.legs import CHAT, MESSAGES, RESPONSES, body_for
from tests.support.rig import Rig


async def test_input_ids_reach_an_engine_only_on_generate():
    ids = [2**20] * 1000
    async with Rig("sglang") as rig:
        for path in (CHAT, RESPONSES, MESSAGES):
            assert (await rig.post(path, body_for(path, input_ids=ids))).status == 200
        assert not any("input_ids" in each.body for engine in rig.engines for each in engine.requests)
        await rig.post("/generate", {"input_ids": ids, "sampling_params": {"max_new_tokens": 1}})
        assert rig.prefill.requests[-1].body["input_ids"] == ids


def prompt_of(path, **fields):
    return read_prompt(APIS[path], Body.parse(json.dumps(body_for(path, **fields)).encode()))


@pytest.mark.parametrize(("path", "field"), [(CHAT, "documents"), (RESPONSES, "previous_input_messages")])
def test_text_beside_the_messages_is_part_of_the_prompt(path, field):
    assert len(prompt_of(path, **{field: [{"text": "word " * 1000}]}).text) > 5000


def test_each_embedding_is_a_token():
    assert prompt_of("/generate", input_embeds=[[0.5, 0.25]] * 300).token_ids == 300
