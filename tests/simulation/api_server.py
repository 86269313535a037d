"""An API server in memory. `test_api_server.py` holds its answers to those of the real one."""

import time
import uuid
from datetime import UTC, datetime
from functools import lru_cache
from urllib.parse import parse_qsl

from gpuyard.kube.client.rest import ApiError
from tests.simulation.patches import json_patch, merge_patch, strategic_patch, without_nulls
from tests.simulation.store import Kind, Store, key_of, selecting

# A star marks a kind that has the status subresource, and a slash one that has no namespace.
_KINDS = {
    "v1": "Pod* /Node* /Namespace Service Event PersistentVolumeClaim /PersistentVolume",
    "apps/v1": "Deployment* ReplicaSet* DaemonSet*",
    "autoscaling/v2": "HorizontalPodAutoscaler*",
    "batch/v1": "Job*",
    "coordination.k8s.io/v1": "Lease",
    "discovery.k8s.io/v1": "EndpointSlice",
    "networking.k8s.io/v1": "NetworkPolicy",
    "node.k8s.io/v1": "/RuntimeClass",
    "policy/v1": "PodDisruptionBudget*",
    "resource.k8s.io/v1": "ResourceClaim* ResourceClaimTemplate /ResourceSlice /DeviceClass",
    "scheduling.k8s.io/v1": "/PriorityClass",
    "storage.k8s.io/v1": "/CSINode /CSIDriver /StorageClass CSIStorageCapacity",
    "gpuyard.io/v1alpha1": "/GpuQueue* /GpuPool* /GpuReservation* /GpuLedger InferenceScaler* "
    "GpuQuery* /GpuClusterQuery*",
    "cluster.x-k8s.io/v1beta2": "MachineDeployment Machine",
    "kubeflow.org/v1": "PyTorchJob",
}
_PATCHES = {
    "application/merge-patch+json": merge_patch,
    "application/strategic-merge-patch+json": strategic_patch,
    "application/json-patch+json": json_patch,
    "application/apply-patch+yaml": lambda old, given: merge_patch(old, without_nulls(given)),
}
_FIRST_STATUS = {"Pod": {"phase": "Pending"}, "ResourceClaim": {}, "Job": {}, "Deployment": {}}
_SET_BY_SERVER = (
    *("uid", "name", "namespace", "resourceVersion", "generation"),
    *("creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"),
)


