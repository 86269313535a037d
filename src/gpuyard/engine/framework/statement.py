"""Changes to the snapshot that are made to see what comes of them, and then undone."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, Self

from msgspec.structs import replace

from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.cache.snapshot.gang_index import role_of
from gpuyard.engine.cache.snapshot.node_index import Check, passing_all
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.hooks import Filter, Reads
from gpuyard.engine.util.arrays import add_count
from gpuyard.model.arrays import Mask
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod
from gpuyard.model.resolved_requests import with_devices

_IN_SERVICE_LATER = Reads.NODE_STATE
_IN_SERVICE = _IN_SERVICE_LATER | Reads.READINESS
_ELIGIBLE_LATER = _IN_SERVICE_LATER | Reads.GPU_KIND
_ELIGIBLE = _IN_SERVICE | Reads.GPU_KIND
_OPEN = Reads.USAGE | Reads.QUEUE_LIMIT | Reads.GANG | Reads.CONFLICTING_PODS
_PERMITTED = _OPEN | Reads.WANTED_PODS


class _Step(Enum):
    ALLOCATE = auto()
    EVICT = auto()
    UNEVICT = auto()
    SET_NODE = auto()


class Statement:
    """An undo log over the snapshot, and the filters' answers as it then stands.

    Leaving its `with` block undoes everything. An action commits what is to last to the stores.
    """

    def __init__(
        self, cycle: Cycle, without: Iterable[Pod] = (), for_nomination: bool = False
    ) -> None:
        """Begin with the pods `without` gone. A nomination may use nodes that are not ready yet."""
        self.cycle, self.cache, self.framework = cycle, cycle.cache, cycle.framework
        self.evicted: dict[str, int] = {}
        """It has their uids. A pod that is allocated anew stays evicted from where it was."""
        self.restriction: Mask | None = None
        """The only nodes that it may use, if it may not use all."""
        self._snapshot, self._for_nomination = cycle.cache.snapshot, for_nomination
        self._restricted_for = ""
        self._focus: list[tuple[Hashable, Mask]] = []
        self._log: list[tuple[_Step, Any]] = []
        for pod in without:
            self.evict(pod)

    @classmethod
    def for_unit(
        cls,
        cycle: Cycle,
        unit: SchedulingUnit,
        without: Iterable[Pod] = (),
        for_nomination: bool = False,
    ) -> Self:
        """Return a statement that is restricted to the nodes on which a unit is admitted."""
        statement = cls(cycle, without, for_nomination)
        statement.restrict_to_admitted(unit)
        return statement

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.rollback()

    @property
    def placed(self) -> list[Pod]:
        return [pod for step, pod in self._log if step is _Step.ALLOCATE]

    def savepoint(self) -> int:
        return len(self._log)

    def rollback(self, savepoint: int = 0) -> None:
        while len(self._log) > savepoint:
            step, subject = self._log.pop()
            if step is _Step.ALLOCATE:
                self._snapshot.remove_pod(subject)
            elif step is _Step.EVICT:
                self._put_back(subject)
            elif step is _Step.UNEVICT:
                self._take_away(subject)
            else:
                self._snapshot.set_node(*subject)

    def allocate(self, pod: Pod, row: int) -> None:
        """Put a pod on a node that is feasible for it."""
        self.reallocate(self.placed_on(pod, row))

    def choose_devices_anew(self, placed: Pod) -> bool:
        """Give a pod that it has placed whichever devices are now free, and return if any are."""
        table = self.cache.node_table
        row, position = table.rows[placed.node], self._log.index((_Step.ALLOCATE, placed))
        self._snapshot.remove_pod(placed)
        fits = self.is_feasible_on(placed, row)
        anew = self.placed_on(placed, row) if fits else placed
        self._snapshot.add_pod(anew)
        self._log[position] = _Step.ALLOCATE, anew
        return fits and not table.devices.is_contested(anew, table.nodes[row])

    def reallocate(self, placed: Pod) -> None:
        """Put a pod where an earlier try had it."""
        self._snapshot.add_pod(placed)
        self._log.append((_Step.ALLOCATE, placed))

    def evict(self, pod: Pod) -> None:
        self._take_away(pod)
        self._log.append((_Step.EVICT, pod))

    def unevict(self, pod: Pod) -> None:
        self._put_back(pod)
        self._log.append((_Step.UNEVICT, pod))

    def set_node(self, node: Node) -> None:
        """Add a node, or replace the one of that name."""
        self._log.append((_Step.SET_NODE, (node.name, self.cache.node_table.node(node.name))))
        self._snapshot.set_node(node.name, node)

    def restrict(self, nodes: Mask | None) -> None:
        """Use only these nodes from now on. A rollback does not lift that."""
        if nodes is not None:
            self.restriction = nodes if self.restriction is None else self.restriction & nodes

    def reset_restriction(self, nodes: Mask | None) -> None:
        self.restriction = nodes

    def restrict_to_admitted(self, unit: SchedulingUnit) -> None:
        for plugin in self.framework.admits:
            if (nodes := plugin.allowed_nodes(unit)) is not None:
                self.restrict(nodes)
                self._restricted_for = plugin.restriction

    @contextmanager
    def focused(self, lead: Pod, nodes: Mask | None) -> Iterator[None]:
        """Keep the pods of one role to these nodes. A launcher need not run beside its workers."""
        before = self._focus
        self._focus = before if nodes is None else [*before, (role_of(lead), nodes)]
        try:
            yield
        finally:
            self._focus = before

    def in_service_for(self, pod: Pod) -> Mask:
        """Return the nodes that are in service for a pod, whatever their labels and GPUs."""
        nodes = self.cache.node_index.present if self.restriction is None else self.restriction
        return self.passing(nodes, pod, _IN_SERVICE_LATER if self._for_nomination else _IN_SERVICE)

    def eligible(self, pod: Pod) -> Mask:
        """Return the nodes on which a pod could start if they were empty and large enough."""
        nodes = self.cache.node_index.eligible(pod.requirements.constraints)
        nodes = self.passing(nodes, pod, _ELIGIBLE_LATER if self._for_nomination else _ELIGIBLE)
        for role, allowed in self._focus:
            if role == role_of(pod):
                nodes = nodes & allowed
        return nodes if self.restriction is None else nodes & self.restriction

    def open_to(self, pod: Pod) -> Mask:
        """Return the nodes that pass every filter but those that placing more pods could meet."""
        return self.passing(self.eligible(pod), pod, _OPEN)

    def permitted(self, pod: Pod) -> Mask:
        """Return the nodes that pass every filter, whatever they have free."""
        return self.passing(self.eligible(pod), pod, _PERMITTED)

    def feasible(self, pod: Pod) -> Mask:
        """Return the nodes on which a pod could start now."""
        return self.permitted(pod) & self.cache.node_table.fits(pod.requirements.request)

    def is_feasible_on(self, pod: Pod, row: int) -> bool:
        """Return the same for one node."""
        has_enough = self.cache.node_table.fits_on(pod.requirements.request, row)
        return has_enough and bool(self.permitted(pod)[row])

    def passing(self, nodes: Mask, pod: Pod, reads: Reads) -> Mask:
        """Return those of the nodes that pass the filters which read these things."""
        for plugin in self.framework.filters_reading(reads):
            if checks := plugin.checks(pod):
                nodes = passing_all(nodes, checks)
        return nodes

    def checks(self, pod: Pod, reads: Reads) -> list[Check]:
        """Return the checks of the filters which read these things."""
        return _checks(self.framework.filters_reading(reads), pod)

    def all_checks(self, pod: Pod) -> Iterator[Check]:
        """Yield the checks behind `permitted`, in the order in which a person rules nodes out."""
        yield from self.cache.node_index.checks(pod.constraints)
        yield from self.checks(pod, _ELIGIBLE_LATER if self._for_nomination else _ELIGIBLE)
        if self.restriction is not None:
            yield self._restricted_for, self.restriction
        yield from self.checks(pod, _PERMITTED)

    def placed_on(self, pod: Pod, row: int) -> Pod:
        """Return a pod with all that it would get on a node that is feasible for it."""
        request, table = pod.requirements.request, self.cache.node_table
        resolved = table.resolved_at(request, row) if request.varies else None
        assignment = self.framework.reserve(pod, resolved or request, row)
        if request.claims:
            pairs = zip(request.claims, assignment.claims, strict=False)
            own = (it for claim, it in pairs if it and not table.devices.is_held(claim.shared_as))
            resolved = with_devices(request, resolved, [use for each in own for use in each.uses])
        return replace(pod, assignment=assignment, resolved=resolved, started=self.cycle.now)

    def _take_away(self, pod: Pod) -> None:
        self._snapshot.remove_pod(pod)
        add_count(self.evicted, pod.uid, 1)

    def _put_back(self, pod: Pod) -> None:
        self._snapshot.add_pod(pod)
        add_count(self.evicted, pod.uid, -1)


def _checks(filters: Iterable[Filter], pod: Pod) -> list[Check]:
    return [check for plugin in filters for check in plugin.checks(pod)]
