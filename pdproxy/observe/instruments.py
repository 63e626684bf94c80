"""Counters and histograms as plain numbers. prometheus_client's own take a lock at every update."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric

Labels = tuple[str, ...]


OTHERS = "(others)"


class BoundedLabel:
    """Lets a label take at most `limit` values. The values that come after those share the value OTHERS."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._values: set[str] = set()

    def __call__(self, value: str) -> str:
        if value not in self._values:
            if len(self._values) >= self._limit:
                return OTHERS
            self._values.add(value)
        return value

    def __contains__(self, value: object) -> bool:
        return value == OTHERS or value in self._values

    def keep_only(self, values: Iterable[str]) -> None:
        self._values.intersection_update(values)


class _Instrument:
    _series: defaultdict[Labels, Any]

    def keep_only(self, first_labels: Container[str]) -> None:
        """End the series whose first label names something that is gone."""
        for labels in [labels for labels in self._series if labels[0] not in first_labels]:
            del self._series[labels]


class Counter(_Instrument):
    def __init__(self, name: str, description: str, labels: Labels) -> None:
        self.name, self.description, self.labels = name, description, labels
        self._series = defaultdict(float)

    def add(self, labels: Labels, amount: float = 1) -> None:
        self._series[labels] += amount

    def collect(self) -> Metric:
        family = CounterMetricFamily(self.name, self.description, labels=self.labels)
        for labels, value in self._series.items():
            family.add_metric(labels, value)
        return family


class Histogram(_Instrument):
    def __init__(self, name: str, description: str, labels: Labels, bounds: Sequence[float]) -> None:
        self.name, self.description, self.labels = name, description, labels
        self._bounds = [float(bound) for bound in bounds]
        # For each set of labels: a count for each bound, one for the rest, and the sum.
        self._series = defaultdict(lambda: [0] * (len(bounds) + 2))

    def observe(self, labels: Labels, values: Sequence[float]) -> None:
        if not values:
            return
        row, bounds = self._series[labels], self._bounds
        for value in values:
            row[bisect_left(bounds, value)] += 1
        row[-1] += sum(values)

    def collect(self) -> Metric:
        family = HistogramMetricFamily(self.name, self.description, labels=self.labels)
        names = [*(str(bound) for bound in self._bounds), "+Inf"]
        for labels, row in self._series.items():
            family.add_metric(labels, list(zip(names, accumulate(row[:-1]), strict=True)), row[-1])
        return family
