"""Following a scheduler's reason to its root: a preemption, the gang, the owner or older pods."""

import pytest

from gpuyard.diagnose.past import from_events
from tests.support.cases import (
    GPU,
    UNSCHEDULABLE,
    ago,
    codes,
    died,
    doctor,
    event,
    job,
    main,
    node,
    ours,
    pod,
    read,
    report,
    says,
    thing,
    why,
)

RULE = "Its capacity goes to work of queue speech, by a rule that is new."
GANG = {"gang": "g", "gang-size": "2"}
ABSENT = [{"name": "data", "persistentVolumeClaim": {"claimName": "absent"}}]
OTHER_CLAIM = thing("v1", "PersistentVolumeClaim", "other", spec={})
FULL = node(), pod("hog", 8, on="n0", namespace="other")


def told(reason, message):
    return {"conditions": [UNSCHEDULABLE | {"reason": reason, "message": message}]}


def from_gpuyard(about, reason, message):
    return event(about, reason, message) | {"type": "Normal", "source": {"component": "gpuyard"}}


def stopping(manifest, **since):
    manifest["metadata"]["deletionTimestamp"] = ago(**since or {"seconds": 1})
    return manifest


@pytest.mark.parametrize("status", [{}, died(137), {"phase": "Succeeded"}])
def test_a_preempted_pod_is_told_for_whom_and_by_which_rule(status):
    target = {"type": "DisruptionTarget", "status": "True", "message": "Eviction API: evicting"}
    victim = stopping(ours(on="n0", status={"conditions": [target]} | status))
    heir = ours("heir", namespace="speech", status={"nominatedNodeName": "n0"})
    events = from_gpuyard(victim, "Scheduled", "Bound."), from_gpuyard(victim, "NewRule", RULE)
    found = why(node(), victim, heir, *events)
    assert says(found, "Evicted", RULE, "NewRule", "speech/heir") and len(found) == 1
    found = why(node(), victim, heir, *events, is_tenant=True)
    assert says(found, "Evicted", RULE) and "heir" not in str(found)
    assert "Evicted" not in codes(why(node(), victim, events[0]))


def test_kube_schedulers_preemption_is_told_in_its_words():
    victim = stopping(pod(on="n0"))
    said = event(victim, "Preempted", "Preempted by pod 1234 on node n0")
    assert says(why(node(), victim, said), "Evicted", "by pod 1234")


def test_a_preemption_is_found_after_its_pods_have_gone():
    train = job()
    said = from_gpuyard(train, "NewRule", f"1 pod preempted. {RULE}")
    for name in "train", "p":
        found = why(*FULL, train, said, ours(owner=train), name=name)
        assert says(found, "Evicted", RULE) and codes(found)[1:] == ["GpusAllInUse"]
    running = node(), train, said, ours(on="n0", owner=train)
    assert [(it.code, it.severity) for it in why(*running, name="train")] == [("Evicted", "note")]
    assert why(*running) == []
    cluster, _ = read([from_gpuyard(ours("gone"), "NewRule", RULE)])
    assert says(from_events(cluster, "team", "pod/gone").findings, "Evicted", RULE)
    assert from_events(cluster, "team", "job/gone") is from_events(cluster, "x", "gone") is None


@pytest.mark.parametrize(
    ("quirk", "code", "words"),
    [
        ({"volumes": ABSENT}, "VolumeNotReady", "team/absent"),
        ({"schedulingGates": [{"name": "a/b"}]}, "Gated", "a/b"),
        ({"nodeSelector": {"disk": "fast"}}, "NoMatchingNode", "disk=fast"),
        ({"container": main(0, cpu=500)}, "OtherResourceShort", "500 CPU"),
        ({"container": main(9)}, "TooBigForAnyNode", "9 GPUs"),
        ({"status": told("BindRefused", "A webhook says no.")}, "PodRejected", "webhook"),
    ],
)
def test_a_gangs_wait_is_traced_to_the_member_that_holds_it_up(quirk, code, words):
    found = why(node(), OTHER_CLAIM, ours(keys=GANG), ours("q", keys=GANG, **quirk))
    assert says(found, code, "Its gang waits for its pod q.", words)


def test_a_stuck_pod_that_its_gang_can_do_without_is_not_blamed():
    spare = ours("spare", keys=GANG, volumes=ABSENT)
    found = why(*FULL, OTHER_CLAIM, spare, ours(keys=GANG), ours("q", keys=GANG))
    assert codes(found) == ["GpusAllInUse"]


def test_nodes_that_were_not_read_are_not_counted_as_none():
    def checks(*objects):
        return "; ".join(report(objects, "p").checked)

    assert "its fit on 1 node" in checks(node(), pod("p", 1))
    assert "node" not in checks(pod("p", 1))


