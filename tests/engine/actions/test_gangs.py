from itertools import permutations

import pytest
from msgspec.structs import replace

from gpuyard.engine.actions.stale_gang_eviction import GRACE
from gpuyard.model.constraints import Constraints
from gpuyard.model.nodes import Taint
from gpuyard.model.pods import Assignment, Gang, Phase
from gpuyard.model.reasons import (
    GangDoesNotFit,
    GangIncomplete,
    GangRestarting,
    GangSizesDiffer,
    Invalid,
)
from gpuyard.model.selectors import HOSTNAME, AnyOf
from gpuyard.model.updates import (
    PutPod,
    RemoveNode,
)
from tests.support.yard import Yard, as_gang, gang, near, node, nodes, pod, pods, queue


def test_gang_waits_whole_until_every_member_fits():
    yard = Yard(nodes(7, gpus=1))
    train = yard.submit(gang(pods=8, gpus=1))
    assert yard.settle().bound(train) == 0

    yard.add(node("eighth", gpus=1))
    assert yard.settle().bound(train) == 8


def test_waiting_gang_leaves_the_free_gpus_usable():
    yard = Yard(nodes(7, gpus=1))
    yard.submit(gang(pods=8, gpus=1))
    small = yard.submit(pods(7))
    assert yard.settle().bound(small) == 7


def test_waiting_gang_says_how_many_fit_and_what_stops_the_next():
    yard = Yard(nodes(4))
    yard.submit(pod(gpus=1, on="n0"))
    train = yard.submit(gang(pods=4, gpus=8, name="train"))
    reason = yard.settle().why(train)
    assert isinstance(reason, GangDoesNotFit) and reason.wants_node
    assert str(reason) == (
        "Gang train needs 4 pods placed together, and there is capacity for 3. "
        "With those placed, the next needs 8 GPUs. "
        "Of 4 nodes: 1 with at most 7 GPUs free; 3 that those would take."
    )


def test_of_two_interleaved_gangs_one_runs_whole_and_the_other_waits_whole():
    yard = Yard(nodes(6, gpus=1))
    first, second = gang(pods=4), gang(pods=4)
    for pair in zip(first, second, strict=True):
        yard.submit(pair)
        yard.settle()
    assert (yard.bound(first), yard.bound(second)) == (4, 0)

    yard.finish(first)
    assert yard.settle().bound(second) == 4


def test_gang_with_pods_still_to_be_created_wants_no_node():
    yard = Yard(nodes(1))
    early = yard.submit(gang(pods=3, size=4, name="train"))
    assert yard.settle().why(early) == GangIncomplete("train", size=4, present=3)
    assert not yard.why(early).wants_node


def test_gang_names_the_member_that_holds_it_up():
    yard = Yard(nodes(1))
    good, _ = yard.submit(as_gang([pod(), pod(name="odd", obstacle=Invalid("A bad key."))]))
    assert str(yard.settle().why(good)).endswith("has 1 that can be placed. odd: A bad key.")


def test_pods_above_the_minimum_start_as_capacity_allows():
    yard = Yard(nodes(1, gpus=3))
    elastic = yard.submit(gang(pods=5, size=2))
    assert yard.settle().bound(elastic) == 3

    yard.add(node("more", gpus=1))
    assert yard.settle().bound(elastic) == 4


def test_another_gangs_minimum_goes_before_elastic_extras():
    yard = Yard(nodes(1, gpus=4))
    elastic, rigid = yard.submit(gang(pods=4, size=2)), yard.submit(gang(pods=2))
    yard.settle()
    assert (yard.bound(elastic), yard.bound(rigid)) == (2, 2)


def test_elastic_gang_starts_with_its_smaller_pods_when_the_earliest_do_not_fit():
    yard = Yard(nodes(1, gpus=2))
    members = yard.submit(as_gang([pod(gpus=8), pod(), pod()], size=2))
    assert yard.settle().bound(members[1:]) == 2


@pytest.mark.parametrize("sizes", sorted(set(permutations([1, 3, 4, 4]))))
def test_gang_of_unequal_pods_is_placed_in_whatever_order_it_was_created(sizes):
    yard = Yard(node("large", gpus=8), node("small", gpus=4))
    members = yard.submit(as_gang([pod(gpus=size) for size in sizes]))
    assert yard.settle().bound(members) == 4


