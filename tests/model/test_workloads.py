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
        (
            json.dumps({**REQUESTS[0], "hash_ids": list(range(69))}),
            "line 1: 69 block ids of 512 .* 16 tokens",
        ),
        (json.dumps({**REQUESTS[0], "block_size": 64}), "3 block ids of 64 .* 512 tokens"),
        (json.dumps({"turns": TURNS[:1], "block_size": 512}), "turn 1: 200 block ids of 512 .* 64 tokens"),
        ("TIMESTAMP,ContextTokens", "no column GeneratedTokens"),
        pytest.param("ContextTokens\n" + "x" * 200_000, "line 2: field larger", id="a huge cell"),
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n01/02/2024 10:00,5,5", "line 2.*01/02/2024"),
        ("TIMESTAMP;ContextTokens;GeneratedTokens\n2024-01-02;1.000;5", "line 2: ContextTokens is `1.000`"),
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


def bailian(chat_id, parent, at_s, ids):
    line = {"chat_id": chat_id, "parent_chat_id": parent, "timestamp": at_s, "hash_ids": list(ids)}
    return json.dumps(line | {"input_length": 16 * len(ids), "output_length": 7, "type": "text", "turn": 1})


def test_bailian_has_seconds_sessions_and_an_id_for_each_16_tokens(tmp_path):
    lines = [
        bailian(1, -1, 10.0, range(40)),
        bailian(2, -1, 20.5, [*range(8), 99, *range(9, 40)]),  # The same blocks after another prefix.
        bailian(3, 1, 70.0, range(60)),
    ]
    (path := tmp_path / "trace.jsonl").write_text("\n".join(lines))
    (first,), (other,), (later,) = open_workload(str(path)).users(1, 1)
    assert (first.think_s, other.think_s, later.think_s) == (0, 10.5, 60)
    assert (shared(first, other), shared(first, later)) == (128, 640)
    assert first.request.session == later.request.session != other.request.session


@pytest.mark.parametrize(
    "content",
    [
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:17:03.9799600,4808,10\n"
        "2023-11-16 18:17:05.4799600,4808,0",
        "\ufeffA title\r\ngeneratedtokens; timestamp; contexttokens\r\n10;2024-05-10T00:00:00Z;4808\r\n;;\r\n"
        '"0";2024-05-10 01:00:01.5+01:00; 4.808E+03\r\n',
    ],
)
def test_azure_has_times_and_lengths_but_no_shared_prefixes(tmp_path, content):
    (path := tmp_path / "trace.csv").write_bytes(content.encode())
    (first,), (second,) = open_workload(str(path)).users(1, 1)
    assert (first.request[:2], second.request[:2]) == ((4808, 10), (4808, 1))
    assert (second.think_s, shared(first, second)) == (pytest.approx(1.5), 0)


def test_a_trace_may_have_sub_agents_which_use_their_parents_session(tmp_path):
    helper = {"think_s": 1, "input_length": 640, "output_length": 9, "hash_runs": [[900, 10]]}
    (path := tmp_path / "trace.jsonl").write_text(
        json.dumps({"turns": [TURNS[0] | {"sub_agents": [[helper]]}]})
    )
    parent = next(next(open_workload(str(path)).users(1, 1)))
    ((child,),) = parent.request.sub_agents
    assert (child.request.session, shared(parent, child)) == (parent.request.session, 0)


def test_a_context_limit_ends_conversations_early():
    turns = list(islice(next(BUILT_IN["agents"].within(30_000).users(1, 1)), 200))
    assert 25_000 < max(turn.request.input_tokens for turn in turns) <= 30_000
    with pytest.raises(WorkloadError, match="starts within 100 tokens"):
        next(next(BUILT_IN["agents"].within(100).users(1, 1)))
