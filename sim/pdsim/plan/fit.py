"""Fitting a profile to a recording, and checking a profile's predictions against one."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from pdproxy.billing.trace import Entry
from pdsim.model.scenario import Scenario
from pdsim.model.simulation import PDPROXY, simulate
from pdsim.plan.profiles import PlanError, Profile
from pdsim.plan.search import Layout, Roles
from pdsim.workloads.recorded import recorded_workload

MIN_SAMPLES = 8
_ALONE = 1.02
"""The most requests, on average, on an endpoint whose time can be put down to one of them."""
_TOKENIZE_PER_S = Scenario().tokenize_tokens_per_s
_USUAL_STEP_GROWTH = 0.0075

_Span = tuple[str, float, float]
"""An endpoint, and from when to when a request kept it busy."""
_Points = Sequence[tuple[float, float]]


def fit_profile(entries: Sequence[Entry], name: str, gpus: int, kv_tokens: int | None) -> Profile:
    capacities = [entry.kv_tokens for entry in entries if entry.kv_tokens]
    if not (kv_tokens or capacities):
        raise PlanError("the engines did not report their KV capacity: give it with --kv-tokens")
    fields: dict[str, Any] = {"version": 1, "name": name, "model": entries[0].model, "gpus": gpus}
    fields["kv_tokens"] = kv_tokens or statistics.median_low(capacities)
    fields |= _fit_prefill(entries) | _fit_decode(entries)
    if rate := _fit_transfer(entries, fields["step_s"]):
        fields["transfer_tokens_per_s"] = rate
    fields = {key: float(f"{value:.4g}") if type(value) is float else value for key, value in fields.items()}
    try:
        return Profile(**fields, source=f"Fitted to a recording of {len(entries):,} requests.")
    except ValueError as error:
        raise PlanError(f"the recording gives no usable profile: {error}") from None


def _fit_prefill(entries: Sequence[Entry]) -> dict[str, Any]:
    points = [
        (_computed(entry), end - start - entry.input_tokens / _TOKENIZE_PER_S)
        for entry, (_, start, end), crowd in _with_crowds(entries, _prefilling)
        if entry.plain and crowd <= _ALONE
    ]
    _require(points, "had a prefill endpoint to themselves; record a quieter time too")
    fixed_s, token_s = _line(points)
    if token_s <= 0:
        raise PlanError("prefill time does not grow with length here: record prompts of different lengths")
    return {"prefill_tokens_per_s": 1 / token_s, "prefill_step_s": fixed_s}


def _fit_decode(entries: Sequence[Entry]) -> dict[str, Any]:
    """Speculation needs no fields of its own, as its gain is in the time per token."""
    points = [
        (crowd, (end - start) / (entry.output_tokens - 1))
        for entry, (_, start, end), crowd in _with_crowds(entries, _decoding)
        if entry.plain and entry.output_tokens and entry.output_tokens >= 4
    ]
    _require(points, "have an answer of several tokens whose time is known; record more streams")
    crowds = [crowd for crowd, _ in points]
    if max(crowds) - min(crowds) >= 1:
        step_s, per_request_s = _line(points)
        if step_s > 0 and per_request_s > 0:
            return {"step_s": step_s, "step_per_request_s": per_request_s}
    step_s = statistics.median(token_s / (1 + _USUAL_STEP_GROWTH * crowd) for crowd, token_s in points)
    return {
        "step_s": step_s,
        "step_per_request_s": step_s * _USUAL_STEP_GROWTH,
        "assumed": ["step_per_request_s"],
    }


def _fit_transfer(entries: Sequence[Entry], step_s: float) -> float | None:
    """The transfer's speed. It is fitted to cold prompts, since decode has none of their KV already."""
    rates = [
        _computed(entry) / max(1e-4, handover_s - step_s - entry.input_tokens / _TOKENIZE_PER_S)
        for entry in entries
        if entry.plain and entry.prefill and entry.ttft_s and _computed(entry) > entry.input_tokens / 2
        for handover_s in [entry.ttft_s - entry.waited_s - entry.prefill_s]
    ]
    return statistics.median(rates) if rates else None


