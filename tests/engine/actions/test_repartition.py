import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuyard.model.constraints import Constraints
from gpuyard.model.gpus import GPU_MODEL, MIG_STRATEGY
from gpuyard.model.layouts import (
    MIG_CONFIG,
    MIG_STATE,
    PLUGIN_CONFIG,
    PLUGIN_DEPLOYED,
    Layout,
    RepartitionRecord,
    Sharing,
    Stage,
)
from gpuyard.model.nodes import Taint
from gpuyard.model.reasons import NodeRepartitioning
from gpuyard.model.resources import GPU, MIG
from gpuyard.model.selectors import AnyOf
from gpuyard.model.updates import (
    SetSharings,
)
from tests.support.hardware import A100, HardwareYard, gpu_node, keyed, keyed_gang, partitions
from tests.support.pools import PoolYard, group
from tests.support.yard import as_gang, pod, pods, queue


def opted_in(count=1, gpus=1, **fields):
    return [gpu_node(f"n{number}", gpus, opted_in=True, **fields) for number in range(count)]


def test_an_idle_node_is_partitioned_for_the_demand_and_changed_back_when_cards_are_wanted():
    yard = HardwareYard(opted_in())
    small = yard.submit(partitions(7))
    assert yard.wait(10).why(small) == NodeRepartitioning("n0", "all-1g.5gb")
    assert yard.bound(small) == 0 and yard.wait(100).bound(small) == 7

    whole = yard.submit(pod())
    assert yard.wait(3600).bound(whole) == 0
    yard.finish(small)
    assert yard.wait(100).bound(whole) == 1
    assert yard.asked() == [("n0", "all-1g.5gb"), ("n0", "whole cards")]
    assert yard.node("n0").labels[MIG_CONFIG] == "all-disabled"


def test_a_node_is_left_as_it_is_while_nothing_wants_otherwise():
    yard = HardwareYard(opted_in(layout="all-1g.5gb"), gpu_node("cards"))
    yard.started(pod())
    assert yard.wait(86_400).asked() == []


@pytest.mark.parametrize(
    "machine",
    [
        {},
        {"opted_in": True, "managed": False},
        {"opted_in": True, "cordoned": True},
        {"opted_in": True, "strategy": "single"},
        {"opted_in": True, "strategy": "none"},
        {"opted_in": True, "model": "NVIDIA-L4"},
        {"opted_in": True, "labels": {"nvidia.com/mig.capable": "false"}},
        {"opted_in": True, "labels": {"gpuyard.io/health": "bad"}},
    ],
)
def test_a_node_that_was_not_given_or_could_not_help_is_not_touched(machine):
    yard = HardwareYard(gpu_node("n", **machine))
    yard.submit(partitions(1))
    assert yard.wait(3600).repartitions == []


@pytest.mark.parametrize("labels", [{GPU_MODEL: "Acme-Z9"}, {MIG_STRATEGY: "sideways"}])
def test_hardware_that_is_not_known_is_whole_cards_and_is_never_repartitioned(labels):
    yard = HardwareYard(opted_in(gpus=2, labels=labels))
    yard.apply(SetSharings([Sharing("four", 4)]))
    yard.submit(keyed({"gpu-kind": "shared"}))
    assert yard.wait(3600).repartitions == []
    yard.started(pods(2))


def test_pods_that_come_together_get_the_default_layout_that_serves_the_most():
    yard = HardwareYard(opted_in())
    mixed = yard.submit(partitions(2))
    yard.wait(1)
    mixed += yard.submit(partitions(1, "2g.10gb") + partitions(1, "3g.20gb"))
    assert yard.wait(100).bound(mixed) == 4 and yard.asked() == [("n0", "all-balanced")]


def test_with_the_config_map_only_the_cards_that_are_needed_are_partitioned():
    yard = HardwareYard(opted_in(gpus=8), mixes_layouts=True)
    work = yard.submit(partitions(3) + partitions(1, "4g.20gb"))
    assert yard.wait(100).bound(work) == 4
    yard.started(pods(6))


