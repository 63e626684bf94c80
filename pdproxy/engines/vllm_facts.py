"""What a vLLM server says about itself.

How it schedules shows only in `/server_info`, which must not be polled: the route exists only in dev mode,
and each call starts a dozen subprocesses until one call has finished.
"""

from pdproxy.engines.base import Facts, kv_layout
from pdproxy.engines.metrics import samples

RANK_NAMES = "rank_names"
"""In `Facts.details`: what a request calls each of the server's ranks. Empty if its metrics are off."""
HAS_OFFLOADING_FLAG = "has_offloading_flag"
"""In `Facts.details`: it runs with --kv-offloading-size, which replaces any other KV connector."""

_RUST_ENDING = b"# EOF"
_PYTHON_METRICS = (b"\npython_info", b"\nhttp_request_duration_highr_seconds")
_OWN_OFFLOAD_METRICS = b"\nvllm:kv_offload_"
_OFFLOAD_METRICS = (_OWN_OFFLOAD_METRICS, b"\nlmcache:")
_STORE_METRICS = (b"\nvllm:mooncake_store_", b"\nvllm:hf3fs_")


def read_metrics(raw: bytes, *, prefill: bool, pushes: bool) -> Facts:
    """vLLM gives the size of its GPU cache in tokens. Of other tiers it shows only that they exist."""
    config, started = samples(raw, "vllm:cache_config_info"), samples(raw, "process_start_time_seconds")
    labels = config[0].labels if config else {}
    numbers = {name: int(value) for name, value in labels.items() if value.isdecimal()}
    engines = {each.labels.get("engine", "") for each in samples(raw, "vllm:num_requests_running")}
    in_group = sorted(map(int, filter(str.isdecimal, engines)))
    tiers = (each.labels.get("tier", "") for each in samples(raw, r"vllm:kv_offload_tiering_\w+"))
    rank_names = _rank_names(raw, in_group)
    ranks = len(rank_names) or 1
    has_offloading_flag = labels.get("kv_offloading_size", "None") != "None"
    in_blocks = numbers.get("num_gpu_blocks", 0) * numbers.get("block_size", 0) // ranks
    shared_store = any(name in raw for name in _STORE_METRICS)
    has_tier = shared_store or has_offloading_flag or any(name in raw for name in _OFFLOAD_METRICS)
    loaded = loaded_tokens(raw)
    # Nobody sends KV to a prefill server, so what it has loaded came from a tier, unless it was a decode.
    offloads = has_tier or (prefill and (loaded or 0) > 0)
    was_handed_kv = None if loaded is None or (prefill and has_tier) else loaded > 0
    if prefill and not pushes and (reads := samples(raw, "vllm:nixl_xfer_time_seconds_count")):
        was_handed_kv = any(each.value for each in reads)
    peer_tier = offloads and any(tier.endswith(":p2p") for tier in tiers)
    return Facts(
        capacity_tokens=numbers.get("kv_cache_size_tokens") or in_blocks or None,
        caches=labels.get("enable_prefix_caching") != "False",
        boot_id=repr(started[0].value) if started else None,
        ranks=ranks,
        kv_layout=kv_layout(page_size=numbers.get("block_size"), kv_dtype=labels.get("cache_dtype")),
        offloads=offloads,
        can_skip_host=_OWN_OFFLOAD_METRICS in raw,
        shared_store=shared_store,
        peer_tier=peer_tier,
        was_handed_kv=was_handed_kv,
        first_rank=min(in_group, default=0),
        details={RANK_NAMES: rank_names, HAS_OFFLOADING_FLAG: has_offloading_flag},
    )


def loaded_tokens(raw: bytes) -> float | None:
    """The prompt tokens whose KV came from another server or from a tier. None if it does not count them."""
    by_source = samples(raw, "vllm:prompt_tokens_by_source_total")
    counts = [each.value for each in by_source if each.labels.get("source") == "external_kv_transfer"]
    return sum(counts) if counts else None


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
