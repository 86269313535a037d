"""What a summary says of its own figures: what they assume, leave out, or cannot know."""

import json

import pytest

from gpuyard.replay.inputs.scenario import ScenarioFile
from gpuyard.replay.simulation import simulator
from gpuyard.replay.vary.fields import field_names
from tests.support.replays import POOL, SERVICE, Replays

CHANGE = '{"kind": "Namespace", "name": "x", "at": 5}'
RUNS = "job,node,start,end,outcome\na,{},0,100,finished\nb,{},0,50,finished\n"


@pytest.fixture
def replays(tmp_path):
    return Replays(tmp_path)


def test_every_setting_of_a_scenario_is_an_assumption_in_the_summary_and_the_report(replays):
    nodes = "[{gpus: 8, model: H100, labels: {gpuyard.io/reshape: true}}]"
    scenario = f"nodes: {nodes}\njobs: jobs.csv\nactual: runs.csv\nrestartCost: 150s"
    scenario += "\nchanges: changes.jsonl"
    replays.write({"changes.jsonl": CHANGE})
    summary = replays.summary(scenario, [], {"runs.csv": RUNS.format("", "")})
    assumed = summary["assumptions"]
    data = {"version", "nodes", "services", "manifests", "origin", "leftOut"}
    assert set(field_names(ScenarioFile)) - assumed.keys() == data | {"supply", "nodeStartTime"}
    assert assumed["checkpointInterval"]["value"] is None
    assert assumed["restartCost"]["value"] == 150 and "150 s" in assumed["restartCost"]["text"]
    assert {"policies.stack", "policies.backfill"} <= assumed.keys()
    assert all(each["text"] in replays.report() for each in assumed.values())


def test_start_times_of_nodes_and_replicas_are_assumptions(replays):
    scenario = f"manifests: pool.yaml\nnodeStartTime: 4m\nservices: [{SERVICE}]"
    summary = replays.summary(scenario, files={"pool.yaml": POOL})
    assumed = summary["assumptions"]
    assert assumed["supply.burst/h100.startTime"]["value"] == 240
    assert assumed["services.chat.startTime"]["value"] == 60
    assert list(summary["policies"]) == ["gpuyard", "stack"] and "restartCost" not in assumed


def test_every_warning_is_in_the_summary_and_the_report_and_is_printed_once(replays):
    export = (
        "JobID|Submit|Start|End|AllocTRES|NodeList\n"
        "1|1000000000|1000000000|1000000060|gres/gpu=2|g1\n"
        "2|1000000000|None|Unknown||None assigned\n"
    )
    replays.write({"sacct.txt": export})
    done = replays.run("--jobs", replays.folder / "sacct.txt", "--json")
    warnings = json.loads(done.stdout)["warnings"]
    assert any("left out 1 job" in each for each in warnings)
    assert any("No nodes were given" in each for each in warnings)
    assert done.stderr.splitlines() == [f"gpuyard: {each}" for each in warnings]
    assert all(each in replays.report() for each in warnings)


@pytest.mark.parametrize(
    ("own_nodes", "given", "ran_on", "gpus", "is_guessed"),
    [
        ("n1,8\nn2,8\nidle,16", "n1,8", ("n1", "n2"), 32, False),
        ("n1,8\nn2,8\nidle,16", "n1,8\nn2,8\nmore,48", ("", ""), 32, False),
        ("n1,8\nn2,8\nidle,16", None, ("n1", "n2"), 32, False),
        ("other,64", None, ("n1", "n2"), 16, True),
        ("n1,4\nn2,4", None, ("n1", "n2"), 16, True),
        ("n1,8", None, ("", ""), 16, True),
    ],
)
def test_what_really_happened_is_measured_on_its_own_cluster(
    replays, own_nodes, given, ran_on, gpus, is_guessed
):
    files = {
        "jobs.csv": "name,submit,duration,gpus\na,0,100,8\nb,0,50,8\n",
        "runs.csv": RUNS.format(*ran_on),
        "own.csv": f"name,gpus\n{own_nodes}\n",
        "given.csv": f"name,gpus\n{given}\n",
    }
    flags = ["--policy=fifo", *(["--nodes", replays.folder / "given.csv"] if given else [])]
    summary = replays.summary("{nodes: own.csv, jobs: jobs.csv, actual: runs.csv}", flags, files)
    actual = summary["policies"]["actual"]
    assert actual["meanGpus"] == gpus
    window = max(each["makespan"] for each in summary["policies"].values())
    assert actual["gpuUse"] == pytest.approx(8 * 150 / gpus / window, abs=1e-6)
    assert ("may have been larger" in summary["assumptions"]["actual"]["text"]) == is_guessed


