"""The fleet as it is now, for /admin/state and the gauges. Loads and lines cover all replicas."""

from time import monotonic
from typing import Any

from pdproxy.flow.dispatch import Dispatcher
from pdproxy.flow.pools import Pools
from pdproxy.ledger.store import Ledgers


def fleet_state(pools: Pools, ledgers: Ledgers) -> dict[str, Any]:
    dispatchers = [flow.dispatcher for flow in pools.flows.values()]
    summaries = [_pool(dispatcher) for dispatcher in dispatchers]
    return {
        "endpoints": [endpoint for dispatcher in dispatchers for endpoint in _endpoints(dispatcher)],
        "queued_requests": sum(summary["queued_requests"] for summary in summaries),
        "pools": summaries,
        "ledger": ledgers.status(),
    }


def _pool(dispatcher: Dispatcher) -> dict[str, Any]:
    pool, elsewhere = dispatcher.pool, dispatcher.ledger.mirror.waiting_elsewhere
    return {
        "name": pool.name,
        "engine": pool.settings.engine,
        "models": list(pool.models),
        "can_serve": pool.can_serve,
        "queued_requests": dispatcher.router.queued_requests
        + sum(each.requests for each in elsewhere.values()),
        "avoided_pairs": sorted(pool.avoided_pairs(monotonic())),
    }


def _endpoints(dispatcher: Dispatcher) -> list[dict[str, Any]]:
    pool, loads, now = dispatcher.pool, dispatcher.ledger.mirror.loads, monotonic()
    return [
        {
            "url": name,
            "pool": pool.name,
            "role": endpoint.role,
            "healthy": endpoint.health.is_healthy(now),
            "state": "ejected" if endpoint.health.breaker.is_open(now) else endpoint.health.state,
            "problem": endpoint.health.problem,
            "draining": endpoint.draining,
            "inflight_requests": loads[name].requests,
            "inflight_tokens": loads[name].tokens,
            "capacity_tokens": endpoint.settings.capacity_tokens or endpoint.facts.capacity_tokens,
        }
        for name, endpoint in pool.endpoints.items()
    ]
