"""What a diagnosis says. A code, once released, keeps its meaning."""

from collections.abc import Sequence
from enum import StrEnum
from functools import partial
from typing import NamedTuple

from msgspec import Struct


class Severity(StrEnum):
    """How serious a finding is, the worst first."""

    FAULT = "fault"
    WARNING = "warning"
    NOTE = "note"


class Meaning(NamedTuple):
    """A code's default severity, and its description in the manual."""

    severity: Severity
    cause: str


_fault = partial(Meaning, Severity.FAULT)
_warning = partial(Meaning, Severity.WARNING)
_note = partial(Meaning, Severity.NOTE)

FAMILIES: dict[str, dict[str, Meaning]] = {
    "Nodes": {
        "NodeNotReady": _fault("A GPU node's kubelet is not ready, or not heard from."),
        "DevicePluginDown": _fault(
            "A GPU node offers no GPUs, because the device plugin or a component that it waits "
            "for is missing or failing. A new node is given 15 minutes. A node that offers its "
            "GPUs through DRA, to virtual machines or under a resource name of its own is not "
            "checked."
        ),
        "DevicesUnhealthy": _fault("A node offers fewer GPUs than its capacity or its labels say."),
        "DevicesOutOfService": _warning(
            "Some of a node's DRA devices have a taint, or are in a pool that is incomplete."
        ),
        "LayoutChanging": _warning("The MIG manager is changing the node's layout."),
        "LayoutFailed": _fault("The MIG manager could not apply a layout."),
        "GpuFault": _fault(
            "A node condition or a quarantine reports faulty hardware. If the only evidence is "
            "DCGM's last XID, which may be old, this is a warning."
        ),
        "OperatorPartDown": _fault(
            "Another part of the GPU Operator is failing on a node, or missing from it."
        ),
    },
    "A pod waits": {
        "GpusAllInUse": _note("The GPUs that it may use are taken. The finding names their pods."),
        "GpusHeldIdle": _warning("It would start if pods that do not use their GPUs were stopped."),
        "GpusScattered": _warning("Enough GPUs are free, but not on one node."),
        "TooBigForAnyNode": _fault(
            "It asks for more GPUs, CPU or memory than any GPU node that it selects has."
        ),
        "GangTooBig": _fault("Its gang would not fit on the nodes even if they were empty."),
        "OlderPods": _note(
            "Its workload's older pods are stopping, or hold their GPUs through a rollout. If "
            "they are past their grace period or not stopping, this is a warning."
        ),
        "NoMatchingDevices": _fault(
            "No node has the devices for one of its claims. The finding names the request, "
            "selector or constraint."
        ),
        "DevicesInUse": _note("The devices that one of its claims could have are taken."),
        "NoGpuNodes": _fault("No node has GPUs."),
        "WrongResourceName": _fault("No node offers the resource that it names."),
        "OtherResourceShort": _warning("CPU, memory, pod slots or another resource ran out first."),
        "NoRoom": _note("It fits nowhere, and not for a lack of GPUs."),
        "Tainted": _fault(
            "The nodes with free capacity, or all the nodes that it could use, have a taint that "
            "it does not tolerate."
        ),
        "Cordoned": _warning(
            "The nodes with free capacity are cordoned, or their autoscaler is removing them."
        ),
        "SelectedNodesFull": _warning("The nodes that it selects are full, and others are not."),
        "NoMatchingNode": _fault("No node matches its selector or affinity."),
        "GpuTooOld": _fault("The free GPUs are below its `min-` keys."),
        "WrongGpuKind": _fault(
            "The free GPUs are partitioned or shared and it asks for whole cards, or the reverse."
        ),
        "PoolReserved": _warning(
            "The free GPUs are in a GpuPool for other queues, or on spot nodes."
        ),
        "VolumeElsewhere": _fault("Its volume cannot be attached to the nodes with free capacity."),
        "VolumeNotReady": _fault("Its volume claim is missing, unbound or in use."),
        "PeerRules": _fault(
            "Its pod affinity, anti-affinity, spread or host port rules out the nodes with free "
            "capacity."
        ),
        "DomainTooSmall": _warning(
            "Its gang does not fit in one topology domain, or on one GPU model."
        ),
        "GangIncomplete": _fault(
            "Some pods of its gang do not exist. For the first minute this is a note."
        ),
        "QueueLimit": _note(
            "Its queue or its user is at a limit, or its queue is at its cap on protected work. "
            "If the workload alone is above the limit, this is a fault."
        ),
        "FairShare": _note("The GPUs are taken, and its queue already has its fair share."),
        "RoomReserved": _note("The free GPUs are in a backfill reservation for larger work."),
        "NodesReserved": _note("The free GPUs are kept by a GpuReservation."),
        "RoomComing": _note(
            "Capacity is on its way: a node is being provisioned, started or repartitioned, or "
            "the pods that it preempted are stopping."
        ),
        "PoolAtMaximum": _warning(
            "A GpuPool, Karpenter or Cluster Autoscaler may add no more nodes."
        ),
        "ScaleUpFailed": _fault(
            "Cluster Autoscaler asked for a node and got none, for example because the cloud is "
            "out of capacity or quota."
        ),
        "Held": _note("It is held, by `gpuyard hold` or the key `hold`."),
        "InLine": _note(
            "It waits for capacity. This is its scheduler's word, where the nodes and pods that "
            "could be read tell no more."
        ),
        "TimeLimitExceeded": _warning("It has run for its time limit, and has been ended."),
        "Gated": _note("It has a scheduling gate."),
        "PodRejected": _fault(
            "A key, a queue, a ResourceClaim or a PodGroup that it names cannot be used."
        ),
        "SchedulerDeclines": _warning(
            "Its scheduler gives a reason of its own, which what could be read does not explain."
        ),
        "SchedulerAbsent": _fault("Its scheduler has said nothing for a minute."),
    },
    "Pods are not created": {
        "QuotaExceeded": _fault("A ResourceQuota refuses them."),
        "LimitRangeViolated": _fault("A LimitRange refuses them."),
        "NoPriorityClass": _fault("Their PriorityClass does not exist."),
        "NoRuntimeClass": _fault("Their RuntimeClass does not exist."),
        "CreationRefused": _fault("Something else refuses them, such as a webhook."),
        "JobBackingOff": _note(
            "After failed or drained pods, the Job controller waits to make more."
        ),
        "Suspended": _note("Their owner is suspended, by a person, by Kueue or for a preemption."),
    },
    "A pod fails": {
        "RefusedAfterReboot": _fault(
            "The kubelet refused it before the device plugin had registered."
        ),
        "RefusedLostGpu": _fault("The kubelet refused it because a GPU was lost."),
        "RefusedByNuma": _fault("The kubelet's topology policy refused it."),
        "RefusedByKubelet": _fault(
            "The kubelet refused it for another reason, such as a race between schedulers."
        ),
        "CannotStart": _fault(
            "An image, a mount or the configuration keeps a container from starting."
        ),
        "DriverTooOld": _fault("The image's CUDA is newer than the driver's."),
        "DriverMismatch": _fault(
            "The driver's libraries and its kernel module differ, as after an upgrade without a "
            "reboot."
        ),
        "WrongArchitecture": _fault("The image has no code for the GPU."),
        "RuntimeNotNvidia": _fault("It ran without NVIDIA's runtime, or without asking for a GPU."),
        "FabricManagerDown": _fault("The node's NVSwitches are not set up."),
        "LibrariesHidden": _fault("The image or its env hides the driver's libraries, or the GPU."),
        "GpuNotVisible": _fault("It has the driver, and cannot open its GPU."),
        "OutOfRam": _fault("The container passed its memory limit."),
        "OutOfGpuMemory": _fault("It filled the GPU's memory."),
        "NeighbourTookMemory": _fault(
            "It ran out of memory on a shared card, though it was not using most of that memory."
        ),
        "LivenessTooShort": _fault("A probe kills it before it has loaded."),
        "Evicted": _warning(
            "Its scheduler preempted or evicted it. The finding gives that Event's rule, and for "
            "whom. Once none of the workload's pods waits, this is a note."
        ),
        "DeadlineExceeded": _fault(
            "Its owner's `activeDeadlineSeconds` ended it, running or waiting. Only `why` gives "
            "this."
        ),
        "Disrupted": _warning("A drain, the kubelet, a shutdown or its own deadline ended it."),
        "NotReady": _warning("Its readiness probe fails, over 15 minutes after its start."),
        "CollectiveTimedOut": _fault(
            "NCCL's watchdog ended it, since another rank did not answer."
        ),
        "ApplicationFailed": _fault("None of the above, and its log ends on an error."),
        "WorkloadFailed": _fault(
            "Its owner has failed, and no pod is left to tell why. Only `why` gives this."
        ),
        "Ended": _note(
            "It is gone, and the controller's history tells how it ended. Unless it completed or "
            "was deleted, this is a warning. Only `why` gives this."
        ),
    },
    "A pod hangs, crawls or idles": {
        "RanksStartedApart": _fault(
            "Some ranks run while others wait, or the first timed out on the last."
        ),
        "SharedMemoryTooSmall": _fault(
            "`/dev/shm` is too small. `why` warns of the default 64 MB even where no log shows it."
        ),
        "RanksShareGpu": _fault("Two ranks use one GPU."),
        "NoRdmaRequested": _warning(
            "Its ranks span nodes that offer an RDMA resource, and ask for none."
        ),
        "NcclOnSockets": _warning(
            "NCCL uses TCP between nodes, in a cluster whose nodes show RDMA."
        ),
        "NoGpuDirect": _warning("It uses RDMA without GPUDirect."),
        "IdleGpus": _warning(
            "Its GPUs are under 2% busy. `doctor` gives one finding for each team, with that "
            "team's total."
        ),
        "DataLoaderStarved": _warning(
            "Its GPUs are under half busy, and it uses 90% of its CPU limit. Without PodMetrics, "
            "a limit of at most 2 CPUs for each GPU is taken as the sign."
        ),
        "SliceWouldDo": _warning(
            "Its work would fit a MIG partition of at most half the card, with a fifth more "
            "memory than it uses."
        ),
        "NoisyNeighbour": _warning(
            "It shares a card that is over 85% busy. `doctor` reports this only for services."
        ),
        "ThermalThrottling": _warning("Its GPU is throttled by heat."),
        "PowerThrottling": _warning("Its GPU is throttled by a power limit or a power brake."),
    },
    "Nothing has happened yet": {
        "UnknownKey": _warning(
            "A pod or an owner has a misspelt `gpuyard.io/` key, which is ignored."
        ),
        "UsersUnguarded": _warning(
            "A queue has a `userLimit`, but the webhook and the admission policy do not guard the "
            "users of all its namespaces."
        ),
        "GpuNodesCrowded": _warning(
            "Pods without GPUs hold over half the CPU or memory of a node with GPUs free."
        ),
        "SeesUnrequestedGpus": _warning(
            "A pod that asks for no GPU has `NVIDIA_VISIBLE_DEVICES` set, or a CUDA image."
        ),
        "CheckpointsOnEmptyDir": _warning("A job saves to a volume that is deleted with its pod."),
        "OneEvictionFailsJob": _warning("A Job has no retry left, and counts evictions."),
        "HpaOnDutyCycle": _warning("An HPA or ScaledObject scales on GPU utilisation."),
        "HastyConsolidation": _warning("Karpenter repacks a GPU pool within 5 minutes."),
        "ServiceInOneZone": _warning(
            "All replicas of a service are in one zone, though other zones have GPUs. Here a "
            "service is a GPU Deployment with a port."
        ),
        "ServiceOnSpot": _warning("All replicas of a service are on spot nodes."),
        "NoReadinessProbe": _warning(
            "A service has no readiness probe, so its replicas get requests while they load."
        ),
        "GraceTooShort": _warning(
            "A service's grace period is under 30 s, or no longer than its `preStop` pause."
        ),
        "ResourceUnwell": _warning(
            "A GpuQueue, InferenceScaler, GpuPool or GpuReservation has a failing condition."
        ),
    },
}
SEVERITIES = {code: it.severity for codes in FAMILIES.values() for code, it in codes.items()}
_FIXED_BY_ADMINISTRATORS = {
    *FAMILIES["Nodes"],
    *("NoGpuNodes", "NoRoom", "Cordoned", "PoolAtMaximum", "ScaleUpFailed", "RefusedLostGpu"),
    *("FabricManagerDown", "DriverMismatch", "NoGpuDirect", "ThermalThrottling"),
    *("PowerThrottling", "UsersUnguarded", "GpuNodesCrowded", "HastyConsolidation"),
}
"""The codes of which every fix needs rights beyond a namespace."""


