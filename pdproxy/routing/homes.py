"""With `auto`, which conversations live in a decode endpoint's cache and which in a prefill endpoint's.

Every request passes through some decode cache. If all pass through all, those caches only copy the prefill
caches. So when space is short, a few decode endpoints take the conversations that live on prefill, and the
others keep their caches for conversations of their own.
"""

from collections.abc import Mapping

from pdproxy.routing.decode import AT_EASE
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.jobs import Job

LONGEST_GAPS = 10.0  # a cache that keeps a prompt for this many mean gaps between turns has room to spare
ADOPTION = 2.0  # how much longer than prefill a decode endpoint must keep prompts, to take on another


def lifetime_s(endpoint: Endpoint, gap_s: float, now: float) -> float:
    return min(endpoint.cache.lifetime_s(now), LONGEST_GAPS * gap_s)


def stays_on_prefill(prefill: Endpoint, decode: Endpoint, gap_s: float, now: float) -> bool:
    """For a conversation that both hold."""
    return decode.passage and lifetime_s(decode, gap_s, now) < lifetime_s(prefill, gap_s, now)


def open_decodes(
    job: Job,
    prefill: Endpoint,
    decodes: list[Endpoint],
    hits: Mapping[str, int],
    tpot_target_s: float,
    gap_s: float,
    now: float,
) -> list[Endpoint]:
    """Those where the job lives already, else those that can take it on, else the passages."""
    easy, prompt = [each for each in decodes if each.tpot_s < AT_EASE * tpot_target_s], job.prompt
    homes = [e for e in easy if not e.passage and prompt.tokens_in(hits.get(e.name, 0)) > prompt.tokens / 2]
    needed_s = min(ADOPTION * lifetime_s(prefill, gap_s, now), LONGEST_GAPS * gap_s)
    return (
        homes
        or [each for each in easy if lifetime_s(each, gap_s, now) >= needed_s]
        or [each for each in easy if each.passage]
        or decodes
    )