def test_search_finds_a_fit_that_largest_first_misses():
    yard = Yard(nodes(2, gpus=7))
    members = yard.submit(as_gang([pod(gpus=size) for size in (3, 3, 2, 2, 2, 2)]))
    assert yard.settle().bound(members) == 6


def test_search_reaches_the_one_different_node_among_a_thousand_alike():
    yard = Yard(nodes(1000, gpus=4, labels={"zone": "a"}), node("z", labels={"zone": "b"}))
    leader = pod(gpus=4, labels={"role": "leader"})
    follower = pod(gpus=4, constraints=Constraints(affinity=(near(HOSTNAME, role="leader"),)))
    members = yard.submit(as_gang([follower, leader]))
    assert yard.settle().where(members) == ["z", "z"]


def test_flexible_member_leaves_the_only_node_that_another_can_use():
    yard = Yard(node("a", labels={"disk": "fast"}), node("b"))
    fussy = pod(gpus=4, constraints=Constraints(nodes=(AnyOf.labelled("disk", "fast"),)))
    yard.submit(as_gang([pod(gpus=8), fussy]))
    assert yard.settle().where(fussy) == ["a"]


def test_gang_that_keeps_together_goes_to_the_zone_that_holds_all_of_it():
    yard = Yard(nodes(2, "a", labels={"zone": "a"}), nodes(3, "b", labels={"zone": "b"}))
    together = Constraints(affinity=(near("zone", app="x"),))
    train = yard.submit(gang(pods=3, gpus=8, labels={"app": "x"}, constraints=together))
    assert yard.settle().where(train) == ["b0", "b1", "b2"]


def half_started(yard):
    train = yard.submit(gang(pods=4, gpus=8))
    for member, name in zip(train, ["n0", "n1"], strict=False):
        yard.change(member, assignment=Assignment(name), started=0.0)
    return train


def test_interrupted_start_is_completed_ahead_of_other_work():
    yard = Yard(nodes(4))
    earlier = yard.submit(pod(gpus=8))
    train = half_started(yard)
    assert yard.settle().bound(train) == 4
    assert yard.bound(earlier) == 0


def test_interrupted_start_that_no_longer_fits_is_rolled_back_at_once():
    yard = Yard(nodes(3))
    train = half_started(yard)
    assert yard.settle().evicted() == [train[0].name, train[1].name]
    assert yard.why(train[2]) == GangRestarting(train[0].gang.name, stopping=2)


def test_gang_that_loses_a_pod_has_time_to_replace_it():
    yard = Yard(nodes(2))
    train = yard.submit(gang(pods=2, gpus=8, name="train"))
    yard.wait(100).fail(train[0])
    yard.wait(GRACE - 1)
    replacement = yard.submit(gang(pods=1, size=2, gpus=8, name="train"))
    assert yard.wait(3600).bound(replacement) == 1
    assert yard.evicted() == []


def test_gang_that_loses_a_pod_for_good_is_released_after_the_grace():
    yard = Yard(nodes(2))
    train = yard.submit(gang(pods=2, gpus=8))
    yard.wait(100).change(train[0], phase=Phase.TERMINATING)
    assert yard.wait(GRACE - 1).evicted() == []
    assert yard.wait(1).evicted() == [train[1].name]


def test_rank_that_finished_is_not_lost_even_once_it_is_deleted():
    yard = Yard(nodes(2))
    train = yard.submit(gang(pods=2, gpus=8))
    yard.wait(100).finish(train[0])
    yard.delete(train[0])
    assert yard.wait(3600).evicted() == []


def test_last_wave_of_a_job_starts_though_it_is_smaller_than_the_gang():
    yard = Yard(nodes(1))
    first = yard.submit(gang(pods=4, name="job"))
    yard.wait(100).finish(first)
    last = yard.submit(gang(pods=1, size=4, name="job"))
    assert yard.settle().bound(last) == 1


