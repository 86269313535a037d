"""Services and batch work in one plan."""

import random

import pytest
from msgspec.structs import replace

from gpuyard.model.nodes import ZONE
from gpuyard.model.pods import Phase
from gpuyard.model.reasons import OwnerUnknown
from gpuyard.model.services import Role
from gpuyard.model.updates import (
    RemoveService,
    SetQueues,
)
from tests.support.seeds import for_seeds
from tests.support.serving import Deployed
from tests.support.yard import Yard, node, nodes, pod, pods, queue

OPTED_IN = {"queue": "research", "namespace": "research", "preemptible": True}


def pending(chat):
    return [each for each in chat.pods if not each.assignment]


def test_capacity_is_freed_in_the_plan_that_sizes_the_service_and_kept_for_its_pods():
    yard = Yard(nodes(2))
    chat = Deployed(yard, load=50).run(30)
    sweep = yard.started(pods(15, **OPTED_IN))
    chat.load, chat.creates_pods = 400, False
    yard.now += 5
    chat.serve()

    (change,) = yard.settle().scalings
    assert len(yard.evictions) == change.replicas - 1 >= 4 and len(chat.pods) == 1
    assert yard.evictions[0].preemptor_name.startswith("team/chat")
    assert yard.stop_victims().bound(sweep) == 16 - change.replicas

    urgent = yard.submit(pod(priority=5, may_evict=False))
    chat.creates_pods = True
    chat.run(5)
    assert not pending(chat) and yard.bound(urgent) == 0
    assert len(yard.evictions) == change.replicas - 1


def test_capacity_for_pods_that_are_never_created_is_given_back():
    yard = Yard(nodes(1))
    chat = Deployed(yard, load=50).run(30)
    sweep = yard.started(pods(7, **OPTED_IN))
    chat.load, chat.creates_pods = 300, False
    evictions = len(chat.run(10).yard.evictions)
    assert chat.run(120).yard.bound(sweep) == 7 and len(yard.evictions) == evictions > 0
    assert chat.status.held_back.reason == "PodsMissing"


def test_queue_limit_holds_a_service_back_with_no_pending_pods():
    yard = Yard(nodes(4), queues=[queue("nlp", limit=3)])
    chat = Deployed(yard, load=900, template={"queue": "nlp"}).run(120)
    assert chat.replicas == len(chat.ready) == 3 and chat.status.desired > 9
    assert chat.status.held_back.reason == "QueueLimit"
    assert "its limit is 3 GPUs" in chat.status.held_back.message
    assert yard.queue_status("nlp").waiting_gpu == (chat.status.desired - 3) * 1000

    yard.apply(SetQueues([queue("nlp", limit=30)]))
    assert chat.run(5).replicas > 9 and chat.status.held_back is None


def test_full_cluster_gets_one_pending_replica_and_protected_work_stays():
    yard = Yard(nodes(1))
    chat = Deployed(yard, load=900)
    training = yard.started(pods(5, preemptible=False))
    chat.run(120)
    assert len(chat.ready) == 3 and len(pending(chat)) == 1 and yard.bound(training) == 5
    assert chat.status.held_back.reason == "NoRoom"


def test_where_an_autoscaler_may_add_nodes_it_sees_every_replica_within_the_limit():
    elastic = node("n", gpus=2, labels={"karpenter.sh/nodepool": "gpu"})
    yard = Yard(elastic, queues=[queue("nlp", limit=6)])
    chat = Deployed(yard, load=900, template={"queue": "nlp"}).run(120)
    assert len(chat.ready) == 2 and len(pending(chat)) == 4


def test_pending_decode_pod_does_not_hold_prefill_back():
    yard = Yard(nodes(1))
    decode = Deployed(yard, load=300, name="decode", role=Role.DECODE, template={"gpus": 5})
    prefill = Deployed(yard, load=10, name="prefill", role=Role.PREFILL)
    assert len(pending(decode.run(30, prefill))) == 1
    prefill.load = 150
    assert len(decode.run(90, prefill) and prefill.ready) == 3


