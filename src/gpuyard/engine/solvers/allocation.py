"""Placing a scheduling unit in capacity that is free."""

from collections.abc import Hashable, Sequence

from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.statement import Statement
from gpuyard.engine.solvers.placement import best_feasible_row, place
from gpuyard.model.pods import Pod

# Elastic pods start this part at a time for speed, which still lets other queues have their turn.
_ELASTIC_BATCHES = 32


def find_placement(
    cycle: Cycle, unit: SchedulingUnit, without: Sequence[Pod] = (), for_nomination: bool = False
) -> list[Pod]:
    """Return a unit's oldest pods on their nodes, or else any that fit, or nothing if too few do.

    The pods `without` are taken to be gone.
    """
    workload = unit.workload
    with Statement.for_unit(cycle, unit, without, for_nomination) as statement:
        is_admitted = not cycle.framework.refusal(workload, unit.minimum)
        if is_admitted and len(unit.pods) == 1:  # No other pod need see it placed.
            row = best_feasible_row(statement, unit.pods[0])
            return [] if row is None else [statement.placed_on(unit.pods[0], row)]
        if is_admitted and place(statement, unit.minimum):
            if unit.is_elastic:
                _place_any(statement, workload, unit.pods[1 : len(unit.pods) // _ELASTIC_BATCHES])
        elif not unit.is_elastic and unit.count < len(unit.pods):
            required = workload.required
            pods = sorted(unit.pods, key=lambda pod: (pod.uid not in required, pod.size))
            _place_any(statement, workload, pods, most=unit.count)
            if not required & {it.uid for it in pods} <= {it.uid for it in statement.placed}:
                return []
        placed = statement.placed
        return placed if len(placed) >= unit.count else []


def _place_any(
    statement: Statement, workload: Workload, pods: list[Pod], most: int | None = None
) -> None:
    framework, placed = statement.framework, statement.placed
    refused: set[Hashable] = set()
    for pod in pods:
        if len(placed) == most:
            return
        if (signature := framework.signature(pod)) in refused:
            continue
        if not framework.refusal(workload, [pod], placed) and place(statement, [pod]):
            placed.append(pod)
        else:
            refused.add(signature)
