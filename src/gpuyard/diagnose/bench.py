"""The engine's picture of a snapshot, on which a change is tried to see if a pod would start."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from gpuyard.diagnose import kinds, objects
from gpuyard.diagnose.case import Case
from gpuyard.diagnose.findings import Cause
from gpuyard.diagnose.kinds import Kind
from gpuyard.engine.cluster import Cluster
from gpuyard.engine.placing.placement import place
from gpuyard.engine.placing.trial import Trial
from gpuyard.engine.sharing.queues import QueueTree
from gpuyard.kube.declarations.catalogue import Shelf
from gpuyard.kube.declarations.context import Context
from gpuyard.kube.declarations.owners import source_of, type_of
from gpuyard.kube.declarations.words import names_a_gang
from gpuyard.kube.hardware import cards
from gpuyard.kube.keys import Source
from gpuyard.kube.objects import Object
from gpuyard.kube.reading import volumes
from gpuyard.kube.reading.amounts import default_requests
from gpuyard.kube.reading.translate import to_pod
from gpuyard.kube.remit import Remit
from gpuyard.kube.resources.gpu_pool import PoolObject, to_pool
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod, Seat, Shape
from gpuyard.model.pools import group_key
from gpuyard.model.resources import Kind as GpuKind
from gpuyard.model.resources import Request
from gpuyard.model.rules import Rules
from gpuyard.model.units import some

Seated = Sequence[Pod]


class Change(NamedTuple):
    """Something that could be otherwise, and the cause that it would show."""

    cause: Callable[[Seated], Cause]
    """Given the pods as they would then be seated."""
    edit: Callable[[Pod], Pod] = lambda pod: pod
    nodes: Sequence[Node] = ()
    without: Sequence[str] = ()
    """The uids of pods that would be gone."""


class Bench:
    def __init__(self, case: Case, remit: Remit, is_ours: bool) -> None:
        """Another scheduler knows nothing of our queues, pools and quarantines."""
        self.case, self.is_ours, self._remit = case, is_ours, remit
        self.cluster = cluster = Cluster()
        cluster.set_queues(case.queues.queues.values() if is_ours else ())
        for name, namespace in case.snapshot.all(kinds.NAMESPACE, Object).items():
            cluster.set_namespace(name, namespace.metadata.labels)
        self.nodes = dict(self._nodes())
        for name, node in self.nodes.items():
            cluster.put_node(node)
            if cluster.room.fleet.node(name) != node:  # The engine has not asked its pool.
                cluster.room.set_node(name, node)
        self._add_claims()
        self._shapes: dict[bytes, Shape] = {}
        for given in case.pods.values():
            if given.holds_room and not cards.is_holder(given):
                has_claims = any(it.persistent_volume_claim for it in given.spec.volumes)
                is_plain = not (remit.covers(given) or given.spec.affinity or has_claims)
                cluster.put_pod(self._tenant(given) if is_plain else self.read(given), case.now)
        cluster.catch_up()

    def read(self, given: objects.Pod) -> Pod:
        default_requests(given.spec)
        tree = self.cluster.room.accounts.tree
        if self._remit.covers(given):
            return to_pod(given, self._owners(given), tree, Context(self._remit, self._look_up))
        if given.spec.node_name:
            return to_pod(given, [], tree, Context(self._remit))
        return self._as_its_scheduler_sees(given)

    def gang_member(self, given: objects.Pod) -> Pod:
        """A pod that has a node, with its gang even if it is another scheduler's."""
        if not self._remit.covers(given):
            return self._as_its_scheduler_sees(given)
        return self.cluster.pods.get(given.metadata.uid) or self.read(given)

    def seats(self, pods: Sequence[Pod], changes: Sequence[Change] = ()) -> list[Pod]:
        """Where the pods would start after these changes. Empty if they still would not."""
        for change in changes:
            pods = list(map(change.edit, pods))
        gone = {uid: self.cluster.pods[uid] for each in changes for uid in each.without}
        with (
            self._with_nodes(node for each in changes for node in each.nodes),
            Trial(self.cluster.room, self.case.now, gone.values()) as trial,
        ):
            return trial.seated if place(trial, list(map(self.cluster.sized, pods))) else []

    @contextmanager
    def _with_nodes(self, changed: Iterable[Node]) -> Iterator[None]:
        nodes = {node.name: node for node in changed}
        for name, node in nodes.items():
            self.cluster.room.set_node(name, node)
        try:
            yield
        finally:
            for name in nodes:
                self.cluster.room.set_node(name, self.nodes[name])

    def _tenant(self, given: objects.Pod) -> Pod:
        """Most pods only take room, and most of them the same as others."""
        about, spec = given.metadata, given.spec
        needs = [(it.resources, it.ports, it.restart_policy) for it in given.containers]
        key = msgspec.json.encode((needs, spec.overhead, spec.resources, spec.host_network))
        if key not in self._shapes:
            whole = self.read(given).shape
            self._shapes[key] = Shape(whole.request, Rules(locks=whole.rules.locks))
        return Pod(
            uid=about.uid,
            name=about.name,
            namespace=about.namespace,
            shape=self._shapes[key],
            created=0.0,
            labels=about.labels,
            managed=False,
            queue=self.case.queues.queue_of(about.namespace, None)[0] if self.is_ours else None,
            seat=Seat(spec.node_name),
        )

    def _as_its_scheduler_sees(self, given: objects.Pod) -> Pod:
        """To it a GPU is whatever a node calls one, and only a PodGroup makes a gang."""
        is_grouped = names_a_gang(given) and given.spec.scheduler_name != "default-scheduler"
        context = Context(Remit(is_onlooker=is_grouped), self._look_up)
        pod = to_pod(given, [], QueueTree(), context)
        request, together = pod.shape.request, pod.shape.rules.together
        if request.gpus and self.cluster.room.fleet.has_slices:
            request = replace(request, kinds=tuple(GpuKind))
        rules = replace(pod.shape.rules, together=replace(together, mixes_models=True))
        return replace(pod, shape=Shape(request, rules))

    def _nodes(self) -> Iterator[tuple[str, Node]]:
        rented = dict(self._pool_members()) if self.is_ours else {}
        for name, node in self.case.nodes.items():
            if not self.is_ours:
                node = replace(node, quarantine=None, reshaping=None, faults=())
            yield name, replace(node, **rented[name]) if name in rented else node

    def _pool_members(self) -> Iterator[tuple[str, Mapping[str, Any]]]:
        for name, given in self.case.snapshot.all(kinds.POOL, PoolObject).items():
            pool = to_pool(name, given.spec, -math.inf, [])
            spot = {group.name: group.is_spot for group in pool.groups}
            for group in given.status.get("groups", ()):
                marks: dict[str, Any] = {
                    "group": group_key(name, group["name"]),
                    "reserved_for": pool.queues,
                }
                marks["is_spot"] = spot.get(group["name"], False)
                yield from ((member["name"], marks) for member in group.get("members", ()))

    def _add_claims(self) -> None:
        kept, read = volumes.Volumes(), self.case.snapshot.all
        kept.volumes.update(read(kinds.VOLUME, volumes.VolumeObject))
        kept.classes.update(read(kinds.STORAGE_CLASS, volumes.StorageClassObject))
        kept.claims.update(read(kinds.CLAIM, volumes.ClaimObject))
        for claim in kept.claims.values():
            kept.note(claim)
        for key, resolved in kept.changes():
            self.cluster.set_claim(key, resolved)

    def _owners(self, given: objects.Pod) -> list[Source]:
        sources = []
        for kind, metadata, _ in self.case.owners_of(given.metadata):
            found = self.case.snapshot.all(kind, type_of(*kind)).get(metadata.key)
            sources.append(source_of(*kind, found) if found else Source(kind.name, metadata))
        return sources

    def _look_up(self, shelf: Shelf[Any], key: str) -> Any:
        return self.case.snapshot.all(Kind(shelf.group, shelf.kind), shelf.read_as).get(key)


def ruled(pod: Pod, /, **rules: object) -> Pod:
    return replace(pod, shape=Shape(pod.shape.request, replace(pod.shape.rules, **rules)))


def asking(pod: Pod, request: Request) -> Pod:
    return replace(pod, shape=Shape(request, pod.shape.rules))


def nodes_of(seated: Seated) -> str:
    return some(sorted(each.node for each in seated))
