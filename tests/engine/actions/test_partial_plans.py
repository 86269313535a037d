"""Plans that may find capacity for only so many pods."""

import random
from unittest.mock import patch

import pytest

from gpuyard.engine.actions import allocate_nominated
from gpuyard.engine.actions.allocate_nominated import place_nominated
from gpuyard.engine.actions.pending import schedule
from gpuyard.engine.framework.scheduling_queue import SchedulingQueue
from gpuyard.model.actions import Evict, Scale, Start
from gpuyard.model.constraints import Constraints
from gpuyard.model.selectors import HOSTNAME, AnyOf
from tests.support import invariants
from tests.support.seeds import for_seeds
from tests.support.serving import Deployed
from tests.support.yard import Yard, gang, nodes, pod, pods, queue

ON_N0 = Constraints(nodes=(AnyOf.labelled(HOSTNAME, "n0"),))


def plan_once(yard, most_pods):
    before = dict(yard.status.pods)
    decided = yard.plan(most_pods)
    if decided.wake_at != yard.now:  # Reasons are only true once all is decided.
        invariants.check_plan(yard, before, decided)
    return decided


def plan_to_the_end(yard, most_pods):
    plans = [plan_once(yard, most_pods)]
    while plans[-1].wake_at == yard.now:
        plans.append(plan_once(yard, most_pods))
    return plans


def pods_of(kind, *plans):
    actions = (it for each in plans for it in each.actions if isinstance(it, kind))
    return [each for action in actions for each in action.pods]


def test_plan_stops_at_its_most_and_asks_for_the_next_at_once():
    yard = Yard(nodes(1))
    yard.submit(pods(7))
    plans = plan_to_the_end(yard, 3)
    assert [len(pods_of(Start, each)) for each in plans] == [3, 3, 1]
    assert [each.wake_at for each in plans] == [yard.now, yard.now, None]


@pytest.mark.parametrize(
    ("make", "bound"),
    [
        (lambda: pods(8), 2),
        (lambda: [pod(cpu=cpu) for cpu in range(1, 9)], 5),
        (lambda: [*pods(8), pod(8, priority=1, constraints=ON_N0)], 8),
    ],
    ids=["like pods", "many kinds", "it preempts"],
)
def test_plan_of_like_binds_ends_early_so_that_they_can_be_sent(make, bound):
    yard = Yard(nodes(2))
    yard.submit([pod(8, on="n0"), *make()])
    assert len(pods_of(Start, yard.engine.schedule(yard.now, enough_binds=2))) == bound


def test_gang_is_never_split():
    yard = Yard(nodes(1))
    yard.submit([*gang(5), pod()])
    assert [len(pods_of(Start, each)) for each in plan_to_the_end(yard, 3)] == [5, 1]


def test_nominated_capacity_counts_as_found():
    yard = Yard(nodes(1))
    yard.started(pods(8))
    yard.submit(pods(5, priority=1))
    assert [len(pods_of(Evict, each)) for each in plan_to_the_end(yard, 2)] == [2, 2, 1]


def test_backlog_is_ordered_once_for_all_of_its_plans():
    yard = Yard(nodes(1))
    yard.submit([pod(cpu=cpu) for cpu in range(1, 9)])
    with patch.object(schedule, "SchedulingQueue", wraps=SchedulingQueue) as ordering:
        assert len(pods_of(Start, *plan_to_the_end(yard, 2))) == 8
    assert ordering.call_count == 1


def test_urgent_pod_that_comes_between_two_plans_goes_first():
    yard = Yard(nodes(1))
    yard.submit(pods(4))
    plan_once(yard, 1)
    urgent = yard.submit(pod(priority=1))
    assert [each.uid for each in pods_of(Start, plan_once(yard, 1))] == [urgent.uid]


def test_capacity_freed_between_two_plans_goes_to_the_pod_that_was_passed_over():
    yard = Yard(nodes(1))
    ending = yard.started(pod(4))
    large = yard.submit(pod(6))
    yard.wait(1).submit(pods(4))
    plan_once(yard, 1)
    yard.delete(ending)
    assert [each.uid for each in pods_of(Start, plan_once(yard, 1))] == [large.uid]


def test_namespaces_take_turns_over_plans_that_are_a_second_apart():
    yard = Yard(nodes(1))
    for namespace in "abc":
        yard.submit(pods(4, namespace=namespace))
    started = []
    for _ in range(6):
        started += pods_of(Start, plan_once(yard, 1))
        yard.now += 1
    turns = [each.namespace for each in started]
    assert sorted(turns[:3]) == sorted(turns[3:]) == ["a", "b", "c"]


def test_eviction_has_no_other_nomination_tried_again():
    yard = Yard(nodes(1))
    yard.started(pods(8))
    yard.submit(pods(6, priority=1))
    with patch.object(allocate_nominated, "place_nominated", wraps=place_nominated) as placing:
        assert len(pods_of(Evict, *plan_to_the_end(yard, 1))) == 6
    assert placing.call_count == 6


def test_service_is_scaled_once_though_its_replicas_find_capacity_in_several_plans():
    yard = Yard(nodes(2))
    chat = Deployed(yard, load=50).run(30)
    chat.load = 400
    yard.now += 5
    chat.serve()
    plans = plan_to_the_end(yard, 2)
    (change,) = [it for each in plans for it in each.actions if isinstance(it, Scale)]
    assert len(plans) > 2 and change.replicas == 1 + len(yard.cache.nominations.nominated)


def flooded(seed):
    dice = random.Random(seed)
    yard = Yard(nodes(6, gpus=4), queues=[queue("a", 8), queue("b", 4), queue("c")])
    yard.started([pod(name=f"old-{number}", queue="c") for number in range(dice.choice([0, 16]))])
    for number in range(25):
        size, gpus = dice.choice([1, 1, 3]), dice.choice([0.5, 1, 2])
        yard.submit(gang(size, name=f"new-{number}", gpus=gpus, queue=dice.choice("abc")))
    return yard


def placings(yard):
    named = {uid: number for number, uid in enumerate(yard.status.pods)}
    nominated = {
        key: [it.assignment for it in nomination.pods]
        for key, nomination in yard.cache.nominations.nominated.items()
    }
    return nominated, {
        named[uid]: (it.assignment, it.phase) for uid, it in yard.status.pods.items()
    }


@for_seeds(10)
def test_successive_plans_end_where_one_unbounded_plan_does(seed):
    whole, in_parts = flooded(seed).settle(), flooded(seed)
    plans = plan_to_the_end(in_parts, 3)
    assert len(plans) > 1 and plans[-1].wake_at == whole.wake_at
    assert placings(in_parts) == placings(whole)
