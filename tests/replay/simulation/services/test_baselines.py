"""The `keda` and `fixed` baselines, and their tuning in hindsight."""

import numpy as np
import pytest
from msgspec.structs import replace

from gpuyard.model.services import Scaler
from gpuyard.replay.model.baselines import SCALE_DOWN, FixedSettings, KedaSettings, ScalingRule
from gpuyard.replay.simulation.services.keda import Keda
from tests.replay.simulation.services.test_services import CHAT, figures, rates, run, service


def sizes(rate_at, seconds, replicas=1, least=1, **settings):
    """Return the replicas at each scrape, with a threshold of 10 requests a second."""
    scaler = Scaler(namespace="", name="", slo=CHAT, min_replicas=least, max_replicas=100)
    keda, arrived, found = Keda(KedaSettings(**settings), 10, scaler), 0, {}
    for now in range(0, seconds + 1, 5):
        arrived += 5 * rate_at(now)
        found[now] = replicas = keda.replicas(now, replicas, arrived, rate_at(now))
    return found


def test_keda_grows_by_four_pods_or_a_doubling_at_each_sync():
    found = sizes(lambda now: 400, 80, window=15)
    assert [found[now] for now in (5, 20, 35, 50, 65)] == [5, 10, 20, 40, 40]


def test_kedas_rate_rises_only_as_its_window_fills():
    found = sizes(lambda now: 40, 120, window=120)
    assert [found[now] for now in (5, 35, 65, 95)] == [1, 2, 3, 4]


@pytest.mark.parametrize(("rate", "expected"), [(109, 10), (112, 12), (91, 10)])
def test_keda_holds_within_the_hpas_tolerance(rate, expected):
    assert sizes(lambda now: rate, 900, replicas=10)[900] == expected


def test_keda_shrinks_after_its_window_and_within_its_rate_limit():
    slowly = ScalingRule(stabilization_window=300, pods=2, period=60)
    found = sizes(lambda now: 10, 600, replicas=10, scale_down=slowly)
    assert [found[now] for now in (295, 305, 360, 365, 600)] == [10, 8, 8, 6, 1]


@pytest.mark.parametrize("metric", ["requestRate", "inFlight"])
def test_keda_sees_a_burst_only_as_its_mean_over_the_window(metric):
    def burst(now):
        return 220 if 120 < now <= 135 else 0

    wide, narrow = (max(sizes(burst, 300, metric=metric, window=it).values()) for it in (120, 15))
    assert wide == 3 and narrow >= 5


def test_keda_goes_to_zero_after_its_cooldown_and_wakes_at_a_poll():
    found = sizes(lambda now: int(now > 1000), 1100, least=0)
    assert (found[895], found[900], found[1015], found[1020]) == (1, 0, 0, 1)


def test_keda_raises_a_target_that_is_at_zero_to_its_minimum():
    assert set(sizes(lambda now: 5, 60, replicas=0, least=2).values()) == {2}


WAVE = rates((0, 20), (900, 20), (1200, 100), (1500, 20), (2100, 20), output=20)


def test_fixed_is_the_fewest_replicas_that_meet_the_target():
    record = run(service(WAVE), policy="fixed").services[0]
    assert record.changes == 1 and figures(service(WAVE), policy="fixed").attainment > 0.99
    fewer = FixedSettings(record.settings.replicas - 1)
    assert figures(service(WAVE, fixed=fewer), policy="fixed").attainment < 0.99


def test_tuned_keda_meets_the_target_for_less_than_its_defaults_and_a_higher_threshold_fails():
    settings = run(service(WAVE), policy="keda").services[0].settings
    tuned, usual, higher = (
        figures(service(WAVE, keda=each), policy="keda")
        for each in (
            settings,
            KedaSettings(threshold=0.8 * settings.threshold, scale_down=SCALE_DOWN),
            replace(settings, threshold=1.15 * settings.threshold),
        )
    )
    assert tuned.attainment_after_warm_up >= 0.99 > higher.attainment_after_warm_up
    assert tuned.gpu_hours < usual.gpu_hours and "requests/s over" in tuned.settings


@pytest.mark.parametrize("policy", ["gpuyard", "hpa", "keda"])
def test_no_first_size_comes_from_later_traffic(policy):
    heavy = service(rates((0, 200), (120, 200)), keda=KedaSettings())
    runs = run(heavy, policy=policy).services[0].runs
    assert sum(each.start <= 0 for each in runs) == 1


def test_a_request_counts_in_the_tick_of_its_arrival_and_the_warm_up_is_left_out():
    late = service(rates((0, 100), (900, 100)), fixed=FixedSettings(4))
    record = run(late, policy="fixed").services[0]
    missed = record.requests_by_tick - record.met_by_tick
    assert missed.min() == 0 and np.flatnonzero(missed).max() < 300 / 5
    found = figures(late, policy="fixed")
    assert found.attainment < 0.95 and found.attainment_after_warm_up == 1
