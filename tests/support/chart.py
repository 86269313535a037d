"""The chart, and a Helm that knows of no cluster but the one that it is given."""

import asyncio
import json
import shutil
import subprocess
from pathlib import Path

import yaml

from gpuyard.sandbox.programs import conda_environment
from tests.support.command import environment

CHECKOUT = Path(__file__).parents[2]
CHART = CHECKOUT / "deploy/helm/gpuyard"


def find_helm():
    return shutil.which("helm") or conda_environment("helm-4", ["kubernetes-helm=4"]) / "bin/helm"


class HelmFailed(Exception):
    pass


class Helm:
    def __init__(self, program, home):
        self.program = program
        kept = {name: it for name, it in environment().items() if not name.startswith("HELM_")}
        homes = {f"HELM_{it}_HOME": str(home) for it in ("CACHE", "CONFIG", "DATA")}
        self._environment = kept | homes | {"NO_PROXY": "127.0.0.1"}

    def run(self, *arguments, values=None):
        command = [self.program, *arguments, *(["--values=-"] if values else [])]
        done = subprocess.run(
            command, input=json.dumps(values), capture_output=True, text=True, env=self._environment
        )
        if done.returncode:
            raise HelmFailed(done.stdout + done.stderr)
        return done.stdout

    def render(self, values=None, release="gpuyard", namespace="gpuyard"):
        text = self.run("template", release, CHART, f"--namespace={namespace}", values=values)
        return list(filter(None, yaml.load_all(text, yaml.CSafeLoader)))

    async def on(self, live, *arguments, values=None):
        where = f"--kubeconfig={live.sandbox.kubeconfig}", f"--namespace={live.namespace}"
        return await asyncio.to_thread(self.run, *arguments, *where, values=values)


def of_kind(manifests, *kinds):
    return [each for each in manifests if each["kind"] in kinds]
