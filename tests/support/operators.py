"""Fakes of other projects' controllers. Each makes what its original would, labelled alike."""

import json
from pathlib import Path

import yaml

from gpuyard.sandbox.manifests import loose_definition
from tests.support.live import eventually

WORKLOADS = Path(__file__).parents[2] / "examples" / "workloads"
JOBSET, LWS, KUBEFLOW = (
    "jobset.sigs.k8s.io/",
    "leaderworkerset.sigs.k8s.io/",
    "training.kubeflow.org/",
)
EXCLUSIVE = "alpha.jobset.sigs.k8s.io/exclusive-topology"

# For each example of an operator: how many pods it makes, how many must start together, and how
# many of those need a GPU.
GANGS = {
    **dict.fromkeys(["jobset", "leaderworkerset", "pytorchjob", "trainjob"], (3, 3, 3)),
    "mpijob": (4, 4, 3),
    **dict.fromkeys(["raycluster", "rayjob"], (4, 3, 2)),
}

# Coscheduling's PodGroup is left out, so that one kind is installed after gpuyard has asked for it.
_USUAL = {
    "jobset.x-k8s.io/v1alpha2": ["JobSet"],
    "leaderworkerset.x-k8s.io/v1": ["LeaderWorkerSet"],
    "kubeflow.org/v1": ["PyTorchJob", "TFJob"],
    "kubeflow.org/v2beta1": ["MPIJob"],
    "trainer.kubeflow.org/v1alpha1": ["TrainJob", "TrainingRuntime"],
    "ray.io/v1": ["RayCluster", "RayJob"],
    "sparkoperator.k8s.io/v1beta2": ["SparkApplication"],
    "scheduling.run.ai/v2alpha2": ["PodGroup"],
    "scheduling.volcano.sh/v1beta1": ["PodGroup"],
    "native.example.com/v1alpha2": ["PodGroup"],
    "kueue.x-k8s.io/v1beta2": ["LocalQueue", "WorkloadPriorityClass"],
    "kai.scheduler/v1alpha1": ["Topology"],
    "example.com/v1": ["Workflow"],
}
_CLUSTER_WIDE = "WorkloadPriorityClass", "Topology"


def path_of(live, manifest):
    """Return the path of a namespaced custom resource."""
    scope = f"/apis/{manifest['apiVersion']}/namespaces/{live.namespace}"
    return f"{scope}/{_plural(manifest['kind'])}/{manifest['metadata']['name']}"


def example(name):
    return list(yaml.safe_load_all((WORKLOADS / f"{name}.yaml").read_text()))


def resource(api_version, kind, name, spec, **metadata):
    return {
        "apiVersion": api_version,
        "kind": kind,
        "metadata": {"name": name, **metadata},
        "spec": spec,
    }


async def make(live, manifest, owner=None, plays_controller=True):
    """Create an object, with its CRD if need be, and play its controller. Return it as stored."""
    version, kind = manifest["apiVersion"], manifest["kind"]
    if "." in version.rpartition("/")[0]:
        await define(live, version, kind)
    if owner:
        reference = {key: owner[key] for key in ("apiVersion", "kind")} | {"controller": True}
        reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
        manifest["metadata"]["ownerReferences"] = [reference]
    root = "/api/v1" if version == "v1" else f"/apis/{version}"
    within = "" if kind in _CLUSTER_WIDE else f"/namespaces/{live.namespace}"
    collection = f"{root}{within}/{_plural(kind)}"
    if "." in version and within:
        live.custom_collections.append(collection)
    made = json.loads(await live.api.post(collection, manifest))
    if plays_controller and (controller := CONTROLLERS.get(kind)):
        await controller(live, made)
    return made


async def define(live, version, kind):
    """Define a kind with all the usual ones, since the API server pauses 2 s after each batch."""
    usual = [(each, name) for each, names in _USUAL.items() for name in names]
    kinds = dict.fromkeys([*usual, (version, kind)])
    await live.sandbox.define(*(_definition(*each) for each in kinds))


