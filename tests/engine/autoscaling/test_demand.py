"""Bursts, and rises that come each day or week."""

import math
import random

import msgspec
import pytest

from gpuyard.engine.autoscaling.checkpoint import restore_recommender, save_recommender
from gpuyard.engine.autoscaling.demand import Demand, Round
from gpuyard.engine.autoscaling.headroom import Headroom
from gpuyard.engine.autoscaling.recommender import Recommender
from gpuyard.engine.autoscaling.seasonality import Seasonality
from gpuyard.model.checkpoints import BurstCheckpoint, ServiceCheckpoint, WeekCheckpoint
from gpuyard.model.readings import Measure
from gpuyard.model.services import Slo
from gpuyard.model.updates import RestoreService
from tests.support.pools import PoolYard, group
from tests.support.seeds import for_seeds
from tests.support.serving import Deployed
from tests.support.yard import Yard, nodes

HOUR, DAY = 3600, 86_400


def burst(chat, load, seconds=20, then=120):
    """Return the most requests that waited."""
    before, chat.load = chat.load, load
    waited = chat.run(seconds).status.waiting
    chat.load = before
    chat.run(then)
    return waited


def stored(checkpoint):
    """Return it as it comes back from the API server."""
    status = msgspec.json.decode(msgspec.json.encode(checkpoint))
    return msgspec.convert(status, ServiceCheckpoint)


def test_burst_that_is_shorter_than_a_start_is_met_the_second_time():
    chat = Deployed(Yard(nodes(2)), load=10).run(60)
    assert burst(chat, 350, then=900) > 1000
    assert burst(chat, 350) == 0 and chat.replicas <= 6
    assert "Peaks may reach" in chat.status.why


def test_bursts_that_are_provided_for_are_not_chased_and_those_that_end_are_not_waited_for():
    chat = Deployed(Yard(nodes(2)), load=10).run(60)
    for _ in range(4):
        burst(chat, 350)
    size, changes = chat.replicas, len(chat.changes)
    for load in 200, 350, 280:
        burst(chat, load)
    assert all(each <= size for each in chat.sizes[changes:])

    chat.yard.now += 1800
    assert chat.run(300).replicas == 1


def test_bursts_outlive_the_process():
    first = Deployed(Yard(nodes(2)), load=10).run(60)
    burst(first, 350)
    second = Deployed(Yard(nodes(2)), replicas=first.replicas, load=10)
    second.yard.apply(RestoreService(second.service.key, stored(first.service.checkpoint())))
    assert burst(second.run(400), 350) == 0


def test_service_that_is_outrun_again_and_again_says_so_and_one_surprise_does_not():
    chat = Deployed(Yard(nodes(4)), load=10).run(60)
    burst(chat, 200)
    assert chat.status.unreachable is None
    burst(chat, 900)
    assert chat.status.unreachable.reason == "TargetMissed"
    assert "faster than replicas start, which takes 60 s" in chat.status.unreachable.message


def test_requests_that_were_held_for_the_first_replica_are_not_taken_for_a_rate():
    chat = Deployed(Yard(nodes(4)), replicas=0, load=50)
    chat.wake = 50
    while not chat.ready:
        chat.run(5)
    chat.run(5).servers[chat.ready[0].uid].waiting = 3000
    assert max(chat.run(120).sizes) <= 2


def office(at, opens=9, days=range(7)):
    return 400.0 if at // DAY % 7 in days and opens <= at % DAY / HOUR < 17 else 20.0


def expectations(load_at, days, lead=600):
    """Return the rise that is expected at each five minutes."""
    seasonality, found = Seasonality(), {}
    for at in range(0, days * DAY, 300):
        seasonality.add(at, load_at(at), lead)
        found[at] = seasonality.expected
    return found


def test_daily_rise_is_expected_a_lead_ahead_from_the_second_day_and_at_no_other_time():
    found = expectations(office, 2)
    assert all(found[DAY + 9 * HOUR + it] == 400 for it in (-900, -600, 0, 300))
    assert all(DAY + 8.5 * HOUR < at < DAY + 9.5 * HOUR for at, rise in found.items() if rise)


