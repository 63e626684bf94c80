"""The parts of `make bench-agentx` that need no engine: reading aiperf's records, and the prediction."""

import json

import pytest

from bench.agentx import load, predicted
from bench.agentx.fleets import FLEETS


def record(phase, ended_s, error=None, cancelled=False, **metrics):
    metrics = {
        "time_to_first_token": 2000,
        "usage_prompt_tokens": 900,
        "usage_completion_tokens": 50,
    } | metrics
    metadata = {
        "benchmark_phase": phase,
        "was_cancelled": cancelled,
        "source_trace_id": "a",
        "source_outer_idx": 3,
    }
    metadata |= {"request_start_ns": 0, "request_end_ns": ended_s * 10**9}
    return {"metadata": metadata, "metrics": {k: {"value": v} for k, v in metrics.items()}, "error": error}


def test_failed_and_unfinished_requests_are_counted_apart_from_the_answers():
    records = [
        record("warmup", 1),
        record("warmup", 1, usage_completion_tokens=None),
        record("profiling", 10),
        record("profiling", 20, time_to_first_token=4000),
        record("profiling", 30, error={"code": 503}),
        record("profiling", 40, osl_mismatch_diff_pct=-50),
        record("profiling", 50, cancelled=True),
    ]
    result = load.read_records(records, sent=6)
    assert [result[name] for name in ("answered", "failed", "failed_in_warm_up", "unfinished")] == [
        2,
        3,
        1,
        2,
    ]
    assert [result[name] for name in ("requests_per_s", "output_tokens_per_s", "ttft_mean_s")] == [0.1, 5, 3]


@pytest.mark.parametrize(
    "fleet", [name for name, each in FLEETS.items() if not (each.drains or each.flex_workers)]
)
def test_the_prediction_counts_only_the_turns_after_the_warm_up(fleet, tmp_path):
    turns = [
        {"t": 10 * turn, "type": "n", "in": 64 * blocks, "out": 2, "hash_ids": list(range(blocks))}
        for turn, blocks in enumerate(range(200, 220))
    ]
    for name in "ab":
        (tmp_path / f"{name}.json").write_text(json.dumps({"requests": turns}))
    run = {"fleet": fleet, "seed": 1, "conversations": 2, "duration_s": 35, "traces": str(tmp_path)}
    for router in ("pdproxy", *FLEETS[fleet].rivals):
        result = predicted.predict(run | {"router": router, "warmed_turns": {"a": 3, "b": 9}})
        assert (result["answered"], result["failed"], result["unfinished"]) == (8, 0, 0)
        assert result["cache_hits"] > 0.95
