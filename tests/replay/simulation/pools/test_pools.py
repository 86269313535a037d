"""Node pools in a replay, under gpuyard and under the model of Karpenter."""

import csv
import json

import pytest

from gpuyard.errors import InputError
from gpuyard.replay.inputs.scenario import load_scenario
from gpuyard.replay.results.summary import summarise
from gpuyard.replay.simulation.simulator import replay
from tests.support.command import gpuyard

POOL = """\
apiVersion: gpuyard.io/v1alpha1
kind: GpuPool
metadata: {name: burst}
spec:
  consolidateAfter: 30m
  groups:
    - {name: a, maxNodes: 3, pricePerHour: "10", node: {allocatable: {nvidia.com/gpu: "8"}}}
    - {name: b, maxNodes: 0, pricePerHour: 30, node: {allocatable: {nvidia.com/gpu: 8}}}
"""
LIMIT = "---\n{kind: GpuQueue, metadata: {name: default}, spec: {limit: {gpu: 8}}}\n"
SCENARIO = "jobs: jobs.csv\nmanifests: pool.yaml\nnodeStartTime: 6m\n"


@pytest.fixture
def scenario(tmp_path):
    def write(*jobs, pool=POOL, more=""):
        (tmp_path / "jobs.csv").write_text("\n".join(["name,submit,duration,gpus,pods", *jobs]))
        (tmp_path / "pool.yaml").write_text(pool)
        (tmp_path / "scenario.yaml").write_text(SCENARIO + more)
        return tmp_path / "scenario.yaml"

    return write


def figures(path, policy):
    loaded = load_scenario(path, None, None)
    return summarise(loaded, {policy: replay(loaded, policy)}).policies[policy]


@pytest.mark.parametrize("policy", ["gpuyard", "stack", "fifo"])
def test_node_is_paid_for_from_its_launch_until_it_has_been_idle_long_enough(scenario, policy):
    found = figures(scenario("a,0,24m,8,2"), policy)
    assert found.delay.mean == pytest.approx(360, abs=2)
    assert found.pools["burst"].cost == pytest.approx(2 * 10, abs=0.1)


@pytest.mark.parametrize("policy", ["gpuyard", "stack"])
def test_groups_least_nodes_are_there_from_the_start(scenario, policy):
    found = figures(
        scenario("a,0,1h,8,1", pool=POOL.replace("name: a,", "name: a, minNodes: 1,")), policy
    )
    assert (found.delay.mean, found.pools["burst"].cost) == (0, 10)


@pytest.mark.parametrize("policy", ["gpuyard", "stack"])
@pytest.mark.parametrize("least", [0, 1])
def test_first_replica_on_a_pool_is_ready_at_the_first_request(scenario, tmp_path, policy, least):
    (tmp_path / "rates.csv").write_text("time,requests_per_second\n0,5\n120,5\n")
    service = "{name: s, rates: rates.csv, profile: triton-20ms, slo: {latency: 1s}, hpaTarget: 9}"
    pool = POOL.replace("name: a,", f"name: a, minNodes: {least},")
    path = scenario("a,0,1,0,1", pool=pool, more=f"services: [{service}]")
    served = figures(path, policy).services["s"]
    assert (served.dropped, served.attainment) == (0, 1)


def test_node_that_cluster_autoscaler_would_remove_is_paid_for_ten_minutes_longer(scenario):
    request = "provisioningRequest: {class: any, nodeSelector: {pool: a}}"
    pool = POOL.replace("name: a,", f"name: a, {request},")
    found = figures(scenario("a,0,14m,8,2", pool=pool), "gpuyard")
    assert found.pools["burst"].cost == pytest.approx(2 * 10, abs=0.1)


