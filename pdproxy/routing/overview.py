"""What routing believes about a pool, as plain values for operators. None stands for unknown."""

import math
from collections import Counter
from typing import Any

from pdproxy.routing.claims import ADMISSION_QUEUE, Waiting
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.jobs import Scheduling
from pdproxy.routing.router import Router


def beliefs(router: Router, now: float) -> dict[str, Any]:
    """The counts of waiting conversations cover all replicas. The longest wait is this replica's."""
    computing, admission = router.fleet.computing, router.admission
    elsewhere = router.fleet.mirror.waiting_elsewhere.get(ADMISSION_QUEUE, Waiting(0, 0, 0.0))
    modes = Counter((each.scheduling.value, _scheduling_source(router, each)) for each in computing)
    scheduling, source = modes.most_common(1)[0][0] if modes else (Scheduling.UNKNOWN.value, None)
    return {
        "scheduling": scheduling,
        "scheduling_source": source,
        "shared_store": router.learning.has_store,
        "waiting_conversations": len(admission) + elsewhere.requests,
        "waiting_conversation_tokens": admission.tokens + elsewhere.work,
        "longest_conversation_wait_s": admission.longest_wait_s(now),
        "conversations_held_total": admission.held_total,
        "working_set_tokens": round(sum(admission.live_tokens(each, now) for each in computing)),
        "cache_capacity_tokens": _known(sum(each.cache.capacity_tokens for each in computing)),
        "endpoints": {name: _endpoint(router, each, now) for name, each in router.fleet.endpoints.items()},
    }


def _endpoint(router: Router, endpoint: Endpoint, now: float) -> dict[str, Any]:
    cache, gpu = endpoint.cache, endpoint.spec.capacity_tokens
    cached = round(min(cache.tokens, cache.capacity_tokens))
    tiers = [{"name": "gpu", "capacity_tokens": gpu, "cached_tokens": min(cached, gpu or cached)}]
    # Depths are estimates, so hits a little beyond the GPU's capacity do not show another tier.
    if gpu and (endpoint.spec.offload_tokens or endpoint.capacity.at_least > 1.2 * gpu):
        beyond = _known(cache.capacity_tokens - gpu)
        tiers.append({"name": "offload", "capacity_tokens": beyond, "cached_tokens": max(0, cached - gpu)})
    slices = router.pacing.can_slice(endpoint)
    return {
        "tiers": tiers,
        "cache_capacity_tokens": _known(cache.capacity_tokens),
        "cached_tokens": cached,
        "scheduling": endpoint.scheduling.value,
        "slice_tokens": router.pacing.slice_tokens(endpoint) if slices else None,
        "backlog_s": endpoint.backlog_s(now),
        "tokens_per_s": endpoint.tokens_per_s,
        "tpot_s": endpoint.tpot_s or None,
    }


def _scheduling_source(router: Router, endpoint: Endpoint) -> str | None:
    if router.settings.engine_scheduling != "auto":
        return "setting"
    if endpoint.spec.scheduling is not Scheduling.UNKNOWN:
        return "reported"
    return None if endpoint.scheduling is Scheduling.UNKNOWN else "observed"


def _known(tokens: float) -> int | None:
    return round(tokens) if 0 < tokens < math.inf else None
