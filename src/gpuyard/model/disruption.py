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


def most_cautious(stated: set[DisruptionPolicy]) -> DisruptionPolicy:
    """Merge a gang's policies. It is evicted as one, so it may be only if all of its pods may."""
    if len(stated) == 1:
        return next(iter(stated))

    def longest(times: list[float | None]) -> float | None:
        return None if None in times else max(filter(None, times), default=None)

    preemptible = None
    if any(each.protected for each in stated):
        preemptible = False
    elif all(each.opts_in for each in stated):
        preemptible = True
    retries = [each.retries for each in stated if each.retries is not None]
    return DisruptionPolicy(
        preemptible=preemptible,
        serving=any(each.serving for each in stated),
        expected_runtime=longest([each.expected_runtime for each in stated]),
        checkpoint_interval=longest([each.checkpoint_interval for each in stated]),
        may_evict=all(each.may_evict for each in stated),
        endless=any(each.endless for each in stated),
        retries=min(retries, default=None),
        goes_whole=any(each.goes_whole for each in stated),
        grace=max(each.grace for each in stated),
    )


class Pdb(Struct, frozen=True, kw_only=True):
    """A PodDisruptionBudget."""

    name: str
    namespace: str
    selector: Selector
    allowed: int
    guards_unready: bool = True
    """False while the API server would evict a pod that is not Ready, whatever is allowed."""
