"""The pods of one workload that are scheduled at one time."""

from bisect import bisect_right
from dataclasses import dataclass
from operator import attrgetter

from gpuyard.engine.cache.nominations import spare_key
from gpuyard.engine.cache.snapshot.queue_usage import total_request
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.engine.util import tuning
from gpuyard.model.pods import Pod
from gpuyard.model.queues import GPUS, Quota


@dataclass(slots=True, eq=False)
class SchedulingUnit:
    """Waiting pods of one workload, `count` of which must start together."""

    workload: Workload
    pods: list[Pod]
    count: int
    is_elastic: bool
    """Its pods are above a gang's minimum, and start one by one."""
    minimum: list[Pod]
    """The first `count` of its pods."""
    request: Quota
    """What those request together."""
    milli_gpu: int
    runtime_tier: int
    """How many of `RUNTIME_TIERS` its workload has run for."""
    arrival: tuple[float, int, str]
    """Its place in the order of submission."""
    kinds: tuple[str, ...] = ()
    """What its runtime is predicted by."""

    @classmethod
    def of(
        cls, workload: Workload, pods: list[Pod], count: int, is_elastic: bool = False
    ) -> "SchedulingUnit":
        minimum = pods[:count]
        request, tier = (
            total_request(minimum),
            bisect_right(tuning.RUNTIME_TIERS, workload.ran_before),
        )
        arrival = workload.submitted + workload.held_for, workload.serial, pods[0].uid
        return cls(
            workload, pods, count, is_elastic, minimum, request, request[GPUS], tier, arrival
        )

    @property
    def completes_gang(self) -> bool:
        """Return whether its gang runs with pods missing, and so wastes all that it has."""
        return bool(self.workload.running) and not self.is_elastic

    @property
    def is_spare(self) -> bool:
        """Return whether it is for a service's spare capacity, so that no pod will start for it."""
        return self.workload.key == spare_key(self.pods[0].service)

    @property
    def largest_pod(self) -> Pod:
        return max(self.minimum, key=attrgetter("size"))
