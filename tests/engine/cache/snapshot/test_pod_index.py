"""The indexes of pods give the plain answers, and bound what one namespace can cost."""

import random

import numpy as np
import pytest

from gpuyard.engine.cache.snapshot.node_index import passing_all
from gpuyard.engine.cache.snapshot.pod_index import PRESENT, STAYING
from gpuyard.engine.plugins.volume_binding import VolumeBinding
from gpuyard.limits import MOST_TERMS_AGAINST_A_POD
from gpuyard.model.constraints import Constraints, Peers, PodTerm
from gpuyard.model.pods import Assignment, Phase
from gpuyard.model.selectors import HOSTNAME, AnyOf, Operator, Requirement, Selector
from gpuyard.model.updates import (
    SetNamespace,
    SetVolumeClaim,
)
from gpuyard.model.volumes import Volume, VolumeClaim
from tests.support.effort import calls_in
from tests.support.yard import Yard, near, node, nodes, pod

FOR_PODS = [Operator.IN, Operator.NOT_IN, Operator.EXISTS, Operator.DOES_NOT_EXIST]
VALUES = "1", "2", "3", "x"
seeded = pytest.mark.parametrize("seed", range(10))


def some_labels(rng):
    return {key: rng.choice(VALUES) for key in "abc" if rng.random() < 0.7}


def some_requirement(rng, operators=FOR_PODS):
    values = tuple(rng.sample(VALUES, rng.randint(1, 3)))
    return Requirement(rng.choice("abcd"), rng.choice(operators), values)


def meets(labels, requirements):
    return all(each.accepts(labels.get(each.key)) for each in requirements)


@seeded
def test_long_selector_matches_what_its_requirements_do(seed):
    rng = random.Random(seed)
    for _ in range(100):
        labels = some_labels(rng)
        offered = [some_requirement(rng, list(Operator)) for _ in range(80)]
        chosen = [it for it in offered if meets(labels, [it]) or rng.random() < 0.02]
        for tried in labels, some_labels(rng):
            assert Selector(tuple(chosen)).matches(tried) == meets(tried, chosen)


def test_long_selector_costs_what_the_labels_do_and_is_told_in_brief():
    barred = (Requirement(key, Operator.NOT_IN, (str(n),)) for n in range(5000) for key in "ab")
    selector = Selector(tuple(barred))
    assert selector.matches({"a": "x"}) and not selector.matches({"a": "4999"})
    assert calls_in(lambda: selector.matches({"a": "x", "b": "y"})) < 20
    assert str(selector).endswith("b notin (5), 9,988 more")


@seeded
def test_nodes_are_selected_as_their_labels_say(seed):
    rng = random.Random(seed)
    machines = [node(f"n{number}", labels=some_labels(rng)) for number in range(20)]
    table = Yard(machines).cache.node_table
    for number in range(100):
        absent = Requirement(f"absent-{number}", rng.choice(list(Operator)), ("1",))
        for requirement in absent, some_requirement(rng, list(Operator)):
            selected = table.index.selected(Selector((requirement,)))
            found = {table.name(row) for row in np.flatnonzero(selected)}
            assert found == {it.name for it in machines if meets(it.labels, [requirement])}


@seeded
def test_pods_are_counted_as_their_labels_say_while_they_come_and_go(seed):
    rng, yard, placed = random.Random(seed), Yard(nodes(5)), []
    index, table = yard.cache.pod_index, yard.cache.node_table
    for _ in range(30):
        yard.apply(SetNamespace(rng.choice("pq"), some_labels(rng)))
        for _ in range(30):
            fields = {"namespace": rng.choice("pqr"), "labels": some_labels(rng)}
            phase = rng.choice([Phase.ACTIVE, Phase.TERMINATING])
            placed.append(pod(0, on=f"n{rng.randrange(5)}", phase=phase, **fields))
            yard.submit(placed[-1])
        yard.delete([placed.pop(rng.randrange(len(placed))) for _ in range(10)])
        selector, of_namespaces = (
            Selector(tuple(some_requirement(rng) for _ in range(rng.randrange(3)))) for _ in "12"
        )
        peers = Peers(selector, frozenset(rng.choice("pqr")), rng.choice([None, of_namespaces]))
        for phases in PRESENT, STAYING:
            expected = np.zeros(len(table), int)
            for each in placed:
                expected[table.rows[each.node]] += each.phase in phases and index.includes(
                    peers, each
                )
            assert index.count(peers, phases=phases).tolist() == expected.tolist()


