"""What owners and other schedulers' keys make of a pod."""

import msgspec
import pytest

from gpuyard.kube.api.keys import Source
from gpuyard.kube.api.objects import Metadata, PodObject
from gpuyard.kube.api.scope import Scope
from gpuyard.kube.translate.integrations.context import Context
from gpuyard.kube.translate.integrations.jobs import JobObject
from gpuyard.kube.translate.integrations.owner_kinds import KINDS
from gpuyard.kube.translate.pods import to_pod
from gpuyard.model.pods import Followers
from gpuyard.model.queue_tree import QueueTree
from gpuyard.model.queues import Queue
from gpuyard.sandbox.manifests import container, pod, sharer
from tests.support.operators import JOBSET, KUBEFLOW, LWS, example

ANSWERING = Scope(scheduler_names=frozenset(["gpuyard", "kai-scheduler", "volcano"]))
KAI = {"schedulerName": "kai-scheduler"}
IN_KAI_GROUP = {"pod-group-name": "g"}
WORKER = {f"{KUBEFLOW}replica-type": "worker"}


def read(manifest, *owners, queues=(), stored=None, tiers=()):
    """`stored` has the objects that it names, by their API group."""
    manifest["metadata"]["namespace"] = "team"
    for nearest in owners[:1]:
        about = {"kind": nearest.kind, "name": "o", "uid": nearest.metadata.uid}
        manifest["metadata"]["ownerReferences"] = [about | {"apiVersion": "v1"}]

    def look_up(watched_kind, key):
        found = (stored or {}).get(watched_kind.group)
        return found and msgspec.convert({"metadata": {"name": "g"}} | found, watched_kind.read_as)

    context = Context(ANSWERING, look_up, lambda: tiers)
    return to_pod(msgspec.convert(manifest, PodObject), owners, QueueTree(queues), context)


def owner(name, labels=None, annotations=None, **changes):
    manifest = example(name)[-1]
    group, kind = manifest["apiVersion"].rpartition("/")[0], manifest["kind"]
    metadata = Metadata("o", uid=kind, labels=labels or {}, annotations=annotations or {})
    spec = manifest["spec"] | changes
    if kind == "Job":
        return Source(kind, metadata, msgspec.convert({"metadata": {}, "spec": spec}, JobObject))
    return Source(kind, metadata, KINDS[group, kind] and msgspec.convert(spec, KINDS[group, kind]))


def size_of(*given, **more):
    gang = read(*given, **more).gang
    return gang and gang.size


@pytest.mark.parametrize(
    ("job", "subdomain", "size"),
    [
        (owner("indexed-job"), "ranks", 3),
        (owner("indexed-job"), "", None),
        (owner("job"), "ranks", None),
        (owner("indexed-job", parallelism=9), "ranks", 3),
        (owner("indexed-job", annotations={"gpuyard.io/gang-size": "1"}), "ranks", 1),
        (owner("job", annotations={"kai.scheduler/batch-min-member": "2"}), "", 2),
        (owner("job", annotations={"scheduling.volcano.sh/group-min-member": "2"}), "", 2),
        (owner("job", scheduling={"schedulingPolicy": {"gang": {}}}), "", 3),
        (owner("job", scheduling={"schedulingPolicy": {"gang": {"minCount": 2}}}), "", 2),
        (
            owner(
                "job",
                {"kueue.x-k8s.io/queue-name": "q"},
                {"kueue.x-k8s.io/job-min-parallelism": "2"},
            ),
            "",
            2,
        ),
    ],
)
def test_size_of_a_jobs_gang(job, subdomain, size):
    assert size_of(pod("p", subdomain=subdomain), job) == size


def test_each_stage_of_a_jobset_is_a_gang_of_its_own_whatever_size_is_stated():
    in_order = {"startupPolicy": {"startupPolicyOrder": "InOrder"}}
    for stated in {}, {"kai.scheduler/batch-min-member": "3"}:
        owners = owner("job"), owner("jobset", annotations=stated, **in_order)
        gang = read(pod("p", labels={f"{JOBSET}replicatedjob-name": "worker"}), *owners).gang
        assert (gang.name, gang.size) == ("o-worker", 2)


