"""gpuyard's engine, and the baselines that it is compared with."""

from collections.abc import Callable
from typing import Protocol

from gpuyard.engine import explain, plan
from gpuyard.engine.cluster import Cluster
from gpuyard.model.actions import Plan
from gpuyard.model.waits import Wait
from gpuyard.replay.baselines import Fifo, Static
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


POLICIES: dict[str, Callable[[Cluster, Scenario], Policy]] = {
    "gpuyard": Gpuyard,
    "hpa": Gpuyard,
    "fifo": Fifo,
    "static": Static,
}
"""What places the pods. Under all but the first, an HPA sets the replicas of each service."""
