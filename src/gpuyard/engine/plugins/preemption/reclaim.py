"""Taking a guarantee back from the queues that have borrowed it."""

from collections import Counter

import numpy as np

from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.cache.snapshot.queue_usage import QueueUsage
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.plugins.preemption.base import QuotaAwarePolicy
from gpuyard.engine.util.table import Table
from gpuyard.model.arrays import Mask
from gpuyard.model.nodes import CARD_MODEL
from gpuyard.model.pods import Pod
from gpuyard.model.resources import CARD


class Reclaim(QuotaAwarePolicy):
    """Work inside its guarantee evicts other queues' borrowed work, whatever the priorities."""

    code = "Reclaimed"
    explanation = "which is inside its guarantee, while this pod's queue is above its own"
    reclaims = is_for_guarantee = True

    def __init__(
        self, cycle: Cycle, unit: SchedulingUnit, moved_for: "Reclaim | None" = None
    ) -> None:
        """Work that is moved for a guarantee may take only what that guarantee could."""
        super().__init__(cycle, unit)
        self._exempt = set(moved_for._guarantors.values()) if moved_for else set()
        self._models = cycle.cache.node_index.label(CARD_MODEL)
        self._guarantors: dict[str | None, QueueUsage | None] = {
            model: next((it for it in self.queue.path if it.covers(unit.request, model)), None)
            for model in (None, *self._models.values)
        }
        """For each GPU model, the nearest queue on its path whose guarantee covers the unit."""

    @classmethod
    def applies(cls, cycle: Cycle, unit: SchedulingUnit) -> bool:
        return cycle.cache.quota.leaf(unit.workload.queue).is_guaranteed(unit.request)

    def guaranteed_nodes(self) -> Mask:
        return self._models.where(lambda model: self._guarantors[model] is not None)

    def candidates(self, running: Table) -> Mask:
        others = running["is_evictable"] & ~self.is_own(running)
        if any(each.models for each in self.queue.path):
            return others
        return others & self.may_be_borrowed(running)

    def allows(self, victims: list[Pod]) -> bool:
        pod, model = victims[0], self.model_of(victims[0])
        guarantor = self._guarantors[model]
        if guarantor is None or not {guarantor, *self._exempt}.isdisjoint(self.queue_of(pod).path):
            return False
        # A guarantee of this very model goes before one that any model could meet.
        theirs = self.levels_apart(pod)
        is_ours_by_name = model in guarantor.models and all(model not in it.models for it in theirs)
        return is_ours_by_name or self.is_borrowed(pod)

    def for_moved(self, moved: SchedulingUnit) -> "Reclaim | None":
        is_guaranteed = self.queue_of(moved.pods[0]).is_guaranteed(moved.request)
        return Reclaim(self.cycle, moved, moved_for=self) if is_guaranteed else None

    def for_repartition(self) -> "Reclaim | None":
        has_any = self.cache.node_index.has_partitioned_gpu
        return ReclaimPartitionedNodes(self.cycle, self.unit) if has_any else None


class ReclaimPartitionedNodes(Reclaim):
    """A guarantee empties a node of which more is partitioned than its users are guaranteed.

    One partition in use keeps a whole node from being repartitioned, so the queues on a node answer
    for all of its partitioned cards.
    """

    explanation = (
        "which is inside its guarantee, while more of this node's cards are partitioned than "
        "the guarantees of their users cover"
    )

    def __init__(self, cycle: Cycle, unit: SchedulingUnit) -> None:
        super().__init__(cycle, unit)
        self._nodes = self._borrowed_nodes() & self._affordable_nodes()

    def candidates(self, running: Table) -> Mask:
        return running["is_evictable"] & ~self.is_own(running) & self._nodes[running["row"]]

    def is_borrowed(self, pod: Pod) -> bool:
        return bool(pod.request.partition_gpu)

    def _borrowed_nodes(self) -> Mask:
        """Return the nodes whose partitioned cards their users' guarantees do not wholly cover.

        Unused guarantee is counted toward the idle partitions, on the fullest nodes first.
        """
        table, index = self.cache.node_table, self.cache.node_index
        borrowed, spent = np.zeros(len(table), np.bool_), Counter[QueueUsage]()
        rows = np.flatnonzero(index.partitioned_gpu * table.allocated_gpu)
        for row in rows[np.lexsort((index.name_order[rows], table.free_partition_gpu[rows]))]:
            used, model = Counter[QueueUsage](), None
            for pod in (it for it in table.pods[row].values() if it.request.partition_gpu):
                model = table.gpu_model_under(pod)
                used[self._payer(pod, model)] += pod.milli_gpu
            coverable = {
                it: max(0, n + it.unused_guarantee(model) - spent[it]) for it, n in used.items()
            }
            owed = int(table.free_partition_gpu[row]) + used.total()
            if sum(coverable.values()) < owed:
                borrowed[row] = True
                continue
            for payer, most in coverable.items():
                paid = min(most, owed)
                spent[payer] += paid - used[payer]
                owed -= paid
        return borrowed

    def _payer(self, pod: Pod, model: str | None) -> QueueUsage:
        return max(
            self.levels_apart(pod) or [self.queue], key=lambda it: it.unused_guarantee(model)
        )

    def _affordable_nodes(self) -> Mask:
        """Return the nodes whose partitioned cards the preemptor's own guarantee would cover.

        Any other would be reclaimed from it in turn.
        """
        table = self.cache.node_table
        if not any(pod.requirements.request.varies for pod in self.unit.minimum):
            return self.cache.node_index.present
        unused = np.zeros(len(table), np.int64)
        for model, guarantor in self._guarantors.items():
            if model and guarantor:
                unused[self._models.among([model])] = guarantor.unused_guarantee(model)
        return table.cards * CARD <= unused
