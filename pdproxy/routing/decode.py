"""Where a request is decoded: where its prompt is cached if there is room, else on the emptiest endpoint."""

from collections.abc import Sequence
from operator import attrgetter

from pdproxy.routing import tuning
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.index import Match
from pdproxy.routing.jobs import Job

_requests = attrgetter("load.requests")


def rank_decodes(
    job: Job, endpoints: Sequence[Endpoint], match: Match, pin: str | None, tpot_target_s: float
) -> list[Endpoint]:
    """The endpoints that will do, best first."""
    if len(endpoints) < 2:
        return list(endpoints)
    prompt = job.prompt
    requests = sum(map(_requests, endpoints))
    most_requests = 1.25 * (requests / len(endpoints) + 1) + 4

    def is_easy(each: Endpoint) -> bool:
        may_do = each.spec.caches and each.load.requests <= most_requests
        return may_do and each.strain(tpot_target_s) < tuning.AT_EASE

    for each in endpoints:
        if each.name == pin and is_easy(each):
            return [each]
    if caching := any(each.spec.caches for each in endpoints):
        easy = list(filter(is_easy, endpoints))
        if easy and 4 * prompt.tokens_in(match.known_blocks) > prompt.tokens:
            hits = {each: prompt.tokens_in(match.held_blocks(each.cache)) for each in easy}
            warmest = max(easy, key=hits.__getitem__)
            if hits[warmest] - prompt.tokens_in(match.shared_blocks()) > prompt.tokens / 4:
                return [warmest]
    sizes = [each.spec.capacity_tokens for each in endpoints if each.spec.capacity_tokens]
    mean_size = sum(sizes) / len(sizes) if sizes else 1.0

    def burden(endpoint: Endpoint) -> tuple[float, int]:
        load, size = endpoint.load, endpoint.spec.capacity_tokens or mean_size
        tokens = (load.tokens + prompt.tokens) * mean_size / size
        tokens += (load.requests + 1) * tuning.DECODE_REQUEST_TOKENS
        # Ranks in lockstep have one pace, so any difference between their own figures is noise.
        slowness = max(tuning.AT_EASE, endpoint.ranks[0].tpot_s / tpot_target_s)
        return tokens * slowness / endpoint.weight, endpoint.cache.tokens if caching else 0

    return sorted(endpoints, key=burden)
