"""How many replicas a service gets, in a cluster that has capacity for all of them."""

import random
from collections import Counter
from itertools import pairwise

import msgspec
import pytest
from msgspec.structs import replace

from gpuyard.model.checkpoints import ServiceCheckpoint
from gpuyard.model.gpus import GPU_MODEL
from gpuyard.model.nodes import ZONE, Effect, Taint
from gpuyard.model.readings import GpuUse, Measure, Problem, Reading, Timing, Totals
from gpuyard.model.services import Role, Slo
from gpuyard.model.updates import (
    RestoreService,
)
from tests.support.seeds import for_seeds
from tests.support.serving import Deployed
from tests.support.yard import Yard, node, nodes


def large_cluster():
    return Yard(nodes(8))


def zoned(gpus=8):
    return Yard([node(zone, gpus=gpus, labels={ZONE: zone}) for zone in "abc"])


def with_readings(change):
    return lambda seen: replace(
        seen, readings={uid: change(it) for uid, it in seen.readings.items()}
    )


def test_size_follows_the_work_though_the_gpus_are_equally_busy_at_any_load():
    sizes = {}
    for load in 10, 500:
        chat = Deployed(large_cluster(), load=load)
        busy = GpuUse(tensor_activity=1.0)
        chat.tamper = lambda seen, busy=busy: replace(seen, gpus=dict.fromkeys(seen.readings, busy))
        sizes[load] = chat.run(900).replicas
    assert sizes[10] == 1 and 6 <= sizes[500] <= 8


def test_spike_is_met_in_one_step_within_two_rounds():
    chat = Deployed(large_cluster(), load=50).run(120)
    chat.load = 600
    assert 7 <= chat.run(10).replicas <= 12
    assert max(chat.run(480).sizes) == chat.sizes[0]
    assert chat.status.latencies[Measure.LATENCY] < 0.1
    assert "600 requests/s arrive" in chat.changes[0].why


def test_service_that_is_swamped_from_its_first_minute_grows_at_once():
    chat = Deployed(large_cluster(), load=400).run(10)
    assert 5 <= chat.replicas <= 8


def test_each_gpu_model_counts_at_its_own_capacity():
    fast = node("fast", gpus=2, labels={GPU_MODEL: "H100"})
    yard = Yard(fast, node("slow", gpus=1, labels={GPU_MODEL: "L4"}))
    chat = Deployed(yard, replicas=3, min_replicas=3, load=300, rates={"H100": 400, "L4": 100})
    yard.add(nodes(4, labels={GPU_MODEL: "L4"}))
    chat.run(60)
    chat.load = 1600
    chat.run(10)

    capacities = chat.status.capacities
    assert capacities["H100"] > 3 * capacities["L4"]
    (change,) = chat.changes
    # Two fast replicas bear under 800, and only slow GPUs are left for the rest.
    assert change.replicas >= 2 + 800 / 90
    assert chat.run(120).status.latencies[Measure.LATENCY] < 0.1


def test_replicas_that_take_minutes_count_as_coming_while_the_backlog_grows():
    chat = Deployed(large_cluster(), load=50, start=600).run(60)
    chat.load = 500
    ordered = chat.run(10).replicas
    assert chat.run(560).status.waiting > 200_000
    assert chat.replicas == ordered < 11 and len(chat.ready) == 1


def test_steady_rise_is_met_a_start_time_ahead():
    sizes = {}
    for start in 10, 300:
        chat = Deployed(large_cluster(), replicas=4, load=300, start=start).run(600)
        for _ in range(120):
            chat.load += 5
            chat.run(5)
        sizes[start] = chat.replicas
        assert chat.status.start_time == start
    assert sizes[300] >= sizes[10] + 2


def test_full_kv_cache_grows_a_service_whose_latency_is_still_good():
    chat = Deployed(large_cluster(), replicas=4, load=40)
    chat.tamper = with_readings(lambda reading: replace(reading, kv_cache=0.97))
    assert chat.run(30).sizes == [5]
    assert "KV cache is at 97%" in chat.changes[0].why


@pytest.mark.parametrize(("role", "grows"), [(Role.DECODE, True), (Role.PREFILL, False)])
def test_only_decode_answers_to_kv_pressure(role, grows):
    chat = Deployed(large_cluster(), replicas=4, load=40, role=role)
    chat.tamper = with_readings(lambda reading: replace(reading, kv_cache=0.83))
    assert (chat.run(30).replicas > 4) == grows


def test_callers_who_wait_for_each_answer_cannot_hide_a_standing_queue():
    chat = Deployed(large_cluster(), load=99)
    chat.tamper = with_readings(lambda reading: replace(reading, waiting=50, finished=0))
    assert chat.run(30).replicas > 1


def lose_all(seen):
    return replace(seen, readings={})


