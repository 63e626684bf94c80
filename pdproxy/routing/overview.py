"""What routing knows and believes about a pool, as plain values for operators. None stands for unknown."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from pdproxy.routing.claims import DECODE, FLEX, PREFILL, Role
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.jobs import Scheduling
from pdproxy.routing.scheduler import FOR_DECODE, Scheduler


def queued(scheduler: Scheduler, prefix: str = "", *, flex: bool = False) -> tuple[int, int]:
    """The requests and the tokens in all replicas' lines whose names begin so: flex lines, or the rest."""
    here = [(name, line.requests, line.tokens) for name, line in scheduler.queue.lines.items()]
    elsewhere = [
        (name, each.requests, each.work) for name, each in scheduler.fleet.mirror.waiting_elsewhere.items()
    ]
    lines = [
        each for each in here + elsewhere if each[0].startswith(prefix) and each[0].endswith(FLEX) == flex
    ]
    return sum(requests for _, requests, _ in lines), sum(tokens for _, _, tokens in lines)


def queue_figures(scheduler: Scheduler) -> dict[str, int]:
    """What waits in any replica or in an engine's own queue. Flex work is counted apart."""
    requests, tokens = queued(scheduler)
    in_no_line = len(scheduler.limits.waits) - sum(line.requests for line in scheduler.queue.lines.values())
    in_engines = sum(each.engine_queue for each in scheduler.fleet.endpoints.values())
    return {
        "queued_requests": requests + in_no_line + in_engines,
        "engine_queued_requests": in_engines,
        "queued_tokens": tokens,
        "queued_flex_requests": queued(scheduler, flex=True)[0],
    }


def saturation(scheduler: Scheduler, now: float) -> dict[Role, float]:
    """How full each role is, over all replicas: 1 is full, and so is a role with no usable endpoint.

    Lent work counts for the role that lacks the room, so that an autoscaler still corrects the ratio.
    Flex work does not count.
    """
    prefills, decodes = scheduler.fleet.by_role[PREFILL], scheduler.fleet.by_role[DECODE]
    settings, ratios = scheduler.settings, dict.fromkeys(Role, 1.0)
    if prefills:
        lent_s = sum(each.lent.work / each.tokens_per_s for each in decodes) / len(prefills)
        ratios[PREFILL] = (_backlog_s(prefills, now) + lent_s) / settings.ttft_target
    if decodes:
        requests, tokens = queued(scheduler, FOR_DECODE)
        for each in decodes:
            requests += each.load.requests + each.waiting(each.short)[0] + each.waiting(each.long)[0]
            tokens += each.load.tokens
        for each in (*prefills, *decodes):
            requests, tokens = requests - each.flex.requests, tokens - each.flex.tokens
        # An endpoint whose limit is unknown is taken to be like the others.
        sizes = [each.spec.capacity_tokens for each in decodes if each.spec.capacity_tokens]
        batches = [each.batch.largest for each in decodes if each.batch.places < math.inf]
        tpot_s = fmean(each.tpot_s if each.load.requests else 0.0 for each in decodes)
        ratios[DECODE] = max(
            _backlog_s(decodes, now) / settings.ttft_target,
            tokens / fmean(sizes) / len(decodes) if sizes else tpot_s / settings.tpot_target * bool(requests),
            requests / fmean(batches) / len(decodes) if batches else 0.0,
            _with_lent(decodes, prefills),
        )
    return ratios


def _with_lent(decodes: Sequence[Endpoint], prefills: Sequence[Endpoint]) -> float:
    """While prefill lends, decode counts as full, and as fuller by the share that is lent."""
    lent = sum(each.lent.requests for each in prefills)
    return 1 + lent / max(1, sum(each.load.requests for each in decodes)) if lent else 0.0


def _backlog_s(endpoints: Sequence[Endpoint], now: float) -> float:
    """While an endpoint finishes nothing, each of its requests is taken to need as long again."""
    return fmean(
        max(each.backlog_s(now), each.quiet_s(now) * each.prompts) * (each.load.work > each.flex.work)
        + (each.waiting(each.short)[1] + each.waiting(each.long)[1]) / each.tokens_per_s
        for each in endpoints
    )


def beliefs(scheduler: Scheduler, now: float) -> dict[str, Any]:
    """The counts of waiting conversations cover all replicas. The longest wait is this replica's."""
    computing, settings = scheduler.fleet.computing, scheduler.settings
    modes = Counter(scheduler.pacing.scheduling(each) for each in computing)
    scheduling = modes.most_common(1)[0][0] if modes else Scheduling.UNKNOWN
    source = "reported" if settings.engine_scheduling == "auto" else "setting"
    held = [each.waiting(each.long) for each in computing if scheduler.pacing.holds_back(each)]
    return {
        "scheduling": scheduling.value,
        "scheduling_source": None if scheduling is Scheduling.UNKNOWN else source,
        "shared_store": scheduler.learning.has_store,
        "waiting_conversations": sum(requests for requests, _ in held),
        "waiting_conversation_tokens": sum(tokens for requests, tokens in held if requests),
        "longest_conversation_wait_s": max(
            (job.waited_s(now) for job in scheduler.limits.waits if job.was_held), default=0.0
        ),
        "conversations_held_total": scheduler.held_total,
        "working_set_tokens": round(sum(each.cache.live_tokens(now) for each in computing)),
        "cache_capacity_tokens": _known(sum(each.cache.capacity_tokens for each in computing)),
        "endpoints": {
            name: _endpoint(scheduler, each, now) for name, each in scheduler.fleet.endpoints.items()
        },
    }


def _endpoint(scheduler: Scheduler, endpoint: Endpoint, now: float) -> dict[str, Any]:
    cache, gpu, pacing = endpoint.cache, endpoint.spec.capacity_tokens, scheduler.pacing
    cached = round(min(cache.tokens, cache.capacity_tokens))
    tiers = [{"name": "gpu", "capacity_tokens": gpu, "cached_tokens": min(cached, gpu or cached)}]
    # Depths are estimates, so hits a little beyond the GPU's capacity do not show another tier.
    if gpu and (endpoint.spec.offload_tokens or endpoint.capacity.at_least > 1.2 * gpu):
        beyond = _known(cache.capacity_tokens - gpu)
        tiers.append({"name": "offload", "capacity_tokens": beyond, "cached_tokens": max(0, cached - gpu)})
    in_lines = endpoint.waiting(endpoint.short)[0] + endpoint.waiting(endpoint.long)[0]
    return {
        "queued_requests": in_lines + endpoint.engine_queue,
        "tiers": tiers,
        "cache_capacity_tokens": _known(cache.capacity_tokens),
        "cached_tokens": cached,
        "scheduling": pacing.scheduling(endpoint).value,
        "slice_tokens": pacing.slice_tokens(endpoint) if pacing.can_slice(endpoint, now) else None,
        "backlog_s": endpoint.backlog_s(now),
        "tokens_per_s": endpoint.tokens_per_s,
        "tpot_s": endpoint.tpot_s or None,
    }


def _known(tokens: float) -> int | None:
    return round(tokens) if 0 < tokens < math.inf else None
