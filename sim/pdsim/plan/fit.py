"""Fitting a profile to a recording, and checking a profile's predictions against one."""

import math
import statistics
from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from pdproxy.billing.trace import Entry
from pdsim.model.scenario import Scenario
from pdsim.model.simulation import PDPROXY, quantile, simulate
from pdsim.plan.profiles import PlanError, Profile
from pdsim.plan.search import Layout, Roles
from pdsim.workloads.recorded import recorded_workload

MIN_SAMPLES = 8
_ALONE = 1.02
"""The most requests, on average, on an endpoint whose time can be put down to one of them."""
_TOKENIZE_PER_S = Scenario().tokenize_tokens_per_s
_USUAL_STEP_GROWTH = 0.0075
_QUEUED_STEPS = 5
_FEWEST_TRANSFERS = 3
_CLOSE_FACTOR = 2.0

_Span = tuple[str, float, float]
"""An endpoint, and from when to when a request kept it busy."""
_Points = Sequence[tuple[float, float]]


def fit_profile(entries: Sequence[Entry], name: str, gpus: int, kv_tokens: int | None) -> Profile:
    capacities = [entry.kv_tokens for entry in entries if entry.kv_tokens]
    if not (kv_tokens or capacities):
        raise PlanError("the engines did not report their KV capacity: give it with --kv-tokens")
    fields: dict[str, Any] = {"version": 1, "name": name, "model": entries[0].model, "gpus": gpus}
    fields["kv_tokens"] = kv_tokens or statistics.median_low(capacities)
    fields |= _fit_prefill(entries) | fit_decode(entries)
    limit, unqueued = _batch_limit(entries, fields["step_s"])
    if limit:
        fields["max_requests"] = limit
    if rate := _fit_transfer(unqueued, fields["step_s"], fields["prefill_tokens_per_s"]):
        fields["transfer_tokens_per_s"] = rate
    elif any(entry.prefill for entry in entries):
        fields["assumed"] = [*fields.get("assumed", ()), "transfer_tokens_per_s"]
    try:
        return Profile(**rounded(fields), source=f"Fitted to a recording of {len(entries):,} requests.")
    except ValueError as error:
        raise PlanError(f"the recording gives no usable profile: {error}") from None


def rounded(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: float(f"{value:.4g}") if type(value) is float else value for key, value in fields.items()}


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


def fit_decode(entries: Sequence[Entry], servers: int = 1) -> dict[str, Any]:
    """Speculation needs no fields of its own, as its gain is in the time per token.

    Each of the entries' endpoints stands for `servers` servers, which share its requests evenly.
    """
    points = [
        (1 + (crowd - 1) / servers, (end - start) / (entry.output_tokens - 1))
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


def _batch_limit(entries: Sequence[Entry], step_s: float) -> tuple[int | None, list[Entry]]:
    """The most requests that a decode runs, if they were seen to queue for it, and those that cannot have.

    A request that queued gets its first token just after another's end, and long after its own prefill.
    """
    starts, ends = defaultdict[str, list[float]](list), defaultdict[str, list[float]](list)
    for name, start, end in filter(None, map(_decoding, entries)):
        insort(starts[name], start)
        insort(ends[name], end)
    unqueued, batches = [], []
    for entry in entries:
        if entry.plain and entry.prefill and entry.decode and entry.ttft_s:
            own_starts, own_ends = starts[entry.decode], ends[entry.decode]
            prefilled_at, first_at = (
                entry.arrived_at + entry.waited_s + entry.prefill_s,
                entry.arrived_at + entry.ttft_s,
            )
            ended = bisect_right(own_ends, first_at)
            if ended == bisect_right(own_ends, prefilled_at):
                unqueued.append(entry)
            elif own_ends[ended - 1] - prefilled_at > max(
                _QUEUED_STEPS * step_s, first_at - own_ends[ended - 1]
            ):
                batches.append(bisect_right(own_starts, first_at) - ended)
    is_limited = len(batches) >= max(MIN_SAMPLES, len(unqueued) / 10)
    return statistics.median_high(batches) if is_limited else None, unqueued


def _fit_transfer(entries: Sequence[Entry], step_s: float, prefill_tokens_per_s: float) -> float | None:
    """The transfer's speed, from cold prompts, since decode has none of their KV already.

    None without enough of them. A transfer that seems slower than computing the prompt was really a wait.
    """
    rates = [
        _computed(entry) / max(1e-4, handover_s - step_s - entry.input_tokens / _TOKENIZE_PER_S)
        for entry in entries
        if entry.ttft_s and _computed(entry) > entry.input_tokens / 2
        for handover_s in [entry.ttft_s - entry.waited_s - entry.prefill_s]
    ]
    rate = statistics.median(rates) if len(rates) >= _FEWEST_TRANSFERS else 0
    return rate if rate > prefill_tokens_per_s else None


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

    @property
    def is_close(self) -> bool:
        pairs = [
            (quantile(sorted(self.measured_s), share), quantile(sorted(self.predicted_s), share))
            for share in (0.5, 0.9)
        ]
        return all(max(pair) <= _CLOSE_FACTOR * min(pair) for pair in pairs)


def compare_ttft(entries: Sequence[Entry], roles: Roles, targets: Scenario) -> Comparison:
    """Play the recording on as many endpoints as it used. The first fifth only warms the caches."""
    on_prefill, on_decode = ({getattr(entry, role) for entry in entries} - {None} for role in Roles._fields)
    prefills = math.ceil(len(on_prefill) / (roles.prefill or roles.decode).ranks)
    decodes = math.ceil(len(on_decode - on_prefill) / roles.decode.ranks)
    targets = replace(targets, answer_alike=bool(on_prefill & on_decode))  # Prefill answers only if it did.
    layout = Layout(roles if prefills else roles._replace(prefill=None), prefills, max(1, decodes))
    outcome = simulate(recorded_workload("", entries), 1, PDPROXY, layout.scenario(targets), seed=1)
    counted = entries[len(entries) - len(outcome.flights) :]
    pairs = [(e.ttft_s, f.ttft_s) for e, f in zip(counted, outcome.flights, strict=True) if e.ttft_s]
    if not pairs:
        raise PlanError("the recording has too few streams, and only a stream has a TTFT")
    return Comparison(layout, [measured for measured, _ in pairs], [predicted for _, predicted in pairs])