def lose_one(seen):
    return replace(seen, readings=dict(list(seen.readings.items())[1:]))


def reset_counters(seen):
    return with_readings(lambda it: replace(it, finished=1e6 - it.at))(seen)


def fail_a_query(seen):
    return replace(seen, problems=(Problem("PrometheusError", "It failed."),))


@pytest.mark.parametrize(
    ("tamper", "reason"),
    [
        (lose_all, "NoMetrics"),
        (lose_one, "NoMetrics"),
        (reset_counters, "CounterReset"),
        (fail_a_query, "PrometheusError"),
        (with_readings(lambda it: replace(it, finished=None)), "MetricMissing"),
        (with_readings(lambda it: replace(it, timings={})), "MetricMissing"),
        (with_readings(lambda it: replace(it, at=60.0)), "NoMetrics"),
    ],
)
def test_what_is_unknown_never_shrinks_a_service(tamper, reason):
    chat = Deployed(large_cluster(), replicas=6, load=450).run(55)
    before, chat.tamper, chat.load = chat.replicas, tamper, 1
    assert chat.run(900).replicas >= before
    assert chat.status.unknown.reason == reason

    chat.tamper = lambda seen: seen
    assert chat.run(55).replicas >= before
    assert chat.run(300).replicas == 1 and chat.status.unknown is None


def test_service_that_is_no_longer_read_keeps_its_size():
    chat = Deployed(large_cluster(), replicas=6, load=1).run(55)
    chat.yard.now += 3600
    chat.set_target()
    assert chat.yard.settle().scalings == [] and chat.status.unknown.reason == "NoMetrics"


def test_samples_that_linger_from_a_deleted_pod_do_not_count():
    chat = Deployed(large_cluster(), load=20)

    def with_a_ghost(seen):
        ghost = replace(next(iter(seen.readings.values())), waiting=100 * seen.at, kv_cache=1.0)
        return replace(seen, readings={**seen.readings, "deleted": ghost})

    chat.tamper = with_a_ghost
    assert chat.run(120).changes == []


def test_shrinking_waits_and_takes_the_idlest_with_zones_kept_even():
    chat = Deployed(zoned(), replicas=9, load=700).run(60)
    assert chat.replicas == 9
    by_zone = {zone: [each for each in chat.ready if each.node == zone] for zone in "abc"}
    busiest = [*by_zone["a"], by_zone["b"][1], by_zone["c"][2]]
    for each in busiest:
        chat.servers[each.uid].gauges["running"] = 9 if each is by_zone["a"][2] else 5
    chat.load = 200
    assert chat.run(55).changes == []

    while not chat.changes:
        chat.run(5)
    assert chat.zones == ["a", "b", "c"]
    assert {each.uid for each in chat.pods} == {each.uid for each in busiest[2:]}
    assert chat.yard.queue_status("namespace/team").used["gpu"] == 9000  # Until they are gone.
    assert chat.yard.status.free_gpu == (24 - 9) * 1000


def test_short_lull_does_not_shrink_a_service_that_is_slow_to_start():
    chat = Deployed(large_cluster(), replicas=6, load=450, start=300).run(300)
    before, chat.load = chat.replicas, 10
    assert chat.run(240).replicas == before
    assert chat.run(120).replicas == 1


def test_shrinking_to_a_load_never_seen_goes_by_small_steps():
    chat = Deployed(large_cluster(), replicas=20, load=100).run(1800)
    sizes = [20, *chat.sizes]
    assert all(after >= 0.75 * before - 1 for before, after in pairwise(sizes))
    assert chat.replicas == 2


def test_target_that_takes_its_highest_index_is_sized_by_what_would_stay():
    yard = Yard(node("slow", gpus=2, labels={GPU_MODEL: "L4"}))
    chat = Deployed(yard, replicas=2, load=100, rates={"H100": 1000, "L4": 100}, min_replicas=1)
    yard.add(node("fast", gpus=1, labels={GPU_MODEL: "H100"}))
    chat.set_target(replicas=3, lets_us_choose=False)
    chat.load = 500
    assert chat.run(900).replicas == 3 and not any(each.leaving for each in chat.changes)


def test_another_autoscaler_of_the_target_is_named_and_not_fought():
    chat = Deployed(large_cluster(), load=500)
    chat.set_target(conflicting_scaler="HorizontalPodAutoscaler chat")
    assert chat.run(60).changes == [] and chat.status.desired > 5
    assert chat.status.unable.message.startswith("HorizontalPodAutoscaler chat also scales")

    chat.set_target(conflicting_scaler=None)
    assert chat.run(5).replicas > 5


