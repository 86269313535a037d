"""Keeping the Job controller from counting an eviction of ours as a failure."""

import asyncio
import logging
from collections.abc import Callable

from gpuyard.documents import Manifest
from gpuyard.kube.api import job_tracking
from gpuyard.kube.api.objects import PodObject
from gpuyard.kube.client.rest import Api, Backoff, RequestFailed
from gpuyard.kube.informers.informers import Informers

log = logging.getLogger(__name__)

_TRIES = 4


class JobTracker:
    """Takes the tracking finalizer off a victim, and puts it back on one that stays after all."""

    def __init__(self, api: Api, informers: Informers, tasks: asyncio.TaskGroup) -> None:
        self._api, self._informers, self._tasks = api, informers, tasks
        self._mending: set[str] = set()

    async def untrack(self, pod: PodObject) -> None:
        """Raise RequestFailed if that is refused. A pod that has ended is left to be counted."""
        await self._patch(pod, _is_live, job_tracking.untracking)

    def track_again(self, pod: PodObject) -> None:
        """Undo `untrack` in the background, unless the pod is going."""
        if (uid := pod.metadata.uid) not in self._mending:
            self._mending.add(uid)
            task = self._tasks.create_task(self._track_again(pod))
            task.add_done_callback(lambda _: self._mending.remove(uid))

    def track_all_again(self) -> None:
        """Mend the pods that are untracked, and are not being evicted."""
        for pod in filter(job_tracking.is_left_untracked, self._informers.pods.values()):
            self.track_again(pod)

    async def _track_again(self, pod: PodObject) -> None:
        uid, backoff = pod.metadata.uid, Backoff(first=0.5, longest=60.0)
        while uid in self._informers.pods:
            try:
                if uid not in self._informers.assumed.evictions:  # It may be a victim once more.
                    fresh = await self._api.get(pod.path, PodObject)
                    await self._patch(fresh, job_tracking.is_left_untracked, job_tracking.tracking)
                    return
            except RequestFailed as error:
                log.warning("The Job of %s does not count it yet: %s", pod.metadata.key, error)
            await backoff.wait()

    async def _patch(
        self,
        pod: PodObject,
        is_due: Callable[[PodObject], bool],
        patch_for: Callable[[PodObject], Manifest],
    ) -> None:
        uid = pod.metadata.uid
        for tries_left in reversed(range(_TRIES)):
            if pod.metadata.uid != uid or not is_due(pod):
                return
            try:
                await self._api.patch(pod.path, patch_for(pod), "strategic")
                return
            except RequestFailed as error:
                if not (error.is_conflict and tries_left):
                    raise
            pod = await self._api.get(pod.path, PodObject)


def _is_live(pod: PodObject) -> bool:
    return not (pod.has_ended or pod.metadata.deletion_timestamp)
