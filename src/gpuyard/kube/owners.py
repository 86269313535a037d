"""The objects above our pods. A kind is watched from the first time that a pod names it."""

import asyncio
import re
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from urllib.parse import quote

from gpuyard.kube.api import Api, ApiError, Backoff, RequestFailed
from gpuyard.kube.jobs import JobObject
from gpuyard.kube.keys import Source
from gpuyard.kube.objects import Fields, Metadata, Object, OwnerReference
from gpuyard.kube.watch import follow

_DEEPEST = 6
# A pod's author can write anything into an owner reference.
_GROUP_PATH = re.compile(r"/apis?/([a-z0-9][a-z0-9.-]*/)?v[a-z0-9]+")


class _Resource(Fields):
    name: str
    kind: str
    namespaced: bool


class _Resources(Fields):
    resources: list[_Resource]


class Owners:
    def __init__(
        self, api: Api, tasks: asyncio.TaskGroup, on_change: Callable[[str], object]
    ) -> None:
        """`on_change` is given the uid of each pod whose owners are now known, or have changed."""
        self._api, self._tasks, self._on_change = api, tasks, on_change
        self._kinds: dict[tuple[str, str], _Resource] = {}
        self._watched: dict[str, Object] = {}
        self._kept: dict[str, Object | None] = {}
        """What no watch has, for as long as a pod needs it. None is gone, or not ours to read."""
        self._dependants: dict[str, set[str]] = {}
        self._needs: dict[str, list[str]] = {}
        self._sought: set[str] = set()
        self.awaited: set[str] = set()
        """Owners whose first lookup is still under way."""

    def of(self, pod: Metadata) -> tuple[list[Source], OwnerReference | None]:
        """A pod's owners from the nearest up, and the next one if that is not known yet."""
        owners: list[Source] = []
        needed, reference = [], pod.controller
        while reference and len(owners) < _DEEPEST:
            needed.append(reference.uid)
            if reference.uid not in self._watched and reference.uid not in self._kept:
                self._need(pod.uid, needed)
                self._seek(reference, pod.namespace)
                return owners, reference
            if not (owner := self._watched.get(reference.uid) or self._kept[reference.uid]):
                break
            job = owner if isinstance(owner, JobObject) else None
            owners.append(Source(reference.kind, owner.metadata, job))
            reference = owner.metadata.controller
        self._need(pod.uid, needed)
        return owners, None

    def forget(self, pod_uid: str) -> None:
        self._need(pod_uid, [])

    def _need(self, pod_uid: str, uids: list[str]) -> None:
        for uid in uids:
            self._dependants.setdefault(uid, set()).add(pod_uid)
        for uid in set(self._needs.pop(pod_uid, ())).difference(uids):
            self._dependants[uid].discard(pod_uid)
            if not self._dependants[uid]:
                del self._dependants[uid]
                self._kept.pop(uid, None)
        if uids:
            self._needs[pod_uid] = uids

    def _seek(self, reference: OwnerReference, namespace: str) -> None:
        if reference.uid not in self._sought:
            self._sought.add(reference.uid)
            self.awaited.add(reference.uid)
            self._tasks.create_task(self._look_up(reference, namespace))

    async def _look_up(self, reference: OwnerReference, namespace: str) -> None:
        """Watches are not ordered with each other, so a pod can be seen before its owner."""
        uid, backoff = reference.uid, Backoff()
        while uid in self._dependants and uid not in self._watched and uid not in self._kept:
            try:
                owner = await self._fetch(reference, namespace)
                if uid in self._dependants:
                    self._kept[uid] = owner if owner and owner.metadata.uid == uid else None
            except RequestFailed:
                self.awaited.discard(uid)
                self._tell_dependants(uid)
                await backoff.wait()
        self._sought.discard(uid)
        self.awaited.discard(uid)
        self._tell_dependants(uid)

    async def _fetch(self, reference: OwnerReference, namespace: str) -> Object | None:
        version = reference.api_version
        group = f"/apis/{version}" if "/" in version else f"/api/{version}"
        try:
            if not (resource := await self._follow_kind(group, reference.kind)):
                return None
            scope = f"{group}/namespaces/{namespace}" if resource.namespaced else group
            name = quote(reference.name, safe="")
            return await self._api.get(
                f"{scope}/{resource.name}/{name}", _type_of(group, reference.kind)
            )
        except ApiError as error:
            if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN, HTTPStatus.BAD_REQUEST):
                return None
            raise

    async def _follow_kind(self, group: str, kind: str) -> _Resource | None:
        if (group, kind) not in self._kinds:
            if not _GROUP_PATH.fullmatch(group):
                return None
            for resource in (await self._api.get(group, _Resources)).resources:
                is_wanted = resource.kind == kind and "/" not in resource.name
                if is_wanted and (group, kind) not in self._kinds:
                    self._kinds[group, kind] = resource
                    path = f"{group}/{resource.name}"
                    watch = partial(follow, self._api, path, _type_of(group, kind))
                    self._tasks.create_task(watch(self._changed, lambda _: None, optional=True))
        return self._kinds.get((group, kind))

    def _changed(self, old: Object | None, new: Object | None) -> None:
        if new:
            self._watched[new.metadata.uid] = new
            if old is None or _stated(old) != _stated(new):
                self._tell_dependants(new.metadata.uid)
        elif old:
            self._watched.pop(old.metadata.uid, None)  # Each version's watch tells of it.
            if old.metadata.uid in self._dependants:
                self._kept[old.metadata.uid] = old

    def _tell_dependants(self, uid: str) -> None:
        for pod_uid in self._dependants.get(uid, ()):
            self._on_change(pod_uid)


def _type_of(group: str, kind: str) -> type[Object]:
    return JobObject if (group, kind) == ("/apis/batch/v1", "Job") else Object


def _stated(owner: Object) -> object:
    metadata = owner.metadata
    of_job = (owner.retries(), owner.left) if isinstance(owner, JobObject) else None
    return metadata.annotations, metadata.labels, metadata.owner_references, of_job