def partitioned_cards(yard, name):
    return sum(map(bool, yard.node(name).repartition.layout.geometries))


def test_among_many_nodes_a_mixed_layout_leaves_no_card_whole_to_keep_the_node_busy():
    yard = HardwareYard(opted_in(4, 8), mixes_layouts=True)
    work = yard.submit(partitions(2, "3g.20gb") + partitions(2, "2g.10gb"))
    assert yard.wait(100).where(work) == ["n0"] * 4 and partitioned_cards(yard, "n0") == 8
    yard.started(partitions(7, "3g.20gb") + partitions(7, "2g.10gb"))


def test_a_mixed_layout_has_most_of_what_the_other_nodes_are_short_of():
    plenty = gpu_node("plenty", layout="all-1g.5gb")
    yard = HardwareYard(opted_in(4, 8), plenty, mixes_layouts=True)
    yard.started(partitions(7))
    yard.submit(partitions(2, "2g.10gb"))
    assert yard.wait(100).node("n0").offered[f"{MIG}2g.10gb"] > 16


def test_among_many_nodes_a_protected_partition_still_gets_only_its_card():
    yard = shared_by(4, True, a=1, b=31)
    small = yard.submit(partitions(1, queue="a", preemptible=False))
    assert yard.run(300).bound(small) == 1 == partitioned_cards(yard, "n0")


def test_as_many_nodes_are_repartitioned_as_the_backlog_needs_and_no_more():
    yard = HardwareYard(opted_in(5))
    small = yard.submit(partitions(15))
    assert yard.wait(100).bound(small) == 15 and len(yard.asked()) == 3


def test_a_gang_has_all_of_its_nodes_repartitioned_or_none():
    yard = HardwareYard(opted_in(2, 8, layout="all-1g.5gb"), gpu_node("cards"))
    yard.submit(too_large := keyed_gang(4))
    assert yard.wait(600).asked() == []
    yard.delete(too_large)
    train = yard.submit(keyed_gang(3))
    assert yard.wait(100).bound(train) == 3


def test_a_queue_at_its_limit_has_nothing_repartitioned():
    yard = HardwareYard(opted_in(), queues=[queue("a", limit=0.1)])
    yard.submit(partitions(1, queue="a"))
    assert yard.wait(600).asked() == []


@pytest.mark.parametrize(
    ("keys", "constraints", "layout"),
    [
        ({"gpu-kind": "isolated"}, Constraints(), "all-1g.5gb"),
        ({"gpu-kind": "isolated", "min-gpu-memory": "16Gi"}, Constraints(), "all-3g.20gb"),
        ({"mig-profile": "2g.10gb"}, Constraints(), "all-2g.10gb"),
        ({}, Constraints(nodes=(AnyOf.labelled(GPU_MODEL, f"{A100}-MIG-4g.20gb"),)), "all-4g.20gb"),
    ],
)
def test_under_the_single_strategy_the_profile_follows_from_what_the_pod_says(
    keys, constraints, layout
):
    yard = HardwareYard(opted_in(gpus=2, strategy="single"))
    small = yard.submit(keyed(keys, constraints=constraints))
    assert yard.wait(100).bound(small) == 1 and yard.asked() == [("n0", layout)]
    yard.finish(small)
    whole = yard.submit(keyed({"min-gpu-memory": "40Gi"}, gpus=2))
    assert yard.wait(100).bound(whole) == 1


@pytest.mark.parametrize(("waiting", "config"), [(2, "two"), (3, "eight"), (20, "eight")])
def test_time_slices_are_as_large_as_the_backlog_allows(waiting, config):
    yard = HardwareYard(opted_in(model="Tesla-T4"))
    yard.apply(SetSharings([Sharing("eight", 8), Sharing("off"), Sharing("two", 2)]))
    small = yard.submit([keyed({"gpu-kind": "shared"}) for _ in range(waiting)])
    assert yard.wait(100).bound(small) == min(waiting, 8)
    assert yard.repartitions[0].labels == {PLUGIN_CONFIG: config}

    yard.delete(small)
    whole = yard.submit(pod())
    assert yard.wait(100).bound(whole) == 1 and yard.node("n0").labels[PLUGIN_CONFIG] == "off"


