"""Services in a replay: the model server, the HPA and the scenario's fields."""

import csv
import json

import numpy as np
import pytest
from msgspec.structs import replace

from gpuyard.errors import InputError
from gpuyard.model.readings import Measure
from gpuyard.model.services import Role, Scaler, Slo
from gpuyard.replay.inputs.scenario import load_scenario
from gpuyard.replay.inputs.traffic_files import read_rates, read_requests
from gpuyard.replay.model.runs import Outcome
from gpuyard.replay.model.trace import Job, Scenario, ServiceTrace, machine, requirements_of
from gpuyard.replay.model.traffic import Rates, Requests
from gpuyard.replay.results.service_figures import figures_of
from gpuyard.replay.simulation.services.backend import Backend
from gpuyard.replay.simulation.services.hpa import Hpa
from gpuyard.replay.simulation.services.load_test import load_test
from gpuyard.replay.simulation.simulator import replay
from gpuyard.simulation.profiles import shipped
from tests.support.command import gpuyard
from tests.support.runs import AT_ONCE

CHAT = Slo({Measure.TTFT: 0.5, Measure.ITL: 0.05})


def rates(*points, prompt=1000, output=200):
    return Rates(*np.array(points, float).T, prompt, output)


def service(traffic, profile="llama-3.1-8b-h200", slo=CHAT, name="chat", scaler=None, **fields):
    stated = Scaler(namespace="default", name=name, slo=slo, max_replicas=40, **(scaler or {}))
    cost = shipped()[profile]
    requirements = requirements_of(cost.gpus * 1000)
    return ServiceTrace(
        scaler=stated, traffic=traffic, profile=cost, requirements=requirements, **fields
    )


def run(*services, policy="gpuyard", jobs=(), machines=None, **fields):
    machines = machines or [machine(f"n{number}", 8) for number in range(8)]
    return replay(
        Scenario(nodes=machines, jobs=list(jobs), services=list(services), **fields), policy
    )


def figures(one, **given):
    return figures_of(run(one, **given).services[0])


def timed(profile, prompt, output, together=1):
    """Return the mean TTFT and ITL of requests that arrive at once on an idle replica."""
    backend = Backend(service(None, profile), 0)
    slot = backend.open(None)
    backend.run((np.zeros(together), np.full(together, prompt), np.full(together, output)), 1e6)
    timings = backend.read(slot).timings
    return [timings[it].total / max(timings[it].count, 1) for it in (Measure.TTFT, Measure.ITL)]


@pytest.mark.parametrize(
    ("profile", "milliseconds"),
    [
        ("llama-3.1-8b-h200", {100: 20, 1117: 38, 4168: 87, 16_372: 375}),
        ("llama-2-70b-4xh100", {512: 60, 2048: 201, 8192: 954}),
        ("llama-2-70b-4xa100", {512: 127, 2048: 403, 8192: 2278}),
        ("llama-3.3-70b-2xh100", {5000: 410}),
    ],
)
def test_prefill_is_within_a_tenth_of_published_times(profile, milliseconds):
    for tokens, published in milliseconds.items():
        assert 1000 * timed(profile, tokens, 1)[0] == pytest.approx(published, rel=0.11)


@pytest.mark.parametrize(
    ("profile", "milliseconds"),
    [
        ("llama-3.1-8b-h200", {270: 19}),
        ("llama-2-70b-4xh100", {1: 29.7, 16: 32.8, 32: 36.9, 64: 52.4}),
        ("llama-2-70b-4xa100", {1: 45.0, 16: 48.5, 32: 52.3, 64: 72.9}),
    ],
)
def test_decode_is_within_a_tenth_of_published_times(profile, milliseconds):
    for batch, published in milliseconds.items():
        assert 1000 * timed(profile, 10, 500, batch)[1] == pytest.approx(published, rel=0.1)


