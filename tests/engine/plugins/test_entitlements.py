"""What a tenant writes orders its own work. It takes from other queues only what it is due."""

import pytest
from msgspec.structs import replace

from gpuyard.engine.util.tuning import FAIR_SHARE_WAIT, STARVATION_WAIT
from gpuyard.model.constraints import Constraints, Peers, PodTerm
from gpuyard.model.gpus import GPU_MODEL
from gpuyard.model.pods import Gang, Phase
from gpuyard.model.selectors import HOSTNAME, AnyOf, Selector
from gpuyard.model.updates import (
    SetQueues,
)
from tests.support.serving import Deployed
from tests.support.yard import Yard, gang, node, nodes, pod, pods, queue

HOUR = 3600
CRITICAL = 2_000_001_000
EVERYBODY = Peers(Selector(), frozenset(), Selector())
REPELS_ALL = Constraints(anti_affinity=(PodTerm(EVERYBODY, HOSTNAME),))
SAVES = {"checkpoint_interval": 600}


def equals(machines=2, **grants):
    return Yard(nodes(machines), queues=[queue("selfish", **grants), queue("honest")])


@pytest.mark.parametrize("keys", [{"serving": True}, {"priority": CRITICAL}])
@pytest.mark.parametrize("lent_for", [0, 200 * HOUR])
def test_serving_and_priority_take_half_from_an_equal_and_no_more(keys, lent_for):
    yard = equals()
    honest = yard.started(pods(16, queue="honest", **SAVES))
    selfish = yard.wait(lent_for).submit(pods(2, gpus=8, queue="selfish", **keys))
    assert (yard.run(60).bound(selfish), yard.bound(honest)) == (1, 8)


@pytest.mark.parametrize(
    ("keys", "grant", "field"),
    [
        ({"serving": True}, {"serving_limit": {"gpu": 12_000}}, "servingLimit"),
        ({"priority": 5}, {"max_priority": 5}, "maxPriority"),
    ],
)
def test_the_administrator_grants_more_and_the_message_names_the_field(keys, grant, field):
    yard = equals()
    honest = yard.started(pods(16, queue="honest", **SAVES))
    claims = yard.submit(pods(3, gpus=4, queue="selfish", **keys))
    assert yard.run(60).bound(claims) == 2 and field in yard.told(claims[-1])
    yard.apply(SetQueues([queue("selfish", **grant), queue("honest")]))
    assert (yard.run(HOUR).bound(claims), yard.bound(honest)) == (3, 4)


def test_serving_limit_holds_below_the_fair_share_and_for_a_model():
    limit = {"serving_limit": {"gpu/H100": 2000, "gpu": 5000}}
    machines = [node(name, labels={GPU_MODEL: name}) for name in ("H100", "T4")]
    yard = Yard(machines, queues=[queue("selfish", **limit), queue("honest")])
    yard.started(pods(16, queue="honest", **SAVES))
    replicas = yard.submit(pods(8, queue="selfish", serving=True))
    assert yard.run(60).where(replicas) == ["H100"] * 2 + ["T4"] * 3


def test_a_gang_counts_whole_against_the_serving_limit_though_one_pod_is_marked():
    yard = equals(serving_limit={"gpu": 8000})
    yard.started(pods(16, queue="honest", **SAVES))
    gangs = [gang(2, gpus=4, queue="selfish") for _ in range(2)]
    for leader, worker in gangs:
        yard.submit([replace(leader, disruption=replace(leader.disruption, serving=True)), worker])
    assert sorted(map(yard.run(60).bound, gangs)) == [0, 2]


def test_a_service_that_is_held_back_names_the_serving_limit():
    yard = equals()
    chat = Deployed(yard, load=50, template={"queue": "selfish"}).run(30)
    honest = yard.started(pods(15, queue="honest", **SAVES))
    chat.load = 2000
    assert len(chat.run(200).ready) == yard.bound(honest) == 8
    assert "servingLimit" in chat.status.held_back.message


