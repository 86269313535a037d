"""The search for victims, among more nodes than it prices or tries one by one."""

import pytest

from gpuyard.engine.framework.statement import Statement
from gpuyard.engine.solvers.candidates import SHORTLIST
from gpuyard.model.actions import Evict
from gpuyard.model.constraints import Constraints
from gpuyard.model.disruption import Pdb
from gpuyard.model.nodes import ZONE
from gpuyard.model.selectors import HOSTNAME, Selector
from gpuyard.model.updates import (
    SetPdb,
)
from tests.support.yard import Yard, as_gang, gang, near, node, nodes, pod, pods, queue, spread

HOUR = 3600
MANY = SHORTLIST + 10
WEB = {"app": "web"}


def crowded(how_many=MANY, gpus=2, **fields):
    """Alike nodes, and one named `odd` that comes last. Work begun at 0 has run for ten hours."""
    alike = nodes(how_many, gpus=gpus, cpu=8, labels={ZONE: "a"}, **fields)
    yard = Yard(alike, node("odd", gpus=gpus, cpu=8, labels={ZONE: "b"}))
    yard.now = 10 * HOUR
    return yard, [each.name for each in alike]


def aged(hours, on, **fields):
    return pod(on=on, started=(10 - hours) * HOUR, **fields)


def victims_of(yard, **fields):
    preemptor = yard.submit(pod(priority=1, **fields))
    assert yard.stop_victims().bound(preemptor) == 1
    return yard.evicted()


def test_cheapest_victim_is_found_among_its_like():
    yard, names = crowded(gpus=1)
    yard.submit([aged(2, name) for name in names])
    cheapest = yard.submit(aged(1, "odd"))
    assert victims_of(yard) == [cheapest.name]


def test_cheapest_victim_goes_though_a_terminating_pod_makes_its_node_seem_to_lack_more():
    yard, _ = crowded(how_many=0, gpus=4)
    first, second = yard.submit([aged(1, "odd"), aged(3, "odd")])
    yard.submit(aged(2, "odd", gpus=2))
    yard.submit(pods(2, priority=1))
    assert yard.settle().evicted() == [first.name, second.name]


def test_a_gang_under_a_limit_checks_few_of_its_pods_for_each_victim(monkeypatch):
    size, checks, feasible = 40, [], Statement.feasible
    yard = Yard(nodes(size, gpus=1), queues=[queue("owner", size, limit=size), queue("borrower")])
    yard.submit([pod(on=name, queue="borrower") for name in yard.status.nodes])
    yard.submit(gang(size, gpus=1, queue="owner"))
    monkeypatch.setattr(Statement, "feasible", lambda *it: checks.append(1) or feasible(*it))
    plan = yard.engine.schedule(yard.now)
    assert sum(len(each.pods) for each in plan.actions if isinstance(each, Evict)) == size
    assert len(checks) < size * size / 2


def test_cheapest_victim_is_found_beside_a_dear_neighbour():
    yard, names = crowded()
    yard.submit([aged(10, "odd"), *(aged(2, name) for name in 2 * names)])
    cheapest = yard.submit(aged(1, "odd"))
    assert victims_of(yard) == [cheapest.name]


def test_small_victim_goes_before_large_ones_that_lose_less_for_each_gpu():
    yard, names = crowded(gpus=8)
    yard.submit([aged(3, "odd", gpus=7), *(aged(1, name, gpus=8) for name in names)])
    cheapest = yard.submit(aged(2, "odd"))
    assert victims_of(yard) == [cheapest.name]


def test_gang_on_many_nodes_is_not_evicted_for_one_pod():
    yard, names = crowded(gpus=1)
    yard.submit(as_gang([aged(1, name) for name in names]))
    cheapest = yard.submit(aged(2, "odd"))
    assert victims_of(yard) == [cheapest.name]


def test_node_that_lacks_only_cpu_does_not_pass_for_free():
    yard, names = crowded(2 * MANY, gpus=1)
    yard.submit([aged(9, name, gpus=0, cpu=8) for name in names[:MANY]])
    yard.submit([aged(2, name) for name in names[MANY:]])
    cheapest = yard.submit(aged(0.01, "odd"))
    assert victims_of(yard, cpu=1) == [cheapest.name]


def test_cheapest_victim_is_found_where_nodes_lack_only_a_place_for_a_pod():
    yard, names = crowded(gpus=1, pods=1)
    yard.submit([aged(9, name, gpus=0) for name in names])
    cheapest = yard.submit(aged(0.01, "odd"))
    assert victims_of(yard) == [cheapest.name]


def test_claim_succeeds_where_only_a_node_outside_the_shortlist_will_do():
    yard, names = crowded(gpus=1)
    budget = Pdb(name="web", namespace="team", selector=Selector.of(WEB), allowed=0)
    yard.apply(SetPdb("team", "web", budget))
    yard.submit([aged(1, name, labels=WEB) for name in names])
    dearest = yard.submit(aged(9, "odd"))
    assert victims_of(yard) == [dearest.name]


@pytest.mark.parametrize(
    ("constraints", "peers_on"),
    [
        (Constraints(spread=(spread(ZONE, **WEB),)), ["n0"]),
        (Constraints(spread=(spread(ZONE, **WEB),)), None),
        (Constraints(affinity=(near(ZONE, **WEB),)), ["odd"]),
        (Constraints(anti_affinity=(near(ZONE, **WEB),)), ["n0"]),
        (Constraints(anti_affinity=(near(HOSTNAME, **WEB),)), None),
    ],
    ids=["spread", "spread, a peer on each", "affinity", "apart by zone", "apart by node"],
)
def test_victim_is_found_though_many_cheaper_nodes_are_ruled_out_by_other_pods(
    constraints, peers_on
):
    yard, names = crowded(70, gpus=1)
    yard.submit([pod(0, on=name, labels=WEB, priority=1) for name in peers_on or names])
    yard.submit([aged(1, name) for name in names])
    dearest = yard.submit(aged(9, "odd"))
    assert victims_of(yard, constraints=constraints, labels=WEB) == [dearest.name]


def test_pod_that_rules_a_node_out_goes_with_its_gang_from_another_node():
    yard = Yard(node("cpu", gpus=0, labels={ZONE: "a"}), node("gpu", gpus=1, labels={ZONE: "a"}))
    yard.submit(as_gang([pod(0, on="cpu", labels=WEB), pod(on="gpu")]))
    assert len(victims_of(yard, constraints=Constraints(anti_affinity=(near(ZONE, **WEB),)))) == 2
