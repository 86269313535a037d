"""A reader's terminal. Each command of the manual runs as written, unless a table here says why."""

import asyncio
import json
import os
import re
import shlex
import shutil
import sys
import warnings

from tests.docs.manual import CHECKOUT
from tests.support import forking
from tests.support.command import environment
from tests.support.live import PATIENCE

NOT_RUN = {
    r"^docker ": "It needs a container engine and a registry.",
    r"^make |pytest ": "It makes the environment in which the tests run, or runs them.",
    r"-m venv |pip install ": "It makes an environment, from the network.",
    r"-m benchmarks": "It needs traces that are not part of the project, or runs for minutes.",
    r"-m tests\.simulation": "It runs for minutes. tests/simulation runs it with a few seeds.",
    r"^gpuyard sandbox": "The tests' own sandbox takes its place.",
    r"^gpuyard run$": "That sandbox has a controller already.",
    r"kubectl .*port-forward ": "A simulated kubelet forwards no ports.",
    r"sacct": "It needs Slurm, or what Slurm wrote.",
}
ALTERED = {
    r"^helm upgrade": (
        "helm upgrade --dry-run=server --take-ownership",
        "The sandbox is shared, and has the CRDs. tests/deploy installs a real release.",
    ),
    r"^helm uninstall": ("helm uninstall --ignore-not-found", "So there is no release."),
    r"^gpuyard policy \| kubectl apply": (
        "gpuyard policy | kubectl apply --dry-run=server",
        "The sandbox is shared. The webhook's own tests put the policy in force.",
    ),
    r"^gpuyard leave$": (
        "gpuyard leave --dry-run",
        "The sandbox is shared. tests/uninstall runs it for real.",
    ),
    r"--duration 7d": ("--duration 0", "It would take a week."),
    r"^kubectl logs \S+": ("echo", "A simulated kubelet keeps no logs."),
}
USUAL_ADDRESS = "127.0.0.1:8420"
"""It may be somebody else's, so that of the test's own controller takes its place."""

_OPTIONAL = "curl", "jq"
_FINDS_FAULTS = "gpuyard doctor"


def is_run(command):
    return not any(re.search(pattern, command) for pattern in NOT_RUN)


class Shell:
    """In a folder of its own, and with the test's namespace as the kubeconfig's."""

    def __init__(self, live, folder, programs, address):
        self._live, self.folder, self._address = live, folder, address
        (tools := folder / "bin").mkdir()
        for name, program in programs.items():
            (tools / name).symlink_to(program)
        (tools / "gpuyard").write_text(
            f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m gpuyard "$@"\n'
        )
        (tools / "gpuyard").chmod(0o755)
        for name in "examples", "deploy":
            (folder / name).symlink_to(CHECKOUT / name)

        config = json.loads(live.sandbox.kubeconfig.read_text())
        config["contexts"][0]["context"]["namespace"] = live.namespace
        (folder / "kubeconfig").write_text(json.dumps(config))
        given = environment(
            HOME=str(folder),
            PATH=f"{tools}{os.pathsep}{os.environ['PATH']}",
            KUBECONFIG=str(folder / "kubeconfig"),
        )
        foreign = re.compile(r"HELM_.*|XDG_.*|CURL_HOME|.*_PROXY", re.IGNORECASE)
        self._environment = {name: it for name, it in given.items() if not foreign.fullmatch(name)}

    async def run(self, command, given=""):
        """Returns what it printed."""
        program, *arguments = shlex.split(command)
        if program in _OPTIONAL and not shutil.which(program):
            warnings.warn(f"There is no {program}, to run: {command}", stacklevel=1)
            return ""
        if command.startswith("gpuyard run "):
            return await self._start_controller(arguments[1:])
        for pattern, (replacement, _) in ALTERED.items():
            command = re.sub(pattern, replacement, command)
        if re.fullmatch(r"gpuyard [^|>&$]*", command):
            call = shlex.split(command)[1:], self.folder, self._environment, 2 * PATIENCE
            code, output = await asyncio.to_thread(forking.gpuyard, *call)
        else:
            code, output = await self._in_bash(command.replace(USUAL_ADDRESS, self._address), given)
        assert code == command.startswith(_FINDS_FAULTS), f"{command}\n{output}"
        assert "Traceback" not in output
        return output

    async def _in_bash(self, command, given):
        process = await asyncio.create_subprocess_exec(
            *("bash", "-euo", "pipefail", "-c", re.sub(r"^curl ", "curl --fail ", command)),
            cwd=self.folder,
            env=self._environment,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        output, _ = await asyncio.wait_for(process.communicate(given.encode()), 2 * PATIENCE)
        return process.returncode, output.decode()

    async def _start_controller(self, flags):
        """It runs until it is stopped, so it is left running once it is ready."""
        found = [str(file) if (file := self.folder / it).is_file() else it for it in flags]
        await self._live.start(flags=found)
        self._address = self._live.sandbox.controller_address.removeprefix("http://")
        return ""
