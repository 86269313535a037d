"""That the made-up clusters of `benchmarks.planning` do what their names say."""

import sys

import pytest

from benchmarks import planning
from benchmarks.made_up import HOUR, Site
from benchmarks.made_up_dra import DraSite
from gpuyard.model.actions import Evict, Start

SMALLEST = 25
"""A tenth of the least that `--nodes` takes."""


@pytest.mark.parametrize("kind", [Site, DraSite])
@pytest.mark.parametrize("name", planning.CASES)
def test_case_starts_and_evicts_as_its_name_says(name, kind):
    settling, _, _ = planning.full_plan(planning.CASES[name], SMALLEST, kind)
    if "free" in name:
        assert settling.pods[Start]
    else:
        assert not settling.pods[Start]
        assert bool(settling.pods[Evict]) == ("reclaim" in name or "yield" in name)


def test_each_event_is_followed_by_a_plan(monkeypatch):
    monkeypatch.setattr(planning, "EVENTS", 2)
    assert [len(each) for each in planning.next_plans(SMALLEST, 10 * HOUR).values()] == [2, 2, 2]


def test_gang_reclaims_its_nodes(monkeypatch):
    monkeypatch.setattr(planning, "FULL_NODES", 2 * SMALLEST)
    monkeypatch.setattr(planning, "GANG", 4)
    assert planning.reclaim().pods[Evict] >= 4


OTHERS_BENCHMARK = """
from collections import Counter
from gpuyard.model.actions import Start
CASES = {"A quarter free": None}
def full_plan(case, nodes):
    return (1000.0, 1.0, Counter({Start: 7})), 1.0, 1.0
"""


def test_another_checkout_runs_its_own_benchmark_and_other_counts_are_shown(tmp_path):
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks/__init__.py").touch()
    (tmp_path / "benchmarks/planning.py").write_text(OTHERS_BENCHMARK)
    (tmp_path / "src").symlink_to(planning.HERE.parent / "src")
    found = planning.Comparison.of(1, tmp_path, "full_plan", "A quarter free", SMALLEST)
    ours, _, _ = planning.full_plan(planning.CASES["A quarter free"], SMALLEST)
    assert found.pods(Start) == f"{ours.pods[Start]} against 7"
    ratio = f"{1000 / found.median('seconds'):.1f}"
    assert found.beside_theirs("seconds") == ["1,000,000 ms", ratio]


def test_folder_that_is_no_checkout_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["planning", "--against", str(tmp_path)])
    with pytest.raises(SystemExit) as stopped:
        planning.main()
    assert stopped.value.code == 2 and "lacks benchmarks/planning.py" in capsys.readouterr().err
