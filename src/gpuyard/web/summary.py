"""All of the dashboard but its map."""

from typing import Any

import msgspec

from gpuyard.kube.api.resources.gpu_pool import PoolObject
from gpuyard.kube.client.tasks import in_turns
from gpuyard.kube.executors.audit.audit import DecisionKind
from gpuyard.kube.informers import overview
from gpuyard.kube.informers.informers import Informers
from gpuyard.model.queues import own_queue
from gpuyard.model.statuses import QueueStatus
from gpuyard.web.loop import Loop
from gpuyard.web.viewer import HIDDEN, SEES_ALL, Viewer
from gpuyard.web.waiting import waiting_list

_GROUP_FIGURES = "name", "nodes", "arriving", "leaving", "hourlyCost"
_UNKNOWN = {"gpus": {"total": None, "inUse": None}} | dict.fromkeys(
    [
        *("asOf", "paused", "nodes", "stoppingGpus", "planned", "queues", "services", "pools"),
        *("decisions", "waiting", "waitingPods", "waitingOmitted"),
    ]
)
_OF_NODES = {
    *(DecisionKind.REPARTITION, DecisionKind.QUARANTINE, DecisionKind.ORDER, DecisionKind.RELEASE),
}


async def summary(loop: Loop, viewer: Viewer = SEES_ALL) -> dict[str, Any]:
    """Return what `/api/summary` serves, but for the time of the answer."""
    as_of = await loop.as_of()
    state = {
        "known": loop.is_known,
        "ready": loop.is_ready,
        "shadow": loop.informers.scope.is_read_only,
        "standby": loop.another_leads,
        "readsDcgm": loop.activity is not None,
        "namespaces": None if viewer.namespaces is None else sorted(viewer.namespaces),
    }
    return state | ({"asOf": as_of} | await _figures(loop, viewer) if loop.is_known else _UNKNOWN)


async def _figures(loop: Loop, viewer: Viewer) -> dict[str, Any]:
    informers, status = loop.informers, loop.informers.engine.status
    queues = (await overview.read_queues(status)).values()
    totals = overview.totals(status)  # In the queues' own turn, so that they add up to it.
    own = {
        queue
        for namespace in viewer.namespaces or ()
        for queue in status.queue_tree.listing(namespace) or [own_queue(namespace)]
    }
    return {
        "paused": overview.pauses_in_force(status),
        "nodes": totals.nodes,
        "gpus": totals.gpus,
        "stoppingGpus": totals.stopping_gpus,
        "planned": totals.planned,
        "queues": [_queue(informers, each, viewer, own) async for each in in_turns(queues)],
        "services": _services(loop, viewer),
        "pools": [_pool(each, viewer) for _, each in sorted(informers.pools.items())],
        "decisions": [_decision(each, viewer) async for each in in_turns(loop.decisions())],
        "waitingPods": sum(each.waiting_pods for each in queues if each.parent is None),
        **await waiting_list(informers, viewer),
    }


def _queue(
    informers: Informers, status: QueueStatus, viewer: Viewer, own: set[str]
) -> dict[str, Any]:
    if viewer.sees_all:
        return overview.queue_in_brief(informers, status)
    brief = overview.queue_in_brief(informers, overview.without_names(status))
    problems = brief["problems"] if status.queue in own else []
    return brief | {"name": viewer.queue(status.queue), "problems": problems}


def _services(loop: Loop, viewer: Viewer) -> list[dict[str, Any]]:
    reports = loop.scalers.reports()
    listed = [each for each in loop.scalers.advice() if viewer.sees(each["namespace"])]
    for brief in listed:
        key = "{namespace}/{name}".format(**brief)
        scaler = loop.informers.service(key).scaler
        seen = reports[key].latencies if key in reports else {}
        brief["maxReplicas"] = scaler.max_replicas
        brief["targets"] = [
            {"measure": measure, "percentile": scaler.slo.percentile}
            | {"targetSeconds": target, "seconds": seen.get(measure)}
            for measure, target in scaler.slo.targets.items()
        ]
    return listed


def _pool(pool: PoolObject, viewer: Viewer) -> dict[str, Any]:
    most = {each.name: each.max_nodes for each in pool.spec.groups}
    groups = [
        {key: each.get(key) for key in _GROUP_FIGURES} | {"maxNodes": most.get(each.get("name"))}
        for each in pool.status.get("groups", [])
    ]
    brief = overview.pool_in_brief(pool) | {"groups": groups}
    return brief if viewer.sees_all else brief | {"problems": []}  # They may name anybody's pods.


def _decision(decision: object, viewer: Viewer) -> object:
    """Return a decision with its message only if it is about a namespace of the viewer's."""
    if viewer.sees_all:
        return decision
    shown = msgspec.to_builtins(decision)
    if queue := shown.get("queue"):
        shown["queue"] = viewer.queue(queue)
    if shown["kind"] in _OF_NODES:
        return shown | {"message": ""}
    if viewer.sees(shown["object"].partition("/")[0]):
        return shown | {"message": viewer.text(shown["message"])}
    return shown | {"object": HIDDEN, "uid": None, "message": ""}