def repellers(yard, terms, namespaces):
    """Running pods of the namespace `loud`, whose distinct terms match every pod there is."""
    for first in range(0, terms, 100):
        keys = (f"k{number}" for number in range(first, min(first + 100, terms)))
        selectors = (Selector((Requirement(key, Operator.DOES_NOT_EXIST),)) for key in keys)
        anti = tuple(PodTerm(Peers(each, frozenset(namespaces)), HOSTNAME) for each in selectors)
        yard.submit(pod(0, on="n0", namespace="loud", constraints=Constraints(anti_affinity=anti)))


def calls_to_place(yard):
    yard.settle()
    placed = yard.submit(pod())
    calls = calls_in(lambda: yard.plan())
    assert yard.bound(placed)
    return calls


def test_terms_up_to_the_limit_are_all_honoured():
    yard = Yard(nodes(1))
    repellers(yard, MOST_TERMS_AGAINST_A_POD, ["team", "loud"])
    waiting = yard.submit(pod())
    assert f"another pod's anti-affinity to it by {HOSTNAME}" in str(yard.settle().why(waiting))


@pytest.mark.parametrize("namespaces", [["loud"], ["loud", "team"]])
def test_namespace_with_too_many_terms_holds_up_only_its_own_pods(namespaces):
    yard = Yard(nodes(2))
    repellers(yard, MOST_TERMS_AGAINST_A_POD + 1, namespaces)
    assert calls_to_place(yard) < 2 * calls_to_place(Yard(nodes(2)))

    own = yard.submit(pod(namespace="loud"))
    yard.plan()
    assert "have over 2,000 anti-affinity terms" in str(yard.why(own))


def test_another_namespaces_flood_of_terms_does_not_hide_a_real_one():
    yard = Yard(nodes(2))
    repellers(yard, MOST_TERMS_AGAINST_A_POD + 1, ["team", "loud"])
    yard.submit(pod(on="n1", constraints=Constraints(anti_affinity=(near(HOSTNAME, app="a"),))))
    placed = yard.submit(pod(labels={"app": "a"}))
    yard.plan()
    assert yard.where(placed) == ["n0"]


def claiming(yard, candidates):
    for number, volumes in enumerate(candidates):
        claim = VolumeClaim(name=f"team/c{number}", volumes=tuple(volumes), bound=False)
        yard.apply(SetVolumeClaim(claim.name, claim))
    return pod(volume_claims=tuple(f"team/c{number}" for number in range(len(candidates))))


def local(name, *hosts):
    return Volume(name, (AnyOf.labelled(HOSTNAME, *hosts),))


@seeded
def test_nodes_pass_just_where_each_claim_can_be_given_a_volume(seed):
    rng, yard = random.Random(seed), Yard(nodes(8))
    volumes, hosts = VolumeBinding(yard.cache), [f"n{number}" for number in range(8)]
    for _ in range(20):
        supply = [local(name, *rng.sample(hosts, 5)) for name in (*"abcde", None)]
        wanting = claiming(yard, [rng.sample(supply, 3) for _ in range(3)])
        passing = passing_all(yard.cache.node_index.present, volumes.checks(wanting))
        for row in map(yard.cache.node_table.rows.get, hosts):
            chosen = volumes.reserve(wanting, wanting.request, row, Assignment("")).volumes
            assert passing[row] == bool(chosen)


def test_claims_on_local_volumes_cost_what_the_volumes_do():
    def calls(size):
        yard = Yard(nodes(size))
        supply = [local(f"v{number}", f"n{number // 2}") for number in range(2 * size)]
        wanting = claiming(yard, [supply] * 2)
        return calls_in(lambda: list(VolumeBinding(yard.cache).checks(wanting)))

    assert calls(100) < 2.5 * calls(50)