def test_saturated_replica_is_bound_by_its_kv_cache_as_the_published_one_is():
    backend = Backend(service(None, "llama-3.3-70b-2xh100", timeout=1e6), 0)
    slot = backend.open(None)
    backend.run((np.zeros(3000), np.full(3000, 5000), np.full(3000, 500)), 1000)
    reading = backend.read(slot)
    assert reading.running == 85 and reading.kv_cache > 0.99
    assert reading.output_tokens / 1000 == pytest.approx(921, rel=0.05)


def test_fixed_latency_model_waits_as_queueing_theory_says():
    backend = Backend(service(None, "triton-50ms"), 0)
    slot = backend.open(None)
    backend.run(rates((0, 14), (20_000, 14)).stream()(20_000), 20_100)
    waits = backend.read(slot).timings[Measure.QUEUE]
    assert waits.total / waits.count == pytest.approx(0.7 * 0.05 / (2 * 0.3), rel=0.05)


def test_every_request_is_answered_or_dropped_and_dropped_ones_miss():
    swamped = service(rates((0, 200), (300, 200)), replicas=1, start_time=400, timeout=20)
    found = figures(swamped)
    assert found.requests == pytest.approx(60_000, rel=0.02)
    assert found.dropped > 45_000 and found.attainment < 0.01


def test_slow_tide_is_met_with_little_to_spare_and_with_less_than_the_hpa_takes():
    tide = service(rates((0, 100), (1800, 300), (3600, 100)), replicas=4)
    ours, theirs = figures(tide), figures(tide, policy="hpa")
    assert ours.requests == theirs.requests and ours.attainment >= 0.99
    assert ours.mean_replicas < 1.3 * 200 / load_test(tide, None).rate
    assert ours.gpu_hours < 0.8 * theirs.gpu_hours


def test_engine_cannot_see_the_future():
    calm, stormy = (service(rates((0, 50), (600, 50), (601, it), (900, it))) for it in (50, 400))
    starts = [
        [it.start for it in run(each).services[0].runs if it.start < 600] for each in (calm, stormy)
    ]
    assert starts[0] == starts[1]


def test_gpu_hours_count_replicas_that_start_and_drain():
    record = run(service(rates((0, 5), (60, 5), (61, 100), (300, 100)), replicas=1)).services[0]
    held = sum(each.end - max(each.start, 0) for each in record.runs)
    assert figures_of(record).gpu_hours == pytest.approx(held / 3600, abs=1e-3)
    assert record.runs[1].start <= 70 and min(each.end for each in record.runs) > 130


def test_long_prompts_grow_prefill_and_long_answers_grow_decode():
    def sizes(prompt, output):
        traffic = rates((0, 10), (900, 10), prompt=prompt, output=output)
        slo = Slo({Measure.TTFT: 2.0, Measure.ITL: 0.05})
        halves = [
            service(traffic, slo=slo, name=role, scaler={"role": role}, replicas=1)
            for role in (Role.PREFILL, Role.DECODE)
        ]
        return [figures_of(each).mean_replicas for each in run(*halves).services]

    prefill, decode = sizes(16_000, 10)
    assert prefill > 3 and decode < 1.2
    prefill, decode = sizes(1000, 5000)
    assert prefill < 1.2 and decode > 3


def test_triton_on_mixed_gpus_is_back_under_its_target_one_start_after_a_spike():
    traffic = rates((0, 400), (300, 400), (300.1, 1500), (900, 1500))
    spiky = service(traffic, "triton-20ms", Slo({Measure.LATENCY: 0.1}), replicas=5, timeout=1)
    spiky = replace(spiky, profile=replace(spiky.profile, speed={"L4": 0.5}))
    record = run(spiky, machines=[machine("a", 3, "H100"), machine("b", 32, "L4")]).services[0]
    assert len({each.start for each in record.runs if 300 < each.start < 360}) == 1
    after, end = next(each for each in record.samples if each.at >= 380), record.samples[-1]
    assert (end.met - after.met) / (end.requests - after.requests) > 0.99


