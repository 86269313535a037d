"""gpuyard on bursty and on lumpy traffic, from one replica and with default settings."""

import numpy as np
import pytest

from benchmarks.serving import Case, ours
from benchmarks.traffic import SMALL, bursts, service_of
from gpuyard.replay.model.traffic import Requests
from tests.replay.simulation.services.test_services import figures


@pytest.mark.parametrize("gaps", [(60, 240), (600, 1200)])
def test_short_bursts_are_met_for_about_what_the_best_fixed_size_costs(gaps):
    service = service_of(bursts(7, gaps))
    _, met, hours = ours(Case("", service))
    assert met >= 0.99 and hours <= 1.25 * figures(service, policy="fixed").gpu_hours


def test_a_first_overload_does_not_make_a_reachable_target_look_out_of_reach():
    rng = np.random.default_rng(3)
    times = np.repeat(np.arange(0, 1800, 3.0), 10)
    prompts = rng.lognormal(8.9, 0.9, len(times)).clip(500, 90_000).astype(np.int64)
    lumps = service_of(Requests(times, prompts, np.full(len(times), 300)), SMALL, 10.0, 0.1)
    assert figures(lumps).attainment_after_warm_up >= 0.99
