"""What an SGLang server says about itself."""

import math
from dataclasses import replace
from typing import Any

from xxhash import xxh3_64_hexdigest

from pdproxy.apis.rawjson import dumps, loads
from pdproxy.apis.usage import count
from pdproxy.engines.base import Facts, kv_layout
from pdproxy.engines.metrics import samples

ANSWERS_ALONE = "prefill_answers_alone"
"""In `Facts.details`: a prefill server computes a one-token request that names no decode server."""
TRACKS_SESSIONS = "enable_session_radix_cache"
"""In `Facts.details`: it evicts the prompts of ended sessions first."""

# Only these policies make room in a step for short prompts while a long one is being computed.
_INTERLEAVING_POLICIES = ("shortest-prefill-first", "uniboost")
_OTHER_CACHES = ("enable_lmcache", "enable_flexkv")


def read_server_info(raw: bytes, *, prefill: bool) -> Facts:
    info = loads(raw)  # It can hold the engine's keys too: take what is needed, and keep nothing else.
    keeps_cache = prefill or info.get("disaggregation_decode_enable_radix_cache")
    ranks = (count(info, "dp_size") or 1) * (count(info, "attn_dp_size") or 1)
    hicache, policy = info.get("enable_hierarchical_cache"), info.get("schedule_policy")
    shared_store = bool(
        (hicache and info.get("hicache_storage_backend")) or info.get("enable_unified_cache_external_linker")
    )
    return Facts(
        capacity_tokens=count(info, "max_total_num_tokens"),
        caches=bool(keeps_cache) and not info.get("disable_radix_cache"),
        bootstrap_port=count(info, "disaggregation_bootstrap_port"),
        boot_id=_boot_id(info),
        ranks=ranks,
        kv_layout=kv_layout(page_size=info.get("page_size"), kv_dtype=info.get("kv_cache_dtype")),
        details={flag: info.get(flag) is True for flag in (ANSWERS_ALONE, TRACKS_SESSIONS)},
        host_capacity_tokens=_host_capacity_tokens(info) if hicache else None,
        offloads=bool(hicache or shared_store or any(map(info.get, _OTHER_CACHES))),
        shared_store=shared_store,
        interleaves=None if policy is None else policy in _INTERLEAVING_POLICIES,
        # The engine has already divided its flag among the ranks. With chunking off the value is -1.
        step_tokens=count(info, "chunked_prefill_size") or None,
        # Attention ranks share their expert layers. The replicas of plain `--dp-size` share nothing.
        lockstep=(count(info, "attn_dp_size") or 1) > 1
        or bool(ranks > 1 and info.get("enable_dp_attention")),
        context_tokens=count(info, "max_req_input_len"),
    )


def read_metrics(raw: bytes, facts: Facts) -> Facts:
    """The real size of the host tier, which `/server_info` may give only in gigabytes."""
    sizes = [
        each.value for each in samples(raw, "sglang:hicache_host_total_tokens") if 1 <= each.value < math.inf
    ]
    return replace(facts, host_capacity_tokens=int(min(sizes))) if sizes else facts


def _host_capacity_tokens(info: Any) -> int | None:
    if reported := count(info, "hicache_host_total_tokens"):
        return reported
    ratio, gpu_tokens = info.get("hicache_ratio"), count(info, "max_total_num_tokens")
    # A size in gigabytes overrides the ratio. With a memory fraction, the engine may have lowered the ratio.
    if info.get("hicache_size") or info.get("hicache_host_memory_fraction"):
        return None
    return int(ratio * gpu_tokens) if gpu_tokens and isinstance(ratio, int | float) and ratio > 0 else None


def _boot_id(info: Any) -> str | None:
    """SGLang has no start time. Its seed is new at each start unless `--random-seed` fixes it, and the
    durations that it measured while starting never repeat.
    """
    marks = [info.get("random_seed"), info.get("startup_time")]
    return None if marks == [None, None] else xxh3_64_hexdigest(dumps(marks))