def test_burst_evicts_a_sweep_which_resumes_once_no_other_is_expected():
    sweep = [
        Job(name=f"s{n}", submit=0, duration=4000, requirements=requirements_of(1000))
        for n in range(7)
    ]
    burst = service(rates((0, 5), (100, 5), (101, 90), (400, 90), (401, 5), (3000, 5)))
    history = run(
        burst, jobs=sweep, machines=[machine("n", 8)], checkpoint_interval=1800, **AT_ONCE
    )
    evicted = [it for it in history.records if it.runs[0].outcome is Outcome.EVICTED]
    assert sum(400 < it.runs[1].start < 400 + 1800 + 600 for it in evicted) >= 3
    assert all(each.state == "finished" for each in history.records)


def test_service_at_zero_wakes_for_a_request_that_waits_at_the_balancer():
    lone = Requests(np.array([0.0, 3000.0]), np.array([10, 10]), np.array([10, 10]))
    found = figures(service(lone, scaler={"min_replicas": 0, "can_wake": True}, start_time=20))
    assert (found.dropped, found.attainment, found.changes) == (0, 0.5, 2)


@pytest.mark.parametrize(
    ("current", "samples", "missing", "pending", "expected"),
    [
        (4, [10.9] * 4, 0, 0, 4),  # Within the tolerance.
        (4, [15] * 4, 0, 0, 6),
        (4, [100] * 4, 0, 0, 8),  # No more than a doubling.
        (1, [100], 0, 0, 4),
        (4, [20] * 2, 2, 0, 4),  # Starting pods count as idle, which ends the rise.
        (4, [30] * 2, 0, 2, 6),
        (4, [], 4, 0, 4),
        (30, [100] * 30, 0, 0, 40),
    ],
)
def test_hpa_grows_as_kubernetes_documents(current, samples, missing, pending, expected):
    assert Hpa(10, 1, 40).replicas(0, current, samples, missing, pending) == expected


def test_hpa_shrinks_after_five_minutes_with_missing_pods_taken_to_be_at_the_target():
    hpa = Hpa(10, 1, 40)
    sizes = {now: hpa.replicas(now, 8, [1] * 6, 2, 0) for now in range(0, 330, 15)}
    assert sizes[300] == 8 and sizes[315] == 3


@pytest.fixture
def file(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "text",
    [
        "time,input_tokens,output_tokens\n4.5,396,109\n0,374,44\n",
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        "2023-11-16 18:15:46.6805900,374,44\n2023-11-16 18:15:51.1805900,396,109\n",
        '{"timestamp": 0, "input_length": 374, "output_length": 44, "hash_ids": [0]}\n\n'
        '{"timestamp": 4500, "input_length": 396, "output_length": 109, "hash_ids": []}\n',
    ],
)
def test_own_azure_and_mooncake_requests_read_alike(file, text):
    read = read_requests(file("requests", text))
    assert [*read.times, *read.prompts, *read.outputs] == [0, 4.5, 374, 396, 44, 109]


@pytest.mark.parametrize(
    ("read", "text", "saying"),
    [
        (read_requests, "time,input_tokens,output_tokens\n0,-1,4", "f:2:2: column input_tokens"),
        (read_requests, '{"timestamp": 0}', "f:1:1: Object missing required field input_length"),
        (read_requests, "time,input_tokens,output_tokens\n", "there are no requests"),
        (read_rates, "time,requests_per_second\n0,5\n", "at least two times"),
        (read_rates, "time,requests_per_second\n0,5\n9,1e9", "f:3:2: column requests_per_second"),
    ],
)
def test_bad_traffic_file_is_refused_by_line(file, read, text, saying):
    with pytest.raises(InputError, match=saying):
        read(file("f", text))


SCENARIO = """\
nodes: [{count: 2, gpus: 8}]
services:
  - name: chat
    rates: day.csv
    tokens: {input: 1000, output: 200}
    profile: llama-3.1-8b-h200
    slo: {ttft: 500ms, itl: 50ms}
"""
DAY = "time,requests_per_second\n0,20\n10m,90\n"