def test_monday_is_expected_after_a_quiet_weekend_and_so_is_a_weekly_rise():
    monday = 7 * DAY + 9 * HOUR - 600
    assert expectations(lambda at: office(at, days=range(5)), 8)[monday] == 400
    assert expectations(lambda at: office(at, days=[0]), 8)[monday] == 400


@for_seeds(5)
def test_rises_at_random_times_soon_stop_being_expected(seed):
    dice = random.Random(seed)
    hours = [dice.choice([100, 100, 100, 300]) for _ in range(4 * 24)]
    found = expectations(lambda at: hours[at // HOUR], 4)
    assert sum(bool(rise) for at, rise in found.items() if at > 3 * DAY) < 12


@for_seeds(5)
def test_noise_does_not_cost_a_real_rise_its_trust(seed):
    dice = random.Random(seed)
    found = expectations(lambda at: office(at) * math.exp(dice.gauss(0, 0.1)), 3)
    assert min(found[day * DAY + 9 * HOUR - 600] for day in (1, 2)) > 300


def after_a_day(chat, opens_in, night=20.0):
    """Restore a day on which the load rose to 400 at the time that is `opens_in` from now."""
    recommender, now = Recommender(chat.scaler), chat.yard.now
    restore_recommender(recommender, chat.service.checkpoint(), now)
    recommender.demand.seasonality = Seasonality()
    for ago in range(DAY + HOUR, 0, -300):
        is_open = 0 <= DAY - ago - opens_in < 8 * HOUR
        recommender.demand.add(Round(now - ago, 300, 400.0 if is_open else night, 1, 0), 70, 70)
    checkpoint = msgspec.structs.replace(stored(save_recommender(recommender)), bursts=None)
    chat.yard.apply(RestoreService(chat.service.key, checkpoint))
    return chat


def test_slow_replicas_are_ready_for_a_rise_that_an_earlier_process_saw():
    chat = after_a_day(Deployed(Yard(nodes(2)), load=60, start=600).run(60), 1200, night=60)
    chat.run(1200)
    assert "at this time yesterday" in chat.changes[0].why
    assert burst(chat, 400, 60, then=0) == 0


def test_new_nodes_are_in_time_too():
    yard = PoolYard(nodes(1, gpus=1), groups=[group("big", gpus=8)])
    chat = after_a_day(Deployed(yard, load=60, start=600).run(60), 1500, night=60)
    assert burst(chat.run(1500), 400, 60, then=0) == 0


def test_wrong_forecast_never_holds_a_service_below_its_present_need():
    chat = after_a_day(Deployed(Yard(nodes(2)), load=60).run(60), 300, night=60).run(120)
    chat.load = 1000
    assert chat.run(10).replicas >= 11


def test_service_at_zero_wakes_before_its_morning():
    chat = Deployed(Yard(nodes(2)), min_replicas=0, can_wake=True, zero_after=30)
    chat.wake = 0
    assert chat.run(120).replicas == 0
    assert after_a_day(chat, 900, night=0.0).run(60).replicas == 0
    assert chat.run(800).ready and chat.changes[-1].why == "Its load rose at this time yesterday."


def test_daily_pattern_outlives_a_change_of_target():
    chat = after_a_day(Deployed(Yard(nodes(2)), load=60).run(60), 900, night=60)
    before = chat.service.checkpoint().week
    chat.scaler = msgspec.structs.replace(chat.scaler, slo=Slo({Measure.LATENCY: 0.2}))
    chat.set_target()
    assert chat.service.checkpoint().week == before and not chat.service.checkpoint().curves


@pytest.mark.parametrize(
    "edited",
    [
        {"week": WeekCheckpoint(10**15, 5.0, b"\xff" * 100)},
        {"week": WeekCheckpoint(-5, 5.0, b"", [1e308] * 9)},
        {"week": WeekCheckpoint(0, 1e300, b"\xff" * 100_000)},
        {"week": WeekCheckpoint(0, 5.0, b"\x00\x01\xff" * 100_000)},
        {"bursts": BurstCheckpoint(-1.0, 1e300, 1e300)},
    ],
)
def test_edited_checkpoint_does_no_harm(edited):
    chat = Deployed(Yard(nodes(2)), load=50)
    learned = msgspec.structs.replace(chat.service.checkpoint(), **edited)
    chat.yard.apply(RestoreService(chat.service.key, learned))
    assert chat.run(30).replicas == 1 and len(chat.service.checkpoint().week.peaks) < 2100


def test_a_stated_delay_is_how_long_capacity_stays_after_a_burst():
    chat = Deployed(Yard(nodes(2)), load=10, start=10, scale_down_delay=200).run(60)
    burst(chat, 350, then=150)
    assert chat.replicas >= 4 and chat.run(200).replicas == 1


def test_a_stated_delay_also_ends_the_wait_that_an_earlier_process_began():
    first = Deployed(Yard(nodes(2)), load=10).run(60)
    burst(first, 350)
    second = Deployed(Yard(nodes(2)), replicas=first.replicas, load=10, scale_down_delay=30)
    second.yard.apply(RestoreService(second.service.key, stored(first.service.checkpoint())))
    assert second.run(200).replicas == 1


@pytest.mark.parametrize("load", [0, 5, 60])
def test_counter_that_leaps_and_falls_back_leaves_no_burst_and_no_rise(load):
    def leap(seen):
        readings = {
            uid: msgspec.structs.replace(it, finished=1e7) for uid, it in seen.readings.items()
        }
        return msgspec.structs.replace(seen, readings=readings)

    chat = Deployed(Yard(nodes(2)), load=load).run(60)
    chat.tamper, as_it_is = leap, chat.tamper
    chat.run(5).tamper = as_it_is
    learned = chat.run(60).service.checkpoint()
    assert learned.bursts is None and (learned.week.highest if learned.week else 0) <= 1.1 * load


def test_one_surprise_counts_once_though_metrics_are_read_only_each_minute():
    headroom = Headroom(0.01)
    for missed in 0, 50, 50, 50:
        headroom.add(60.1, 100, missed, 1, could_help=False)
    assert not headroom.keeps_missing
    for missed in 0, 50:
        headroom.add(60.1, 100, missed, 1, could_help=False)
    assert headroom.keeps_missing


def test_a_slow_start_gets_a_margin_that_days_of_steady_load_take_away():
    margins = {}
    for horizon in 70, 610:
        demand = Demand(0.01)
        for at in range(0, 3 * DAY + 1, 300):
            demand.add(Round(at, 300, 1000.0, 1, 0), horizon, horizon)
            margins[horizon, at] = demand.peak / 1000 - 1
    assert margins[70, HOUR] < 0.02 and margins[610, HOUR] > 0.2 and margins[610, 3 * DAY] < 0.07


def test_capacity_that_one_overload_showed_is_not_forgotten_in_the_lull_after_it():
    chat = Deployed(Yard(nodes(4)), load=2, start=300).run(60)
    burst(chat, 350, then=400)
    size = chat.replicas
    for _ in range(4):
        chat.yard.now += 1500
        chat.run(35)
    assert 4 <= size <= 8 and max(chat.sizes) == size


@pytest.mark.parametrize(("rounds_apart", "is_added"), [(5, True), (20, False)])
def test_scattered_misses_add_a_margin_within_minutes_if_they_overspend(rounds_apart, is_added):
    headroom = Headroom(0.01)
    for number in range(120):
        headroom.add(5, 20, float(number % rounds_apart == 0), 1, could_help=True)
    assert (headroom.for_scattered_misses > 0.1) == is_added and headroom.share < 0.09


@for_seeds(3)
def test_noisy_load_that_falls_for_good_gets_a_margin_at_its_new_level(seed):
    dice, demand = random.Random(seed), Demand(0.01)
    for at in range(0, 4 * HOUR, 30):
        level = 400 if at < 3 * HOUR else 100
        demand.add(Round(at, 30, level * math.exp(dice.gauss(0, 0.15)), 0.01, 0), 610, 610)
    assert 120 < demand.burst < 280
