"""What changes on a cluster during a recording, and how a replay plays it."""

import pytest
from msgspec.structs import replace

from gpuyard.errors import InputError
from gpuyard.kube.api.objects import LabelSelector
from gpuyard.kube.api.resources.gpu_queue import QueueSpec
from gpuyard.kube.api.resources.gpu_reservation import ReservationSpec
from gpuyard.kube.translate.pdbs import PdbSpec
from gpuyard.model.constraints import Constraints
from gpuyard.model.disruption import DisruptionPolicy
from gpuyard.model.nodes import Taint
from gpuyard.model.pods import Phase, PodRequirements
from gpuyard.model.resources import Request
from gpuyard.model.selectors import AnyOf
from gpuyard.replay.inputs.gpu_spec import equipped
from gpuyard.replay.inputs.scenario import load_scenario
from gpuyard.replay.model.submission import Submitter
from gpuyard.replay.model.trace import machine, requirements_of
from gpuyard.replay.simulation.simulator import replay
from tests.support.recorder import ORIGIN, FakeRecorder

NODE = machine("n", 8, cpu=64_000, memory=2**40)
NOT_READY = Taint("node.kubernetes.io/not-ready")
WHOLE = {"requirements": requirements_of(8000)}


@pytest.fixture
def recorder(tmp_path):
    return FakeRecorder(tmp_path)


def runs(scenario, name, policy="gpuyard"):
    (record,) = (it for it in replay(scenario, policy).records if it.job.name == f"ns/{name}")
    return [(run.start, run.outcome) for run in record.runs]


def queues(recorder, at, **specs):
    stated = {name: QueueSpec(min_runtime="1s", **spec) for name, spec in specs.items()}
    recorder.cluster.queues.note(stated, ORIGIN + at)


@pytest.mark.parametrize(
    "closed",
    [
        replace(NODE, cordoned=True, labels=NODE.labels | {"pool": "a"}),
        replace(NODE, is_ready=False, taints=(NOT_READY,), labels=NODE.labels | {"pool": "a"}),
        replace(NODE, taints=(Taint("repair"),), labels=NODE.labels | {"pool": "a"}),
        machine("n", 4, cpu=64_000, memory=2**40, labels={"pool": "a"}),
        NODE,
        None,
    ],
    ids=["cordoned", "not ready", "tainted", "smaller", "unlabelled", "gone"],
)
def test_node_takes_no_work_while_it_really_could_not(recorder, closed):
    recorder.node(0, usual := replace(NODE, labels=NODE.labels | {"pool": "a"}))
    if closed:
        recorder.node(10, closed)
    else:
        recorder.node_history.remove("n", ORIGIN + 10)
    picky = PodRequirements(Request(gpus=8), Constraints(nodes=(AnyOf.labelled("pool", "a"),)))
    recorder.create(20, "a", requirements=picky)
    recorder.node(50, usual)
    assert runs(recorder.read(), "a") == [(50, "truncated")]


def test_work_outlives_a_cordon_and_a_smaller_node_but_not_a_drain_or_a_new_layout(recorder):
    recorder.node(0, whole := equipped(machine("n", 8, "H100", 64_000, 2**40), None, None))
    recorder.run(0, "a", **WHOLE)
    recorder.node(10, replace(whole, cordoned=True))
    recorder.node(20, replace(whole, allocatable={**whole.allocatable, "nvidia.com/gpu": 7}))
    recorder.node(30, whole)
    recorder.node_history.records["n"].drains.append(ORIGIN + 100)
    recorder.node(200, equipped(whole, "1g.10gb", None))
    recorder.node(300, whole)
    assert runs(recorder.read(), "a", "fifo") == [
        (0, "evicted"),
        (131, "failed"),
        (300, "truncated"),
    ]


def lent_until_100(recorder):
    queues(recorder, 0, a={})
    recorder.run(0, "borrower", queue="a", labels={"app": "x"}, **WHOLE)
    recorder.create(10, "owner", queue="b", **WHOLE)
    queues(recorder, 100, a={}, b={"guarantee": {"gpu": 8}})


@pytest.mark.parametrize("policy", ["gpuyard", "stack"])
def test_guarantee_counts_from_when_it_was_given(recorder, policy):
    lent_until_100(recorder)
    assert runs(recorder.read(), "owner", policy) == [(130, "truncated")]


