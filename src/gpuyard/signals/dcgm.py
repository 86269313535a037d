"""The DCGM exporter's samples, tied to the pods that hold the GPUs."""

from collections.abc import Iterable
from statistics import fmean

from gpuyard.model.readings import GpuUse
from gpuyard.signals.series import Sample

PORT = 9400
TENSOR_ACTIVITY = "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE"
MEMORY_USED, MEMORY_FREE = "DCGM_FI_DEV_FB_USED", "DCGM_FI_DEV_FB_FREE"
NAMES = TENSOR_ACTIVITY, MEMORY_USED, MEMORY_FREE


def use_of(samples: Iterable[Sample], namespace: str, pod: str) -> GpuUse:
    values: dict[str, dict[object, float]] = {name: {} for name in NAMES}
    for sample in samples:
        if sample.name in values and _holder(sample) == (namespace, pod):
            device = tuple(map(sample.labels.get, ("UUID", "gpu", "GPU_I_ID")))
            values[sample.name][device] = sample.sound
    activity, used, free = (values[name].values() for name in NAMES)
    memory = sum(used) + sum(free) if used and free else 0
    return GpuUse(fmean(activity) if activity else None, sum(used) / memory if memory else None)


def _holder(sample: Sample) -> tuple[str | None, str | None]:
    """Unless Prometheus honours the exporter's labels, `pod` is the exporter itself."""
    prefix = "exported_" if sample.labels.get("exported_pod") else ""
    return sample.labels.get(f"{prefix}namespace"), sample.labels.get(f"{prefix}pod")
