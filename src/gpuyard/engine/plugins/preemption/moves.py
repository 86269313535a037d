"""The policies whose victims are nominated to other nodes, and so lose only their progress."""

import numpy as np

from gpuyard.engine.cache.eviction_loss import unsaved_seconds
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.statement import Statement
from gpuyard.engine.plugins.preemption.base import QuotaAwarePolicy
from gpuyard.engine.plugins.preemption.voluntary import VoluntaryPolicy
from gpuyard.engine.util import tuning
from gpuyard.engine.util.table import Table
from gpuyard.model.arrays import Mask
from gpuyard.model.pods import Pod
from gpuyard.model.resources import CARD, GPU


class MoveForGuarantee(QuotaAwarePolicy):
    """Work inside its guarantee moves any batch work that is in its way, guaranteed or not."""

    code = "Moved"
    explanation = "which is inside its guarantee. This pod is nominated to another node"
    moves = is_for_guarantee = True

    def candidates(self, running: Table) -> Mask:
        return _movable(running) & (~self.is_own(running) | self.outranked(running, or_equal=True))

    def allows(self, victims: list[Pod]) -> bool:
        # A pod that names its node chooses its victim, so it could chase one for ever.
        was_evicted = self.cache.workloads.of_pod[victims[0].uid].history.was_evicted
        is_chased = was_evicted and any(pod.constraints.names_nodes for pod in self.unit.minimum)
        return not is_chased or super().allows(victims)


class MoveCheaperWork(MoveForGuarantee):
    """It moves small, young work that stops as quickly, to spare a borrower that has run long."""

    explanation = (
        "which is inside its guarantee. This pod loses far less than a borrower would, and is "
        "nominated to another node"
    )

    def __init__(self, cycle: Cycle, unit: SchedulingUnit, longest_grace: float) -> None:
        super().__init__(cycle, unit)
        self._longest_grace = longest_grace

    def candidates(self, running: Table) -> Mask:
        is_small = running["workload_gpu"] < self.unit.largest_pod.milli_gpu
        is_quick = (running["grace"] <= self._longest_grace) & ~running["spends_retry"]
        is_young = unsaved_seconds(running, self.now) < tuning.LOST_ENOUGH
        may_go = np.minimum(running["restartable_from"], running["voluntary_from"]) <= self.now
        return is_small & is_quick & is_young & may_go & super().candidates(running)


class Defragment(VoluntaryPolicy):
    """Work for which enough GPUs are free, but scattered, moves work that has opted in."""

    code = "Moved"
    explanation = (
        "since the free GPUs were too scattered for it. This pod is nominated to another node"
    )
    moves = True

    def __init__(self, cycle: Cycle, unit: SchedulingUnit) -> None:
        super().__init__(cycle, unit)
        table = cycle.cache.node_table
        with Statement(cycle, cycle.cache.nominations.reserved_for(unit.workload.key)):
            self._largest_gap = np.maximum(table.free[GPU] * CARD, table.largest_fraction()).max()

    @classmethod
    def applies(cls, cycle: Cycle, unit: SchedulingUnit) -> bool:
        cache = cycle.cache
        return cache.running.has_opted_in and unit.milli_gpu <= cache.snapshot.free_gpu_bound()

    def candidates(self, running: Table) -> Mask:
        return _movable(running) & self.volunteers(running) & (running["gpu"] <= self._largest_gap)

    def allows(self, victims: list[Pod]) -> bool:
        return True


def _movable(running: Table) -> Mask:
    return running["is_evictable"] & ~(running["is_serving"] | running["is_last_choice"])
