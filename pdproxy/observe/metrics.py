"""The Prometheus metrics. No label comes from a client, and each has a bounded number of values."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from operator import attrgetter, sub
from typing import Any

from prometheus_client import Counter, Histogram, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from pdproxy.flow.record import OK, AccessRecord, AttemptRecord
from pdproxy.ledger.store import Ledgers
from pdproxy.observe import logs
from pdproxy.observe.gauges import Labels, gauges
from pdproxy.observe.tally import PHASES

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 3, 5, 7.5, 10, 15, 30, 60, 120, 300, 600)
_TOKEN_SECONDS = (0.005, 0.01, 0.015, 0.02, 0.025, 0.03, 0.04, 0.05, 0.075, 0.1, 0.2, 0.5, 1)
_MODEL = ("pool", "model")
_GROUP = ("pool", "group", "version")
_KIND = ("pool", "kind")
_TENANT_SECONDS = (0.25, 0.5, 1, 2, 5, 10, 30, 60)
_EJECTION_CAUSES = ("peers", "probe", "hung", "asleep")
"""Each starts at 0, so that Prometheus sees the first ejection as an increase."""
MAX_TENANTS = 200
MAX_MODELS = 200
"""Engines can load any number of adapters, and each is a model."""
MAX_VERSIONS = 16
"""A trainer names new weights at every step. The series of the version that served longest ago end."""
_BATCH_RECORDS = 128
_labels_of = attrgetter(
    "pool",
    "model",
    "route",
    "status",
    "outcome",
    "mode",
    "placement",
    "from_region",
    "group",
    "version",
    "flex",
)
_tenant_of = attrgetter("tenant")
_retries_of = attrgetter("retries")
_source_of = attrgetter("source")
OTHERS = "(others)"

disable_created_metrics()  # type: ignore[no-untyped-call]


class BoundedLabel:
    """Lets a label take at most `limit` values. The values that come after those share the value OTHERS."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.values: set[str] = set()

    def __call__(self, value: str) -> str:
        if value not in self.values:
            if len(self.values) >= self._limit:
                return OTHERS
            self.values.add(value)
        return value


class BatchHistogram(Histogram):
    def observe_all(self, ordered: Sequence[float]) -> None:
        """Takes sorted values. `observe` would search the buckets and take two locks for each."""
        self._sum.inc(sum(ordered))
        counted = 0
        for bucket, bound in zip(self._buckets, self._upper_bounds, strict=True):
            if (within := bisect_right(ordered, bound)) > counted:
                bucket.inc(within - counted)
                counted = within


