"""When a pod may be evicted, and what that costs it."""

from typing import ClassVar

from msgspec import Struct

from gpuyard.model.selectors import Selector


class DisruptionPolicy(Struct, frozen=True, cache_hash=True, kw_only=True):
    """What a pod states about preempting others and being preempted. Times are in seconds."""

    SHORT_GRACE: ClassVar[float] = 10.0

    preemptible: bool | None = None
    serving: bool = False
    expected_runtime: float | None = None
    checkpoint_interval: float | None = None
    may_evict: bool = True
    endless: bool = False
    """Its containers are restarted whenever they end."""
    retries: int | None = None
    """How many lost pods its owner will still replace. None is any number."""
    goes_whole: bool = False
    """Its owner survives only if all of its pods go together, even those above its minimum."""
    grace: float = 30.0

    @property
    def protected(self) -> bool:
        return self.preemptible is False

    @property
    def opts_in(self) -> bool:
        """Return whether it opts in to preemption: it is preemptible, or it checkpoints."""
        is_cheap_to_evict = self.preemptible or self.checkpoint_interval is not None
        return is_cheap_to_evict and not self.protected and not self.serving

    @property
    def takes_spot(self) -> bool:
        return self.opts_in or self.preemptible is True

    @property
    def leaves_at_once(self) -> bool:
        """Return whether it opts in to preemption and has a short grace period."""
        return self.opts_in and self.grace <= self.SHORT_GRACE


class Pdb(Struct, frozen=True, kw_only=True):
    """A PodDisruptionBudget."""

    name: str
    namespace: str
    selector: Selector
    allowed: int
    guards_unready: bool = True
    """False while the API server would evict a pod that is not Ready, whatever is allowed."""