def test_edited_queue_holds_throughout_and_other_nodes_have_no_changes(recorder, tmp_path, caplog):
    lent_until_100(recorder)
    recorder.node(5, replace(NODE, cordoned=True))
    recorder.read()
    manifests = tmp_path / "queues.yaml"
    manifests.write_text(manifests.read_text().replace("gpu: 8", "gpu: 16"))
    scenario = load_scenario(tmp_path, tmp_path / "nodes.csv", None)
    assert runs(scenario, "owner") == [(40, "truncated")]
    assert "changes to queue b are left out" in caplog.text and "1 change to nodes" in caplog.text


@pytest.mark.parametrize(
    ("bound", "start"),
    [({"min_available": 1}, 330), ({"min_available": 0}, 130), ({"max_unavailable": 1}, 330)],
)
def test_disruption_budget_guards_a_victim_for_as_long_as_it_was_there(recorder, bound, start):
    lent_until_100(recorder)
    budget = PdbSpec(selector=LabelSelector(match_labels={"app": "x"}), **bound)
    recorder.cluster.budgets.note({"ns/guard": budget}, ORIGIN)
    recorder.cluster.budgets.note({}, ORIGIN + 300)
    assert runs(recorder.read(), "owner") == [(start, "truncated")]


def test_priority_and_hold_count_from_when_they_changed(recorder):
    queues(recorder, 0, a={"max_priority": 9})
    recorder.run(0, "low", queue="a", **WHOLE)
    recorder.create(10, "urgent", queue="a", **WHOLE)
    recorder.change(50, "urgent", priority=5, is_held=True)
    recorder.change(100, "urgent")
    assert runs(recorder.read(), "urgent") == [(130, "truncated")]


def test_running_job_can_lose_its_protection(recorder):
    queues(recorder, 0, a={"max_priority": 9, "guarantee": {"gpu": 8}})
    recorder.run(0, "low", queue="a", disruption=DisruptionPolicy(preemptible=False), **WHOLE)
    recorder.create(10, "urgent", queue="a", priority=5, **WHOLE)
    recorder.change(100, "low", disruption=DisruptionPolicy(preemptible=True))
    assert runs(recorder.read(), "urgent") == [(130, "truncated")]


def test_reservation_keeps_its_nodes_until_it_is_deleted(recorder):
    recorder.cluster.reservations.note({"r": ReservationSpec(start=ORIGIN, duration="1d")}, ORIGIN)
    recorder.create(10, "a")
    recorder.cluster.reservations.note({}, ORIGIN + 70)
    assert runs(recorder.read(), "a") == [(70, "truncated")]


def test_pod_keeps_its_names_and_how_it_is_preempted_and_stops(recorder):
    policy = DisruptionPolicy(may_evict=False, endless=True, retries=2, grace=90)
    stated = {"name": "chat", "owner": "set", "stamped_user": "ann", "disruption": policy}
    recorder.run(0, "a", **stated)
    recorder.change(10, "a", phase=Phase.TERMINATING, leaves_by=ORIGIN + 100)
    recorder.evict(17, "a")
    recorder.run(20, "b", **stated)
    scenario = recorder.read()
    (pod,) = Submitter(scenario).pods(scenario.jobs[0], 0, 0, 0)
    assert (pod.name, pod.namespace, pod.user, pod.disruption) == ("chat", "ns", "ann", policy)
    assert (scenario.jobs[0].stop_time, scenario.stop_time, scenario.recreate_time) == (7, 7, 3)
    assert scenario.jobs[0].duration == 997


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"kind": "Node", "at": -1, "name": "n"}', "Expected float >= 0"),
        ('{"kind": "Node", "at": 1, "name": "n", "taints": "a:Never"}', "'Never' is not one of"),
        ('{"kind": "Pod", "at": 1, "name": "n"}', "Invalid value 'Pod'"),
        ('{"kind": "Node", "at": 1', "Input data was truncated"),
    ],
)
def test_damaged_change_is_refused_by_line(recorder, tmp_path, line, message):
    recorder.create(0, "a")
    recorder.read()
    (tmp_path / "changes.jsonl").write_text(f"\n{line}\n")
    with pytest.raises(InputError, match=f"changes.jsonl:2:1: {message}"):
        load_scenario(tmp_path, None, None)
