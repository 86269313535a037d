"""Pods and nodes as a recording sees them, and as a replay then reads them."""

import pytest
from msgspec.structs import replace

from gpuyard.errors import InputError
from gpuyard.kube.api.resources.gpu_queue import QueueSpec
from gpuyard.model.constraints import Constraints, GpuFloor, Toleration
from gpuyard.model.disruption import DisruptionPolicy
from gpuyard.model.layouts import Layout
from gpuyard.model.nodes import Taint
from gpuyard.model.pods import Gang, Phase, Pod, PodRequirements
from gpuyard.model.repartitioning import as_repartitioned
from gpuyard.model.resources import CPU, GpuKind, Request
from gpuyard.model.selectors import NODE_NAME, AnyOf, Operator, Requirement, Selector
from gpuyard.model.topology import Together
from gpuyard.recording.folder import Folder
from gpuyard.replay.inputs.gpu_spec import equipped, time_sliced
from gpuyard.replay.inputs.observed import actual_history
from gpuyard.replay.inputs.scenario import load_scenario
from gpuyard.replay.model.submission import Submitter
from gpuyard.replay.model.trace import NodeLifetime, machine, requirements_of
from gpuyard.replay.results.comparison import overview
from gpuyard.replay.results.digest import digest_of
from gpuyard.replay.results.report import render
from gpuyard.replay.results.summary import summarise
from gpuyard.replay.simulation.simulator import replay
from tests.support.recorder import ORIGIN, FakeRecorder


@pytest.fixture
def recorder(tmp_path):
    return FakeRecorder(tmp_path)


def test_evicted_gang_is_one_job_whose_work_counts_up_to_its_checkpoint(recorder):
    fields = {"gang": Gang("g", "train", 2), "disruption": DisruptionPolicy(checkpoint_interval=60)}
    recorder.create(1, "a", **fields)
    recorder.create(2, "b", **fields)
    recorder.bind(10, "a", "b")
    recorder.evict(110, "a", "b")
    recorder.create(111, "c", **fields)
    recorder.create(111, "d", **fields)
    recorder.bind(200, "c", "d")
    recorder.end(240, "c")
    recorder.end(250, "d")
    assert recorder.runs() == {"ns/train": [(10, 110, "evicted"), (200, 250, "finished")]}
    (record,) = actual_history(recorder.read()).records
    assert (record.job.submit, record.job.pods, record.job.duration, record.lost) == (2, 2, 110, 40)


def test_retry_belongs_to_its_job_and_the_next_pod_of_a_sweep_does_not(recorder):
    recorder.run(0, "first", owner="sweep")
    recorder.end(10, "first", phase=Phase.FAILED)
    recorder.run(20, "retry", owner="sweep")
    recorder.end(50, "retry")
    recorder.run(50, "next", owner="sweep")
    assert recorder.runs() == {
        "ns/first": [(0, 10, "failed"), (20, 50, "finished")],
        "ns/next": [(50, None, "running")],
    }
    assert [it.duration for it in recorder.read().jobs] == [40, 950]


def test_deleted_replica_was_evicted_only_if_another_follows_at_once(recorder):
    recorder.run(0, "a", owner="set")
    recorder.delete(10, "a")
    recorder.run(11, "b", owner="set")
    recorder.delete(20, "b")
    recorder.run(300, "c", owner="set")
    assert recorder.runs()["ns/a"] == [(0, 10, "evicted"), (11, 20, "finished")]


def test_gang_of_unlike_pods_is_replayed_whole_and_an_extra_pod_stands_alone(recorder):
    gang = Gang("g", "mpi", 3)
    for uid, milli_gpu in ("w0", 2000), ("launcher", 0), ("w1", 2000), ("extra", 2000):
        recorder.run(0, uid, gang=gang, requirements=requirements_of(milli_gpu))
    whole, extra = replay(recorder.read(), "gpuyard").records
    assert [len(devices) for _, devices in whole.runs[0].assignments] == [2, 2, 0]
    assert extra.job.name == "ns/extra"


def test_gang_that_never_had_all_its_pods_is_left_out(recorder):
    recorder.create(0, "a", gang=Gang("g", "train", 2))
    recorder.create(0, "b")
    assert [it.name for it in recorder.read().jobs] == ["ns/b"]