def test_exclusive_leader_knows_the_gpus_of_the_pods_that_follow_it():
    exclusive = owner("leaderworkerset", annotations={f"{LWS}exclusive-topology": "rack"})

    def followers(index):
        labels = {f"{LWS}group-index": "0", f"{LWS}worker-index": index}
        return read(pod("p", labels=labels), exclusive).gang.followers

    assert (followers("0"), followers("1")) == (Followers("rack", pods=2, gpus_each=1), None)


@pytest.mark.parametrize(
    ("changes", "leaders"),
    [
        ({}, 3),
        ({"startupPolicy": "LeaderReady"}, 1),
        ({"annotations": {f"{LWS}exclusive-topology": "rack"}}, 1),
    ],
)
def test_leader_waits_for_workers_only_if_they_do_not_wait_for_it(changes, leaders):
    def member(group, index):
        labels = {f"{LWS}group-index": group, f"{LWS}worker-index": index}
        return read(pod("p", labels=labels), owner("leaderworkerset", **changes)).gang

    leader, worker = member("0", "0"), member("0", "1")
    assert (leader.size, worker.size) == (leaders, 3)
    assert leader.key == worker.key != member("1", "0").key


@pytest.mark.parametrize(
    "changes",
    [
        {"elasticPolicy": {"minReplicas": 2}},
        {"runPolicy": {"schedulingPolicy": {"minAvailable": 2}}},
    ],
)
def test_elastic_training_needs_its_master_among_its_minimum(changes):
    gang = read(pod("p", labels=WORKER), owner("pytorchjob", **changes)).gang
    assert (gang.size, gang.minima) == (2, (("master", 1),))


def test_pods_that_the_webhook_brought_count_only_on_those_that_it_will_bring():
    specs = example("mpijob")[0]["spec"]["mpiReplicaSpecs"]
    for each in specs.values():
        del each["template"]["spec"]["schedulerName"]
    mpi = owner("mpijob", mpiReplicaSpecs=specs)
    assert size_of(pod("p", labels=WORKER), mpi) == 3
    assert size_of(pod("p", labels={f"{KUBEFLOW}job-role": "launcher"}), mpi) is None


@pytest.mark.parametrize(
    ("group", "is_autoscaled", "size"),
    [
        ({"replicas": 4}, False, 5),
        ({"replicas": 4}, True, 1),
        ({"replicas": 4, "maxReplicas": 2, "numOfHosts": 3}, False, 7),
        ({"replicas": 0, "minReplicas": 2}, False, 3),
        ({"replicas": 4, "suspend": True}, False, None),
    ],
)
def test_ray_counts_the_workers_that_kuberay_will_make(group, is_autoscaled, size):
    (usual,) = example("raycluster")[0]["spec"]["workerGroupSpecs"]
    groups = [{"groupName": "gpu", "template": usual["template"]} | group]
    ray = owner("raycluster", workerGroupSpecs=groups, enableInTreeAutoscaling=is_autoscaled)
    assert size_of(pod("p", labels={"ray.io/node-type": "head"}), ray) == size


def test_spark_driver_is_the_last_choice_of_victim():
    assert read(pod("p", labels={"spark-role": "driver"}), owner("spark")).disruption.retries == 0


def test_pod_groups_give_each_role_its_minimum():
    kai = {"subGroups": [{"name": "a", "minMember": 1}, {"name": "b", "minMember": 2}]}
    member = pod("p", annotations=IN_KAI_GROUP, labels={"kai.scheduler/subgroup-name": "b"})
    gang = read(member, stored={"scheduling.run.ai": {"spec": kai}}).gang
    assert (gang.size, gang.role, gang.minima) == (3, "b", (("a", 1), ("b", 2)))

    volcano = {"spec": {"minMember": 3, "minTaskMember": {"ps": 1}}}
    said = {"scheduling.k8s.io/group-name": "g", "volcano.sh/task-spec": "ps"}
    gang = read(pod("p", annotations=said), stored={"scheduling.volcano.sh": volcano}).gang
    assert (gang.size, gang.role, gang.minima) == (3, "ps", (("ps", 1),))


