"""Translation of other schedulers' keys to ours. Ours win wherever both are stated."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import field
from msgspec.structs import replace

from gpuyard.kube.api import foreign_keys
from gpuyard.kube.api.foreign_keys import KAI, KUEUE, VOLCANO
from gpuyard.kube.api.keys import PREFIX, Keys, Source, a_count
from gpuyard.kube.api.kinds import WatchedKind
from gpuyard.kube.api.objects import Fields, Object, PodObject
from gpuyard.kube.translate.integrations.context import Context
from gpuyard.kube.translate.integrations.owner_kinds import FOLLOWERS
from gpuyard.kube.translate.integrations.pod_groups import PodGroup
from gpuyard.kube.translate.integrations.priorities import NEVER, PRIORITY_CLASSES, Priority
from gpuyard.model.pods import Gang
from gpuyard.model.queue_tree import QueueTree
from gpuyard.model.reasons import Unsupported

_SYNONYMS = {
    foreign_keys.KUEUE_GROUP: "gang",
    f"{KUEUE}pod-group-total-count": "gang-size",
    f"{KAI}batch-min-member": "gang-size",
    "scheduling.volcano.sh/group-min-member": "gang-size",
    foreign_keys.KUEUE_REQUIRED_TOPOLOGY: "topology-required",
    f"{KUEUE}podset-preferred-topology": "topology-preferred",
    foreign_keys.NATIVE_TOPOLOGY: "topology-required",
}
_KAI_PREEMPTIBILITY = {"preemptible": "true", "non-preemptible": "false"}
_KAI_SEMI_PREEMPTIBLE = "semi-preemptible"
_MINIMUM_NOT_PROTECTED = (
    "gpuyard cannot protect only the minimum of a semi-preemptible gang. Its elastic pods are "
    "preempted first, and the rest can be preempted for a guarantee or a higher priority."
)
# As Go's `strconv.ParseBool` reads them.
_GO_TRUE = "1", "t", "T", "true", "True", "TRUE"
_GO_FALSE = "0", "f", "F", "false", "False", "FALSE"
_KAI_PRIORITIES = {"train": 50, "build-preemptible": 75, "build": 100, "inference": 125}
_KAI_PROTECTS_FROM = 100
_DEFAULT_QUEUES = {
    foreign_keys.KAI_SCHEDULER: "default-queue",
    foreign_keys.VOLCANO_SCHEDULER: "default",
}
# The classes above this are the system's, and a label is checked by no quota.
_HIGHEST_PRIORITY = 1_000_000_000


class _Valued(Object):
    value: int = 0


class _LocalQueueSpec(Fields):
    cluster_queue: str = ""


class _LocalQueue(Object):
    spec: _LocalQueueSpec = field(default_factory=_LocalQueueSpec)


class _Level(Fields):
    node_label: str
    alias: str = ""


class _TopologySpec(Fields):
    levels: list[_Level] = []


class _Topology(Object):
    spec: _TopologySpec = field(default_factory=_TopologySpec)


_OF_KUEUE = "kueue.x-k8s.io", ("v1beta2", "v1beta1")
_LOCAL_QUEUES = WatchedKind("LocalQueue", *_OF_KUEUE, "localqueues", _LocalQueue)
_KUEUE_CLASSES = WatchedKind(
    "WorkloadPriorityClass", *_OF_KUEUE, "workloadpriorityclasses", _Valued
)
_TOPOLOGIES = WatchedKind("Topology", "kai.scheduler", ("v1alpha1",), "topologies", _Topology)


class _ForeignKey(NamedTuple):
    text: str
    source: Source
    spelling: str


class Compat:
    """Reads the foreign keys of one pod. Its PodGroup goes first, then the pod, then its owners."""

    def __init__(
        self, pod: PodObject, owners: Sequence[Source], group: PodGroup | None, context: Context
    ) -> None:
        self._pod, self._context, self._group = pod, context, group
        self._is_deployed = any(each.kind == "Deployment" for each in owners)
        self._sources = [Source("Pod", pod.metadata), *owners]
        if group:
            annotations = group.metadata.annotations | dict(group.as_keys)
            said = replace(group.metadata, annotations=annotations)
            self._sources.insert(0, Source("PodGroup", said))
        self._meant_for = foreign_keys.meant_for(pod)
        self.priority = self._priority()

    def add_to(self, keys: Keys, tree: QueueTree) -> None:
        """Add our equivalent of each foreign key to `keys`."""
        for spelling, key in _SYNONYMS.items():
            if foreign := self._find_key(spelling):
                keys.adopt(key, *foreign)
        if seconds := self._find_key(f"{KUEUE}max-exec-time-seconds"):
            keys.adopt("time-limit", *seconds._replace(text=f"{seconds.text.strip()}s"))
        self._add_queue(keys, tree)
        self._add_preemptibility(keys)
        self._add_kai_topology(keys)
        self._add_volcano_topology(keys)
        if self._group and self._group.unsupported_field:
            about = f"{self._group.unsupported_field} of PodGroup {self._group.metadata.name}"
            placed = "The gang is placed as closely as it fits."
            self._context.warnings.append(
                ("NotHonoured", f"gpuyard cannot honour {about}. {placed}")
            )

    def named_queue(self) -> str | None:
        """Return the queue that foreign keys explicitly name, whether or not we have it."""
        return next((foreign.text for foreign, is_explicit in self._queues() if is_explicit), None)

    def _find_key(self, spelling: str, from_the_top: bool = False) -> _ForeignKey | None:
        for source in reversed(self._sources) if from_the_top else self._sources:
            about = source.metadata
            if text := about.annotations.get(spelling) or about.labels.get(spelling):
                return _ForeignKey(text, source, spelling)
        return None

    def _priority(self) -> Priority:
        find, spec = self._context.find, self._pod.spec
        own = Priority.of(spec)
        if (foreign := self._find_key(f"{KUEUE}priority-class")) and (
            found := find(_KUEUE_CLASSES, foreign.text)
        ):
            return own._replace(value=min(found.value, _HIGHEST_PRIORITY))
        label = self._find_key("priorityClassName", from_the_top=True)
        names = [self._group and self._group.priority_class, label and label.text]
        if self._meant_for == foreign_keys.KAI_SCHEDULER and not spec.priority_class_name:
            names.append("inference" if self._is_deployed else "train")
        for name in filter(None, names):
            if (named := find(PRIORITY_CLASSES, name)) and named.value <= _HIGHEST_PRIORITY:
                never_preempts = named.preemption_policy == NEVER or self._chose_not_to_preempt()
                return Priority(named.value, not never_preempts)
            if name in _KAI_PRIORITIES:
                return own._replace(value=_KAI_PRIORITIES[name])
        return own

    def _chose_not_to_preempt(self) -> bool:
        """Return whether the pod's own class never preempts, and is not merely the default."""
        spec = self._pod.spec
        if spec.preemption_policy != NEVER:
            return False
        own = self._context.find(PRIORITY_CLASSES, spec.priority_class_name)
        return not (own and own.global_default)

    def _add_queue(self, keys: Keys, tree: QueueTree) -> None:
        """Adopt a foreign queue.

        One that was never migrated is ignored, so that the pod still runs.
        """
        namespace = self._pod.metadata.namespace
        for foreign, is_explicit in self._queues() if tree else ():
            is_open = tree.queue_of(namespace, foreign.text)[1] is None
            if is_open or (is_explicit and foreign.text in tree.queues):
                keys.adopt("queue", *foreign)

    def _queues(self) -> Iterator[tuple[_ForeignKey, bool]]:
        """Yield each queue that foreign keys point to, and whether it was named explicitly."""
        is_groups = self._group is not None and f"{KAI}queue" in self._group.as_keys
        if foreign := self._find_key(f"{KAI}queue", from_the_top=not is_groups):
            yield foreign, True
        if foreign := self._find_key("scheduling.volcano.sh/queue-name"):
            # A PodGroup that names no queue is given `default`.
            yield foreign, foreign.text != "default"
        if foreign := self._find_key(foreign_keys.KUEUE_QUEUE):
            key = f"{self._pod.metadata.namespace}/{foreign.text}"
            local = self._context.find(_LOCAL_QUEUES, key)
            yield (
                (foreign._replace(text=local.spec.cluster_queue), True)
                if local
                else (foreign, False)
            )
        if self._meant_for == foreign_keys.KAI_SCHEDULER and (foreign := self._find_key("project")):
            yield foreign, True
        if usual := _DEFAULT_QUEUES.get(self._meant_for):
            yield _ForeignKey(usual, self._sources[0], "schedulerName"), False

    def _add_preemptibility(self, keys: Keys) -> None:
        if foreign := self._find_key(f"{VOLCANO}preemptable"):
            if foreign.text not in (*_GO_TRUE, *_GO_FALSE) and "preemptible" not in keys:
                said = f"{foreign.spelling}: {foreign.text[:40]!r} is neither true nor false"
                self._context.warnings.append(
                    ("NotHonoured", f"{said}. It counts as false, as in Volcano.")
                )
            keys.adopt("preemptible", *foreign._replace(text=str(foreign.text in _GO_TRUE)))
        elif foreign := self._find_key(f"{KAI}preemptibility"):
            if foreign.text.lower() != _KAI_SEMI_PREEMPTIBLE:
                text = _KAI_PREEMPTIBILITY.get(foreign.text.lower(), foreign.text)
                keys.adopt("preemptible", *foreign._replace(text=text))
            elif "preemptible" not in keys:
                self._context.warnings.append(("NotHonoured", _MINIMUM_NOT_PROTECTED))
        elif (
            self._meant_for == foreign_keys.KAI_SCHEDULER
            and self.priority.value >= _KAI_PROTECTS_FROM
        ):
            keys.adopt("preemptible", "false", self._sources[0], "priorityClassName")

    def _add_kai_topology(self, keys: Keys) -> None:
        for strength in "required", "preferred":
            if foreign := self._find_key(f"{KAI}topology-{strength}-placement"):
                named = self._find_key(f"{KAI}topology")
                topology = self._context.find(_TOPOLOGIES, named.text) if named else None
                labels = (
                    {it.alias: it.node_label for it in topology.spec.levels} if topology else {}
                )
                label = labels.get(foreign.text, foreign.text)
                keys.adopt(f"topology-{strength}", *foreign._replace(text=label))

    def _add_volcano_topology(self, keys: Keys) -> None:
        """Adopt Volcano's hard mode, taking its tiers to be the network's.

        Its soft mode is what every gang gets anyway.
        """
        mode = self._find_key(f"{VOLCANO}network-topology-mode")
        tier = self._find_key(f"{VOLCANO}network-topology-highest-tier")
        if not (foreign := tier or mode) or (mode and mode.text == "soft"):
            return
        try:
            number = a_count(tier.text.strip()) if tier else 1
        except ValueError as error:
            keys.refuse(f"{foreign.spelling}: {error}")
            return
        if labels := self._context.tiers():
            if number <= len(labels):
                keys.adopt("topology-required", *foreign._replace(text=labels[number - 1]))
        elif "topology-required" not in keys:
            self._context.block(
                Unsupported(
                    f"It must stay within network tier {number}, and no node has a label that "
                    f"gives its switches. Set {PREFIX}topology-required to the label that does."
                )
            )


def pod_set_of(pod: PodObject, keys: Keys, gang: Gang, pod_group: PodGroup | None) -> str | None:
    """Return the part of its gang for which a pod's required topology holds, if not for all.

    That is a subgroup of KAI's, or one of Kueue's PodSets or a group of them.
    """
    key = "topology-required"
    if key not in keys:
        return None
    if not keys.spelling(key).startswith(KUEUE):
        is_kais = keys.spelling(key).startswith(KAI)
        return pod_group.topology_subgroup if pod_group and is_kais else None
    metadata = pod.metadata
    group = metadata.annotations.get(f"{KUEUE}podset-group-name")
    return group or metadata.labels.get(f"{KUEUE}podset") or gang.role.removesuffix(FOLLOWERS)
