"""Queues and scalers that are tried from files, before anything is installed."""

from dataclasses import dataclass, field

from gpuyard.kube.gpu_queue import QueueObject
from gpuyard.kube.inference_scaler import ScalerObject


@dataclass
class Drafts:
    queues: dict[str, QueueObject] = field(default_factory=dict)
    scalers: dict[str, ScalerObject] = field(default_factory=dict)


def read_drafts(paths: object) -> Drafts:
    return Drafts()
