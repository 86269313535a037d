import pytest
from msgspec.structs import replace

from gpuyard.kube.api.objects import Metadata
from gpuyard.kube.api.resources.gpu_pool import PoolObject, PoolSpec
from gpuyard.kube.api.resources.pool_status import status_of
from gpuyard.model.actions import Cordon, DeleteNode, Resize, Uncordon
from gpuyard.model.checkpoints import NodeGroupCheckpoint
from gpuyard.model.constraints import Constraints, PodTerm
from gpuyard.model.disruption import Pdb
from gpuyard.model.nodes import Autoscaler
from gpuyard.model.pools import Machine, NodeGroupStatus
from gpuyard.model.readings import Problem
from gpuyard.model.reports import AutoscalerHints
from gpuyard.model.selectors import HOSTNAME, AnyOf, Selector
from gpuyard.model.updates import (
    ObserveNodeGroup,
    ObserveOrphans,
    RemoveNode,
    RemoveNodeGroup,
    RestoreNodeGroup,
    SetPdb,
    SetVolumeClaim,
)
from gpuyard.model.volumes import Volume, VolumeClaim
from tests.support.pools import START, PoolYard, group
from tests.support.serving import Deployed
from tests.support.yard import Yard, gang, node, nodes, peers, pod, pods

HOUR = 3600
OPTED_IN = {"consolidates": True}
APART = Constraints(anti_affinity=(PodTerm(peers("kube-system", app="dns"), HOSTNAME),))
CHECKPOINTS = {"queue": "vision", "checkpoint_interval": 600}


def with_one_provisioned(work=None, **given):
    """Its own node is then free again."""
    yard = PoolYard(nodes(1), **given)
    filler, work = yard.started(pod(gpus=8)), yard.submit(work or pod())
    yard.wait(START).delete(filler)
    return yard, work, yard.where(work)[0]


def test_the_node_that_has_been_empty_for_an_hour_goes_and_no_other():
    yard = PoolYard()
    first, second = yard.submit(pods(2, gpus=8))
    (name,) = yard.wait(START).where(second)
    yard.submit(pod(gpus=0, on=name, managed=False, is_daemon=True))
    yard.finish(second)
    assert yard.wait(HOUR - 1).sizes == {"a": 2}
    assert list(yard.wait(10).clouds["a"].machines) == yard.where(first)
    assert [type(each) for each in yard.node_actions[1:]] == [Cordon, DeleteNode]


def test_empty_node_stays_open_while_its_provider_might_end_another_in_its_place():
    yard, job, name = with_one_provisioned()
    machines = yard.clouds["a"].machines
    machines[name] = replace(machines[name], blocked_by="busy")
    yard.finish(job)
    assert yard.wait(2 * HOUR).node_actions[1:] == []

    machines[name] = replace(machines[name], blocked_by=None)
    assert yard.wait(10).sizes == {}


def test_pod_that_binds_as_its_node_is_closed_keeps_the_node():
    yard, job, name = with_one_provisioned()
    yard.on_close = lambda closed: yard.submit(pod(on=closed, managed=False))
    yard.finish(job)
    assert yard.wait(HOUR + 60).sizes == {"a": 1}
    assert yard.node_actions[-1] == Uncordon(name) and not yard.status.nodes[name].cordoned


def test_release_that_a_restart_cuts_short_is_finished():
    yard, job, _ = with_one_provisioned()
    yard.finish(job)
    assert isinstance(yard.wait(HOUR).node_actions[-1], Cordon)
    assert yard.restarted().wait(10).sizes == {}


@pytest.mark.parametrize("stated", [{"is_pinned": True}, {"cordoned": True}, {"managed": False}])
def test_empty_node_that_is_not_ours_to_remove_stays(stated):
    yard, job, name = with_one_provisioned()
    yard.add(replace(yard.status.nodes[name], **stated))
    yard.finish(job)
    assert yard.wait(9 * HOUR).sizes == {"a": 1} and yard.groups["a"].members[name].kept_by


def beside_a_system_pod(**stated):
    yard, job, name = with_one_provisioned()
    usual = {"gpus": 0, "cpu": 1, "is_safe_to_evict": True, "labels": {"app": "dns"}}
    usual |= {"owner": "replica-set", "endless": True}
    small = pod(name="dns", namespace="kube-system", on=name, managed=False, **usual | stated)
    yard.submit(small)
    yard.finish(job)
    return yard, small, name


