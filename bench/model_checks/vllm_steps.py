"""Runs inside vLLM's environment: plays requests through its own Scheduler, with no model behind it.

Arguments: the model's folder, a JSON file of cases, and the JSON file to write.
"""

import json
import sys
from collections import deque
from pathlib import Path

import torch
from vllm.config import CacheConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

BLOCK = 64
LONGEST = 150_000


def make_scheduler(model: str, case: dict) -> Scheduler:
    overrides = {"max_position_embeddings": LONGEST}
    config = VllmConfig(
        model_config=ModelConfig(
            model, max_model_len=LONGEST, hf_overrides=overrides, skip_tokenizer_init=True
        ),
        scheduler_config=SchedulerConfig(
            max_num_batched_tokens=case["batch_tokens"],
            long_prefill_token_threshold=case["long_prefill_tokens"] or 0,
            max_model_len=LONGEST,
            is_encoder_decoder=False,
            async_scheduling=False,
        ),
        cache_config=CacheConfig(block_size=BLOCK, enable_prefix_caching=True),
    )
    blocks = config.cache_config.num_gpu_blocks = (
        case["kv_tokens"] // BLOCK + 1
    )  # vLLM keeps one for padding.
    spec = FullAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.float32)
    caches = KVCacheConfig(blocks, [], [KVCacheGroupSpec(["layer"], spec)])
    return Scheduler(config, caches, StructuredOutputManager(config), BLOCK)


def make_request(number: int, tokens: int, runs: list) -> Request:
    ids = []
    for first, count in runs:
        for block in range(first, first + count):
            ids += [block] * BLOCK
    ids += [2**62 + number] * (tokens - len(ids))
    hasher = get_request_block_hasher(BLOCK, sha256)
    return Request(str(number), ids, SamplingParams(max_tokens=1), None, block_hasher=hasher)


def play(scheduler: Scheduler, case: dict) -> dict:
    """A step takes as long as it would in pdsim, so only the scheduling and the cache can differ."""
    due, now = deque(enumerate(case["requests"])), 0.0
    steps, computed, done_at = [], [0] * len(due), [0.0] * len(due)
    preempted = 0
    while due or scheduler.has_unfinished_requests():
        if not scheduler.has_unfinished_requests():
            now = max(now, due[0][1][0])
        while due and due[0][1][0] <= now:
            number, (_, tokens, runs) = due.popleft()
            scheduler.add_request(make_request(number, tokens, runs))
        step = scheduler.schedule()
        steps.append(step.total_num_scheduled_tokens)
        preempted += len(step.preempted_req_ids or ())
        now += case["step_s"] + steps[-1] / case["tokens_per_s"]
        names, sampled = list(step.num_scheduled_tokens), []
        for name in names:
            request = scheduler.requests[name]
            computed[int(name)] += step.num_scheduled_tokens[name]
            done_at[int(name)] = now
            sampled.append([1] if request.num_computed_tokens >= request.num_prompt_tokens else [])
        indexes = {name: at for at, name in enumerate(names)}
        scheduler.update_from_output(step, ModelRunnerOutput(names, indexes, sampled))
    return {"steps": steps, "computed": computed, "done_at": done_at, "preempted": preempted}


if __name__ == "__main__":
    model_folder, cases, results = sys.argv[1:]
    init_none_hash(sha256)
    played = [play(make_scheduler(model_folder, case), case) for case in json.loads(Path(cases).read_text())]
    Path(results).write_text(json.dumps(played))