def test_pod_group_of_one_is_no_gang_and_two_that_differ_are_a_conflict():
    def stored(kai, coscheduling):
        sizes = {"scheduling.run.ai": kai, "scheduling.x-k8s.io": coscheduling}
        return {group: {"spec": {"minMember": size}} for group, size in sizes.items()}

    both = pod("p", annotations=IN_KAI_GROUP, labels={"scheduling.x-k8s.io/pod-group": "g"})
    assert read(both, stored=stored(1, 1)).gang is None
    assert read(both, stored=stored(2, 3)).obstacle.code == "GangSizesDiffer"


def test_pod_group_that_is_too_large_is_refused():
    stored = {"scheduling.run.ai": {"spec": {"minMember": 100_001}}}
    obstacle = read(pod("p", annotations=IN_KAI_GROUP), stored=stored).obstacle
    assert "gang g needs 100,001 pods, and a gang may have 100,000" in str(obstacle)


@pytest.mark.parametrize(
    ("text", "is_preemptible"),
    [("1", True), ("t", True), ("TRUE", True), ("0", False), ("F", False), ("yes", False)],
)
def test_volcanos_preemptable_is_read_as_volcano_reads_it(text, is_preemptible):
    found = read(pod("p", annotations={"volcano.sh/preemptable": text}))
    assert (found.disruption.preemptible, found.obstacle) == (is_preemptible, None)


def test_our_keys_hold_over_the_peers_and_need_no_pod_group():
    said = IN_KAI_GROUP | {"volcano.sh/preemptable": "false"}
    found = read(
        pod("p", keys={"gang": "x", "gang-size": "2", "preemptible": "true"}, annotations=said)
    )
    assert (found.gang.size, found.disruption.preemptible, found.obstacle) == (2, True, None)


@pytest.mark.parametrize(
    ("fields", "queue", "waits"),
    [
        ({"labels": {"kai.scheduler/queue": "open"}}, "open", False),
        ({"labels": {"kai.scheduler/queue": "not-brought-over"}}, "own", False),
        ({"labels": {"kai.scheduler/queue": "theirs"}}, "own", True),
        ({"labels": {"project": "open"}}, "own", False),
        ({"labels": {"project": "open"}, **KAI}, "open", False),
        (KAI, "default-queue", False),
        ({"annotations": {"gpuyard.io/routed-from": "kai-scheduler"}}, "default-queue", False),
        ({"labels": {"kueue.x-k8s.io/queue-name": "theirs"}}, "own", False),
    ],
)
def test_peers_queue_is_followed_where_we_have_it(fields, queue, waits):
    listed = {"own": "team", "open": "*", "default-queue": "*", "theirs": "other"}
    queues = [Queue(name=name, namespaces=(it,)) for name, it in listed.items()]
    found = read(pod("p", **fields), queues=queues)
    assert (found.queue, found.obstacle is not None) == (queue, waits)


def test_kais_pods_get_kais_priorities_and_no_label_reaches_the_systems():
    trained, served = read(pod("p", **KAI)), read(pod("p", **KAI), owner("deployment"))
    assert (trained.priority, trained.disruption.protected) == (50, False)
    assert (served.priority, served.disruption.protected) == (125, True)
    labelled = pod("p", labels={"priorityClassName": "some"})
    for value, priority in (700, 700), (2_000_000_000, 0):
        assert read(labelled, stored={"scheduling.k8s.io": {"value": value}}).priority == priority


CLASSES = {
    "urgent": {"value": 900},
    "polite": {"value": 800, "preemptionPolicy": "Never"},
    "usual": {"value": 5, "preemptionPolicy": "Never", "globalDefault": True},
}


