"""Queues, scalers and pools from the very files that the cluster takes."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
from msgspec import field
from msgspec.structs import replace

from gpuyard.documents import Document, manifest_files, objects_in, read_documents
from gpuyard.engine.queues import QueueTree
from gpuyard.kube.gpu_pool import PoolSpec, to_pool
from gpuyard.kube.gpu_queue import API_VERSION, Fault, QueueSpec, to_queue
from gpuyard.kube.inference_scaler import ScalerSpec, to_scaler
from gpuyard.kube.objects import Fields, Named
from gpuyard.model.pools import Pool
from gpuyard.model.queues import Queue
from gpuyard.model.resources import GPU
from gpuyard.replay.trace import MOST_GPUS_A_NODE, unbounded

log = logging.getLogger(__name__)


T = TypeVar("T")


class Manifests(NamedTuple):
    queues: list[Queue]
    scalers: dict[str, ScalerSpec]
    pools: list[Pool]


class _Manifest(Fields, Generic[T], forbid_unknown_fields=True):
    metadata: Named
    kind: str
    api_version: str = API_VERSION
    spec: T | None = None
    status: object = field(default=None)


def read_manifests(paths: Iterable[Path]) -> Manifests:
    """Other kinds are passed over."""
    found: dict[str, dict[str, Any]] = {kind: {} for kind in _READERS}
    scaler_namespaces: dict[str, object] = {}
    for path in manifest_files(paths):
        if not (wanted := list(filter(_is_ours, objects_in(read_documents(path))))):
            log.warning("%s: there is no %s in it.", path, " or ".join(_READERS))
        for document in wanted:
            kind = document.data["kind"]
            name, read = _read(document, kind)
            namespace = document.data["metadata"].get("namespace")
            if kind == "InferenceScaler" and (
                scaler_namespaces.setdefault(name, namespace) != namespace
            ):
                log.warning("Several namespaces have a scaler %s. Replay takes the first.", name)
            elif found[kind].setdefault(name, read) is not read:
                raise document.error(
                    f"a second {_READERS[kind][0]} named {name}", "metadata", "name"
                )
    queues, scalers, pools = found.values()
    for name, fault in QueueTree(queues.values()).faults.items():
        log.warning("Queue %s: %s, so it stands at the top.", name, fault)
    return Manifests(list(queues.values()), scalers, list(pools.values()))


def _is_ours(document: Document) -> bool:
    kind = document.data["kind"]
    for ours in _READERS:
        if kind != ours and kind.lower() == ours.lower():
            raise document.error(f"it is spelt {ours}", "kind")
    return kind in _READERS


def _read(document: Document, kind: str) -> tuple[str, object]:
    _, spec_type, convert = _READERS[kind]
    manifest: _Manifest[Any] = document.parse(_Manifest[Any])
    if manifest.api_version != API_VERSION:
        raise document.error(f"a {kind} is of {API_VERSION}", "apiVersion")
    document.data["spec"] = manifest.spec or {}
    spec = document.parse(_Manifest[spec_type]).spec  # type: ignore[valid-type]
    faults = list(_unknown_fields(manifest.spec, msgspec.to_builtins(spec)))
    read = convert(manifest.metadata.name, spec, faults)
    for steps, problem in faults:
        raise document.error(problem, "spec", *steps)
    return manifest.metadata.name, read


def _unknown_fields(given: object, read: object, *steps: str | int) -> Iterator[Fault]:
    """Those that the API server would refuse."""
    if isinstance(given, list) and isinstance(read, list | tuple):
        given, read = dict(enumerate(given)), dict(enumerate(read))
    if isinstance(given, dict) and isinstance(read, dict):
        for key, value in given.items():
            if key in read:
                yield from _unknown_fields(value, read[key], *steps, key)
            else:
                yield (*steps, key), "there is no such field"


def _scaler(name: str, spec: ScalerSpec, faults: list[Fault]) -> ScalerSpec:
    to_scaler("", name, spec, faults)
    return spec


def _pool(name: str, spec: PoolSpec, faults: list[Fault]) -> Pool:
    pool = to_pool(name, spec, -math.inf, faults)
    for index, group in enumerate(pool.groups):
        if not (faults or (group.shape and group.shape.allocatable)):
            faults.append((("groups", index), "replay needs its `node`, with what that offers"))
        elif group.shape and group.shape.allocatable.get(GPU, 0) > MOST_GPUS_A_NODE:
            faults.append((("groups", index), f"a node has at most {MOST_GPUS_A_NODE:,} GPUs"))
    groups = (replace(it, shape=it.shape and unbounded(it.shape)) for it in pool.groups)
    return replace(pool, groups=tuple(groups))


_READERS: dict[str, tuple[str, type, Callable[[str, Any, list[Fault]], object]]] = {
    "GpuQueue": ("queue", QueueSpec, to_queue),
    "InferenceScaler": ("scaler", ScalerSpec, _scaler),
    "GpuPool": ("pool", PoolSpec, _pool),
}
