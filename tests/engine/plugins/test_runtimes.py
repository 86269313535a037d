"""What is learned of runtimes, what that changes, and how little a wrong guess costs."""

import msgspec
import pytest

from gpuyard.engine.util.tuning import (
    LONGEST_BACKLOG,
    OLD_RUNTIME,
    STARVATION_WAIT,
    YIELDS_AT_MOST,
)
from gpuyard.model.jobs import TimeLimit, TopOwner
from tests.engine.plugins.preemption.test_fairness import HOUR, SAVES, codes, restarted
from tests.support.yard import Yard, gang, node, nodes, pod, pods, queue


def teams(gpus=8, **guarantees):
    """Past use is soon forgotten here, so that it has no part in the order."""
    queues = [queue(name, guarantees.get(name)) for name in "abc"]
    return Yard(node("n", gpus), queues=queues, usage_half_life=1)


def has_run(yard, seconds, **fields):
    ended = yard.started(pod(**fields))
    yard.now += seconds
    yard.finish(ended)
    yard.settle().delete(ended)
    return yard.wait(60)


def first_of(yard, *rivals):
    """Return which of these, submitted in their order, gets the one GPU that comes free."""
    busy = yard.started(pods(yard.cache.node_table.free_gpu // 1000, queue="c"))
    for each in rivals:
        yard.wait(1).submit(each)
    yard.settle().delete(busy[0])
    (winner,) = [each for each in rivals if yard.settle().bound(each)]
    yard.delete([*busy[1:], *rivals])
    return winner


def job(name, **fields):
    return {"queue": "a", "top_owner": TopOwner("batch/v1", "Job", name, name), **fields}


@pytest.mark.parametrize("suffix", ["-8", "17", "-x7k2p", "-bcdfg", "-3f9a1c7", "-lr0.01"])
def test_a_users_work_goes_by_how_long_work_of_like_name_has_run(suffix):
    earlier = "-lr0.3" if "lr" in suffix else "-1"
    yard = has_run(teams(), 20 * HOUR, **job(f"train{earlier}"))
    has_run(yard, 60, **job(f"eval{earlier}"))
    long, short = pod(**job(f"train{suffix}")), pod(**job(f"eval{suffix}"))
    assert first_of(yard, long, short) is short


def test_what_was_learned_outlives_a_restart_and_names_nobody():
    yard = has_run(teams(), 20 * HOUR, **job("train", stamped_user="ann"))
    has_run(yard, 60, **job("eval", stamped_user="ann"))
    stored = msgspec.json.encode(yard.checkpoint().runtimes)
    assert b"ann" not in stored and b"train" not in stored
    long, short = (pod(**job(name, stamped_user="ann")) for name in ("train", "eval"))
    assert first_of(restarted(yard), long, short) is short


def test_a_colleagues_runs_and_a_run_that_was_evicted_teach_nothing():
    yard = has_run(teams(1), 20 * HOUR, **job("train", stamped_user="bob"))
    victim = yard.started(pod(**job("train", stamped_user="ann")))
    urgent = yard.wait(3 * HOUR).submit(pod(queue="a", priority=1))
    yard.stop_victims().delete([victim, urgent])
    first, second = (pod(**job(name, stamped_user="ann")) for name in ("train", "eval"))
    assert first_of(yard, first, second) is first
    assert len(yard.checkpoint().runtimes["a"]) == 4  # Bob's and the urgent pod's, named and not.


@pytest.mark.parametrize("size", [4, 2], ids=["whole", "elastic"])
@pytest.mark.parametrize("end", [Yard.finish, Yard.delete])
def test_a_gang_whose_pods_end_one_by_one_is_learned_at_the_size_that_it_waits_with(size, end):
    yard = teams()
    ranks = yard.started(gang(4, size, **job("train")))
    yard.now += 20 * HOUR
    for rank in ranks:
        end(yard, rank)
        yard.engine.sync(yard.now)
    yard.started(pods(8, queue="c", retries=0))
    yard.submit([*gang(size, **job("train")), pod(**job("train"))])
    predict, waiting = yard.settle().cache.runtimes.predict, yard.cache.pending
    predictions = {each.head.count: predict("a", each.head.kinds) for each in waiting}
    assert predictions == {size: pytest.approx(20 * HOUR), 1: None}


@pytest.mark.parametrize("damaged", [(1e200, 1), (5.0, -1)])
def test_a_damaged_runtime_in_the_ledger_is_forgotten(damaged):
    yard = has_run(teams(), 20 * HOUR, **job("train"))
    saved = yard.checkpoint()
    saved.runtimes["a"] = dict.fromkeys(saved.runtimes["a"], damaged)
    yard.restore(saved)
    has_run(yard, 100, **job("train"))
    assert set(yard.checkpoint().runtimes["a"].values()) == {(10.0, 1)}


def test_a_time_limit_caps_the_prediction():
    yard = has_run(teams(), 20 * HOUR, **job("train"))
    long, trial = pod(**job("train")), pod(**job("train", time_limit=TimeLimit(600)))
    assert first_of(yard, long, trial) is trial


def test_endless_names_push_out_only_their_own_queues_runtimes():
    yard = has_run(teams(), HOUR, queue="b")
    for number in range(600):
        name = "".join("aeiou"[int(digit) % 5] + "bc"[digit > "4"] for digit in str(number))
        yard.submit(ended := pod(on="n", **job(name)))
        yard.engine.sync(yard.now)
        yard.delete(ended)
        yard.engine.sync(yard.now)
    assert {name: len(kinds) for name, kinds in yard.checkpoint().runtimes.items()} == {
        "a": 500,
        "b": 2,
    }


def long_beside_short(runtime=10 * HOUR, held=3, **guarantees):
    """Queue a runs long work and b short, and each has more waiting. `b` holds more than `a`."""
    yard = has_run(has_run(teams(**guarantees), runtime, queue="a"), 60, queue="b")
    yard.started(pods(held, queue="a"))
    yard.started(pods(8 - held, queue="b"))
    yard.submit(pods(2, queue="b"))
    return yard, yard.submit(pod(queue="a"))


def end_one_of_b(yard):
    """Its work really is short: each pod is replaced before it has run for long."""
    running = [it for it in yard.status.pods.values() if it.is_running and it.queue == "b"]
    yard.delete(min(running, key=lambda each: each.started))
    yard.submit(pod(queue="b"))
    return yard.settle()


@pytest.mark.parametrize(("runtime", "wait"), [(5 * HOUR, 15 * HOUR), (90 * HOUR, YIELDS_AT_MOST)])
def test_long_work_lets_another_queues_short_work_pass_for_a_bounded_time(runtime, wait):
    yard, long = long_beside_short(runtime)
    submitted = yard.now
    while not end_one_of_b(yard).bound(long):
        yard.now += 1800
    assert yard.now - submitted == wait and not yard.evictions


def test_long_work_lets_nothing_pass_inside_its_guarantee_or_far_below_its_share():
    yard, long = long_beside_short(held=0)
    assert end_one_of_b(yard).bound(long) == 1
    yard, long = long_beside_short(a=4)
    assert yard.stop_victims().bound(long) == 1


def test_a_queue_that_only_seems_short_stops_passing_once_its_work_has_proved_long():
    yard = has_run(has_run(teams(), 10 * HOUR, queue="a"), 60, queue="b")
    has_run(yard, 60, queue="c")
    yard.started(pods(5, queue="b"))
    yard.started(pods(2, queue="a"))
    last = yard.started(pod(queue="c", stamped_user="other"))
    yard.now += 5 * HOUR
    liar, honest = yard.submit(pods(8, queue="b")), yard.submit(pods(8, queue="a"))
    yard.delete(last)
    assert (yard.settle().bound(honest), yard.bound(liar)) == (1, 0)


def test_long_work_waits_behind_its_own_users_short_work_for_a_bounded_time():
    yard = has_run(has_run(teams(1), 20 * HOUR, **job("train")), 60, **job("eval"))
    busy = yard.started(pod(queue="c"))
    long, _ = yard.submit([pod(**job("train")), pod(**job("eval"))])
    yard.now += LONGEST_BACKLOG
    yard.delete(busy)
    assert yard.settle().bound(long) == 1


def old_borrowers(**policy):
    yard = teams()
    old = yard.started(pods(8, queue="a", **policy))
    yard.now += OLD_RUNTIME + 900
    return yard, old


def test_new_work_takes_from_another_queues_old_borrower_just_after_its_checkpoint():
    yard, _ = old_borrowers(**SAVES)
    new = yard.submit(pod(queue="b"))
    assert yard.run(800).evicted() == []
    assert yard.run(600).bound(new) == 1 and codes(yard) == {"YieldedToNewerWork"}


@pytest.mark.parametrize("policy", [SAVES, {}], ids=["opts in", "plain"])
def test_a_flood_of_new_work_leaves_old_borrowers_half_their_share(policy):
    yard, old = old_borrowers(**SAVES)
    yard.submit(pods(100, queue="b", **policy))
    assert min(yard.run(600).bound(old) for _ in range(18)) == 2


@pytest.mark.parametrize("policy", [{}, {"preemptible": True}, SAVES | {"retries": 0}])
def test_old_work_that_would_start_again_from_nothing_or_not_at_all_is_left_alone(policy):
    yard, _ = old_borrowers(**policy)
    yard.submit(pod(queue="b"))
    assert yard.run(1500).evicted() == []


def test_a_victim_goes_behind_newer_work_for_only_a_part_of_its_run():
    yard = teams(1)
    victim = yard.started(pod(queue="a", **SAVES))
    yard.now += 20 * HOUR
    newer = yard.submit(pods(3, queue="a"))
    assert yard.stop_victims().bound(victim) == 0
    yard.wait(HOUR).finish(newer[0])
    assert yard.settle().bound(newer[1]) == 1
    yard.wait(HOUR).finish(newer[1])
    assert yard.settle().bound(victim) == 1


def test_small_work_does_not_stop_its_queues_gang_for_being_newer():
    yard = Yard(nodes(2), queues=[queue("a")])
    yard.started(gang(2, gpus=8, queue="a", **SAVES))
    yard.wait(5 * HOUR).submit(pod(gpus=8, queue="a"))
    assert yard.run(HOUR).evicted() == []


def test_likely_short_work_backfills_a_gangs_nodes_and_is_evicted_if_the_guess_was_wrong():
    yard = Yard(nodes(2), queues=[queue("a"), queue("b")])
    has_run(yard, 60, **job("eval"))
    last = yard.started(pod(queue="a", retries=0))
    large = yard.submit(gang(2, gpus=8, queue="b"))
    yard.wait(STARVATION_WAIT + 300)
    stranger, short = pod(**job("eval", stamped_user="new")), pod(**job("eval"))
    yard.submit([stranger, short])
    assert (yard.settle().bound(stranger), yard.bound(short)) == (0, 1)
    yard.wait(5 * HOUR).finish(last)
    assert yard.stop_victims().bound(large) == 2 and codes(yard) == {"BackfillEnded"}


def test_a_queues_one_waiting_gang_gets_the_nodes_that_come_free_before_its_smaller_work():
    yard = Yard(nodes(3), queues=[queue("a", 16), queue("b")])
    running, _ = yard.started(gang(2, gpus=8, queue="a")), yard.started(pod(gpus=8, queue="a"))
    waiting = yard.submit(gang(2, gpus=8, queue="a"))
    small = yard.wait(2 * HOUR).submit(pod(queue="a"))
    yard.settle().finish(running)
    assert (yard.settle().bound(waiting), yard.bound(small)) == (2, 0)


@pytest.mark.parametrize(("policy", "is_reserved"), [({}, False), (SAVES, True)])
def test_nodes_are_not_drained_for_each_of_a_backlog_of_plain_gangs(policy, is_reserved):
    yard = Yard(nodes(6), queues=[queue("a", 8), queue("b")])
    yard.started(gang(2, gpus=8, queue="a"))
    yard.submit([pod(queue="b", on=f"n{it}", retries=0) for it in range(2, 6)])
    yard.submit([*gang(2, gpus=8, queue="a", **policy), *gang(2, gpus=8, queue="a", **policy)])
    assert bool(yard.wait(3 * HOUR).cache.nominations.reservations) is is_reserved
    yard.now += LONGEST_BACKLOG
    assert yard.settle().cache.nominations.reservations


def test_a_stream_of_starving_gangs_does_not_keep_plain_work_from_finishing():
    yard = Yard(nodes(2), queues=[queue("a"), queue("b")])
    plain, gangs = yard.started(pods(8, queue="a")), []
    for minute in range(0, 24 * 60, 10):
        if minute % 50 == 0:
            gangs.append(yard.submit(gang(2, gpus=8, queue="b")))
        for each in [it for it in gangs if yard.bound(it)]:
            yard.delete(each)
            gangs.remove(each)
        yard.run(600)
    assert 0 < len(yard.evicted()) <= 2 * 8
    assert all(yard.now - each.started > 12 * HOUR for each in yard.current(plain))


@pytest.mark.parametrize(("rival", "priority"), [("owner", 0), ("a", 6)])
def test_a_waiting_gang_passes_neither_a_guarantee_nor_its_own_queues_priority(rival, priority):
    yard = Yard(nodes(2), queues=[queue("a", 1, max_priority=9), queue("owner", 8), queue("c")])
    busy = yard.started(pods(2, gpus=8, queue="c", serving=True))
    waiting = yard.submit(gang(2, gpus=8, queue="a", priority=5, may_evict=False))
    first = yard.wait(2 * HOUR).submit(pod(2, queue=rival, priority=priority, may_evict=False))
    yard.settle().delete(busy)
    assert (yard.settle().bound(first), yard.bound(waiting)) == (1, 0)
