"""Where `gpuyard status` gets its figures: from the controller, or else from the objects."""

import asyncio
import time

from msgspec.structs import replace

from gpuyard.errors import GpuyardError
from gpuyard.kube.api.queries import ask
from gpuyard.kube.api.scope import Scope
from gpuyard.kube.client.rest import Api, ApiError
from gpuyard.kube.informers.overview import Overview, delayed_among, overview
from gpuyard.kube.informers.read_only import load_jobs, load_snapshot
from gpuyard.model.settings import Settings

# A controller answers well within this, unless the cluster is so large that reading it is slower.
_HEAD_START = 2.0


async def read_overview(
    api: Api, scope: Scope, settings: Settings, namespace: str | None, own_namespace: str
) -> Overview:
    """Return one namespace's overview or, with None, as much as the caller may see."""
    found = None if namespace else await _of_cluster(api, scope, settings)
    if found is None:
        namespace = namespace or own_namespace
        found = await ask(api, namespace, "status", Overview)
    return replace(found, delayed=delayed_among(await load_jobs(api, scope, namespace)))


async def _of_cluster(api: Api, scope: Scope, settings: Settings) -> Overview | None:
    """Return None if the caller may neither ask about the whole cluster nor read it."""
    asking = asyncio.create_task(_ask_controller(api))
    try:
        await asyncio.wait([asking], timeout=_HEAD_START)
        if asking.done() and (answer := asking.result()):
            return answer
        if (read := await _from_objects(api, scope, settings)) is None or asking.done():
            return await asking or read
        return read
    finally:
        asking.cancel()
        await asyncio.wait([asking])


async def _ask_controller(api: Api) -> Overview | None:
    try:
        return await ask(api, None, "status", Overview)
    except GpuyardError:
        return None


async def _from_objects(api: Api, scope: Scope, settings: Settings) -> Overview | None:
    try:
        informers = await load_snapshot(api, scope, settings)
    except ApiError as error:
        if error.is_forbidden:
            return None
        raise
    found = await overview(informers, time.time())
    queues = [each | {"nominated": None, "spare": None} for each in found.queues]
    return replace(found, queues=queues, planned=None)