@pytest.mark.parametrize(
    ("old", "new", "saying"),
    [
        ("8b-h200", "9b", r"6:5: profile: it is neither a file nor one of llama-3\.1-8b-h200"),
        ("llama-3.1-8b-h200", '"~nobody-at-all/x"', "it is neither a file"),
        ("500ms", "soon", r"7:11: slo\.ttft: 'soon' is not a duration"),
        ("ttft", "tftt", r"slo\.tftt: there is no such field"),
        ("    slo: {ttft: 500ms, itl: 50ms}\n", "", "slo: it needs a ttft"),
        ("    tokens: {input: 1000, output: 200}\n", "", "rates: it needs `tokens` too"),
        ("    slo", "    keda: {window: 2h}\n    slo", r"7:12: window: it is at most an hour"),
        ("    slo", "    keda: {window: 0s}\n    slo", r"7:12: window: it is at least 5 s"),
        ("    slo", "    keda: {metric: cpu}\n    slo", "metric"),
        ("day.csv", "night.csv", "4:5: rates: there is no file"),
    ],
)
def test_bad_service_is_refused_by_line(file, old, new, saying):
    file("day.csv", DAY)
    with pytest.raises(InputError, match=saying):
        load_scenario(file("s.yaml", SCENARIO.replace(old, new)), None, None)


def test_service_takes_its_scaler_from_a_manifest_and_its_profile_from_a_file(file):
    file("day.csv", DAY), file("mine.yaml", "{server: triton, stepMs: 7}")
    spec = "{scaleTargetRef: {kind: Deployment, name: c}, slo: {latency: 1s}, maxReplicas: 3}"
    manifest = file("m.yaml", f"{{kind: InferenceScaler, metadata: {{name: chat}}, spec: {spec}}}")
    stated = SCENARIO.partition("    tokens")[0] + "    profile: mine.yaml\n    minReplicas: 2\n"
    (chat,) = load_scenario(file("s.yaml", stated), None, None, [manifest]).services
    assert (chat.scaler.min_replicas, chat.scaler.max_replicas, chat.profile.step_ms) == (2, 3, 7)


def test_baselines_take_their_settings_from_the_scenario_and_stack_then_uses_keda(file):
    file("day.csv", DAY)
    keda = "{threshold: 20, window: 30s, scaleDown: {stabilizationWindow: 10m, pods: 1}}"
    scenario = load_scenario(
        file("s.yaml", f"{SCENARIO}    keda: {keda}\n    fixedReplicas: 5\n"), None, None
    )
    assert scenario.services[0].keda.scale_down.percent is None
    shown = [str(replay(scenario, it).services[0].settings) for it in ("stack", "fixed", "hpa")]
    assert shown == ["20 requests/s over 30 s, held 10 min", "5 replicas", "None"]


def test_static_gives_a_pool_to_a_queue_that_only_serves(file):
    file("day.csv", DAY)
    scenario = load_scenario(file("s.yaml", SCENARIO), None, None)
    assert not scenario.jobs and replay(scenario, "static").services[0].runs


def test_command_compares_policies_and_plots_load_replicas_and_latency(file, tmp_path):
    file("day.csv", DAY)
    scenario, out = file("s.yaml", SCENARIO.replace("chat", '"=<b>chat"')), tmp_path / "out"
    done = gpuyard("replay", scenario, "--policy", "gpuyard,hpa", "--out", out)
    assert done.returncode == 0 and "chat: within the target" in done.stdout, done.stderr
    policies = json.loads((out / "summary.json").read_text())["policies"]
    assert all(
        {"attainment", "gpuHours"} <= it["services"]["=<b>chat"].keys() for it in policies.values()
    )
    page = (out / "report.html").read_text()
    assert page.count("<svg") == 4 and "<b>chat" not in page and "chat: p99 itl" in page
    with (out / "hpa" / "replicas.csv").open() as replicas:
        assert {row["service"] for row in csv.DictReader(replicas)} == {"'=<b>chat"}
