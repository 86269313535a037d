"""Evicting the work that backfills a reservation, once the reservation's own work can start."""

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.nominations import spare_key
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.plugins.preemption.base import QuotaAwarePolicy
from gpuyard.engine.util.table import Table
from gpuyard.model.arrays import Mask
from gpuyard.model.pods import Pod


class EndBackfill(QuotaAwarePolicy):
    """Work with a backfill reservation evicts the pods that started in its capacity."""

    code = "BackfillEnded"
    explanation = "for which it was reserved when this pod started"

    @staticmethod
    def reservation_key(unit: SchedulingUnit) -> str:
        return unit.workload.key

    @classmethod
    def applies(cls, cycle: Cycle, unit: SchedulingUnit) -> bool:
        return cls.reservation_key(unit) in cycle.cache.nominations.reservations

    @staticmethod
    def may_have_victims(cache: Cache) -> bool:
        return bool(cache.running.table["is_backfill"].any())

    def scope(self) -> Table:
        running = self.cache.running.table
        return running.where(running["is_backfill"])

    def candidates(self, running: Table) -> Mask:
        backfilling = running["is_evictable"] & running["is_backfill"]
        mask = backfilling & self.outranked(running, or_equal=True)
        of_pod, pods = self.cache.workloads.of_pod, self.cache.running.pods
        key, slots = self.reservation_key(self.unit), running.slots[mask].tolist()
        mask[mask] = [key in of_pod[pods[slot].uid].history.backfills for slot in slots]
        return mask


class EndSpareBackfill(EndBackfill):
    """A replica evicts the pods that started in its service's spare capacity, borrowed or not."""

    code = "YieldedToServing"
    explanation = "which is live inference, and whose spare capacity this pod had borrowed"

    @staticmethod
    def reservation_key(unit: SchedulingUnit) -> str:
        return spare_key(unit.pods[0].service)

    def allows(self, victims: list[Pod]) -> bool:
        return True
