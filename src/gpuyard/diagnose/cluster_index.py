"""A snapshot, with the indexes by which causes are looked for."""

import shlex
from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

from gpuyard.diagnose import kinds
from gpuyard.diagnose.gpu_use import Gpu, gpus_in
from gpuyard.diagnose.kinds import Kind
from gpuyard.diagnose.objects import Container, Event, Pod
from gpuyard.diagnose.snapshot import LAST_LINES, Snapshot
from gpuyard.kube.api import dra
from gpuyard.kube.api.foreign_keys import has_gpus, is_gpu_pod
from gpuyard.kube.api.keys import PREFIX
from gpuyard.kube.api.objects import Metadata, NodeObject, Object
from gpuyard.kube.api.resources.gpu_queue import QueueObject, to_queue
from gpuyard.kube.translate import cards
from gpuyard.kube.translate.devices.catalog import DeviceCatalog
from gpuyard.kube.translate.integrations.owner_kinds import MOST_OWNERS
from gpuyard.kube.translate.nodes import to_node
from gpuyard.model.nodes import Node
from gpuyard.model.queue_tree import QueueTree
from gpuyard.model.resources import GpuKind
from gpuyard.model.selectors import Selector
from gpuyard.model.updates import Update


class Owner(NamedTuple):
    """A pod, or an object that owns pods."""

    kind: Kind
    metadata: Metadata
    is_read: bool = True
    """False for one that is known only from a reference to it."""

    @property
    def title(self) -> str:
        return f"{self.kind.name}/{self.metadata.key}"

    @property
    def for_kubectl(self) -> str:
        """Return the arguments that name it to kubectl, quoted for a shell."""
        about = self.metadata
        return shlex.join(["-n", about.namespace, f"{self.kind.name.lower()}/{about.name}"])


