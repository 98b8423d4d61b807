"""Prometheus metrics. Every label's values come from a fixed set, and never from a user."""

import asyncio
import collections
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.metadata import version
from itertools import product
from typing import cast

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ranklink.errors import Cause, Timeout
from ranklinkd.core.diagnosis.wait_graph import CULPRIT_CAUSES
from ranklinkd.core.node import Node
from ranklinkd.core.records import events
from ranklinkd.core.records.activity import JOINING, RECONNECTING, RUNNING
from ranklinkd.core.records.effects import Announce
from ranklinkd.core.records.reports import Created, Diagnosis, UserEvent
from ranklinkd.core.records.timelines import Measurement
from ranklinkd.core.state.tables import State
from ranklinkd.core.transports.registry import DRIVERS
from ranklinkd.core.views import count_channels
from ranklinkd.edges.host.rdma_nics import RdmaNics
from ranklinkd.edges.monitoring.health import Health
from ranklinkd.edges.monitoring.measurements import Measurements
from ranklinkd.edges.ranks.traffic import TRAFFIC
from ranklinkd.edges.runtime.rejections import Rejection
from ranklinkd.edges.runtime.runner import Runner

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_VERSION = version("ranklink")
_CAUSES = frozenset(Cause)
_FAILURE_KINDS = "call", "wait", "channel", "rank"
_SETUP_BUCKETS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30, 120
_LAG_BUCKETS = 0.001, 0.005, 0.025, 0.1, 0.25, 1, 5
# A scrape's result is reused for this many times its CPU cost, which bounds scrapers' load.
_REUSE = 20

_Counts = collections.Counter[tuple[str | None, State]]


class Metrics:
    def __init__(
        self, runner: Runner, health: Health, nics: RdmaNics, dropped_lines: Callable[[], int]
    ) -> None:
        self._runner = runner
        self._health = health
        self._nics = nics
        self._lost_ports = 0
        self._dropped_lines = dropped_lines
        self._rejected_probes = 0
        self._answer, self._stale_at = b"", 0.0
        self._scraping = asyncio.Lock()
        self._channels: _Counts = collections.Counter()
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        self._created = self._counter(
            "channels_created",
            "Channel ends that a call returned for the first time.",
            transport=DRIVERS,
        )
        self._reused = self._counter(
            "channels_reused",
            "Requests for a channel that the rank held already.",
            transport=DRIVERS,
        )
        self._failures = self._counter(
            "failures",
            "Failures, by the error's cause. The kind is call (the daemon answered with an error), "
            "wait (a transfer or collective timed out), channel (an end was given up before it "
            "was ready) or rank (it died or was cut off, counted on each node of its job).",
            kind=_FAILURE_KINDS,
            cause=[*Cause, "other"],
        )
        self._failovers = Counter(
            "ranklink_failovers",
            "Times that a channel end lost a path or a TCP connection, and went on.",
            registry=self._registry,
        )
        self._reloads = self._counter(
            "reloads", "Reloads of the settings, by result: ok or failed.", result=("ok", "failed")
        )
        self._last_reload_worked = True
        setup = Histogram(
            "ranklink_setup_seconds",
            "Time that a successful join or create_channels took, with its wait for the other "
            "ranks. A batch that only reuses channels is left out.",
            ["call"],
            buckets=_SETUP_BUCKETS,
            registry=self._registry,
        )
        self._joins, self._creates = setup.labels("join"), setup.labels("create_channels")
        self.lag = Histogram(
            "ranklink_event_loop_lag_seconds",
            "How late the event loop ran a timer, sampled four times a second.",
            buckets=_LAG_BUCKETS,
            registry=self._registry,
        )
        # The standard names, and those that the first release served.
        ProcessCollector(registry=self._registry)
        ProcessCollector(namespace="ranklink", registry=self._registry)
        self._registry.register(self)
        self._measurements = Measurements()
        self._registry.register(self._measurements)
        runner.on(Announce, self._on_announce)
        nics.on_change(self._on_nics)
        runner.on_outcome = self._on_outcome
        runner.on_error = lambda error: self._fail("call", error.cause)

    def _counter(self, name: str, text: str, **labels: Iterable[str]) -> Counter:
        """Every series starts at 0, or rate() would miss its first rise."""
        counter = Counter(f"ranklink_{name}", text, labels, registry=self._registry)
        for values in product(*labels.values()):
            counter.labels(*values)
        return counter

    async def scrape(self) -> bytes:
        async with self._scraping:
            if time.monotonic() >= self._stale_at:
                began, node = time.monotonic(), self._runner.node
                self._channels = await self._runner.scheduler.start(
                    self, None, count_channels(node)
                )
                counted, before = time.monotonic(), time.thread_time()
                self._answer = prometheus_client.generate_latest(self._registry)
                cost = counted - began + _REUSE * (time.thread_time() - before)
                self._stale_at = time.monotonic() + cost
        return self._answer

    def on_rejected_probe(self) -> None:
        self._rejected_probes += 1

    def on_reload(self, worked: bool) -> None:
        self._last_reload_worked = worked
        self._reloads.labels("ok" if worked else "failed").inc()

    def _fail(self, kind: str, cause: str) -> None:
        # A rank that leaves may give any text as its cause.
        self._failures.labels(kind, cause if cause in _CAUSES else "other").inc()

    def _on_announce(self, announce: Announce) -> None:
        event = announce.event
        if event.kind == "channel_failed":
            self._fail("channel", event.cause)
        elif event.kind == "path_lost":
            self._failovers.inc()
        elif event.kind == "rank_gone" and event.cause != Cause.LEFT:
            self._fail("rank", event.cause)

    def _on_nics(self, changes: list[UserEvent]) -> None:
        self._lost_ports += sum(bool(event.cause) for event in changes)

    def _on_outcome(self, command: events.Command, outcome: object, seconds: float) -> None:
        if isinstance(command, events.Join):
            self._joins.observe(seconds)
        elif isinstance(command, events.CreateChannels):
            batch = cast(list[Created], outcome)
            counts = collections.Counter((it.reused, it.channel.transport) for it in batch)
            for (reused, transport), count in counts.items():
                (self._reused if reused else self._created).labels(transport).inc(count)
            if not all(reused for reused, _ in counts):
                self._creates.observe(seconds)
        elif isinstance(outcome, Measurement):
            self._measurements.add(outcome)
        elif isinstance(command, events.Diagnose) and command.wait:
            fault = cast(Diagnosis, outcome).fault
            if isinstance(fault, Timeout):
                self._fail("wait", fault.cause)

    def collect(self) -> Iterator[Metric]:
        """The metrics that are read at each scrape, and not counted as things happen."""
        yield _gauge(
            "build_info", "Always 1. The label has the daemon's version.", "version", {_VERSION: 1}
        )
        yield _single(
            "healthy", "0 while a part of the daemon has failed, else 1.", not self._health.faults
        )
        yield _single(
            "last_reload_successful",
            "0 if the last reload of the settings failed, else 1.",
            self._last_reload_worked,
        )
        yield from _table_metrics(self._runner.node, self._channels)
        nics = self._nics.inventory.nics
        ports = {"active": sum(nic.is_active for nic in nics), "down": len(self._nics.failed)}
        ports["spare"] = len(nics) - sum(ports.values())
        text = "RDMA ports that the daemon serves, by state: active, down or spare."
        yield _gauge("rdma_ports", text, "state", ports)
        rejected = {str(reason): self._runner.rejected[reason] for reason in Rejection}
        rejected["probe"] = self._rejected_probes
        text = (
            "Connections turned away, by reason: network (outside allowed_networks), malformed, "
            "silent, key or ticket (a wrong one), limit, or probe (on --metrics, or closed on "
            "--health to make room)."
        )
        yield _total("rejected_connections", text, "reason", rejected)
        traffic = TRAFFIC.total()
        moved = {"out": traffic.bytes_out, "in": traffic.bytes_in}
        text = (
            "Bytes that ranks sent, put or gave to collectives (out), and that they received, got "
            "or took from collectives (in). Each counts as its operation starts."
        )
        yield _total("transfer_bytes", text, "direction", moved)
        text = "Time that this node's ranks were blocked in transfers and collectives."
        yield CounterMetricFamily("ranklink_wait_seconds", text, traffic.nanoseconds_waited / 1e9)
        text = "Transfers and other operations that ranks started."
        yield CounterMetricFamily("ranklink_operations", text, traffic.operations)
        text = "Operations that ranks started and that failed."
        yield CounterMetricFamily("ranklink_operation_failures", text, traffic.failures)
        text = "Times that an active RDMA port went down or vanished."
        yield CounterMetricFamily("ranklink_rdma_port_failures", text, self._lost_ports)
        text = "Log lines that the rate limit or a blocked log left out."
        yield CounterMetricFamily("ranklink_log_lines_dropped", text, self._dropped_lines())


