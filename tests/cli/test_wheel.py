"""The built wheel works without the checkout."""

import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support.command import environment

CHECKOUT = Path(__file__).parents[2]


def test_wheel_holds_all_that_replay_crds_and_the_dashboard_need(tmp_path):
    build = sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path
    subprocess.run([*build, CHECKOUT], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "installed")
        page = (CHECKOUT / "src/gpuyard/web/page").iterdir()
        assert {f"gpuyard/web/page/{each.name}" for each in page} <= set(wheel.namelist())

    def python(*arguments):
        env = environment(PYTHONPATH=str(tmp_path / "installed"))
        return subprocess.check_output(
            [sys.executable, *arguments], cwd=tmp_path, env=env, text=True
        )

    assert python("-c", "import gpuyard; print(gpuyard.__file__)").startswith(str(tmp_path))
    said = python("-m", "gpuyard", "replay", "--out", "out")
    assert "Report, with every assumption: out/report.html" in said
    assert (
        python("-m", "gpuyard", "crds")
        == (CHECKOUT / "src/gpuyard/kube/api/resources/crds.yaml").read_text()
    )
