"""What is known of each node's health."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuyard.model.health import HEALTH, Fault, GpuReading, Harm, Quarantine, harm_of, xid_fault
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod

_REFUSALS, _REFUSALS_WITHIN = 3, 600.0
_PLUGIN_SETTLES = 60.0
_FIRST_PAUSE, _LONGEST_PAUSE = 300.0, 3600.0


@dataclass(slots=True, eq=False)
class Chart:
    boot_id: str
    quarantine: Quarantine | None = None
    gauges: dict[str, int] = field(default_factory=dict)
    """Each device's last XID, however old."""
    xids: dict[str, int] = field(default_factory=dict)
    """Those that do harm, and that came while we watched."""
    holders: dict[str, set[str]] = field(default_factory=dict)
    refusals: dict[str, float] = field(default_factory=dict)
    refuses_until: float = -math.inf
    pause: float = 0.0
    faulty_since: float | None = None
    sound_since: float | None = None
    returned_at: float = -math.inf
    relapses: int = 0
    is_over_budget: bool = False

    def faults(self, node: Node) -> list[Fault]:
        """The worst first."""
        match node.labels.get(HEALTH):
            case "ok":
                return []
            case "bad":
                stated = [Fault(Harm.UNSAFE, f"it has the label {HEALTH}=bad")]
            case _:
                stated = []
        xids = (xid_fault(xid, device) for device, xid in self.xids.items())
        found = [*stated, *node.faults, *xids, *_missing_devices(node)]
        return sorted(found, key=lambda fault: -fault.harm)


def _missing_devices(node: Node) -> Iterator[Fault]:
    """With none at all it is the device plugin that is away, and running pods do not need that."""
    for resource, capacity in node.capacity.items():
        if 0 < (left := node.allocatable.get(resource, 0)) < capacity:
            message = f"only {left:,} of its {capacity:,} {resource} are allocatable"
            yield Fault(Harm.LOST, message, patience=_PLUGIN_SETTLES)


class Charts(dict[str, Chart]):
    def __init__(self) -> None:
        self.to_examine: set[str] = set()
        self.stranded: set[str] = set()
        """The uids of fractions whose card is no longer held for them."""
        self.wake_at = math.inf

    def note_node(self, node: Node) -> None:
        if (chart := self.get(node.name)) is None:
            chart = self[node.name] = Chart(node.boot_id, node.quarantine)
            if node.quarantine and node.quarantine.boot_id == node.boot_id:
                chart.xids = dict(node.quarantine.xids)
        if chart.boot_id != node.boot_id or node.labels.get(HEALTH) == "ok":
            chart.boot_id, chart.xids, chart.refusals = node.boot_id, {}, {}
            chart.refuses_until = -math.inf
        if chart.quarantine or chart.faults(node):
            self.to_examine.add(node.name)

    def forget(self, name: str) -> None:
        self.pop(name, None)
        self.to_examine.discard(name)

    def note_readings(self, node: Node, readings: Iterable[GpuReading]) -> None:
        """A device that is not among them stays as it was: it may have fallen off the bus."""
        chart, holders = self[node.name], dict[str, set[str]]()
        for reading in readings:
            device, last = reading.device, reading.last_xid
            holders.setdefault(device, set()).update(reading.pods)
            fresh = [last] if chart.gauges.get(device, last) != last else []
            chart.gauges[device] = last
            # A harmless one often follows the one that matters, and does not end it.
            worst = max([chart.xids.get(device, 0), *fresh, *reading.recent_xids], key=harm_of)
            if harm_of(worst) and (last or reading.recent_xids):
                chart.xids[device] = worst
            else:
                chart.xids.pop(device, None)
        chart.holders |= holders
        self.note_node(node)

    def in_the_fleet(self, node: Node) -> Node:
        chart = self[node.name]
        faults = tuple(chart.faults(node)) if chart.is_over_budget else ()
        if (node.quarantine, node.faults) == (chart.quarantine, faults):
            return node
        return replace(node, quarantine=chart.quarantine, faults=faults)

    def note_pod(self, old: Pod | None, pod: Pod, now: float) -> None:
        if pod.has_lost_card and pod.is_running:
            self.stranded.add(pod.uid)
        elif self.stranded:
            self.stranded.discard(pod.uid)
        if pod.was_refused and pod.seat and pod.milli_gpu and not (old and old.was_refused):
            self._note_refusal(pod, now)

    def _note_refusal(self, pod: Pod, now: float) -> None:
        chart, when = self.get(pod.node), min(pod.ended or now, now)
        if chart is None or when < (since := now - _REFUSALS_WITHIN - chart.pause):
            return
        chart.refusals = {uid: at for uid, at in chart.refusals.items() if at >= since}
        chart.pause *= bool(chart.refusals)
        chart.refusals[pod.uid] = when
        if len(chart.refusals) >= _REFUSALS and chart.refuses_until <= now:
            chart.pause = min(2 * chart.pause or _FIRST_PAUSE, _LONGEST_PAUSE)
            chart.refuses_until = when + chart.pause
            self.to_examine.add(pod.node)