def _computed(entry: Entry) -> int:
    return entry.input_tokens - (entry.cached_tokens or 0)


def _first_token_s(entry: Entry) -> float | None:
    return entry.ttft_s or (entry.waited_s + entry.prefill_s if entry.prefill_s else None)


def _prefilling(entry: Entry) -> _Span | None:
    start = entry.arrived_at + entry.waited_s
    if entry.prefill:
        return entry.prefill, start, start + entry.prefill_s
    return (entry.decode, start, entry.arrived_at + entry.ttft_s) if entry.decode and entry.ttft_s else None


def _decoding(entry: Entry) -> _Span | None:
    if entry.decode is None or (first_s := _first_token_s(entry)) is None:
        return None
    return entry.decode, entry.arrived_at + first_s, entry.arrived_at + entry.duration_s


def _with_crowds(
    entries: Sequence[Entry], span_of: Callable[[Entry], _Span | None]
) -> Iterator[tuple[Entry, _Span, float]]:
    """Each with the mean number of requests on its endpoint during its span, itself included."""
    by_endpoint: defaultdict[str, list[tuple[Entry, _Span]]] = defaultdict(list)
    for entry in entries:
        if (span := span_of(entry)) and span[2] > span[1]:
            by_endpoint[span[0]].append((entry, span))
    for spans in by_endpoint.values():
        changes = sorted(change for _, (_, start, end) in spans for change in ((start, 1), (end, -1)))
        crowd, request_s = 0, {changes[0][0]: 0.0}
        for (at, change), (later, _) in pairwise(changes):
            crowd += change
            request_s[later] = request_s[at] + crowd * (later - at)
        for entry, span in spans:
            yield entry, span, (request_s[span[2]] - request_s[span[1]]) / (span[2] - span[1])


def _require(points: _Points, what: str) -> None:
    if len(points) < MIN_SAMPLES:
        raise PlanError(f"a fit needs {MIN_SAMPLES} requests, and only {len(points)} {what}")


def _line(points: _Points) -> tuple[float, float]:
    """Intercept and slope by least squares, without the tenth of the points that fit worst."""
    intercept, slope = _least_squares(points)
    points = sorted(points, key=lambda point: abs(intercept + slope * point[0] - point[1]))
    return _least_squares(points[: len(points) - len(points) // 10])


def _least_squares(points: _Points) -> tuple[float, float]:
    xs, ys = [x for x, _ in points], [y for _, y in points]
    if max(xs) > 1.2 * min(xs):
        slope, intercept = statistics.linear_regression(xs, ys)
        if intercept >= 0:
            return intercept, slope
    return 0.0, sum(ys) / max(1, sum(xs))


class Comparison(NamedTuple):
    layout: Layout
    measured_s: list[float]
    predicted_s: list[float]
    """Of the same requests, in the same order."""


def compare_ttft(entries: Sequence[Entry], roles: Roles, targets: Scenario) -> Comparison:
    """Play the recording on as many endpoints as it used. The first fifth only warms the caches."""
    prefills = math.ceil(
        len({entry.prefill for entry in entries} - {None}) / (roles.prefill or roles.decode).ranks
    )
    decodes = math.ceil(len({entry.decode for entry in entries} - {None}) / roles.decode.ranks)
    layout = Layout(roles if prefills else roles._replace(prefill=None), prefills, max(1, decodes))
    outcome = simulate(recorded_workload("", entries), 1, PDPROXY, layout.scenario(targets), seed=1)
    counted = entries[len(entries) - len(outcome.flights) :]
    pairs = [(e.ttft_s, f.ttft_s) for e, f in zip(counted, outcome.flights, strict=True) if e.ttft_s]
    if not pairs:
        raise PlanError("the recording has too few streams, and only a stream has a TTFT")
    return Comparison(layout, [measured for measured, _ in pairs], [predicted for _, predicted in pairs])
