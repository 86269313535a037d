"""No finding contradicts its evidence. `cases.report` checks that of every case, as here."""

import random

import pytest

from gpuyard.diagnose.findings import Cause
from gpuyard.diagnose.simulator import Simulator
from gpuyard.kube.api.scope import Scope
from gpuyard.model.updates import PutPod
from gpuyard.sandbox.manifests import queue
from tests.support.cases import UNSCHEDULABLE, main, node, ours, read, report, thing
from tests.support.contradictions import contradictions

TAINT = {"key": "team", "value": "nlp", "effect": "NoSchedule"}
QUIRKS = [
    {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "absent"}}]},
    {"nodeSelector": {"disk": "fast"}},
    {"nodeSelector": {"disk": "none"}},
    {"schedulingGates": [{"name": "a/b"}]},
    {"tolerations": [{"key": "team", "operator": "Exists"}]},
    {"container": main(cpu=500)},
    {"container": main(0, cpu=1)},
    {"container": main(4)},
]


def random_cluster(chance):
    objects = [thing("v1", "PersistentVolumeClaim", "other", spec={})]
    limit = {"limit": {"gpu": chance.choice([2, 8])}} if chance.random() < 0.2 else {}
    objects.append(queue("team", namespaces=["team"], **limit))
    for number in range(chance.randint(1, 4)):
        states = {"taints": [TAINT]}, {"cordoned": True}, {"labels": {"disk": "fast"}}, {}, {}
        gpus = chance.choice([2, 4, 8])
        objects.append(node(f"n{number}", gpus, **chance.choice(states)))
        if held := chance.choice([0, 0, 1, gpus // 2, gpus]):
            namespace = chance.choice(["team", "other"])
            objects.append(ours(f"hog{number}", held, f"n{number}", namespace=namespace))
    size, gpus = chance.randint(1, 4), chance.choice([1, 2, 4, 8])
    keys = {"gang": "g", "gang-size": str(size + (chance.random() < 0.1))} if size > 1 else {}
    for rank in range(size):
        quirk = chance.choice(QUIRKS) if chance.random() < 0.25 else {}
        objects.append(ours(f"p{rank}", gpus, keys=keys, **quirk))
    return objects


def left_waiting(objects):
    """Give each pod the condition that the engine would. Return the names of those that wait."""
    cluster, _ = read(objects)
    simulator = Simulator(cluster, Scope(), is_ours=True)
    for given in (each for each in cluster.pods.values() if each.is_waiting):
        simulator.engine.apply(PutPod(simulator.read(given)), cluster.now)
    simulator.engine.schedule(cluster.now)
    statuses = simulator.engine.explain(cluster.now)
    waiting = [each for each in objects if each["metadata"].get("uid") in statuses]
    for each in waiting:
        status = statuses[each["metadata"]["uid"]]
        reason = "Unschedulable" if status.reason.wants_node else status.reason.code
        said = {"reason": reason, "message": status.describe(str)}
        each["status"]["conditions"] = [UNSCHEDULABLE | said]
    return [each["metadata"]["name"] for each in waiting]


def test_random_clusters_get_a_cause_that_agrees_with_the_engines_own_message():
    seen = set()
    for seed in range(120):
        objects = random_cluster(chance := random.Random(seed))
        if waiting := left_waiting(objects):
            name = chance.choice(waiting)
            for is_tenant in False, True:
                codes = [each.code for each in report(objects, name, is_tenant).findings]
                assert codes and "SchedulerDeclines" not in codes, (seed, is_tenant)
                seen.update(codes)
    assert seen >= {"GpusAllInUse", "VolumeNotReady", "GangTooBig", "QueueLimit", "InLine"}


@pytest.mark.parametrize(
    ("cause", "complaint"),
    [
        (Cause("GpusAllInUse", "It needs 1 GPU.", "Wait."), "no pod runs"),
        (Cause("GpusAllInUse", "Its gang needs 2 pods of 1, and they have 8 free.", ""), "enough"),
        (Cause("InLine", "", "", ['"The volume claim team/data is absent."']), "another reason"),
        (Cause("GangIncomplete", "It starts with 2 pods, and only 2 exist.", ""), "them all"),
        (Cause("GangTooBig", "Its gang needs 2 pods, and they hold 2.", ""), "nodes hold it"),
        (Cause("TooBigForAnyNode", "It asks for 8 GPUs, and the largest has 8.", ""), "as large"),
        (Cause("SchedulerDeclines", "It fits.", "", ["1 Insufficient cpu"]), "lack of capacity"),
        (Cause("NoGpuNodes", "", "Wait."), "says to wait"),
        (Cause("GpusAllInUse", "", "Wait for work to end."), "names none"),
        (Cause("GpusScattered", "", "Ask for at most 0 GPUs a pod."), "for nothing"),
        (Cause("WorkloadFailed", "It never ran.", "Read its log."), "never ran"),
        (Cause("Cordoned", "", "kubectl uncordon n0"), "only an administrator"),
    ],
)
def test_the_check_finds_each_kind_of_contradiction(cause, complaint):
    idle, _ = read([node()])
    idle.snapshot.may_administer = False
    assert any(complaint in each for each in contradictions(cause.of("Pod/team/p"), idle))
