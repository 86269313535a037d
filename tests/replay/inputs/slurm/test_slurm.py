"""Made-up exports, in each of the forms that sacct prints."""

import json

import pytest
from msgspec.structs import replace

from gpuyard.errors import InputError
from gpuyard.model.queues import Queue
from gpuyard.replay.inputs.observed import actual_history
from gpuyard.replay.inputs.scenario import load_scenario
from gpuyard.replay.inputs.slurm.export import COMMAND
from gpuyard.replay.inputs.slurm.values import hosts_in
from gpuyard.replay.model.submission import Submitter
from gpuyard.replay.results.summary import summarise
from gpuyard.replay.simulation.simulator import replay
from tests.support.command import gpuyard

ONE_GPU = "billing=4,cpu=4,gres/gpu:a100=1,gres/gpu=1,mem=16G,node=1"
USUAL = {
    "JobID": "7",
    "JobName": "train",
    "Account": "physics",
    "State": "COMPLETED",
    "Submit": "10:00",
    "Start": "10:00",
    "End": "11:00",
    "AllocTRES": ONE_GPU,
    "NodeList": "g1",
}
WAITING = {"Start": "Unknown", "End": "Unknown", "AllocTRES": "", "NodeList": "None assigned"}


def row(**cells):
    """Return a row. A time is given by hour and minute, and a column that is None is left out."""
    times = "Submit", "Eligible", "Start", "End"
    return {
        name: f"2025-03-01T{cell}:00" if name in times and len(cell) == 5 else cell
        for name, cell in (USUAL | cells).items()
        if cell is not None
    }


def parsable(*rows, delimiter="|", end=""):
    names = list(dict.fromkeys(name for each in rows for name in each))
    lines = [names, *([each.get(name, "") for name in names] for each in rows)]
    return "".join(delimiter.join(cells) + end + "\n" for cells in lines)


def fixed_width(*rows, width=60):
    lines = [list(rows[0]), ["-" * width] * len(rows[0]), *(each.values() for each in rows)]
    cut = ([it if len(it) <= width else it[: width - 1] + "+" for it in each] for each in lines)
    return "".join("".join(f"{cell:>{width}} " for cell in cells) + "\n" for cells in cut)


@pytest.fixture
def load(tmp_path):
    def read(*given, nodes=None):
        text = given[0] if isinstance(given[0], str) else parsable(*given)
        (tmp_path / "sacct.txt").write_text(text)
        (tmp_path / "nodes.csv").write_text(nodes or "")
        return load_scenario(None, nodes and tmp_path / "nodes.csv", tmp_path / "sacct.txt")

    return read


def runs_of(scenario, job):
    return [(run.start, run.end, run.outcome) for run in scenario.actual[job]]


def test_job_has_its_account_limit_and_resources_but_not_slurms_priority(load):
    (job,) = load(row(Timelimit="1-02:00:00", Priority="11429")).jobs
    assert (job.name, job.queue, job.duration) == ("7", "physics", 3600)
    assert (job.expected, job.priority) == (26 * 3600, 0)
    assert str(job.requirements.request) == "1 GPU, 4 CPU, 16Gi memory"


def test_job_has_its_user_and_a_time_limit_that_it_kept(load):
    rows = row(User="ann", Timelimit="2:00:00"), row(JobID="8", State="TIMEOUT", Timelimit="59:00")
    assert [(it.user, it.time_limit) for it in load(*rows).jobs] == [("ann", 7200), (None, 3600)]