def test_pod_deleted_while_waiting_has_no_work_in_the_replay(recorder):
    recorder.create(5, "a")
    recorder.delete(30, "a")
    (actual,), (record,) = (
        actual_history(recorder.read()).records,
        replay(recorder.read(), "fifo").records,
    )
    assert actual.state == record.state == "dropped"
    assert (record.runs[0].end, record.runs[0].outcome) == (5, "truncated")


def test_names_are_unique_and_never_formulas(recorder):
    recorder.create(0, "1", name="a")
    recorder.create(0, "2", name="a", namespace="other")
    recorder.create(0, "3", name="a")
    recorder.run(0, "4", gang=Gang("g", '=1+1,"\n#2', 1))
    names = [it.name for it in recorder.read().jobs]
    assert names == ["ns/a", "other/a", "ns/a#2", 'ns/=1+1,"__2']


def test_job_that_is_long_over_is_handed_out_once_and_forgotten(recorder):
    recorder.run(0, "a", owner="job")
    recorder.evict(10, "a")
    assert not list(recorder.job_history.close(ORIGIN + 20))
    assert [it.name for it in recorder.job_history.close(ORIGIN + 1000)] == ["ns/a"]
    assert not recorder.job_history.open


ZONES = Requirement("zone", Operator.NOT_IN, ("a", "b")), Requirement("n", Operator.GREATER, ("3",))
REQUIREMENTS = [
    requirements_of(250, cpu=1500, memory=123_456_789),
    requirements_of(2000, mig="1g.10gb"),
    PodRequirements(Request(gpu_memory=10 * 2**30)),
    PodRequirements(Request(gpus=1, kinds=(GpuKind.ISOLATED,), profiles=("1g.10gb", "2g.20gb"))),
    PodRequirements(Request(gpus=1, other=(("example.com/rdma", 1),))),
    *(
        PodRequirements(Request(gpus=1), constraints)
        for constraints in (
            Constraints(
                nodes=(AnyOf((Selector(ZONES), *AnyOf.labelled(NODE_NAME, "n").selectors)),)
            ),
            Constraints(
                tolerations=(Toleration(), Toleration("a", "", "NoSchedule"), Toleration("b"))
            ),
            Constraints(
                floor=GpuFloor(cuda=(12, 10), compute_capability=(9, 0), memory=80 * 2**30)
            ),
            Constraints(together=Together(required="rack", preferred="a.b/c", mixes_models=True)),
        )
    ),
]


@pytest.mark.parametrize("requirements", REQUIREMENTS)
def test_replayed_pod_asks_for_what_the_real_one_did(recorder, requirements):
    policy = DisruptionPolicy(
        preemptible=False, serving=True, expected_runtime=90, checkpoint_interval=30
    )
    recorder.create(0, "a", requirements=requirements, disruption=policy, priority=-5, queue="team")
    scenario = recorder.read()
    (pod,) = Submitter(scenario).pods(scenario.jobs[0], 0, 0, 0)
    assert (pod.requirements, pod.disruption) == (requirements, policy)
    assert (pod.priority, pod.queue, pod.obstacle) == (-5, "team", None)


def test_replayed_node_offers_what_the_real_one_did(recorder):
    bare = equipped(machine("x", 2, "H100", 8000, 2**30, {"pool": "a"}), None, None)
    cut = replace(equipped(bare, "balanced", None), name="cut", taints=(Taint("team", "a"),))
    partition_gpu = as_repartitioned(bare, Layout(((), ()), sharing=time_sliced(4)))
    recorder.node(0, cut)
    recorder.node(0, partition_gpu)
    recorder.create(0, "a")
    assert recorder.read().nodes[1:] == [cut, partition_gpu]


def test_node_is_recorded_less_its_daemons_and_its_passing_taints(recorder):
    node = replace(machine("n", 8, cpu=64_000, memory=2**40), taints=(Taint("leaving"),))
    daemon = Pod(
        uid="d", name="d", namespace="ns", created=0, requirements=requirements_of(0, cpu=500)
    )
    recorder.node(9, node, [daemon])
    recorder.create(0, "a")
    (read,) = recorder.read().nodes
    assert (read.allocatable[CPU], read.taints) == (63_500, ())


