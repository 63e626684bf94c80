"""Counters and histograms as plain numbers. prometheus_client's own take a lock at every update."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Sequence
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric

Labels = tuple[str, ...]


class Counter:
    def __init__(self, name: str, description: str, labels: Labels) -> None:
        self.name, self.description, self.labels = name, description, labels
        self._values: defaultdict[Labels, float] = defaultdict(float)

    def add(self, labels: Labels, amount: float = 1) -> None:
        self._values[labels] += amount

    def keep_only(self, first_labels: Container[str]) -> None:
        """End the series whose first label names something that is gone."""
        for labels in [labels for labels in self._values if labels[0] not in first_labels]:
            del self._values[labels]

    def collect(self) -> Metric:
        family = CounterMetricFamily(self.name, self.description, labels=self.labels)
        for labels, value in self._values.items():
            family.add_metric(labels, value)
        return family


class Histogram:
    def __init__(self, name: str, description: str, labels: Labels, bounds: Sequence[float]) -> None:
        self.name, self.description, self.labels = name, description, labels
        self._bounds = bounds
        # For each set of labels: a count for each bound, one for the rest, and the sum.
        self._rows: defaultdict[Labels, list[float]] = defaultdict(lambda: [0] * (len(bounds) + 2))

    def observe(self, labels: Labels, value: float) -> None:
        row = self._rows[labels]
        row[bisect_left(self._bounds, value)] += 1
        row[-1] += value

    def collect(self) -> Metric:
        family = HistogramMetricFamily(self.name, self.description, labels=self.labels)
        names = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        for labels, row in self._rows.items():
            family.add_metric(labels, list(zip(names, accumulate(row[:-1]), strict=True)), row[-1])
        return family