def test_pod_that_is_safe_to_evict_is_evicted_and_its_node_goes():
    yard, small, name = beside_a_system_pod()
    yard.add(node("n0", managed=False))
    assert yard.wait(HOUR - 1).evictions == []
    assert yard.wait(10).evicted() == ["dns"] and yard.status.nodes[name].cordoned
    assert yard.sizes == {"a": 1}
    yard.delete(small)
    assert yard.settle().sizes == {}


def test_pod_that_comes_back_to_the_cordoned_node_is_not_evicted_again_at_once():
    yard, small, name = beside_a_system_pod()
    yard.wait(HOUR + 1).delete(small)
    yard.submit(replace(small, uid="again", created=yard.now))
    assert len(yard.wait(60).evictions) == 1 and not yard.status.nodes[name].cordoned


@pytest.mark.parametrize(
    ("stated", "why"),
    [
        ({"is_safe_to_evict": False}, "is not marked safe to evict"),
        ({"labels": {"app": "guarded"}}, "is guarded by the disruption budget kube-system/b"),
        ({"owner": None}, "is no replica, so its work would be lost"),
        ({"endless": False}, "is no replica, so its work would be lost"),
        ({"cpu": 9}, "fits on no other node that stays"),
        ({"constraints": APART}, "fits on no other node that stays"),
        ({"volume_claims": ("kube-system/local",)}, "fits on no other node that stays"),
    ],
)
def test_pod_that_keeps_an_idle_node_is_named_in_the_pools_status(stated, why):
    yard, _, name = beside_a_system_pod(**stated)
    yard.add(node("n0", cpu=8))
    yard.submit(pod(gpus=0, namespace="kube-system", labels={"app": "dns"}, on="n0", managed=False))
    local = Volume("disk", (AnyOf.labelled(HOSTNAME, name),))
    yard.apply(SetVolumeClaim(key := "kube-system/local", VolumeClaim(name=key, volumes=(local,))))
    guarded = Selector.of({"app": "guarded"})
    budget = Pdb(name="b", namespace="kube-system", selector=guarded, allowed=0)
    yard.apply(SetPdb("kube-system", "b", budget))

    def shown():
        pool = PoolObject(metadata=Metadata(), spec=PoolSpec([]))
        status = status_of(pool, [yard.groups["a"]], [])
        failing = [it["message"] for it in status["conditions"] if it["status"] == "False"]
        return status["groups"][0]["keptNodes"][0]["message"], failing

    yard.wait(60)
    assert shown() == (f"pod kube-system/dns {why}", [])
    assert yard.wait(2 * HOUR).evictions == [] and yard.sizes == {"a": 1}
    assert f"{name}: pod kube-system/dns {why}." in shown()[1][0]


def test_no_pod_is_evicted_unless_all_of_them_fit_elsewhere_together():
    yard, small, name = beside_a_system_pod(cpu=5)
    yard.add(node("n0", cpu=8))
    yard.submit(replace(small, uid="second", name="second"))
    assert yard.wait(2 * HOUR).evictions == []
    assert yard.groups["a"].members[name].kept_by.endswith("fits on no other node that stays")


def test_no_pod_is_evicted_unless_their_budget_allows_for_all_of_them():
    yard, small, name = beside_a_system_pod()
    yard.submit(replace(small, uid="second", name="second"))
    budget = Pdb(name="b", namespace="kube-system", selector=Selector.of(small.labels), allowed=1)
    assert yard.apply(SetPdb("kube-system", "b", budget)).wait(2 * HOUR).evictions == []
    assert "budget kube-system/b guards its pods" in yard.groups["a"].members[name].kept_by


def test_group_is_kept_at_its_least():
    yard = PoolYard(groups=[group(min_nodes=2)])
    work = yard.submit(pods(4, gpus=8))
    yard.wait(START).finish(work)
    assert yard.wait(9 * HOUR).sizes == {"a": 2} and yard.launched == 4


def test_machine_from_before_the_pool_that_has_no_node_here_is_left_alone():
    yard = PoolYard(pool={"created": 0.0})
    cloud = yard.clouds["a"]
    cloud.wanted, cloud.start = 1, float("inf")
    cloud.machines["theirs"] = Machine(name="theirs", created=-HOUR)
    assert yard.wait(9 * HOUR).node_actions == []


def test_new_work_goes_to_owned_nodes_first():
    yard, _, _ = with_one_provisioned()
    assert yard.where(yard.started(pod())) == ["n0"]


def test_lightly_used_node_stays_by_default():
    yard, job, name = with_one_provisioned(pod(**CHECKPOINTS))
    assert yard.run(9 * HOUR).where(job) == [name]