class Metrics(Collector):
    def __init__(self, state: Callable[[], dict[str, Any]], ledgers: Ledgers) -> None:
        self._state = state
        self._ledgers = ledgers
        self._instruments: list[Counter | Histogram] = []
        self._uncounted: defaultdict[object, list[AccessRecord]] = defaultdict(list)
        self._uncounted_records = 0
        counter, histogram = self._counter, self._histogram
        self.requests = counter(
            "requests", "Requests that have ended.", (*_MODEL, "route", "status", "outcome")
        )
        self.placements = counter(
            "placements", "Requests by how and why they were placed.", ("pool", "mode", "reason")
        )
        self.refusals = counter("refusals", "Requests that ended in an error.", ("pool", "reason"))
        self.fallbacks = counter("fallbacks", "Requests that decode served alone.", ("pool", "reason"))
        self.slices = counter("slices", "Calls that computed one part of a long prompt.", ("pool",))
        self.pulls = counter("pulls", "Calls that were to pull a prefix from a peer.", ("pool", "outcome"))
        self.retries = counter("retries", "Failed attempts that were followed by another.", ("pool", "cause"))
        self.resumes = counter("resumes", "Attempts to resume a broken stream.", ("pool", "method"))
        self.anomalies = counter("anomalies", "Requests with something unexpected.", _KIND)
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones included.", _MODEL)
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that were found in a cache.", _MODEL)
        self.missed_tokens = counter(
            "missed_tokens", "Prompt tokens that were computed, by cause.", ("tenant", "pool", "cause")
        )
        self.loaded_tokens = counter(
            "loaded_tokens", "Cached tokens that were not on the GPU.", ("pool", "tier")
        )
        self.output_tokens = counter("output_tokens", "Output tokens.", _MODEL)
        self.predicted = counter("predicted_tokens", "Prompt or cached tokens that routing expected.", _KIND)
        self.reported = counter("reported_tokens", "Tokens reported, where routing predicted them.", _KIND)
        self.mispredicted = counter("mispredicted_tokens", "The summed error of those predictions.", _KIND)
        self.flex_requests = counter("flex_requests", "Flex requests that have ended.", ("pool", "outcome"))
        self.flex_tokens = counter("flex_tokens", "The tokens charged for flex requests.", _KIND)
        self.kv_events = counter("kv_events", "KV events from the engines.", ("endpoint", "kind"))
        self.ttft = histogram("ttft_seconds", "From a stream's arrival to its first token.")
        self.phases = histogram(
            "ttft_phase_seconds", "The phases of the time to first token.", labels=("pool", "phase")
        )
        self.tpot = histogram("tpot_seconds", "A stream's mean time per output token.", _TOKEN_SECONDS)
        self.duration = histogram("request_duration_seconds", "From arrival to the last byte.")
        self.group_requests = counter("group_requests", "A group's ended requests.", (*_GROUP, "outcome"))
        self.group_failures = counter(
            "group_failed_attempts", "Attempts that a group's engines failed.", (*_GROUP, "cause")
        )
        self.group_tokens = counter(
            "group_tokens", "A group's prompt, cached and output tokens.", (*_GROUP, "kind")
        )
        self.group_ttft = histogram("group_ttft_seconds", "A group's time to first token.", labels=_GROUP)
        self.group_tpot = histogram("group_tpot_seconds", "A group's time per token.", _TOKEN_SECONDS, _GROUP)
        self.group_duration = histogram("group_duration_seconds", "A group's whole requests.", labels=_GROUP)
        self.tenant_requests = counter("tenant_requests", "A tenant's ended requests.", ("tenant", "outcome"))
        self.tenant_tokens = counter("tenant_tokens", "The tokens charged to a tenant.", ("tenant", "kind"))
        self.tenant_ttft = histogram(
            "tenant_ttft_seconds",
            "The time to first token of a tenant's streams.",
            _TENANT_SECONDS,
            ("tenant",),
        )
        self.tenants, self._models = BoundedLabel(MAX_TENANTS), BoundedLabel(MAX_MODELS)
        self._versions: dict[str, None] = {}
        """Oldest first."""

    def observe(self, record: AccessRecord) -> None:
        """Records are counted in batches, since those that have the same labels can be summed together."""
        self._uncounted[_labels_of(record)].append(record)
        self._uncounted_records += 1
        if self._uncounted_records >= _BATCH_RECORDS:
            self._count_batch()

    def keep_tenants(self, tenants: Iterable[str]) -> None:
        """End the series of all other tenants."""
        self._count_batch()
        self.tenants.values.intersection_update(tenants)
        for of_tenants in (self.tenant_requests, self.tenant_tokens, self.tenant_ttft, self.missed_tokens):
            _keep_only(of_tenants, {"", OTHERS, *self.tenants.values}, "tenant")

    def _count_batch(self) -> None:
        batch, self._uncounted, self._uncounted_records = self._uncounted, defaultdict(list), 0
        for alike in batch.values():
            self._count(alike)

    def _count(self, records: list[AccessRecord]) -> None:
        """The records agree in all of `_labels_of`, so the first gives the labels for all."""
        first, count = records[0], len(records)
        pool, model = first.pool, (first.pool, self._models(first.model))
        self.requests.labels(*model, first.route, str(first.status), first.outcome).inc(count)
        if first.flex:
            self._count_flex(records, pool)
        elif first.outcome not in ("ok", "client_closed"):
            self.refusals.labels(pool, first.outcome).inc(count)
        if not first.from_region:  # The region that sent it counts it.
            for record in filter(_tenant_of, records):
                self._count_tenant(record)
        if first.mode:
            self.placements.labels(pool, first.mode, first.placement).inc(count)
            group = pool, first.group, self._version(first.version)
            self.group_requests.labels(*group, first.outcome).inc(count)
            if not first.flex:
                self._count_times(records, pool, model, group)
            self._count_tokens(records, pool, model, group)
            self._count_detours(records, pool)

    def _version(self, label: str) -> str:
        self._versions.pop(label, None)
        self._versions[label] = None
        if len(self._versions) > MAX_VERSIONS:
            del self._versions[next(iter(self._versions))]
            for instrument in self._instruments:
                _keep_only(instrument, self._versions, "version")
        return label

    def _count_tenant(self, record: AccessRecord) -> None:
        tenant, charge = self.tenants(record.tenant), record.charge
        self.tenant_requests.labels(tenant, record.outcome).inc()
        self.tenant_tokens.labels(tenant, "prompt").inc(charge.input_tokens)
        self.tenant_tokens.labels(tenant, "cached").inc(charge.cached_tokens)
        self.tenant_tokens.labels(tenant, "output").inc(charge.output_tokens)
        if (ttft_s := record.ttft_s) is not None and not record.flex:
            self.tenant_ttft.labels(tenant).observe(ttft_s)

    def _count_flex(self, records: list[AccessRecord], pool: str) -> None:
        """Their waits and refusals are by design, so no alert or autoscaler may see them among the others."""
        self.flex_requests.labels(pool, records[0].outcome).inc(len(records))
        charged = zip(*(each.charge for each in records), strict=True)
        for kind, tokens in zip(("prompt", "cached", "output"), charged, strict=False):
            self.flex_tokens.labels(pool, kind).inc(sum(tokens))

    def _count_times(self, records: list[AccessRecord], pool: str, model: Labels, group: Labels) -> None:
        for of_model, of_group, values in (
            (self.duration, self.group_duration, [each.ended_at - each.arrived_at for each in records]),
            (self.ttft, self.group_ttft, [ttft_s for each in records if (ttft_s := each.ttft_s) is not None]),
            (self.tpot, self.group_tpot, [tpot_s for each in records if (tpot_s := each.tpot_s) is not None]),
        ):
            _observe(of_model, model, values)
            _observe(of_group, group, values)
        phases_s = [phases for each in records if (phases := each.phases_s)]
        for phase, seconds in zip(PHASES, zip(*phases_s, strict=True), strict=False):
            _observe(self.phases, (pool, phase), seconds)

    def _count_tokens(self, records: list[AccessRecord], pool: str, model: Labels, group: Labels) -> None:
        prompt, cached, _, output = (
            sum(filter(None, one)) for one in zip(*[r.usage for r in records], strict=True)
        )
        for kind, of_model, tokens in (
            ("prompt", self.prompt_tokens, prompt),
            ("cached", self.cached_tokens, cached),
            ("output", self.output_tokens, output),
        ):
            self.group_tokens.labels(*group, kind).inc(tokens)
            if not records[0].from_region:
                of_model.labels(*model).inc(tokens)
        missed: defaultdict[Labels, int] = defaultdict(int)
        for record in records:
            for cause, tokens in record.misses.items():
                missed[record.tenant, cause] += tokens
        for (tenant, cause), tokens in missed.items():
            self.missed_tokens.labels(tenant and self.tenants(tenant), pool, cause).inc(tokens)
        for host, store in [hits for each in records for one in each.attempts if (hits := one.tier_hits)]:
            self.loaded_tokens.labels(pool, "host").inc(host)
            self.loaded_tokens.labels(pool, "store").inc(store)
        # Some engines leave the count of cached tokens out when it is 0.
        counts = [
            (each.prompt.tokens, usage.prompt, each.expected_cached_tokens, each.found_tokens or 0)
            for each in records
            if (usage := each.usage).prompt and each.prompt is not None
            if each.found_tokens is not None or not each.usage_is_estimate
        ]
        if counts:
            expected_prompt, real_prompt, expected_cached, real_cached = zip(*counts, strict=True)
            self._compare((pool, "prompt"), expected_prompt, real_prompt)
            self._compare((pool, "cached"), expected_cached, real_cached)

    def _compare(self, labels: Labels, predicted: Sequence[int], reported: Sequence[int]) -> None:
        self.predicted.labels(*labels).inc(sum(predicted))
        self.reported.labels(*labels).inc(sum(reported))
        self.mispredicted.labels(*labels).inc(sum(map(abs, map(sub, predicted, reported))))

    def _count_detours(self, records: list[AccessRecord], pool: str) -> None:
        for record in filter(_retries_of, records) if records[0].outcome == OK else records:
            for attempt in record.failed_attempts:
                version = self._version(attempt.version.label)
                self.group_failures.labels(pool, attempt.group, version, attempt.outcome).inc()
        for record in records:
            if record.mode == "fallback":
                cause = "no_handoff" if "no_handoff" in record.anomalies else "no_prefill"
                self.fallbacks.labels(pool, cause).inc()
            if record.slices:
                self.slices.labels(pool).inc(record.slices)
            for attempt in filter(_source_of, record.attempts):
                self.pulls.labels(pool, _pull_outcome(attempt)).inc()
            for cause in record.retries:
                self.retries.labels(pool, cause).inc()
            for method in record.resumes:
                self.resumes.labels(pool, method).inc()
            for kind in record.anomalies:
                self.anomalies.labels(pool, kind).inc()

    def collect(self) -> Iterator[Metric]:
        self._count_batch()
        state, ledger = self._state(), self._ledgers.counters
        _keep_only(self.kv_events, {endpoint["url"] for endpoint in state["endpoints"]}, "endpoint")
        for instrument in self._instruments:
            yield from instrument.collect()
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

    def _counter(self, name: str, description: str, labels: Labels) -> Counter:
        self._instruments.append(counter := Counter(f"pdproxy_{name}", description, labels, registry=None))
        return counter

    def _histogram(
        self, name: str, description: str, bounds: tuple[float, ...] = _SECONDS, labels: Labels = _MODEL
    ) -> BatchHistogram:
        histogram = BatchHistogram(f"pdproxy_{name}", description, labels, buckets=bounds, registry=None)
        self._instruments.append(histogram)
        return histogram