@pytest.mark.parametrize(("state", "takes"), [("failed", 100), ("pending", 700), (None, 700)])
def test_another_node_is_tried_when_the_mig_manager_fails_hangs_or_shows_old_success(state, takes):
    yard = HardwareYard(opted_in(2, labels={MIG_STATE: "success"}))
    yard.managers["n0"] = state
    small = yard.submit(partitions(7))
    assert yard.wait(takes - 50).bound(small) == 0
    assert yard.wait(50).where(small) == ["n1"] * 7
    assert yard.node("n0").labels[MIG_CONFIG] == "all-disabled"

    yard.submit(partitions(1))
    assert len(yard.wait(1800).asked()) == 2


def test_an_old_failure_is_not_taken_for_a_new_one():
    yard = HardwareYard(opted_in(labels={MIG_STATE: "failed"}))
    small = yard.submit(partitions(1))
    assert yard.wait(100).bound(small) == 1


def test_a_new_process_waits_for_the_repartition_that_it_finds_under_way():
    first = HardwareYard(opted_in(2))
    small = first.submit(partitions(7))
    first.wait(10)
    second = HardwareYard(first.status.nodes.values())
    second.now, second._due = first.now, first._due
    second.submit(small)
    assert second.wait(100).where(small) == ["n0"] * 7 and second.asked() == []


def test_demand_that_swings_does_not_make_a_node_flap():
    yard, waiting = HardwareYard(opted_in()), {}
    while yard.now < 7200:
        for kind, make in ("small", lambda: partitions(1)), ("whole", lambda: pods(1)):
            if kind in waiting and yard.bound(waiting[kind]):
                yard.finish(waiting.pop(kind))
            elif kind not in waiting and not any(map(yard.bound, waiting.values())):
                waiting[kind] = yard.submit(make())
        yard.wait(30)
    assert 4 < len(yard.asked()) < 12


def test_an_idle_node_is_repartitioned_before_anybody_is_evicted_but_serving_does_not_wait():
    yard = HardwareYard(opted_in(), gpu_node("mig", 1, layout="all-1g.5gb"))
    yard.started(partitions(7, preemptible=True, owner="sweep"))
    yard.wait(600).submit(urgent := partitions(1, priority=5))
    assert yard.run(100).where(urgent) == ["n0"] and yard.evicted() == []

    yard = HardwareYard(opted_in(), gpu_node("mig", 1, layout="all-1g.5gb"))
    yard.started(partitions(7, preemptible=True, owner="sweep"))
    live = yard.submit(partitions(1, serving=True))
    assert yard.stop_victims().where(live) == ["mig"]


def test_a_guarantee_empties_a_borrowed_node_and_has_it_changed_back():
    yard = HardwareYard(opted_in(2, layout="all-1g.5gb"), queues=[queue("a", 1), queue("b")])
    borrowed = yard.started(partitions(9, queue="b"))
    owed = yard.submit(pod(queue="a"))
    assert len(yard.settle().evicted()) == 2 and yard.asked() == []
    assert yard.run(100).bound(owed) == 1 and yard.bound(borrowed) == 7


@pytest.mark.parametrize("tenant", [{"preemptible": False}, {"managed": False}])
def test_a_node_with_work_that_must_stay_is_not_emptied(tenant):
    yard = HardwareYard(opted_in(layout="all-1g.5gb"))
    yard.submit(partitions(1, on="n0", **tenant) + partitions(1, on="n0"))
    yard.settle().submit(pod(priority=9))
    assert yard.run(3600).asked() == [] == yard.evicted()


