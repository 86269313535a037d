"""Stand-ins that follow an owner through its life, and are as easily upset as their originals.

`operators` makes an owner's pods. These add what the real programs do on a lost pod and on a
suspension, as `make conformance` shows.
"""

import asyncio
from contextlib import suppress

from gpuyard.kube.client.rest import ApiError
from tests.support import operators
from tests.support.operators import CONTROLLERS, EXCLUSIVE, JOBSET, LWS
from tests.support.ray_dashboard import finished_on_ray

ENDINGS = "Succeeded", "Completed", "Complete"


async def reconcile_forever(live, path, pause=0.05):
    while True:
        with suppress(ApiError):
            owner = await live.get(path)
            if not has_condition(owner, "Failed", *ENDINGS):
                await _RECONCILERS[owner["kind"]](live, path, owner, await _pods_of(live, owner))
        await asyncio.sleep(pause)


def has_condition(owner, *kinds):
    status = owner.get("status", {})
    true = {each["type"] for each in status.get("conditions", ()) if each["status"] == "True"}
    return not {*true, status.get("jobDeploymentStatus")}.isdisjoint(kinds)


async def _pods_of(live, owner):
    return await live.pods(owner["metadata"]["name"])


async def _set_status(live, path, **status):
    await live.api.patch(path, {"status": status})


async def _end(live, path, kind):
    await _set_status(live, path, conditions=[{"type": kind, "status": "True"}])


def _has_lost_one(pods):
    """A pod that is merely shutting down counts as failed."""
    bound = (each for each in pods if each.spec.node_name and each.status.phase != "Succeeded")
    return any(each.metadata.deletion_timestamp or each.has_ended for each in bound)


def _have_succeeded(pods):
    return bool(pods) and all(each.status.phase == "Succeeded" for each in pods)


async def _training_job(live, path, job, pods):
    if (await live.get(path))["spec"].get("runPolicy", {}).get("suspend"):
        await live.delete(*(it.metadata.name for it in pods if not it.metadata.deletion_timestamp))
        if job["kind"] == "MPIJob":  # The original suspends its launcher's Job instead.
            await live.api.delete(_jobs_path(live), {"propagationPolicy": "Background"})
    elif _has_lost_one(pods):
        await _end(live, path, "Failed")
    elif _have_succeeded(pods):
        await _end(live, path, "Succeeded")
    elif not pods:
        await CONTROLLERS[job["kind"]](live, job)


async def _ray_job(live, path, job, pods):
    stage = job.get("status", {}).get("jobDeploymentStatus")
    if stage is None:
        await CONTROLLERS["RayJob"](live, job)
        await _set_status(live, path, jobDeploymentStatus="Running")
    elif stage == "Running" and job["spec"].get("suspend"):
        await _set_status(live, path, jobDeploymentStatus="Suspending")
    elif stage == "Running" and _has_lost_one(pods):
        await _set_status(live, path, jobDeploymentStatus="Failed")
    elif stage == "Running" and live.namespace in finished_on_ray:
        await _set_status(live, path, jobDeploymentStatus="Complete")
    elif stage == "Suspending":  # It goes through with that, even if it is resumed meanwhile.
        await live.api.delete(f"/apis/ray.io/v1/namespaces/{live.namespace}/rayclusters")
        await live.delete(*(each.metadata.name for each in pods))
        await _set_status(live, path, jobDeploymentStatus="Suspended")
    elif stage == "Suspended" and not job["spec"].get("suspend"):
        await _set_status(live, path, jobDeploymentStatus=None)


async def _ray_cluster(live, path, cluster, pods):
    wanted, present = operators.ray_pods(cluster), {each.metadata.name for each in pods}
    await live.delete(*present - wanted.keys())
    for name in wanted.keys() - present:
        await operators.make_pod(live, cluster, name, wanted[name])


def _jobs_path(live):
    return f"/apis/batch/v1/namespaces/{live.namespace}/jobs"


async def _jobset(live, path, jobset, pods):
    chosen = {"labelSelector": f"{JOBSET}jobset-name={jobset['metadata']['name']}"}
    jobs = (await live.api.get(_jobs_path(live), dict, chosen))["items"]
    if unmade := [it for it in jobset["spec"]["replicatedJobs"] if not _jobs_of(it["name"], jobs)]:
        if all(_is_met(jobs, **each) for each in _dependencies(jobset, unmade[0])):
            await operators.start_replicated_job(live, jobset, unmade[0])
    elif any(has_condition(each, "Failed") for each in jobs):
        await _end(live, path, "Failed")
    elif all(has_condition(each, "Complete") for each in jobs):
        await _end(live, path, "Completed")
    for job in jobs if EXCLUSIVE in jobset["metadata"].get("annotations", {}) else ():
        name, spec = job["metadata"]["name"], job["spec"]
        if spec["parallelism"] < spec["completions"] and await live.bound(f"{name}-0-"):
            await live.api.patch(
                f"{_jobs_path(live)}/{name}", {"spec": {"parallelism": spec["completions"]}}
            )


def _jobs_of(name, jobs):
    return [it for it in jobs if it["metadata"]["labels"][f"{JOBSET}replicatedjob-name"] == name]


def _dependencies(jobset, job):
    spec = jobset["spec"]
    if spec.get("startupPolicy", {}).get("startupPolicyOrder") != "InOrder":
        return job.get("dependsOn", [])
    earlier = spec["replicatedJobs"][: spec["replicatedJobs"].index(job)]
    return [{"name": each["name"], "status": "Ready"} for each in earlier]


def _is_met(jobs, name, status):
    def has_reached(job):
        is_ready = job.get("status", {}).get("ready") == job["spec"]["parallelism"]
        return has_condition(job, "Complete") or (status == "Ready" and is_ready)

    return all(map(has_reached, _jobs_of(name, jobs)))


async def _train_job(live, path, train, pods):
    wanted = await operators.jobset_of(live, train)
    with suppress(ApiError):
        await operators.make(live, wanted, train, plays_controller=False)
    jobset = await live.get(below := operators.path_of(live, wanted))
    await _jobset(live, below, jobset, pods)
    for ending, mirrored in {"Completed": "Complete", "Failed": "Failed"}.items():
        if has_condition(jobset, ending):
            await _end(live, path, mirrored)


async def _leader_worker_set(live, path, lws, pods):
    """Keep its one group. The workers' StatefulSet belongs to the leader, and goes with it."""
    leader = next((it for it in pods if it.metadata.labels[f"{LWS}worker-index"] == "0"), None)
    key = lws["metadata"].get("annotations", {}).get(f"{LWS}exclusive-topology")
    if leader is None:
        await operators.start_leader(live, lws)
    elif (
        leader.metadata.deletion_timestamp
        or len(pods) > 1
        or (lws["spec"].get("startupPolicy") == "LeaderReady" and not leader.is_ready)
    ):
        return
    elif key is None:
        await operators.start_workers(live, lws)
    elif leader.spec.node_name:
        node = await live.get(f"/api/v1/nodes/{leader.spec.node_name}")
        await operators.start_workers(
            live, lws, nodeSelector={key: node["metadata"]["labels"][key]}
        )


_RECONCILERS = {
    **dict.fromkeys(["PyTorchJob", "TFJob", "MPIJob"], _training_job),
    "RayJob": _ray_job,
    "RayCluster": _ray_cluster,
    "JobSet": _jobset,
    "TrainJob": _train_job,
    "LeaderWorkerSet": _leader_worker_set,
}
KINDS = set(_RECONCILERS)