ROWS = row(), row(JobID="7.batch"), row(JobID="8", Start="11:00", End="11:30")
FORMS = {
    "parsable": parsable(*ROWS, end="|"),
    "semicolons": parsable(*ROWS, delimiter=";"),
    "a long delimiter": parsable(*ROWS, delimiter="@@"),
    "fixed width": fixed_width(*ROWS),
    "other order and case": parsable(*({k.upper(): it[k] for k in reversed(it)} for it in ROWS)),
    "under its command": f"$ {COMMAND}\n" + parsable(*ROWS),
    "joined to itself": parsable(*ROWS) * 2,
    "a spreadsheet's": parsable(
        *({k: f'"{v}"' for k, v in it.items()} for it in ROWS), delimiter=","
    ),
    "bars in names": parsable(*(each | {"JobName": '"a|b|'} for each in ROWS)),
    "bars in two columns": parsable(*(each | {"Constraints": "x|y"} for each in ROWS)),
    "steps with bars": parsable(*ROWS, row(JobID="8.0", JobName="a|b", Account="")),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_the_same(load, form):
    def without_pod_names(scenario):
        return replace(scenario, jobs=[replace(job, pod_name=None) for job in scenario.jobs])

    assert without_pod_names(load(FORMS[form])) == without_pod_names(load(*ROWS))


def test_engine_sees_the_jobs_name_and_user(load):
    scenario = load(row(JobID="7_2", JobName="bert|large", User="ann"))
    (pod,) = Submitter(scenario).pods(scenario.jobs[0], 0, 0, 0)
    assert (scenario.jobs[0].name, pod.name, pod.user) == ("7_2", "bert|large-7_2", "ann")


def test_sonars_form_needs_no_header(load):
    cells = [""] * 32
    cells[:7] = "7", "7", "ada", "physics", "COMPLETED", row()["Start"], row()["End"]
    cells[12], cells[22], cells[25] = "3600", row()["Submit"], "90"
    cells[27], cells[29], cells[31] = "g1", ONE_GPU, "a|b"
    assert (
        load("|".join(cells)).jobs
        == load(row(Timelimit="01:30:00", User="ada", JobName="a|b")).jobs
    )


@pytest.mark.parametrize(
    "cells",
    [
        {"End": None, "Elapsed": "01:00:00"},
        {"End": None, "ElapsedRaw": "3600"},
        {"End": "12:00", "Elapsed": "01:00:00"},
        {"Submit": "1740823200", "Start": "1740823200", "End": "1740826800"},
        {"Timelimit": "Partition_Limit"},
        {"TimelimitRaw": "UNLIMITED"},
        {"State": "CANCELLED by 123"},
        {"State": None},
        {"JobID": None, "JobIDRaw": "7"},
        {"AllocTRES": None, "ReqTRES": ONE_GPU},
        {"AllocTRES": "cpu=4,gres/gpu:a100=1,gres/gpumem=40G,mem=16384M,node=1"},
    ],
    ids=str,
)
def test_other_ways_to_say_the_same(load, cells):
    assert load(row(**cells)) == load(row())


def test_short_time_is_minutes_and_seconds(load):
    assert load(row(Timelimit="30:00")).jobs[0].expected == 1800


def test_job_on_several_nodes_is_a_gang_even_where_its_gpus_do_not_divide(load):
    scenario = load(row(AllocTRES="cpu=12,gres/gpu=7,node=3", NodeList="g[09-10],h1"))
    (job,) = scenario.jobs
    assert [(it.pods, it.requirements.request.gpus) for it in job.all_parts] == [(1, 3), (2, 2)]
    assert {it.name: it.cards for it in scenario.nodes} == {"g09": 3, "g10": 2, "h1": 2}
    assert replay(scenario, "gpuyard").records[0].delay == 0


def test_parts_of_a_heterogeneous_job_start_together(load):
    scenario = load(row(JobID="7+0", AllocTRES="cpu=2,node=1", NodeList="c1"), row(JobID="7+1"))
    (record,) = replay(scenario, "gpuyard").records
    assert [node for node, _ in record.runs[0].assignments] == ["c1", "g1"]


def test_each_task_of_an_array_is_a_job(load):
    rest = row(JobID="7_[2-6:2,9%2]", State="PENDING", ReqTRES=ONE_GPU, **WAITING)
    assert [it.name for it in load(row(JobID="7_1"), rest).jobs] == [
        f"7_{n}" for n in (1, 2, 4, 6, 9)
    ]


def test_requeued_job_is_one_job_that_lost_its_first_run(load):
    scenario = load(
        row(Submit="10:30", Start="11:00", End="12:00"), row(State="REQUEUED", End="10:30")
    )
    assert runs_of(scenario, "7") == [(0, 1800, "evicted"), (3600, 7200, "finished")]
    (record,) = actual_history(scenario).records
    assert (record.job.duration, record.lost, record.delay) == (3600, 1800, 3600)


def test_later_export_tells_how_a_job_went_on(load):
    waiting, running = row(State="PENDING", **WAITING), row(State="RUNNING", End="Unknown")
    assert load(waiting, running, row()) == load(row())


def test_id_that_is_used_again_is_another_job(load):
    again = row(Submit="12:00", Start="12:00", End="13:00")
    assert [it.name for it in load(row(), again).jobs] == ["7", "7#2"]


def test_jobs_that_run_wait_or_were_cancelled_while_waiting(load):
    asked = WAITING | {"ReqTRES": ONE_GPU}
    scenario = load(
        row(State="RUNNING", End="Unknown", Elapsed="02:00:00"),
        row(JobID="8", State="PENDING", **asked),
        row(JobID="9", State="CANCELLED by 5", **asked | {"Start": "None", "End": "10:20"}),
        row(JobID="10", State="CANCELLED", **asked | {"Start": "10:20", "End": "10:20"}),
    )
    for history in actual_history(scenario), replay(scenario, "gpuyard"):
        assert [it.state for it in history.records] == ["running", "waiting", "dropped", "dropped"]
        assert history.end == 7200
        assert [it.delay for it in history.records] == [0, 7200, 1200, 1200]


def columns(scenario):
    histories = {name: replay(scenario, name) for name in ("gpuyard", "stack", "fifo")}
    return summarise(scenario, histories | {"actual": actual_history(scenario)}).policies


def test_job_that_still_ran_has_the_same_work_in_every_column_and_its_wait_counts(load, caplog):
    late = row(
        State="RUNNING", Start="20:00", End="Unknown", Elapsed="1:00:00", Timelimit="2:00:00"
    )
    found = columns(load(late))
    shown = {(it.gpu_hours, it.makespan, it.running, it.timed_out) for it in found.values()}
    assert shown == {(1, 11 * 3600, 1, 0)}
    assert [each.delay.mean for each in found.values()] == [0, 0, 0, 10 * 3600]
    assert "1 of 1 job had not finished" in caplog.text and "first 10 h" in caplog.text


def test_job_that_never_started_takes_no_gpu_time_from_those_that_did(load):
    asked = WAITING | {"ReqTRES": ONE_GPU, "Submit": "09:00"}
    cancelled = row(JobID="9", State="CANCELLED", **asked | {"End": "12:00"})
    found = columns(load(row(JobID="8", State="PENDING", **asked), cancelled, row()))
    assert {(it.gpu_hours, it.finished, it.dropped) for it in found.values()} == {(1, 1, 1)}


def test_evicted_job_has_its_whole_limit_again_as_under_slurm(load):
    long = row(State="TIMEOUT", Timelimit="1:00:00")
    owner = row(JobID="8", Account="math", Submit="10:30", Start="11:00", End="11:10")
    scenario = replace(load(long, owner), queues=[Queue(name="math", guarantee={"gpu": 1000})])
    found = columns(scenario)["gpuyard"]
    assert (found.evictions, found.timed_out, found.finished) == (1, 0, 2)


def test_job_that_lost_a_run_and_never_finished_is_replayed_as_far_as_it_came(load):
    again = row(State="RUNNING", Submit="12:00", Start="12:30", End="Unknown", Elapsed="0:30:00")
    scenario = load(row(State="PREEMPTED", End="12:00"), again)
    assert actual_history(scenario).records[0].delay == 9000
    assert replay(scenario, "gpuyard").records[0].runs[0].end == 7200


def test_time_spent_on_hold_is_not_a_wait(load, caplog):
    held = row(JobID="9", State="PENDING", Eligible="Unknown", ReqTRES=ONE_GPU, **WAITING)
    after = row(JobID="8", Eligible="11:00", Start="11:00", End="12:00")
    assert [it.submit for it in load(row(Eligible="10:00"), after, held).jobs] == [0, 3600]
    assert "left out 1 job that never became eligible" in caplog.text


def test_job_of_unknown_size_is_left_out_with_the_command(load, caplog):
    assert len(load(row(), row(JobID="8", State="PENDING", **WAITING)).jobs) == 1
    assert "left out 1 job that never started" in caplog.text and COMMAND in caplog.text


def test_inferred_node_has_the_most_gpus_held_on_it_at_once(load, caplog):
    after = row(JobID="9", Start="11:00", End="12:00")
    (node,) = load(row(), row(JobID="8", Start="10:30"), after).nodes
    assert (node.cards, node.gpu_model) == (2, "a100")
    assert "No nodes were given" in caplog.text


def test_job_stays_in_its_partition(load):
    other = row(JobID="8", Partition="long", NodeList="g2")
    scenario = load(other, row(Partition="short"))
    assert [it.runs[0].assignments[0][0] for it in replay(scenario, "gpuyard").records] == [
        "g2",
        "g1",
    ]


def test_given_nodes_are_matched_by_model_and_jobs_from_elsewhere_left_out(load, caplog):
    nodes = "name,gpus,model\nx,1,NVIDIA-A10\ny,1,NVIDIA-A100-SXM4-80GB\n"
    (record,) = replay(load(row(), nodes=nodes), "gpuyard").records
    assert record.runs[0].assignments[0][0] == "y"
    assert len(load(row(), row(JobID="8", NodeList="y"), nodes=nodes).jobs) == 1
    assert "left out 1 job that ran on other nodes" in caplog.text


def test_host_ranges():
    assert hosts_in("r[1-2]n[08-09],login") == ["r1n08", "r1n09", "r2n08", "r2n09", "login"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            parsable(row(Submit=None, AllocTRES=None)),
            ":1:1: this sacct export lacks Submit, AllocTRES",
        ),
        (parsable(row(NodeList=None)), ":1:1: this sacct export lacks the NodeList"),
        (parsable(row()).partition("\n")[2], ":1:1: this sacct export has no header"),
        (fixed_width(row(), width=20), ":3:8: column AllocTRES: sacct cut 'billing=4,cpu=4,gre+'"),
        (parsable(row(), delimiter=","), ":2:10: a value holds ','"),
        (parsable(row())[:-20], ":2:9: this row has 8 of the header's 9 columns"),
    ],
)
def test_export_that_will_not_do_gets_the_command_for_one_that_will(load, text, message):
    with pytest.raises(InputError) as refusal:
        load(text)
    assert message in str(refusal.value) and COMMAND in str(refusal.value)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"Start": "10:00:00"}, ":2:6: column Start: '10:00:00' has no date"),
        ({"NodeList": "g[1-"}, ":2:9: column NodeList: 'g[1-' is not a list of hosts"),
        ({"NodeList": "g[1-999999999]"}, "comes to more than 100,000"),
        ({"AllocTRES": "cpu=many"}, ":2:8: column AllocTRES: 'many' is not an amount"),
        ({"Submit": "45730.375"}, ":2:5: column Submit: its values look like a spreadsheet's day"),
        ({"JobID": "7_[1-99999]", "AllocTRES": "node=99"}, "more than 3,000,000 pods"),
        ({"JobID": "seven"}, ":2:1: column JobID: 'seven' is not a job's id"),
    ],
)
def test_bad_value_is_named_by_line_and_column(load, cells, message):
    with pytest.raises(InputError) as refusal:
        load(row(**cells))
    assert message in str(refusal.value)


def test_what_really_happened_stands_beside_each_policy(tmp_path):
    (export := tmp_path / "sacct.txt").write_text(parsable(row(Start="10:30")))
    done = gpuyard("replay", "--jobs", export, "--policy", "gpuyard,fifo", "--out", tmp_path)
    assert done.stdout.split("\n")[2].split() == ["gpuyard", "fifo", "actual"]
    policies = json.loads((tmp_path / "summary.json").read_text())["policies"]
    assert [each["delay"]["mean"] for each in policies.values()] == [0, 0, 1800]
    assert (tmp_path / "actual/runs.csv").read_text().endswith("\n7,0,g1,,1800,3600,finished\n")
    assert "<th>actual</th>" in (tmp_path / "report.html").read_text()