@pytest.mark.parametrize("by", ["label", "scheduling.run.ai", "scheduling.volcano.sh", "native"])
@pytest.mark.parametrize(
    ("named", "own", "expected"),
    [
        ("polite", None, (800, False)),
        ("polite", "urgent", (800, False)),
        ("urgent", None, (900, True)),
        ("urgent", "polite", (900, False)),
        ("urgent", "usual", (900, True)),
        ("absent", "usual", (5, False)),
    ],
)
def test_priority_class_keeps_its_policy_wherever_it_is_named(by, named, own, expected):
    naming = {
        "label": {"labels": {"priorityClassName": named}},
        "scheduling.run.ai": {"annotations": IN_KAI_GROUP},
        "scheduling.volcano.sh": {"annotations": {"scheduling.k8s.io/group-name": "g"}},
        "native": {"schedulingGroup": {"podGroupName": "g"}},
    }
    manifest = pod("p", **naming[by])
    if own:  # As the API server admits it.
        policy = CLASSES[own].get("preemptionPolicy", "PreemptLowerPriority")
        admitted = {"priority": CLASSES[own]["value"], "preemptionPolicy": policy}
        manifest["spec"] |= {"priorityClassName": own, **admitted}

    def look_up(watched_kind, key):
        group = {"spec": {"priorityClassName": named}}
        found = CLASSES.get(key) if watched_kind.kind == "PriorityClass" else group
        return found and msgspec.convert({"metadata": {}} | found, watched_kind.read_as)

    given = msgspec.convert(manifest, PodObject)
    found = to_pod(given, [], QueueTree(), Context(ANSWERING, look_up))
    assert (found.priority, found.disruption.may_evict) == expected


def test_volcanos_tiers_are_the_networks_and_need_its_labels():
    def within(tier, tiers):
        said = {"volcano.sh/network-topology-highest-tier": tier}
        return read(pod("p", annotations=said), tiers=tiers)

    assert within("2", ("leaf", "spine")).requirements.constraints.together.required == "spine"
    assert within("3", ("leaf", "spine")).requirements.constraints.together.required is None
    assert "no node has a label" in str(within("1", ()).obstacle)
    assert "highest-tier: 'low' is not" in str(within("low", ("leaf",)).obstacle)


def test_peers_shares_are_read_and_a_bad_one_is_named_as_it_was_written():
    def sharing(**said):
        manifest = sharer("p", {})
        manifest["metadata"]["annotations"] = {k.replace("_", "-"): v for k, v in said.items()}
        return read(manifest)

    assert sharing(gpu_memory="2048").requirements.request.gpu_memory == 2**31
    assert str(sharing(gpu_fraction="2").obstacle).startswith("gpu-fraction: '2' is not")
    assert "several" in str(sharing(gpu_fraction="0.5", gpu_fraction_num_devices="2").obstacle)
    assert read(pod("p", annotations={"gpu-memory": "a note"})).obstacle is None

    vgpu = {"volcano.sh/vgpu-number": "1", "volcano.sh/vgpu-memory": "3k"}
    main = container() | {"resources": {"limits": vgpu, "requests": vgpu}}
    found = read(pod("p", containers=[main]))
    assert (
        found.requirements.request.gpu_memory == 3000 * 2**20
        and not found.requirements.request.other
    )
    assert found.obstacle.code == "FractionNotWired"


@pytest.mark.parametrize(
    ("stated", "gibibytes"),
    [({"request": "4Gi"}, 4), ({"limit": "8Gi"}, 8), ({"limit": "8Gi", "request": "4Gi"}, 4)],
)
def test_kais_share_for_a_named_container_is_its_request_or_else_its_limit(stated, gibibytes):
    said = {f"nvidia.com/container.main.gpu-memory.{key}": it for key, it in stated.items()}
    manifest = sharer("p", {})
    manifest["metadata"]["annotations"] = said
    found = read(manifest)
    assert (found.requirements.request.gpu_memory, found.obstacle) == (gibibytes * 2**30, None)

    said["nvidia.com/container.other.gpu-memory.request"] = "1Gi"
    assert "several" in str(read(manifest).obstacle)


