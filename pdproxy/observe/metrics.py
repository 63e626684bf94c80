"""The Prometheus metrics. Every label comes from the configuration or from a fixed set."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from pdproxy.flow.record import AccessRecord
from pdproxy.ledger.store import Ledgers
from pdproxy.observe import logs
from pdproxy.observe.gauges import gauges
from pdproxy.observe.instruments import BoundedLabel, Counter, Histogram, Labels

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 3, 5, 7.5, 10, 15, 30, 60, 120, 300, 600)
_TOKEN_SECONDS = (0.005, 0.01, 0.015, 0.02, 0.025, 0.03, 0.04, 0.05, 0.075, 0.1, 0.2, 0.5, 1)
_MODEL = ("pool", "model")
_KIND = ("pool", "kind")
_TENANT_SECONDS = (0.25, 0.5, 1, 2, 5, 10, 30, 60)
_EJECTION_CAUSES = ("peers", "probe", "hung", "asleep")
"""Each starts at 0, so that Prometheus sees the first ejection as an increase."""
MAX_TENANTS = 200
MAX_MODELS = 200
"""Engines can load any number of adapters, and each is a model."""


class Metrics(Collector):
    def __init__(self, state: Callable[[], dict[str, Any]], ledgers: Ledgers) -> None:
        self._state = state
        self._ledgers = ledgers
        self._instruments: list[Counter | Histogram] = []
        counter, histogram = self.counter, self._histogram
        self.requests = counter(
            "requests", "Requests that have ended.", (*_MODEL, "route", "status", "outcome")
        )
        self.placements = counter(
            "placements", "Requests by how and why they were placed.", ("pool", "mode", "reason")
        )
        self.refusals = counter("refusals", "Requests that ended in an error.", ("pool", "reason"))
        self.fallbacks = counter("fallbacks", "Requests that decode served alone.", ("pool", "reason"))
        self.slices = counter("slices", "Calls that computed one part of a long prompt.", ("pool",))
        self.retries = counter("retries", "Failed attempts that were followed by another.", ("pool", "cause"))
        self.resumes = counter("resumes", "Attempts to resume a broken stream.", ("pool", "method"))
        self.anomalies = counter("anomalies", "Requests with something unexpected.", _KIND)
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones included.", _MODEL)
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that were found in a cache.", _MODEL)
        self.loaded_tokens = counter(
            "loaded_tokens", "Cached tokens that were not on the GPU.", ("pool", "tier")
        )
        self.output_tokens = counter("output_tokens", "Output tokens.", _MODEL)
        self.predicted = counter("predicted_tokens", "Prompt or cached tokens that routing expected.", _KIND)
        self.reported = counter("reported_tokens", "Tokens reported, where routing predicted them.", _KIND)
        self.mispredicted = counter("mispredicted_tokens", "The summed error of those predictions.", _KIND)
        self.kv_events = counter("kv_events", "KV events from the engines.", ("endpoint", "kind"))
        self.ttft = histogram("ttft_seconds", "From a stream's arrival to its first token.")
        self.phases = histogram(
            "ttft_phase_seconds", "The phases of the time to first token.", labels=("pool", "phase")
        )
        self.tpot = histogram("tpot_seconds", "A stream's mean time per output token.", _TOKEN_SECONDS)
        self.duration = histogram("request_duration_seconds", "From arrival to the last byte.")
        self.tenant_requests = counter("tenant_requests", "A tenant's ended requests.", ("tenant", "outcome"))
        self.tenant_tokens = counter("tenant_tokens", "The tokens charged to a tenant.", ("tenant", "kind"))
        self.tenant_ttft = histogram(
            "tenant_ttft_seconds",
            "The time to first token of a tenant's streams.",
            _TENANT_SECONDS,
            ("tenant",),
        )
        self.tenants, self._models = BoundedLabel(MAX_TENANTS), BoundedLabel(MAX_MODELS)

    def counter(self, name: str, description: str, labels: Labels) -> Counter:
        self._instruments.append(counter := Counter(f"pdproxy_{name}", description, labels))
        return counter

    def observe(self, record: AccessRecord) -> None:
        pool, model = record.pool, (record.pool, self._models(record.model))
        self.requests.add((*model, record.route, str(record.status), record.outcome))
        if record.outcome not in ("ok", "client_closed"):
            self.refusals.add((pool, record.outcome))
        if record.tenant and not record.from_region:  # The region that sent it counts it.
            self._observe_tenant(record)
        if record.mode:
            self.placements.add((pool, record.mode, record.placement))
            self._observe_times(record, model)
            self._observe_tokens(record, model)
            self._observe_detours(record, pool)

    def _observe_tenant(self, record: AccessRecord) -> None:
        tenant, charge = self.tenants(record.tenant), record.charge
        self.tenant_requests.add((tenant, record.outcome))
        self.tenant_tokens.add((tenant, "prompt"), charge.input_tokens)
        self.tenant_tokens.add((tenant, "cached"), charge.cached_tokens)
        self.tenant_tokens.add((tenant, "output"), charge.output_tokens)
        if (ttft_s := record.ttft_s) is not None:
            self.tenant_ttft.observe((tenant,), ttft_s)

    def _observe_times(self, record: AccessRecord, model: Labels) -> None:
        self.duration.observe(model, record.ended_at - record.arrived_at)
        if record.first_token_at is None:
            return
        self.ttft.observe(model, record.first_token_at - record.arrived_at)
        if phases_s := record.phases_s:
            self.phases.observe((record.pool, "waiting"), phases_s[0])
            self.phases.observe((record.pool, "prefill"), phases_s[1])
            self.phases.observe((record.pool, "handover"), phases_s[2])
        if (tpot_s := record.tpot_s) is not None:
            self.tpot.observe(model, tpot_s)

    def _observe_tokens(self, record: AccessRecord, model: Labels) -> None:
        prompt, cached, _, output = record.usage
        if not record.from_region:
            self.prompt_tokens.add(model, prompt or 0)
            self.cached_tokens.add(model, cached or 0)
            self.output_tokens.add(model, output or 0)
        for attempt in record.attempts:
            if attempt.tier_hits:
                self.loaded_tokens.add((record.pool, "host"), attempt.tier_hits[0])
                self.loaded_tokens.add((record.pool, "store"), attempt.tier_hits[1])
        if prompt and record.prompt is not None and (cached is not None or not record.usage_is_estimate):
            self._compare((record.pool, "prompt"), record.prompt.tokens, prompt)
            # Some engines leave the count out when it is 0.
            self._compare((record.pool, "cached"), record.expected_cached_tokens, cached or 0)

    def _compare(self, labels: Labels, predicted: int, reported: int) -> None:
        self.predicted.add(labels, predicted)
        self.reported.add(labels, reported)
        self.mispredicted.add(labels, abs(predicted - reported))

    def _observe_detours(self, record: AccessRecord, pool: str) -> None:
        if record.mode == "fallback":
            self.fallbacks.add((pool, "no_handoff" if "no_handoff" in record.anomalies else "no_prefill"))
        if record.slices:
            self.slices.add((pool,), record.slices)
        for cause in record.retries:
            self.retries.add((pool, cause))
        for method in record.resumes:
            self.resumes.add((pool, method))
        for kind in record.anomalies:
            self.anomalies.add((pool, kind))

    def collect(self) -> Iterator[Metric]:
        state, ledger = self._state(), self._ledgers.counters
        self.kv_events.keep_only({endpoint["url"] for endpoint in state["endpoints"]})
        for of_tenants in (self.tenant_requests, self.tenant_tokens, self.tenant_ttft):
            of_tenants.keep_only(self.tenants)
        for instrument in self._instruments:
            yield instrument.collect()
        yield from gauges(state)
        yield from _counted_by_pools(state["pools"])
        for name, description, value in (
            ("ledger_confirms", "Bookings sent to Redis.", ledger.confirms),
            ("ledger_refusals", "Bookings that Redis sent back to be chosen again.", ledger.refusals),
            ("ledger_unconfirmed", "Bookings that went ahead without Redis's verdict.", ledger.unconfirmed),
            ("ledger_errors", "Calls to Redis that failed.", ledger.errors),
            ("log_dropped_lines", "Log lines lost to a slow or closed reader.", logs.dropped_lines()),
        ):
            yield CounterMetricFamily(f"pdproxy_{name}", description, value)

    def _histogram(
        self, name: str, description: str, bounds: tuple[float, ...] = _SECONDS, labels: Labels = _MODEL
    ) -> Histogram:
        self._instruments.append(histogram := Histogram(f"pdproxy_{name}", description, labels, bounds))
        return histogram


def _counted_by_pools(pools: list[dict[str, Any]]) -> Iterator[Metric]:
    held = Counter(
        "pdproxy_conversations_held", "Requests that had to wait for room in the caches.", ("pool",)
    )
    ejections = Counter("pdproxy_ejections", "Endpoints that were taken out of service.", ("pool", "cause"))
    for pool in pools:
        held.add((pool["name"],), pool["routing"]["conversations_held_total"])
        for cause in {*_EJECTION_CAUSES, *pool["ejections"]}:
            ejections.add((pool["name"], cause), pool["ejections"].get(cause, 0))
    yield from (held.collect(), ejections.collect())
