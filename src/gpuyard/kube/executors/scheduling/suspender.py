"""Suspending an owner that an eviction could fail, and resuming it once its pods have stopped."""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial

from cachetools import TTLCache

from gpuyard.documents import Manifest
from gpuyard.kube.api.objects import Metadata, Object, PodObject
from gpuyard.kube.api.suspension import AS_MANAGER, SUSPENDABLE, SUSPENDED, SuspendableKind
from gpuyard.kube.client.listing import list_objects
from gpuyard.kube.client.rest import Api, Backoff, RequestFailed
from gpuyard.kube.informers.informers import Informers

log = logging.getLogger(__name__)

_TRIES = 4
_LOOK_AGAIN_AFTER = 30.0
# The operator's cache may still show a pod that ours does not, and it would count that as failed.
OPERATOR_LAG = 1.0
# An API server that has just started may not serve a kind yet.
_NOT_INSTALLED_FOR = 600.0


class Suspender:
    """Every owner that it suspends is resumed, by this process or by the next leader."""

    def __init__(self, api: Api, informers: Informers, tasks: asyncio.TaskGroup) -> None:
        self._api, self._informers, self._tasks = api, informers, tasks
        self._resuming: dict[str, asyncio.Task[None]] = {}
        self._not_installed = TTLCache[SuspendableKind, None](
            len(SUSPENDABLE), _NOT_INSTALLED_FOR, time.monotonic
        )

    async def suspend(self, kind: SuspendableKind, owner: Metadata) -> bool:
        """Return whether it will now delete its pods. Raise RequestFailed if that is refused.

        An owner that is suspended already is left as it is.
        """
        path = kind.path(owner.namespace, owner.name)
        self._not_installed.pop(kind, None)
        try:
            for tries_left in reversed(range(_TRIES)):
                found = await self._api.get(path, Manifest)
                if found["metadata"]["uid"] != owner.uid or kind.has_finished(found):
                    return False
                if kind.is_suspended(found):
                    break
                try:
                    await self._api.patch(path, kind.suspending(found), params=AS_MANAGER)
                    break
                except RequestFailed as error:
                    if not (error.is_conflict and tries_left):
                        raise
        finally:  # A call with no answer may have worked.
            self._resume_soon(kind, owner)
        return True

    async def resume_all(self) -> None:
        """Take up the owners that have our label, and that nothing is about to resume."""
        kinds = (each for each in SUSPENDABLE.values() if each not in self._not_installed)
        await asyncio.gather(*map(self._find_suspended, kinds))

    async def _find_suspended(self, kind: SuspendableKind) -> None:
        try:
            left = await list_objects(self._api, kind.path(), Object, {"labelSelector": SUSPENDED})
        except RequestFailed as error:
            if error.is_missing:
                self._not_installed[kind] = None
            return  # One broken kind must not stop scheduling, and the next look is soon.
        for each in left:
            if each.metadata.uid not in self._resuming:
                self._resume_soon(kind, each.metadata)

    def _resume_soon(self, kind: SuspendableKind, owner: Metadata) -> None:
        if earlier := self._resuming.get(owner.uid):
            earlier.cancel()
        task = self._resuming[owner.uid] = self._tasks.create_task(self._resume(kind, owner))

        def forget(_: object) -> None:
            if self._resuming.get(owner.uid) is task:
                del self._resuming[owner.uid]

        task.add_done_callback(forget)

    async def _resume(self, kind: SuspendableKind, owner: Metadata) -> None:
        path, backoff = kind.path(owner.namespace, owner.name), Backoff(first=0.2, longest=30.0)
        has_waited = False
        while True:
            try:
                found = await self._api.get(path, Manifest)
                labels = found["metadata"].get("labels", {})
                if found["metadata"]["uid"] != owner.uid or SUSPENDED not in labels:
                    return
                if kind.is_stopping(found) and not has_waited:
                    with suppress(TimeoutError):  # It may finish meanwhile, and keep its pods.
                        async with asyncio.timeout(_LOOK_AGAIN_AFTER):
                            await self._wait_for_pods(owner)
                            has_waited = True
                    continue
                if kind.has_noticed(found) or not kind.is_stopping(found):
                    await self._api.patch(path, kind.resuming(found), params=AS_MANAGER)
                    log.info("Resumed %s %s", kind.kind, owner.key)
                    return
            except RequestFailed as error:
                if error.is_missing:
                    return
                if not (error.may_pass or error.is_conflict):
                    log.warning("%s %s cannot be resumed yet: %s", kind.kind, owner.key, error)
            await backoff.wait()

    async def _wait_for_pods(self, owner: Metadata) -> None:
        """Wait until the owner has no pod, and has had time to see that."""
        pods = self._informers.pods

        def of_owner() -> list[str]:
            return [uid for uid, pod in pods.items() if holds_up_resuming(pod, owner)]

        left = of_owner()
        while True:
            await self._informers.until(partial(pods.keys().isdisjoint, left))
            await asyncio.sleep(OPERATOR_LAG)
            if not (left := of_owner()):
                return


def holds_up_resuming(pod: PodObject, owner: Metadata) -> bool:
    """Return whether a resumed owner would take this pod for one of its own that has failed."""
    about = pod.metadata
    is_kept = pod.has_ended and not about.deletion_timestamp  # mpi-operator may never delete it.
    return about.namespace == owner.namespace and about.is_owned_by(owner) and not is_kept