def test_recommending_scaler_takes_nothing_and_changes_nothing():
    yard = Yard(nodes(1))
    chat = Deployed(yard, load=500, only_recommends=True, spare_replicas=2)
    sweep = yard.started(pods(7, **OPTED_IN))
    assert chat.run(60).status.desired > 5
    assert yard.scalings == yard.evictions == [] and yard.bound(sweep) == 7
    assert not chat.pods[0].disruption.serving


def test_replicas_that_evict_still_spread_over_zones():
    yard = Yard([node(zone, labels={ZONE: zone}) for zone in "abc"])
    chat = Deployed(yard, load=50).run(30)
    yard.started(pods(23, **OPTED_IN))
    chat.load = 500
    zones = chat.run(80).zones
    assert len(zones) >= 6 and max(map(zones.count, "abc")) - min(map(zones.count, "abc")) <= 1


def test_surge_replica_takes_capacity_or_the_status_says_what_blocks_it():
    yard = Yard(nodes(1, gpus=3))
    chat = Deployed(yard, replicas=2, min_replicas=2, load=100).run(30)
    sweep = yard.started(pod(**OPTED_IN))
    chat.set_target(is_rolling=True)
    surge = chat.create(revision="2")
    assert chat.run(5).yard.bound(surge) == 1 and yard.bound(sweep) == 0

    chat.create(revision="2")
    held_back = chat.run(5).status.held_back
    assert held_back.message.startswith("1 replica of the rollout cannot start. It needs 1 GPU")


def test_spare_capacity_is_lent_only_to_work_that_leaves_at_once_and_is_taken_back():
    yard = Yard(nodes(1))
    chat = Deployed(yard, load=50, spare_replicas=3, start=5).run(30)
    training = yard.started(pods(4, preemptible=False))
    slow, plain = yard.submit([pod(grace=30, **OPTED_IN), pod(grace=1)])
    assert yard.settle().bound([slow, plain]) == 0 and chat.status.spare == 3

    backfilled = yard.started(pods(3, grace=5, **OPTED_IN))
    assert chat.run(60).status.spare == 3 and yard.evictions == []
    chat.load = 250
    assert len(chat.run(15).ready) == 4
    assert yard.bound(backfilled) == 0 and yard.bound(training) == 4
    assert chat.status.spare == 0 and chat.status.held_back is not None


def test_spare_capacity_is_made_on_a_full_cluster_from_work_that_would_yield():
    yard = Yard(nodes(1))
    quick, slow = yard.started(pod(grace=5, **OPTED_IN)), yard.started(pods(2, **OPTED_IN))
    yard.started(pods(4))
    chat = Deployed(yard, spare_replicas=2).run(30)
    assert chat.status.spare == 2 and yard.bound(quick) == 1 and yard.bound(slow) == 1


def test_burst_takes_its_backfill_before_cheaper_work_that_is_slow_to_leave():
    yard = Yard(nodes(1, gpus=3))
    chat = Deployed(yard, load=50, spare_replicas=1, max_replicas=2).run(30)
    slow = yard.started(pod(checkpoint_interval=60, **OPTED_IN))
    backfilled = yard.started(pod(grace=5, **OPTED_IN))
    chat.run(900).load = 150
    assert chat.run(10).yard.evicted() == [backfilled.name] and yard.bound(slow) == 1


@pytest.mark.parametrize(("namespace", "is_named"), [("team", True), ("other", False)])
def test_victim_of_spare_capacity_is_told_only_its_own_namespaces_service(namespace, is_named):
    yard = Yard(nodes(1, gpus=2), queues=[queue("shared", gpus=2)])
    yard.started(pod(namespace=namespace, queue="shared", preemptible=True))
    Deployed(yard, spare_replicas=1, template={"queue": "shared"}).run(900)
    [eviction] = yard.evictions
    assert "kept spare" in eviction.message and ("chat" in eviction.message) == is_named


