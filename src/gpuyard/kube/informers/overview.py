"""The one view from which `gpuyard status`, the dashboard and the metrics take their figures.

The JSON of `gpuyard status` holds these fields as they are here.
"""

import asyncio
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.engine import ClusterStatus
from gpuyard.kube.api.resources.gpu_pool import PoolObject
from gpuyard.kube.api.resources.gpu_reservation import ReservationObject
from gpuyard.kube.api.resources.inference_scaler import ScalerObject
from gpuyard.kube.api.resources.queue_status import figures, gpus, problems
from gpuyard.kube.api.resources.statuses import failures_in
from gpuyard.kube.client.tasks import in_turns
from gpuyard.kube.informers.informers import Informers
from gpuyard.kube.translate.integrations.job_backoff import describe_backoff
from gpuyard.kube.translate.integrations.jobs import JobObject
from gpuyard.kube.translate.node_faults import devices_out_of_service, oddity_of
from gpuyard.model.layouts import Stage
from gpuyard.model.nodes import Node
from gpuyard.model.pause import Pause
from gpuyard.model.queues import GPUS, own_queue
from gpuyard.model.repartitioning import cooldown_ends
from gpuyard.model.reports import WorkloadReport
from gpuyard.model.statuses import QueueStatus

_UNSEEN = "gpuyard has not looked at it yet. Is `gpuyard run` running?"
_SERVICE_FIGURES = (
    "currentReplicas",
    "readyReplicas",
    "desiredReplicas",
    "spareReplicas",
    "requestsPerSecond",
    "latency",
    "capacity",
    "message",
)
# The queue's own status names what is in the way, which is other teams' business.
_WITHOUT_NAMES = {
    "BlockedByBudget": "A borrower's disruption budget keeps it from its guarantee.",
    "ProtectedWork": "Other queues' protected work is in its way.",
    "OtherScheduler": "Another scheduler's pods are in its way.",
    "GuaranteedWork": "Other queues' guaranteed work that cannot move is in its way.",
}


class Planned(Struct, rename="camel"):
    """What does not exist or run yet, and so is in no other figure."""

    ordered_nodes: int
    ordered_gpus: int | float
    nominated_gpus: int | float
    spare_gpus: int | float


class Totals(NamedTuple):
    """The figures of the whole cluster. Amounts of GPUs are in cards."""

    nodes: int
    gpus: dict[str, int | float]
    stopping_gpus: int | float
    planned: Planned


class PendingWorkload(Struct, rename="camel", gc=False):
    """A pending workload, with the reason that the controller wrote on its pods."""

    namespace: str
    name: str
    queue: str
    priority: int
    pods: int
    gpus: int | float
    waited_seconds: int
    reason: str
    message: str
    user: str = ""
    owner: str | None = None
    """The top owner of a single pod, as KIND/NAME."""


class DelayedJob(Struct):
    """A Job that lacks pods while its controller backs off."""

    namespace: str
    name: str
    message: str


class NodeProblem(Struct):
    """A problem with a node's GPUs. `state` is a word such as `Quarantined`."""

    name: str
    state: str
    message: str


class Overview(Struct, rename="camel"):
    """The whole of `gpuyard status`. Amounts of GPUs are in cards."""

    nodes: int
    gpus: dict[str, int | float]
    queues: list[dict[str, Any]]
    """The queues, each parent before its children."""
    services: list[dict[str, Any]]
    pools: list[dict[str, Any]]
    waiting: list[PendingWorkload]
    """The pending workloads, the one that has waited longest first."""
    delayed: list[DelayedJob]
    hardware: list[NodeProblem]
    paused: list[Pause]
    reservations: list[dict[str, Any]] = []
    """The advance reservations that have not ended."""
    stopping_gpus: int | float | None = None
    """The part of the GPUs in use whose pods are stopping."""
    planned: Planned | None = None
    """It is None unless the controller has answered."""


async def overview(informers: Informers, now: float, namespace: str | None = None) -> Overview:
    """Return all of it but `delayed`, or one namespace's work and the figures of its queues."""
    status = informers.engine.status
    queues, whole = list((await read_queues(status)).values()), totals(status)
    if namespace:
        own = status.queue_tree.listing(namespace) or [own_queue(namespace)]
        queues = [without_names(each) for each in queues if each.queue in own]
    scalers = (it for _, it in sorted(informers.scalers.items()))
    pools, nodes = ({}, {}) if namespace else (informers.pools, status.nodes)
    return Overview(
        nodes=whole.nodes,
        gpus=whole.gpus,
        stopping_gpus=whole.stopping_gpus,
        planned=whole.planned,
        queues=[queue_in_brief(informers, each) for each in queues],
        services=[
            service_in_brief(it) for it in scalers if namespace in (None, it.metadata.namespace)
        ],
        pools=[pool_in_brief(each) for _, each in sorted(pools.items())],
        waiting=await _waiting(informers, now, namespace),
        delayed=[],
        hardware=[
            problem
            async for name in in_turns(sorted(nodes))
            if name in nodes
            for problem in problems_of(informers, nodes[name], now)
        ],
        paused=pauses_in_force(status),
        reservations=reservations_in_brief(informers, is_tenant=bool(namespace)),
    )


async def _waiting(
    informers: Informers, now: float, namespace: str | None
) -> list[PendingWorkload]:
    status = informers.engine.status
    rows = [
        pending_workload_of(informers, workload, now)
        async for pods in in_turns(status.waiting_pods())
        if pods and not pods[0].is_virtual and namespace in (None, pods[0].namespace)
        if (workload := status.workload_of(pods[0].uid)) and workload.waiting
    ]
    return sorted(rows, key=attrgetter("waited_seconds"), reverse=True)


