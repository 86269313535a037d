"""The fields that a diagnosis reads, beyond those that scheduling does."""

from datetime import datetime
from typing import Any

from msgspec import field

from gpuyard.kube.api import objects
from gpuyard.kube.api.objects import Condition, Fields, Metadata, Object, Quantities


class Probe(Fields):
    """The timing of a container's probe."""

    initial_delay_seconds: int = 0
    period_seconds: int = 10
    failure_threshold: int = 3

    @property
    def seconds_allowed(self) -> int:
        """Return how long a container has, from its start, to pass the probe."""
        return self.initial_delay_seconds + self.period_seconds * self.failure_threshold


class Mount(Fields):
    """A volume's mount in a container."""

    name: str
    mount_path: str


class _Security(Fields):
    privileged: bool = False


class Container(objects.Container):
    """A container, with its probes, mounts and security context."""

    volume_mounts: list[Mount] = []
    liveness_probe: Probe | None = None
    readiness_probe: Probe | None = None
    startup_probe: Probe | None = None
    lifecycle: dict[str, Any] | None = None
    security_context: _Security | None = None

    def variable(self, name: str) -> str | None:
        """Return the value of an environment variable. The last of that name wins."""
        return next((each.value for each in reversed(self.env) if each.name == name), None)


class Volume(objects.PodVolume):
    """A pod's volume, which may be an emptyDir."""

    empty_dir: dict[str, Any] | None = None


class PodSpec(objects.PodSpec):
    """A pod's spec, with the fuller containers and volumes of this module."""

    containers: list[Container]  # type: ignore[assignment]
    init_containers: list[Container] = []  # type: ignore[assignment]
    volumes: list[Volume] = []  # type: ignore[assignment]
    host_ipc: bool = field(default=False, name="hostIPC")


class Termination(objects.Terminated):
    """How and when a container ended."""

    started_at: datetime | None = None

    @property
    def seconds_run(self) -> float | None:
        if not (self.started_at and self.finished_at):
            return None
        return self.finished_at.timestamp() - self.started_at.timestamp()


class _Waiting(Fields):
    reason: str = ""
    message: str = ""


class _Running(Fields):
    started_at: datetime | None = None


class State(objects.ContainerState):
    """A container's state: waiting, running or terminated."""

    terminated: Termination | None = None
    waiting: _Waiting | None = None
    running: _Running | None = None


class ContainerStatus(objects.ContainerStatus):
    """A container's present and previous state, and its restarts."""

    state: State = field(default_factory=State)
    last_state: State = field(default_factory=State)
    restart_count: int = 0
    ready: bool = False

    @property
    def failure(self) -> Termination | None:
        """Return its latest termination if that was an error or led to a restart."""
        ending = self.state.terminated or self.last_state.terminated
        is_restarted = self.restart_count and not self.state.terminated
        return ending if ending and (ending.exit_code or is_restarted) else None


class _PodStatus(objects.PodStatus):
    message: str = ""
    start_time: datetime | None = None
    container_statuses: list[ContainerStatus] = []  # type: ignore[assignment]
    init_container_statuses: list[ContainerStatus] = []  # type: ignore[assignment]


class Pod(objects.PodObject):
    """A pod, with the statuses that show why it fails."""

    spec: PodSpec
    status: _PodStatus = field(default_factory=_PodStatus)

    @property
    def title(self) -> str:
        return f"Pod/{self.metadata.key}"

    @property
    def containers(self) -> list[Container]:
        return [*self.spec.init_containers, *self.spec.containers]

    @property
    def statuses(self) -> list[ContainerStatus]:
        return [*self.status.init_container_statuses, *self.status.container_statuses]

    @property
    def is_waiting(self) -> bool:
        return not (self.spec.node_name or self.has_ended or self.metadata.deletion_timestamp)

    @property
    def has_failed(self) -> bool:
        """Return whether the pod has failed, or any of its containers has."""
        return self.status.phase == "Failed" or any(each.failure for each in self.statuses)

    @property
    def occupies_node(self) -> bool:
        return bool(self.spec.node_name) and not self.has_ended

    @property
    def started(self) -> float | None:
        moment = self.status.start_time or self.metadata.creation_timestamp
        return moment.timestamp() if moment else None


