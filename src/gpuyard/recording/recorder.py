"""Following a live cluster, and saving what is seen."""

import asyncio
import logging
import math
import time
from collections import Counter, deque
from functools import cache
from typing import NoReturn

from msgspec.structs import replace

from gpuyard.errors import InputError
from gpuyard.kube.api.objects import PodObject
from gpuyard.kube.informers.informers import Informers
from gpuyard.model.constraints import Peers
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Phase, Pod, PodRequirements
from gpuyard.model.reasons import Gated, Held, Invalid, NoQueue
from gpuyard.model.resources import PART
from gpuyard.recording.as_resources import request_as_resources
from gpuyard.recording.cluster_history import ClusterHistory
from gpuyard.recording.constraints import placement_of
from gpuyard.recording.folder import Entry, Folder, entries_of
from gpuyard.recording.job_history import JobHistory

log = logging.getLogger(__name__)

_SAVE_INTERVAL = 5.0
_REST_FACTOR = 10
"""It sleeps this many times as long as it worked, to bound its share of a core."""
_QUEUEING_GATES = "kueue.x-k8s.io/", "scheduling.volcano.sh/"
"""A pod behind one of these waits in another scheduler's queue, which a replay replaces."""


class Recorder:
    """Follows the informers, and saves the cluster's history to a folder."""

    def __init__(self, informers: Informers, folder: Folder) -> None:
        """Start from the present state. The informers must have synced."""
        self._informers, self._status, self._folder = informers, informers.engine.status, folder
        self._began = time.time()
        self._job_history, self._cluster = JobHistory(self._began), ClusterHistory()
        self._closed: list[Entry] = []
        self._pods: dict[str, Pod] = {}
        self._nodes: dict[str, Node] = {}
        """The nodes that are recorded, as last noted."""
        self._refused: set[str] = set()
        """The uids of the pods that are not recorded so far, for their keys or their queue."""
        self._others: dict[str, set[str]] = {"otherPods": set(), "scalers": set(), "pools": set()}
        """What has been seen and is not recorded, by kind."""
        self._evicted_from: dict[str, float] = {}
        """When work was first evicted from each node that is out of service."""
        self._has_outsiders = cache(self._find_outsiders)
        self._has_changed = True
        created = (pod.created for pod in self._status.pods.values() if _is_work(pod))
        self._origin = math.floor(min([self._began, *created]))
        self.jobs = 0
        self._sync(self._began)

    @property
    def nodes(self) -> int:
        return len(self._cluster.nodes.records)

    async def follow(self) -> NoReturn:
        changed, took = self._informers.listen(), deque([0.0], maxlen=5)
        while True:
            changed.clear()
            self._sync(now := time.time())
            took.append(time.time() - now)
            # One slow sync is no reason to blur the order of what comes next.
            await asyncio.sleep(_REST_FACTOR * min(took))
            await changed.wait()

    async def keep_saving(self) -> NoReturn:
        took = 0.0
        while True:
            await asyncio.sleep(max(_SAVE_INTERVAL, _REST_FACTOR * took))
            began = time.monotonic()
            try:
                if self._has_changed:
                    self.save()
            except InputError as error:
                log.warning("%s. The recording goes on, and will try again.", error)
            took = time.monotonic() - began

    def save(self) -> None:
        self._sync(now := time.time())
        for node in self._nodes.values():
            self._note_node(node, now)  # Its daemons may have changed.
        jobs, cluster = self._job_history, self._cluster
        keys = jobs.label_keys | cluster.label_keys
        self._closed += entries_of(jobs.close(now), self._origin, keys)
        entries = sorted([*self._closed, *entries_of(jobs.open.values(), self._origin, keys)])
        self._count_left_out()
        self._folder.save(cluster, entries, jobs.namespaces, self._origin, now)
        self.jobs, self._has_changed = sum(bool(each.jobs) for each in entries), False

    def _count_left_out(self) -> None:
        on_nodes = (pod for name in self._nodes for pod in self._status.pods_on(name))
        self._others["otherPods"].update(
            pod.uid
            for pod in on_nodes
            if not (pod.managed or pod.is_daemon) and (pod.request.cpu or pod.request.memory)
        )
        self._others["scalers"].update(self._informers.scalers)
        self._others["pools"].update(self._informers.pools)
        counts = {kind: len(seen) for kind, seen in self._others.items()}
        self._cluster.left_out = Counter(counts | {"invalidPods": len(self._refused)})

    def _sync(self, now: float) -> None:
        informers = self._informers
        # A deleted pod's last state is there only until the informers catch up.
        gone = [pod for uid, pod in self._status.pods.items() if uid not in informers.pods]
        informers.catch_up()
        informers.engine.sync(now)
        present = filter(None, map(self._status.pods.get, informers.pods))
        changed = [*gone, *(it for it in present if it is not self._pods.get(it.uid))]
        new = [it for it in changed if it.uid not in self._pods and _is_work(it)]
        self._has_outsiders.cache_clear()
        self._refused.update(it.uid for it in new if _is_refused(it))
        # Losses go first, so that each new pod finds the slot that it fills.
        for pod in (it for it in changed if it.uid in self._pods):
            self._note(pod, now)
        for pod in sorted((it for it in new if not _is_obstructed(it)), key=_arrival):
            self._note(pod, now)
        self._sync_nodes(now)
        cluster = self._cluster
        cluster.queues.note({name: it.spec for name, it in informers.queues.items()}, now)
        cluster.budgets.note({key: it.spec for key, it in informers.pdbs.items()}, now)
        reservations = informers.reservations.items()
        cluster.reservations.note({name: it.spec for name, it in reservations}, now)
        cluster.namespaces.note(self._status.namespaces, now)
        self._has_changed = True

    def _note(self, pod: Pod, now: float) -> None:
        given = self._informers.pods.get(pod.uid)
        disruption = given.condition("DisruptionTarget") if given else None
        is_evicted = disruption is not None and disruption.status == "True"
        node = self._status.nodes.get(pod.node) if pod.assignment else None
        placement, losses = None, set[str]()
        if given and (pod.uid not in self._pods or pod.is_waiting):
            placement, losses = placement_of(given, pod, self._has_outsiders)
        own = replace(pod, requirements=self._own_requirements(pod, node))
        if pod.uid in self._refused:  # No scheduler could have started it so far.
            self._refused.remove(pod.uid)
            self._job_history.note(own, now, is_evicted, True, placement)
        workload = self._job_history.note(own, now, is_evicted, _is_held(pod, given), placement)
        workload.losses |= losses
        if node and not node.is_in_service and pod.phase is not Phase.ACTIVE:
            if is_evicted:
                self._evicted_from.setdefault(node.name, now)
            elif given:
                self._evicted_from.pop(node.name, None)
        workload.is_elsewhere |= node is not None and not node.managed
        self._pods[pod.uid] = pod
        if given is None:
            del self._pods[pod.uid]
            self._job_history.remove(pod.uid, now)

    def _find_outsiders(self, peers: Peers) -> bool:
        """Return whether any of these peers is a pod that is not recorded."""
        others = (pod for pod in self._status.pods.values() if not _is_work(pod))
        chosen, labels = peers.namespace_selector, self._status.namespaces
        return any(
            pod.namespace in peers.namespaces
            or (chosen and chosen.matches(labels.get(pod.namespace, {})))
            for pod in others
            if peers.selector.matches(pod.labels)
        )

    def _own_requirements(self, pod: Pod, node: Node | None) -> PodRequirements:
        """Return the pod's requirements without its queue's, so a replay can change queues."""
        request, constraints = pod.requirements.request, pod.requirements.constraints
        if pod.has_claims:
            request = request_as_resources(pod, node)
        of_queue = self._status.queue_tree.node_affinity(pod.queue)
        # Other schedulers give a partition to any pod that asks for a GPU.
        part = node.hardware.partition(PART) if node and request.gpus else None
        if part and part.kind not in request.kinds:
            request = replace(request, kinds=(*request.kinds, part.kind))
        own = tuple(rule for rule in constraints.nodes if rule not in of_queue)
        return PodRequirements(request, replace(constraints, nodes=own))

    def _sync_nodes(self, now: float) -> None:
        before = self._nodes
        self._nodes = {it.name: it for it in self._status.nodes.values() if self._is_recorded(it)}
        for name in before.keys() - self._nodes.keys():
            self._cluster.nodes.remove(name, now)
        for name, node in self._nodes.items():
            if node is not before.get(name):
                self._note_node(node, now)
        for name, since in list(self._evicted_from.items()):
            if name not in self._nodes or self._nodes[name].is_in_service:
                del self._evicted_from[name]
            elif not self._has_work(name):
                self._cluster.nodes.records[name].drains.append(since)
                del self._evicted_from[name]

    def _note_node(self, node: Node, now: float) -> None:
        created = self._informers.nodes[node.name].metadata.creation_timestamp
        since = created.timestamp() if created and now == self._began else now
        daemons = (pod for pod in self._status.pods_on(node.name) if pod.is_daemon)
        self._cluster.nodes.note(node, daemons, since)

    def _is_recorded(self, node: Node) -> bool:
        """Return whether a node is in service or has work, or has been recorded since it was."""
        is_open = node.is_ready and not node.cordoned
        return node.managed and (node.name in self._nodes or is_open or self._has_work(node.name))

    def _has_work(self, node: str) -> bool:
        return any(map(_is_work, self._status.pods_on(node)))


def _is_work(pod: Pod) -> bool:
    return pod.managed and not pod.is_daemon


def _is_obstructed(pod: Pod) -> bool:
    """Return whether the pod's gang is unknown, or it could start nowhere."""
    return pod.obstacle is not None and not isinstance(pod.obstacle, Gated | Held)


def _is_refused(pod: Pod) -> bool:
    return isinstance(pod.obstacle, Invalid | NoQueue)


def _is_held(pod: Pod, given: PodObject | None) -> bool:
    gates = given.spec.scheduling_gates if given else []
    is_gated = any(not gate.name.startswith(_QUEUEING_GATES) for gate in gates)
    return is_gated or isinstance(pod.obstacle, Held)


def _arrival(pod: Pod) -> tuple[float, float]:
    """Return a sort key. Lists come sorted by name, so start times break ties of creation."""
    return pod.created, pod.started or math.inf
