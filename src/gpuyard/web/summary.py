"""All of the dashboard but its map."""

import time
from typing import Any

import msgspec

from gpuyard.kube.api.resources.gpu_pool import PoolObject
from gpuyard.kube.informers import overview
from gpuyard.kube.informers.informers import Informers
from gpuyard.web.loop import Loop
from gpuyard.web.response_cache import in_turns
from gpuyard.web.viewer import SEES_ALL, Viewer

_WORKLOADS_LISTED = 100
_GROUP_FIGURES = "name", "nodes", "arriving", "leaving", "hourlyCost"
_UNKNOWN = {"gpus": {"total": None, "inUse": None}} | dict.fromkeys(
    [
        *("asOf", "paused", "nodes", "queues", "services", "pools", "decisions"),
        *("waiting", "waitingPods", "waitingOmitted"),
    ]
)


async def summary(loop: Loop, viewer: Viewer = SEES_ALL) -> dict[str, Any]:
    """Return what `/api/summary` serves, but for the time of the answer."""
    as_of = await loop.as_of()
    state = {
        "known": loop.is_known,
        "ready": loop.is_ready,
        "shadow": loop.informers.scope.is_read_only,
        "standby": loop.another_leads,
        "readsDcgm": loop.activity is not None,
    }
    return state | ({"asOf": as_of} | await _figures(loop) if loop.is_known else _UNKNOWN)


async def _figures(loop: Loop) -> dict[str, Any]:
    informers, status = loop.informers, loop.informers.engine.status
    queues = status.queues().values()
    return {
        "paused": overview.pauses_in_force(status),
        "nodes": status.managed_nodes,
        "gpus": overview.gpu_counts(status),
        "queues": [overview.queue_in_brief(informers, each) async for each in in_turns(queues)],
        "services": _services(loop),
        "pools": [_pool(each) for _, each in sorted(informers.pools.items())],
        "decisions": loop.decisions(),
        **await _waiting(informers),
    }


def _services(loop: Loop) -> list[dict[str, Any]]:
    reports, listed = loop.scalers.reports(), loop.scalers.advice()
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


def _pool(pool: PoolObject) -> dict[str, Any]:
    most = {each.name: each.max_nodes for each in pool.spec.groups}
    groups = [
        {key: each.get(key) for key in _GROUP_FIGURES} | {"maxNodes": most.get(each.get("name"))}
        for each in pool.status.get("groups", [])
    ]
    return overview.pool_in_brief(pool) | {"groups": groups}


async def _waiting(informers: Informers) -> dict[str, Any]:
    """List the pending workloads. Those of a queue with the same message are one entry.

    A sweep would otherwise hide all the rest.
    """
    now, pods, omitted = time.time(), 0, 0
    alike: dict[tuple[str, str], dict[str, Any]] = {}
    waiting = informers.engine.status.waiting()
    async for workload in in_turns(sorted(waiting, key=lambda it: it.waiting[0].created)):
        if not workload.waiting or workload.waiting[0].is_virtual:
            continue
        pending = overview.pending_workload_of(informers, workload, now)
        pods += pending.pods
        if first := alike.get(key := (pending.queue, pending.message)):
            first["moreLikeIt"] += 1
        elif len(alike) < _WORKLOADS_LISTED:
            alike[key] = msgspec.to_builtins(pending) | {"moreLikeIt": 0}
        else:
            omitted += 1
    return {"waitingPods": pods, "waiting": list(alike.values()), "waitingOmitted": omitted}
