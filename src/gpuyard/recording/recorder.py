"""Following a live cluster, and saving what is seen."""

import asyncio
import logging
import math
import time
from collections import deque
from typing import NoReturn

from msgspec.structs import replace

from gpuyard.errors import InputError
from gpuyard.kube.api.resources.gpu_queue import QueueSpec
from gpuyard.kube.informers.informers import Informers
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod, PodRequirements
from gpuyard.model.reasons import Gated
from gpuyard.model.resources import PART
from gpuyard.recording.as_resources import request_as_resources
from gpuyard.recording.folder import Entry, Folder, entries_of
from gpuyard.recording.job_history import JobHistory
from gpuyard.recording.node_history import NodeHistory

log = logging.getLogger(__name__)

_SAVE_INTERVAL = 5.0
_REST_FACTOR = 10
"""It sleeps this many times as long as it worked, to bound its share of a core."""


class Recorder:
    """Follows the informers, and saves the cluster's history to a folder."""

    def __init__(self, informers: Informers, folder: Folder) -> None:
        """Start from the present state. The informers must have synced."""
        self._informers, self._status, self._folder = informers, informers.engine.status, folder
        self._began = time.time()
        self._job_history, self._node_history = JobHistory(self._began), NodeHistory()
        self._queues: dict[str, QueueSpec] = {}
        self._closed: list[Entry] = []
        self._pods: dict[str, Pod] = {}
        self._nodes: dict[str, Node] = {}
        """The nodes in service, as last noted."""
        self._has_changed = True
        created = (pod.created for pod in self._status.pods.values() if _is_work(pod))
        self._origin = math.floor(min([self._began, *created]))
        self.jobs = 0
        self._sync(self._began)

    @property
    def nodes(self) -> int:
        return len(self._node_history.records)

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
        self._closed += entries_of(self._job_history.close(now), self._origin)
        entries = sorted(
            [*self._closed, *entries_of(self._job_history.open.values(), self._origin)]
        )
        self._folder.save(
            self._node_history.records.values(), entries, self._queues, self._origin, now
        )
        self.jobs, self._has_changed = len(entries), False

    def _sync(self, now: float) -> None:
        informers = self._informers
        # A deleted pod's last state is there only until the informers catch up.
        gone = [pod for uid, pod in self._status.pods.items() if uid not in informers.pods]
        informers.catch_up()
        informers.engine.sync(now)
        present = filter(None, map(self._status.pods.get, informers.pods))
        changed = [*gone, *(it for it in present if it is not self._pods.get(it.uid))]
        new = [it for it in changed if it.uid not in self._pods and _is_work(it)]
        # Losses go first, so that each new pod finds the slot that it fills.
        for pod in (it for it in changed if it.uid in self._pods):
            self._note(pod, now)
        for pod in sorted((it for it in new if not _is_obstructed(it)), key=_arrival):
            self._note(pod, now)
        self._sync_nodes(now)
        self._queues |= {name: queue.spec for name, queue in informers.queues.items()}
        self._has_changed = True

    def _note(self, pod: Pod, now: float) -> None:
        given = self._informers.pods.get(pod.uid)
        disruption = given.condition("DisruptionTarget") if given else None
        is_evicted = disruption is not None and disruption.status == "True"
        node = self._status.nodes.get(pod.node) if pod.assignment else None
        workload = self._job_history.note(
            replace(pod, requirements=self._own_requirements(pod, node)), now, is_evicted
        )
        workload.is_elsewhere |= node is not None and not node.managed
        self._pods[pod.uid] = pod
        if given is None:
            del self._pods[pod.uid]
            self._job_history.remove(pod.uid, now)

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
        self._nodes = {it.name: it for it in self._status.nodes.values() if self._is_in_service(it)}
        for name in before.keys() - self._nodes.keys():
            self._node_history.remove(name, now)
        for name, node in self._nodes.items():
            if node is not before.get(name):
                self._note_node(node, now)

    def _note_node(self, node: Node, now: float) -> None:
        created = self._informers.nodes[node.name].metadata.creation_timestamp
        since = created.timestamp() if created and now == self._began else now
        daemons = (pod for pod in self._status.pods_on(node.name) if pod.is_daemon)
        self._node_history.note(node, daemons, since)

    def _is_in_service(self, node: Node) -> bool:
        """Return whether a node is in service. One being drained is until it is empty."""
        is_open = node.is_ready and not node.cordoned
        return node.managed and (is_open or any(map(_is_work, self._status.pods_on(node.name))))


def _is_work(pod: Pod) -> bool:
    return pod.managed and not pod.is_daemon


def _is_obstructed(pod: Pod) -> bool:
    """Return whether the pod's gang is unknown, or it could start nowhere.

    A gated pod is not obstructed: it waits in another system's queue.
    """
    return pod.obstacle is not None and not isinstance(pod.obstacle, Gated)


def _arrival(pod: Pod) -> tuple[float, float]:
    """Return a sort key. Lists come sorted by name, so start times break ties of creation."""
    return pod.created, pod.started or math.inf