def test_gang_found_running_short_with_no_sign_of_a_loss_is_left_alone():
    yard = Yard(nodes(1))
    yard.submit(gang(pods=2, size=4, on="n0"))
    assert yard.wait(3600).evicted() == []


def test_gang_starts_with_those_of_its_pods_that_can_be_placed():
    yard = Yard(nodes(1))
    nowhere = pod(constraints=Constraints(nodes=(AnyOf.labelled("disk", "none"),)))
    members = yard.submit(as_gang([nowhere, pod(), pod()], size=2))
    assert yard.settle().bound(members[1:]) == 2


def test_gang_found_short_after_a_long_run_has_its_grace():
    yard = Yard(nodes(3))
    train = half_started(yard)
    yard.now = 90_000
    assert yard.wait(GRACE - 1).evicted() == []
    assert yard.wait(1).evicted() == [train[0].name, train[1].name]


def with_roles(size, minima, **roles):
    def member(role, each):
        together = Gang("g", "g", size, role=role, minima=tuple(minima.items()))
        return replace(each, gang=together, owner="g")

    return [[member(role, each) for each in members] for role, members in roles.items()]


def test_no_worker_stands_in_for_the_head():
    yard = Yard(nodes(4, gpus=1))
    workers, head = with_roles(2, {"head": 1}, worker=pods(3), head=[pod(gpus=2)])
    yard.submit(workers)
    assert yard.settle().bound(workers) == 0 and isinstance(yard.why(workers), GangIncomplete)
    yard.submit(head)
    assert yard.settle().bound(workers) == 0

    yard.add(node("big", gpus=2))
    assert yard.settle().bound(workers + head) == 4


def test_elastic_gang_spares_a_worker_and_never_its_head_alone():
    yard = Yard(node("a", gpus=1), node("b", gpus=4, labels={"pool": "b"}))
    workers, head = with_roles(2, {"head": 1}, worker=pods(2, gpus=2, on="b"), head=[pod(on="a")])
    yard.started(workers + head)
    yard.submit(pod(priority=1))
    assert yard.settle().evicted() == [workers[1].name]

    yard.submit(pod(priority=2, constraints=Constraints(nodes=(AnyOf.labelled(HOSTNAME, "a"),))))
    assert yard.settle().bound(workers + head) == 0


def test_gang_that_is_asked_to_grow_keeps_what_it_has():
    yard = Yard(node("a", gpus=2))
    running = yard.started(gang(2, name="g"))
    more = yard.submit(gang(2, size=4, name="g"))
    assert yard.wait(10 * GRACE).evicted() == [] and yard.bound(running) == 2

    yard.add(node("b", gpus=1))
    assert yard.settle().bound(more) == 0
    yard.add(node("c", gpus=1))
    assert yard.settle().bound(more) == 2


def test_sizes_that_conflict_hold_a_gang_until_the_odd_pod_is_gone():
    yard = Yard(node("a"))
    members, odd = yard.submit(gang(2, name="g")), yard.submit(gang(1, size=3, name="g"))
    assert yard.settle().why(members) == GangSizesDiffer("g", (2, 3))
    yard.delete(odd)
    assert yard.settle().bound(members) == 2


def test_gang_of_several_jobs_starts_again_without_the_job_that_finished():
    yard, together = Yard(node("a")), Gang("set", "set", 3, is_unique=True)
    done, *rest = yard.started([pod(gang=together, owner=f"job-{n}") for n in range(3)])
    yard.finish(done)
    yard.wait(10).delete(rest)
    again = yard.submit([pod(gang=together, owner=f"job-{n}") for n in (1, 2)])
    assert yard.settle().bound(again) == 2


def test_leaders_that_hold_each_others_capacity_give_way_to_the_oldest():
    yard = Yard(nodes(2))

    def member(group, role, size):
        return pod(gpus=8, gang=Gang(group, group, size, role=role), owner=group)

    leaders = yard.started([member(group, "leader", 1) for group in "ab"])
    workers = yard.submit([member(group, "worker", 2) for group in "ab"])
    yard.run(10 * GRACE)
    assert yard.evicted() == [leaders[1].name] and yard.bound([leaders[0], workers[0]]) == 2


