"""The gauges of the cluster's state, worked out anew for each scrape."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import TypeVar

from prometheus_client.core import GaugeMetricFamily

from gpuyard.engine import ClusterStatus
from gpuyard.kube.api.resources.queue_status import figures as figures_of
from gpuyard.kube.informers.overview import totals
from gpuyard.model.pause import Pause
from gpuyard.model.reports import NodeGroupReport
from gpuyard.model.services import ServiceReport
from gpuyard.model.statuses import QueueStatus
from gpuyard.web.labels import OTHER, Labels

T = TypeVar("T")

_OF_QUEUE: dict[str, tuple[str, Callable[[Mapping[str, float]], float]]] = {
    "allocated_gpus": ("GPUs that the queue's bound pods hold", itemgetter("inUse")),
    "guaranteed_gpus": ("Its guarantee, after shrinking", itemgetter("guaranteed")),
    "borrowed_gpus": ("GPUs above its guarantee", itemgetter("borrowed")),
    "fair_share_gpus": ("Its fair share of the GPUs now", itemgetter("fairShare")),
    "waiting_gpus": ("GPUs that its pods and replicas wait for", itemgetter("waitingGpus")),
    "waiting_pods": ("Its pods that wait, and replicas that do not fit", itemgetter("waiting")),
}
_OF_SERVICE: dict[str, tuple[str, Callable[[ServiceReport], float | None]]] = {
    "replicas": ("Replicas that the service has", lambda it: it.current),
    "ready_replicas": ("Replicas that serve", lambda it: it.ready),
    "desired_replicas": ("Replicas that its load calls for", lambda it: it.desired),
    "requests_per_second": ("Requests that arrive", lambda it: it.request_rate),
}
_OF_POOL: dict[str, tuple[str, Callable[[NodeGroupReport], float]]] = {
    "nodes": ("The pool's nodes in service", lambda it: len(it.members)),
    "ordered_nodes": ("Nodes that have yet to come", lambda it: len(it.orders)),
    "failing_groups": ("Groups whose last order failed", lambda it: it.failure is not None),
    "hourly_cost": ("What its machines cost an hour", lambda it: _machines(it) * it.spec.price),
}


def gauge(
    name: str, meaning: str, values: Mapping[tuple[str, ...], float], labels: Sequence[str] = ()
) -> GaugeMetricFamily:
    """Return the gauge `gpuyard_<name>`, with a sample for each tuple of label values."""
    family = GaugeMetricFamily(f"gpuyard_{name}", f"{meaning}.", labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def paused(status: ClusterStatus) -> GaugeMetricFamily:
    stopped, meaning = status.paused, "1 while `gpuyard pause` stops it"
    return gauge("paused", meaning, {(it,): it in stopped for it in Pause}, ["what"])


def of_nodes(status: ClusterStatus) -> Iterator[GaugeMetricFamily]:
    nodes, gpus, *_ = totals(status)
    quarantined, kept = status.quarantined_nodes, status.faulty_nodes_in_service
    yield gauge("gpus", "GPUs on its nodes", {(): gpus["total"]})
    yield gauge("allocated_gpus", "GPUs that bound pods hold", {(): gpus["inUse"]})
    yield gauge("nodes", "Nodes that it manages, without those on order", {(): nodes})
    yield gauge("quarantined_nodes", "Nodes quarantined as faulty", {(): quarantined})
    yield gauge("faulty_nodes_in_service", "Faulty nodes beyond the quarantine budget", {(): kept})


def of_queues(
    found: Mapping[str, QueueStatus], labels: Labels, now: float
) -> Iterator[GaugeMetricFamily]:
    label = {name: labels.of(name, now) for name in found}
    # A parent's figures include its children's, which must not be added to them again.
    shown = [
        (label[each.queue], figures_of(each))
        for each in found.values()
        if not label[each.queue] == OTHER == label.get(each.parent or "")
    ]
    yield from _sums("queue", _OF_QUEUE, shown)

    longest: dict[tuple[str, ...], float] = {(name,): 0.0 for name, _ in shown}
    clock = time.time()
    for name, queue in found.items():
        if queue.waiting_since is not None:
            key = (label[name],)
            longest[key] = max(longest.get(key, 0.0), clock - queue.waiting_since)
    yield gauge("queue_longest_wait_seconds", "Its own work's longest wait", longest, ["queue"])


def of_services(
    status: ClusterStatus, reports: Mapping[str, ServiceReport], labels: Labels, now: float
) -> Iterator[GaugeMetricFamily]:
    label = {key: labels.of(key, now) for key in reports}
    yield from _sums("service", _OF_SERVICE, [(label[key], it) for key, it in reports.items()])

    seen: dict[tuple[str, ...], float] = {}
    targets: dict[tuple[str, ...], float] = {}
    for key in (each for each in reports if label[each] != OTHER):  # Latencies do not add up.
        seen |= {(key, measure): it for measure, it in reports[key].latencies.items()}
        if service := status.service(key):
            targets |= {(key, measure): it for measure, it in service.scaler.slo.targets.items()}
    names = "service", "measure"
    worst = "Latency at the scaler's percentile, on its worst replica. Absent while unknown"
    yield gauge("service_latency_seconds", worst, seen, names)
    yield gauge("service_latency_target_seconds", "The latency that it should keep", targets, names)


def of_pools(status: ClusterStatus, labels: Labels, now: float) -> Iterator[GaugeMetricFamily]:
    groups = status.node_groups().values()
    return _sums("pool", _OF_POOL, [(labels.of(it.pool.name, now), it) for it in groups])


def _sums(
    noun: str,
    figures: Mapping[str, tuple[str, Callable[[T], float | None]]],
    subjects: Sequence[tuple[str, T]],
) -> Iterator[GaugeMetricFamily]:
    for name, (meaning, figure_of) in figures.items():
        sums: dict[tuple[str, ...], float] = defaultdict(float)
        for label, subject in subjects:
            if (figure := figure_of(subject)) is not None:
                sums[label,] += figure
        yield gauge(f"{noun}_{name}", meaning, sums, [noun])


def _machines(group: NodeGroupReport) -> int:
    return max(len(group.status.machines) if group.status else 0, len(group.members))
