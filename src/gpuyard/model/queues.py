"""A team's claim on the cluster, and the terms on which its work runs."""

from collections.abc import Mapping
from typing import ClassVar

from msgspec import Struct

from gpuyard.model.brakes import Rations
from gpuyard.model.nodes import Autoscaler
from gpuyard.model.resources import describe, describe_gpus
from gpuyard.model.selectors import Labels, Selector

GPUS = "gpu"
"""The quota key for all GPUs. The others are `gpu/<model>`, `cpu` and `memory`."""

Quota = Mapping[str, int]
"""GPUs are in milli-GPU."""


def model_key(model: str | None) -> str:
    return f"{GPUS}/{model or ''}"


def model_of(key: str) -> str | None:
    return key.removeprefix(model_key(None)) if key.startswith(model_key(None)) else None


def describe_quota(key: str, amount: int) -> str:
    if model := model_of(key):
        return describe_gpus(amount).replace(" ", f" {model} ")
    return describe_gpus(amount) if key == GPUS else describe(key, amount)


def own_queue(namespace: str) -> str:
    """The queue of a namespace that is in none. No GpuQueue can have a slash in its name."""
    return f"namespace/{namespace}"


class Queue(Struct, frozen=True, kw_only=True):
    name: str
    parent: str | None = None
    namespaces: tuple[str, ...] = ()
    """Names, or patterns with `*` and `?`."""
    guarantee: Quota = {}
    limit: Quota = {}
    weight: float = 1.0
    min_runtime: float | None = None
    max_priority: int | None = None
    pod_defaults: Mapping[str, str] = {}
    node_selector: Labels = {}
    mig_profiles: tuple[str, ...] = ()
    idle_timeout: float | None = None


class Terms(Struct, frozen=True, cache_hash=True, kw_only=True):
    """What a pod says about taking room from others, and about giving its own up."""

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
    grace: float = 30.0

    @property
    def protected(self) -> bool:
        return self.preemptible is False

    @property
    def yields(self) -> bool:
        """Whether it has said that an eviction costs it little."""
        is_willing = self.preemptible or self.checkpoint_interval is not None
        return is_willing and not self.protected and not self.serving

    @property
    def takes_spot(self) -> bool:
        return self.yields or self.preemptible is True

    @property
    def leaves_at_once(self) -> bool:
        return self.yields and self.grace <= self.SHORT_GRACE


class Budget(Struct, frozen=True, kw_only=True):
    """A PodDisruptionBudget."""

    name: str
    namespace: str
    selector: Selector
    allowed: int


class Settings(Struct, frozen=True, kw_only=True):
    usage_half_life: float = 86_400.0
    override_budgets_after: float | None = None
    """How long a disruption budget may keep a queue from its guarantee. None is for ever."""
    node_autoscaler: Autoscaler | None = None
    """None goes by the nodes' labels."""
    quarantine_budget: float = 0.2
    """The share of the GPU nodes that we may set aside on our own judgement. One always may be."""
    reshape_timeout: float = 600.0
    mixes_layouts: bool = False
    """We may add layouts of our own to the MIG manager's."""
    rations: Rations = Rations()
