"""The gauges, read from the state of /admin/state at each scrape."""

from collections.abc import Iterable, Iterator
from typing import Any

from prometheus_client.core import GaugeMetricFamily, Metric

Labels = tuple[str, ...]

# Each table maps a metric's name to its key in the state, and its description.
_OF_ENDPOINTS = {
    "endpoint_healthy": ("healthy", "Whether the endpoint passes its probes and is not ejected."),
    "endpoint_draining": ("draining", "Whether the endpoint has been told to take no new requests."),
    "endpoint_inflight_requests": ("inflight_requests", "Legs booked on the endpoint, by all replicas."),
    "endpoint_lent_requests": ("lent_requests", "Those of them that are the other role's work."),
    "endpoint_inflight_tokens": ("inflight_tokens", "Tokens booked on the endpoint, by all replicas."),
    "endpoint_capacity_tokens": ("capacity_tokens", "The endpoint's KV capacity, where that is known."),
}
_OF_POOLS = {
    "queued_requests": ("queued_requests", "Requests that wait, in all replicas."),
    "pool_can_serve": ("can_serve", "Whether the pool has the endpoints that a request needs."),
    "ttft_target_seconds": ("ttft_target_s", "The pool's target for the time to first token."),
    "tpot_target_seconds": ("tpot_target_s", "The pool's target for the time per output token."),
}
_OF_ROUTING = {
    "waiting_conversations": ("waiting_conversations", "Conversations that wait for room in the caches."),
    "waiting_conversation_tokens": (
        "waiting_conversation_tokens",
        "The prompt tokens of those conversations.",
    ),
    "longest_conversation_wait_seconds": (
        "longest_conversation_wait_s",
        "The longest of their waits so far.",
    ),
    "working_set_tokens": ("working_set_tokens", "The tokens of the conversations that are expected back."),
    "cache_capacity_tokens": ("cache_capacity_tokens", "What routing believes the prefix caches can hold."),
}
_OF_LEDGER = {
    "ledger_degraded": ("degraded", "Whether routing goes on without Redis."),
    "replicas": ("replicas", "Replicas that share the ledger."),
}
_OF_REPLICA = {
    "open_requests": ("open_requests", "Requests open in this replica."),
    "buffered_bytes": ("buffered_bytes", "The size of the open requests' bodies."),
}

_OTHERS = ("saturation_ratio", "region_healthy", "build_info", "config_rejected", "config_needs_restart")

FLEET_WIDE = frozenset(
    f"pdproxy_{name}" for name in (*_OF_ENDPOINTS, *_OF_POOLS, *_OF_ROUTING, *_OF_LEDGER, *_OTHERS)
)
"""Gauges that must not be summed over workers or replicas."""


def gauges(state: dict[str, Any]) -> Iterator[Metric]:
    endpoints, pools = state["endpoints"], state["pools"]
    if state["old_router"] and not endpoints:  # Pools that have no engines yet must raise no alert.
        pools = []
    for name, (key, description) in _OF_ENDPOINTS.items():
        series = (((each["pool"], each["role"], each["url"]), each[key]) for each in endpoints)
        yield _gauge(name, description, ("pool", "role", "endpoint"), series)
    for name, (key, description) in _OF_POOLS.items():
        yield _gauge(name, description, ("pool",), (((pool["name"],), pool[key]) for pool in pools))
    for name, (key, description) in _OF_ROUTING.items():
        yield _gauge(
            name, description, ("pool",), (((pool["name"],), pool["routing"][key]) for pool in pools)
        )
    for table, source in ((_OF_LEDGER, state["ledger"]), (_OF_REPLICA, state)):
        for name, (key, description) in table.items():
            yield _gauge(name, description, (), [((), source[key])])
    yield _gauge(
        "saturation_ratio",
        "The work asked of a role's endpoints, divided by the work that they can take.",
        ("pool", "role"),
        (((pool["name"], role), value) for pool in pools for role, value in pool["saturation"].items()),
    )
    regions = (((region["name"],), region["healthy"]) for region in state["regions"])
    yield _gauge("region_healthy", "Whether another region answers.", ("region",), regions)
    rejected = [((), state["config"]["problem"] is not None)]
    yield _gauge(
        "config_rejected", "Whether the config file, as it is now, could not be loaded.", (), rejected
    )
    stale = [((), bool(state["config"]["needs_restart"]))]
    yield _gauge("config_needs_restart", "Whether a changed setting waits for a restart.", (), stale)
    yield _gauge("build_info", "The version that runs.", ("version",), [((state["version"],), 1)])


def _gauge(
    name: str, description: str, labels: Labels, series: Iterable[tuple[Labels, float | None]]
) -> Metric:
    family = GaugeMetricFamily(f"pdproxy_{name}", description, labels=labels)
    for values, value in series:
        if value is not None:
            family.add_metric(values, value)
    return family
