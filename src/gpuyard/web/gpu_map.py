"""The dashboard's map: every GPU in few bytes, and one node in full."""

import math
import time
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.engine import ClusterStatus
from gpuyard.kube.client.tasks import in_turns
from gpuyard.kube.executors.audit.audit import REGION
from gpuyard.kube.informers.overview import problems_of
from gpuyard.model.health import LONGEST_SILENCE
from gpuyard.model.nodes import ZONE, Node
from gpuyard.model.pods import Phase, Pod
from gpuyard.model.resources import CARD
from gpuyard.web.cards import Card, CardMode, cards_of
from gpuyard.web.loop import Loop
from gpuyard.web.viewer import HIDDEN, SEES_ALL, Viewer

_PHASES = {
    Phase.ACTIVE: "running",
    Phase.TERMINATING: "stopping",
    Phase.NOMINATED: "kept",
    Phase.RESERVED: "kept",
}


# Thousands are made at a time. Were they tracked, they would bring on a full garbage collection.
class _PartLook(Struct, frozen=True, gc=False):
    share: float
    queue: str | None = None
    phase: str = "free"
    use: int | None = None


class _Look(Struct, frozen=True, gc=False):
    cut: CardMode
    parts: tuple[_PartLook, ...]


class _Row(Struct, array_like=True, gc=False):
    name: str
    model: str | None
    state: str
    cards: tuple[int, ...]


async def gpu_map(loop: Loop, viewer: Viewer = SEES_ALL) -> dict[str, Any]:
    """Return the map. Most cards look alike, so each look is listed once and known by its index."""
    status, rows = loop.informers.engine.status, []
    looks: dict[_Look, int] = {}
    async for name in in_turns(sorted(status.nodes) if loop.is_known else ()):
        if not ((node := status.nodes.get(name)) and node.managed):
            continue
        uses, places = _uses_on(loop, name), list[int]()
        for card, alike in groupby(cards_of(node, status.pods_on(name))):
            places += [looks.setdefault(_look(card, uses), len(looks))] * len(list(alike))
        if places:
            rows.append(_Row(name, node.gpu_model, _state_of(status, node), tuple(places)))
    cards = [_seen_by(viewer, look) async for look in in_turns(looks)]
    return {"known": loop.is_known, "cards": cards, "nodes": rows}


def node_in_full(loop: Loop, name: str, viewer: Viewer) -> dict[str, Any] | None:
    """Return a node's cards and their pods, or None if gpuyard manages no such node."""
    status, uses = loop.informers.engine.status, _uses_on(loop, name)
    if (node := status.nodes.get(name)) is None or not node.managed:
        return None
    node = replace(node, quarantine=status.health(name).quarantine)  # It may not be marked yet.

    def in_full(card: Card) -> dict[str, Any]:
        parts = [
            {"share": milli_gpu / CARD, "slice": label or None} | _user_of(pod, uses, viewer)
            for milli_gpu, pod, label in card.parts
        ]
        return {"cut": card.mode, "parts": parts}

    return {
        "name": name,
        "model": node.gpu_model,
        "region": node.label(REGION),
        "zone": node.label(ZONE),
        "state": _state_of(status, node),
        "problems": [
            viewer.text(each.message) for each in problems_of(loop.informers, node, time.time())
        ],
        "cards": [in_full(card) for card in cards_of(node, status.pods_on(name))],
    }


def _user_of(pod: Pod | None, uses: Mapping[str, float], viewer: Viewer) -> dict[str, Any]:
    if pod is None:
        return {"pod": None, "queue": None, "phase": "free", "use": None}
    return {
        "pod": f"{pod.namespace}/{pod.name}" if viewer.sees(pod.namespace) else HIDDEN,
        "queue": viewer.queue(pod.leaf_queue),
        "phase": _PHASES[pod.phase],
        "use": round(100 * uses[pod.uid]) if pod.uid in uses else None,
    }


def _look(card: Card, uses: Mapping[str, float]) -> _Look:
    parts = (
        _PartLook(milli_gpu / CARD, pod.leaf_queue, _PHASES[pod.phase], _quarter(uses.get(pod.uid)))
        if pod
        else _PartLook(milli_gpu / CARD)
        for milli_gpu, pod, _ in card.parts
    )
    return _Look(card.mode, tuple(parts))


def _seen_by(viewer: Viewer, look: _Look) -> _Look:
    parts = (replace(it, queue=it.queue and viewer.queue(it.queue)) for it in look.parts)
    return look if viewer.sees_all else _Look(look.cut, tuple(parts))


def _quarter(use: float | None) -> int | None:
    """Return a use as a percentage, rounded up to a quarter so that only idle is 0."""
    return None if use is None else 25 * min(math.ceil(round(100 * use) / 25), 4)


def _uses_on(loop: Loop, node: str) -> Mapping[str, float]:
    seen = (loop.activity or {}).get(node)
    return seen.by_uid if seen and time.time() - seen.at <= LONGEST_SILENCE else {}


def _state_of(status: ClusterStatus, node: Node) -> str:
    health = status.health(node.name)
    if health.quarantine:
        return "quarantined"
    if not node.is_ready:
        return "notReady"
    if node.is_repartitioning:
        return "reshaping"
    if health.faults:
        return "faulty"
    return "cordoned" if node.cordoned else "healthy"
