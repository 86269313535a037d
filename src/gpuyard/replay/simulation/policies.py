"""gpuyard, and the baselines that it is compared with: each a profile and two autoscalers."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuyard.engine import (
    DEFAULT,
    FIFO,
    GANG_SCHEDULER,
    OBSERVER,
    SLURM,
    Engine,
    Profile,
    fixed_pools,
)
from gpuyard.model.queues import Queue
from gpuyard.model.resources import CARD
from gpuyard.model.updates import PutNode, SetQueues
from gpuyard.replay.model.trace import NodeLifetime, Scenario, ServiceTrace
from gpuyard.replay.simulation.pools.karpenter import Karpenter
from gpuyard.replay.simulation.pools.provisioners import ByGpuyard, Provisioner

_HIGHEST_PRIORITY = 2**31 - 1


class Policy(NamedTuple):
    """How one column of a comparison schedules, and who scales its nodes and replicas."""

    profile: Callable[[Scenario], Profile]
    queues: Callable[[Scenario], Sequence[Queue]]
    provisioner: type[Provisioner]
    autoscaler: str | None = None
    """None is KEDA for a service whose scenario has settings for it, and else the HPA."""

    def autoscaler_of(self, service: ServiceTrace) -> str:
        return self.autoscaler or ("keda" if service.keda else "hpa")


def _as_stated(scenario: Scenario) -> Sequence[Queue]:
    return scenario.queues


def _with_priorities_granted(scenario: Scenario) -> list[Queue]:
    """Under other gang schedulers a priority counts in full, unless the scenario caps it."""
    return [
        replace(queue, max_priority=_HIGHEST_PRIORITY) if queue.max_priority is None else queue
        for queue in scenario.queues
    ]


def _without_limits(scenario: Scenario) -> list[Queue]:
    return [replace(queue, limit={}) for queue in scenario.queues]


def _pools_by_guarantee(scenario: Scenario) -> Profile:
    """Give each queue with work its guarantee, and deal out the other GPUs by weight."""
    at_start = Engine(scenario.settings, OBSERVER)
    at_start.apply(SetQueues(scenario.queues), 0.0)
    for node in scenario.nodes:
        if scenario.lifetimes.get(node.name, NodeLifetime()).joins == -math.inf:
            at_start.apply(PutNode(node), 0.0)
    at_start.sync(0.0)
    names = dict.fromkeys(job.queue for job in scenario.jobs)
    names |= dict.fromkeys(service.queue for service in scenario.services)
    pools = {name: (at_start.status.used_and_guaranteed(name) or (0, 0))[1] for name in names}
    stated = {queue.name: queue for queue in scenario.queues}
    weights = {name: stated.get(name, Queue(name=name)).weight for name in names}
    rest, total = scenario.gpus * CARD - sum(pools.values()), sum(weights.values()) or 1
    return fixed_pools({name: pools[name] + int(rest * weights[name] / total) for name in names})


POLICIES = {
    "gpuyard": Policy(lambda _: DEFAULT, _as_stated, ByGpuyard, "gpuyard"),
    "hpa": Policy(lambda _: DEFAULT, _as_stated, ByGpuyard, "hpa"),
    "keda": Policy(lambda _: DEFAULT, _as_stated, ByGpuyard, "keda"),
    "fixed": Policy(lambda _: DEFAULT, _as_stated, ByGpuyard, "fixed"),
    "stack": Policy(lambda _: GANG_SCHEDULER, _with_priorities_granted, Karpenter),
    "backfill": Policy(lambda _: SLURM, _with_priorities_granted, Karpenter),
    "fifo": Policy(lambda _: FIFO, lambda _: (), Karpenter),
    "static": Policy(_pools_by_guarantee, _without_limits, Karpenter),
}