def _table_metrics(node: Node, counts: _Counts) -> Iterator[Metric]:
    running = node.jobs.running_here()
    joiners = node.joining.joiners.values()
    jobs = {"forming": len({joiner.job for joiner in joiners}), RUNNING: len(running)}
    yield _gauge(
        "jobs", "Jobs with a rank on this node, by state: forming or running.", "state", jobs
    )
    stalls = (each.stall for each in node.jobs.running.values())
    causes = [it.verdict.culprits[0].cause for it in stalls if it and it.reporter == node.name]
    text = "Jobs that have stalled, by the first culprit's cause. One node counts each job."
    yield _gauge("stalled_jobs", text, "cause", {c: causes.count(c) for c in CULPRIT_CAUSES})
    ranks = {
        JOINING: len(joiners),
        RUNNING: len(node.jobs.leases),
        RECONNECTING: sum(len(generation.returning) for generation in running),
    }
    yield _gauge(
        "ranks", "Ranks on this node, by state: joining, running or reconnecting.", "state", ranks
    )
    links = {"up": 0, "down": 0, **collections.Counter(it.state for it in node.links.report())}
    text = "Links to other nodes, by state: up, or down while a job needs the link and dials fail."
    yield _gauge("links", text, "state", links)

    channels = GaugeMetricFamily(
        "ranklink_channels",
        "Channel ends on this node, by state: waiting, connecting or ready. A waiting end has "
        "the transport none.",
        labels=["transport", "state"],
    )
    channels.add_metric(["none", State.WAITING], counts[None, State.WAITING])
    for kind in product(DRIVERS, (State.CONNECTING, State.READY)):
        channels.add_metric(kind, counts[kind])
    yield channels


def _single(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"ranklink_{name}", text, value)


def _gauge(name: str, text: str, label: str, values: Mapping[str, int]) -> Metric:
    return _fill(GaugeMetricFamily(f"ranklink_{name}", text, labels=[label]), values)


def _total(name: str, text: str, label: str, values: Mapping[str, int]) -> Metric:
    return _fill(CounterMetricFamily(f"ranklink_{name}", text, labels=[label]), values)


def _fill(family: GaugeMetricFamily | CounterMetricFamily, values: Mapping[str, int]) -> Metric:
    for label, value in values.items():
        family.add_metric([label], value)
    return family
