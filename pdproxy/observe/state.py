"""The fleet as it is now, for /admin/state and the gauges. Loads and queues cover all replicas."""

from time import monotonic
from typing import Any

from pdproxy.fleet.endpoint import Endpoint
from pdproxy.flow.dispatch import Dispatcher
from pdproxy.flow.pools import Pools
from pdproxy.ledger.store import Ledgers
from pdproxy.routing.claims import LENT
from pdproxy.routing.overview import beliefs, queue_figures, saturation

_NO_BELIEFS = dict.fromkeys(
    (
        *("backlog_s", "tokens_per_s", "tpot_s", "scheduling", "slice_tokens"),
        *("cached_tokens", "cache_capacity_tokens", "tiers"),
    )
)
"""Routing has beliefs about the usable endpoints only."""


def fleet_state(pools: Pools, ledgers: Ledgers) -> dict[str, Any]:
    views = [_PoolView(flow.dispatcher, monotonic()) for flow in pools.flows.values()]
    summaries = [view.summary() for view in views]
    return {
        "endpoints": [view.endpoint(each) for view in views for each in view.pool.endpoints.values()],
        "queued_requests": sum(summary["queued_requests"] for summary in summaries),
        "pools": summaries,
        "ledger": ledgers.status(),
    }


class _PoolView:
    def __init__(self, dispatcher: Dispatcher, now: float) -> None:
        self.pool = dispatcher.pool
        self._scheduler = dispatcher.scheduler
        self._advice = dispatcher.ratio.advice(now)
        self._mirror = dispatcher.ledger.mirror
        self._now = now
        self._beliefs = beliefs(self._scheduler, now)
        self._of_endpoints = self._beliefs.pop("endpoints")

    def summary(self) -> dict[str, Any]:
        pool, ratios = self.pool, saturation(self._scheduler, self._now)
        return {
            "name": pool.name,
            "engine": pool.settings.engine,
            "models": list(pool.models),
            "can_serve": pool.takes_requests,
            "problem": pool.problem,
            "discovery_problem": pool.discovery_problem,
            "missing": [
                {"url": url, "since_s": since_s}
                for url, since_s in pool.departures.missing(self._now).items()
            ],
            **queue_figures(self._scheduler),
            "saturation": {each.role_name: ratios[each.role] for each in pool.endpoints.values()},
            "change_role": self._advice and {"to": self._advice[0], "endpoints": self._advice[1]},
            "ttft_target_s": pool.settings.ttft_target,
            "tpot_target_s": pool.settings.tpot_target,
            "routing": self._beliefs,
            "ejections": dict(pool.monitor.ejections),
            "avoided_pairs": sorted(pool.monitor.avoided_pairs(self._now)),
        }

    def endpoint(self, endpoint: Endpoint) -> dict[str, Any]:
        name, health, now = endpoint.name, endpoint.health, self._now
        load = self._mirror.loads[name]
        return {
            "url": name,
            "pool": self.pool.name,
            "role": endpoint.role_name,
            "group": endpoint.group,
            "version": endpoint.version.label,
            "pairing": endpoint.pairing,
            "rank": endpoint.rank,
            "source": endpoint.source,
            **health.describe(now),
            "draining": endpoint.draining,
            "inflight_requests": load.requests,
            "inflight_tokens": load.tokens,
            "capacity_tokens": endpoint.capacity_tokens,
            "queued_requests": 0,
            "lent_requests": self._mirror.loads[name + LENT].requests,
            **_NO_BELIEFS | self._of_endpoints.get(name, {}),
        }
