"""What a vLLM server says about itself.

How it schedules shows only in `/server_info`, which must not be polled: the route exists only in dev mode,
and each call starts a dozen subprocesses until one call has finished.
"""

import re

from pdproxy.engines.base import Facts, kv_layout

RANK_NAMES = "rank_names"
"""In `Facts.details`: what a request calls each of the server's ranks. Empty if its metrics are off."""
HAS_OFFLOADING_FLAG = "has_offloading_flag"
"""In `Facts.details`: it runs with --kv-offloading-size, which replaces any other KV connector."""

_CACHE_CONFIG = re.compile(rb"^vllm:cache_config_info\{(.*)\}", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="([^"]*)"')
_STARTED = re.compile(rb"^process_start_time_seconds (\S+)", re.MULTILINE)
_RANK = re.compile(rb'^vllm:num_requests_running\{[^}]*\bengine="(\d+)"', re.MULTILINE)
_LOADED = re.compile(
    rb'^vllm:prompt_tokens_by_source_total\{[^}]*"external_kv_transfer"[^}]*\} [1-9]', re.MULTILINE
)
_PEER_TIER = re.compile(rb'^vllm:kv_offload_tiering_\w+\{[^}]*\btier="\d+:p2p"', re.MULTILINE)
_RUST_ENDING = b"# EOF"
_PYTHON_METRICS = (b"\npython_info", b"\nhttp_request_duration_highr_seconds")
_OWN_OFFLOAD_METRICS = b"\nvllm:kv_offload_"
_OFFLOAD_METRICS = (_OWN_OFFLOAD_METRICS, b"\nlmcache:")
_STORE_METRICS = (b"\nvllm:mooncake_store_", b"\nvllm:hf3fs_")


def read_metrics(raw: bytes, *, prefill: bool) -> Facts:
    """vLLM gives the size of its GPU cache in tokens. Of other tiers it shows only that they exist."""
    config, started = _CACHE_CONFIG.search(raw), _STARTED.search(raw)
    labels = dict(_LABEL.findall(config[1].decode(errors="replace"))) if config else {}
    numbers = {name: int(value) for name, value in labels.items() if value.isdecimal()}
    in_group = sorted(set(map(int, _RANK.findall(raw))))
    rank_names = _rank_names(raw, in_group)
    ranks = len(rank_names) or 1
    has_offloading_flag = labels.get("kv_offloading_size", "None") != "None"
    in_blocks = numbers.get("num_gpu_blocks", 0) * numbers.get("block_size", 0) // ranks
    shared_store = any(name in raw for name in _STORE_METRICS)
    offloads = (
        shared_store
        or has_offloading_flag
        or any(name in raw for name in _OFFLOAD_METRICS)
        # Nobody sends KV to a prefill server, so what it has loaded came from a tier.
        or (prefill and _LOADED.search(raw) is not None)
    )
    return Facts(
        capacity_tokens=numbers.get("kv_cache_size_tokens") or in_blocks or None,
        caches=labels.get("enable_prefix_caching") != "False",
        boot_id=started[1].decode(errors="replace") if started else None,
        ranks=ranks,
        kv_layout=kv_layout(page_size=numbers.get("block_size"), kv_dtype=labels.get("cache_dtype")),
        offloads=offloads,
        can_skip_host=_OWN_OFFLOAD_METRICS in raw,
        shared_store=shared_store,
        peer_tier=offloads and _PEER_TIER.search(raw) is not None,
        first_rank=min(in_group, default=0),
        details={RANK_NAMES: rank_names, HAS_OFFLOADING_FLAG: has_offloading_flag},
    )


def _rank_names(raw: bytes, in_group: list[int]) -> list[int | None]:
    """A server may have ranks 4 to 7 of a larger group. The Rust frontend knows them by those numbers, and
    the Python one as 0 to 3. Each refuses the other's, so an unknown frontend is left to choose for itself.
    """
    if raw.rstrip().endswith(_RUST_ENDING):
        return [*in_group]
    from_zero = 0 in in_group or any(name in raw for name in _PYTHON_METRICS)
    return [own if from_zero else None for own in range(len(in_group))]


def rank_name(facts: Facts, rank: int) -> int | None:
    names = facts.details.get(RANK_NAMES, ())
    return names[rank] if rank < len(names) else rank