def test_share_may_be_for_an_init_container_that_kais_key_names():
    manifest = sharer("p", {"gpu-fraction": "0.5"})
    spec = manifest["spec"]
    spec["initContainers"], spec["containers"] = spec["containers"], [container("after")]
    manifest["metadata"]["annotations"]["gpu-fraction-container-name"] = "main"
    assert read(manifest).obstacle is None


def test_queue_of_kais_pod_group_wins_over_the_labels():
    labels, queues = (
        {"kai.scheduler/queue": "b"},
        [Queue(name=it, namespaces=("*",)) for it in "ab"],
    )
    member, stored = pod("p", annotations=IN_KAI_GROUP, labels=labels), {"spec": {"queue": "a"}}
    found = read(member, owner("job", labels), queues=queues, stored={"scheduling.run.ai": stored})
    assert found.queue == "a"


def test_semi_preemptible_gang_runs_as_an_ordinary_one():
    spec = {"minMember": 3, "preemptibility": "semi-preemptible", "priorityClassName": "inference"}
    member = pod("p", annotations=IN_KAI_GROUP, **KAI)
    found = read(member, stored={"scheduling.run.ai": {"spec": spec}})
    assert (found.obstacle, found.gang.size) == (None, 3)
    assert found.disruption == read(pod("p")).disruption


@pytest.mark.parametrize(
    ("of_group", "subgroup", "together"),
    [
        ({}, "left", ("rack", "left")),
        ({}, "leaf", ("zone", "right")),
        ({}, "free", (None, None)),
        ({"requiredTopologyLevel": "region"}, "left", ("region", None)),
    ],
)
def test_subgroup_keeps_to_the_outermost_topology_above_it(of_group, subgroup, together):
    subgroups = [
        {"name": "left", "minMember": 2, "topologyConstraint": {"requiredTopologyLevel": "rack"}},
        {"name": "right", "topologyConstraint": {"requiredTopologyLevel": "zone"}},
        {"name": "leaf", "minMember": 2, "parent": "right"},
        {"name": "free", "minMember": 1},
    ]
    stored = {"spec": {"subGroups": subgroups, "topologyConstraint": of_group}}
    member = pod("p", annotations=IN_KAI_GROUP, labels={"kai.scheduler/subgroup-name": subgroup})
    found = read(member, stored={"scheduling.run.ai": stored}).constraints.together
    assert (found.required, found.pod_set) == together


def test_kueues_job_is_a_sweep_once_it_has_begun():
    job = owner("job", {"kueue.x-k8s.io/queue-name": "q"})
    assert size_of(pod("p"), job) == 3
    job.body.status.ready = 3
    assert size_of(pod("p"), job) is None


def test_size_stated_on_a_leader_worker_set_is_each_groups():
    lws = owner("leaderworkerset", annotations={"gpuyard.io/gang-size": "3"})
    gangs = [read(pod("p", labels={f"{LWS}group-index": group}), lws).gang for group in "01"]
    assert [(each.name, each.size) for each in gangs] == [("o-0", 3), ("o-1", 3)]


def test_subgroups_that_are_their_own_parents_are_counted_once():
    tangle = {"subGroups": [{"name": "a"}, *[{"name": "a", "parent": "a", "minMember": 1}] * 40]}
    stored = {"scheduling.run.ai": {"spec": tangle}}
    assert size_of(pod("p", annotations=IN_KAI_GROUP), stored=stored) == 40


@pytest.mark.parametrize(
    ("annotations", "pod_set"),
    [
        ({"kueue.x-k8s.io/podset-required-topology": "rack"}, "worker"),
        (
            {
                "kueue.x-k8s.io/podset-required-topology": "rack",
                "kueue.x-k8s.io/podset-group-name": "g",
            },
            "g",
        ),
        ({"gpuyard.io/topology-required": "rack"}, None),
    ],
)
def test_kueues_required_topology_is_for_each_pod_set(annotations, pod_set):
    found = read(pod("p", labels=WORKER, annotations=annotations), owner("pytorchjob"))
    assert (found.constraints.together.required, found.constraints.together.pod_set) == (
        "rack",
        pod_set,
    )
