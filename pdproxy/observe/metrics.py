"""The Prometheus metrics. Every label comes from the configuration or from a fixed set."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pdproxy.ledger.store import Ledgers
from pdproxy.observe.instruments import Counter, Histogram
from pdproxy.observe.report import Report

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 3, 5, 7.5, 10, 15, 30, 60, 120, 300, 600)
_TOKEN_SECONDS = (0.005, 0.01, 0.015, 0.02, 0.025, 0.03, 0.04, 0.05, 0.075, 0.1, 0.2, 0.5, 1)
_MODEL = ("pool", "model")

_ENDPOINT_GAUGES = {
    "healthy": "Whether the endpoint passes its probes and is not ejected.",
    "inflight_requests": "Legs booked on the endpoint, by all replicas.",
    "inflight_tokens": "Tokens booked on the endpoint, by all replicas.",
}

FLEET_WIDE = frozenset(
    {
        *(f"pdproxy_endpoint_{key}" for key in _ENDPOINT_GAUGES),
        *("pdproxy_queued_requests", "pdproxy_ledger_degraded", "pdproxy_replicas"),
    }
)
"""Gauges that must not be summed over workers or replicas."""


class Metrics(Collector):
    def __init__(self, state: Callable[[], dict[str, Any]], ledgers: Ledgers) -> None:
        self._state = state
        self._ledgers = ledgers
        self._instruments: list[Counter | Histogram] = []
        counter, histogram = self._counter, self._histogram
        self.requests = counter(
            "requests", "Requests that have ended.", (*_MODEL, "route", "status", "outcome")
        )
        self.placements = counter(
            "placements", "Requests by how and why they were placed.", ("pool", "mode", "reason")
        )
        self.slices = counter("slices", "Steps that only warmed a prefill's cache.", ("pool",))
        self.retries = counter("retries", "Failed attempts that were followed by another.", ("pool", "cause"))
        self.resumes = counter("resumes", "Attempts to go on with a broken stream.", ("pool", "method"))
        self.anomalies = counter("anomalies", "Handshakes that went other than planned.", ("pool", "kind"))
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones included.", _MODEL)
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that were found in a cache.", _MODEL)
        self.output_tokens = counter("output_tokens", "Output tokens.", _MODEL)
        self.kv_events = counter("kv_events", "KV events from the engines.", ("endpoint", "kind"))
        self.ttft = histogram("ttft_seconds", "From a stream's arrival to its first token.", _SECONDS)
        self.tpot = histogram("tpot_seconds", "A stream's mean time per output token.", _TOKEN_SECONDS)
        self.duration = histogram("request_duration_seconds", "From arrival to the last byte.", _SECONDS)

    def observe(self, report: Report) -> None:
        pool, model = report.pool, (report.pool, report.model)
        self.requests.add((*model, report.route, str(report.status), report.outcome))
        if not report.mode:
            return
        self.placements.add((pool, report.mode, report.placement))
        self.duration.observe(model, report.ended_at - report.arrived_at)
        self.prompt_tokens.add(model, report.usage.prompt or 0)
        self.cached_tokens.add(model, report.usage.cached or 0)
        self.output_tokens.add(model, report.usage.output or 0)
        if (ttft_s := report.ttft_s) is not None:
            self.ttft.observe(model, ttft_s)
        if (tpot_s := report.tpot_s) is not None:
            self.tpot.observe(model, tpot_s)
        if report.slices:
            self.slices.add((pool,), report.slices)
        for cause in report.retries:
            self.retries.add((pool, cause))
        for method in report.resumes:
            self.resumes.add((pool, method))
        for kind in report.anomalies:
            self.anomalies.add((pool, kind))

    def collect(self) -> Iterator[Metric]:
        for instrument in self._instruments:
            yield instrument.collect()
        state = self._state()
        for key, description in _ENDPOINT_GAUGES.items():
            gauge = GaugeMetricFamily(
                f"pdproxy_endpoint_{key}", description, labels=("pool", "role", "endpoint")
            )
            for endpoint in state["endpoints"]:
                gauge.add_metric((endpoint["pool"], endpoint["role"], endpoint["url"]), endpoint[key])
            yield gauge
        queued = GaugeMetricFamily(
            "pdproxy_queued_requests", "Requests that wait, in all replicas.", labels=("pool",)
        )
        for pool in state["pools"]:
            queued.add_metric((pool["name"],), pool["queued_requests"])
        yield queued
        yield GaugeMetricFamily(
            "pdproxy_open_requests", "Requests open in this replica.", state["open_requests"]
        )
        yield GaugeMetricFamily(
            "pdproxy_buffered_bytes", "The size of their bodies.", state["buffered_bytes"]
        )
        yield from self._ledger()

    def _ledger(self) -> Iterator[Metric]:
        ledgers, counters = self._ledgers, self._ledgers.counters
        yield GaugeMetricFamily(
            "pdproxy_ledger_degraded", "Whether routing goes on without Redis.", ledgers.degraded
        )
        yield GaugeMetricFamily("pdproxy_replicas", "Replicas that share the ledger.", ledgers.replicas)
        for name, description, value in (
            ("confirms", "Bookings sent to Redis.", counters.confirms),
            ("refusals", "Bookings that Redis sent back to be chosen again.", counters.refusals),
            ("unconfirmed", "Bookings that went ahead without Redis's verdict.", counters.unconfirmed),
            ("errors", "Calls to Redis that failed.", counters.errors),
        ):
            yield CounterMetricFamily(f"pdproxy_ledger_{name}", description, value)

    def _counter(self, name: str, description: str, labels: tuple[str, ...]) -> Counter:
        self._instruments.append(counter := Counter(f"pdproxy_{name}", description, labels))
        return counter

    def _histogram(self, name: str, description: str, bounds: tuple[float, ...]) -> Histogram:
        self._instruments.append(histogram := Histogram(f"pdproxy_{name}", description, _MODEL, bounds))
        return histogram