def stamp(later=0):
    return datetime.fromtimestamp(time.time() + later, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def has_ended(pod):
    return pod["status"]["phase"] in ("Succeeded", "Failed")


def is_deleted(stored):
    return "deletionTimestamp" in stored["metadata"]


@lru_cache(maxsize=4096)
def parse_path(path):
    """Return the group's root, the namespace, the plural, the name and the subresource."""
    parts = path.partition("?")[0].split("/")
    depth = 3 if parts[1] == "api" else 4
    root, rest = "/".join(parts[:depth]), parts[depth:]
    namespace, rest = (rest[1], rest[2:]) if rest[2:] and rest[0] == "namespaces" else ("", rest)
    return root, namespace, *rest, *[""] * (3 - len(rest))


def _refuse_if(is_wrong, status, message):
    if is_wrong:
        raise ApiError(status, {404: "NotFound", 409: "Conflict", 422: "Invalid"}[status], message)


class ApiServer(Store):
    """Answers requests at once. It has no admission, schemas, pages or managed fields."""

    def __init__(self, chance):
        super().__init__()
        self._chance = chance
        for api_version, names in _KINDS.items():
            for name in names.split():
                kind = Kind(api_version, name.strip("/*"), name[0] != "/", name[-1] == "*")
                self.kinds[kind.plural] = kind

    def answer(self, method, path, params=None, body=None, content_type=""):
        """Return the reply to a request, or raise ApiError."""
        params = dict(parse_qsl(path.partition("?")[2])) | dict(params or {})
        root, namespace, plural, name, part = parse_path(path)
        if not plural:
            return self._discover(root)
        kind, is_dry = self._kind_at(root, plural), "dryRun" in params
        if not name and method == "POST":
            return self.create(kind, namespace, body, is_dry)
        if not name:
            items = list(filter(selecting(namespace, params), kind))
            for each in items if method == "DELETE" else ():
                self.delete(kind, each, body)
            about = {"resourceVersion": str(self.version)}
            return {"metadata": about, "items": sorted(items, key=key_of)}
        old = kind.objects.get((namespace, name))
        if old is None and "apply" in content_type:
            return self.create(kind, namespace, body, is_dry)
        _refuse_if(old is None, 404, f'{plural} "{name}" not found')
        if method == "GET":
            return old
        if method == "DELETE":
            return self.delete(kind, old, body)
        if method == "POST":
            return {"binding": self._bind, "eviction": self._evict}[part](old, body, is_dry)
        if method == "PUT":
            self._check_uid(old, body["metadata"])
            new = {key: old[key] for key in ("apiVersion", "kind")} | without_nulls(body)
        else:
            new = _PATCHES[content_type](old, body)
        return self._update(kind, old, new, part, is_dry)

    def open_watch(self, path, params):
        root, namespace, plural, *_ = parse_path(path)
        since = int(params["resourceVersion"])
        return self.watch(self._kind_at(root, plural), selecting(namespace, params), since)

    def create(self, kind, namespace, given, is_dry=False):
        new = without_nulls(given) | {"apiVersion": kind.api_version, "kind": kind.name}
        about = new["metadata"]
        while "name" not in about:
            name = about["generateName"] + "".join(self._chance.choices("bcdfghjklm2456789", k=5))
            about |= {} if (namespace, name) in kind.objects else {"name": name}
        about |= {"namespace": namespace} if kind.is_namespaced else {}
        _refuse_if(key_of(new) in kind.objects, 409, f"{about['name']} already exists")
        uid = uuid.UUID(int=self._chance.getrandbits(128), version=4)
        about |= {"uid": str(uid), "creationTimestamp": stamp(), "generation": 1}
        if kind.has_status and kind.name != "Node":
            new.pop("status", None)
            new |= {"status": _FIRST_STATUS[kind.name]} if kind.name in _FIRST_STATUS else {}
        if kind.name == "Pod":
            new["spec"] = {"terminationGracePeriodSeconds": 30, "priority": 0} | new["spec"]
            for resources in (
                each.setdefault("resources", {}) for each in new["spec"]["containers"]
            ):
                resources["requests"] = resources.get("limits", {}) | resources.get("requests", {})
        return new if is_dry else self.commit(kind, None, _tidied(new))

    def patch(self, kind, old, patch, part=""):
        """Apply a merge patch to an object as it is stored now."""
        return self._update(kind, old, merge_patch(old, patch), part)

    def delete(self, kind, old, options=None):
        options, about = options or {}, old["metadata"]
        self._check_uid(old, options.get("preconditions", {}))
        if options.get("dryRun"):
            return old
        grace, earlier = 0, about.get("deletionGracePeriodSeconds")
        if kind.name == "Pod" and old["spec"].get("nodeName") and not has_ended(old):
            usual = old["spec"]["terminationGracePeriodSeconds"] if earlier is None else earlier
            grace = options.get("gracePeriodSeconds", usual)
        elif earlier:
            grace = options.get("gracePeriodSeconds", earlier)
        if earlier is not None and grace >= earlier:
            return old
        if kind.name == "Pod" or about.get("finalizers"):
            marks = {"deletionTimestamp": stamp(grace), "deletionGracePeriodSeconds": grace}
            if earlier:  # It counts from the first deletion.
                ends = datetime.fromisoformat(about["deletionTimestamp"]).timestamp()
                marks["deletionTimestamp"] = stamp(max(ends - earlier + grace - time.time(), 0))
            old = self.commit(kind, old, old | {"metadata": about | marks})
        if not (grace or about.get("finalizers")):
            self.commit(kind, old, None)
        return old

    def _update(self, kind, old, new, part, is_dry=False):
        was, about = old["metadata"], new["metadata"]
        is_stale = about.get("resourceVersion", was["resourceVersion"]) != was["resourceVersion"]
        _refuse_if(is_stale, 409, "the object has been modified")
        _refuse_if(about.get("uid", was["uid"]) != was["uid"], 422, "metadata.uid is immutable")
        if part == "status":
            status = without_nulls(new["status"])
            if kind.name in _FIRST_STATUS:  # Go leaves out an empty list, and a CRD keeps it.
                status = {key: it for key, it in status.items() if it != []}
            new = old | {"status": status}
        else:
            is_added = set(about.get("finalizers", ())) - set(was.get("finalizers", ()))
            _refuse_if(is_added and is_deleted(old), 422, "no new finalizers can be added")
            new = new | {"metadata": about | {it: was[it] for it in _SET_BY_SERVER if it in was}}
            if kind.has_status:
                new.pop("status", None)
                new |= {"status": old["status"]} if "status" in old else {}
            new["metadata"]["generation"] += new.get("spec") != old.get("spec")
            new = _tidied(new)
        if kind.name == "ResourceClaim":
            _check_claim(old["status"], new["status"])
        if is_dry or new == old:
            return new
        is_free = was.get("deletionGracePeriodSeconds") == 0 and not about.get("finalizers")
        return self.commit(kind, old, None if is_free else new) or new

    def _bind(self, pod, binding, is_dry):
        self._check_uid(pod, binding["metadata"])
        _refuse_if(is_deleted(pod), 409, "the pod is being deleted")
        _refuse_if(pod["spec"].get("nodeName"), 409, "the pod is already assigned to a node")
        scheduled = {"type": "PodScheduled", "status": "True", "lastTransitionTime": stamp()}
        others = [it for it in pod["status"].get("conditions", ()) if it["type"] != "PodScheduled"]
        patch = {
            "metadata": {"annotations": binding["metadata"].get("annotations", {})},
            "spec": {"nodeName": binding["target"]["name"]},
            "status": {"conditions": [*others, scheduled]},
        }
        if not is_dry:
            self.commit(self["pods"], pod, _tidied(merge_patch(pod, patch)))
        return {"status": "Success"}

    def _evict(self, pod, eviction, is_dry):
        options = eviction.get("deleteOptions", {})
        self._check_uid(pod, options.get("preconditions", {}))
        if not (is_dry or options.get("dryRun")):
            said = {"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"}
            if not any(said.items() <= it.items() for it in pod["status"].get("conditions", ())):
                patch = {"status": {"conditions": [said | {"lastTransitionTime": stamp()}]}}
                pod = self.commit(self["pods"], pod, strategic_patch(pod, patch))
            self.delete(self["pods"], pod, options)
        return {"status": "Success"}

    def _check_uid(self, stored, stated):
        uid = stored["metadata"]["uid"]
        _refuse_if(stated.get("uid", uid) != uid, 409, "the precondition on the uid has failed")

    def _kind_at(self, root, plural):
        kind = self.kinds.get(plural)
        _refuse_if(not kind or kind.root != root, 404, "the server could not find the resource")
        return kind

    def _discover(self, root):
        kinds = [it for it in self.kinds.values() if f"{it.root}/".startswith(f"{root}/")]
        _refuse_if(not kinds, 404, "the server could not find the resource")
        listed = [
            {"name": it.plural, "kind": it.name, "namespaced": it.is_namespaced} for it in kinds
        ]
        return {"resources": listed, "preferredVersion": {"groupVersion": kinds[0].api_version}}


def _tidied(stored):
    about = {key: it for key, it in stored["metadata"].items() if it not in ({}, [])}
    return stored | {"metadata": about}


def _check_claim(was, status):
    before, after = was.get("allocation"), status.get("allocation")
    _refuse_if(before and after and before != after, 422, "status.allocation is immutable")
    _refuse_if(status.get("reservedFor") and not after, 422, "it is reserved and not allocated")
