"""The workloads that a scaler can set, and the pods that they own."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import field
from msgspec.structs import replace

from gpuyard.engine.sharing.queues import QueueTree
from gpuyard.kube.admission.mutations import admit_pod
from gpuyard.kube.client.api import Api, ApiError, RequestFailed
from gpuyard.kube.declarations.context import Context
from gpuyard.kube.declarations.owner_kinds import LWS
from gpuyard.kube.keys import Source
from gpuyard.kube.objects import Fields, LabelSelector, Metadata, Object, PodObject, PodSpec
from gpuyard.kube.reading.amounts import default_requests
from gpuyard.kube.reading.constraints import selector_of
from gpuyard.kube.reading.translate import ready_since, to_pod
from gpuyard.kube.remit import Remit
from gpuyard.kube.resources.inference_scaler import API_VERSIONS, TargetReference
from gpuyard.model.pods import Phase, Pod
from gpuyard.model.selectors import Selector

_LARGEST_GROUP = 1024
_PLACING = "nodeSelector", "affinity", "tolerations", "runtimeClassName"
_QUANTITIES = "requests", "limits", "overhead"
_REVISION_LABELS = {
    "Deployment": "pod-template-hash",
    "StatefulSet": "controller-revision-hash",
    "LeaderWorkerSet": f"{LWS}template-revision-hash",
}


class _Template(Fields):
    spec: PodSpec
    metadata: Metadata = field(default_factory=Metadata)
    placing: dict[str, Any] = {}
    """The fields of its spec that say where it may run, as they were given."""


class _GroupTemplate(Fields):
    worker_template: _Template
    leader_template: _Template | None = None
    size: int = 1


class _Spec(Fields):
    replicas: int = 1
    selector: LabelSelector | None = None
    template: _Template | None = None
    leader_worker_template: _GroupTemplate | None = None


class _Status(Fields):
    replicas: int = 0
    updated_replicas: int = 0


class _PriorityClass(Fields):
    value: int


class TargetObject(Object):
    kind: str
    spec: _Spec
    status: _Status = field(default_factory=_Status)

    @property
    def selector(self) -> Selector:
        stated = self.spec.selector
        return selector_of(stated) if stated else Selector.of({f"{LWS}name": self.metadata.name})

    @property
    def identity(self) -> object:
        """All that bears on which pods are its own, and on how they form replicas."""
        return self.metadata.uid, len(self.templates)

    @property
    def is_rolling(self) -> bool:
        return self.status.updated_replicas < self.status.replicas

    @property
    def templates(self) -> list[_Template]:
        if group := self.spec.leader_worker_template:
            workers = [group.worker_template] * (min(group.size, _LARGEST_GROUP) - 1)
            return [group.leader_template or group.worker_template, *workers]
        return [self.spec.template] if self.spec.template else []

    def owns(self, pod: Metadata) -> bool:
        """Selectors often overlap, as a canary's does with its main Deployment's."""
        if pod.namespace != self.metadata.namespace or not self.selector.matches(pod.labels):
            return False
        if not (owner := pod.controller) or self.kind == "LeaderWorkerSet":
            return True
        stem = owner.name.removesuffix(f"-{pod.labels.get(_REVISION_LABELS[self.kind])}")
        return owner.uid == self.metadata.uid or stem == self.metadata.name[:242]

    def as_replica(self, pod: Pod, given: PodObject) -> Pod:
        labels = pod.labels
        is_grouped = len(self.templates) > 1
        return replace(
            pod,
            revision=labels.get(_REVISION_LABELS[self.kind], ""),
            group=labels.get(f"{LWS}group-index") if is_grouped else None,
            is_worker=is_grouped and labels.get(f"{LWS}worker-index", "0") != "0",
            ready_since=ready_since(given),
        )


async def read_target(
    api: Api, reference: TargetReference, namespace: str, admitter: Remit | None
) -> TargetObject:
    """`admitter` is given where our webhook will change its pods."""
    data = await api.get(path_of(reference, namespace), dict[str, Any])

    def prepare(template: dict[str, Any]) -> None:
        if admitter:
            owner = Source(reference.kind, msgspec.convert(data, Object).metadata)
            pod = msgspec.convert({"metadata": {}} | template, PodObject)
            admit_pod(template, pod, [owner], admitter)
        template["placing"] = {key: it for key, it in template["spec"].items() if key in _PLACING}

    try:
        return msgspec.convert(_prepared(data, prepare), TargetObject)
    except msgspec.ValidationError as error:
        raise RequestFailed(str(error)) from None


def _prepared(
    data: object, prepare: Callable[[dict[str, Any]], None], is_quantities: bool = False
) -> object:
    """A custom resource keeps `nvidia.com/gpu: 8` as the number that was typed."""
    if isinstance(data, list):
        return [_prepared(each, prepare) for each in data]
    if not isinstance(data, dict):
        return data
    copy = {
        key: str(it) if is_quantities else _prepared(it, prepare, key in _QUANTITIES)
        for key, it in data.items()
    }
    if isinstance(spec := copy.get("spec"), dict) and spec.get("containers"):
        prepare(copy)
    return copy


def path_of(reference: TargetReference, namespace: str) -> str:
    kind, name = reference.kind, quote(reference.name, safe="")
    return f"/apis/{API_VERSIONS[kind]}/namespaces/{namespace}/{kind.lower()}s/{name}"


async def next_replica(
    api: Api, target: TargetObject, pods: Iterable[Pod], tree: QueueTree, context: Context
) -> tuple[Pod, ...]:
    """Its newest pod shows best what admission will make of the next. A group's pods differ."""
    templates, newest = target.templates, max(pods, key=lambda pod: pod.created, default=None)
    if newest is None or len(templates) > 1:
        distinct = [await _admitted(api, target, each, tree, context) for each in templates[:2]]
        return *distinct, *distinct[1:] * (len(templates) - 2)
    shared = {
        f"{newest.namespace}/{volume.persistent_volume_claim.claim_name}"
        for volume in templates[0].spec.volumes
        if volume.persistent_volume_claim
    }
    unborn = replace(newest, phase=Phase.ACTIVE, seat=None, started=None, ready_since=None)
    claims = tuple(claim for claim in newest.claims if claim in shared)
    obstacle = None if newest.seat else newest.obstacle
    return (replace(unborn, has_lost_card=False, nominated=None, claims=claims, obstacle=obstacle),)


async def _admitted(
    api: Api, target: TargetObject, template: _Template, tree: QueueTree, context: Context
) -> Pod:
    """With the defaults that the API server gives a pod and not a template."""
    spec = template.spec
    default_requests(spec)
    if spec.priority_class_name:
        with suppress(ApiError):
            name = quote(spec.priority_class_name, safe="")
            path = f"/apis/scheduling.k8s.io/v1/priorityclasses/{name}"
            spec.priority = (await api.get(path, _PriorityClass)).value
    spec.volumes = [each for each in spec.volumes if each.ephemeral is None]
    labels = template.metadata.labels
    if target.kind == "LeaderWorkerSet":
        labels = labels | {f"{LWS}name": target.metadata.name}
    about = target.metadata
    metadata = replace(template.metadata, name=about.name, namespace=about.namespace, labels=labels)
    pod = to_pod(
        PodObject(metadata=metadata, spec=spec),
        [Source(target.kind, about)],
        tree,
        context,
    )
    return replace(pod, seat=None, started=None)