class ClusterIndex:
    """A snapshot's objects, logs and GPUs, indexed by pod, owner and node."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self.now = snapshot, snapshot.now
        self.pods = snapshot.all(kinds.POD, Pod)
        self.node_objects = snapshot.all(kinds.NODE, NodeObject)
        self.device_updates: list[Update] = []
        """What an engine must be told of `devices`, once that has been read."""
        self._pods_by_owner: dict[str, dict[str, list[Pod]]] = {}

    @cached_property
    def nodes(self) -> dict[str, Node]:
        return {
            name: to_node(each, Selector(), {}, [], self.devices.pools_on(name))
            for name, each in self.node_objects.items()
        }

    @cached_property
    def devices(self) -> DeviceCatalog:
        catalog, read = DeviceCatalog(), self.snapshot.all
        for each in read(kinds.RESOURCE_SLICE, dra.WithSpec).values():
            catalog.note_slice(None, each)
        for each in read(kinds.DEVICE_CLASS, dra.WithSpec).values():
            catalog.note_class(None, each)
        for claim in read(kinds.RESOURCE_CLAIM, dra.ClaimObject).values():
            catalog.note_claim(None, claim)
        for rule in read(kinds.TAINT_RULE, dra.TaintRuleObject).values():
            catalog.note_rule(None, rule)
        self.device_updates += catalog.changes()
        return catalog

    @cached_property
    def residents(self) -> dict[str, list[Pod]]:
        """Return the pods that occupy each node, by the node's name."""
        found = defaultdict(list)
        for pod in self.pods.values():
            if pod.occupies_node:
                found[pod.spec.node_name].append(pod)
        return found

    @cached_property
    def nominees(self) -> dict[str, list[Pod]]:
        """Return the waiting pods that are nominated to each node, by the node's name."""
        found = defaultdict(list)
        for pod in self.pods.values():
            if pod.is_waiting and pod.status.nominated_node_name:
                found[pod.status.nominated_node_name].append(pod)
        return found

    @property
    def sees_all_capacity(self) -> bool:
        """Return whether the nodes and all that runs on them were read."""
        return bool(self.nodes) and self.snapshot.has_all_pods

    def owners_of(self, about: Metadata) -> list[Owner]:
        """Return an object's chain of controllers, the nearest first."""
        owners: list[Owner] = []
        while (reference := about.controller) and len(owners) < MOST_OWNERS:
            kind = Kind(reference.api_version.rpartition("/")[0], reference.kind)
            if not reference.api_version:
                kind = next((it for it in kinds.OWNERS if it.name == kind.name), kind)
            named = Metadata(name=reference.name, namespace=about.namespace, uid=reference.uid)
            stored = self.pods if kind == kinds.POD else self.snapshot.all(kind, Object)
            found = stored.get(named.key)
            owners.append(Owner(kind, about := found.metadata if found else named, bool(found)))
        return owners

    def top_of(self, pod: Pod) -> Owner:
        """Return the pod's topmost owner, which is what a person would edit."""
        owners = self.owners_of(pod.metadata)
        return owners[-1] if owners else Owner(kinds.POD, pod.metadata)

    def team_of(self, pod: Pod) -> str:
        """Return the pod's queue, or its namespace if it is in no queue."""
        named = (pod.metadata.annotations | pod.metadata.labels).get(f"{PREFIX}queue")
        return self.queues.queue_of(pod.metadata.namespace, named)[0] or pod.metadata.namespace

    @cached_property
    def queues(self) -> QueueTree:
        stored = self.snapshot.all(kinds.QUEUE, QueueObject)
        return QueueTree(to_queue(name, each.spec, []) for name, each in stored.items())

    def pods_of(self, owner: Owner) -> list[Pod]:
        return self._by_owner(owner.metadata.namespace).get(owner.title, [])

    def events_of(self, kind: str, about: Metadata, *reasons: str) -> list[Event]:
        """Return an object's Events with these reasons, or else all, the newest first.

        Events of an earlier object of the same name are left out.
        """
        own = self._events.get((kind, about.key), ())
        found = [each for each in own if not reasons or each.reason in reasons]
        is_uid_made_up = not about.uid or "/" in about.uid
        # The kubelet gives its node's name for the uid.
        return [it for it in found if is_uid_made_up or it.about.uid in ("", about.uid, about.name)]

    def event_messages(self, kind: str, about: Metadata, *reasons: str) -> list[str]:
        return [each.text for each in self.events_of(kind, about, *reasons)]

    def log_of(self, pod: Pod, container: str | None = None) -> str:
        return "\n".join(self._logs_of(pod, container))

    def last_lines_of(self, pod: Pod, container: str | None = None) -> str:
        """Return the end of a pod's logs. Errors further up are ones that it survived."""
        own = self._logs_of(pod, container)
        return "\n".join(line for it in own for line in it.rstrip().split("\n")[-LAST_LINES:])

    def age_of(self, pod: Pod) -> float:
        """Return the seconds since the pod started, or since it was created if it has not."""
        return self.now - (pod.started or 0.0)

    @cached_property
    def gpus(self) -> list[Gpu]:
        return gpus_in(self.snapshot.samples)

    def gpus_of(self, pod: Pod) -> list[Gpu]:
        """Return the pod's GPUs, as DCGM shows them.

        A card that gpuyard shares is found by its UUID, since DCGM names the reservation pod.
        """
        shared = self._gpus_by.get(cards.uuid_given(pod.metadata.annotations), [])
        return self._gpus_by.get(pod.metadata.key) or shared

    def gpus_on(self, node: str) -> list[Gpu]:
        return self._gpus_by.get(f"node {node}", [])

    def shares_a_card(self, pod: Pod) -> bool:
        if cards.GPU_UUID in pod.metadata.annotations:
            return cards.uuid_given(pod.metadata.annotations).startswith("GPU-")
        if pod.spec.resource_claims:
            return False
        node = self.nodes.get(pod.spec.node_name)
        is_shared = node and any(it.kind is GpuKind.SHARED for it in node.hardware.partitions)
        return bool(is_shared) or (is_gpu_pod(pod) and not gpu_containers(pod))

    def neighbours_of(self, pod: Pod) -> tuple[list[Pod], bool]:
        """Return the pods that share its card, and False if they may only share its node."""
        if not self.shares_a_card(pod):
            return [], True
        others = [it for it in self.residents[pod.spec.node_name] if it is not pod]
        others = [
            each for each in others if is_gpu_pod(each) and not cards.is_reservation_pod(each)
        ]
        if card := _card_of(pod):
            return [each for each in others if _card_of(each) == card], True
        holders = {key for gpu in self.gpus_of(pod) for key in gpu.holders}
        if len(holders) > 1 or (holders and all(map(self.gpus_of, others))):
            return [each for each in others if each.metadata.key in holders], True
        node = self.nodes.get(pod.spec.node_name)
        return others, node is not None and node.cards == 1

    @cached_property
    def _events(self) -> dict[tuple[str, str], list[Event]]:
        found = defaultdict(list)
        events = self.snapshot.all(kinds.EVENT, Event).values()
        for event in sorted(events, key=lambda it: it.last_seen)[::-1]:
            about = event.about
            namespace = "" if about.kind == "Node" else about.namespace or event.metadata.namespace
            found[about.kind, Metadata(name=about.name, namespace=namespace).key].append(event)
        return found

    @cached_property
    def _gpus_by(self) -> dict[str, list[Gpu]]:
        """Index the GPUs by holder, UUID and node. A sample's host may be the exporter's pod."""
        found = defaultdict(list)
        node_of = {it.metadata.name: it.spec.node_name for it in self.pods.values() if self.gpus}
        for gpu in self.gpus:
            holders = (self.pods[key].spec.node_name for key in gpu.holders if key in self.pods)
            named = [it for it in gpu.hosts if it in self.node_objects]
            node = next(filter(None, (*named, *holders, *map(node_of.get, sorted(gpu.hosts)))), "")
            for key in *gpu.holders, gpu.name, f"node {node}":
                found[key].append(gpu)
        return found

    def _logs_of(self, pod: Pod, container: str | None) -> list[str]:
        logs = self.snapshot.logs.get(pod.metadata.key, ())
        return [it.text for it in logs if not container or it.container in (None, container)]

    def _by_owner(self, namespace: str) -> dict[str, list[Pod]]:
        if namespace not in self._pods_by_owner:
            family = self._pods_by_owner[namespace] = defaultdict(list)
            for pod in self._namespaces.get(namespace, ()):
                for title in pod.title, *(each.title for each in self.owners_of(pod.metadata)):
                    family[title].append(pod)
        return self._pods_by_owner[namespace]

    @cached_property
    def _namespaces(self) -> dict[str, list[Pod]]:
        found = defaultdict(list)
        for pod in self.pods.values():
            found[pod.metadata.namespace].append(pod)
        return found


def gpu_containers(pod: Pod) -> list[Container]:
    return [
        each for each in pod.containers if has_gpus(each.resources.limits | each.resources.requests)
    ]


def _card_of(pod: Pod) -> str | None:
    about = pod.metadata
    return cards.uuid_given(about.annotations) or about.labels.get("runai-gpu-group")
