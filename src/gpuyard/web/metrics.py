"""The metrics at `/metrics`. No label holds the name of a pod or of a node."""

import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from gpuyard.kube.executors.accounting.history_writer import HistoryWriter
from gpuyard.kube.executors.audit.audit import DecisionKind, Entry
from gpuyard.kube.executors.audit.log_file import AuditLog
from gpuyard.kube.informers.overview import read_queues
from gpuyard.model.statuses import QueueStatus
from gpuyard.web import gauges
from gpuyard.web.chargeback import Meter
from gpuyard.web.labels import Labels
from gpuyard.web.loop import Loop

_CYCLE_BUCKETS = 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10

# Each starts at zero, since `increase` does not see the step with which a series appears.
_EVICTION_CAUSES = (
    *("Reclaimed", "Preempted", "FairShare", "IdleReclaimed", "BackfillEnded", "Moved"),
    *("YieldedToServing", "YieldedToNewerWork", "YieldedToLargeWork"),
    *("GangRolledBack", "Consolidated", "SpotInterrupted", "NodeFaulty", "GpuLost"),
    "NodeReserved",
)
_COUNTERS = {
    DecisionKind.BIND: ("binds", "Pods bound", "", ()),
    DecisionKind.EVICTION: ("evictions", "Pods evicted, by their Event", "cause", _EVICTION_CAUSES),
    DecisionKind.SCALING: ("scalings", "Changes of replicas", "reason", ("ScaledUp", "ScaledDown")),
    DecisionKind.REPARTITION: (
        "reshapes",
        "Steps of changes of layout",
        "reason",
        ("Reshaping", "Reshaped", "ReshapeFailed"),
    ),
    DecisionKind.QUARANTINE: (
        "quarantines",
        "Quarantines begun or ended",
        "reason",
        ("Quarantined", "Recovered"),
    ),
    DecisionKind.ORDER: (
        "node_orders",
        "Nodes ordered or cancelled",
        "reason",
        ("Ordered", "CalledOff"),
    ),
    DecisionKind.RELEASE: ("node_releases", "Nodes deleted", "", ()),
}


class Metrics(Collector):
    """The Prometheus registry of one control loop."""

    def __init__(self, loop: Loop, audit: AuditLog, history: HistoryWriter | None = None) -> None:
        self._loop, self._audit, self._history = loop, audit, history
        status = loop.informers.engine.status
        # Namespaces come and go, and must not use up the labels of the queues that were declared.
        self._queues = Labels(lambda name: name in status.queue_tree.queues)
        self._services, self._pools = Labels(), Labels()
        self._meter = Meter(status, self._queues)
        self._read: dict[str, QueueStatus] = {}
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self._cycles = Histogram(
            "gpuyard_cycle_seconds",
            "Time to take in changes and plan.",
            buckets=_CYCLE_BUCKETS,
            registry=registry,
        )
        self._counters: dict[DecisionKind, Counter] = {}
        for kind, (name, meaning, label, known) in _COUNTERS.items():
            labels = [label] if label else []
            counter = Counter(f"gpuyard_{name}", f"{meaning}.", labels, registry=registry)
            self._counters[kind] = counter
            for reason in known:
                counter.labels(reason)

    def count(self, entry: Entry) -> None:
        """Count an audit entry."""
        counter, (*_, label, _) = self._counters[entry.kind], _COUNTERS[entry.kind]
        nodes = abs(entry.change or 0) if entry.kind is DecisionKind.ORDER else 1
        (counter.labels(entry.reason) if label else counter).inc(nodes)

    def note_cycle(self, seconds: float) -> None:
        """Record how long a scheduling cycle took, and the use of GPUs after it."""
        self._cycles.observe(seconds)
        self._meter.read(time.monotonic())

    async def exposition(self, encode: Callable[[CollectorRegistry], bytes]) -> bytes:
        """Return a scrape. The queues are read first, in turns, since `collect` cannot pause."""
        self._read = await read_queues(self._loop.informers.engine.status)
        try:
            return encode(self.registry)
        finally:
            self._read = {}

    def collect(self) -> Iterator[Metric]:
        loop, status, now = self._loop, self._loop.informers.engine.status, time.monotonic()
        yield gauges.gauge("ready", "1 while `/readyz` answers 200", {(): loop.is_ready})
        yield gauges.gauge("leader", "1 while it holds the Lease", {(): loop.leads})
        yield gauges.paused(status)
        yield gauges.gauge("shadow", "1 under `--shadow`", {(): loop.informers.scope.is_read_only})
        yield gauges.gauge(
            "audit_backlog_lines",
            "Audit lines that wait to be written",
            {(): self._audit.unwritten},
        )
        yield CounterMetricFamily(
            "gpuyard_audit_lost_lines", "Audit lines that will never be written.", self._audit.lost
        )
        unwritten, lost = (self._history.unwritten, self._history.lost) if self._history else (0, 0)
        yield gauges.gauge(
            "history_backlog_runs",
            "Pods' runs that wait for the history's database",
            {(): unwritten},
        )
        yield CounterMetricFamily(
            "gpuyard_history_lost_runs", "Pods' runs that the history will never get.", lost
        )
        if not status.has_planned:
            return  # Half a cluster would look like a small one.
        yield from gauges.of_nodes(status)
        yield from gauges.of_queues(self._read or status.queues(), self._queues, now)
        yield from gauges.of_services(status, loop.scalers.reports(), self._services, now)
        yield from gauges.of_pools(status, self._pools, now)
        for labels in self._queues, self._services, self._pools:
            labels.retire(now)
        yield self._gpu_hours(now)

    def _gpu_hours(self, now: float) -> Metric:
        meaning = "GPU-hours held by the queue's own running pods."
        family = CounterMetricFamily("gpuyard_queue_gpu_hours", meaning, labels=["queue"])
        for queue, hours in self._meter.hours(now).items():
            family.add_metric([queue], hours)
        return family
