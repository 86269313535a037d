"""A few seeds of the simulation, the faults that it has found, and bugs that it must find."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.simulation.truth import FEATURES

TOO_RARE_FOR_A_FEW_SEEDS = {"release"}


def simulate(*flags):
    """Return what the command prints. It takes over its process's clock, so it needs its own."""
    command = sys.executable, "-m", "tests.simulation", *flags
    done = subprocess.run(
        command,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "0"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert "faults. Failed: " in done.stdout, done.stderr
    assert done.returncode == (not done.stdout.endswith("Failed: none\n"))
    return done.stdout


def counts(said, title):
    return Counter(json.loads(re.search(rf"^{title}: (.*)", said, re.MULTILINE)[1]))


@pytest.fixture(scope="module")
def seeds():
    return simulate("--seed=1", "--seeds=4", "--faults=50")


@pytest.fixture(scope="module")
def scripts():
    return simulate("--scripts")


def test_a_few_seeds_break_no_rule(seeds):
    assert seeds.endswith("200 faults. Failed: none\n"), seeds


def test_the_faults_that_seeds_have_found_stay_mended(scripts):
    assert scripts.endswith("Failed: none\n"), scripts


def test_every_feature_is_exercised(seeds, scripts):
    exercised = counts(seeds, "exercised") + counts(scripts, "exercised")
    assert set(FEATURES) - exercised.keys() <= TOO_RARE_FOR_A_FEW_SEEDS


def test_a_seed_gives_the_same_trace_in_another_process(seeds):
    traces = re.findall(r"^seed \d+ \(trace (\w+)\)", seeds, re.MULTILINE)
    assert len(set(traces)) == 4
    assert simulate("--seed=3", "--faults=50").startswith(f"seed 3 (trace {traces[2]})")


@pytest.mark.parametrize(
    ("bug", "write", "fault", "faults", "broken"),
    [
        ("taking_a_lost_reply_for_a_refusal", "bind", "late write", 30, "device|freed in use"),
        ("resuming_only_its_own", "suspend", "kill after a write", 1, "owner is forgotten"),
        ("saving_usage_in_two_writes", "usage", "kill after a write", 5, "usage is counted twice"),
    ],
)
def test_it_finds_a_planted_bug(bug, write, fault, faults, broken):
    """The faults are aimed at one kind of write, so that the first seed or two find it."""
    said = simulate(f"--plant={bug}", "--seeds=10", f"--faults={faults}", "--aim", write, fault)
    assert re.search(rf"^seed .*({broken})", said, re.MULTILINE), said
