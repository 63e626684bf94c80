"""WEKA's JSON traces are read as they are."""

import gzip
import json
import random

import pytest

from pdsim.workloads import WorkloadError, open_workload


def call(at_s, first_id, blocks, kind="n", **more):
    ids = list(range(first_id, first_id + blocks))
    return {"t": at_s, "type": kind, "model": "m", "in": 64 * blocks, "out": 7, "hash_ids": ids} | more


def trace(*requests):
    return {"id": "a", "block_size": 64, "tool_tokens": 100, "system_tokens": 28, "requests": requests}


def sub_agent(at_s, *requests):
    return {"t": at_s, "type": "subagent", "duration_ms": None, "requests": requests}


def drawn(path):
    return open_workload(str(path)).draw(random.Random(1))


@pytest.mark.parametrize("inner_start_s", [0, 20], ids=["relative", "absolute"])
def test_sub_agents_run_between_their_parents_turns(tmp_path, inner_start_s):
    inner = call(inner_start_s, 50, 4, api_time=2), call(inner_start_s + 5, 50, 6, api_time=1)
    requests = call(0, 1, 10, "s", api_time=3), sub_agent(20, *inner), sub_agent(21), call(30, 1, 12)
    (tmp_path / "a.json").write_text(json.dumps(trace(*requests)))
    first, second = drawn(tmp_path)
    (turns,) = first.request.sub_agents
    assert [(turn.think_s, turn.request.input_tokens) for turn in turns] == [(17, 256), (3, 384)]
    assert (first.think_s, second.think_s, second.request.output_tokens) == (0, 4, 7)
    assert second.request.block_ids()[:10] == first.request.block_ids()
    assert not set(turns[0].request.block_ids()) & set(second.request.block_ids())


@pytest.mark.parametrize("indent", [None, 2])
def test_one_file_is_a_trace_too(tmp_path, indent):
    text = json.dumps(trace(sub_agent(0, call(0, 50, 3)), call(4, 1, 10)), indent=indent)
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(text.encode()))
    assert drawn(tmp_path / "a.json.gz") == drawn(tmp_path)
    assert [turn.request.input_tokens for turn in drawn(tmp_path)] == [192, 640]


def test_conversations_share_only_their_tools_and_system_prompt(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.json").write_text(json.dumps(trace(call(0, 1, 10))))
    (tmp_path / "README.md").write_text("Not a trace.")
    workload = open_workload(str(tmp_path))
    one, other = (set(next(user).request.block_ids()) for user in workload.users(2, 1))
    assert len(one & other) == 2
    (tmp_path / "b.json").write_text(json.dumps(trace(call(0, 1, 11))))
    assert open_workload(str(tmp_path)).digest != workload.digest


@pytest.mark.parametrize(
    ("content", "opened", "message"),
    [
        (None, "", "has no .json file"),
        ('{"requests": [{"type": "n", "t": 0}]}', "", r"a.json is not one of WEKA's traces: .* field `in`"),
        ('{"requests": []}', "", "holds no conversation"),
        ('{\n"calls": []}', "a.json", "Mooncake's .* WEKA's"),
        ("[1, 2]", "a.json", "Mooncake's .* WEKA's"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, content, opened, message):
    if content:
        (tmp_path / "a.json").write_text(content)
    with pytest.raises(WorkloadError, match=message):
        open_workload(str(tmp_path / opened))
