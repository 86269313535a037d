"""The PodGroups of KAI, Volcano, coscheduling and Kubernetes, each read into one form."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from msgspec import field

from gpuyard.kube.api import foreign_keys
from gpuyard.kube.api.keys import Keys
from gpuyard.kube.api.kinds import WatchedKind
from gpuyard.kube.api.objects import Fields, Metadata, Object, PodObject
from gpuyard.kube.translate.integrations.context import Context
from gpuyard.kube.translate.integrations.jobs import SchedulingPolicy
from gpuyard.limits import MOST_ROLES
from gpuyard.model.reasons import GangSizesDiffer, NoPodGroup

_DEEPEST = 8


class PodGroup(NamedTuple):
    """Any scheduler's PodGroup, as one of its pods sees it. `size` is its minimum of pods."""

    metadata: Metadata
    size: int
    role: str = ""
    minima: tuple[tuple[str, int], ...] = ()
    priority_class: str = ""
    as_keys: Mapping[str, str] = {}
    """Its other fields, as the foreign keys by which a pod would say the same."""
    unsupported_field: str = ""
    """A field that we cannot honour."""
    topology_subgroup: str | None = None
    """The subgroup that states the topology in `as_keys`, if the whole group does not."""


class _KaiTopology(Fields):
    topology: str = ""
    required_topology_level: str = ""
    preferred_topology_level: str = ""


class _SubGroup(Fields):
    name: str
    parent: str | None = None
    min_member: int = 0
    min_sub_group: int | None = None
    topology_constraint: _KaiTopology | None = None


class _KaiSpec(Fields):
    min_member: int = 0
    min_sub_group: int | None = None
    sub_groups: list[_SubGroup] = []
    queue: str = ""
    priority_class_name: str = ""
    preemptibility: str = ""
    topology_constraint: _KaiTopology = field(default_factory=_KaiTopology)

    @property
    def least_pods(self) -> int:
        """Return the fewest pods with which enough subgroups are complete.

        Each subgroup is visited once, even if their parents form a cycle.
        """
        children: dict[str, list[_SubGroup]] = defaultdict(list)
        for each in self.sub_groups:
            children[each.parent or ""].append(each)

        def needs(parent: str, how_many: int | None, depth: int) -> int:
            below = children.pop(parent, []) if depth < _DEEPEST else []
            sizes = (needs(it.name, it.min_sub_group, depth + 1) or it.min_member for it in below)
            return sum(sorted(sizes)[:how_many])

        return max(self.min_member, needs("", self.min_sub_group, 0))

    def topologies_of(self, subgroup: str) -> list[tuple[str | None, _KaiTopology]]:
        """Return the constraints on a subgroup, each with who states it, the outermost first."""
        by_name, found = {each.name: each for each in self.sub_groups}, []
        while each := by_name.pop(subgroup, None):
            found += [(each.name, each.topology_constraint)] if each.topology_constraint else []
            subgroup = each.parent or ""
        stated = [(None, self.topology_constraint), *reversed(found)]
        return [(name, it) for name, it in stated if it != _KaiTopology(topology=it.topology)]


class _Kai(Object):
    spec: _KaiSpec = field(default_factory=_KaiSpec)

    def read(self, pod: PodObject) -> PodGroup:
        spec = self.spec
        subgroup = pod.metadata.labels.get(f"{foreign_keys.KAI}subgroup-name", "")
        # A pod has one required level, and one preferred level that is its whole gang's.
        constraints = spec.topologies_of(subgroup)
        usable = (it for it in constraints if it[0] is None or it[1].required_topology_level)
        stated_by, topology = next(usable, (None, spec.topology_constraint))
        preferred = "" if stated_by else topology.preferred_topology_level
        is_honoured = all(
            name is None or (name == stated_by and not it.preferred_topology_level)
            for name, it in constraints
        )
        parents = {each.parent for each in spec.sub_groups}
        leaves = [(it.name, it.min_member) for it in spec.sub_groups if it.name not in parents]
        needs_all = not (spec.min_sub_group or any(it.min_sub_group for it in spec.sub_groups))
        stated = {
            "queue": spec.queue,
            "preemptibility": spec.preemptibility,
            "topology": topology.topology,
            "topology-required-placement": topology.required_topology_level,
            "topology-preferred-placement": preferred,
        }
        return PodGroup(
            self.metadata,
            spec.least_pods,
            subgroup,
            tuple(leaves) if needs_all else (),
            spec.priority_class_name,
            {foreign_keys.KAI + key: value for key, value in stated.items() if value},
            "" if is_honoured else "subGroups.topologyConstraint",
            stated_by,
        )


class _NetworkTopology(Fields):
    mode: str = "hard"
    highest_tier_allowed: int | None = None
    highest_tier_name: str = ""


class _VolcanoSpec(Fields):
    min_member: int = 0
    min_task_member: dict[str, int] = {}
    queue: str = ""
    priority_class_name: str = ""
    network_topology: _NetworkTopology | None = None
    sub_group_policy: list[Any] = []