def test_a_repartition_is_called_off_if_its_pods_go_while_the_node_drains():
    yard = HardwareYard(opted_in(layout="all-1g.5gb"))
    yard.started(partitions(1))
    urgent = yard.submit(pod(priority=9))
    yard.settle().delete(urgent)
    assert yard.run(600).asked() == []


def test_nothing_is_provisioned_while_an_idle_node_can_be_repartitioned():
    class Both(PoolYard, HardwareYard):
        pass

    yard = Both(opted_in(layout="all-1g.5gb"), groups=[group()])
    whole = yard.submit(pod())
    assert (
        yard.wait(10).why(whole) == NodeRepartitioning("n0", "whole cards") and yard.launched == 0
    )


@settings(max_examples=30)
@given(st.integers(0, 10**6))
def test_under_any_mix_nothing_is_overcommitted_and_all_of_it_runs_in_the_end(seed):
    dice = random.Random(seed)
    machines = [*opted_in(2, 2), gpu_node("single", 2, strategy="single", opted_in=True)]
    queues = [queue("a", 2), queue("b", 1, limit=4), queue("c")]
    yard = HardwareYard(machines, queues=queues, mixes_layouts=dice.random() < 0.5)
    yard.apply(SetSharings([Sharing("four", 4)]))
    makers = [
        lambda **it: partitions(
            dice.randint(1, 4), dice.choice(["1g.5gb", "2g.10gb", "3g.20gb"]), **it
        ),
        lambda **it: as_gang(partitions(3, "3g.20gb", **it)),
        lambda **it: [keyed({"gpu-kind": dice.choice(["shared", "isolated", "any"])}, **it)],
        lambda **it: [keyed({"gpu-memory": "8Gi"}, 0, **it)],
        lambda **it: [pod(dice.choice([0.5, 1, 2]), **it)],
        lambda **it: keyed_gang(2, gpus=2, **it),
    ]
    work = []
    for step in range(60):
        if step < 15:
            policy = {"priority": dice.choice([0, 0, 5]), "preemptible": dice.choice([None, True])}
            made = dice.choice(makers)(queue=dice.choice("abc"), **policy)
            work += [made] if yard.submit(made)[0].gang else [[it] for it in made]
        for each in [
            it for it in work if yard.bound(it) and dice.random() < (0.3 if step < 15 else 1)
        ]:
            yard.finish(each)
            work.remove(each)
        yard.run(dice.choice([5, 200]) if step < 15 else 1000)
    assert work == []


@pytest.mark.parametrize("claim", [lambda **it: pods(1, **it), lambda **it: partitions(1, **it)])
def test_a_node_whose_device_plugin_is_away_is_not_repartitioned(claim):
    yard = HardwareYard(opted_in(gpus=8))
    yard.started(pods(7))
    yard.change_node("n0", allocatable=yard.node("n0").allocatable | {GPU: 0})
    yard.submit(claim(priority=9))
    assert yard.run(3600).repartitions == [] == yard.evicted()


def test_a_node_that_the_default_config_shares_is_changed_only_by_a_key_that_does_not():
    yard = HardwareYard(opted_in(sharing=Sharing(None, 4)))
    yard.started(keyed({"gpu-kind": "shared"}))
    whole = yard.submit(pod(priority=9))
    assert yard.run(7200).repartitions == [] == yard.evicted()
    yard.apply(SetSharings([Sharing("off")]))
    assert yard.run(100).bound(whole) == 1


def small_one(kind, **fields):
    return partitions(1, **fields)[0] if kind == "mig" else keyed({"gpu-kind": "shared"}, **fields)


def shared_by(nodes=1, mixes_layouts=False, **guarantees):
    queues = [queue(name, gpus) for name, gpus in guarantees.items()]
    yard = HardwareYard(opted_in(nodes, 8), queues=queues, mixes_layouts=mixes_layouts)
    yard.apply(SetSharings([Sharing("four", 4)]))
    return yard


