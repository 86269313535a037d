"""`python -m benchmarks`, over fake benchmarks that print a table or fail."""

import sys
from pathlib import Path

import pytest

from benchmarks import __main__ as runner

TABLE = "| Pods |\n|---|\n| 1 |\n"
PROGRAMS = {
    "quick": f"print({TABLE!r}, end='')",
    "broken": "print('half a table'); raise SystemExit(3)",
    "traced": "import sys; print(open(sys.argv[1]).read())",
}


@pytest.fixture
def bench(tmp_path, monkeypatch):
    (folder := tmp_path / "benchmarks").mkdir()
    (folder / "__init__.py").touch()
    for name, program in PROGRAMS.items():
        (folder / f"{name}.py").write_text(program)
    listed = dict.fromkeys(PROGRAMS, runner.Benchmark(1))
    listed["traced"] = runner.Benchmark(1, (Path("jobs.csv"),))
    monkeypatch.setattr(runner, "BENCHMARKS", listed)
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["benchmarks", *arguments])
        return runner.main()

    return run


def reports():
    return {each.stem: each.read_text() for each in Path("out/bench").glob("*.md")}


def test_what_lacks_traces_is_left_out_and_the_rest_is_kept(bench, capsys):
    del runner.BENCHMARKS["broken"]
    assert bench() == 0
    assert "Left out: traced needs jobs.csv" in capsys.readouterr().out
    assert reports() == {"quick": TABLE}


def test_benchmark_is_given_its_traces(bench):
    Path("traces").mkdir()
    Path("traces/jobs.csv").write_text("a job")
    assert bench("traced", "--traces", "traces") == 0
    assert reports() == {"traced": "a job\n"}


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["quick", "quack"], "there is no benchmark 'quack'"),
        (["quick", "traced"], "traced needs jobs.csv"),
        (["--traces", "nowhere"], "nowhere is not a folder"),
    ],
)
def test_nothing_runs_if_what_was_asked_for_cannot(bench, capsys, arguments, complaint):
    with pytest.raises(SystemExit) as stopped:
        bench(*arguments)
    assert stopped.value.code == 2 and complaint in capsys.readouterr().err
    assert reports() == {}


def test_failure_is_told_and_the_others_still_run(bench, capsys):
    assert bench("broken", "quick") == 1
    assert "Failed: broken." in capsys.readouterr().out
    assert reports() == {"quick": TABLE}


def test_every_listed_benchmark_exists():
    folder = Path(runner.__file__).parent
    for name in runner.BENCHMARKS:
        assert (folder / f"{name}.py").is_file() or (folder / name / "__main__.py").is_file()


def test_peers_are_given_to_the_benchmarks_that_take_them(bench):
    Path("peers").mkdir()
    for name in "beside", "alone":
        Path(f"benchmarks/{name}.py").write_text("import sys; print(*sys.argv[1:])")
        runner.BENCHMARKS[name] = runner.Benchmark(1, takes_peers=name == "beside")
    assert bench("beside", "alone", "--peers", "peers") == 0
    assert reports() == {"beside": "--peers=peers\n", "alone": "\n"}
