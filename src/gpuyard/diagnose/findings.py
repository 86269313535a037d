"""What a diagnosis says. A code, once released, keeps its meaning."""

from collections.abc import Sequence
from enum import StrEnum
from functools import partial
from typing import NamedTuple

from msgspec import Struct


class Severity(StrEnum):
    FAULT = "fault"
    WARNING = "warning"
    NOTE = "note"


class Meaning(NamedTuple):
    severity: Severity
    cause: str


_fault = partial(Meaning, Severity.FAULT)
_warning = partial(Meaning, Severity.WARNING)
_note = partial(Meaning, Severity.NOTE)

FAMILIES: dict[str, dict[str, Meaning]] = {
    "Nodes": {
        "NodeNotReady": _fault("A GPU node's kubelet is not ready, or not heard from."),
        "DevicePluginDown": _fault(
            "A GPU node offers none: the device plugin, or a part that it waits for, is missing "
            "or failing. A new node has 15 minutes. One that offers its GPUs through DRA, to "
            "virtual machines or under a name of its own is not judged."
        ),
        "DevicesUnhealthy": _fault("A node offers fewer GPUs than its capacity or its labels say."),
        "LayoutChanging": _warning("The MIG manager is at work on the node."),
        "LayoutFailed": _fault("It could not apply a layout."),
        "GpuFault": _fault(
            "A node condition or a quarantine tells of faulty hardware. It is a warning if only "
            "DCGM's last XID does, since that may be old."
        ),
        "OperatorPartDown": _fault(
            "Another part of the GPU Operator is failing on a node, or missing from it."
        ),
    },
    "A pod waits": {
        "GpusAllInUse": _note("The GPUs that it may use are held, by the pods named."),
        "GpusHeldIdle": _warning("It would start if pods that do not use their GPUs were stopped."),
        "GpusScattered": _warning("Enough are free, but not on one node."),
        "TooBigForAnyNode": _fault(
            "It asks for more GPUs, CPU or memory than any GPU node that it selects has."
        ),
        "NoGpuNodes": _fault("No node has GPUs."),
        "WrongResourceName": _fault("No node offers the resource that it names."),
        "OtherResourceShort": _warning("CPU, memory, pod slots or another resource ran out first."),
        "NoRoom": _note("A pod without GPUs fits nowhere."),
        "Tainted": _fault(
            "The nodes with room, or all that it could use, have a taint that it does not tolerate."
        ),
        "Cordoned": _warning("They are cordoned, or their autoscaler is removing them."),
        "SelectedNodesFull": _warning("The nodes that it selects are full, and others are not."),
        "NoMatchingNode": _fault("No node matches its selector or affinity."),
        "GpuTooOld": _fault("The free GPUs are below its `min-` keys."),
        "WrongGpuKind": _fault("They are slices, and it asks for whole cards, or the reverse."),
        "PoolReserved": _warning("They are in a GpuPool for other queues, or are spot."),
        "VolumeElsewhere": _fault("Its volume cannot reach them."),
        "VolumeNotReady": _fault("Its claim is missing, unbound or in use."),
        "PeerRules": _fault("Its pod affinity, anti-affinity, spread or host port rules them out."),
        "DomainTooSmall": _warning(
            "Its gang does not fit in one topology domain, or on one GPU model."
        ),
        "GangIncomplete": _fault(
            "Pods of its gang do not exist. It is a note in the first minute."
        ),
        "QueueLimit": _note(
            "Its queue is at its limit, or may protect no more. It is a fault if the work alone "
            "is above the limit."
        ),
        "FairShare": _note("The GPUs are taken, and its queue has its share."),
        "RoomReserved": _note("The free GPUs are kept for larger work."),
        "RoomComing": _note(
            "gpuyard is clearing, buying or reshaping a node for it; or a node autoscaler is "
            "adding one, a new node is starting, or the pods that it preempts are stopping."
        ),
        "PoolAtMaximum": _warning(
            "A GpuPool, Karpenter or Cluster Autoscaler may add no more nodes."
        ),
        "ScaleUpFailed": _fault(
            "Cluster Autoscaler asked for a node and got none, as for lack of stock or quota."
        ),
        "Gated": _note("It has a scheduling gate."),
        "PodRejected": _fault("A key, a queue or a PodGroup that it names cannot be used."),
        "SchedulerDeclines": _warning(
            "No lack of room was seen, and its scheduler gives a reason of its own."
        ),
        "SchedulerAbsent": _fault("Its scheduler has said nothing for a minute."),
    },
    "Pods are not created": {
        "QuotaExceeded": _fault("A ResourceQuota refuses them."),
        "LimitRangeViolated": _fault("A LimitRange does."),
        "NoPriorityClass": _fault("Their PriorityClass does not exist."),
        "NoRuntimeClass": _fault("Their RuntimeClass does not."),
        "CreationRefused": _fault("Something else refuses them, such as a webhook."),
        "Suspended": _note("Their owner is suspended, by a person or by Kueue."),
    },
    "A pod fails": {
        "RefusedAfterReboot": _fault(
            "The kubelet refused it before the device plugin had registered."
        ),
        "RefusedLostGpu": _fault("It refused it for a lost GPU."),
        "RefusedByNuma": _fault("It refused it under its topology policy."),
        "RefusedByKubelet": _fault(
            "It refused it for another reason, such as a race between schedulers."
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
            "It ran out on a shared card, of which it did not hold most."
        ),
        "LivenessTooShort": _fault("A probe kills it before it has loaded."),
        "Disrupted": _warning("It was evicted, preempted, or ended by a shutdown or its deadline."),
        "NotReady": _warning("Its readiness probe fails, over 15 minutes after its start."),
        "CollectiveTimedOut": _fault(
            "NCCL's watchdog ended it, since another rank did not answer."
        ),
        "ApplicationFailed": _fault("None of the above, and its log ends on an error."),
        "WorkloadFailed": _fault(
            "Its owner has failed, and no pod is left to tell why. Only `why` gives this."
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
            "Its GPUs are under 2% busy. `doctor` gives one finding a team, with its total."
        ),
        "DataLoaderStarved": _warning(
            "They are under half busy, and it uses 90% of its CPU limit. Without PodMetrics: its "
            "limit is at most 2 CPUs a GPU."
        ),
        "SliceWouldDo": _warning(
            "A MIG profile of at most half the card would hold its work, and its memory with a "
            "fifth to spare."
        ),
        "NoisyNeighbour": _warning(
            "It shares a card that is over 85% busy. `doctor` tells this of services only."
        ),
        "ThermalThrottling": _warning("Heat holds its GPU's clock down."),
        "PowerThrottling": _warning("A power limit or brake does."),
    },
    "Nothing has happened yet": {
        "GpuNodesCrowded": _warning(
            "Pods without GPUs hold over half the CPU or memory of a node with GPUs free."
        ),
        "SeesUnrequestedGpus": _warning(
            "A pod that asks for none has `NVIDIA_VISIBLE_DEVICES` set, or a CUDA image."
        ),
        "CheckpointsOnEmptyDir": _warning("A job saves to a volume that goes with its pod."),
        "OneEvictionFailsJob": _warning("A Job has no retry left, and counts evictions."),
        "HpaOnDutyCycle": _warning("An HPA or ScaledObject scales on GPU utilisation."),
        "HastyConsolidation": _warning("Karpenter repacks a GPU pool within 5 minutes."),
        "ServiceInOneZone": _warning(
            "All replicas are in one zone, though others have GPUs. A service is a GPU Deployment "
            "with a port."
        ),
        "ServiceOnSpot": _warning("All are on spot nodes."),
        "NoReadinessProbe": _warning("They get requests while they load."),
        "GraceTooShort": _warning(
            "They have under 30 s to stop, or no longer than their `preStop` pause."
        ),
        "ResourceUnwell": _warning(
            "A GpuQueue, InferenceScaler or GpuPool has a failing condition."
        ),
    },
}
SEVERITIES = {code: it.severity for codes in FAMILIES.values() for code, it in codes.items()}


class Finding(Struct, kw_only=True):
    code: str
    severity: Severity
    object: str
    message: str
    fix: str
    evidence: list[str]
    objects: list[str]
    """All that have this cause, `object` first."""


class Cause(Struct, frozen=True):
    """A finding, before it is known of how many things it is true."""

    code: str
    message: str
    fix: str
    evidence: Sequence[str] = ()
    likeness: str | None = None
    """What other objects must share for this to be their cause too. None is their owner."""
    severity: Severity | None = None
    """Where it is not that of its code."""

    @property
    def gravity(self) -> Severity:
        return self.severity or SEVERITIES[self.code]

    def of(self, about: str) -> Finding:
        return Finding(
            code=self.code,
            severity=self.gravity,
            object=about,
            message=self.message,
            fix=self.fix,
            evidence=list(filter(None, self.evidence)),
            objects=[about],
        )


class Report(Struct):
    findings: list[Finding]
    """The root cause first."""
    checked: list[str]
    unread: list[str]


def quoted(text: str, longest: int = 300) -> str:
    line = " ".join(text.split())
    return f'"{line[:longest]}{"..." * (len(line) > longest)}"'