def test_nothing_is_taken_from_a_queue_that_is_within_its_share():
    yard = Yard(nodes(3), queues=map(queue, ["selfish", "modest", "large"]))
    modest = yard.started(pods(8, queue="modest", **SAVES))
    yard.started(pods(16, queue="large", preemptible=None, priority=9))
    yard.submit(pods(8, queue="selfish", priority=5) + pods(8, queue="selfish", serving=True))
    assert yard.run(600).bound(modest) == 8


@pytest.mark.parametrize("keys", [{"serving": True}, {"priority": CRITICAL}])
def test_idle_gpus_are_never_capped(keys):
    equals(serving_limit={"gpu": 1000}).started(pods(16, queue="selfish", **keys))


def test_with_no_queue_a_priority_takes_everything():
    yard = Yard(nodes(2))
    yard.started(pods(16, namespace="a"))
    urgent = yard.submit(pods(2, gpus=8, namespace="b", priority=1))
    assert yard.stop_victims().bound(urgent) == 2


@pytest.mark.parametrize("keys", [{"serving": True}, {"priority": CRITICAL}])
@pytest.mark.parametrize("own_priority", [0, -10])
def test_gpus_that_come_free_are_shared_whatever_the_keys(keys, own_priority):
    yard = equals()
    selfish = yard.submit(pods(16, queue="selfish", **keys))
    honest = yard.submit(pods(16, queue="honest", priority=own_priority))
    assert (yard.stop_victims().bound(selfish), yard.bound(honest)) == (8, 8)


def test_real_serving_gets_its_half_back_from_batch_that_called_itself_serving():
    yard = equals()
    yard.started(pods(2, gpus=8, queue="selfish", serving=True))
    replicas = yard.submit(pods(12, queue="honest", serving=True))
    assert yard.stop_victims().bound(replicas) == 8


def test_batch_gets_its_share_back_from_serving_in_time_unless_that_is_granted():
    for grant, share in ({}, 8), ({"serving_limit": {"gpu": 12_000}}, 4):
        yard = Yard(nodes(2), queues=[queue("selfish", **grant), queue("honest")])
        yard.started(pods(16, queue="selfish", serving=True, priority=CRITICAL))
        honest = yard.submit(pods(16, queue="honest"))
        assert yard.run(FAIR_SHARE_WAIT - 1).bound(honest) == 0
        assert yard.run(HOUR).bound(honest) == share


def test_a_priority_that_is_not_granted_defends_nothing_above_the_share():
    yard = Yard(nodes(2), queues=[queue("selfish"), queue("honest"), queue("ops", max_priority=9)])
    yard.started(pods(16, queue="selfish", priority=CRITICAL, **SAVES))
    waiting = yard.submit([pod(queue="honest", serving=True), pod(queue="ops", priority=9)])
    assert yard.stop_victims().bound(waiting) == 2
    batch = yard.submit(pod(queue="late"))
    assert yard.run(HOUR).bound(batch) == 1


def test_one_priority_for_all_evicts_nothing():
    yard = equals()
    yard.started(pods(16, queue="selfish", priority=100))
    yard.submit(pods(8, queue="honest", priority=100))
    assert yard.run(9 * HOUR).evicted() == []


def test_a_pod_without_gpus_takes_nothing_from_other_queues_by_priority():
    yard = equals(machines=1)
    yard.started(pods(8, cpu=12, queue="honest"))
    yard.submit([pod(0, cpu=96, queue="selfish", priority=CRITICAL), pod(9, queue="selfish")])
    assert yard.run(HOUR).evicted() == []


def test_a_queue_whose_pods_strand_gpus_is_charged_for_them_in_the_order():
    yard = equals(machines=4)
    hogs = yard.submit(pods(4, gpus=1, cpu=96, queue="selfish", priority=CRITICAL))
    honest = yard.submit(pods(32, cpu=4, queue="honest"))
    assert (yard.stop_victims().bound(hogs), yard.bound(honest)) == (2, 16)


def test_growing_a_running_gang_is_no_way_to_the_front():
    yard = equals(machines=3)
    seed = yard.started(gang(1, gpus=8, name="g", queue="selfish"))
    blockers = yard.started(pods(2, gpus=8, queue="honest"))
    honest = yard.submit(pods(2, gpus=8, queue="honest"))
    grown = {"gang": Gang("g", "g", 3)}
    yard.change(seed, **grown)
    yard.submit([replace(each, **grown) for each in gang(2, gpus=8, name="g", queue="selfish")])
    yard.settle().finish(blockers)
    assert yard.settle().bound(honest) == 2


