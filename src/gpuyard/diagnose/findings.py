"""What a diagnosis says. A code, once released, keeps its meaning."""

from collections.abc import Iterable, Sequence
from enum import StrEnum

from msgspec import Struct

_NAMED = 4


class Severity(StrEnum):
    FAULT = "fault"
    WARNING = "warning"
    NOTE = "note"


_CODES = {
    Severity.FAULT: """
        NodeNotReady DevicePluginDown DevicesUnhealthy LayoutFailed GpuFault OperatorPartDown
        NoGpuNodes WrongResourceName TooBigForAnyNode NoMatchingNode GpuTooOld WrongGpuKind
        Tainted VolumeElsewhere VolumeNotReady PeerRules GangIncomplete PodRejected SchedulerAbsent
        ScaleUpFailed
        QuotaExceeded LimitRangeViolated NoPriorityClass NoRuntimeClass CreationRefused
        RefusedAfterReboot RefusedLostGpu RefusedByNuma RefusedByKubelet
        CannotStart DriverTooOld WrongArchitecture RuntimeNotNvidia FabricManagerDown
        LibrariesHidden OutOfRam OutOfGpuMemory NeighbourTookMemory LivenessTooShort
        DriverMismatch GpuNotVisible CollectiveTimedOut WorkloadFailed
        ApplicationFailed RanksStartedApart SharedMemoryTooSmall RanksShareGpu
    """,
    Severity.WARNING: """
        LayoutChanging GpusHeldIdle GpusScattered OtherResourceShort SelectedNodesFull Cordoned
        PoolReserved PoolAtMaximum DomainTooSmall SchedulerDeclines Disrupted ResourceUnwell
        NoRdmaRequested NcclOnSockets NoGpuDirect IdleGpus DataLoaderStarved SliceWouldDo
        NoisyNeighbour ThermalThrottling PowerThrottling GpuNodesCrowded SeesUnrequestedGpus
        CheckpointsOnEmptyDir OneEvictionFailsJob HpaOnDutyCycle HastyConsolidation
        NotReady ServiceInOneZone ServiceOnSpot NoReadinessProbe GraceTooShort
    """,
    Severity.NOTE: """
        GpusAllInUse NoRoom QueueLimit FairShare RoomReserved RoomComing Gated Suspended
    """,
}
SEVERITIES = {code: severity for severity, codes in _CODES.items() for code in codes.split()}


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


def some(names: Iterable[str]) -> str:
    listed = list(dict.fromkeys(names))
    more = f" and {len(listed) - _NAMED:,} more" if len(listed) > _NAMED else ""
    return ", ".join(listed[:_NAMED]) + more


def quoted(text: str, longest: int = 300) -> str:
    line = " ".join(text.split())
    return f'"{line[:longest]}{"..." * (len(line) > longest)}"'
