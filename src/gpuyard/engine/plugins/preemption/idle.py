"""Taking the GPUs of work that leaves them idle."""

import numpy as np

from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.plugins.preemption.base import QuotaAwarePolicy
from gpuyard.engine.util.table import Table
from gpuyard.model.arrays import Mask
from gpuyard.model.pods import Pod


class ReclaimIdle(QuotaAwarePolicy):
    """Any work with GPUs evicts pods that were warned of their queue's `idleTimeout` in vain."""

    code = "IdleReclaimed"
    explanation = "since this pod's GPUs have stayed idle past its queue's idleTimeout"

    @classmethod
    def applies(cls, cycle: Cycle, unit: SchedulingUnit) -> bool:
        return bool(cycle.cache.idle_gpus.reclaimable and unit.milli_gpu)

    def candidates(self, running: Table) -> Mask:
        slots = self.cache.running.slots
        idle = [slots[uid] for uid in self.cache.idle_gpus.reclaimable if uid in slots]
        return np.isin(running.slots, idle) & running["is_evictable"]

    def allows(self, victims: list[Pod]) -> bool:
        return True

    def could_reclaim_back(self, victims: list[Pod], placed: list[Pod]) -> bool:
        return False

    def backoff_for(self, victim: Pod) -> float:
        return self.queue_of(victim).idle_timeout or 0.0
