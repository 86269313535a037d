"""Where `gpuyard pause` leaves its word: on a namespace that every cluster has, and keeps."""

from collections.abc import Iterable

from gpuyard.kube.client.api import Api
from gpuyard.kube.events import timestamp
from gpuyard.kube.objects import Metadata, Object
from gpuyard.model.brakes import Brake

NAMESPACE = "kube-system"

_PATH = f"/api/v1/namespaces/{NAMESPACE}"
_KEYS = {brake: f"gpuyard.io/paused-{brake}" for brake in Brake}


def paused_in(namespace: Metadata) -> list[Brake]:
    return [brake for brake, key in _KEYS.items() if key in namespace.annotations]


async def set_paused(api: Api, brakes: Iterable[Brake], is_paused: bool) -> list[Brake]:
    """A key for each, so that two operators cannot undo each other. Returns all that is paused."""
    annotations = {_KEYS[brake]: timestamp() if is_paused else None for brake in brakes}
    await api.patch(_PATH, {"metadata": {"annotations": annotations}})
    return paused_in((await api.get(_PATH, Object)).metadata)
