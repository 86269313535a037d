"""Taking off all that we have put on namespaces, services and nodes."""

from collections.abc import AsyncIterator
from functools import partial

from gpuyard.documents import Manifest
from gpuyard.kube.api.keys import PREFIX
from gpuyard.kube.api.objects import Object, PodObject
from gpuyard.kube.api.pauses import set_paused
from gpuyard.kube.api.resources.inference_scaler import API_VERSIONS, ScalerObject
from gpuyard.kube.api.scope import OPT_IN
from gpuyard.kube.api.services import DISCOVERY, OUR_SLICES, SERVICE_NAME, SliceObject
from gpuyard.kube.api.specs import API_VERSION
from gpuyard.kube.api.well_known import (
    CORDONED,
    MARKED,
    PLACEHOLDER,
    QUARANTINE,
    REPARTITION_RECORD,
)
from gpuyard.kube.client.listing import list_objects
from gpuyard.kube.client.rest import RequestFailed
from gpuyard.kube.executors.node_groups.do_not_disrupt import MARKS_ON_NODES
from gpuyard.kube.translate.targets import path_of
from gpuyard.model.pause import Pause
from gpuyard.uninstall.steps import WAITING, Step, UninstallScope


async def cleanup_steps(scope: UninstallScope) -> AsyncIterator[Step]:
    """Yield the steps, in an order in which a controller that still runs cannot undo them."""
    if scope.namespace is None:
        yield Step("Pause all but binding", partial(set_paused, scope.api, Pause, True))
    for part in _opt_out, _free_services, _restore_services, _drop_placeholders, _clear_nodes:
        async for step in part(scope):
            yield step


async def _opt_out(scope: UninstallScope) -> AsyncIterator[Step]:
    for each in await scope.listed("/api/v1/namespaces", Object):
        name, patch = each.metadata.name, {"metadata": {"labels": {OPT_IN: None}}}
        if OPT_IN in each.metadata.labels and scope.namespace in (None, name):
            take = partial(scope.api.patch, f"/api/v1/namespaces/{name}", patch)
            yield Step(f"Take the label {OPT_IN} off namespace {name}", take)


async def _free_services(scope: UninstallScope) -> AsyncIterator[Step]:
    for scaler in await scope.inside(f"/apis/{API_VERSION}", "inferencescalers", ScalerObject):
        spec, about = scaler.spec, scaler.metadata
        # Any other target that is at zero was put there by a person.
        has_acted = spec.mode == "Scale" or "lastScale" in scaler.status
        target, scale = spec.scale_target_ref, None
        if has_acted and not spec.min_replicas and target.kind in API_VERSIONS:
            scale = f"{path_of(target, about.namespace)}/scale"
        # It is woken first, since a later run could not tell that a stopped scaler had been acting.
        if scale and await _is_at_zero(scope, scale):
            what = f"{target.kind} {about.namespace}/{target.name}"
            yield Step(f"Wake {what}, with one replica", partial(_wake, scope, scale))
        if spec.mode == "Scale" and scope.namespace:
            take = partial(_stop_scaler, scope, scaler, scale)
            yield Step(f"Set scaler {about.key} to Recommend", take)


async def _stop_scaler(scope: UninstallScope, scaler: ScalerObject, scale: str | None) -> None:
    await scope.api.patch(scaler.path, {"spec": {"mode": "Recommend"}})
    if scale:  # The controller may have put it at zero until just now.
        await _wake(scope, scale)


async def _wake(scope: UninstallScope, scale: str) -> None:
    if await _is_at_zero(scope, scale):
        await scope.api.patch(scale, {"spec": {"replicas": 1}})


async def _is_at_zero(scope: UninstallScope, path: str) -> bool:
    try:
        return not (await scope.api.get(path, Manifest))["spec"].get("replicas")
    except RequestFailed as error:
        if error.is_missing:
            return False
        raise


async def _restore_services(scope: UninstallScope) -> AsyncIterator[Step]:
    async def delete(path: str) -> None:
        try:
            await scope.api.delete(path)
        except RequestFailed as error:
            if not error.is_missing:  # A controller that still runs deletes it too.
                raise

    within = f"/namespaces/{scope.namespace}" if scope.namespace else ""
    path = f"{DISCOVERY}{within}/endpointslices"
    for each in await list_objects(scope.api, path, SliceObject, OUR_SLICES):
        service = f"{each.metadata.namespace}/{each.metadata.labels.get(SERVICE_NAME)}"
        yield Step(f"Take the activator out of Service {service}", partial(delete, each.path))


async def _drop_placeholders(scope: UninstallScope) -> AsyncIterator[Step]:
    for pod in await scope.inside("/api/v1", "pods", PodObject, WAITING):
        if PLACEHOLDER in pod.metadata.labels:
            yield Step(
                f"Delete placeholder {pod.metadata.key}", partial(scope.api.delete, pod.path)
            )


async def _clear_nodes(scope: UninstallScope) -> AsyncIterator[Step]:
    for node in [] if scope.namespace else await scope.listed("/api/v1/nodes", Manifest):
        about, spec = node["metadata"], dict[str, object]()
        annotations, taints = about.get("annotations", {}), node["spec"].get("taints", [])
        keys = [
            it for it in (CORDONED, QUARANTINE, REPARTITION_RECORD, MARKED) if it in annotations
        ]
        keys += MARKS_ON_NODES & {annotations.get(MARKED)}
        cleared = [*keys]
        if CORDONED in annotations:
            spec["unschedulable"] = False
            cleared.append("our cordon")
        if ours := [it for it in taints if it["key"].startswith(PREFIX)]:
            spec["taints"] = [it for it in taints if it not in ours]
            cleared += (f"the taint {it['key']}" for it in ours)
        if cleared:
            # Taints are written as one list, which must not undo another's change.
            as_read = {"resourceVersion": about["resourceVersion"]} if ours else {}
            patch = {"metadata": {"annotations": dict.fromkeys(keys), **as_read}, "spec": spec}
            take = partial(scope.api.patch, f"/api/v1/nodes/{about['name']}", patch)
            yield Step(f"Clear node {about['name']} of {', '.join(cleared)}", take)
