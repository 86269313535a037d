"""A prefill service and a decode service, chained."""

import json

import numpy as np
import pytest
from msgspec.structs import replace

from benchmarks.disaggregation import ITL, TTFT, pair_for, run, shifting
from gpuyard.errors import InputError
from gpuyard.model.readings import Measure
from gpuyard.replay.inputs.scenario import load_scenario
from gpuyard.replay.model.traffic import Requests
from gpuyard.replay.results.service_figures import figures_of, figures_of_pair
from gpuyard.replay.results.timelines import replicas
from gpuyard.replay.simulation.services.inlets import inlets_of
from tests.support.command import gpuyard

SCENARIO = """
nodes: [{count: 1, gpus: 8}]
services:
  - name: writer
    role: decode
    prefill: reader
    kvTransfer: {gigabitsPerSecond: 100, delay: 5ms}
    profile: llama-3.1-8b-h200
    startTime: 90s
    slo: {itl: 50ms}
  - name: reader
    role: prefill
    requests: requests.csv
    profile: llama-3.1-8b-h200
    slo: {ttft: 500ms}
"""


def at_once(count, prompt, output=11):
    return Requests(np.zeros(count), np.full(count, prompt), np.full(count, output))


def waits_for_caches(traffic, gigabits, senders=1, receivers=1):
    """Return how long the mean request waited on a decode replica, and the pair's record."""
    prefill, decode = inlets_of(pair_for(traffic, gigabits))
    for _ in range(senders):
        prefill.backend.open(None)
    slots = [decode.backend.open(None) for _ in range(receivers)]
    decode.run(100)
    decode.sample(100)
    waited = sum(decode.backend.read(it).timings[Measure.QUEUE].total for it in slots)
    return waited / len(traffic.times), decode.pair.whole


def test_the_first_token_comes_after_the_prompt_the_transfer_and_one_step():
    # A token's cache is 128 KiB, so 10,000 take 1.049 s at 10 Gb/s. Reading them takes 0.230 s.
    waited, whole = waits_for_caches(at_once(1, 10_000), gigabits=10)
    assert waited == pytest.approx(1.0486 + 0.005, abs=1e-3)
    figures = figures_of(whole)
    assert figures.latency["ttft"] == pytest.approx(0.230 + waited + 0.0045, rel=0.03)
    assert figures.latency["itl"] == pytest.approx(0.0045 + 0.00035, rel=0.03)
    assert (figures.dropped, figures.attainment) == (0, 0)
    assert figures_of(waits_for_caches(at_once(1, 10_000), gigabits=20)[1]).attainment == 1


@pytest.mark.parametrize(
    ("senders", "receivers", "turns"), [(2, 2, 1), (2, 1, 1.5), (1, 2, 1.49)], ids=str
)
def test_each_replicas_link_carries_one_cache_at_a_time(senders, receivers, turns):
    waited, _ = waits_for_caches(at_once(2, 1000), 1, senders, receivers)
    assert waited == pytest.approx(turns * 1.0486 + 0.005, rel=0.01)


def test_a_decode_service_at_zero_wakes_for_the_last_request_of_the_traffic():
    prefill, decode = pair_for(Requests(np.array([0.0, 400]), *np.full((2, 2), 8000)))
    scaler = replace(decode.scaler, min_replicas=0, can_wake=True, zero_after=30)
    pair = run([prefill, replace(decode, scaler=scaler, start_time=20)], "gpuyard")
    figures = figures_of_pair(pair)
    assert len(pair.decode.runs) == 2 and figures_of(pair.prefill).attainment == 1
    assert (figures.requests, figures.dropped, figures.attainment) == (2, 0, 0.5)


def test_the_pair_meets_both_targets_as_the_mix_of_lengths_shifts():
    pair = run(pair_for(shifting(shift=900, phase=1200, seed=2)), "gpuyard")
    figures = figures_of_pair(pair)
    assert figures.attainment_after_warm_up >= 0.99 and not figures.dropped
    assert figures.latency["ttft"] <= TTFT and figures.latency["itl"] <= ITL
    summaries, reasoning = (
        [replicas(half, np.array([at, at + 1.0]))[0] for half in pair[:2]] for at in (1800, 3000)
    )
    assert summaries[0] > summaries[1] and reasoning[1] > reasoning[0]


def write(folder, text=SCENARIO):
    rows = "".join(f"{second},3000,50\n" for second in range(60))
    (folder / "requests.csv").write_text(f"time,input_tokens,output_tokens\n{rows}")
    (folder / "own.yaml").write_text("stepMs: 5\n")
    (folder / "scenario.yaml").write_text(text)
    return folder


def test_summary_and_report_have_the_pair_beside_its_halves(tmp_path):
    shown = gpuyard("replay", write(tmp_path), "--policy", "gpuyard", "--out", tmp_path / "out")
    assert "reader+writer: within the target" in shown.stdout
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    figures = summary["policies"]["gpuyard"]
    pair, halves = figures["pairs"]["writer"], figures["services"]
    assert (summary["version"], list(halves)) == (1, ["writer", "reader"])
    assert (pair["prefill"], pair["requests"], pair["attainment"]) == ("reader", 60, 1)
    assert pair["gpuHours"] == pytest.approx(sum(it["gpuHours"] for it in halves.values()))
    assert pair["latency"]["ttft"] > halves["reader"]["latency"]["ttft"] + 0.03
    page = (tmp_path / "out/report.html").read_text()
    assert "reader+writer: p99 ttft" in page and "reader+writer: p99 itl" in page


THIRD = "  - {name: x, role: decode, prefill: reader, profile: triton-20ms, slo: {itl: 1s}}\n"


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("prefill: reader", "prefill: raeder", "no service named raeder has `role: prefill`"),
        ("prefill: reader", "prefill: writer", "no service named writer has"),
        ("role: prefill", "role: unified", "no service named reader has"),
        ("role: decode", "role: unified", "only a service with `role: decode`"),
        ("startTime: 90s", "requests: requests.csv", "its requests come from that service"),
        ("prefill: reader", "requests: requests.csv", "kvTransfer: it goes with `prefill`"),
        ("csv\n    profile: llama-3.1-8b-h200", "csv\n    profile: own.yaml", "no `kvBytes`"),
        ("{ttft: 500ms}\n", "{ttft: 500ms}\n" + THIRD, "writer takes that service's requests"),
        ("Second: 100", "Second: 0", "gigabitsPerSecond"),
        ("delay: 5ms", "delay: soon", "7:42: delay: 'soon' is not a duration"),
        ("delay: 5ms", "delay: 500", "over a minute"),
    ],
    ids=lambda it: it[:16],
)
def test_a_pair_that_cannot_be_chained_is_an_error(tmp_path, old, new, said):
    with pytest.raises(InputError, match=said):
        load_scenario(write(tmp_path, SCENARIO.replace(old, new)), None, None)
