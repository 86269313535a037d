"""Queues and scalers from the very files that the cluster takes."""

import logging
from collections.abc import Iterable
from pathlib import Path

from msgspec import field

from gpuyard.documents import Document, read_documents
from gpuyard.engine.queues import QueueTree
from gpuyard.errors import InputError
from gpuyard.kube.gpu_queue import API_VERSION, Fault, QueueSpec, to_queue
from gpuyard.kube.inference_scaler import ScalerSpec, to_scaler
from gpuyard.kube.objects import Fields, Named
from gpuyard.model.queues import Queue

log = logging.getLogger(__name__)


class _StrictSpec(QueueSpec, forbid_unknown_fields=True):
    pass


class _Manifest(Fields, forbid_unknown_fields=True):
    metadata: Named
    kind: str
    api_version: str = API_VERSION
    spec: _StrictSpec | None = None
    status: object = field(default=None)


class _ScalerManifest(Fields):
    metadata: Named
    spec: ScalerSpec


def read_manifests(paths: Iterable[Path]) -> tuple[list[Queue], dict[str, ScalerSpec]]:
    """A folder stands for the manifests in it, as with kubectl. Other kinds are passed over."""
    queues: dict[str, Queue] = {}
    scalers: dict[str, ScalerSpec] = {}
    for path in dict.fromkeys(file.resolve() for given in paths for file in _files(given)):
        documents = [each for document in read_documents(path) for each in _objects(document)]
        wanted = [each for each in documents if each.data["kind"] == "GpuQueue"]
        scaling = [each for each in documents if each.data["kind"] == "InferenceScaler"]
        if not (wanted or scaling):
            log.warning("%s: there is no GpuQueue or InferenceScaler in it.", path)
        scalers.update(map(_scaler, scaling))
        for document in wanted:
            queue = _queue(document)
            if queues.setdefault(queue.name, queue) is not queue:
                raise document.error(f"a second queue named {queue.name}", "metadata", "name")
    for name, fault in QueueTree(queues.values()).faults.items():
        log.warning("Queue %s: %s, so it stands at the top.", name, fault)
    return list(queues.values()), scalers


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if files := sorted(
        each for each in path.iterdir() if each.suffix in (".yaml", ".yml", ".json")
    ):
        return files
    raise InputError(f"{path}: there are no manifests in this folder")


def _objects(document: Document) -> list[Document]:
    data = document.data
    if not isinstance(data, dict) or not isinstance(kind := data.get("kind"), str):
        raise document.error("a manifest needs a `kind`")
    if kind != "GpuQueue" and kind.lower() == "gpuqueue":
        raise document.error("it is spelt GpuQueue", "kind")
    if not (kind.endswith("List") and isinstance(data.get("items"), list)):
        return [document]
    items = (document.part("items", index) for index in range(len(data["items"])))
    return [each for item in items for each in _objects(item)]


def _queue(document: Document) -> Queue:
    manifest = document.parse(_Manifest)
    if manifest.api_version != API_VERSION:
        raise document.error(f"a GpuQueue is of {API_VERSION}", "apiVersion")
    faults: list[Fault] = []
    queue = to_queue(manifest.metadata.name, manifest.spec or QueueSpec(), faults)
    for steps, problem in faults:
        raise document.error(problem, "spec", *steps)
    return queue


def _scaler(document: Document) -> tuple[str, ScalerSpec]:
    manifest = document.parse(_ScalerManifest)
    faults: list[Fault] = []
    to_scaler("", manifest.metadata.name, manifest.spec, faults)
    for steps, problem in faults:
        raise document.error(problem, "spec", *steps)
    return manifest.metadata.name, manifest.spec
