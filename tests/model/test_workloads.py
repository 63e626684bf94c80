import json
from itertools import islice

import pytest

from pdsim.workloads import BUILT_IN, Request, WorkloadError, open_workload

REQUESTS = [
    {"timestamp": 5000, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 2]},
    {"timestamp": 65000, "input_length": 1024, "output_length": 0, "hash_ids": [0, 7]},
]
TURNS = [
    {"think_s": 0, "input_length": 12_800, "output_length": 9, "hash_runs": [[1, 200]]},
    {"think_s": 999, "input_length": 13_440, "output_length": 9, "hash_runs": [[1, 190], [300, 20]]},
    {"think_s": 1, "input_length": 300_000, "output_length": 9, "hash_runs": [[1, 4687]]},
]


def shared(one, other):
    return 64 * len(set(one.request.block_ids()) & set(other.request.block_ids()))


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r\n")]
)
def test_a_request_trace_is_an_open_loop_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "trace.jsonl"
    path.write_bytes(newline.join(map(json.dumps, REQUESTS)).encode(encoding))
    (first,), (second,) = open_workload(str(path)).users(2, 1)
    assert 0 <= first.think_s <= 1.5
    assert 30 <= second.think_s <= 31.5
    assert (shared(first, second), second.request.output_tokens) == (512, 1)


def test_conversations_share_only_their_opening_and_end_at_the_context_limit(tmp_path):
    path = tmp_path / "trace.jsonl"
    path.write_text(json.dumps({"block_size": 64, "preamble_tokens": 12_000, "turns": TURNS}))
    first, second, anew = islice(next(open_workload(str(path)).users(1, 1)), 3)
    assert (shared(first, second), shared(first, anew), second.think_s) == (190 * 64, 10_240, 300)
    assert first.request.session == second.request.session != anew.request.session


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no requests"),
        ("timestamp,input_length", "line 1"),
        (json.dumps(REQUESTS[0]) + '\n{"timestamp": 1}', "line 2.*input_length"),
        (json.dumps({**REQUESTS[0], "input_length": -1}), "line 1.*input_length"),
        (json.dumps({"turns": TURNS[2:]}), "no conversation"),
    ],
)
def test_a_bad_trace_is_refused_with_its_place(tmp_path, content, message):
    (path := tmp_path / "trace.jsonl").write_text(content)
    with pytest.raises(WorkloadError, match=message):
        open_workload(str(path))


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_workloads_follow_their_seed(name):
    def start(seed):
        return [next(user) for user in islice(BUILT_IN[name].users(5, seed), 5)]

    assert start(1) == start(1) != start(2)


def test_coarse_blocks_keep_their_phase_across_runs():
    request = Request(0, 0, ((10, 3), (50, 2), (90, 9)))
    assert request.block_ids(4) == request.block_ids()[3::4]
