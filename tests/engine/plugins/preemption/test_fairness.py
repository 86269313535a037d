import msgspec
import pytest
from msgspec.structs import replace

from gpuyard.engine.util.tuning import RUNTIME_TIERS, SHIELD, STARVATION_WAIT
from gpuyard.model.checkpoints import Checkpoint
from gpuyard.model.constraints import Constraints
from gpuyard.model.disruption import DisruptionPolicy
from gpuyard.model.gpus import GPU_MODEL
from gpuyard.model.pause import RateLimits
from gpuyard.model.selectors import AnyOf
from gpuyard.model.updates import (
    PutPod,
)
from tests.support.yard import Yard, gang, node, nodes, pod, pods, queue

HOUR = 3600
SAVES = {"checkpoint_interval": 1800}


def codes(yard):
    return {each.code for each in yard.evictions}


def test_team_with_thousands_of_pods_gets_its_share_and_no_more():
    yard = Yard(nodes(3), queues=[queue("flood"), queue("heavy", weight=2)])
    flood, others = yard.submit(pods(3000, queue="flood")), yard.submit(pods(30, queue="heavy"))
    assert (yard.settle().bound(flood), yard.bound(others)) == (8, 16)
    assert (yard.queue_status("flood").share, yard.queue_status("heavy").share) == (8000, 16_000)


def test_newcomer_takes_the_next_free_gpu_ahead_of_a_flood():
    yard = Yard(nodes(1))
    flood = yard.submit(pods(1000, namespace="flood"))
    newcomer = yard.wait(60).submit(pod(namespace="quiet"))
    yard.finish(flood[0])
    assert yard.settle().bound(newcomer) == 1


def test_team_gains_nothing_by_splitting_into_more_queues():
    split = [queue("lab"), *(queue(name, parent="lab") for name in "xyz")]
    yard = Yard(nodes(3, gpus=4), queues=[*split, queue("solo")])
    backlog = {name: yard.submit(pods(12, queue=name)) for name in ("x", "y", "z", "solo")}
    assert [yard.settle().bound(each) for each in backlog.values()] == [2, 2, 2, 6]


def test_shares_leave_out_gpus_and_work_that_cannot_meet():
    yard = Yard([node(m, labels={GPU_MODEL: m}) for m in ("H100", "T4")], queues=map(queue, "abc"))
    for name in "ab":
        yard.submit(
            pods(
                20, queue=name, constraints=Constraints(nodes=(AnyOf.labelled(GPU_MODEL, "H100"),))
            )
        )
    yard.submit(pod(gpus=64, queue="c"))
    assert [yard.settle().queue_status(name).share for name in "abc"] == [4000, 4000, 0]


def after_a_long_loan(**settings):
    yard = Yard(nodes(2), queues=map(queue, "ab"), **settings)
    loan = yard.started(pods(16, queue="a"))
    yard.wait(100 * HOUR).delete(loan)
    return yard


def split_of(yard):
    a, b = yard.submit(pods(16, queue="a")), yard.submit(pods(16, queue="b"))
    return yard.settle().bound(a), yard.bound(b)


def test_recent_use_counts_against_a_queue_and_fades_with_its_half_life():
    assert split_of(after_a_long_loan(usage_half_life=HOUR)) == (4, 12)
    assert split_of(after_a_long_loan(usage_half_life=HOUR).wait(HOUR)) == (6, 10)
    assert split_of(after_a_long_loan(usage_half_life=HOUR).wait(9 * HOUR)) == (8, 8)


def restarted(old):
    stored = msgspec.json.encode(old.settle().checkpoint())
    settings = msgspec.structs.asdict(old.cache.settings)
    new = Yard(old.status.nodes.values(), queues=old.status.queue_tree.queues.values(), **settings)
    new.now, new.successors = old.now, old.successors
    for each in old.status.pods.values():
        new.apply(PutPod(each))
    new.restore(msgspec.json.decode(stored, type=Checkpoint))
    return new


def test_recent_use_survives_a_restart():
    assert split_of(restarted(after_a_long_loan(usage_half_life=HOUR))) == (4, 12)


