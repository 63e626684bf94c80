"""Under `disaggregate: auto`: which conversations are cached on decode, and which on prefill.

Every request passes through some decode endpoint's cache. If all conversations pass through all of them,
those caches only copy the prefill caches. So when cache space is short, a few *shared* decode endpoints
take the conversations that are cached on prefill. The others keep their caches for conversations of their
own, whose turns they compute themselves.
"""

from pdproxy.routing.decode import AT_EASE
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.index import Match
from pdproxy.routing.jobs import Job

LONGEST_GAPS = 10.0  # a cache that keeps a prompt for this many mean gaps between turns has room to spare
ADOPTION = 2.0  # a decode takes a new conversation if it keeps prompts this many times as long as prefill


def _lifetime_s(endpoint: Endpoint, gap_s: float, now: float) -> float:
    return min(endpoint.cache.lifetime_s(now), LONGEST_GAPS * gap_s)


def has_spare_cache(endpoint: Endpoint, gap_s: float, now: float) -> bool:
    return endpoint.cache.lifetime_s(now) >= LONGEST_GAPS * gap_s


def stays_on_prefill(prefill: Endpoint, decode: Endpoint, gap_s: float, now: float) -> bool:
    """Whether a conversation that both endpoints have cached should go on using the prefill endpoint."""
    return decode.is_shared_decode and _lifetime_s(decode, gap_s, now) < _lifetime_s(prefill, gap_s, now)


def open_decodes(
    job: Job,
    prefill: Endpoint,
    decodes: list[Endpoint],
    match: Match,
    tpot_target_s: float,
    gap_s: float,
    now: float,
) -> list[Endpoint]:
    """Decode endpoints for this job: those that cache its prompt, else those with spare cache, else the
    shared ones."""
    if has_spare_cache(prefill, gap_s, now):
        return decodes  # The prefill caches need no help.
    easy, prompt = [each for each in decodes if each.tpot_s < AT_EASE * tpot_target_s], job.prompt
    own = [each for each in easy if not each.is_shared_decode]
    needed_s = min(ADOPTION * _lifetime_s(prefill, gap_s, now), LONGEST_GAPS * gap_s)
    return (
        [each for each in own if prompt.tokens_in(match.blocks(each.cache)[1]) > prompt.tokens / 2]
        or [each for each in easy if _lifetime_s(each, gap_s, now) >= needed_s]
        or [each for each in easy if each.is_shared_decode]
        or decodes
    )
