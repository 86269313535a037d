"""The answer to `gpuyard status`."""

import time

from msgspec.structs import replace

from gpuyard.kube.executors.scaling.scalers import Scalers
from gpuyard.kube.informers import overview
from gpuyard.kube.informers.informers import Informers


async def answer_status(
    informers: Informers, scalers: Scalers, namespace: str | None, _: dict[str, str]
) -> overview.Overview:
    """Return one namespace's work and the figures of its queues, or with None everything."""
    informers.catch_up()
    informers.engine.sync(now := time.time())
    found = await overview.overview(informers, now, namespace)
    return replace(
        found, services=[it for it in scalers.advice() if namespace in (None, it["namespace"])]
    )
