"""`gpuyard replay` over the history's database."""

import csv
import json
from datetime import UTC, datetime

import pytest

from gpuyard.errors import InputError
from gpuyard.history.database import Database
from gpuyard.model.pod_runs import Ending, NodeRun
from gpuyard.recording.from_history import write_recording
from tests.support.command import gpuyard
from tests.support.runs import run

T = datetime(2025, 3, 1, tzinfo=UTC).timestamp()


@pytest.fixture
def url(tmp_path):
    (database := Database(url := f"sqlite:///{tmp_path}/history.db")).migrate()
    size = {"gpus": 8, "model": "H100", "cpu": 96_000, "memory": 2**40}
    database.put_nodes([NodeRun(name="n0", joined=T + 5, **size)])
    rank = {"gpus": 2, "gang": "g", "gang_size": 2, "checkpoint_interval": 100.0}
    database.put_pods(
        [
            *(run("train", T, T, T + 250, Ending.EVICTED, index=it, **rank) for it in "01"),
            *(run("train", T + 251, T + 400, T + 500, index=it, **rank) for it in "01"),
            run("share", T + 10, T + 20, T + 80, gpus=0.5, pod="share"),
            run("dropped", T + 30, None, T + 90, Ending.CANCELLED, pod="dropped"),
            run("later", T + 90_000, T + 90_000, pod="later"),
        ]
    )
    database.close()
    return url


def rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_pods_become_jobs_whose_work_is_what_evictions_left(url, tmp_path):
    folder = write_recording(url, T, T + 1000, tmp_path / "out")
    columns = "submit", "duration", "gpus", "pods", "cancel_after"
    assert {it["name"]: [it[n] for n in columns] for it in rows(folder / "jobs.csv")} == {
        "team/train": ["0", "300", "2", "2", ""],
        "team/share": ["10", "60", "0.5", "1", ""],
        "team/dropped": ["30", "", "1", "1", "60"],
    }
    assert [(it["name"], it["joins"]) for it in rows(folder / "nodes.csv")] == [("n0", "")]
    write_recording(url, T + 100, T + 450, folder)
    assert [it["outcome"] for it in rows(folder / "runs.csv")] == ["evicted"] * 2 + ["running"] * 2


@pytest.mark.parametrize("is_edited", [True, False], ids=["edited", "the user's own"])
def test_a_file_that_no_replay_left_there_is_not_replaced(url, tmp_path, is_edited):
    (folder := tmp_path / "out").mkdir()
    if is_edited:
        write_recording(url, T, T + 1000, folder)
    (folder / "nodes.csv").write_text("name,gpus\nmine,16\n")
    before = {it: it.read_bytes() for it in folder.iterdir()}
    with pytest.raises(InputError, match=r"would replace .*nodes\.csv"):
        write_recording(url, T + 100, T + 450, folder)
    assert {it: it.read_bytes() for it in folder.iterdir()} == before


def test_replay_sets_the_policy_beside_what_happened(url, tmp_path):
    period = "--since=2025-03-01", "--until=2025-03-02"
    done = gpuyard("replay", *period, "--json", "--out", tmp_path, GPUYARD_HISTORY=url)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["policies"].keys() == {"gpuyard", "stack", "backfill", "actual"}
    assert "The history has only the size, queue, priority" in done.stderr