def test_nodes_come_and_go_in_the_replay(recorder):
    recorder.run(0, "a", requirements=requirements_of(8000))
    recorder.node_history.remove("n", ORIGIN + 50)
    recorder.node(100, machine("late", 8, cpu=1000, memory=2**30))
    scenario = recorder.read()
    assert scenario.lifetimes == {"n": NodeLifetime(leaves=50), "late": NodeLifetime(joins=100)}
    history = replay(scenario, "gpuyard")
    runs = [(it.assignments[0][0], it.start, it.outcome) for it in history.records[0].runs]
    assert runs == [("n", 0, "failed"), ("late", 100, "truncated")]
    assert summarise(scenario, {"gpuyard": history}).policies["gpuyard"].gpu_held == 1


def test_queue_is_recorded_less_what_the_cluster_passed_over(recorder):
    spec = QueueSpec(guarantee={"gpu": 4, "gpus": 1}, min_runtime="soon")
    recorder.cluster.queues.note({"team": spec}, ORIGIN)
    recorder.create(0, "a")
    assert [it.guarantee for it in recorder.read().queues] == [{"gpu": 4000}]


def test_earlier_recording_is_never_replaced(recorder, tmp_path):
    recorder.create(0, "a")
    recorder.read()
    with pytest.raises(InputError, match=r"would replace .*scenario\.yaml"):
        Folder(tmp_path)


FIRST_VERSION = {
    "scenario.yaml": "version: 1\nnodes: nodes.csv\njobs: jobs.csv\nactual: runs.csv\n"
    "manifests: []\ncheckpointInterval: never\nrestartCost: 0s\n",
    "nodes.csv": "name,gpus,model,cpu,memory,joins,leaves,resources,taints,labels\n"
    "n,2,H100,8,1Ti,,,pods=110,gpu:NoSchedule,pool=a\n",
    "jobs.csv": "name,submit,duration,gpus,pods,cpu,memory,queue,priority,cancel_after,part_of,"
    "preemptible,serving,expected,checkpoint_interval,resources,node_selector,tolerations,"
    "gpu_kind,gpu_memory,mig_profile,min_cuda,min_compute_capability,min_gpu_memory,"
    "mixed_gpu_models,topology_required,topology_preferred\n"
    "ns/a,0,10,1,1,0,0,namespace/ns,,,,,,,,,pool=a,gpu,,,,,,,,,\n",
    "runs.csv": "job,pod,node,devices,start,end,outcome\nns/a,0,n,,5,15,finished\n",
}


def stored(path, name="", old="", new=""):
    for each, text in FIRST_VERSION.items():
        (path / each).write_text(text.replace(old, new) if each == name else text)
    return load_scenario(path, None, None)


def test_recording_of_the_first_version_still_opens(tmp_path, caplog):
    scenario = stored(tmp_path)
    histories = replay(scenario, "gpuyard"), actual_history(scenario)
    assert [each.records[0].delay for each in histories] == [0, 5]
    assert not caplog.text


def test_service_added_to_a_recording_has_no_actual_figures(tmp_path):
    (tmp_path / "chat.csv").write_text("time,input_tokens,output_tokens\n0,10,10\n1,10,10\n")
    service = "{name: chat, requests: chat.csv, profile: llama-3.1-8b-h200, slo: {ttft: 1s}}"
    scenario = stored(tmp_path, "scenario.yaml", "manifests: []", f"services: [{service}]")
    histories = {"gpuyard": replay(scenario, "gpuyard"), "actual": actual_history(scenario)}
    summary = summarise(scenario, histories)
    assert ["chat: requests", "2", "-"] in overview(summary).rows
    digests = {name: digest_of(it, summary.policies[name]) for name, it in histories.items()}
    assert "chat: requests a second" in render(summary, digests)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("scenario.yaml", "version: 1", "version: 2", ":1:1: version: a later gpuyard"),
        ("runs.csv", "5,15", "25,15", ":2:6: column end: it is before the start"),
        ("runs.csv", "finished", "done", ":2:7: column outcome: 'done' is not one of"),
        ("jobs.csv", "pool=a", "pool a", ":2:17: column node_selector: 'pool a' is not"),
        ("jobs.csv", "ns,,,", "ns,,,b", ":2:11: column part_of: 'b' is not a job"),
        ("nodes.csv", "NoSchedule", "Never", ":2:9: column taints: 'Never' is not one of"),
    ],
)
def test_damaged_recording_is_refused_by_line_and_column(tmp_path, name, old, new, message):
    with pytest.raises(InputError) as refusal:
        stored(tmp_path, name, old, new)
    assert name + message in str(refusal.value)
