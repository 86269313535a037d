"""What the pages need of a controller, or of its shadow. They only read it."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from gpuyard.kube.executors.hardware.gpu_monitor import Activity
from gpuyard.kube.executors.scaling.scalers import Scalers
from gpuyard.kube.informers.informers import Informers


class Loop(Protocol):
    """A control loop as the pages read it: a `Controller` or a `Shadow`."""

    informers: Informers
    scalers: Scalers

    @property
    def is_ready(self) -> bool: ...

    @property
    def leads(self) -> bool: ...

    @property
    def another_leads(self) -> bool: ...

    @property
    def is_known(self) -> bool:
        """Return whether it has read the whole cluster and planned, so that it has figures."""

    async def as_of(self) -> float | None:
        """Return when it was last known to be in step with the API server, in Unix seconds."""

    @property
    def activity(self) -> Mapping[str, Activity] | None:
        """Return the GPUs' activity by node, or None if DCGM is not read."""

    def decisions(self) -> Sequence[object]:
        """Return the newest first. As JSON each has a `time`, `kind`, `object` and `message`."""