def test_gangs_of_the_whole_cluster_one_after_another_do_not_starve_small_work():
    yard = equals()
    gangs = [yard.submit(gang(2, gpus=8, queue="selfish")) for _ in range(3)]
    small = yard.settle().submit(pods(8, queue="honest"))
    yard.run(2 * STARVATION_WAIT).finish(gangs[0])
    assert yard.settle().bound(small) == 8
    yard.run(9 * HOUR).finish(small)
    assert yard.settle().bound(gangs[1]) == 2


def with_spares(yard):
    template = {"queue": "selfish"}
    return Deployed(yard, spare_replicas=5000, max_replicas=5000, template=template)


def test_spare_capacity_stays_within_its_share_and_is_charged():
    yard = equals(machines=4)
    honest = yard.started(pods(32, queue="honest", **SAVES))
    chat = with_spares(yard).run(60)
    assert (yard.bound(honest), chat.status.spare) == (16, 15)
    selfish = yard.queue_status("selfish")
    assert (selfish.used["gpu"], selfish.spare) == (1000, 15_000)
    assert yard.status.billable_gpu()["selfish"] == 16_000
    assert "servingLimit" in chat.status.held_back.message


@pytest.mark.parametrize("sizes", [[1] * 32, [8, 8]])
def test_spare_capacity_on_idle_gpus_goes_back_to_a_queue_that_arrives(sizes):
    yard = equals(machines=4)
    chat = with_spares(yard).run(60)
    assert chat.status.spare == 31
    honest = yard.submit([pod(size, queue="honest") for size in sizes])
    running = [each for each in chat.run(10).yard.current(honest) if each.is_running]
    assert sum(each.milli_gpu for each in running) == 16_000 and chat.status.spare == 15


def test_spare_capacity_that_takes_only_cpu_keeps_no_gpus_from_other_queues():
    yard = equals()
    template = {"queue": "selfish", "gpus": 0, "cpu": 48}
    Deployed(yard, spare_replicas=3, template=template).run(60)
    honest = yard.submit(pods(12, cpu=12, queue="honest"))
    assert yard.settle().bound(honest) == 12


@pytest.mark.parametrize("limit", [8, None])
def test_a_huge_service_costs_what_can_be_placed_and_waits(limit):
    yard = equals(limit=limit)
    chat = Deployed(yard, replicas=0, min_replicas=0, can_wake=True, template={"queue": "selfish"})
    chat.scaler = replace(chat.scaler, min_replicas=5000, max_replicas=5000)
    chat.set_target(template=chat.service.target.template * 1024)
    chat.creates_pods, honest = False, yard.submit(pod(queue="honest"))
    assert chat.run(5).replicas == (0 if limit else 1)
    assert len(yard.status.pods) == 1025 and yard.bound(honest) == 1
    assert chat.status.held_back.reason == ("QueueLimit" if limit else "GangDoesNotFit")
    assert yard.queue_status("selfish").waiting_pods >= 4999 * 1024


def test_a_service_grows_by_many_more_replicas_than_are_pending_ahead_of_batch():
    yard = Yard(nodes(20))
    batch = yard.submit(pods(160, namespace="other"))
    chat = Deployed(yard, replicas=0, min_replicas=150, max_replicas=150).run(5)
    assert (yard.bound(chat.pods), yard.bound(batch), yard.evictions) == (150, 10, [])


def test_gangs_above_the_share_one_after_another_take_turns_with_small_work():
    yard = equals()
    gangs = [yard.submit(gang(3, gpus=4, queue="selfish")) for _ in range(2)]
    small = yard.settle().submit(pods(8, queue="honest"))
    yard.run(HOUR / 2).finish(gangs[0])
    assert yard.settle().bound(small) == 8


