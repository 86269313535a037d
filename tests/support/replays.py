"""`gpuyard replay` on small files in a folder of the test's."""

import html
import json

import pytest

from gpuyard.cli import app
from gpuyard.errors import GpuyardError
from tests.support.command import gpuyard

JOBS = "name,submit,duration,gpus,queue\na,0,3600,8,x\nb,1,3600,8,x\nc,600,3600,8,y\n"
SCENARIO = "{nodes: [{gpus: 8}], jobs: jobs.csv}"
SERVICE = "{name: chat, rates: rates.csv, profile: triton-50ms, slo: {latency: 1s}}"
POOL = """
apiVersion: gpuyard.io/v1alpha1
kind: GpuPool
metadata: {name: burst}
spec:
  groups:
    - {name: h100, maxNodes: 3, pricePerHour: 10, node: {allocatable: {nvidia.com/gpu: 8}},
       aws: {autoScalingGroup: h100}}
"""


class Replays:
    def __init__(self, folder):
        self.folder, self.out = folder, folder / "out"
        self.write({"jobs.csv": JOBS, "rates.csv": "time,requests_per_second\n0,5\n60,5\n"})
        self.write({"scenario.yaml": SCENARIO})

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)

    def run(self, *arguments):
        return gpuyard("replay", *arguments, "--out", self.out)

    def summary(self, scenario=SCENARIO, flags=(), files=None):
        """Return what --json prints."""
        self.write({"scenario.yaml": scenario, **(files or {})})
        done = self.run(self.folder, "--json", *flags)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def failure_here(self, *flags):
        """Run it in the test's own process, and return its error."""
        with pytest.raises(GpuyardError) as raised:
            app(["replay", str(self.folder), *flags, f"--out={self.out}"], standalone_mode=False)
        return raised.value

    def report(self):
        return html.unescape((self.out / "report.html").read_text())

    def files(self):
        return {str(it.relative_to(self.out)) for it in self.out.rglob("*")}