def test_replicas_spread_over_zones_and_those_of_a_lost_zone_are_replaced():
    chat = Deployed(zoned(), replicas=6, load=450).run(50)
    assert chat.zones == list("aabbcc")

    down = Taint("node.kubernetes.io/unreachable", effect=Effect.NO_EXECUTE)
    chat.yard.add(node("c", labels={ZONE: "c"}, taints=(down,)))
    chat.yard.change([each for each in chat.pods if each.node == "c"], ready_since=None)
    assert chat.run(5).replicas >= 8
    zones = chat.run(70).zones
    assert len(zones) >= 6 and abs(zones.count("a") - zones.count("b")) <= 1 and "c" not in zones


def test_replicas_that_never_start_are_reported_and_not_ordered_again():
    chat = Deployed(large_cluster(), load=50).run(30)
    chat.start, chat.load = 1e9, 300
    ordered = chat.run(30).replicas
    assert chat.run(900).replicas == ordered
    assert chat.status.held_back.reason == "NotStarting"


def test_idle_service_goes_to_zero_and_wakes_on_its_query():
    chat = Deployed(large_cluster(), load=5, min_replicas=0, can_wake=True)
    chat.wake = 5
    chat.run(60)
    chat.load = chat.wake = 0
    assert chat.run(880).replicas == 1
    assert chat.run(60).replicas == 0
    assert chat.run(600).replicas == 0 and chat.status.unknown is None

    chat.wake = 1
    assert chat.run(5).sizes == [0, 1] and chat.changes[-1].why == "Its wake signal is 1."


def test_zero_is_refused_without_a_wake_signal():
    chat = Deployed(large_cluster(), min_replicas=0).run(1800)
    assert chat.replicas == 1 and chat.status.unable.reason == "ZeroRefused"


def test_service_at_zero_wakes_when_its_wake_signal_is_lost():
    chat = Deployed(large_cluster(), min_replicas=0, can_wake=True, zero_after=60)
    chat.wake = 0
    assert chat.run(120).replicas == 0
    chat.wake = None
    assert chat.run(30).replicas == 0
    assert chat.run(900).sizes == [0, 1]


def test_new_revision_is_measured_anew_and_nothing_shrinks_while_it_rolls_out():
    chat = Deployed(large_cluster(), replicas=4, load=280, rates={"1": 100, "2": 400}).run(120)
    old, before = chat.pods, chat.status.capacities[""]
    chat.set_target(is_rolling=True)
    for each in old:
        chat.create(revision="2")
        chat.run(65).yard.delete(each)
    assert chat.run(300).replicas >= 4 and all(size >= 4 for size in chat.sizes)

    chat.set_target(is_rolling=False)
    assert chat.run(600).replicas == 1 and chat.status.capacities[""] > 3 * before


@pytest.mark.parametrize("load", [2, 300])
def test_target_that_no_count_can_meet_is_reported_and_not_chased(load):
    chat = Deployed(large_cluster(), replicas=4, load=load, slo=Slo({Measure.LATENCY: 0.005})).run(
        1200
    )
    assert max([4, *chat.sizes]) <= 14 and chat.replicas <= 1 + load / 30
    assert chat.status.unreachable.reason == "TargetUnreachable"


def test_tight_target_that_can_be_met_is():
    chat = Deployed(large_cluster(), replicas=4, load=300, slo=Slo({Measure.LATENCY: 0.015})).run(
        1200
    )
    assert chat.status.unreachable is None and chat.status.latencies[Measure.LATENCY] <= 0.015


def test_bounds_hold_and_the_status_names_the_upper_one():
    chat = Deployed(large_cluster(), load=900, min_replicas=2, max_replicas=4).run(120)
    assert chat.sizes == [2, 4] and chat.status.held_back.reason == "MaxReplicas"


def test_what_was_learned_outlives_the_process():
    first = Deployed(large_cluster(), load=300, start=200).run(900)
    stored = msgspec.json.encode(first.service.checkpoint())

    second = Deployed(large_cluster(), replicas=first.replicas, load=20, start=200)
    second.yard.apply(
        RestoreService(second.service.key, msgspec.json.decode(stored, type=ServiceCheckpoint))
    )
    assert second.run(15).status.capacities[""] == pytest.approx(first.status.capacities[""], 0.01)

    stricter = Deployed(large_cluster(), slo=Slo({Measure.LATENCY: 0.05}))
    stricter.yard.apply(
        RestoreService(stricter.service.key, msgspec.json.decode(stored, type=ServiceCheckpoint))
    )
    assert not stricter.service.checkpoint().curves


def test_gateway_queries_alone_size_a_server_that_cannot_be_read():
    chat = Deployed(large_cluster(), load=500)

    def as_a_gateway_sees_it(seen):
        each = chat.load / len(seen.readings)
        latency = 1 / (100 - each) if each < 99 else 5.0
        return replace(seen, readings=None, totals=Totals(chat.load, None, latency))

    chat.tamper = as_a_gateway_sees_it
    assert 6 <= chat.run(1200).replicas <= 9
    chat.load = 50
    assert chat.run(300).replicas == 1


