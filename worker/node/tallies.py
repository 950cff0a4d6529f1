"""Prometheus counters and histograms that only the engine's thread writes to.

prometheus_client's own take locks and search their buckets in Python: 5% of a small job.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client import REGISTRY
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

type Labels = tuple[str, ...]


class Counter(Collector):
    def __init__(self, name: str, meaning: str, labels: Labels = ()) -> None:
        self._name, self._meaning, self._labels = name, meaning, labels
        self.totals: dict[Labels, int] = defaultdict(int, {} if labels else {(): 0})
        REGISTRY.register(self)

    def collect(self) -> Iterator[CounterMetricFamily]:
        family = CounterMetricFamily(self._name, self._meaning, labels=self._labels)
        for labels, total in self.totals.copy().items():
            family.add_metric(labels, total)
        yield family


class Histogram(Collector):
    def __init__(self, name: str, meaning: str, labels: Labels, bounds: Sequence[float]) -> None:
        self._name, self._meaning, self._labels = name, meaning, labels
        self._bounds = [*map(float, bounds), float("inf")]
        # A count for each bucket, and then the sum of all values.
        self._series: dict[Labels, list[float]] = defaultdict(lambda: [0] * (len(bounds) + 2))
        REGISTRY.register(self)

    def observe(self, labels: Labels, value: float) -> None:
        series = self._series[labels]
        series[bisect_left(self._bounds, value)] += 1
        series[-1] += value

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._meaning, labels=self._labels)
        for labels, (*counts, total) in self._series.copy().items():
            buckets = zip(map(floatToGoString, self._bounds), accumulate(counts), strict=True)
            family.add_metric(labels, list(buckets), total)
        yield family