async def read_queues(status: ClusterStatus) -> dict[str, QueueStatus]:
    """Return `status.queues()`, and let the scheduler run while the waiting pods are counted."""
    for part in status.queues_in_parts():
        if part:
            return part
        await asyncio.sleep(0)
    return {}


def totals(status: ClusterStatus) -> Totals:
    found = status.totals()
    return Totals(
        nodes=found.nodes,
        gpus={"total": gpus(found.gpu), "inUse": gpus(found.used_gpu)},
        stopping_gpus=gpus(found.stopping_gpu),
        planned=Planned(
            ordered_nodes=found.ordered_nodes,
            ordered_gpus=gpus(found.ordered_gpu),
            nominated_gpus=gpus(found.nominated_gpu),
            spare_gpus=gpus(found.spare_gpu),
        ),
    )


def without_names(queue: QueueStatus) -> QueueStatus:
    """Return a queue's status as a tenant is told it."""
    blockers = (
        replace(each, message=_WITHOUT_NAMES.get(each.reason, each.message))
        for each in queue.blockers
    )
    return replace(queue, blockers=tuple(dict.fromkeys(blockers)))


def delayed_among(jobs: Iterable[JobObject]) -> list[DelayedJob]:
    messages = ((job.metadata, describe_backoff(job)) for job in jobs)
    return [DelayedJob(job.namespace, job.name, message) for job, message in messages if message]


def pauses_in_force(status: ClusterStatus) -> list[Pause]:
    return [pause for pause in Pause if pause in status.paused]


def problems_of(informers: Informers, node: Node, now: float) -> Iterator[NodeProblem]:
    if not node.managed:
        return
    if node.quarantine:
        yield NodeProblem(node.name, "Quarantined", f"It takes no GPU pods: {node.quarantine.why}.")
    elif not node.is_repartitioning and (
        faults := informers.engine.status.health(node.name).faults
    ):
        yield NodeProblem(node.name, "Faulty", f"It is in service though {faults[0].message}.")
    if (latest := node.repartition) and latest.is_under_way:
        yield NodeProblem(node.name, "Reshaping", f"It is being changed to {latest.layout}.")
    elif latest and latest.stage is Stage.FAILED and now < cooldown_ends(latest):
        yield NodeProblem(
            node.name, "ReshapeFailed", f"It could not be changed to {latest.layout}."
        )
    if out := devices_out_of_service(node):
        yield NodeProblem(node.name, "DevicesOutOfService", f"{out}.")
    if odd := oddity_of(node):
        yield NodeProblem(node.name, "UnknownHardware", odd)


def queue_in_brief(informers: Informers, status: QueueStatus) -> dict[str, Any]:
    declared = informers.queues.get(status.queue)
    return {
        "name": status.queue,
        "parent": status.parent,
        **figures(status),
        "stopping": gpus(status.stopping),
        "limit": gpus(status.limit[GPUS]) if GPUS in status.limit else None,
        "recentlyBorrowed": gpus(round(status.recent, -2)),
        "problems": [message for *_, message in problems(declared, status)] if declared else [],
    }


def service_in_brief(scaler: ScalerObject) -> dict[str, Any]:
    """Return a scaler's row, with the figures that the controller wrote in its status."""
    status = scaler.status
    return {
        "namespace": scaler.metadata.namespace,
        "name": scaler.metadata.name,
        "mode": scaler.spec.mode,
        **{key: status.get(key) for key in _SERVICE_FIGURES},
        "problems": list(failures_in(status).values()) if status else [_UNSEEN],
    }


def pool_in_brief(pool: PoolObject) -> dict[str, Any]:
    return {
        "name": pool.metadata.name,
        **{key: pool.status.get(key) for key in ("nodes", "arriving", "leaving", "hourlyCost")},
        "problems": list(failures_in(pool.status).values()) if pool.status else [_UNSEEN],
    }


def reservations_in_brief(informers: Informers, is_tenant: bool = False) -> list[dict[str, Any]]:
    """Return their rows. A tenant is not told their problems, which name other teams' work."""

    def row(given: ReservationObject) -> dict[str, Any]:
        problems = list(failures_in(given.status).values()) if given.status else [_UNSEEN]
        return {
            "name": given.metadata.name,
            "start": given.spec.start,
            **{key: given.status.get(key) for key in ("end", "phase", "gpus")},
            "queues": given.spec.queues,
            "problems": [] if is_tenant else problems,
        }

    rows = (row(each) for _, each in sorted(informers.reservations.items()))
    return [each for each in rows if each["phase"] != "Ended"]


def pending_workload_of(
    informers: Informers, workload: WorkloadReport, now: float
) -> PendingWorkload:
    """Return a pending workload's row, with the reason that the controller wrote on its pods."""
    pods = workload.waiting
    given = filter(None, (informers.pods.get(pod.uid) for pod in pods))
    conditions = (each.condition("PodScheduled") for each in given)
    condition = next(filter(None, conditions), None)
    owner = None if workload.gang else pods[0].top_owner
    return PendingWorkload(
        namespace=pods[0].namespace,
        name=workload.name,
        queue=workload.queue,
        priority=workload.priority,
        pods=len(pods),
        gpus=gpus(sum(pod.milli_gpu for pod in pods)),
        waited_seconds=max(0, round(now - workload.waiting_since)),
        reason=condition.reason if condition else "",
        message=condition.message if condition else _UNSEEN,
        user=pods[0].user,
        owner=f"{owner.kind}/{owner.name}" if owner else None,
    )