@pytest.mark.parametrize("kind", ["mig", "shared"])
def test_a_guarantee_takes_back_the_cards_that_were_partitioned_for_one_partition_and_keeps_them(
    kind,
):
    yard = shared_by(a=1, b=7)
    small = yard.submit(small_one(kind, queue="a"))
    assert yard.run(300).bound(small) == 1
    owed = yard.submit(pod(queue="b"))
    assert yard.run(100).bound(owed) == 1
    assert yard.run(86_400).evicted() == [small.name] and len(yard.asked()) == 2


def test_two_queues_that_cannot_pay_for_a_whole_node_do_not_take_it_from_each_other():
    yard = shared_by(a=4, b=4)
    yard.submit(small_one("mig", queue="a"))
    yard.run(300).submit(small_one("shared", queue="b"))
    assert yard.run(86_400).evicted() == []


def test_partitioned_cards_that_their_tenants_guarantees_cover_together_are_not_borrowed():
    yard = shared_by(2, a=4, b=4, c=8)
    yard.change_node("n1", taints=(Taint("dedicated"),))
    small = yard.submit(partitions(1, queue="a") + partitions(1, queue="b"))
    yard.run(300).submit(pod(queue="c"))
    assert yard.run(7200).evicted() == [] and yard.bound(small) == 2


def test_a_guarantee_pays_for_partitioned_cards_only_once():
    yard = shared_by(2, a=9, b=7)
    yard.submit([small_one(kind, queue="a") for kind in ("mig", "shared")])
    yard.run(300).submit(owed := pod(7, queue="b"))
    assert yard.run(7200).bound(owed) == 1 == len(yard.evicted())


@pytest.mark.parametrize(
    ("guarantee", "mixes", "running"), [(1, False, 0), (1, True, 3), (8, False, 3)]
)
def test_protected_partitions_count_against_the_cap_as_all_the_partitioned_cards(
    guarantee, mixes, running
):
    yard = shared_by(2, mixes, a=guarantee, b=16 - guarantee)
    small = yard.submit(partitions(3, queue="a", preemptible=False))
    assert yard.run(300).bound(small) == running
    yard.started(pods(16 - guarantee, queue="b"))


def test_a_protected_partition_does_not_settle_on_a_node_that_was_partitioned_for_others():
    yard = shared_by(a=1, b=7)
    yard.submit(partitions(1, queue="a"))
    yard.run(300).submit(protected := partitions(1, queue="a", preemptible=False))
    assert yard.run(300).bound(protected) == 0 and "block a guarantee" in yard.told(protected)


def test_a_repartition_that_fails_everywhere_empties_each_node_once_and_ever_more_slowly():
    yard = HardwareYard(opted_in(4), queues=[queue("a")])
    yard.managers = {f"n{number}": "failed" for number in range(4)}
    yard.started(pods(4, queue="a"))
    urgent = yard.submit(partitions(1, queue="a", priority=9))
    assert [len(yard.run(seconds).evicted()) for seconds in (500, 1200, 86_400)] == [1, 2, 4]
    assert "4 with no GPU partitions, where the last repartition failed" in yard.told(urgent)


def test_an_idle_node_that_keeps_failing_rests_ever_longer_until_a_repartition_works():
    yard = HardwareYard(opted_in())
    yard.managers["n0"] = "pending"
    small = yard.submit(partitions(1))
    assert len(yard.run(12 * 3600).asked()) == 4
    yard.managers.clear()
    assert yard.run(12 * 3600).bound(small) == 1 and not yard.node("n0").repartition.failures


def test_a_gang_that_must_share_a_rack_has_the_nodes_of_one_rack_repartitioned():
    machines = [
        gpu_node(f"n{it:02}", 1, opted_in=True, labels={"rack": f"r{it % 20}"}) for it in range(30)
    ]
    yard = HardwareYard(machines[:20], machines[29])
    keys, whole_partition = {"topology-required": "rack"}, {f"{MIG}7g.40gb": 1}
    train = yard.submit(keyed_gang(2, keys, gpus=0, other=whole_partition))
    assert yard.run(100).where(train) == ["n09", "n29"] and len(yard.asked()) == 2


