"""Where a request is decoded: where its prompt is cached if there is room, else on the emptiest endpoint."""

from collections.abc import Sequence

from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.index import Match
from pdproxy.routing.jobs import Job

AT_EASE = 0.7
"""The share of its KV, and of the target time per token, up to which an endpoint keeps its sessions."""

REQUEST_TOKENS = 14_000
"""A request lengthens a decode step as much as this many tokens of context do, as measured on MiniMax-M2."""


class Seats:
    """Whether a decode endpoint can take one more request."""

    def __init__(self, tpot_target_s: float) -> None:
        self.overloaded = False
        """Under sustained overload, a bigger batch would only make every stream miss its target."""
        self._tpot_target_s = tpot_target_s

    def has_seat(self, job: Job, decode: Endpoint) -> bool:
        if job.starved:  # Smaller requests could take every free seat first, so it waits in the engine.
            return True
        if not decode.fits(job.prompt.tokens):
            return False
        return not (
            self.overloaded and decode.decode_speed.is_crowded(decode.load.requests, self._tpot_target_s)
        )


def rank_decodes(
    job: Job, endpoints: Sequence[Endpoint], match: Match, pin: str | None, tpot_target_s: float
) -> list[Endpoint]:
    """The endpoints that will do, best first."""
    if len(endpoints) < 2:
        return list(endpoints)
    prompt, count = job.prompt, len(endpoints)
    mean_requests = sum([each.load.requests for each in endpoints]) / count + 1

    def is_at_ease(endpoint: Endpoint) -> bool:
        load, size = endpoint.load, endpoint.spec.capacity_tokens
        calm = endpoint.tpot_s < AT_EASE * tpot_target_s and load.requests <= 1.25 * mean_requests + 4
        return endpoint.spec.caches and calm and (not size or load.tokens < AT_EASE * size)

    if pinned := [each for each in endpoints if each.name == pin and is_at_ease(each)]:
        return pinned
    sizes = [each.spec.capacity_tokens for each in endpoints if each.spec.capacity_tokens]
    mean_size = sum(sizes) / len(sizes) if sizes else 1.0

    def burden(endpoint: Endpoint) -> tuple[float, int]:
        load, size = endpoint.load, endpoint.spec.capacity_tokens or mean_size
        tokens = (load.tokens + prompt.tokens) * mean_size / size + (load.requests + 1) * REQUEST_TOKENS
        # Ranks in lockstep have one pace, so any difference between their own figures is noise.
        slowness = max(AT_EASE, endpoint.ranks[0].tpot_s / tpot_target_s)
        return tokens * slowness / endpoint.weight, endpoint.cache.tokens

    ranked = sorted(endpoints, key=burden)
    if 4 * prompt.tokens_in(match.known_blocks) <= prompt.tokens:
        return ranked
    hits = {each: match.blocks(each.cache)[1] if each.spec.caches else 0 for each in ranked}
    warmest = max(ranked, key=hits.__getitem__)
    gain = prompt.tokens_in(hits[warmest]) - prompt.tokens_in(hits[ranked[0]])
    return [warmest] if gain > prompt.tokens / 4 and is_at_ease(warmest) else ranked