def test_tensor_activity_alone_sizes_a_server_that_cannot_be_read():
    chat = Deployed(large_cluster(), replicas=2, most_tensor_activity=0.5)

    def as_dcgm_sees_it(seen):
        use = GpuUse(min(chat.load / len(seen.readings), 1))
        return replace(seen, readings=None, gpus=dict.fromkeys(seen.readings, use))

    chat.tamper, chat.load = as_dcgm_sees_it, 1.8
    assert chat.run(120).sizes == [4]
    chat.load = 0.9
    assert chat.run(120).sizes == [4, 2]


def test_replicas_that_all_stop_being_ready_are_all_replaced():
    chat = Deployed(large_cluster(), replicas=4, load=300).run(50)
    chat.yard.change(chat.ready, ready_since=None)
    assert chat.run(10).replicas == 8


@pytest.mark.parametrize("growth", [0, 200])
def test_queue_at_the_gateway_stops_shrinking_and_its_growth_is_arriving_work(growth):
    chat = Deployed(large_cluster(), replicas=4, load=280)
    chat.tamper = lambda seen: replace(seen, totals=Totals(waiting=500 + growth * seen.at))
    assert chat.run(50).replicas >= 4 + growth / 100
    chat.load = 10
    assert chat.run(600).replicas >= 4


def test_latency_that_only_a_query_shows_is_not_shrunk_into():
    chat = Deployed(large_cluster(), replicas=4, most_tensor_activity=0.6)
    use, slow = GpuUse(0.2), Totals(latency=5.0)
    chat.tamper = lambda it: replace(
        it, readings=None, gpus=dict.fromkeys(it.readings, use), totals=slow
    )
    assert 4 <= chat.run(900).replicas <= 8 and chat.status.unreachable


@pytest.mark.parametrize(
    "gauges", [{"waiting": 3, "running": 4}, {"waiting": 1, "running": 8}, {"kv_cache": 0.9}]
)
def test_servers_that_hang_are_not_chased(gauges):
    chat = Deployed(large_cluster(), replicas=2, start=5)
    chat.tamper = with_readings(lambda reading: replace(reading, **gauges))
    assert 2 < chat.run(900).replicas <= 16
    assert "has not helped" in chat.status.unreachable.message


def test_one_swamped_replica_among_idle_ones_is_not_blamed_on_the_target():
    chat = Deployed(large_cluster(), replicas=2, start=5)

    def all_go_to_the_first(seen):
        uid, timings = (
            next(iter(seen.readings)),
            {Measure.LATENCY: Timing(9 * seen.at, 27 * seen.at)},
        )
        swamped = replace(seen.readings[uid], waiting=40, finished=9 * seen.at, timings=timings)
        return replace(seen, readings={**seen.readings, uid: swamped})

    chat.tamper = all_go_to_the_first
    assert chat.run(900).replicas <= 16 and "idle replica" not in str(chat.status.unreachable)


def test_a_smoke_test_within_the_target_adds_no_replica():
    chat = Deployed(large_cluster(), rates=15).run(30)
    chat.load = 0.2
    chat.run(5).load = 0
    assert chat.run(120).changes == []


def test_requests_that_run_while_no_counter_moves_are_reported_and_not_shrunk_under():
    chat = Deployed(large_cluster(), replicas=4)
    chat.tamper = with_readings(lambda reading: replace(reading, running=5))
    assert chat.run(600).changes == [] and chat.status.unknown.reason == "NoFlow"


@for_seeds(30)
def test_no_figure_that_a_server_may_show_makes_the_plan_fail(seed):
    rng, totals = random.Random(seed), Counter()

    def any_figure():
        return rng.choice([0, 0, 1e-9, 1e-3, 1, 7, 1e6, 1e17])

    def growing(*key):
        totals[key] += any_figure()
        return totals[key]

    def garbled(seen):
        def reading(uid):
            within = tuple(growing(uid, bound) for bound in "ab")
            timing = Timing(growing(uid, "count"), growing(uid, "sum"), (0.05, 0.5), within)
            flows = {it: growing(uid, it) for it in ("finished", "prompt_tokens", "output_tokens")}
            gauges = {"waiting": any_figure(), "running": any_figure(), "kv_cache": rng.random()}
            return Reading(at=seen.at, timings={Measure.LATENCY: timing}, **flows, **gauges)

        return replace(seen, readings={uid: reading(uid) for uid in seen.readings})

    chat = Deployed(large_cluster(), start=5, max_replicas=3)
    chat.tamper = garbled
    assert 1 <= chat.run(200).status.desired <= 3