def test_a_cost_with_no_price_is_unknown(replays):
    unpriced = POOL.replace("pricePerHour: 10, ", "")
    scenario = "{jobs: jobs.csv, manifests: pool.yaml}"
    summary = replays.summary(scenario, ["--policy=gpuyard"], {"pool.yaml": unpriced})
    pool = summary["policies"]["gpuyard"]["pools"]["burst"]
    assert pool["cost"] is None and pool["nodeHours"] > 0
    assert "h100 has no pricePerHour" in summary["warnings"][0]
    assert "<td>unknown</td>" in replays.report()


def test_attainment_with_no_requests_is_unknown(replays):
    files = {"rates.csv": "time,requests_per_second\n0,0\n60,0\n"}
    summary = replays.summary(f"nodes: [{{gpus: 1}}]\nservices: [{SERVICE}]", [], files)
    for policy in summary["policies"].values():
        chat = policy["services"]["chat"]
        assert (chat["requests"], chat["attainment"], chat["attainmentAfterWarmUp"]) == (
            0,
            None,
            None,
        )
    assert "100.00%" not in replays.report()


def test_lost_work_is_held_and_is_not_use(replays):
    files = {"jobs.csv": "name,submit,duration,gpus,priority\na,0,1000,8,0\nb,600,100,8,9\n"}
    scenario = "{nodes: [{gpus: 8}], jobs: jobs.csv}"
    figures = replays.summary(scenario, ["--policy=stack"], files)["policies"]["stack"]
    assert figures["evictions"] == 1 and figures["gpuHeld"] > 0.99
    assert figures["gpuUse"] == pytest.approx(1100 / figures["makespan"], abs=1e-6)


def test_jobs_that_only_some_policies_finish_get_a_warning(replays):
    files = {"y.yaml": "{kind: GpuQueue, metadata: {name: y}, spec: {limit: {gpu: 4}}}"}
    scenario = "{nodes: [{gpus: 8}], jobs: jobs.csv, manifests: y.yaml}"
    summary = replays.summary(scenario, ["--policy=gpuyard,fifo"], files)
    assert summary["warnings"][-1].endswith("the same jobs: 2 under gpuyard, 3 under fifo.")


@pytest.mark.parametrize("workers", [1, 2])
def test_a_policy_that_fails_leaves_the_others_results(replays, monkeypatch, workers):
    real = simulator.replay
    monkeypatch.setattr(
        simulator, "replay", lambda given, name, *rest: real(given, {"fifo": name}[name], *rest)
    )
    error = replays.failure_here("--policy=stack,fifo", f"--workers={workers}")
    assert error.exit_code == 1 and "The policy stack has no results: KeyError" in str(error)
    summary = json.loads((replays.out / "summary.json").read_text())
    assert (list(summary["policies"]), list(summary["failed"])) == (["fifo"], ["stack"])
    assert "stack has no results" in replays.report()

    assert "KeyError" in str(replays.failure_here("--policy=stack,static"))
    assert json.loads((replays.out / "summary.json").read_text()) == summary


@pytest.mark.parametrize("vary", [[], ["--vary=nodes=1"]])
def test_use_is_taken_over_one_window_though_the_policies_end_at_different_times(replays, vary):
    jobs = "name,submit,duration,gpus\na,0,1000,4\nb,1,1000,8\nc,2,998,4\n"
    found = replays.summary(flags=["--policy=gpuyard,fifo", *vary], files={"jobs.csv": jobs})
    ours, fifo = (found["points"][0]["summary"] if vary else found)["policies"].values()
    assert (ours["makespan"], fifo["makespan"]) == (2000, 2998)
    assert ours["gpuUse"] == fifo["gpuUse"] == round((4000 + 8000 + 3992) / 8 / 2998, 6)


def test_what_really_ran_on_is_not_counted_in_a_window_that_outlasts_the_history(replays):
    jobs = "name,submit,duration,gpus\na,0,100,8\nb,0,,8\n"
    runs = "job,node,start,end,outcome\na,m,0,100,finished\nb,n,0,,running\n"
    scenario = "{nodes: [{gpus: 8}], jobs: jobs.csv, actual: runs.csv, actualUntil: 100}"
    found = replays.summary(scenario, ["--policy=fifo"], {"jobs.csv": jobs, "runs.csv": runs})
    figures = {name: (it["meanGpus"], it["gpuUse"]) for name, it in found["policies"].items()}
    assert figures == {"fifo": (8, 1), "actual": (16, 0.5)}


def test_a_curve_says_so_if_every_value_leaves_a_job_waiting(replays):
    jobs = "name,submit,duration,gpus\nfits,0,100,8\nhuge,0,100,16\n"
    curve = replays.summary(flags=["--policy=fifo", "--vary=nodes=1,2"], files={"jobs.csv": jobs})
    assert any("huge is left waiting" in each for each in curve["warnings"])
