"""The ready pods of the namespaces that have callers, with one watch for all routes of each."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpuyard.kube.api.objects import PodObject
from gpuyard.kube.api.store import Store
from gpuyard.kube.client.rest import Api
from gpuyard.kube.client.watch import list_and_watch

Follower = Callable[[PodObject | None, PodObject | None], object]
"""Is given a pod as it was and as it is. The second is None if the pod is not ready, or is gone."""

_RUNNING = {"fieldSelector": "status.phase=Running"}


class _Namespace:
    def __init__(self) -> None:
        self.ready, self.followers = Store[PodObject](), list[Follower]()

    def note(self, old: PodObject | None, new: PodObject | None) -> None:
        if new and (new.metadata.deletion_timestamp or not new.is_ready):
            new = None
        if new or (old and old.metadata.key in self.ready):
            self.ready.apply(old, new)
            for follower in self.followers:
                follower(old, new)


class ReadyPods:
    """Reads pods and not EndpointSlices, in which a tenant may be able to write any address."""

    def __init__(self, api: Api, tasks: asyncio.TaskGroup) -> None:
        self._api, self._tasks = api, tasks
        self._watched: dict[str, tuple[_Namespace, asyncio.Task[object]]] = {}

    @contextmanager
    def followed(self, name: str, follower: Follower) -> Iterator[None]:
        """Tell the follower of a namespace's ready pods, and of their changes during the block."""
        if name not in self._watched:
            path, new = f"/api/v1/namespaces/{name}/pods", _Namespace()
            watch = list_and_watch(self._api, path, PodObject, new.note, lambda _: None, _RUNNING)
            self._watched[name] = new, self._tasks.create_task(watch)
        namespace, task = self._watched[name]
        namespace.followers.append(follower)
        for pod in namespace.ready.values():
            follower(None, pod)
        try:
            yield
        finally:
            namespace.followers.remove(follower)
            if not namespace.followers:
                del self._watched[name]
                task.cancel()
