"""How long the open requests have been waiting. Ended requests show an overload only afterwards."""

from collections import defaultdict
from collections.abc import Collection
from time import monotonic

from msgspec import Struct

from pdproxy.flow.context import RequestContext
from pdproxy.flow.pools import Pools
from pdproxy.routing.overview import queue_figures
from pdproxy.routing.settings import RoutingSettings

_USUAL_LIMIT = 4096


class Waits(Struct):
    """Of one pool's open requests, without the flex ones."""

    open: int = 0
    late: int = 0
    """Those that have waited for longer than the TTFT target."""
    longest_s: float = 0.0


def sent_so_far(context: RequestContext) -> int:
    """About how many tokens an open stream has given its client."""
    return context.events.position or context.progress.events_sent


def open_waits(
    requests: Collection[RequestContext], pools: Pools, usual: RoutingSettings, replicas: int
) -> dict[str, Waits]:
    """By pool. `requests` begins with the oldest, and `usual` has the targets of the old router."""
    now, waits = monotonic(), defaultdict[str, Waits](Waits)
    in_engines = {
        name: queue_figures(flow.dispatcher.scheduler)["engine_queued_requests"] / replicas
        for name, flow in pools.flows.items()
    }
    for context in reversed(list(requests)):
        if context.flex or not (context.generates and (name := context.progress.pool)):
            continue
        waits[name].open += 1
        if sent_so_far(context) or context.writer.answered:
            continue
        targets = flow.pool.settings if (flow := pools.flows.get(name)) else usual
        waited_s = now - context.arrived_at
        if _is_with_decode(context):
            in_engines[name] = in_engines.get(name, 0) - 1  # The newest are those in the engines' queues.
            if not context.stream and in_engines[name] < 0:  # It may be generating, unseen.
                waited_s -= (
                    min(context.api.limit(context.body) or _USUAL_LIMIT, _USUAL_LIMIT) * targets.tpot_target
                )
        waits[name].late += waited_s > targets.ttft_target
        waits[name].longest_s = max(waits[name].longest_s, waited_s)
    return dict(waits)


def _is_with_decode(context: RequestContext) -> bool:
    if not (attempts := context.progress.attempts) or (last := attempts[-1]).ended_at is not None:
        return False
    return last.prefill is None or last.prefilled_at is not None
