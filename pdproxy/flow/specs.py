"""What routing is told about each usable endpoint: the engine's facts, overridden by its settings."""

from collections.abc import Container

from pdproxy.fleet.pool import Pool
from pdproxy.routing.claims import DECODE
from pdproxy.routing.jobs import Scheduling, Spec

# Only SGLang reports that short prompts pass, and it does that by serving the shortest first.
_SCHEDULING = {None: Scheduling.UNKNOWN, False: Scheduling.ARRIVAL_ORDER, True: Scheduling.SHORTEST_FIRST}


def can_lend(pool: Pool) -> bool:
    """Whether its prefill servers could write answers. A sidecar does not see how busy they are."""
    return pool.handshake.serves_whole and not (pool.handshake.uses_slots or pool.settings.allowed_prefills)


def usable_specs(pool: Pool, now: float, alike: Container[str] = ()) -> list[Spec]:
    """`alike` names the prefill endpoints that are known to answer as decode does."""
    return [
        Spec(
            endpoint.name,
            endpoint.role,
            weight=endpoint.health.weight(now),
            capacity_tokens=endpoint.capacity_tokens,
            tokens_per_s=endpoint.settings.tokens_per_s,
            caches=endpoint.facts.caches,
            serves_whole=pool.handshake.serves_whole if endpoint.role is DECODE else can_lend(pool),
            answers_alike=endpoint.name in alike,
            group=endpoint.pairing,
            offloads=endpoint.facts.offloads,
            can_skip_host=endpoint.facts.can_skip_host,
            offload_tokens=endpoint.facts.host_capacity_tokens,
            has_store=endpoint.facts.shared_store,
            scheduling=_SCHEDULING[endpoint.facts.interleaves],
            step_tokens=endpoint.facts.step_tokens,
            server=endpoint.steps_with,
            pulls=endpoint.facts.peer_tier,
            page_tokens=endpoint.facts.page_tokens,
            context_tokens=endpoint.facts.context_tokens,
            slices_alone=pool.handshake.slices_alone(endpoint.peer),
        )
        for usable in pool.usable.values()
        for endpoint in usable
    ]
