"""A service with two GPU models on offer."""

from collections import Counter

import pytest
from msgspec.structs import replace

from gpuyard.model.gpus import GPU_MODEL
from gpuyard.model.nodes import PRICE, ZONE
from tests.support.pools import PoolYard, group
from tests.support.serving import Deployed
from tests.support.yard import Yard, node, pods, queue

# Within the target, a replica sustains 90 requests a second on the one and 290 on the other.
RATES = {"SLOW": 100, "FAST": 300}
LOAD = 230


def owned(slow, fast, gpus=8, zones=("a", "a"), **given):
    def one(model, price, zone):
        priced = {PRICE: str(price * gpus)} if price else {}
        return node(model.lower(), gpus, labels={GPU_MODEL: model, ZONE: zone} | priced)

    return Yard(list(map(one, RATES, (slow, fast), zones)), **given)


def rented(slow, fast, gpus=1):
    groups = [
        group(model.lower(), price=price, gpus=gpus, labels={GPU_MODEL: model})
        for model, price in zip(RATES, (slow, fast), strict=True)
    ]
    yard = PoolYard(groups=groups, pool={"consolidate_after": 60})
    for cloud in yard.clouds.values():
        cloud.start = 30
    return yard


def deploy(yard, load=LOAD, rates=RATES, **given):
    return Deployed(yard, 0, load, rates, start=10, scale_down_delay=30, **given)


def models(chat):
    return dict(Counter(map(chat.yard.cache.node_table.gpu_model_under, chat.ready)))


@pytest.mark.parametrize("cluster", [owned, rented])
@pytest.mark.parametrize(("price", "cheapest"), [(0.8, "FAST"), (2, "FAST"), (5, "SLOW")])
def test_replicas_end_on_the_model_that_is_cheapest_for_a_request(cluster, price, cheapest):
    chat = deploy(cluster(1, price)).run(900)
    assert list(models(chat)) == [cheapest] and not chat.status.waiting
    changes = len(chat.changes)
    assert len(chat.run(300).changes) == changes
    if cluster is rented:
        assert list(chat.yard.sizes) == [cheapest.lower()]


def test_a_move_says_why_and_growth_after_it_goes_to_the_cheaper_model():
    chat = deploy(rented(1, 2), load=20).run(90)
    for chat.load in range(40, 481, 20):
        chat.run(15)
    chat.run(600)
    said = " ".join(each.why for each in chat.changes)
    assert "One replica is added to try FAST." in said
    assert "Replicas move to FAST, where a request costs" in said
    launched, chat.load = chat.yard.clouds["slow"].launched, 1000
    assert models(chat.run(120))["FAST"] >= 4 and chat.yard.clouds["slow"].launched == launched


def test_a_move_is_not_undone_by_free_gpus_on_the_dearer_node():
    chat = deploy(rented(8, 10, gpus=4), load=480).run(1200)
    assert chat.yard.sizes == {"fast": 1} and chat.yard.clouds["fast"].launched == 1


def test_one_node_that_is_enough_is_not_given_up_for_a_faster_and_dearer_one():
    chat = deploy(rented(8, 10, gpus=8), load=80).run(600)
    assert chat.yard.sizes == {"slow": 1} and not chat.yard.clouds["fast"].launched


def test_a_model_that_cannot_meet_the_target_is_left_however_cheap():
    chat = deploy(owned(0.1, 5), load=5, rates={"SLOW": 8, "FAST": 300}).run(900)
    assert models(chat) == {"FAST": 1}


def test_nothing_is_tried_where_nodes_have_no_price():
    chat = deploy(owned(None, None)).run(300)
    assert len(models(chat)) == 1 and not any("to try" in each.why for each in chat.changes)


def test_a_model_that_is_out_of_stock_holds_no_replica_back():
    yard = rented(1, 2)
    yard.clouds["fast"].stock = 0
    chat = deploy(yard).run(900)
    assert len(chat.ready) == models(chat)["SLOW"] >= 3 and not chat.status.waiting
    assert len(chat.pods) == len(chat.ready)


def test_nobody_is_preempted_for_a_cheaper_model():
    yard = owned(1, 2)
    on_fast = pods(8, queue="research", preemptible=True, on="fast")
    yard.submit(on_fast)
    assert list(models(deploy(yard).run(400))) == ["SLOW"] and yard.evictions == []


@pytest.mark.parametrize("bound", ["queue", "scaler", "index"])
def test_no_replica_is_added_past_a_limit_or_where_we_cannot_choose_which_goes(bound):
    yard = owned(1, 2, queues=[queue("nlp", limit=3 if bound == "queue" else 99)])
    most = 3 if bound == "scaler" else 40
    chat = deploy(yard, template={"queue": "nlp"}, max_replicas=most)
    chat.set_target(lets_us_choose=bound != "index")
    assert "FAST" not in models(chat.run(400)) and not any("try" in it.why for it in chat.changes)


def test_each_zone_keeps_a_replica_though_its_model_is_dearer():
    chat = deploy(owned(1, 6, zones=("a", "b")), load=900).run(400)
    chat.load = 400
    assert models(chat.run(400))["FAST"] == 1 and set(chat.zones) == {"a", "b"}


def test_a_new_price_moves_the_service():
    chat = deploy(owned(1, 5)).run(600)
    fast = chat.yard.status.nodes["fast"]
    chat.yard.add(replace(fast, labels={**fast.labels, PRICE: "8"}))
    assert list(models(chat.run(600))) == ["FAST"]


@pytest.mark.parametrize("factor", [0, 1e-300, 1e12])
def test_one_models_absurd_counters_stop_no_plan(factor):
    chat = deploy(owned(1, 2), max_replicas=8).run(60)

    def tamper(seen):
        on_fast = {each.uid for each in chat.ready if each.node == "fast"}
        readings = {
            uid: replace(it, finished=it.finished * factor) if uid in on_fast else it
            for uid, it in seen.readings.items()
        }
        return replace(seen, readings=readings)

    chat.tamper = tamper
    assert chat.run(200).ready and any("to try FAST" in each.why for each in chat.changes)


def test_a_lightly_loaded_service_moves_to_the_cheapest_by_the_hour():
    yard = owned(1, 5)
    busy = yard.submit(pods(8, on="slow"))
    chat = deploy(yard, load=3, min_replicas=2).run(60)
    assert models(chat) == {"FAST": 2}
    yard.delete(busy)
    assert models(chat.run(300)) == {"SLOW": 2}
