"""The built wheel works without the checkout."""

import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support.command import environment

CHECKOUT = Path(__file__).parents[2]
SOURCE = CHECKOUT / "src"


def test_wheel_holds_every_file_of_the_package_and_runs_elsewhere(tmp_path):
    build = sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path
    subprocess.run([*build, CHECKOUT], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "installed")
        # The build silently leaves out whatever .gitignore matches, such as a folder `report`.
        files = (it for it in SOURCE.glob("gpuyard/**/*.*") if "__pycache__" not in it.parts)
        assert {it.relative_to(SOURCE).as_posix() for it in files} - set(wheel.namelist()) == set()

    def python(*arguments):
        env = environment(PYTHONPATH=str(tmp_path / "installed"))
        return subprocess.check_output(
            [sys.executable, *arguments], cwd=tmp_path, env=env, text=True
        )

    assert python("-c", "import gpuyard; print(gpuyard.__file__)").startswith(str(tmp_path))
    said = python("-m", "gpuyard", "replay", "--out", "out")
    assert "Report, with every assumption: out/report.html" in said
    crds = SOURCE / "gpuyard/kube/api/resources/crds.yaml"
    assert python("-m", "gpuyard", "crds") == crds.read_text()