def test_opted_in_work_that_loses_little_is_moved_and_its_node_goes():
    yard, job, _ = with_one_provisioned(pod(**CHECKPOINTS), pool=OPTED_IN)
    assert yard.run(HOUR + 60).where(job) == ["n0"] and yard.sizes == {}
    assert [each.code for each in yard.evictions] == ["Consolidated"]


@pytest.mark.parametrize(
    "stated",
    [
        {"gpus": 4, "queue": "vision"},  # By then it would lose more than the node costs.
        {"preemptible": False, **CHECKPOINTS},
        {"is_pinned": True, **CHECKPOINTS},
        {"retries": 0, **CHECKPOINTS},
        {"serving": True, "queue": "vision"},
        {"labels": {"app": "guarded"}, **CHECKPOINTS},
    ],
)
def test_opted_in_work_that_must_not_move_or_would_lose_more_stays(stated):
    yard, job, name = with_one_provisioned(
        pod(**stated), pool=OPTED_IN | {"consolidate_after": 3 * HOUR}
    )
    budget = Pdb(name="b", namespace="team", selector=Selector.of({"app": "guarded"}), allowed=0)
    yard.apply(SetPdb("team", "b", budget))
    assert yard.run(9 * HOUR).where(job) == [name] and yard.evictions == []


def test_opted_in_replica_moves_by_starting_the_new_one_first():
    yard = PoolYard(nodes(1), pool=OPTED_IN | {"consolidate_after": 120})
    filler = yard.started(pod(gpus=7))
    chat = Deployed(yard, load=130, min_replicas=2).run(START + 90)
    assert len(chat.ready) == 2 and yard.sizes == {"a": 1}

    yard.delete(filler)
    for _ in range(200):
        assert len(chat.run(5).ready) >= 2
    assert yard.sizes == {} and yard.where(chat.pods) == ["n0", "n0"] and yard.evictions == []


def test_shrinking_service_leaves_the_pools_node_first():
    yard = PoolYard(nodes(1, gpus=3))
    chat = Deployed(yard, replicas=3, load=450).run(START + 900)
    chat.load = 150
    assert set(yard.where(chat.run(600).pods)) == {"n0"} and yard.sizes == {"a": 1}


def test_group_that_is_removed_leaves_its_nodes_and_their_work():
    yard, job, name = with_one_provisioned()
    waiting = yard.submit(gang(2, gpus=8))
    yard.settle()
    yard.apply(RemoveNodeGroup("burst/a"))
    yard.clouds.clear()
    assert yard.wait(9 * HOUR).where(job) == [name] and yard.why(waiting).wants_node


def test_another_autoscaler_is_told_of_gangs_protected_work_and_spare_capacity():
    karpenters = node("k", labels={"karpenter.sh/nodepool": "gpu"})
    yard = Yard(karpenters)
    kept = [*yard.started(gang(2)), yard.started(pod(preemptible=False))]
    yard.started(pods(2))
    chat = Deployed(yard, spare_replicas=5).run(5)

    told = yard.status.autoscaler_hints()
    assert told.pods == {each.uid: Autoscaler.KARPENTER for each in kept}
    assert told.nodes == {"k": Autoscaler.KARPENTER} and told.placeholders == {chat.scaler.key: 3}
    assert (
        Yard(karpenters, node_autoscaler=Autoscaler.NONE).status.autoscaler_hints()
        == AutoscalerHints()
    )


def test_nothing_is_given_back_while_the_provider_cannot_be_read_though_nodes_go():
    yard, job, name = with_one_provisioned()
    yard.is_readable = False
    yard.finish(job)
    assert yard.wait(2 * HOUR).sizes == {"a": 1}
    yard.apply(RemoveNode(name))
    assert yard.settle().groups["a"].members == {}


def test_machine_whose_node_is_deleted_is_not_waited_for_and_goes_once_its_pods_have():
    yard, job, name = with_one_provisioned()
    yard.apply(RemoveNode(name))
    assert yard.wait(HOUR).sizes == {"a": 1} and yard.groups["a"].orders == []
    pool = PoolObject(metadata=Metadata(), spec=PoolSpec([]))
    status = status_of(pool, [yard.groups["a"]], [])
    assert status["groups"][0]["leavingMachines"][0]["message"] == "Its node has been deleted"
    assert all(each["status"] == "True" for each in status["conditions"])

    yard.delete(job)
    assert yard.settle().sizes == {} and yard.groups["a"].failure is None


