"""Answering the API server's admission reviews. Nothing is ever refused."""

import asyncio
import base64
import copy
import logging
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from aiohttp import web
from msgspec.structs import replace

from gpuyard.documents import Manifest
from gpuyard.kube.api.foreign_keys import is_gpu_pod
from gpuyard.kube.api.keys import SHARE_KEYS, Keys, Source
from gpuyard.kube.api.misspellings import misspellings_in
from gpuyard.kube.api.objects import Fields, Object, PodObject
from gpuyard.kube.api.scope import belongs_with_us
from gpuyard.kube.client.rest import RequestFailed
from gpuyard.kube.controller.admission import stamps
from gpuyard.kube.informers.informers import Informers
from gpuyard.kube.translate.limited_resources import asks_for_limited
from gpuyard.kube.translate.mutations import (
    admit_owner,
    admit_pod,
    ignore_disruptions,
    keep_earlier_changes,
)
from gpuyard.kube.translate.runtime_classes import class_for_sharers

log = logging.getLogger(__name__)

PATH = "/admit"
# The API server takes objects of up to 3 MiB.
_LARGEST_REVIEW = 8 * 2**20
_TIME_FOR_OWNERS = 2.0
# Any pod can call us, and its look-ups must not crowd out the scheduler's own calls.
_LOOK_UPS_AT_ONCE = 16


class _UserInfo(Fields):
    username: str = ""


class _Request(Fields):
    uid: str
    namespace: Annotated[str, msgspec.Meta(pattern=r"\A[a-z0-9-]*\Z")]
    object: dict[str, Any]
    old_object: dict[str, Any] | None = None
    user_info: _UserInfo = msgspec.field(default_factory=_UserInfo)


class _Review(Fields):
    request: _Request


class Admitter:
    """Serves the mutating webhook. An object that it cannot read is admitted unchanged."""

    def __init__(self, informers: Informers) -> None:
        self._informers, self._scope = informers, informers.scope
        self._owners = informers.reader.owners
        self._slots = asyncio.Semaphore(_LOOK_UPS_AT_ONCE)
        self.application = web.Application(client_max_size=_LARGEST_REVIEW)
        for path in PATH, stamps.STAMP_PATH, stamps.GRANT_PATH:
            self.application.router.add_post(path, self._answer)

    async def _answer(self, call: web.Request) -> web.Response:
        try:
            request = msgspec.json.decode(await call.read(), type=_Review).request
        except msgspec.DecodeError as error:
            raise web.HTTPBadRequest(text=f"this is not an AdmissionReview: {error}\n") from None
        response: dict[str, object] = {"uid": request.uid, "allowed": True}
        try:
            if warnings := misspellings_in(request.object):
                response["warnings"] = warnings
            if patch := _patch(request.object, await self._changed(call.path, request)):
                encoded = base64.b64encode(msgspec.json.encode(patch)).decode()
                response |= {"patchType": "JSONPatch", "patch": encoded}
        except (msgspec.ValidationError, LookupError, TypeError, AttributeError) as error:
            # Validation comes after us, and will say what is wrong far better.
            log.debug("An object of %s is admitted as it is: %r", request.namespace, error)
        review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
        return web.json_response(review | {"response": response})

    async def _changed(self, path: str, request: _Request) -> Manifest:
        manifest = copy.deepcopy(request.object)
        if path == stamps.STAMP_PATH:
            stamps.stamp(manifest, request.old_object, request.user_info.username)
        elif path == stamps.GRANT_PATH:
            stamps.grant(manifest)
        else:
            await self._admit(manifest, request)
        return manifest

    async def _admit(self, manifest: Manifest, request: _Request) -> None:
        kind = manifest["apiVersion"], manifest["kind"]
        admit_owner(manifest, self._scope)
        if request.old_object:
            keep_earlier_changes(manifest, request.old_object)
        elif kind == ("v1", "Pod"):
            pod = msgspec.convert(request.object, PodObject)
            owners = await self._owners_of(pod, request.namespace)
            is_limited = self._is_limited(pod, request.namespace)
            runtime_class = class_for_sharers(self._informers.runtime_classes)
            admit_pod(manifest, pod, owners, self._scope, is_limited, runtime_class)
        elif kind == ("batch/v1", "Job"):
            template = msgspec.convert({"metadata": {}} | manifest["spec"]["template"], PodObject)
            own = Keys([Source("Job", msgspec.convert(manifest, Object).metadata)], [])
            is_sharing = any(key in own for key in SHARE_KEYS)
            is_ours = is_sharing or self._scope.covers(template) or belongs_with_us(template)
            if is_ours or self._is_limited(template, request.namespace):
                ignore_disruptions(manifest, template)

    def _is_limited(self, pod: PodObject, namespace: str) -> bool:
        return asks_for_limited(pod, namespace, self._informers.engine.status.queue_tree)

    async def _owners_of(self, pod: PodObject, namespace: str) -> list[Source]:
        """Fetch the owners of a pod with no GPU, since they may ask for a share on its behalf."""
        if not is_gpu_pod(pod):
            with suppress(TimeoutError, RequestFailed):
                async with asyncio.timeout(_TIME_FOR_OWNERS), self._slots:
                    return await self._owners.fetch(replace(pod.metadata, namespace=namespace))
        return []


def _patch(before: Manifest, after: Manifest) -> list[Manifest]:
    return [
        {"op": "add", "path": f"/{part}", "value": after[part]}
        for part in ("metadata", "spec")
        if after.get(part) != before.get(part)
    ]
