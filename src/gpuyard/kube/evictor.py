"""Carrying out an eviction, through the API that honours disruption budgets."""

import asyncio
import logging

from gpuyard.kube.api import Api, ApiError, Backoff, RequestFailed
from gpuyard.kube.events import Events
from gpuyard.kube.view import View
from gpuyard.model.actions import Evict

log = logging.getLogger(__name__)


class Evictor:
    def __init__(self, api: Api, view: View, events: Events) -> None:
        self._api, self._view, self._events = api, view, events

    async def evict(self, action: Evict) -> None:
        log.info("Evicting %s: %s", ", ".join(pod.name for pod in action.pods), action.message)
        await asyncio.gather(*(self._evict(pod.uid, action) for pod in action.pods))

    async def _evict(self, uid: str, action: Evict) -> None:
        backoff, has_complained = Backoff(), False
        while uid in self._view.evicting:
            pod = self._view.pods[uid]
            eviction = {
                "apiVersion": "policy/v1",
                "kind": "Eviction",
                "metadata": {"name": pod.metadata.name},
                "deleteOptions": {"preconditions": {"uid": uid}},
            }
            try:
                await self._api.post(f"{pod.path}/eviction", eviction)
            except RequestFailed as error:
                await backoff.wait()
                if (
                    isinstance(error, ApiError)
                    and uid in self._view.evicting
                    and not has_complained
                ):
                    has_complained = True
                    message = f"{action.message} But it cannot be evicted: {error.message}"
                    self._events.warn("Pod", pod.metadata, "EvictionBlocked", message)
            else:
                self._events.note("Pod", pod.metadata, action.code, action.message)
                return