def test_node_that_registers_again_within_a_minute_keeps_its_machine():
    yard, job, name = with_one_provisioned()
    given = yard.status.nodes[name]
    yard.finish(job)
    yard.apply(RemoveNode(name)).wait(59).add(given)
    assert list(yard.wait(600).groups["a"].members) == [name]


@pytest.mark.parametrize(
    "fate",
    [
        {"deleted_node": "x"},
        {"deleted_node": "x", "is_leaving": True},
        {"node": "x", "is_leaving": True},
    ],
)
def test_node_or_machine_that_is_deleted_as_it_joins_is_replaced_with_no_backoff(fate):
    yard = PoolYard()
    yard.submit(pod())
    (machine,) = yard.settle().clouds["a"].machines.values()
    gone = replace(machine, **fate)
    status = NodeGroupStatus(wanted=0 if gone.is_leaving else 1, machines=(gone,))
    actions = yard.apply(ObserveNodeGroup("burst/a", status)).plan().actions
    assert [it.change for it in actions if isinstance(it, Resize)] == [1]
    assert yard.groups["a"].failure is None


def test_brief_errors_do_not_lengthen_the_backoff_of_a_lasting_failure():
    group = PoolYard().settle().cache.node_groups.by_key["burst/a"]
    for now in 0, 100, 200:
        group.back_off(Problem("Throttled", "Too many calls."), now)
        group.end_backoffs(now + 100)
    assert group.retry_at == 200 + 40
    group.back_off(Problem("OutOfStock", "There is none."), 300)
    assert group.retry_at == 300 + 180


def test_order_that_its_provider_deletes_as_unhealthy_is_lost_with_that_cause():
    yard = PoolYard()
    yard.submit(pod())
    cloud, cause = yard.settle().clouds["a"], Problem("NodeDown", "It is unhealthy.")
    ((name, machine),) = cloud.machines.items()
    cloud.wanted, cloud.machines[name] = 0, replace(machine, is_leaving=True, failure=cause)
    assert yard.settle().groups["a"].failure.problem == cause


def test_node_under_maintenance_is_not_taken_for_a_late_order_after_a_restart():
    yard, job, name = with_one_provisioned(pool={"consolidate_after": 99 * HOUR})
    yard.finish(job)
    yard.wait(HOUR).add(node(name, gpus=0, cordoned=True, is_ready=False))
    again = yard.restarted()
    again.apply(RestoreNodeGroup("burst/a", NodeGroupCheckpoint(empty_since={name: None})))
    assert again.wait(9 * HOUR).node_actions == []


def test_empty_node_that_stays_down_is_replaced_though_the_group_is_at_its_least():
    yard = PoolYard(groups=[group(min_nodes=1, max_nodes=1)])
    (name,) = yard.wait(START).clouds["a"].machines
    yard.add(node(name, is_ready=False))
    assert yard.wait(901).launched == 2 and name not in yard.clouds["a"].machines
    assert yard.groups["a"].failure.problem.reason == "NodeDown"


@pytest.mark.parametrize("has_pool", [True, False])
def test_machine_that_joins_after_its_order_was_called_off_gets_no_work(has_pool):
    yard = PoolYard(groups=[group(max_nodes=0)])
    yard.clouds.clear()

    def observe(name, joined_before):
        machine = Machine(name="late", node=name, is_leaving=True)
        status = NodeGroupStatus(wanted=0, machines=(machine,))
        of_pool = ObserveNodeGroup("burst/a", status, joined_before)
        yard.apply(of_pool if has_pool else ObserveOrphans([status], joined_before))

    observe(None, [])
    yard.add([node("late"), node("other")])
    jobs = yard.submit(pods(2, gpus=8))
    assert yard.settle().bound(jobs) == 0
    observe("late", ["late", "other"])
    assert yard.settle().bound(jobs) == 1 and yard.status.is_empty("late")


def test_new_node_that_may_be_leaving_gets_no_work_when_its_pool_is_deleted():
    yard = PoolYard(groups=[group(max_nodes=0)])
    yard.clouds.clear()
    status = NodeGroupStatus(wanted=0, machines=(Machine(name="late", is_leaving=True),))
    yard.apply(ObserveNodeGroup("burst/a", status, [])).add(node("late"))
    job = yard.submit(pod(gpus=8))
    yard.apply(ObserveOrphans([status], ())).apply(RemoveNodeGroup("burst/a")).plan()
    assert not yard.bound(job)
    yard.apply(ObserveOrphans([status], ["late"])).plan()
    assert yard.bound(job)
