"""A scaler's schedules in a replay."""

import pytest

from gpuyard.errors import InputError
from gpuyard.replay.inputs.scenario import load_scenario
from gpuyard.replay.simulation.simulator import replay

SERVICE = """
services:
  - name: chat
    rates: rates.csv
    profile: triton-20ms
    startTime: 120s
    slo: {latency: 1s}
    maxReplicas: 4
    schedules: [{cron: "0 8 * * *", duration: 10m, timeZone: America/New_York, minReplicas: 3}]
"""
ORIGIN = "origin: 2027-07-01T11:40:00Z\n"
OWNED = "nodes: [{count: 1, gpus: 8}]\n"
POOL = """
apiVersion: gpuyard.io/v1alpha1
kind: GpuPool
metadata: {name: cloud}
spec:
  groups:
    - name: small
      maxNodes: 4
      clusterAPI: {namespace: default, machineDeployment: small}
      node: {allocatable: {nvidia.com/gpu: "1"}}
"""


def load(folder, text):
    (folder / "rates.csv").write_text("time,requests_per_second\n0,0.2\n2400,0.2\n")
    (folder / "pool.yaml").write_text(POOL)
    (folder / "scenario.yaml").write_text(text)
    return load_scenario(folder, None, None)


@pytest.mark.parametrize("cluster", [OWNED, "nodes: [{count: 1, gpus: 1}]\nmanifests: pool.yaml\n"])
def test_replicas_are_ready_at_the_stated_time_also_on_new_nodes(tmp_path, cluster):
    _, *added = replay(load(tmp_path, ORIGIN + cluster + SERVICE), "gpuyard").services[0].runs
    assert len(added) == 2 and all(1140 <= each.start + 120 <= 1200 for each in added)
    ends = sorted(each.end for each in added)
    assert 1800 <= ends[0] < 2000


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (OWNED + SERVICE, "needs an `origin`"),
        (ORIGIN + OWNED + SERVICE.replace("0 8", "0 25"), r"scenario.yaml:11:.*'25' is not"),
        (ORIGIN + OWNED + SERVICE.replace("timeZone", "timezone"), "timezone"),
    ],
    ids=["origin", "cron", "misspelt"],
)
def test_a_bad_schedule_is_an_error(tmp_path, text, said):
    with pytest.raises(InputError, match=said):
        load(tmp_path, text)
