"""The faulty GPUs and the coming reservations of the dashboard's first screen."""

import time
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from gpuyard.kube.client.tasks import in_turns
from gpuyard.kube.informers.informers import Informers
from gpuyard.kube.informers.overview import NodeProblem, problems_of, reservations_in_brief
from gpuyard.model.nodes import Node
from gpuyard.web.loop import Loop
from gpuyard.web.viewer import Viewer

_MOST_LISTED = 100


async def attention(loop: Loop, viewer: Viewer) -> dict[str, Any]:
    """Return what `/api/attention` serves. The summary has the queues' and pools' problems."""
    if not loop.is_known:
        return {"known": False}
    informers, now, hardware = loop.informers, time.time(), list[NodeProblem]()
    nodes = informers.engine.status.nodes
    async for name in in_turns(nodes):
        if node := nodes.get(name):
            hardware += _problems_of(informers, node, now)
    # The newest fault is the one that still runs work, so it must not be the one that is cut.
    hardware.sort(key=lambda it: (it.state != "Faulty", it.name))
    reservations = reservations_in_brief(informers, is_tenant=not viewer.sees_all)
    return {
        "known": True,
        "asOf": now,
        "hardware": [
            NodeProblem(it.name, it.state, viewer.text(it.message))
            for it in hardware[:_MOST_LISTED]
        ],
        "hardwareOmitted": max(0, len(hardware) - _MOST_LISTED),
        "reservations": [
            it | {"queues": list(map(viewer.queue, it["queues"]))}
            for it in reservations[:_MOST_LISTED]
        ],
        "reservationsOmitted": max(0, len(reservations) - _MOST_LISTED),
    }


def _problems_of(informers: Informers, node: Node, now: float) -> Iterator[NodeProblem]:
    if node.managed and node.cards and not node.is_ready:
        yield NodeProblem(node.name, "NotReady", "Its kubelet is not ready, or not heard from.")
    if node.managed:  # The node may not be marked yet, and the map shows it as quarantined.
        node = replace(node, quarantine=informers.engine.status.health(node.name).quarantine)
    yield from (it for it in problems_of(informers, node, now) if it.state != "Reshaping")
