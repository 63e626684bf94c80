"""What can be set on a simulated engine. The defaults for size and speed are the reference fleet's."""

import math
from dataclasses import dataclass, field
from typing import Any

ROLES = ("prefill", "decode", "whole")
_CHOICES = {
    "reasoning_parser": ("none", "shown", "hidden"),
    "final_message": ("open", "trimmed", "closed", "rewritten"),
    "scheduling": ("arrival", "shortest", "capped"),
}


def _setting(default: Any, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(kw_only=True)
class Settings:
    model: str = _setting("sim", "the served model name")
    version: str = _setting("", "the engine's version; empty means the release that it imitates")
    weights: str = _setting("default", "the version of the weights; each gives other answers")
    api_key: str = _setting("", "the bearer key that requests must carry")
    admin_api_key: str = _setting("", "the key without which SGLang refuses pauses and new weights")
    max_model_len: int = _setting(300_000, "the longest prompt, in tokens")
    answer_tokens: int = _setting(64, "where an answer ends unless max_tokens or ignore_eos says otherwise")
    reasoning_tokens: int = _setting(0, "the words in a think block that starts every answer")
    special_token_at: int = _setting(0, "which token of every answer is a special one that clients never see")
    most_output_tokens: int = _setting(0, "the server's own limit on every answer; 0 means none")
    default_penalty: float = _setting(0.0, "the server's own presence penalty, which counts only new output")
    reasoning_parser: str = _setting("none", "none; shown, to send reasoning apart from the text; or hidden")
    tool_parser: bool = _setting(True, "vLLM has --enable-auto-tool-choice and a --tool-call-parser")
    final_message: str = _setting(
        "open",
        "how the template renders an assistant message that is to be continued: open; trimmed; closed, as "
        "DeepSeek's renderer does; or rewritten, with an ended think block before it, as Qwen3's does",
    )
    drops_old_reasoning: bool = _setting(
        False, "the template keeps reasoning only after the last message from a person, as Qwen3's does"
    )

    speed: float = _setting(math.inf, "how many times faster than real time to run; inf never waits")
    prefill_tokens_per_s: float = _setting(0.0, "prefill rate; 0 means 10,160, or 8,660 on a decode engine")
    prefill_overhead_s: float = _setting(0.02, "the fixed cost of each prefill step")
    step_tokens: int = _setting(0, "the prompt tokens of one rank's step; 0 computes a whole prompt in each")
    scheduling: str = _setting(
        "arrival",
        "which prompts get a step's tokens: arrival, the oldest; shortest, those with the least work left; "
        "or capped, the oldest, with at most prompt_step_tokens each while others wait",
    )
    prompt_step_tokens: int = _setting(1024, "the cap of `capped`: vLLM's --long-prefill-token-threshold")
    step_s: float = _setting(0.02, "the fixed cost of a decode step")
    step_per_request_s: float = _setting(0.00015, "what each running request adds to a decode step")
    tokens_per_step: int = _setting(1, "tokens in each step and event, as under speculative decoding")
    event_gap_s: float = _setting(0.015, "steps shorter than this, in real time, share an event")
    transfer_tokens_per_s: float = _setting(700_000.0, "KV transfer rate")
    kv_tokens: int = _setting(0, "one rank's KV capacity; 0 means 686,000, or 1,370,000 on a decode engine")
    max_requests: int = _setting(0, "the most requests in a decode batch; 0 means any number")
    host_kv_tokens: int = _setting(0, "one rank's KV capacity in host memory, with its copy of the GPU's")
    host_tokens_per_s: float = _setting(850_000.0, "the rate at which KV is loaded from host memory")
    peer_tier: bool = _setting(
        False, "vLLM pulls prefixes from the host tiers of its peers, and serves its own"
    )
    block_tokens: int = _setting(16, "the size of a prefix cache block")
    ranks: int = _setting(1, "data-parallel ranks of vLLM or SGLang, each with a prefix cache of its own")
    lockstep: bool = _setting(True, "the ranks wait for each other at every prefill step")
    slots: int = _setting(4, "llama.cpp's slots")
    shared_dir: str = _setting("", "the folder that holds llama.cpp's slot files, or vLLM's shared store")
    auth_key: str = _setting("", "the key with which TensorRT-LLM's handoffs must be signed")

    lease_s: float = _setting(30.0, "how long a finished prefill is held for decode")
    room_timeout_s: float = _setting(300.0, "how long an SGLang leg waits for its partner")
    keep_alive_s: float = _setting(5.0, "how long an idle connection stays open")
    recompute: bool = _setting(False, "after a failed transfer, vLLM prefills locally")
    carries_cached: bool = _setting(False, "decode reports prefill's cached tokens, not the whole prompt")
    reports_cached: bool = _setting(True, "usage includes cached tokens")
    reports_capacity: bool = _setting(True, "/metrics and /server_info give the KV capacity")
    reports_tiers: bool = _setting(True, "metrics, server info and usage show that there is a host tier")
    kv_offloading_size: float = _setting(0.0, "as vLLM's flag, which replaces its transfer connector")
    log_stats: bool = _setting(True, "vLLM has metrics of its own, as without --disable-log-stats")
    first_rank: int = _setting(0, "the number of vLLM's first rank in a group that spans servers")
    rust_frontend: bool = _setting(False, "vLLM wants a rank's number in the group, and not in the server")
    scale_out: bool = _setting(False, "vLLM has its render and token-id routes, as with --enable-scale-out")
    dev_mode: bool = _setting(
        False, "vLLM has /server_info and the routes for trainers, as with VLLM_SERVER_DEV_MODE=1"
    )
    answers_alone: bool = _setting(True, "SGLang's prefill answers a one-token request that names no decode")
    session_cache: bool = _setting(False, "SGLang tracks sessions, as with --enable-session-radix-cache")
    log_size: int = _setting(256, "how many received requests to remember")

    def __post_init__(self) -> None:
        sizes = ("block_tokens", "max_model_len", "ranks", "slots", "prompt_step_tokens")
        for name in ("speed", "tokens_per_step", "transfer_tokens_per_s", "host_tokens_per_s", *sizes):
            if not getattr(self, name) > 0:
                raise ValueError(f"{name} must be above 0")
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}")
        if self.scheduling != "arrival" and not self.step_tokens:
            raise ValueError(f"scheduling {self.scheduling} needs step_tokens")
        if self.peer_tier and not self.host_kv_tokens:
            raise ValueError("peer_tier needs host_kv_tokens")
        for name, value in vars(self).items():
            if isinstance(value, int | float) and not value >= 0:
                raise ValueError(f"{name} must not be negative")

    def fill_in(self, role: str) -> None:
        """Give the settings that depend on the role their defaults."""
        self.prefill_tokens_per_s = self.prefill_tokens_per_s or (8_660 if role == "decode" else 10_160)
        self.kv_tokens = self.kv_tokens or (1_370_000 if role == "decode" else 686_000)