def test_spare_capacity_yields_to_another_queues_guarantee():
    yard = Yard(nodes(1), queues=[queue("vision", gpus=7), queue("nlp")])
    chat = Deployed(yard, spare_replicas=4, template={"queue": "nlp"}).run(10)
    yard.started(pods(6, queue="vision"))
    assert chat.run(5).status.spare == 1 and chat.status.held_back.reason == "NoSpareRoom"


def test_group_gets_capacity_whole_and_its_workers_inherit_it():
    yard = Yard(nodes(3))
    chat = Deployed(yard, replicas=0, template={"gpus": 8}, min_replicas=0, can_wake=True)
    chat.set_target(template=chat.service.target.template * 2)
    chat.creates_pods, chat.wake = False, 1
    sweep = yard.started(pods(24, **OPTED_IN))
    assert chat.run(5).sizes == [1] and yard.bound(sweep) == 8

    leader = chat.create(group="0")
    assert yard.wait(20).bound(leader) == 1 and yard.bound(sweep) == 8
    worker = chat.create(group="0", is_worker=True)
    assert yard.settle().bound(worker) == 1 and len(yard.evictions) == 16


def test_deleted_scaler_leaves_no_demand_and_no_nomination():
    yard = Yard(nodes(1))
    chat = Deployed(yard, load=2000, spare_replicas=2)
    chat.creates_pods = False
    chat.run(10).yard.apply(RemoveService(chat.scaler.key))
    yard.started(pods(7))
    assert not yard.status.has_waiting


@for_seeds(6)
def test_services_and_jobs_at_random_keep_every_invariant(seed):
    dice = random.Random(seed)
    machines = [node(f"n{number}", labels={ZONE: "abc"[number % 3]}) for number in range(4)]
    yard = Yard(machines, queues=[queue("nlp", 8, dice.choice([12, 40])), queue("research", 12)])
    chat, other = (
        Deployed(
            yard,
            name=name,
            start=dice.choice([5, 40]),
            spare_replicas=dice.choice([0, 2]),
            scale_down_delay=20,
            template={"queue": "nlp", "gpus": dice.choice([1, 2, 4])},
        )
        for name in ("chat", "rank")
    )
    jobs = []
    for _ in range(12):
        chat.load, other.load = dice.choices([0, 60, 300, 900], k=2)
        policy = {"grace": dice.choice([1, 30]), "preemptible": dice.choice([True, True, None])}
        jobs += yard.submit(pods(dice.randrange(8), gpus=dice.choice([1, 2]), **OPTED_IN | policy))
        yard.delete([jobs.pop(dice.randrange(len(jobs))) for _ in range(len(jobs) // 4)])
        chat.run(dice.choice([10, 60]), other)
        assert len(pending(chat)) <= 1 or any(it.code == "Reclaimed" for it in yard.evictions)

    chat.load = other.load = 0
    for server in *chat.servers.values(), *other.servers.values():
        server.waiting = 0
    assert chat.run(300, other).replicas == other.replicas == 1
    assert not any(each.is_virtual for each in yard.status.pods.values())
    residents = (it for on in yard.cache.node_table.pods for it in on.values())
    assert not any(each.phase is Phase.NOMINATED for each in residents)


def test_another_schedulers_pods_are_scaled_within_the_limit_and_no_capacity_is_nominated():
    yard = Yard(nodes(1), queues=[queue("nlp", limit=4)])
    chat = Deployed(yard, load=900, template={"queue": "nlp", "managed": False, "on": "n0"})
    chat.set_target(template=(replace(chat.service.target.template[0], assignment=None),))
    assert chat.run(15).sizes == [4] and not yard.cache.nominations.nominated


def test_capacity_is_kept_for_a_new_pod_while_its_owner_is_being_read():
    yard = Yard(nodes(1))
    chat = Deployed(yard, load=50, max_replicas=2).run(30)
    yard.started(pods(7, **OPTED_IN))
    chat.load, chat.creates_pods = 300, False
    chat.run(10)
    unread = chat.create(obstacle=OwnerUnknown("ReplicaSet", "chat"))
    yard.stop_victims().change(unread, obstacle=None)
    assert yard.stop_victims().bound(unread) == 1 and len(yard.evictions) == 1