class Finding(Struct, kw_only=True):
    """One cause, with every object that it applies to. `--json` prints these fields."""

    code: str
    severity: Severity
    object: str
    message: str
    fix: str
    evidence: list[str]
    objects: list[str]
    """The titles of all objects that have this cause, with `object` first."""


class Cause(Struct, frozen=True):
    """A finding about one object, before it is merged with those of other objects."""

    code: str
    message: str
    fix: str
    evidence: Sequence[str] = ()
    merge_key: str | None = None
    """Causes with the same code and key become one finding. None merges them by owner."""
    severity: Severity | None = None
    """Overrides the default severity of its code."""
    admin_fix: str = ""
    """Another fix, which needs rights beyond a namespace. It follows "ask an administrator to"."""

    @property
    def effective_severity(self) -> Severity:
        return self.severity or SEVERITIES[self.code]

    def fix_for(self, may_administer: bool) -> str:
        """Return the fix as this reader can carry it out, or ask for it."""
        if self.admin_fix:
            other = (
                self.admin_fix if may_administer else f"ask an administrator to {self.admin_fix}"
            )
            return f"{self.fix} Or {other}" if self.fix else other[0].upper() + other[1:]
        if self.code in _FIXED_BY_ADMINISTRATORS and not may_administer:
            return f"Ask an administrator for this: {self.fix}"
        return self.fix

    def of(self, about: str, may_administer: bool = True) -> Finding:
        """Return it as a finding about the object with this title."""
        return Finding(
            code=self.code,
            severity=self.effective_severity,
            object=about,
            message=self.message,
            fix=self.fix_for(may_administer),
            evidence=list(filter(None, self.evidence)),
            objects=[about],
        )


class Report(Struct):
    """The result of a diagnosis: its findings, what was checked, and what could not be read."""

    findings: list[Finding]
    """The root cause comes first."""
    checked: list[str]
    unread: list[str]


def quoted(text: str, longest: int = 300) -> str:
    """Return the text on one line in double quotes, cut to `longest` characters."""
    line = " ".join(text.split())
    return f'"{line[:longest]}..."' if len(line) > longest else f'"{line}"'
