"""The default choice of decode endpoint: the one that holds the prompt if at ease, else the emptiest."""

from collections.abc import Mapping, Sequence

from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.jobs import Job

AT_EASE = 0.7
"""The share of its KV, and of the target time per token, up to which an endpoint keeps its sessions."""


def rank_decodes(
    job: Job, endpoints: Sequence[Endpoint], hits: Mapping[str, int], pin: str | None, tpot_target_s: float
) -> list[Endpoint]:
    """The endpoints that will do, best first."""
    if len(endpoints) < 2:
        return list(endpoints)
    prompt, count = job.prompt, len(endpoints)
    mean_requests = sum([each.load.requests for each in endpoints]) / count + 1

    def holds_well(endpoint: Endpoint) -> bool:
        load, size = endpoint.load, endpoint.spec.capacity_tokens
        calm = endpoint.tpot_s < AT_EASE * tpot_target_s and load.requests <= 1.25 * mean_requests + 4
        return endpoint.spec.caches and calm and (not size or load.tokens < AT_EASE * size)

    if pinned := [each for each in endpoints if each.name == pin and holds_well(each)]:
        return pinned
    mean_tokens = sum([each.load.tokens for each in endpoints]) / count + prompt.tokens
    sizes = [each.spec.capacity_tokens for each in endpoints if each.spec.capacity_tokens]
    mean_size = sum(sizes) / len(sizes) if sizes else 1.0

    def burden(endpoint: Endpoint) -> tuple[float, int]:
        load, size = endpoint.load, endpoint.spec.capacity_tokens or mean_size
        kv_share = (load.tokens + prompt.tokens) / mean_tokens * mean_size / size
        slowness = max(AT_EASE, endpoint.tpot_s / tpot_target_s)
        return (
            kv_share + (load.requests + 1) / mean_requests
        ) * slowness / endpoint.weight, endpoint.cache.tokens

    ranked = sorted(endpoints, key=burden)
    warmest = max(ranked, key=lambda each: hits.get(each.name, 0))
    gain = prompt.tokens_in(hits.get(warmest.name, 0)) - prompt.tokens_in(hits.get(ranked[0].name, 0))
    return [warmest] if gain > prompt.tokens / 4 and holds_well(warmest) else ranked
