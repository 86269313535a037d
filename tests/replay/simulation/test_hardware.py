"""MIG, time-slices and GPU failures in a replay."""

import pytest

from gpuyard.errors import InputError
from gpuyard.replay.inputs.scenario import load_scenario
from gpuyard.replay.results.summary import summarise
from gpuyard.replay.simulation.simulator import replay


@pytest.fixture
def load(tmp_path):
    def loaded(scenario, jobs, nodes=None):
        (tmp_path / "jobs.csv").write_text(jobs)
        (tmp_path / "nodes.csv").write_text(nodes or "")
        (tmp_path / "s.yaml").write_text(f"{scenario}\njobs: jobs.csv")
        return load_scenario(tmp_path / "s.yaml", None, None)

    return loaded


def runs(history):
    return {
        it.job.name: [(run.start, run.outcome, run.assignments) for run in it.runs]
        for it in history.records
    }


def test_a_node_is_repartitioned_under_gpuyard_and_stays_as_it_is_under_a_baseline(load):
    scenario = load(
        "nodes: [{gpus: 1, model: A100-40GB, labels: {gpuyard.io/reshape: true}}]\nreshapeTime: 1m",
        "name,submit,duration,gpus,pods,mig\nsmall,0,1h,1,7,1g.5gb\ntrain,600,1h,1,1,\n",
    )
    history = replay(scenario, "gpuyard")
    assert [it.runs[0].start for it in history.records] == [63, 3723]
    figures = summarise(scenario, {"": history}).policies[""]
    assert figures.reshapes == 2 and figures.gpu_hours == pytest.approx(2, abs=0.01)
    assert [it.state for it in replay(scenario, "fifo").records] == ["waiting", "finished"]


def test_fixed_layouts_and_time_slices_are_read_from_the_node_file(load):
    scenario = load(
        "nodes: nodes.csv",
        "name,submit,duration,gpus,pods,mig,gpu-kind\na,0,60,1,2,3g.40gb,\nb,0,60,1,8,,shared\n",
        "name,gpus,model,mig,time_slices\ncut,2,H100,balanced,\nsliced,2,T4,,4\n",
    )
    found = runs(replay(scenario, "gpuyard"))
    assert found["a"] == [(0, "finished", [("cut", (0,)), ("cut", (1,))])]
    assert [devices for _, devices in found["b"][0][2]] == [(0,)] * 4 + [(1,)] * 4
    assert scenario.gpus == 4


@pytest.mark.parametrize("policy", ["gpuyard", "fifo", "stack"])
def test_a_failed_gpu_fails_its_gang_which_goes_on_from_its_checkpoint(load, policy):
    scenario = load(
        "nodes: [{count: 2, gpus: 8}]\nfailures: [{node: node-1, gpu: 3, at: 40m, for: 1h}]",
        "name,submit,duration,gpus,pods,checkpoint_interval\ntrain,0,1h,8,2,30m\n",
    )
    first, second = replay(scenario, policy).records[0].runs
    assert (first.end, first.outcome, second.outcome) == (2400, "failed", "finished")
    assert 6000 <= second.start <= 6005 and second.length(0) == 60 + 1800


def test_a_replica_on_a_failed_gpu_is_replaced(load, tmp_path):
    (tmp_path / "rates.csv").write_text("time,requests_per_second\n0,5\n600,5\n")
    scenario = load(
        "nodes: [{count: 2, gpus: 1}]\nfailures: [{node: node-1, at: 5m}]\nservices:\n"
        "- {name: s, rates: rates.csv, profile: triton-50ms, slo: {latency: 1s}, replicas: 1}",
        "name,submit,duration,gpus\nx,0,1,0\n",
    )
    first, second = replay(scenario, "gpuyard").services[0].runs[:2]
    assert (first.outcome, second.start, second.assignments[0][0]) == ("failed", 300, "node-2")


def test_lingjuns_switches_are_a_topology(load):
    scenario = load(
        "nodes: nodes.csv",
        "name,submit,duration,gpus,pods,topology_required\nt,0,60,8,2,fabric.topograph.run/tier-0\n",
        "ip,DSW,PSW,ASW\na,G,P1,S1\nb,G,P2,S1\nc,G,P2,S2\nd,G,P2,S2\n",
    )
    assert [node for node, _ in runs(replay(scenario, "gpuyard"))["t"][0][2]] == ["c", "d"]


@pytest.mark.parametrize(
    ("scenario", "job", "saying"),
    [
        ("nodes: [{gpus: 1, model: T4, mig: 1g.5gb}]", "", "s.yaml:1:.*MIG needs one of"),
        ("nodes: [{gpus: 1, model: H100, mig: 1g.5gb}]", "", "all-1g.10gb"),
        ("nodes: [{gpus: 1}]\nfailures: [{node: x, at: 1}]", "", "s.yaml:2:.*such as node-1"),
        ("nodes: [{gpus: 1}]\nfailures: [{node: node-1, gpu: 1, at: 1}]", "", "counted from 0"),
        ("nodes: [{gpus: 1}]", "small,", "jobs.csv:2:5: column mig"),
        ("nodes: [{gpus: 1}]", ",new", "jobs.csv:2:6: column min_cuda"),
    ],
)
def test_bad_hardware_is_refused_with_its_place(load, scenario, job, saying):
    with pytest.raises(InputError, match=saying):
        load(scenario, f"name,submit,duration,gpus,mig,min_cuda\nj,0,1,1,{job}\n")