def test_a_key_with_another_mig_strategy_is_passed_over():
    yard = HardwareYard(opted_in(sharing=Sharing("four", 4), labels={PLUGIN_CONFIG: "four"}))
    yard.apply(SetSharings([Sharing("a-single", mig_strategy="single"), Sharing("plain")]))
    yard.submit(pod())
    assert yard.wait(100).node("n0").labels[PLUGIN_CONFIG] == "plain"


def test_a_keys_mig_strategy_does_not_count_under_the_gpu_operator():
    yard = HardwareYard(opted_in(labels={PLUGIN_DEPLOYED: "true"}))
    yard.apply(SetSharings([Sharing("any", 4, mig_strategy="none")]))
    sliced = yard.submit(keyed({"gpu-kind": "shared"}))
    assert yard.wait(100).bound(sliced) == 1


def test_a_keys_mig_strategy_counts_where_the_gpu_operator_runs_no_device_plugin():
    yard = HardwareYard(opted_in(labels={PLUGIN_DEPLOYED: "false"}))
    yard.apply(SetSharings([Sharing("any", 4, mig_strategy="none")]))
    yard.submit(keyed({"gpu-kind": "shared"}))
    assert yard.wait(100).asked() == []


@pytest.mark.parametrize(
    ("layout", "key", "wanting"),
    [
        ("all-1g.5gb", Sharing("a", 4), pod),
        (None, Sharing("a", shares_mig=True), lambda: partitions(1)[0]),
    ],
)
def test_a_key_that_would_share_the_new_layouts_devices_is_replaced(layout, key, wanting):
    yard = HardwareYard(opted_in(layout=layout, labels={PLUGIN_CONFIG: "a"}))
    yard.apply(SetSharings([key, Sharing("off")]))
    yard.submit(wanting())
    assert yard.wait(100).node("n0").labels[PLUGIN_CONFIG] == "off"


@pytest.mark.parametrize(("strategy", "bound"), [("single", 1), ("mixed", 0)])
def test_mps_is_not_asked_of_a_device_plugin_with_the_mixed_strategy(strategy, bound):
    yard = HardwareYard(opted_in(strategy=strategy, labels={PLUGIN_DEPLOYED: "true"}))
    yard.apply(SetSharings([Sharing("mps", 4, is_mps=True, mig_strategy="none")]))
    shared = yard.submit(keyed({"gpu-kind": "shared"}))
    assert yard.wait(100).bound(shared) == len(yard.asked()) == bound


@pytest.mark.parametrize(("is_one_a_pod", "bound"), [(None, 0), (False, 1)])
def test_mps_gives_a_pod_two_only_where_its_key_allows_that(is_one_a_pod, bound):
    yard = HardwareYard(opted_in(strategy="single"))
    yard.apply(SetSharings([Sharing("mps", 4, is_mps=True, is_one_a_pod=is_one_a_pod)]))
    two = yard.submit(keyed({"gpu-kind": "shared"}, gpus=2))
    assert yard.wait(100).bound(two) == bound


def test_a_key_that_refuses_requests_for_two_is_not_given_one():
    yard = HardwareYard(opted_in())
    yard.apply(SetSharings([Sharing("four", 4, is_one_a_pod=True)]))
    two = yard.submit(keyed({"gpu-kind": "shared"}, gpus=2))
    assert yard.wait(100).asked() == []
    one = yard.submit(keyed({"gpu-kind": "shared"}))
    assert (yard.wait(100).bound(one), yard.bound(two)) == (1, 0)
    assert "one to a pod" in yard.told(two)


def test_a_record_that_does_not_suit_its_node_or_our_clock_runs_out_like_any_other():
    odd = RepartitionRecord(layout=Layout((("1g.5gb", "2g.10gb"),)), stage=Stage.ASKED, since=1e18)
    yard = HardwareYard(opted_in(strategy="single", repartition=odd))
    whole = yard.submit(pod())
    assert yard.run(700).bound(whole) == 1
