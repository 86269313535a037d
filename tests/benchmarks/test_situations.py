"""Some of the situations under gpuyard, so that their benchmark keeps working."""

from pathlib import Path

import pytest

from benchmarks import __main__ as runner
from benchmarks.situations import stage
from benchmarks.situations.__main__ import SITUATIONS
from benchmarks.situations.ours import FeaturedGpuyard


class Unprotecting(FeaturedGpuyard):
    def protected(self, pod):
        return pod


@pytest.mark.parametrize(
    ("name", "kind", "cell"),
    [
        ("elastic_job_loses_one_pod", FeaturedGpuyard, "Right"),
        ("protected_work_stays", Unprotecting, "**Wrong**: it is evicted"),
    ],
)
async def test_situation_tells_right_from_wrong(sandbox, monkeypatch, name, kind, cell):
    monkeypatch.setattr(stage, "QUIET", 0.2)
    assert await SITUATIONS[name].outcome(kind, sandbox, Path()) == cell


def test_runner_expects_a_row_for_each_situation():
    assert runner.BENCHMARKS["situations"].rows == len(SITUATIONS)