def test_gang_that_was_asked_to_grow_is_known_as_such_after_a_restart():
    yard, reborn = Yard(node("a", gpus=2)), Yard(node("a", gpus=2))
    yard.started(gang(2, name="g"))
    yard.wait(1000).submit(gang(1, size=3, name="g"))
    reborn.now = yard.settle().now
    for each in yard.status.pods.values():
        reborn.apply(PutPod(each))
    reborn.restore(yard.checkpoint())
    assert reborn.wait(10 * GRACE).evicted() == []


def with_a_lost_rank(**fields):
    queues = fields.pop("queues", ())
    yard = Yard(nodes(4), queues=queues)
    ranks = yard.started(gang(4, gpus=8, name="train", **fields))
    return yard, ranks, gang(1, size=4, gpus=8, name="train", **fields)


@pytest.mark.parametrize("lose", [Yard.fail, Yard.delete])
@pytest.mark.parametrize("keys", [{}, {"checkpoint_interval": 60}, {"serving": True}])
def test_gang_keeps_a_lost_ranks_gpus_while_its_owner_replaces_it(lose, keys):
    yard, ranks, replacement = with_a_lost_rank()
    small = yard.submit(pod(**keys))
    lose(yard.wait(600), ranks[2])
    assert yard.wait(10).bound(small) == 0
    yard.started(replacement)
    assert yard.wait(600).evictions == []


def test_gang_keeps_them_for_as_long_as_a_job_backs_off_after_many_failures():
    yard, ranks, _ = with_a_lost_rank()
    rank, small = ranks[0], yard.submit(pod())
    for backoff in 10, 20, 40, 80, 160, 320:
        yard.wait(600).fail(rank)
        rank = yard.wait(backoff).started(gang(1, size=4, gpus=8, name="train"))
    assert (yard.bound(small), yard.evictions) == (0, [])


@pytest.mark.parametrize("preemptible", [None, False])
def test_gpus_of_a_rank_that_is_never_replaced_go_back(preemptible):
    yard, ranks, _ = with_a_lost_rank(preemptible=preemptible)
    small = yard.submit(pod())
    yard.wait(600).fail(ranks[0])
    assert yard.wait(59).bound(small) == 0 and yard.wait(400).bound(small) == 1


def test_gang_keeps_capacity_elsewhere_for_a_rank_whose_node_is_gone():
    yard, ranks, replacement = with_a_lost_rank()
    yard.add(node("standby"))
    yard.apply(RemoveNode(yard.current(ranks)[0].node))
    yard.delete(ranks[0])
    small = yard.submit(pod())
    assert yard.settle().bound(small) == 0
    assert yard.where(yard.started(replacement)) == ["standby"]


@pytest.mark.parametrize(("guarantee", "is_taken"), [(0, True), (32, False)])
def test_a_lost_ranks_gpus_go_to_a_guarantee_only_if_they_were_borrowed(guarantee, is_taken):
    queues = [queue("a", guarantee), queue("b", 8)]
    yard, ranks, _ = with_a_lost_rank(queue="a", queues=queues)
    yard.add(node("tainted", taints=(Taint("dedicated"),)))
    yard.wait(600).fail(ranks[0])
    owner = yard.submit(pod(queue="b"))
    assert yard.settle().bound(owner) == is_taken


def test_gang_waits_for_a_replacement_that_comes_only_once_the_lost_rank_has_stopped():
    yard, ranks, replacement = with_a_lost_rank(grace=120)
    yard.submit(pod())
    yard.wait(600).change(ranks[0], phase=Phase.TERMINATING, leaves_by=720)
    yard.wait(120).fail(ranks[0])
    yard.wait(10).started(replacement)
    assert yard.evictions == []


def test_gang_keeps_the_capacity_of_a_rank_that_was_deleted_just_before_a_restart():
    old, ranks, replacement = with_a_lost_rank()
    old.wait(600).delete(ranks[0])
    yard = Yard(nodes(4))
    yard.now = old.settle().now
    yard.submit(old.current(ranks[1:]))
    yard.restore(old.checkpoint())
    small = yard.submit(pod())
    assert yard.wait(10).bound(small) == 0
    yard.started(replacement)
