"""Metrics from the samples that MeasureJob has lately taken on this node."""

import time
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from ranklinkd.core.records.timelines import Measurement

_KEPT_SECONDS = 120


class Measurements:
    def __init__(self) -> None:
        self._latest: dict[str, tuple[float, int, int, float]] = {}

    def add(self, sample: Measurement) -> None:
        self._expire()
        late = max((each.late_ms for each in sample.stragglers), default=0.0) / 1e3
        counts = len(sample.stragglers), len(sample.slow_links)
        self._latest[sample.job] = time.monotonic(), *counts, late

    def _expire(self) -> None:
        oldest = time.monotonic() - _KEPT_SECONDS
        self._latest = {job: each for job, each in self._latest.items() if each[0] > oldest}

    def collect(self) -> Iterator[Metric]:
        self._expire()
        _, stragglers, links, late = zip((0, 0, 0, 0), *self._latest.values(), strict=True)
        source = "in each job's latest sample by `ranklink top` on this node, for two minutes."
        yield GaugeMetricFamily("ranklink_stragglers", f"Stragglers {source}", sum(stragglers))
        yield GaugeMetricFamily("ranklink_slow_links", f"Slow links {source}", sum(links))
        text = "How late the worst of those stragglers comes to collectives."
        yield GaugeMetricFamily("ranklink_straggler_late_seconds", text, max(late))
