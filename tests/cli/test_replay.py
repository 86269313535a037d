"""The command `gpuyard replay`."""

import json
import re
from html.parser import HTMLParser

import pytest

from tests.support.command import gpuyard


@pytest.fixture
def replay(tmp_path):
    def run(jobs, *flags):
        (tmp_path / "nodes.csv").write_text("name,gpus\nn1,2\n")
        (tmp_path / "jobs.csv").write_text(jobs)
        files = "--nodes", tmp_path / "nodes.csv", "--jobs", tmp_path / "jobs.csv"
        return gpuyard("replay", *files, "--out", tmp_path / "out", *flags)

    return run


def tags_of(page):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.feed(page)
    return tags


def test_runs_and_summary_hold_what_happened(replay, tmp_path):
    done = replay("name,submit,duration,gpus\na,5,10,2\nb,6,1.5,0.5\nc,7,,1\n", "--json")
    assert (tmp_path / "out/gpuyard/runs.csv").read_text().splitlines() == [
        "job,pod,node,devices,start,end,outcome",
        "a,0,n1,0;1,5,15,finished",
        "b,0,n1,0,15,16.5,finished",
        "c,0,n1,1,15,,running",
    ]
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert json.loads(done.stdout) == summary
    figures = summary["policies"]["gpuyard"]
    assert (figures["finished"], figures["running"], figures["delay"]["mean"]) == (2, 1, 5.667)
    assert figures["gpuUse"] == pytest.approx((20 + 0.75 + 1.5) / 23, abs=1e-6)


def test_delay_is_weighted_by_gpu_time_overall_by_size_and_by_queue(replay):
    jobs = "name,submit,duration,gpus,queue\na,0,100,2,x\nb,1,300,2,x\nc,2,200,1,y\nd,3,5,0,z\n"
    done = replay(jobs, "--policy", "fifo", "--json")
    figures = json.loads(done.stdout)["policies"]["fifo"]
    assert figures["delay"]["weighted"] == (99 * 600 + 398 * 200) / 1000
    assert figures["delay"]["p95"] == pytest.approx(397.85)
    assert figures["bySize"]["2-3"]["delay"]["weighted"] == 99 * 600 / 800
    queues = {name: queue["delay"]["weighted"] for name, queue in figures["byQueue"].items()}
    assert queues == {"x": 74.25, "y": 398, "z": None}


def test_a_baseline_that_we_modelled_is_called_a_model(replay, tmp_path):
    done = replay("name,submit,duration,gpus\na,5,10,2\n", "--policy", "gpuyard,stack")
    for shown in done.stdout, (tmp_path / "out/report.html").read_text():
        assert "The policy stack is our model of" in shown
        assert "The policy hpa" not in shown


def test_example_gives_the_same_files_in_every_process_and_with_any_number_of_workers(tmp_path):
    def outputs(seed):
        out = tmp_path / seed
        done = gpuyard("replay", "--workers", seed, "--out", out, PYTHONHASHSEED=seed)
        assert re.search(r"gpuyard +stack +backfill", done.stdout)
        assert re.search(r"Jobs finished +975 +975", done.stdout)
        return {file.relative_to(out): file.read_bytes() for file in out.rglob("*.*")}

    assert outputs("1") == outputs("2")


def test_report_has_its_charts_and_loads_nothing(replay, tmp_path):
    replay("name,submit,duration,gpus,queue\na,0,10,2,x\nb,1,10,2,y\n", "--policy", "gpuyard,fifo")
    page = (tmp_path / "out/report.html").read_text()
    assert tags_of(page).count("svg") == 4
    assert not {"script", "link", "img"} & set(tags_of(page))
    assert not re.search(r"(src|href)=|url\(|@import", page)


def test_names_stay_text_in_the_page_the_terminal_and_a_spreadsheet(replay, tmp_path):
    done = replay("name,submit,duration,gpus,queue\n=1+1,0,1,1,<i>q\n<script>[/x],0,1,9,q\n")
    assert "<script>[/x] is left waiting. It needs 9 GPUs" in done.stdout
    assert not {"script", "i"} & set(tags_of((tmp_path / "out/report.html").read_text()))
    assert "\n'=1+1,0," in (tmp_path / "out/gpuyard/runs.csv").read_text()


def test_name_cannot_send_commands_to_the_terminal(replay):
    assert "\\x1b[2J is left waiting" in replay("name,submit,duration,gpus\n\x1b[2J,0,1,9\n").stdout


def test_bad_file_exits_2_with_its_line_and_column_and_writes_nothing(replay, tmp_path):
    refused = replay("name,submit,duration,gpus\na,0,1,1\nb,0,1,eight\n")
    message = f"gpuyard: {tmp_path}/jobs.csv:3:4: column gpus: 'eight' is not a number\n"
    assert (refused.returncode, refused.stderr) == (2, message)
    assert not (tmp_path / "out").exists()


def test_unknown_policy_is_refused_with_the_choices(replay):
    refused = replay("name,submit,duration,gpus\na,0,1,1\n", "--policy", "lifo")
    assert refused.returncode == 2 and "Choose from gpuyard, hpa" in refused.stderr
