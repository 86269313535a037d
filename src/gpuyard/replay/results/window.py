"""The one span of time over which all the columns of a comparison are measured."""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from gpuyard.replay.inputs.observed import ACTUAL
from gpuyard.replay.results.summary import PolicySummary

MeanGpus = Callable[[float, float], float]
"""Returns the mean number of a cluster's own GPUs between two moments."""


def over_one_window(
    policies: Mapping[str, PolicySummary], owned: Mapping[str, MeanGpus]
) -> dict[str, PolicySummary]:
    """Return the figures with their use taken from the first event of any policy to the last."""
    start = min((each.start for each in policies.values()), default=0.0)
    end = max((each.start + each.makespan for each in policies.values()), default=0.0)
    return {
        name: _widened(each, start, end, owned[name], name == ACTUAL)
        for name, each in policies.items()
    }


def _widened(
    figures: PolicySummary, start: float, end: float, owned: MeanGpus, is_actual: bool
) -> PolicySummary:
    own_end = figures.start + figures.makespan
    if (figures.start, own_end) == (start, end):
        return figures
    had = figures.mean_gpus * figures.makespan
    has = had + sum(owned(a, b) * (b - a) for a, b in [(start, figures.start), (own_end, end)])
    # Jobs that never end go on holding GPUs. What really ran on is in no column's work.
    kept = 0.0 if is_actual else figures.gpus_held_at_end * (end - own_end)

    def widened(share: float | None) -> float | None:
        return round(((share or 0.0) * had + kept) / has, 6) if has else None

    return replace(
        figures,
        mean_gpus=round(has / (end - start), 3),
        gpu_held=widened(figures.gpu_held),
        gpu_use=widened(figures.gpu_use),
    )
