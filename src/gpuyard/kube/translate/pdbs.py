"""Translation of a PodDisruptionBudget to the model's."""

from msgspec import field

from gpuyard.kube.api.objects import Fields, LabelSelector, Object
from gpuyard.kube.translate.constraints import selector_of
from gpuyard.model.disruption import Pdb


class PdbSpec(Fields):
    """The spec of a PodDisruptionBudget."""

    selector: LabelSelector | None = None
    min_available: int | str | None = None
    max_unavailable: int | str | None = None
    unhealthy_pod_eviction_policy: str = "IfHealthyBudget"


class _PdbStatus(Fields):
    observed_generation: int = 0
    disruptions_allowed: int = 0
    current_healthy: int = 0
    desired_healthy: int = 0


class PdbObject(Object):
    """A PodDisruptionBudget as the API server has it."""

    spec: PdbSpec = field(default_factory=PdbSpec)
    status: _PdbStatus = field(default_factory=_PdbStatus)

    def to_pdb(self) -> Pdb | None:
        """Return the model's PDB, or None if it covers no pod.

        A stale status allows no eviction.
        """
        if self.spec.selector is None:
            return None
        is_current = self.status.observed_generation >= self.metadata.generation
        is_healthy = 0 < self.status.desired_healthy <= self.status.current_healthy
        always_allows = self.spec.unhealthy_pod_eviction_policy == "AlwaysAllow"
        return Pdb(
            name=self.metadata.name,
            namespace=self.metadata.namespace,
            selector=selector_of(self.spec.selector),
            allowed=self.status.disruptions_allowed if is_current else 0,
            guards_unready=not (always_allows or is_healthy),
        )
