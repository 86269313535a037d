"""Clusters as `kubectl get` would show them, and the questions that can be put to them."""

import json
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

from gpuyard.diagnose import collect, diagnosis
from gpuyard.diagnose.subjects import find_subject
from gpuyard.kube.api.scope import Scope
from gpuyard.sandbox import manifests
from gpuyard.sandbox.machines import SimulatedNode
from tests.support.contradictions import assert_consistent

A100, GPU = "NVIDIA-A100-SXM4-80GB", "nvidia.com/gpu"
UNSCHEDULABLE = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}


def ago(**time):
    return (datetime.now(UTC) - timedelta(**time)).strftime("%Y-%m-%dT%H:%M:%SZ")


def thing(api_version, kind, name, owner=None, namespace="team", **fields):
    metadata = {"name": name, "namespace": namespace, "uid": f"{kind}-{name}"}
    return owned({"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}, owner)


def owned(manifest, owner):
    if owner:
        about = {key: owner["metadata"][key] for key in ("name", "uid")}
        reference = {key: owner[key] for key in ("apiVersion", "kind")} | about
        manifest["metadata"]["ownerReferences"] = [reference]
    return manifest


def node(name="n0", gpus=8, offers=None, capacity=None, conditions=(), model=A100, **fields):
    """Return a GPU node. `offers` changes only its allocatable, and `capacity` both."""
    made = SimulatedNode(name, gpus, model, allocatable=capacity or {}, **fields).manifest(
        "127.0.0.1"
    )
    made["status"]["allocatable"] = made["status"]["allocatable"] | (offers or {})
    made["status"]["conditions"] += conditions
    made["metadata"]["creationTimestamp"] = ago(days=9)
    return {"apiVersion": "v1", "kind": "Node"} | made


def cloud_node(labels, offers=None, ready="True", taints=()):
    """Return a node with none of the labels that feature discovery gives."""
    amounts = {"cpu": "47810m", "memory": "181Gi", "pods": "110"} | (offers or {})
    conditions = [{"type": "Ready", "status": ready}] if ready else []
    status = {"capacity": amounts, "allocatable": amounts, "conditions": conditions}
    made = thing("v1", "Node", "n0", namespace="", spec={"taints": taints}, status=status)
    made["metadata"] |= {"labels": labels, "creationTimestamp": ago(days=9)}
    return made


def main(gpus=1, cpu=None, memory=None, other=None, **fields):
    amounts = {GPU: gpus, "cpu": cpu, "memory": memory} | (other or {})
    limits = {name: str(amount) for name, amount in amounts.items() if amount}
    return {
        "name": "main",
        "image": "app",
        "resources": {"limits": limits, "requests": limits},
    } | fields


def pod(
    name="p", gpus=1, on=None, owner=None, namespace="team", container=None, status=None, **fields
):
    """Return a pod that runs if it is on a node, and is otherwise unschedulable."""
    fields = {
        "schedulerName": "default-scheduler",
        "containers": [container or main(gpus)],
    } | fields
    made = manifests.pod(name, **fields)
    made["metadata"] |= {
        "namespace": namespace,
        "uid": f"Pod-{name}",
        "creationTimestamp": ago(hours=3),
    }
    usual = {
        "phase": "Pending",
        "conditions": [UNSCHEDULABLE | {"message": "0/1 nodes are available"}],
    }
    if on:
        made["spec"]["nodeName"] = on
        usual = {
            "phase": "Running",
            "containerStatuses": [{"name": "main", "state": {"running": {}}}],
        }
    return owned(made | {"status": usual | (status or {})}, owner)


def ours(*given, **fields):
    return pod(*given, schedulerName="gpuyard", **fields)


def died(code=1, reason="Error", after=600, **more):
    times = {"startedAt": ago(seconds=after + 5), "finishedAt": ago(seconds=5)}
    state = {"terminated": {"exitCode": code, "reason": reason, **times, **more}}
    waiting = {"waiting": {"reason": "CrashLoopBackOff"}}
    return {
        "containerStatuses": [
            {"name": "main", "state": waiting, "lastState": state, "restartCount": 4}
        ]
    }


def part(name="nvidia-device-plugin-daemonset", on="n0", **fields):
    daemons = thing("apps/v1", "DaemonSet", name)
    return pod(f"{name}-{on}", 0, on, daemons, "gpu-operator", **fields)


def event(about, reason, message):
    target = {"kind": about["kind"]} | {
        key: about["metadata"].get(key, "") for key in ("name", "namespace", "uid")
    }
    name = f"{target['name']}.{reason}"
    return thing("v1", "Event", name, involvedObject=target, reason=reason, message=message)


def job(name="train", pods=1, template=None, **spec):
    given = {
        "parallelism": pods,
        "completions": pods,
        "template": {"spec": (template or pod())["spec"]},
    }
    return thing("batch/v1", "Job", name, spec=given | spec)


def gpu(holder="p", on="n0", card=0, **values):
    """Return DCGM's lines for one card. Each keyword is a field's name in lower case."""
    labels = (
        f'gpu="{card}",UUID="GPU-{on}-{card}",modelName="NVIDIA A100-SXM4-80GB",Hostname="{on}"'
    )
    if holder:
        labels += f',namespace="team",pod="{holder}"'
    return "".join(f"DCGM_FI_DEV_{name.upper()}{{{labels}}} {it}\n" for name, it in values.items())


def read(objects, name=None, log=None, metrics=None):
    """Return the index of these objects, and the subject of that name."""
    with tempfile.TemporaryDirectory() as folder:
        files = {"all.json": json.dumps({"items": objects}), "p.log": log, "gpus.prom": metrics}
        for file, text in files.items():
            if text:
                Path(folder, file).write_text(text)
        return collect.from_files([Path(folder)], lambda it: name and find_subject(it, name, None))


def report(objects, name=None, is_tenant=False, **files):
    """Return the report of `why`, or with no name of `doctor`. A `log` is the pod `p`'s.

    A tenant reads only the namespace `team`. Every report is checked for contradictions.
    """
    if is_tenant:
        objects = [it for it in objects if it["metadata"].get("namespace") == "team"]
    case, subject = read(objects, name, **files)
    case.snapshot.has_all_pods = not is_tenant

    def checked(may_administer):
        case.snapshot.may_administer = may_administer
        found = diagnosis.why(case, subject, Scope()) if name else diagnosis.doctor(case, Scope())
        return assert_consistent(found, case)

    without_rights = checked(False)
    return without_rights if is_tenant else checked(True)


def why(*objects, name="p", **more):
    return report(objects, name, **more).findings


def doctor(*objects, **more):
    return report(objects, **more).findings


def codes(findings):
    return [each.code for each in findings]


def says(findings, code, *phrases):
    """Return whether the root cause has this code and these words."""
    assert codes(findings)[:1] == [code], findings
    told = " ".join([findings[0].message, *findings[0].evidence, findings[0].fix])
    assert all(each in told for each in phrases), told
    return True