def test_the_memory_of_many_queues_evictions_fits_one_object_and_keeps_the_highest_counts():
    yard = Yard(nodes(1), rate_limits=RateLimits(evictions=200))
    limiter = yard.cache.rate_limiter
    for number in range(2000):
        limiter.spend_evictions(f"namespace/{number}", [1.8e9] * (200 if number == 7 else 150))
    saved = yard.checkpoint()
    assert len(msgspec.json.encode(saved)) < 300_000
    assert len(saved.evictions_by_queue["namespace/7"]) == 200


def test_a_nomination_is_kept_after_a_restart():
    yard = Yard(nodes(1))
    yard.started(pod(gpus=4))
    preemptor = yard.submit(pod(gpus=8, priority=1))
    yard.settle().change(preemptor, nominated="n0")
    yard = restarted(yard)
    newcomer = yard.submit(pod(priority=1, namespace="other", serving=True))
    assert (yard.settle().bound(newcomer), yard.why(preemptor).node) == (0, "n0")


def test_queue_that_stays_far_below_its_share_preempts_voluntarily_and_shares_only_get_more_even():
    yard = Yard(nodes(2), queues=map(queue, "ab"), usage_half_life=1e9)
    early, late = (
        yard.started(pods(16, queue="a", **SAVES)),
        yard.submit(pods(16, queue="b", **SAVES)),
    )
    assert yard.run(0.4 * HOUR).evicted() == []
    assert 4 <= yard.run(3 * HOUR).bound(late) <= yard.bound(early)
    assert codes(yard) == {"FairShare"} and len(yard.evicted()) == yard.bound(late)


@pytest.mark.parametrize(
    ("queues", "policy"),
    [
        ([], SAVES),
        ([queue("a"), queue("b")], {}),
        ([queue("a", max_priority=1), queue("b")], SAVES | {"priority": 1}),
        ([queue("a", 16), queue("b")], SAVES),
        ([queue("a", min_runtime=99 * HOUR), queue("b")], SAVES),
    ],
    ids=["no queue exists", "plain", "granted priority", "guaranteed", "minimum runtime"],
)
def test_fairness_evicts_only_borrowed_work_that_opts_in_and_has_had_its_turn(queues, policy):
    yard = Yard(nodes(2), queues=queues)
    yard.started(pods(16, queue="a", **policy))
    yard.submit([pod(queue="a"), pod(queue="b"), *gang(pods=2, gpus=8, queue="b")])
    assert yard.run(24 * HOUR).evicted() == []


def test_experiment_does_not_wait_behind_its_teams_week_long_borrowers():
    yard = Yard(nodes(1), queues=[queue("a")])
    long_runs = yard.started(pods(8, queue="a", **SAVES))
    experiment = yard.run(RUNTIME_TIERS[0] + 1).submit(pod(queue="a", **SAVES))
    assert (yard.stop_victims().bound(experiment), yard.bound(long_runs)) == (1, 7)

    second = yard.submit(pod(queue="a"))
    yard.finish(experiment)
    assert (yard.settle().bound(second), len(yard.evicted())) == (1, 1)


def test_scattered_gpus_are_gathered_by_moving_the_cheapest_work():
    yard = Yard(nodes(2), queues=[queue("a")])
    few = yard.submit(pod(queue="a", on="n0", **SAVES))
    yard.submit(pods(3, queue="a", on="n1", **SAVES))
    large = yard.wait(HOUR).submit(pod(gpus=8, queue="a"))
    assert (yard.stop_victims().where(large), yard.where(few)) == (["n0"], ["n1"])
    assert (yard.evicted(), codes(yard)) == ([few.name], {"Moved"})


def test_a_moved_pod_stays_nominated_until_its_owner_recreates_it():
    yard = Yard(nodes(2, gpus=2), queues=[queue("a")])
    yard.submit([pod(queue="a", on=name, **SAVES) for name in ("n0", "n1")])
    large = yard.wait(HOUR).submit(pod(gpus=2, queue="a"))
    (moved,) = yard.settle().evictions[0].pods
    yard.delete(moved)
    latecomer = yard.submit(pod(queue="a"))
    assert (yard.wait(60).bound(large), yard.bound(latecomer)) == (1, 0)
    assert yard.started(replace(moved, uid="again", assignment=None))