class _Reference(Fields):
    kind: str = ""
    name: str = ""
    namespace: str = ""
    uid: str = ""


class _EventSource(Fields):
    component: str = ""


class Event(Object):
    """An Event of the core API or of events.k8s.io, which name some fields differently."""

    involved_object: _Reference | None = None
    regarding: _Reference | None = None
    reason: str = ""
    message: str = ""
    note: str = ""
    type: str = ""
    source: _EventSource | None = None
    reporting_controller: str = ""
    last_timestamp: datetime | None = None

    @property
    def is_from_gpuyard(self) -> bool:
        return (self.source.component if self.source else self.reporting_controller) == "gpuyard"

    @property
    def last_seen(self) -> float:
        """Return the Unix time of its last occurrence, since a recurring Event is updated."""
        moment = self.last_timestamp or self.metadata.creation_timestamp
        return moment.timestamp() if moment else 0.0

    @property
    def about(self) -> _Reference:
        return self.involved_object or self.regarding or _Reference()

    @property
    def text(self) -> str:
        return self.message or self.note


class _Template(Fields):
    spec: PodSpec
    metadata: Metadata = field(default_factory=Metadata)


class _RunPolicy(Fields):
    suspend: bool = False
    active_deadline_seconds: int | None = None


class _WorkloadSpec(Fields):
    template: _Template | None = None
    replicas: int = 1
    suspend: bool = False
    active_deadline_seconds: int | None = None
    run_policy: _RunPolicy = field(default_factory=_RunPolicy)

    @property
    def deadline(self) -> int | None:
        return self.active_deadline_seconds or self.run_policy.active_deadline_seconds

    @property
    def suspension(self) -> str | None:
        """Return the JSON path of the field that suspends the workload, if one does."""
        if self.run_policy.suspend:
            return "/spec/runPolicy/suspend"
        return "/spec/suspend" if self.suspend else None


class _Conditions(Fields):
    conditions: list[Condition] = []


class ObjectWithConditions(Object):
    """Any object, read for the conditions in its status."""

    status: _Conditions = field(default_factory=_Conditions)


class Workload(ObjectWithConditions):
    """Any owner of pods, read for its template, replicas and suspension."""

    spec: _WorkloadSpec = field(default_factory=_WorkloadSpec)


class _Amounts(Fields):
    hard: Quantities = {}
    used: Quantities = {}
    scopes: list[str] = []
    scope_selector: dict[str, Any] | None = None


class ResourceQuota(Object):
    """A ResourceQuota's hard limits, use and scopes."""

    spec: _Amounts = field(default_factory=_Amounts)
    status: _Amounts = field(default_factory=_Amounts)


class _Limit(Fields):
    type: str = ""
    max: Quantities = {}
    min: Quantities = {}


class _Limits(Fields):
    limits: list[_Limit] = []


class LimitRange(Object):
    """A LimitRange's minima and maxima."""

    spec: _Limits = field(default_factory=_Limits)


class _Usage(Fields):
    usage: Quantities = {}


class PodMetrics(Object):
    """The metrics server's figures for one pod."""

    containers: list[_Usage] = []


class _Budget(Fields):
    nodes: str = ""
    reasons: list[str] = []
    schedule: str = ""


class Disruption(Fields):
    """The `disruption` block of a Karpenter NodePool."""

    consolidation_policy: str = ""
    consolidate_after: str = "0s"
    budgets: list[_Budget] = []


class _NodeClaimSpec(Fields):
    requirements: list[dict[str, Any]] = []
    taints: list[dict[str, Any]] = []


class _NodeClaimTemplate(Fields):
    spec: _NodeClaimSpec = field(default_factory=_NodeClaimSpec)


class _NodePoolSpec(Fields):
    template: _NodeClaimTemplate = field(default_factory=_NodeClaimTemplate)
    disruption: Disruption = field(default_factory=Disruption)


class NodePool(Object):
    """A Karpenter NodePool."""

    spec: _NodePoolSpec = field(default_factory=_NodePoolSpec)


class UntypedObject(Object):
    """Any object, with its spec as plain data."""

    spec: dict[str, Any] = {}