def test_protected_work_counts_all_that_it_repels_against_its_cap():
    machines = nodes(4, labels={"zone": "a"})
    yard = Yard(machines, queues=[queue("selfish", 8), queue("honest", 24)])
    for topology, expected in ("zone", 0), (HOSTNAME, 1):
        constraints = Constraints(anti_affinity=(PodTerm(EVERYBODY, topology),))
        repelling = yard.submit(
            pods(4, queue="selfish", constraints=constraints, preemptible=False)
        )
        assert yard.settle().bound(repelling) == expected


@pytest.mark.parametrize("greed", [{"cpu": 96}, {"constraints": REPELS_ALL}])
def test_a_guarantee_of_one_node_does_not_empty_many_with_small_greedy_pods(greed):
    yard = Yard(nodes(4), queues=[queue("selfish", 8), queue("honest")])
    honest = yard.started(pods(32, cpu=1, queue="honest"))
    yard.submit(pods(8, queue="selfish", **greed))
    assert yard.run(600).bound(honest) == 24


def test_pods_that_name_a_full_node_and_are_refused_do_not_set_it_aside():
    yard = equals(machines=1)
    yard.started(pod(8, queue="honest"))
    refused = {"phase": Phase.FAILED, "was_refused": True, "managed": False}
    yard.submit(pods(3, on="n0", **refused))
    assert yard.settle().actions == []


@pytest.mark.parametrize(
    "template",
    [{"gpus": 0}, {"gpus": 0.51}, {"constraints": REPELS_ALL}, {"other": {"rdma/hca": 8}}],
)
def test_spare_capacity_keeps_no_queue_from_its_share_in_any_other_way(template):
    machines = nodes(4, pods=20, other={"rdma/hca": 8})
    yard = Yard(machines, queues=[queue("selfish"), queue("honest")])
    template = {"queue": "selfish"} | template
    Deployed(yard, spare_replicas=5000, max_replicas=5000, template=template).run(10)
    honest = yard.submit(pods(32, other={"rdma/hca": 1}, queue="honest"))
    assert yard.run(60).bound(honest) >= 16


def test_a_serving_limit_for_one_model_shields_no_serving_on_another():
    machines = nodes(2, labels={GPU_MODEL: "T4"})
    queues = [queue("selfish", serving_limit={"gpu/H100": 1000}), queue("honest")]
    yard = Yard(machines, queues=queues)
    yard.started(pods(16, queue="selfish", serving=True))
    honest = yard.submit(pods(16, queue="honest", serving=True))
    assert yard.stop_victims().bound(honest) == 8


def test_no_capacity_is_nominated_on_and_on_for_a_target_that_makes_no_pods():
    yard = Yard(nodes(1))
    chat = Deployed(yard, load=50).run(30)
    sweep = yard.started(pods(7, preemptible=True, namespace="other"))
    chat.load, chat.creates_pods = 3000, False
    evictions = len(chat.run(120).yard.evictions)
    assert chat.run(600).yard.bound(sweep) == 7 and len(yard.evictions) == evictions


def test_pinned_pods_cannot_chase_guaranteed_work_from_node_to_node():
    yard = Yard(nodes(2), queues=[queue("selfish", 8), queue("honest", 8)])
    yard.started(pod(8, queue="honest"))
    for _ in range(4):
        (job,) = (it for it in yard.status.pods.values() if it.queue == "honest")
        on_its_node = Constraints(nodes=(AnyOf.labelled(HOSTNAME, job.node),))
        chaser = yard.wait(HOUR).submit(pod(1, queue="selfish", constraints=on_its_node))
        yard.stop_victims()
        blockers = [each.reason for each in yard.queue_status("selfish").blockers]
        yard.delete(chaser)
    assert [each.code for each in yard.evictions] == ["Moved"]
    assert blockers == ["GuaranteedWork"]


@pytest.mark.parametrize("priority", [0, CRITICAL])
def test_serving_with_a_negative_priority_evicts_no_job_that_is_above_its_share(priority):
    yard = equals()
    yard.started(pods(16, queue="selfish", priority=priority, **SAVES))
    yard.wait(HOUR).submit(pod(1, queue="honest", serving=True, priority=-1))
    assert not yard.wait(HOUR).settle().evictions
    yard.submit(pod(1, queue="honest", serving=True))
    assert [each.code for each in yard.settle().evictions] == ["YieldedToServing"]