def test_nothing_is_moved_unless_every_moved_pod_has_a_place():
    yard = Yard(nodes(3, gpus=4), queues=[queue("a")])
    yard.submit([pod(gpus=3, queue="a", on=name, **SAVES) for name in ("n0", "n1", "n2")])
    yard.wait(HOUR).submit(pod(gpus=3, queue="a"))
    assert yard.wait(HOUR / 2).evicted() == []


def stream(yard, until, **policy):
    """One-GPU jobs of 40 minutes, with more always waiting. Ends when `until()` holds."""
    while not until() and yard.now < 12 * HOUR:
        yard.submit(pods(4, queue="small", **policy))
        yard.run(300)
        for each in list(yard.status.pods.values()):
            if each.is_running and each.queue == "small" and yard.now - each.started >= 2400:
                yard.finish(each)


def behind_a_stream(large, queues, **policy):
    yard = Yard(nodes(2), queues=queues)
    stream(yard, lambda: yard.now >= HOUR, **policy)
    yard.submit(large)
    stream(yard, lambda: yard.bound(large), **policy)
    return yard


LARGE = {"gang": lambda: gang(pods=2, gpus=8, queue="big"), "pod": lambda: pod(gpus=8, queue="big")}


@pytest.mark.parametrize("make", LARGE.values(), ids=LARGE)
@pytest.mark.parametrize(
    "queues", [[], [queue("small"), queue("big")]], ids=["no queues", "queues"]
)
def test_reservation_bounds_the_wait_behind_an_endless_stream(make, queues):
    yard = behind_a_stream(make(), queues, retries=0 if queues else None)
    assert yard.now <= HOUR + STARVATION_WAIT + 2400 + 600
    assert yard.evicted() == []


@pytest.mark.parametrize(
    ("make", "age", "is_evicted"),
    [
        (LARGE["pod"], 200, True),
        (LARGE["pod"], 900, False),
        (LARGE["gang"], 3000, True),
        (LARGE["gang"], 4000, False),
    ],
)
def test_starving_work_evicts_plain_borrowers_only_if_they_lose_little(make, age, is_evicted):
    yard = Yard(nodes(2), queues=[queue("small"), queue("big")])
    large = yard.submit(make())
    yard.now = 2 * HOUR
    for name in "n0", "n1":
        yard.submit(pods(8, queue="small", on=name, started=yard.now - age))
    assert bool(yard.stop_victims().bound(large)) is is_evicted
    assert codes(yard) == ({"YieldedToLargeWork"} if is_evicted else set())


@pytest.mark.parametrize(
    ("small", "policy"),
    [
        (queue("small"), {"retries": 6}),
        (queue("small"), {"priority": 1}),
        (queue("small", 16), {}),
        (queue("small", min_runtime=HOUR), {}),
    ],
    ids=["spends a retry", "granted priority", "guaranteed", "minimum runtime"],
)
def test_starving_work_leaves_other_plain_work_to_end(small, policy):
    queues = [replace(small, max_priority=1), queue("big")]
    assert behind_a_stream(LARGE["gang"](), queues, **policy).evicted() == []


def test_large_workload_that_has_waited_evicts_borrowers_and_is_then_shielded():
    train = gang(pods=2, gpus=8, queue="big", **SAVES)
    yard = behind_a_stream(train, [queue("small", min_runtime=0), queue("big")], **SAVES)
    assert yard.now <= HOUR + STARVATION_WAIT + 600 and "YieldedToLargeWork" in codes(yard)

    yard = restarted(yard)
    yard.submit(pod(queue="big"))
    assert yard.run(SHIELD - 600).bound(train) == 2


def reserved_node(**policy):
    yard = Yard(nodes(1), queues=[queue("small"), queue("big"), queue("owner", 1)])
    last = yard.started(pod(queue="small", name="last", **policy))
    large = yard.submit(pod(gpus=8, queue="big"))
    assert "It has a backfill reservation" in yard.wait(STARVATION_WAIT + 300).told(large)
    return yard, last, large