def test_a_gang_that_the_nodes_could_never_hold_is_not_told_to_wait():
    ranks = ours(gpus=8, keys=GANG), ours("q", 8, keys=GANG)
    assert says(why(*FULL, *ranks), "GangTooBig", "2 pods", "hold 1")
    assert codes(why(*FULL, node("n1"), *ranks)) == ["GpusAllInUse"]


def test_a_gang_waits_for_its_own_older_pods_to_stop():
    train, said = job(pods=2), told("GangRestarting", "It starts again once 1 have stopped.")
    old = stopping(ours("old", on="n0", owner=train), minutes=20)
    found = why(node(), train, old, ours(owner=train, status=said))
    assert says(found, "OlderPods", "old", "20 min ago", "--force")


def test_a_rollout_waits_for_the_gpus_of_the_replica_that_it_replaces():
    chat = thing("apps/v1", "Deployment", "chat", spec={})
    old, new = (thing("apps/v1", "ReplicaSet", it, chat, spec={}) for it in ("old", "new"))
    before = ours("before", 8, on="n0", owner=old)
    before["metadata"]["creationTimestamp"] = ago(days=1)
    rollout = node(), chat, old, new, ours(gpus=8, owner=new)
    assert says(why(*rollout, before), "OlderPods", "before", "maxUnavailable")
    assert codes(why(*rollout, before, is_tenant=True)) == ["InLine", "OlderPods"]
    assert codes(why(*rollout, ours("twin", 8, on="n0", owner=new))) == ["GpusAllInUse"]


@pytest.mark.parametrize(
    ("make", "reason", "said", "code"),
    [
        (ours, "Unschedulable", "It needs 1 GPU on one node. Of 1 node: 1 with no GPU.", "InLine"),
        (ours, "QueueLimit", "Queue team holds 8 GPUs, and its limit is 8 GPUs.", "QueueLimit"),
        (ours, "VolumeNotReady", "The volume claim team/data is not bound.", "VolumeNotReady"),
        (ours, "NoQueue", "The queue x does not exist.", "PodRejected"),
        (pod, "Unschedulable", f"0/1 nodes are available: 1 Insufficient {GPU}.", "InLine"),
        (pod, "Unschedulable", '0/1: persistentvolumeclaim "data" not found.', "VolumeNotReady"),
        (pod, "Unschedulable", "0/1: 1 node(s) had untolerated taint {a: b}.", "Tainted"),
        (pod, "Unschedulable", "The queue is closed.", "SchedulerDeclines"),
    ],
)
def test_a_tenant_gets_the_schedulers_reason_as_the_finding(make, reason, said, code):
    (found,) = why(*FULL, make(status=told(reason, said)), is_tenant=True)
    assert found.code == code and said in found.message


def test_a_job_that_its_deadline_ended_while_it_waited():
    failed = {"type": "Failed", "status": "True", "reason": "DeadlineExceeded"}
    train = job(activeDeadlineSeconds=600) | {"status": {"conditions": [failed]}}
    made = event(train, "SuccessfulCreate", "Created pod: p")
    waited = event(pod(), "FailedScheduling", "1 with no GPU free")
    found = why(train, made, waited, name="train")
    assert says(found, "DeadlineExceeded", "10 min", "never started", "no GPU free", "time-limit")
    for events in [made, waited, event(pod(), "Scheduled", "")], []:
        found = why(train, *events, name="train")
        assert says(found, "DeadlineExceeded") and "never" not in found[0].message
    killed = stopping(pod(on="n0", owner=train, status=died(143)))
    assert codes(why(node(), train, killed))[0] == "DeadlineExceeded"


def test_a_misspelt_key_is_found_on_the_pod_its_owners_and_their_templates():
    typed = {"gpuyard.io/gangsize": "4"}
    meant = "Did you mean gpuyard.io/gang-size?"
    assert says(why(node(), ours(on="n0", annotations=typed)), "UnknownKey", meant)
    train, empty = job(), job("empty", pods=0)
    train["metadata"]["labels"] = typed
    empty["spec"]["template"]["metadata"] = {"annotations": typed}
    assert says(why(node(), train, ours(on="n0", owner=train)), "UnknownKey", meant, "job/train")
    assert says(why(empty, name="empty"), "UnknownKey", meant)
    assert codes(doctor(node(), train, ours(on="n0", owner=train))) == ["UnknownKey"]
    sizeless = ours(keys={"gang": "g", "gangsize": "2"})
    assert codes(why(node(), sizeless)) == ["UnknownKey", "PodRejected"]
