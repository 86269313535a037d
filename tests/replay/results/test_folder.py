"""A replay replaces an earlier one's results, and nothing that anybody else wrote."""

import json

import pytest

from tests.support.replays import JOBS, POOL, Replays

OF_FIFO = {"report.html", "summary.json", "fifo", "fifo/runs.csv"}
RUNS = "job,pod,node,devices,start,end,outcome\na,0,node-1,0,0,3600,finished\n"


@pytest.fixture
def replays(tmp_path):
    return Replays(tmp_path)


def test_edits_to_the_example_stay_and_are_used(replays):
    replays.write({"out/example/jobs.csv": JOBS.replace(",y", ",nlp")})
    assert "with your own jobs.csv." in replays.run("--policy=gpuyard").stderr
    queues = replays.out / "example/queues.yaml"
    queues.write_text(
        edited := queues.read_text().replace("guarantee: {gpu: 32}", "limit: {gpu: 4}")
    )
    done = replays.run("--policy=gpuyard", "--json")
    assert queues.read_text() == edited and "jobs.csv, queues.yaml." in done.stderr
    assert list(json.loads(done.stdout)["policies"]["gpuyard"]["stuck"]) == ["c"]


def test_earlier_results_go_and_other_files_stay(replays):
    scenario = "{nodes: [{gpus: 8}], jobs: jobs.csv, manifests: pool.yaml, actual: runs.csv}"
    replays.summary(scenario, ["--policy=fifo,stack,static"], {"pool.yaml": POOL, "runs.csv": RUNS})
    assert {"fifo/rentals.csv", "actual/runs.csv"} <= replays.files()
    mine = {"stack/notes.txt": "", "static/runs.csv": "job,my notes\n", "saved/runs.csv": RUNS}
    replays.write({f"out/{name}": text for name, text in mine.items()})
    replays.summary(flags=["--policy=fifo"])
    assert replays.files() == OF_FIFO | mine.keys() | {"stack", "static", "saved"}


def test_a_curve_and_a_comparison_take_each_others_place(replays):
    replays.summary(flags=["--policy=fifo"])
    replays.summary(flags=["--policy=fifo", "--vary=nodes=1,2"])
    assert replays.files() == {"report.html", "curve.json"}
    replays.summary(flags=["--policy=fifo"])
    assert replays.files() == OF_FIFO


def test_results_with_only_the_first_releases_fields_are_replaced(replays):
    old = {
        "out/summary.json": '{"version": 1, "nodes": 1, "gpus": 8, "jobs": 1, "policies": {}}',
        "out/report.html": "<!doctype html>\n<title>gpuyard replay</title>",
        "out/static/runs.csv": RUNS,
    }
    replays.summary(flags=["--policy=fifo"], files=old)
    assert replays.files() == OF_FIFO


def test_runs_that_a_user_wrote_or_gives_as_input_stay(replays):
    replays.summary(flags=["--policy=static"], files={"out/actual/runs.csv": RUNS})
    replays.summary(flags=["--policy=static"])
    assert (replays.out / "actual/runs.csv").read_text() == RUNS

    (replays.out / "actual/runs.csv").unlink()
    scenario = "{nodes: [{gpus: 8}], jobs: jobs.csv, actual: out/static/runs.csv}"
    replays.summary(scenario, ["--policy=fifo"])
    assert "static/runs.csv" in replays.files()
    assert "static/runs.csv, which is input" in str(replays.failure_here("--policy=static"))


@pytest.mark.parametrize("name", ["summary.json", "report.html", "fifo/runs.csv"])
def test_somebody_elses_file_is_not_overwritten(replays, name):
    replays.write({f"out/{name}": '{"mine": 1}'})
    before = replays.files()
    error = replays.failure_here("--policy=fifo")
    assert error.exit_code == 2 and f"{name}, which no replay wrote" in str(error)
    assert replays.files() == before and (replays.out / name).read_text() == '{"mine": 1}'