def test_short_or_preemptible_work_backfills_and_other_work_does_not():
    yard, _, _ = reserved_node(expected_runtime=5 * HOUR)
    yard.started([pod(queue="small", **SAVES), pod(queue="small", expected_runtime=HOUR)])
    protected = pod(queue="small", expected_runtime=60, preemptible=False)
    kept_out = yard.submit(
        [pod(queue="small"), pod(queue="small", expected_runtime=9 * HOUR), protected]
    )
    assert yard.settle().bound(kept_out) == 0
    assert "will get the 5 GPUs now idle" in yard.told(kept_out)


def test_elastic_pods_do_not_grow_into_a_reservation():
    yard = Yard(nodes(1))
    yard.started(gang(pods=1, name="elastic"))
    yard.submit(pod(gpus=8))
    extras = yard.wait(2 * STARVATION_WAIT).submit(gang(pods=3, size=1, name="elastic"))
    assert yard.settle().bound(extras) == 0


def test_false_expected_runtime_gains_nothing():
    yard, last, large = reserved_node(expected_runtime=5 * HOUR)
    liar = yard.started(pod(queue="small", expected_runtime=60))
    yard.wait(HOUR).finish(last)
    assert (yard.stop_victims().bound(large), yard.bound(liar)) == (1, 0)
    assert codes(yard) == {"BackfillEnded"}


def test_reservation_yields_to_a_guarantee_and_to_priority():
    yard, _, _ = reserved_node()
    yard.started([pod(queue="owner"), pod(queue="small", priority=1)])


@pytest.mark.parametrize("tenant", [{"managed": False}, {"endless": True}, {"serving": True}])
def test_capacity_that_will_never_come_free_is_not_reserved(tenant):
    yard = Yard(nodes(1))
    yard.submit([pod(on="n0", **tenant), pod(gpus=8)])
    yard.wait(9 * HOUR).started(pods(7))


def test_capacity_beyond_the_queues_limit_is_not_reserved():
    yard = Yard(nodes(1), queues=[queue("big", limit=4)])
    yard.submit([pod(on="n0"), pod(gpus=8, queue="big")])
    yard.wait(9 * HOUR).started(pods(7))


def test_reservations_do_not_overlap():
    yard = Yard(nodes(8))
    yard.submit([pod(on=f"n{number}") for number in range(8)])
    yard.submit([pod(gpus=8, queue=name) for name in "xyz"])
    reserved = [each.node for each in yard.wait(2 * HOUR).cache.nominations.reserved_pods()]
    assert len(reserved) == len(set(reserved)) == 2


def test_waiting_gang_gets_an_estimated_start_where_runtimes_are_known():
    yard = Yard(nodes(3))
    for number, hours in enumerate([3, 1, 2]):
        yard.submit(
            pod(gpus=8, on=f"n{number}", name=f"job-{hours}", expected_runtime=hours * HOUR)
        )
    train = yard.submit(gang(pods=2, gpus=8))
    assert "fit at about 7200 s, when job-2 ends on n2" in yard.settle().told(train)
    assert "fit at about" not in yard.wait(2.5 * HOUR).told(train)


def test_backfill_cannot_protect_itself_once_it_is_in():
    yard, last, large = reserved_node(expected_runtime=5 * HOUR)
    liar = yard.started(pod(queue="small", expected_runtime=60))
    yard.change(liar, disruption=DisruptionPolicy(preemptible=False))
    yard.settle().finish(last)
    assert yard.stop_victims().bound(large) == 1


def test_backfill_owes_nothing_to_a_later_reservation():
    yard, last, large = reserved_node(expected_runtime=5 * HOUR)
    yard.started(pod(queue="small", expected_runtime=HOUR))
    yard.delete([large, last])
    yard.submit(pod(gpus=8, queue="owner"))
    assert yard.wait(3 * HOUR).evicted() == []


def test_protection_that_has_outlasted_its_queue_survives_a_restart():
    yard = Yard(nodes(1))
    yard.change(yard.started(pod(gpus=8, preemptible=False)), disruption=DisruptionPolicy())
    yard = restarted(yard)
    yard.submit(pod(priority=9))
    assert yard.settle().evicted() == []
