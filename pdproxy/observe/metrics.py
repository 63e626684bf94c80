"""The Prometheus metrics. Every label comes from the configuration or from a fixed set."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from pdproxy.flow.report import Report
from pdproxy.ledger.store import Ledgers
from pdproxy.observe import logs
from pdproxy.observe.gauges import gauges
from pdproxy.observe.instruments import Counter, Histogram, Labels

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 3, 5, 7.5, 10, 15, 30, 60, 120, 300, 600)
_TOKEN_SECONDS = (0.005, 0.01, 0.015, 0.02, 0.025, 0.03, 0.04, 0.05, 0.075, 0.1, 0.2, 0.5, 1)
_MODEL = ("pool", "model")
_KIND = ("pool", "kind")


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
        self.fallbacks = counter("fallbacks", "Splits that decode had to serve alone.", ("pool", "reason"))
        self.slices = counter("slices", "Steps that only warmed a prefill's cache.", ("pool",))
        self.retries = counter("retries", "Failed attempts that were followed by another.", ("pool", "cause"))
        self.resumes = counter("resumes", "Attempts to go on with a broken stream.", ("pool", "method"))
        self.anomalies = counter("anomalies", "Handshakes that went other than planned.", _KIND)
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones included.", _MODEL)
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that were found in a cache.", _MODEL)
        self.output_tokens = counter("output_tokens", "Output tokens.", _MODEL)
        self.predicted = counter("predicted_tokens", "Prompt or cached tokens that routing expected.", _KIND)
        self.reported = counter("reported_tokens", "What the engines reported for those requests.", _KIND)
        self.mispredicted = counter(
            "mispredicted_tokens", "The sum of each request's gap between them.", _KIND
        )
        self.kv_events = counter("kv_events", "KV events from the engines.", ("endpoint", "kind"))
        self.ttft = histogram("ttft_seconds", "From a stream's arrival to its first token.")
        self.phases = histogram("ttft_phase_seconds", "The parts of that time.", labels=("pool", "phase"))
        self.tpot = histogram("tpot_seconds", "A stream's mean time per output token.", _TOKEN_SECONDS)
        self.duration = histogram("request_duration_seconds", "From arrival to the last byte.")

    def counter(self, name: str, description: str, labels: Labels) -> Counter:
        self._instruments.append(counter := Counter(f"pdproxy_{name}", description, labels))
        return counter

    def observe(self, report: Report) -> None:
        pool, model = report.pool, (report.pool, report.model)
        self.requests.add((*model, report.route, str(report.status), report.outcome))
        if report.outcome not in ("ok", "client_closed"):
            self.refusals.add((pool, report.outcome))
        if report.mode:
            self.placements.add((pool, report.mode, report.placement))
            self._observe_times(report, model)
            self._observe_tokens(report, model)
            self._observe_detours(report, pool)

    def _observe_times(self, report: Report, model: Labels) -> None:
        self.duration.observe(model, report.ended_at - report.arrived_at)
        if report.first_token_at is None:
            return
        self.ttft.observe(model, report.first_token_at - report.arrived_at)
        if phases_s := report.phases_s:
            self.phases.observe((report.pool, "waiting"), phases_s[0])
            self.phases.observe((report.pool, "prefill"), phases_s[1])
            self.phases.observe((report.pool, "handover"), phases_s[2])
        if (tpot_s := report.tpot_s) is not None:
            self.tpot.observe(model, tpot_s)

    def _observe_tokens(self, report: Report, model: Labels) -> None:
        prompt, cached, _, output = report.usage
        if not report.from_region:
            self.prompt_tokens.add(model, prompt or 0)
            self.cached_tokens.add(model, cached or 0)
            self.output_tokens.add(model, output or 0)
        if prompt and report.prompt is not None and (cached is not None or not report.usage_is_estimate):
            self._compare((report.pool, "prompt"), report.prompt.tokens, prompt)
            # Some engines leave the count out when it is 0.
            self._compare((report.pool, "cached"), report.expected_cached_tokens, cached or 0)

    def _compare(self, labels: Labels, predicted: int, reported: int) -> None:
        self.predicted.add(labels, predicted)
        self.reported.add(labels, reported)
        self.mispredicted.add(labels, abs(predicted - reported))

    def _observe_detours(self, report: Report, pool: str) -> None:
        if report.mode == "fallback":
            self.fallbacks.add((pool, "no_handoff" if "no_handoff" in report.anomalies else "no_prefill"))
        if report.slices:
            self.slices.add((pool,), report.slices)
        for cause in report.retries:
            self.retries.add((pool, cause))
        for method in report.resumes:
            self.resumes.add((pool, method))
        for kind in report.anomalies:
            self.anomalies.add((pool, kind))

    def collect(self) -> Iterator[Metric]:
        state, ledger = self._state(), self._ledgers.counters
        self.kv_events.keep_only({endpoint["url"] for endpoint in state["endpoints"]})
        for instrument in self._instruments:
            yield instrument.collect()
        yield from gauges(state)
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
