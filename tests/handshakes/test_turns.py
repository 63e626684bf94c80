"""Wherever a conversation is cut between turns, a reasoning template renders the start as in the whole."""

import random

import pytest

from pdproxy.apis import APIS
from pdproxy.apis.body import Body
from pdproxy.apis.rawjson import dumps, loads
from pdproxy.engines.turns import first_turns
from pdsim.engine.prompts import Template, render
from tests.support.agent_talk import CHAT, MESSAGES, RESPONSES, talk

REASONING = Template(drops_old_reasoning=True)


def cuts(path, body):
    """The numbers of turns at which `body` is cut, over all shares."""
    api, raw = APIS[path], Body.parse(dumps(body))
    starts = (first_turns(api, raw, share / 50) for share in range(51))
    return {len(loads(start.fields[api.turns_field])) for start in starts if start}


def is_prefix(path, body, count):
    api = APIS[path]
    start = body | {api.turns_field: body[api.turns_field][:count], "add_generation_prompt": False}
    return render(api.name, body, REASONING)[0].startswith(render(api.name, start, REASONING)[0])


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_every_cut_is_a_prefix_and_some_places_that_are_left_out_are_not(path):
    rng = random.Random(1)
    for _ in range(15):
        body = talk(path, "x" * rng.randint(50, 300), [rng.randint(1, 3) for _ in range(rng.randint(2, 4))])
        found, turns = cuts(path, body), len(body[APIS[path].turns_field])
        assert len(found) >= 2
        assert all(is_prefix(path, body, count) for count in found)
        assert not all(is_prefix(path, body, count) for count in range(1, turns))


def test_only_the_last_task_is_cut_at_tool_results():
    assert cuts(MESSAGES, talk(MESSAGES, "x" * 100, (2, 3))) == {1, 7, 9, 11}


def test_nothing_is_cut_before_a_system_message_or_between_parallel_results():
    body = talk(RESPONSES, "x" * 500, (1, 2))
    body["input"].insert(5, {"role": "developer", "content": "Be brief."})
    body["input"].insert(10, {"type": "function_call_output", "call_id": "other", "output": "y" * 500})
    assert cuts(RESPONSES, body) == {7, 11}


@pytest.mark.parametrize("turns", ["Hi", [], [1, None, "x", []], [{"role": "user", "content": [7]}] * 3])
def test_input_that_is_no_conversation_has_no_cut(turns):
    assert cuts(RESPONSES, {"input": turns}) == set()
