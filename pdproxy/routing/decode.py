"""The default choice of decode endpoint: the one that holds the prompt if at ease, else the emptiest."""

from collections.abc import Mapping, Sequence

from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.jobs import Job

COMFORT = 0.7


def rank_decodes(
    job: Job, endpoints: Sequence[Endpoint], hits: Mapping[str, int], pin: str | None, tpot_target_s: float
) -> list[Endpoint]:
    """The endpoints with KV to spare for the job, best first."""
    tokens = job.prompt.tokens
    roomy = list(endpoints)
    if len(roomy) < 2:
        return roomy
    count = len(roomy)
    mean_tokens = sum(each.load.tokens for each in roomy) / count + tokens
    mean_requests = sum(each.load.requests for each in roomy) / count + 1
    sizes = [each.target.capacity_tokens for each in roomy if each.target.capacity_tokens]
    mean_size = sum(sizes) / len(sizes) if sizes else 1.0

    def burden(endpoint: Endpoint) -> float:
        load, size = endpoint.load, endpoint.target.capacity_tokens or mean_size
        share = (load.tokens + tokens) / mean_tokens * mean_size / size + (load.requests + 1) / mean_requests
        return share / endpoint.weight * max(COMFORT, endpoint.tpot_s / tpot_target_s)

    roomy.sort(key=lambda each: (burden(each), each.cache.tokens))
    home = max(roomy, key=lambda each: (each.name == pin, hits.get(each.name, 0)))
    gain = job.prompt.tokens_in(hits.get(home.name, 0)) - job.prompt.tokens_in(hits.get(roomy[0].name, 0))
    if home.target.caches and (home.name == pin or gain > tokens / 4):
        size = home.target.capacity_tokens
        at_ease = home.tpot_s < COMFORT * tpot_target_s and (not size or home.load.tokens < COMFORT * size)
        if at_ease and home.load.requests <= 1.25 * mean_requests + 4:
            return [home]
    return roomy
