"""All that the rest of gpuyard may read of the engine's state."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from gpuyard.engine.cache.node_groups.templates import copies_on
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.framework import Framework
from gpuyard.engine.status import do_not_disrupt, fit_errors, node_groups, queues
from gpuyard.engine.status.advance_reservations import reservation_reports
from gpuyard.engine.status.services import ServiceStatus
from gpuyard.model import reports
from gpuyard.model.advance_reservations import ReservationReport
from gpuyard.model.devices import DevicePool
from gpuyard.model.layouts import RepartitionRecord
from gpuyard.model.nodes import Node
from gpuyard.model.pause import Pause
from gpuyard.model.pods import Pod
from gpuyard.model.queue_tree import QueueTree
from gpuyard.model.queues import GPUS
from gpuyard.model.reasons import Reason, VolumeClaimUnusable
from gpuyard.model.resources import CARD
from gpuyard.model.selectors import AnyOf, Labels
from gpuyard.model.statuses import QueueStatus
from gpuyard.model.topology import Level
from gpuyard.model.volumes import VolumeClaim


class ClusterStatus:
    """A read-only view of the cluster as it will be once the latest plan is carried out.

    It gives the model's own types. GPUs are in milli-GPU. Its mappings are live, so copy one before
    the engine is next changed. What it says of workloads and queues is as of the latest `sync`.
    """

    def __init__(self, framework: Framework) -> None:
        self._framework, self._cache = framework, framework.cache
        self.pods: Mapping[str, Pod] = framework.cache.pods.by_uid
        """Every pod by its uid, with the virtual pods of replicas that do not exist yet."""
        self.nodes: Mapping[str, Node] = framework.cache.nodes.observed
        self.namespaces: Mapping[str, Labels] = framework.cache.pod_index.namespaces
        self.volume_claims: Mapping[str, VolumeClaim] = framework.cache.volume_index.claims
        self.repartitions: Mapping[str, RepartitionRecord] = framework.cache.partitions.latest
        """The latest of each node that has had one. Its annotation may not show that yet."""

    # The engine

    @property
    def has_planned(self) -> bool:
        return self._cache.has_planned

    @property
    def progress(self) -> int:
        """Return a number that rises while the engine works, so that it does not look stuck."""
        return self._cache.pods.changes + self._cache.attempts

    @property
    def paused(self) -> frozenset[Pause]:
        return self._cache.rate_limiter.paused

    # Nodes

    def totals(self) -> reports.ClusterTotals:
        """Return the figures that every report of the whole cluster gives."""
        index, top = self._cache.node_index, self._cache.quota.top
        stopping = sum(each.terminating[GPUS] + each.overdue[GPUS] for each in top)
        nominated = sum(each.nominated[GPUS] for each in top)
        elsewhere = int(self._cache.node_table.allocated_gpu[~index.managed].sum())
        return reports.ClusterTotals(
            nodes=int((index.managed & ~index.in_flight).sum()),
            gpu=self.total_gpu,
            used_gpu=max(0, self.used_gpu - nominated + stopping - elsewhere),
            stopping_gpu=stopping,
            ordered_nodes=int(index.in_flight.sum()),
            ordered_gpu=CARD * int(self._cache.node_table.cards[index.in_flight].sum()),
            nominated_gpu=nominated,
            spare_gpu=sum(each.spare[GPUS] for each in top),
        )

    @property
    def total_gpu(self) -> int:
        return self._cache.quota.capacity.get(GPUS, 0)

    @property
    def used_gpu(self) -> int:
        """Return what will be in use once pods have stopped, and nominated ones started."""
        return sum(each.used[GPUS] for each in self._cache.quota.top)

    @property
    def free_gpu(self) -> int:
        return self._cache.node_table.free_gpu

    @property
    def has_partitions(self) -> bool:
        return self._cache.node_table.has_partitions

    @property
    def can_repartition(self) -> bool:
        return self._cache.node_index.has_repartitionable

    @property
    def topology_levels(self) -> Sequence[Level]:
        """Return the usual topology levels that any node is labelled with, the closest first."""
        return self._cache.node_index.levels

    def expected_pools(self) -> Iterator[tuple[str, tuple[DevicePool, ...]]]:
        """Yield each node group's key, with the devices that its next node should have."""
        groups = self._cache.node_groups
        for key, group in groups.by_key.items():
            yield key, offer.device_pools if (offer := groups.offer(group)) else ()

    def offered_resources(self) -> set[str]:
        return {name for name, column in self._cache.node_table.capacity.items() if column.any()}

    def free(self, resource: str) -> dict[str, int]:
        """Return how much of a resource each node has free, in that resource's own unit."""
        table = self._cache.node_table
        amounts = table.free[resource].tolist()
        return {node.name: n for node, n in zip(table.nodes, amounts, strict=True) if node}

    def pods_on(self, node: str) -> list[Pod]:
        """Return the pods on a node, with those that are nominated to it or reserved on it."""
        return self._cache.node_table.pods_on(node)

    def pdbs_allow(self, uids: Iterable[str]) -> bool:
        """Return whether these pods could all be evicted, beside those that plans have evicted."""
        return not self._cache.pdbs.violated_by([self.pods[it] for it in uids if it in self.pods])

    def is_empty(self, node: str) -> bool:
        """Return whether a node has no pods but those of DaemonSets."""
        return not self._cache.nodes.work_on(node)

    def nodes_matching(self, clauses: Iterable[AnyOf]) -> list[str]:
        rows = np.flatnonzero(self._cache.node_index.matching(clauses)).tolist()
        return list(map(self._cache.node_table.name, rows))

    def health(self, node: str) -> reports.NodeHealthReport:
        health = self._cache.health.by_node[node]
        return reports.NodeHealthReport(health.faults(self.nodes[node]), health.quarantine)

    @property
    def quarantined_nodes(self) -> int:
        return sum(each.quarantine is not None for each in self._cache.health.by_node.values())

    @property
    def faulty_nodes_in_service(self) -> int:
        """Return how many faulty nodes the quarantine budget has left in service."""
        return sum(each.is_over_budget for each in self._cache.health.by_node.values())

    def advance_reservations(self) -> dict[str, ReservationReport] | None:
        """Return a report of each that has not ended, by name, or None until the next plan."""
        return reservation_reports(self._cycle())

    # Queues

    @property
    def queue_tree(self) -> QueueTree:
        return self._cache.quota.tree

    def queues(self) -> dict[str, QueueStatus]:
        """Return each parent before its children, and the namespaces that have or want GPUs."""
        return queues.queue_statuses(self._cycle())

    def queues_in_parts(self) -> Iterator[dict[str, QueueStatus]]:
        """Yield empty parts, between which the engine may change, and last what `queues` gives."""
        return queues.queue_statuses_in_parts(self._cycle())

    def used_and_guaranteed(self, queue: str) -> tuple[int, int] | None:
        """Return those two figures for a queue's own pods, quickly, if it has had any."""
        leaf = self._cache.quota.leaves.get(queue)
        return (leaf.used[GPUS], leaf.guarantee.get(GPUS, 0)) if leaf else None

    def billable_gpu(self) -> Counter[str]:
        """Return what each queue's own pods take, less the nominated ones, which do not run."""
        leaves = self._cache.quota.leaves.items()
        return +Counter(
            {name: it.allocated().get(GPUS, 0) - it.nominated_gpu for name, it in leaves}
        )

    def borrowing(self) -> dict[str, int]:
        """Return what each queue has been borrowing since the latest plan, if there are queues."""
        quota = self._cache.quota
        return {it.name: it.last_borrowed for it in quota if it.last_borrowed and quota.has_queues}

    def use_by_user(self) -> dict[tuple[str, str | None], int]:
        """Return the same of all that users take, by queue and user, where it orders their work."""
        users = self._cache.quota.users.that_matter()
        return {(each.name, each.user): each.last_used for each in users if each.last_used}

    def pool_names_of(self, queue: str) -> tuple[str, ...]:
        """Return the names by which a pool may list a queue."""
        return self._cache.quota.names_of(queue)

    # Workloads and pods

    @property
    def has_waiting(self) -> bool:
        return bool(self._cache.workloads.waiting)

    def waiting(self) -> list[reports.WorkloadReport]:
        return [_report(each) for each in self._cache.workloads.waiting.values() if each.waiting]

    def waiting_pods(self) -> list[Sequence[Pod]]:
        """Return the waiting pods of each workload. It is far quicker than `waiting`."""
        return [each.waiting for each in self._cache.workloads.waiting.values()]

    def workload_of(self, uid: str) -> reports.WorkloadReport | None:
        """Return one pod's workload, or None if the pod has gone."""
        workload = self._cache.workloads.of_pod.get(uid)
        return _report(workload) if workload else None

    def pending_pods(self) -> list[Pod]:
        """Return the pods that lack only capacity and have no nomination."""
        return [pod for each in self._cache.pending for unit in each.units for pod in unit.pods]

    def pending_queues(self) -> set[str]:
        return {each.queue for each in self._cache.pending}

    def workload_pods(self, uid: str) -> Iterable[str]:
        """Return the uids of all the pods of one pod's workload."""
        return self._cache.workloads.of_pod[uid].pods.keys()

    def as_workload(self, pods: Sequence[Pod]) -> reports.WorkloadReport:
        """Return the workload that these pods would make, whether the engine has them or not."""
        return _report(self._workload_of(pods))

    def refusal(self, members: Sequence[Pod], starting: Sequence[Pod]) -> Reason | None:
        """Return why the queue of a workload with these members may not start some of them."""
        return self._framework.refusal(self._workload_of(members), starting)

    def resolved(self, pod: Pod) -> Pod:
        """Return a pod with what it takes on its node or, if it waits, the least that it could."""
        return self._cache.pods.resolved(pod)

    def fit(self, pod: Pod) -> reports.FitReport:
        return fit_errors.fit_report(self._cycle(), pod)

    def nodes_large_enough(self, pod: Pod) -> list[Node]:
        """Return the nodes that could take a pod if they were empty."""
        table = self._cache.node_table
        fits, _ = table.fit_if_empty(pod.requirements)
        return [node for node, is_fit in zip(table.nodes, fits, strict=True) if node and is_fit]

    def copies_on(self, node: Node, pod: Pod) -> int:
        """Return how many such pods would fit on an empty node, which need not exist."""
        return copies_on(node, pod, self._cache.node_table)

    def unusable_claim(self, pod: Pod) -> VolumeClaimUnusable | None:
        return self._cache.volume_index.unusable_claim(pod)

    def volume_node_affinity(self, pod: Pod) -> list[AnyOf]:
        """Return what the volumes that a pod already has require of its node."""
        return self._cache.volume_index.node_affinity_of(pod)

    # Services and node groups

    def service(self, key: str) -> ServiceStatus | None:
        service = self._cache.services.by_key.get(key)
        return ServiceStatus(self._framework, service) if service else None

    def node_groups(self) -> dict[str, reports.NodeGroupReport]:
        return {key: self.node_group(key) for key in self._cache.node_groups.by_key}

    def node_group(self, key: str) -> reports.NodeGroupReport:
        return node_groups.group_report(self._cycle(), self._cache.node_groups.by_key[key])

    @property
    def unidentified_nodes(self) -> Mapping[str, Iterable[str]]:
        """Return the new nodes that may have been ordered, with the groups that have yet to say."""
        return self._cache.node_groups.unidentified

    def autoscaler_hints(self) -> reports.AutoscalerHints:
        return do_not_disrupt.autoscaler_hints(self._cache)

    def _cycle(self) -> Cycle:
        return Cycle(self._framework, self._cache.synced_at)

    def _workload_of(self, pods: Sequence[Pod]) -> Workload:
        return Workload.of("", list(map(self.resolved, pods)), self._cache.synced_at)


def _report(workload: Workload) -> reports.WorkloadReport:
    return reports.WorkloadReport(
        name=workload.name,
        queue=workload.queue,
        priority=workload.priority,
        gang=workload.gang,
        waiting_since=workload.waiting_since,
        running=workload.running,
        waiting=workload.waiting,
        ready=workload.ready,
        missing=workload.missing,
        conflicting_sizes=workload.conflicting_sizes,
    )