def _definition(version, kind):
    scale = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}
    scope = "Cluster" if kind in _CLUSTER_WIDE else "Namespaced"
    definition = loose_definition(version, kind, scope, subresources={"scale": scale})
    definition["spec"]["names"]["plural"] = _plural(kind)
    definition["metadata"]["name"] = f"{_plural(kind)}.{definition['spec']['group']}"
    definition["metadata"]["annotations"] = {"api-approved.kubernetes.io": "unapproved, a fake"}
    return definition


def _plural(kind):
    name = kind.lower()
    return f"{name[:-1]}ies" if name[-1] == "y" else f"{name}es" if name[-1] == "s" else f"{name}s"


def _labelled(template, labels, annotations=None, **spec):
    given = template.get("metadata", {})
    metadata = {
        "labels": given.get("labels", {}) | labels,
        "annotations": given.get("annotations", {}) | (annotations or {}),
    }
    return {"metadata": metadata, "spec": template["spec"] | spec}


async def make_pod(live, owner, name, template):
    return await make(
        live, resource("v1", "Pod", name, template["spec"], **template["metadata"]), owner
    )


async def start_replicated_job(live, jobset, job):
    name, given = jobset["metadata"]["name"], job["template"]["spec"]
    for index in range(job.get("replicas", 1)):
        labels = {"jobset-name": name, "replicatedjob-name": job["name"], "job-index": str(index)}
        labels = {JOBSET + key: value for key, value in labels.items()}
        template = _labelled(given["template"], labels, labels, subdomain=name)
        template["spec"].setdefault("restartPolicy", "OnFailure")  # As the original's webhook does.
        spec = {"completions": 1} | given | {"completionMode": "Indexed", "template": template}
        if EXCLUSIVE in jobset["metadata"].get("annotations", {}):
            spec["parallelism"] = 1  # The original's webhook refuses the others for now.
        child = resource("batch/v1", "Job", f"{name}-{job['name']}-{index}", spec, labels=labels)
        await make(live, child, jobset)


async def _jobset(live, jobset):
    for job in jobset["spec"]["replicatedJobs"]:
        if not job.get("dependsOn"):
            await start_replicated_job(live, jobset, job)


async def jobset_of(live, train):
    scope = f"/apis/{train['apiVersion']}/namespaces/{live.namespace}"
    runtime = await live.get(f"{scope}/trainingruntimes/{train['spec']['runtimeRef']['name']}")
    spec, nodes = runtime["spec"]["template"]["spec"], train["spec"]["trainer"]["numNodes"]
    spec["replicatedJobs"][-1]["template"]["spec"] |= {"parallelism": nodes, "completions": nodes}
    return resource("jobset.x-k8s.io/v1alpha2", "JobSet", train["metadata"]["name"], spec)


async def _train_job(live, train):
    await make(live, await jobset_of(live, train), train)


async def _stateful_set(live, owner, name, template, replicas, **spec):
    selector = {"matchLabels": template["metadata"]["labels"]}
    spec |= {"replicas": replicas, "selector": selector, "template": template}
    spec |= {"podManagementPolicy": "Parallel"}
    await make(live, resource("apps/v1", "StatefulSet", name, spec), owner)


def _member(lws, index):
    """The original's webhook would give each worker its own index."""
    name, group = lws["metadata"]["name"], lws["spec"]["leaderWorkerTemplate"]
    labels = {f"{LWS}name": name, f"{LWS}group-index": "0", f"{LWS}worker-index": index}
    return _labelled(group["workerTemplate"], labels, {f"{LWS}size": str(group["size"])})


async def start_leader(live, lws):
    await _stateful_set(live, lws, lws["metadata"]["name"], _member(lws, "0"), 1)


async def start_workers(live, lws, **spec):
    name = f"{lws['metadata']['name']}-0"
    leader, template = await live.get(f"{live.path}/pods/{name}"), _member(lws, "1")
    template["spec"] |= spec
    workers = lws["spec"]["leaderWorkerTemplate"]["size"] - 1
    await _stateful_set(live, leader, name, template, workers, ordinals={"start": 1})