@pytest.mark.parametrize(
    ("jobs", "pool", "ours", "theirs"),
    [
        (["gang,0,1h,8,4"], POOL, 0, 3),
        (["a,0,1h,8,1", "b,0,1h,8,1", "c,0,1h,8,1"], POOL + LIMIT, 1, 3),
    ],
)
def test_stack_provisions_for_pending_pods_that_cannot_start_and_gpuyard_does_not(
    scenario, jobs, pool, ours, theirs
):
    path = scenario(*jobs, pool=pool)
    provisioned = [figures(path, it).pools["burst"].nodes_bought for it in ("gpuyard", "stack")]
    assert provisioned[0] == ours and provisioned[1] >= theirs


@pytest.mark.parametrize("policy", ["gpuyard", "stack"])
def test_stock_out_leads_to_the_dearer_group_with_its_own_start_time(scenario, policy):
    supply = "supply: [{group: burst/a, stockOuts: [{until: 1h}]}, {group: burst/b, startTime: 1m}]"
    path = scenario("a,0,29m,8,1", pool=POOL.replace("maxNodes: 0", "maxNodes: 1"), more=supply)
    found = figures(path, policy)
    assert found.delay.mean == pytest.approx(60, abs=2)
    assert found.pools["burst"].cost == pytest.approx(30, abs=0.2)


@pytest.mark.parametrize(
    ("old", "new", "more", "saying"),
    [
        ("pricePerHour: 30", "price: 30", "", r"8:30: spec\.groups\[1\]\.price: there is no such"),
        ('"10"', '"ten"', "", r"groups\[0\]: pricePerHour 'ten' is not a price"),
        (
            ", node: {allocatable: {nvidia.com/gpu: 8}}",
            "",
            "",
            r"groups\[1\]: replay needs its `node`",
        ),
        ('"8"', '"1e12"', "", "a node has at most 1,024 GPUs"),
        ("", "", "supply: [{group: burst/a, startTime: 1h}]", "burst/a would take longer to start"),
        ("30m", "soon", "", "consolidateAfter: 'soon' is not a duration"),
        ("", "", "supply: [{group: c}]", r"supply\[0\]\.group: it is not one of burst/a, burst/b"),
    ],
)
def test_bad_pool_is_refused_by_line(scenario, old, new, more, saying):
    with pytest.raises(InputError, match=saying):
        load_scenario(scenario("a,0,1,1,1", pool=POOL.replace(old, new), more=more), None, None)


def test_command_reports_each_pools_cost_and_machines(scenario, tmp_path):
    done = gpuyard(
        "replay", scenario("a,0,24m,8,1"), "--policy", "gpuyard,stack", "--out", tmp_path
    )
    assert done.returncode == 0 and "Pool burst: cost" in done.stdout, done.stderr
    pools = json.loads((tmp_path / "summary.json").read_text())["policies"]["gpuyard"]["pools"]
    assert pools["burst"] == {"cost": 10.01, "nodeHours": 1.001, "nodesBought": 1}
    with (tmp_path / "gpuyard" / "rentals.csv").open() as rentals:
        assert list(csv.reader(rentals))[1] == ["burst-a-1", "burst", "a", "0", "360", "3602"]
    assert "Nodes paid for in pools" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("policy", "moved"), [("WhenEmpty", 0), ("WhenEmptyOrUnderutilized", 2)])
def test_karpenter_moves_replicas_one_at_a_time_to_gpus_that_jobs_have_left(
    scenario, tmp_path, policy, moved
):
    (tmp_path / "day.csv").write_text("time,requests_per_second\n10m,1\n60m,1\n")
    service = "name: chat, rates: day.csv, profile: triton-20ms, slo: {latency: 1s}, replicas: 2"
    more = f"nodes: [{{count: 1, gpus: 8}}]\nservices: [{{{service}, minReplicas: 2}}]\n"
    pool = POOL.replace("30m", f"0s\n  consolidationPolicy: {policy}")
    loaded = load_scenario(scenario("a,0,30m,8,1", pool=pool, more=more), None, None)
    history = replay(loaded, "stack")
    starts = sorted(run.start for run in history.services[0].runs)[2:]
    assert len(starts) == moved and all(1800 < each < 2000 for each in starts)
    assert not moved or (starts[1] - starts[0] >= 60 and history.rentals[0].released < 2100)
