"""From standing by to leading."""

import asyncio
import time
from typing import NoReturn

from msgspec import Struct

from gpuyard.kube.client.api import Api, Backoff, RequestFailed
from gpuyard.kube.client.listing import list_objects
from gpuyard.kube.events import Events
from gpuyard.kube.leading.election import Election
from gpuyard.kube.view import View

_CATCH_UP_EVERY = 0.5


class _Uid(Struct):
    uid: str


class _Named(Struct):
    metadata: _Uid


async def stand_by(view: View, events: Events, election: Election) -> None:
    """Returns once this process leads."""
    warming = asyncio.create_task(_keep_warm(view, events, election))
    try:
        await election.win()
    finally:
        warming.cancel()


async def see_what_was_done(api: Api, view: View) -> None:
    """By the last leader, up to its last moment."""
    await view.until(lambda: view.is_complete)
    await _until_binds_show(api, view)
    view.cluster.reread_node_records()


async def _keep_warm(view: View, events: Events, election: Election) -> NoReturn:
    while True:
        await asyncio.sleep(_CATCH_UP_EVERY)
        view.catch_up()
        view.cluster.now = time.time()
        view.cluster.catch_up()
        if election.leader:
            events.discard()  # The leader has told of the same.


async def _until_binds_show(api: Api, view: View) -> None:
    """A watch can lag, and the room of a pod that has just been bound would look free."""
    unbound = {uid for uid, pod in view.pods.items() if not pod.spec.node_name}
    backoff = Backoff(longest=1.0)
    while unbound:
        try:
            listed = await list_objects(
                api, "/api/v1/pods", _Named, {"fieldSelector": "spec.nodeName="}
            )
        except RequestFailed:
            await backoff.wait()
        else:
            unbound -= {pod.metadata.uid for pod in listed}
            break
    await view.until(
        lambda: all(uid not in view.pods or view.pods[uid].spec.node_name for uid in unbound)
    )
