"""What is kept up to date change by change equals the same worked out from scratch."""

import math
import random
from itertools import islice
from unittest.mock import patch

import numpy as np
import pytest

from benchmarks.machines import RACK
from gpuyard.engine import profiles
from gpuyard.engine.actions.pending.queueing_hints import QueueingHints
from gpuyard.engine.actions.pending.schedule import SchedulePending
from gpuyard.engine.cache.nominations import Nomination
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.scheduling_queue import SchedulingQueue
from gpuyard.engine.plugins.packing import node_states
from gpuyard.engine.plugins.packing.bin_packing import BinPacking
from gpuyard.engine.plugins.queue_order import ShortWorkFirst
from gpuyard.engine.plugins.scoring import FullestDomain
from gpuyard.engine.util.tuning import HOUR
from gpuyard.model.queues import GPUS
from gpuyard.model.resources import CARD, GPU
from tests.support.seeds import for_seeds
from tests.support.teams import random_queues, random_work
from tests.support.yard import Yard, gang, node, nodes, pod, queue

(STEPS,) = (it._steps for it in profiles.DEFAULT.actions if isinstance(it, SchedulePending))


def random_history(seed):
    """Work ends and so is learned from, large work reserves, and victims linger."""
    dice = random.Random(seed)
    machines = [node(f"n{n}", gpus=4, labels={RACK: f"rack-{n % 2}"}) for n in range(3)]
    yard = Yard(machines, queues=random_queues(dice))
    for _ in range(40):
        placed = [each for each in yard.status.pods.values() if each.occupies_node]
        match dice.randrange(10):
            case 0 | 1 if placed:
                yard.delete(dice.choice(placed))
            case 2:
                yard.now += dice.choice([20, 1.5 * HOUR])
            case 3:
                yard.submit(gang(dice.choice([1, 2]), gpus=4, queue=dice.choice("abc")))
            case 4 if waiting := [it for it in yard.status.pods.values() if it.is_waiting]:
                yard.delete(dice.choice(waiting))
            case _:
                yard.submit(random_work(dice))
        yard.engine.sync(yard.now)
        yield yard
        yard.plan()
        yield yard


def check_pending_table(yard):
    pending = yard.cache.pending
    records = pending.table.tolist()
    classes = pending.where(np.ones(len(records), np.bool_))
    assert dict(zip(classes, records, strict=True)) == {
        it: pending._record_of(it) for it in pending
    }
    assert pending.by_queue(pending.table["units"]) == {
        it.queue: sum(len(each.units) for each in pending if each.queue == it.queue)
        for it in pending
    }


def check_running_table(yard):
    running, rows = yard.cache.running, yard.cache.node_table.rows
    table, leaving = running.table, [it for it in running.pods.values() if not it.is_running]
    for leaf in yard.cache.quota.leaves.values():
        own, slots = running.of_queue(leaf), np.flatnonzero(table["queue"] == leaf.number)
        assert own.slots.tolist() == slots.tolist()
        assert all(own[it].tolist() == table[it][slots].tolist() for it in ("gpu", "since"))
    by_row = running.terminating_gpu_by_row(len(yard.cache.node_table))
    for name, row in rows.items():
        assert by_row[row] == sum(it.milli_gpu for it in leaving if it.node == name)
    assert running.terminating_gpu == by_row.sum()
    everywhere = rows.values()
    assert list(running.awaitable(yard.now, "a", everywhere)) == list(
        running.awaitable(yard.now, "a")
    )
    workloads = [it for it in yard.cache.workloads.by_key.values() if it.running]
    longest = max((it.ran(yard.now) for it in workloads), default=-math.inf)
    assert running.longest_run(yard.now) == pytest.approx(longest)
    assert running.highest_priority == max((it.priority for it in workloads), default=-math.inf)


def check_queue_usage(yard):
    for each in yard.cache.quota:
        assert each.charged == each.used[GPUS] + each.terminating[GPUS] + each.spare[GPUS]
        unused = [it.unused_guarantee(model) for it in each.path for model in it.guaranteed_models]
        assert each.most_covered() == max([0, *unused])


def check_promised_capacity(yard):
    cache, free = yard.cache, yard.cache.node_table.free[GPU]
    for each in cache.nominations.nominated.values():
        assert (
            each.matching_pods
            == Nomination(
                **{
                    name: getattr(each, name)
                    for name in ("workload", "pods", "deadline", "is_partial")
                }
            ).matching_pods
        )
    reserved, cards = cache.nominations.reserved_pods(), np.zeros_like(free)
    for each in reserved:
        cards[cache.node_table.rows[each.node]] += each.request.whole_cards
    promised = sum(max(each.milli_gpu, CARD) for each in reserved)
    in_use = CARD * np.clip(-free, 0, cards).sum()
    assert cache.snapshot.free_gpu_bound() == cache.node_table.free_gpu + promised - in_use


def check_scores(yard):
    index, plugins, one = yard.cache.node_index, yard.engine._framework._instances, pod(1, cpu=2)
    rows, packing = np.flatnonzero(index.present), plugins[BinPacking]
    in_racks = index.label(RACK).totals(yard.cache.node_table.free[GPU])[rows]
    assert plugins[FullestDomain].costs(one, rows).tolist() == in_racks.tolist()
    assert np.allclose(packing.costs(one, rows), packing._work_out(one.request, rows)[0])


def check_order_and_hints(yard):
    cycle, pending = Cycle(yard.engine._framework, yard.now), yard.cache.pending
    hints = QueueingHints(cycle, STEPS)
    assert set(hints.worth_trying()) == set(filter(hints.is_worth_trying, pending))
    in_order = list(SchedulingQueue(cycle, ShortWorkFirst(), pending))
    with patch.object(ShortWorkFirst, "least_among_queues", return_value=None):
        assert in_order == list(SchedulingQueue(cycle, ShortWorkFirst(), pending))
    assert len(in_order) == len(pending)


@for_seeds(12)
def test_nothing_that_is_kept_goes_stale(seed):
    with patch.object(node_states, "_SPARE_NUMBERS", 2):
        for yard in random_history(seed):
            check_pending_table(yard)
            check_running_table(yard)
            check_queue_usage(yard)
            check_promised_capacity(yard)
            check_scores(yard)
            check_order_and_hints(yard)


@for_seeds(6)
def test_recent_use_goes_on_from_what_each_plan_leaves(seed):
    for yard in islice(random_history(seed), 1, None, 2):
        quota = yard.cache.quota
        assert all(each.last_borrowed == each.borrowed_or_blocked for each in quota)
        assert all(each.last_used == each.used[GPUS] for each in quota.users)


def test_holder_of_a_reservation_is_tried_again_only_once_it_could_fit():
    yard = Yard(nodes(1, gpus=4), queues=[queue("a"), queue("b")])
    first, *others = yard.submit([pod(1, queue="a") for _ in range(4)])
    yard.settle()
    large = yard.submit(pod(4, queue="b"))
    yard.run(1.5 * HOUR)
    assert yard.cache.nominations.reservations
    attempts = yard.cache.attempts
    yard.delete(first)
    assert yard.plan().actions == [] and yard.cache.attempts == attempts
    yard.delete(others)
    assert yard.settle().bound(large) == 1
