"""What kube-controller-manager does for the simulation's objects, a moment after each change."""

import asyncio

from tests.simulation.api_server import has_ended, is_deleted
from tests.simulation.patches import merge_patch
from tests.simulation.store import key_of

TRACKING = "batch.kubernetes.io/job-tracking"
_INDEX = "batch.kubernetes.io/job-completion-index"
_CLAIM_PROTECTION = "resource.kubernetes.io/delete-protection"
_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"


def owner_of(stored):
    return next(iter(stored["metadata"].get("ownerReferences", ())), {})


def is_ready(pod):
    conditions = pod["status"].get("conditions", ())
    return any((it["type"], it["status"]) == ("Ready", "True") for it in conditions)


def is_tracked(pod):
    return TRACKING in pod["metadata"].get("finalizers", ())


def _reference_to(owner):
    named = {key: owner["metadata"][key] for key in ("name", "uid")}
    return [{"apiVersion": owner["apiVersion"], "kind": owner["kind"], **named, "controller": True}]


class ControllerManager:
    """The controllers of Jobs, Deployments and ResourceClaims, and the garbage collector."""

    def __init__(self, server, chance):
        self._server, self._chance, self._loop = server, chance, asyncio.get_running_loop()
        self._pods, self._claims, self._due = server["pods"], server["resourceclaims"], set()
        self._reconcilers = {
            "jobs": self._job,
            "deployments": self._deployment,
            "replicasets": self._replica_set,
            "pods": self._pod,
            "resourceclaims": self._claim,
        }
        server.observers.append(self._note)

    def _note(self, kind, change):
        changed = change.new or change.old
        self._enqueue(kind.plural, key_of(changed))
        if owner := owner_of(changed):
            self._enqueue(f"{owner['kind'].lower()}s", (key_of(changed)[0], owner["name"]))
        for each in (
            changed["status"].get("resourceClaimStatuses", ()) if kind is self._pods else ()
        ):
            self._enqueue("resourceclaims", (key_of(changed)[0], each["resourceClaimName"]))
        if change.new is None and kind.plural in ("jobs", "pytorchjobs"):
            self._loop.call_later(self._chance.uniform(0.01, 0.3), self._collect, changed)

    def _enqueue(self, plural, key):
        if plural in self._reconcilers and (plural, key) not in self._due:
            self._due.add((plural, key))
            self._loop.call_later(self._chance.uniform(0.005, 0.15), self._reconcile, plural, key)

    def _reconcile(self, plural, key):
        self._due.remove((plural, key))
        if stored := self._server[plural].objects.get(key):
            self._reconcilers[plural](stored)

    def _pods_of(self, owner):
        return [it for it in self._pods if owner_of(it).get("uid") == owner["metadata"]["uid"]]

    def _collect(self, owner):
        """Delete one pod of an owner that is gone, and the next a moment later."""
        if pods := [it for it in self._pods_of(owner) if is_tracked(it) or not is_deleted(it)]:
            if is_deleted(pods[0]):
                self._untrack(pods[0])
            else:
                self._server.delete(self._pods, pods[0])
            self._loop.call_later(self._chance.uniform(0.001, 0.05), self._collect, owner)

    def _untrack(self, pod):
        return self._server.patch(self._pods, pod, {"metadata": {"finalizers": None}})

    def _make_pod(self, owner, prefix, **metadata):
        about = {"generateName": prefix, "ownerReferences": _reference_to(owner), **metadata}
        pod = merge_patch(owner["spec"]["template"], {"metadata": about})
        self._server.create(self._pods, key_of(owner)[0], pod)

    def _job(self, job):
        """Run an indexed Job with no failure policy, to which a deleted pod is a failed one."""
        status, spec, name = job["status"], job["spec"], job["metadata"]["name"]
        done = set(filter(None, status.get("completedIndexes", "").split(",")))
        failed, active = status.get("failed", 0), set()
        for pod in self._pods_of(job):
            index = pod["metadata"]["annotations"][_INDEX]
            if not (has_ended(pod) or is_deleted(pod)):
                active.add(index)
            elif is_tracked(pod):
                if pod["status"]["phase"] == "Succeeded":
                    done.add(index)
                else:
                    failed += 1
                self._untrack(pod)
        counts = {
            "succeeded": len(done),
            "failed": failed,
            "completedIndexes": ",".join(sorted(done)),
        }
        if failed > spec["backoffLimit"] or len(done) == spec["completions"]:
            counts["conditions"] = [{"type": "Failed" if failed else "Complete", "status": "True"}]
        else:
            for index in sorted({*map(str, range(spec["completions"]))} - done - active):
                labels = {_INDEX: index, "batch.kubernetes.io/job-name": name}
                marks = {"labels": labels, "annotations": {_INDEX: index}, "finalizers": [TRACKING]}
                self._make_pod(job, f"{name}-{index}-", **marks)
        self._server.patch(self._server["jobs"], job, {"status": counts}, "status")

    def _deployment(self, deployment):
        server, (namespace, name), spec = self._server, key_of(deployment), deployment["spec"]
        if child := server["replicasets"].objects.get((namespace, f"{name}-1")):
            server.patch(server["replicasets"], child, {"spec": {"replicas": spec["replicas"]}})
        else:
            about = {"name": f"{name}-1", "ownerReferences": _reference_to(deployment)}
            spec = merge_patch(
                spec, {"template": {"metadata": {"labels": {"pod-template-hash": "1"}}}}
            )
            server.create(server["replicasets"], namespace, {"metadata": about, "spec": spec})
        status = dict.fromkeys(["replicas", "updatedReplicas"], spec["replicas"])
        status["observedGeneration"] = deployment["metadata"]["generation"]
        server.patch(server["deployments"], deployment, {"status": status}, "status")

    def _replica_set(self, owner):
        def worth(pod):
            cost = int(pod["metadata"].get("annotations", {}).get(_DELETION_COST, 0))
            return "nodeName" in pod["spec"], is_ready(pod), cost

        active = [it for it in self._pods_of(owner) if not (has_ended(it) or is_deleted(it))]
        for pod in sorted(active, key=worth, reverse=True)[owner["spec"]["replicas"] :]:
            self._server.delete(self._pods, pod)
        for _ in range(len(active), owner["spec"]["replicas"]):
            self._make_pod(owner, f"{owner['metadata']['name']}-")

    def _pod(self, pod):
        """Make its claims from their templates."""
        server, (namespace, name) = self._server, key_of(pod)
        if is_deleted(pod) or "resourceClaimStatuses" in pod["status"]:
            return
        for each in pod["spec"].get("resourceClaims", ()):
            template = server["resourceclaimtemplates"].objects[
                namespace, each["resourceClaimTemplateName"]
            ]
            about = {"generateName": f"{name}-", "ownerReferences": _reference_to(pod)}
            claim = server.create(self._claims, namespace, template["spec"] | {"metadata": about})
            made = [{"name": each["name"], "resourceClaimName": claim["metadata"]["name"]}]
            made += pod["status"].get("resourceClaimStatuses", ())
            pod = server.patch(
                self._pods, pod, {"status": {"resourceClaimStatuses": made}}, "status"
            )

    def _claim(self, claim):
        """Take one step to free and delete the claim of a pod that is done."""
        server, owner, status = self._server, owner_of(claim), claim["status"]
        pod = self._pods.objects.get((key_of(claim)[0], owner["name"]))
        is_unbound = pod and "nodeName" not in pod["spec"]
        if pod and not (has_ended(pod) or (is_deleted(pod) and is_unbound)):
            return
        is_protected = _CLAIM_PROTECTION in claim["metadata"].get("finalizers", ())
        if status.get("reservedFor") or (is_protected and status.get("allocation")):
            freed = {"reservedFor": None} | ({"allocation": None} if is_protected else {})
            server.patch(self._claims, claim, {"status": freed}, "status")
        elif is_protected:
            server.patch(self._claims, claim, {"metadata": {"finalizers": None}})
        else:
            server.delete(self._claims, claim)