def _pull_outcome(attempt: AttemptRecord) -> str:
    if attempt.cached_tokens is None:
        return "failed" if attempt.failed_endpoint else "unknown"
    return "ok" if 2 * attempt.cached_tokens >= attempt.expected_cached_tokens else "missed"


def _observe(histogram: BatchHistogram, labels: Labels, values: Sequence[float]) -> None:
    if values:
        histogram.labels(*labels).observe_all(sorted(values))


def _keep_only(instrument: Counter | Histogram, values: Container[str], label: str) -> None:
    """End the series in which this label names something that is gone."""
    samples = (each for family in instrument.collect() for each in family.samples if "le" not in each.labels)
    gone = (each.labels for each in samples if label in each.labels and each.labels[label] not in values)
    for labels in {tuple(each.values()) for each in gone}:
        instrument.remove(*labels)


def _counted_by_pools(pools: list[dict[str, Any]]) -> Iterator[Metric]:
    held = CounterMetricFamily(
        "pdproxy_conversations_held", "Requests that had to wait for room in the caches.", labels=("pool",)
    )
    ejections = CounterMetricFamily(
        "pdproxy_ejections", "Endpoints that were taken out of service.", labels=("pool", "cause")
    )
    for pool in pools:
        held.add_metric((pool["name"],), pool["routing"]["conversations_held_total"])
        for cause in {*_EJECTION_CAUSES, *pool["ejections"]}:
            ejections.add_metric((pool["name"], cause), pool["ejections"].get(cause, 0))
    yield from (held, ejections)
