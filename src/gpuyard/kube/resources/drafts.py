"""Queues and scalers that are tried from files, before anything is installed."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from gpuyard.kube.resources.gpu_queue import QueueObject
from gpuyard.kube.resources.inference_scaler import ScalerObject
from gpuyard.kube.resources.manifests import read_resources

log = logging.getLogger(__name__)


@dataclass
class Drafts:
    queues: dict[str, QueueObject] = field(default_factory=dict)
    scalers: dict[str, ScalerObject] = field(default_factory=dict)


def read_drafts(paths: Iterable[Path]) -> Drafts:
    queues, scalers, pools = read_resources(paths)
    if pools:
        log.warning("A shadow buys no nodes, so GpuPools are passed over. Try them in replay.")
    return Drafts(
        {about.key: QueueObject(about, spec) for about, spec, _ in queues},
        {about.key: ScalerObject(about, spec) for about, spec, _ in scalers},
    )