async def _leader_worker_set(live, lws):
    await start_leader(live, lws)
    await eventually(lambda: live.pods(lws["metadata"]["name"]))
    await start_workers(live, lws)


async def _training_job(live, job):
    name = job["metadata"]["name"]
    (specs,) = (it for key, it in job["spec"].items() if key.endswith("ReplicaSpecs"))
    assert specs.get("Master", {"replicas": 1}).get("replicas") == 1, "the webhook refuses that"
    for role, replicas in specs.items():
        for index in range(replicas.get("replicas", 1)):
            labels = {"job-name": name, "replica-type": role.lower(), "replica-index": str(index)}
            labels = {KUBEFLOW + key: value for key, value in labels.items()}
            template = _labelled(replicas["template"], labels, restartPolicy="OnFailure")
            await make_pod(live, job, f"{name}-{role.lower()}-{index}", template)


async def _mpi_job(live, job):
    name, specs = job["metadata"]["name"], job["spec"]["mpiReplicaSpecs"]

    def template(role, restart):
        labels = {f"{KUBEFLOW}job-name": name, f"{KUBEFLOW}job-role": role.lower()}
        return _labelled(specs[role]["template"], labels, restartPolicy=restart, subdomain=name)

    for index in range(specs["Worker"]["replicas"]):
        await make_pod(live, job, f"{name}-worker-{index}", template("Worker", "Never"))
    if job["spec"].get("launcherCreationPolicy") == "WaitForWorkersReady":
        await live.until_running(name, specs["Worker"]["replicas"])
    launcher = {"template": template("Launcher", "OnFailure")}
    await make(live, resource("batch/v1", "Job", f"{name}-launcher", launcher), job)


def ray_pods(cluster):
    """Return the template of each pod that a RayCluster should have, by name."""
    name, spec, wanted = cluster["metadata"]["name"], cluster["spec"], {}
    head = spec["headGroupSpec"] | {"groupName": "headgroup", "replicas": 1}
    for kind, group in ("head", head), *(("worker", it) for it in spec["workerGroupSpecs"]):
        labels = {"cluster": name, "node-type": kind, "group": group["groupName"]}
        template = _labelled(group["template"], {f"ray.io/{key}": it for key, it in labels.items()})
        wanted |= {f"{name}-{group['groupName']}-{it}": template for it in range(group["replicas"])}
    return wanted


async def _ray_cluster(live, cluster):
    for name, template in ray_pods(cluster).items():
        await make_pod(live, cluster, name, template)


async def _ray_job(live, job):
    run = job["metadata"]["resourceVersion"]  # Each run has a new cluster.
    name, spec = f"{job['metadata']['name']}-{run}", job["spec"]["rayClusterSpec"]
    await make(live, resource("ray.io/v1", "RayCluster", name, spec), job)


async def _spark_application(live, application):
    name, spec = application["metadata"]["name"], application["spec"]

    def template(role):
        gpu = spec[role].get("gpu")
        limits = {gpu["name"]: gpu["quantity"]} if gpu else {}
        main = {"name": "spark", "image": spec["image"], "resources": {"limits": limits}}
        pod = {"schedulerName": spec[role]["schedulerName"], "containers": [main]}
        labels = {"spark-app-selector": f"spark-{name}", "spark-role": role}
        return _labelled({"spec": pod}, labels, restartPolicy="Never")

    driver = await make_pod(live, application, f"{name}-driver", template("driver"))
    await live.until_running(name)
    for number in range(spec["executor"]["instances"]):
        await make_pod(live, driver, f"{name}-exec-{number + 1}", template("executor"))


CONTROLLERS = {
    "JobSet": _jobset,
    "TrainJob": _train_job,
    "LeaderWorkerSet": _leader_worker_set,
    "PyTorchJob": _training_job,
    "TFJob": _training_job,
    "MPIJob": _mpi_job,
    "RayCluster": _ray_cluster,
    "RayJob": _ray_job,
    "SparkApplication": _spark_application,
}