class _Volcano(Object):
    spec: _VolcanoSpec = field(default_factory=_VolcanoSpec)

    def read(self, pod: PodObject) -> PodGroup:
        spec, task = self.spec, f"{foreign_keys.VOLCANO}task-spec"
        stated = {"scheduling.volcano.sh/queue-name": spec.queue} if spec.queue else {}
        if (topology := spec.network_topology) and not topology.highest_tier_name:
            stated[f"{foreign_keys.VOLCANO}network-topology-mode"] = topology.mode
            tier = topology.highest_tier_allowed or 1
            stated[f"{foreign_keys.VOLCANO}network-topology-highest-tier"] = str(tier)
        # Volcano too ignores the tasks' minima where they add up to more than the group's.
        has_minima = sum(spec.min_task_member.values()) <= spec.min_member
        unsupported = ""
        if spec.sub_group_policy:
            unsupported = "subGroupPolicy"
        elif topology and topology.highest_tier_name:
            unsupported = "highestTierName"
        return PodGroup(
            self.metadata,
            spec.min_member,
            pod.metadata.annotations.get(task) or pod.metadata.labels.get(task, ""),
            tuple(spec.min_task_member.items()) if has_minima else (),
            spec.priority_class_name,
            stated,
            unsupported,
        )


class _CoschedulingSpec(Fields):
    min_member: int = 0


class _Coscheduling(Object):
    spec: _CoschedulingSpec = field(default_factory=_CoschedulingSpec)

    def read(self, pod: PodObject) -> PodGroup:
        return PodGroup(self.metadata, self.spec.min_member)


class _Keyed(Fields):
    key: str


class _Constraints(Fields):
    topology: list[_Keyed] = []


class _NativeSpec(Fields):
    scheduling_policy: SchedulingPolicy = field(default_factory=SchedulingPolicy)
    scheduling_constraints: _Constraints = field(default_factory=_Constraints)
    priority_class_name: str = ""


class _Native(Object):
    spec: _NativeSpec = field(default_factory=_NativeSpec)

    def read(self, pod: PodObject) -> PodGroup:
        spec, gang = self.spec, self.spec.scheduling_policy.gang
        levels = spec.scheduling_constraints.topology
        return PodGroup(
            self.metadata,
            (gang.min_count or 0) if gang else 0,
            priority_class=spec.priority_class_name,
            as_keys={foreign_keys.NATIVE_TOPOLOGY: levels[0].key} if levels else {},
        )


_PodGroupKind = (
    WatchedKind[_Kai] | WatchedKind[_Volcano] | WatchedKind[_Coscheduling] | WatchedKind[_Native]
)

_KAI = WatchedKind("PodGroup", "scheduling.run.ai", ("v2alpha2",), "podgroups", _Kai)
VOLCANO = WatchedKind("PodGroup", "scheduling.volcano.sh", ("v1beta1",), "podgroups", _Volcano)
_COSCHEDULING = WatchedKind(
    "PodGroup", "scheduling.x-k8s.io", ("v1alpha1",), "podgroups", _Coscheduling
)
_NATIVE = WatchedKind(
    "PodGroup", "scheduling.k8s.io", ("v1beta1", "v1alpha2"), "podgroups", _Native
)


def group_of(pod: PodObject, keys: Keys, context: Context) -> PodGroup | None:
    """Return the largest PodGroup that the pod names. A missing one blocks the pod.

    A pod that states its gang in our keys needs no PodGroup, whatever it names.
    """
    groups: list[PodGroup] = []
    block = (lambda _: None) if "gang-size" in keys else context.block
    for watched_kind, name in _named_by(pod):
        if found := context.look_up(watched_kind, f"{pod.metadata.namespace}/{name}"):
            is_read = has_few_roles(f"PodGroup {name}", _role_count(found), keys)
            groups.append(found.read(pod) if is_read else PodGroup(found.metadata, 0))
        else:
            block(NoPodGroup(name, watched_kind.group))
    if len(sizes := sorted({each.size for each in groups if each.size > 1})) > 1:
        block(GangSizesDiffer(groups[0].metadata.name, tuple(sizes)))
    return max(groups, key=lambda each: each.size, default=None)


def has_few_roles(what: str, roles: int, keys: Keys) -> bool:
    """Return whether a PodGroup or an owner is within the limit, and refuse the pod if not."""
    if roles > MOST_ROLES:
        keys.refuse(f"Its {what} has {roles:,} roles, and the limit is {MOST_ROLES:,}")
    return roles <= MOST_ROLES


def _role_count(group: Object) -> int:
    if isinstance(group, _Kai):
        return len(group.spec.sub_groups)
    return len(group.spec.min_task_member) if isinstance(group, _Volcano) else 0


def _named_by(pod: PodObject) -> Iterator[tuple[_PodGroupKind, str]]:
    labels, annotations = pod.metadata.labels, pod.metadata.annotations
    if (group := pod.spec.scheduling_group) and group.pod_group_name:
        yield _NATIVE, group.pod_group_name
    if name := annotations.get(foreign_keys.KAI_GROUP):
        yield _KAI, name
    if name := next(filter(None, map(annotations.get, foreign_keys.VOLCANO_GROUPS)), None):
        yield VOLCANO, name
    if name := labels.get(foreign_keys.COSCHEDULING_GROUP):
        yield _COSCHEDULING, name
