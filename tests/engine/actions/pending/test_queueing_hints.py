"""What saves a plan work must not change what it decides."""

import math
import random
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from msgspec.structs import replace

from gpuyard.engine.actions.pending.allocate import Allocate
from gpuyard.engine.actions.pending.queueing_hints import QueueingHints
from gpuyard.engine.cache import checkpoint
from gpuyard.engine.cache.snapshot.pod_index import PodIndex
from gpuyard.engine.cache.snapshot.snapshot import Snapshot
from gpuyard.engine.plugins import backfill
from gpuyard.engine.solvers import preemption
from gpuyard.engine.util.tuning import STARVATION_WAIT
from gpuyard.model.constraints import Constraints
from gpuyard.model.gpus import GPU_MODEL
from gpuyard.model.jobs import TimeLimit
from gpuyard.model.pods import PodRequirements
from gpuyard.model.selectors import HOSTNAME
from gpuyard.model.updates import (
    SetQueues,
)
from tests.support.seeds import for_seeds
from tests.support.serving import Deployed
from tests.support.teams import random_machines, random_queues, random_work
from tests.support.yard import Yard, gang, near, nodes, pod, queue, spread

HOUR = 3600
LONG = STARVATION_WAIT + 600


def test_capacity_that_comes_free_in_a_plan_goes_to_whoever_is_next():
    yard = Yard(nodes(1, gpus=4))
    early, _ = yard.started([pod(3), pod(1)])
    oldest = yard.submit(gang(4))
    older = yard.wait(1).submit(pod(3, time_limit=TimeLimit(600)))  # Or it would be predicted long.
    newer = yard.wait(1).submit(pod(1))
    yard.wait(LONG).delete(early)
    assert (
        yard.settle().bound([older, newer]) == 0
        and len(yard.cache.nominations.reserved_pods()) == 4
    )

    yard.add(nodes(4, "small", gpus=1))
    assert yard.settle().bound(oldest) == 4
    assert (yard.bound(older), yard.bound(newer)) == (1, 0)


def test_work_is_moved_into_the_capacity_that_was_reserved_for_the_preemptor():
    yard = Yard(nodes(2, gpus=4), queues=[queue("a"), queue("b", 8)])
    yard.submit(pod(3, on="n1", queue="b", preemptible=True, endless=True))
    early, _ = yard.submit([pod(size, on="n0", queue="b") for size in (3, 1)])
    large = yard.submit(pod(4, queue="a"))
    yard.run(LONG)
    assert [each.node for each in yard.cache.nominations.reserved_pods()] == ["n0"]
    yard.delete(early)
    assert yard.run(HOUR).where(large) == ["n1"]


def test_pod_that_waits_for_its_victim_starts_beside_a_new_peer_at_once():
    yard = Yard(nodes(2, gpus=2))
    yard.submit([pod(2, on="n0"), pod(0, on="n0", priority=9, labels={"app": "store"})])
    beside = yard.submit(
        pod(priority=5, constraints=Constraints(affinity=(near(HOSTNAME, app="store"),)))
    )
    assert len(yard.settle().evictions) == 1 and yard.bound(beside) == 0
    yard.submit(pod(0, on="n1", labels={"app": "store"}))
    assert yard.settle().where(beside) == ["n1"]


def test_spare_capacity_yields_once_its_queues_priority_is_capped():
    grant = {"serving_limit": {"gpu": 3000}}
    yard = Yard(nodes(1, gpus=3), queues=[queue("nlp", **grant), queue("vision")])
    Deployed(yard, spare_replicas=2, template={"queue": "nlp", "priority": 5}).run(10)
    batch = yard.submit(pod(queue="vision", priority=1))
    assert yard.settle().bound(batch) == 0
    yard.apply(SetQueues([queue("nlp", max_priority=0, **grant), queue("vision")]))
    assert yard.settle().bound(batch) == 1


def test_namespaces_that_only_wait_use_up_no_account_numbers():
    yard = Yard(nodes(1, gpus=1), queues=[queue("a")])
    yard.submit(pod(2))
    for _ in range(20):
        yard.wait(1)
    assert max(each.number for each in yard.cache.quota) < 3


@contextmanager
def without_quick_tests():
    answers = [
        (QueueingHints, "is_worth_trying", lambda hints, it: not it.is_unchanged(hints._events)),
        (Allocate, "could_help", lambda *_: True),
        (Snapshot, "free_gpu_bound", lambda _: math.inf),
        (backfill, "_may_outrank", lambda *_: True),
        (preemption, "_may_come_free", lambda *_: True),
        (PodIndex, "hosts_of_peers", lambda index, _: index._table.index.present),
        (checkpoint, "_may_have_checkpoint", lambda _: True),
    ]
    with ExitStack() as patches:
        for answer in answers:
            patches.enter_context(patch.object(*answer))
        yield


def with_constraints(dice, work):
    topology, app = dice.choice([GPU_MODEL, HOSTNAME]), dice.choice("xyz")
    kind, term = dice.choice([("affinity", near), ("anti_affinity", near), ("spread", spread)])
    constraints = Constraints(**{kind: (term(topology, app=app),)})
    return [
        replace(each, requirements=PodRequirements(each.requirements.request, constraints))
        for each in work
    ]


def random_history(seed):
    """Large work waits long enough to reserve, and victims linger."""
    dice = random.Random(seed)
    yard = Yard(random_machines(dice), queues=random_queues(dice))
    for _ in range(30):
        placed = [each for each in yard.status.pods.values() if each.occupies_node]
        match dice.randrange(10):
            case 0 | 1 if placed:
                yard.delete(dice.choice(placed))
            case 2:
                yard.now += dice.choice([20, LONG])
            case 3:
                yard.submit(gang(dice.choice([1, 2]), gpus=4, queue=dice.choice("abc")))
            case 4 | 5:
                yard.submit(with_constraints(dice, random_work(dice)))
            case _:
                yard.submit(random_work(dice))
        yield yard


def plan_afresh(yard):
    for eq_class in yard.cache.pending:
        eq_class.failed_at = None
    for nomination in yard.cache.nominations.nominated.values():
        nomination.tried_at = None
    return yard.plan()


@for_seeds(15)
def test_quick_tests_refuse_nothing_that_a_full_search_would_meet(seed):
    for yard in random_history(seed):
        plan_afresh(yard)
        nominated, remembered = set(yard.cache.nominations.nominated), yard.checkpoint()
        with without_quick_tests():
            assert yard.checkpoint() == remembered
            assert plan_afresh(yard).actions == []
        assert set(yard.cache.nominations.nominated) == nominated
