"""Plays the same requests through pdsim's model of Dynamo and through Dynamo's own offline replay.

The replay has Dynamo's real KV router and its own model of vLLM. Answers are cut to two tokens, so that
the comparison is of prefill alone.
"""

import json
import os
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from bench.model_checks.common import arrivals, workload_argument
from bench.tables import print_table
from pdsim.model.scenario import Hardware, Scenario
from pdsim.model.simulation import quantile, simulate
from pdsim.workloads import Request, Turn, Workload
from tests.real_engines.install import Venv, cached

VERSION = "1.6.1"
BLOCK, BATCH_TOKENS, PREFILLS = 512, 8192, 8
SLOWDOWN = 5
"""Dynamo's default engine is slowed by this much, which brings it near 10,000 tokens a second."""
CASES = (
    ("round-robin", 686_000, 24),
    ("dynamo", 686_000, 48),
    ("dynamo", 686_000, 64),
    ("dynamo", 3_000_000, 128),
)
"""A policy, each endpoint's KV in tokens, and the number of conversations."""


def replay(requests, policy: str, kv_tokens: int) -> list[tuple[int, int, float, float]]:
    """Each request's length, cached tokens, arrival time and TTFT."""
    engine = {"block_size": BLOCK, "max_num_batched_tokens": BATCH_TOKENS}
    prefill = {"worker_type": "prefill", "num_gpu_blocks": kv_tokens // BLOCK, "speedup_ratio": 1 / SLOWDOWN}
    decode = {"worker_type": "decode", "num_gpu_blocks": 20_000, "speedup_ratio": 1000}
    options = {
        "prefill_engine_args": {"engine": engine | prefill},
        "decode_engine_args": {"engine": engine | decode},
        "num_prefill_workers": PREFILLS,
        "num_decode_workers": 4,
        "router_mode": "kv_router" if policy == "dynamo" else "round_robin",
        "trace_block_size": BLOCK,
    }
    python = (
        cached(f"dynamo-{VERSION}", lambda folder: Venv(folder).install(f"ai-dynamo-runtime=={VERSION}"))
        / "bin/python"
    )
    with tempfile.TemporaryDirectory() as folder:
        trace, results = Path(folder, "trace.jsonl"), Path(folder, "results.json")
        trace.write_text("".join(json.dumps(line) + "\n" for line in as_mooncake(requests)))
        script = Path(__file__).with_name("dynamo_replay.py")
        subprocess.run(
            [python, "-P", script, trace, json.dumps(options), results],
            check=True,
            env=os.environ | {"DYN_LOG": "error"},
        )
        return [
            (size, hit, at / 1000, ttft / 1000) for size, hit, at, ttft in json.loads(results.read_text())
        ]


def as_mooncake(requests):
    small: dict[object, int] = {}
    for number, (at_s, request) in enumerate(requests):
        ids: list[object] = [*request.block_ids(BLOCK // 64)]
        ids += [(number, at) for at in range(len(ids), -(-request.input_tokens // BLOCK))]
        lengths = {"input_length": request.input_tokens, "output_length": request.output_tokens}
        yield {
            "timestamp": 1000 * at_s,
            **lengths,
            "hash_ids": [small.setdefault(each, len(small)) for each in ids],
        }


def fitted_scenario(kv_tokens: int) -> Scenario:
    """A fleet whose step takes as long as Dynamo's, for a lone short prompt and for a full step."""
    lone = [(60.0 * at, Request(size, 2, ())) for at, size in enumerate((BLOCK, BATCH_TOKENS))]
    short_s, full_s = sorted(ttft_s for *_, ttft_s in replay(lone, "round-robin", kv_tokens))
    speed = (BATCH_TOKENS - BLOCK) / (full_s - short_s)
    return Scenario(
        (Hardware(speed, kv_tokens, short_s - BLOCK / speed),) * PREFILLS,
        (Hardware(speed, 20_000 * BLOCK, 1e-5, 0),) * 4,
        batch_tokens=BATCH_TOKENS,
        overlap=False,  # Dynamo's model of the engine plans one step at a time.
        page_tokens=BLOCK,
        tokenize_tokens_per_s=1e12,
        transfer_tokens_per_s=1e12,
        duration_s=2700,
    )


def figures(results) -> list[str]:
    ttfts = sorted(ttft_s for *_, ttft_s in results)
    hits = sum(hit for _, hit, *_ in results) / sum(size for size, *_ in results)
    in_target = sum(ttft_s <= 5 for ttft_s in ttfts) / len(ttfts)
    return [
        f"{in_target:.1%}",
        f"{hits:.1%}",
        *(f"{quantile(ttfts, share):.2f}" for share in (0.5, 0.9, 0.99)),
    ]


def compare(workload, policy: str, kv_tokens: int, load: int) -> list:
    scenario = fitted_scenario(kv_tokens)
    timed = arrivals(workload, load, replace(scenario, decodes=Scenario().decodes))
    requests = [(at_s, request._replace(output_tokens=2, sub_agents=())) for at_s, request in timed]
    fixed = Workload("fixed", "", lambda *_: (iter([Turn(*each)]) for each in requests), False, 1)
    flights = simulate(fixed, 1, policy, scenario, seed=1).flights
    ours = [
        (f.request.input_tokens, f.request.input_tokens - f.computed_tokens, 0, f.ttft_s) for f in flights
    ]
    counted_from = scenario.warm_up_share * scenario.duration_s
    theirs = [each for each in replay(requests, policy, kv_tokens) if each[2] >= counted_from]
    pairs = (" / ".join(pair) for pair in zip(figures(ours), figures(theirs), strict=True))
    return [f"`{policy}`, {kv_tokens:,} tokens of KV", load, *pairs]


def main() -> None:
    workload = workload_argument(__doc__)
    columns = ["Conversations", "In target", "Cache hits", "TTFT p50 (s)", "p90", "p99"]
    print_table([f"pdsim / Dynamo {VERSION}", *columns], (compare(workload, *case) for case in CASES))


if __name__ == "__main__":
    main()
