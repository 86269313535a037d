"""Clearing a control plane between two situations, while no scheduler runs on it."""

import asyncio
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from benchmarks.situations.features import ADMISSION, JOBS, PRIORITIES
from gpuyard.kube.api.objects import Fields, Object
from gpuyard.kube.client.rest import Api, ApiError
from gpuyard.sandbox.cluster import Sandbox

_AT_ONCE = {"gracePeriodSeconds": 0, "propagationPolicy": "Background"}
_BUILT_IN = (
    JOBS,
    "/api/v1/pods",
    "/api/v1/persistentvolumeclaims",
    "/api/v1/persistentvolumes",
    "/apis/policy/v1/poddisruptionbudgets",
    "/apis/node.k8s.io/v1/runtimeclasses",
    "/api/v1/nodes",
)


class _Objects(Fields):
    items: list[Object]


class _Version(Fields):
    name: str
    storage: bool


class _Spec(Fields):
    group: str
    versions: list[_Version]


class _Definition(Object, kw_only=True):
    spec: _Spec

    @property
    def path(self) -> str:
        version = next(each.name for each in self.spec.versions if each.storage)
        return f"/apis/{self.spec.group}/{version}/{self.metadata.name.partition('.')[0]}"


class _Definitions(Fields):
    items: list[_Definition]


async def remove_leftovers(sandbox: Sandbox, folders_to_keep: Collection[Path]) -> None:
    api = sandbox.api
    for kind in "mutating", "validating":
        await api.delete(f"{ADMISSION}/{kind}webhookconfigurations")
    defined = await api.get("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", _Definitions)
    for path in *(each.path for each in defined.items), *_BUILT_IN:
        while found := (await api.get(path, _Objects)).items:
            await asyncio.gather(*(_remove(api, path, each) for each in found))
    for name in PRIORITIES:
        with suppress(ApiError):  # It was never made.
            await api.delete(f"/apis/scheduling.k8s.io/v1/priorityclasses/{name}")
    for each in sandbox.directory.iterdir():
        if each.is_dir() and each not in folders_to_keep:
            shutil.rmtree(each)


async def _remove(api: Api, collection: str, found: Object) -> None:
    version, _, plural = collection.replace("/namespaces/default", "").rpartition("/")
    scope = f"/namespaces/{found.metadata.namespace}" if found.metadata.namespace else ""
    path = f"{version}{scope}/{plural}/{found.metadata.name}"
    with suppress(ApiError):  # It has gone, or the API server still calls a webhook.
        if found.metadata.deletion_timestamp:
            await api.patch(path, {"metadata": {"finalizers": None}})
        await api.delete(path, _AT_ONCE)
