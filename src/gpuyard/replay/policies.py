"""gpuyard's engine, and the baselines that it is compared with."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from gpuyard.engine import plan
from gpuyard.engine.cluster import Cluster
from gpuyard.engine.explaining import explain
from gpuyard.model.actions import Plan
from gpuyard.model.waits import Wait
from gpuyard.replay.baselines import Fifo, Static
from gpuyard.replay.gang_scheduler import GangScheduler
from gpuyard.replay.pools.buyers import Buyer, ByGpuyard
from gpuyard.replay.pools.karpenter import Karpenter
from gpuyard.replay.trace import Scenario


class Policy(Protocol):
    def plan(self, now: float) -> Plan: ...
    def waits(self, now: float) -> dict[str, Wait]: ...


class Gpuyard:
    def __init__(self, cluster: Cluster, scenario: Scenario) -> None:
        self._cluster = cluster
        cluster.set_queues(scenario.queues)

    def plan(self, now: float) -> Plan:
        return plan.plan(self._cluster, now)

    def waits(self, now: float) -> dict[str, Wait]:
        return explain.waits(self._cluster, now)


class Parts(NamedTuple):
    scheduler: Callable[[Cluster, Scenario], Policy]
    buyer: type[Buyer]
    uses_hpa: bool = True


POLICIES = {
    "gpuyard": Parts(Gpuyard, ByGpuyard, uses_hpa=False),
    "hpa": Parts(Gpuyard, ByGpuyard),
    "stack": Parts(GangScheduler, Karpenter),
    "fifo": Parts(Fifo, Karpenter),
    "static": Parts(Static, Karpenter),
}
