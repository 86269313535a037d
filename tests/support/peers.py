"""Other projects' real controllers, run on loopback beside the sandbox's control plane."""

import base64
import json
from copy import deepcopy
from functools import cache
from pathlib import Path

import pytest
import yaml

from gpuyard.sandbox.processes import free_ports

# The Training Operator looks nowhere else.
CERTIFICATES = Path("/tmp/k8s-webhook-server/serving-certs")
TRAINING_KINDS = "PyTorchJob", "TFJob", "JAXJob", "XGBoostJob", "PaddleJob"
_ADMISSION = "/apis/admissionregistration.k8s.io/v1"
_OWN_CERTIFICATE = {"internalCertManagement": {"enable": False}}
_QUIET = "--metrics-bind-address=0", "--health-probe-bind-address=0"

# The programs that each kind needs. The first defines it.
PROGRAMS = {
    "JobSet": ("jobset",),
    "LeaderWorkerSet": ("lws",),
    "MPIJob": ("mpi-operator",),
    **dict.fromkeys(["RayJob", "RayCluster"], ("kuberay-operator",)),
    **dict.fromkeys(["TrainJob", "TrainingRuntime"], ("trainer", "jobset")),
    **dict.fromkeys(TRAINING_KINDS, ("training-operator",)),
}


class Peers:
    """A folder with a folder for each program, which has its binary, CRDs and webhooks."""

    def __init__(self, folder, sandbox):
        self._folder, self._sandbox, self._running = Path(folder), sandbox, {}

    def binary(self, program):
        return self._folder / program / program

    def lacking(self, program):
        if not (binary := self.binary(program)).is_file():
            return f"there is no {binary}"
        return None if self._definitions(program) else f"{binary.parent} has no CRD"

    async def run(self, program, flags=None, environment=()):
        """Start the program once, or skip the test if the folder lacks it.

        `flags` is awaited with the sandbox and the port for webhooks. Return the process.
        """
        if lacking := self.lacking(program):
            pytest.skip(lacking)
        if program not in self._running:
            self._running[program] = await self._start(program, flags, environment)
        return self._running[program]

    async def stop(self, program):
        """Stop a program that would disturb other scenarios, and take its webhooks away."""
        if process := self._running.pop(program, None):
            process.kill()
            for each in self.documents(program, "WebhookConfiguration"):
                await self._sandbox.api.delete(f"{_ADMISSION}/{each['kind'].lower()}s/{program}")

    async def _start(self, program, flags, environment):
        sandbox, (port,) = self._sandbox, free_ports(1)
        await sandbox.define(*self._definitions(program))
        self._sandbox.control_plane.authority.issue_into(CERTIFICATES, "webhooks")
        given = await (flags or _FLAGS[program])(sandbox, port)
        env = "env", "TMPDIR=/tmp", f"KUBECONFIG={sandbox.kubeconfig}", *environment
        process = sandbox._processes.start(program, *env, self.binary(program), *given)
        for each in self.documents(program, "WebhookConfiguration"):
            await sandbox.create(self._on_loopback(each, program, port))
        return process

    def _definitions(self, program):
        """Two projects define MPIJob, and mpi-operator's is the one that is maintained."""
        found = self.documents(program, "CustomResourceDefinition")
        return [
            it for it in found if program in PROGRAMS.get(it["spec"]["names"]["kind"], [program])
        ]

    def documents(self, program, kind):
        files = sorted((self._folder / program).glob("*.yaml"))
        found = (it for file in files for it in _documents_in(file))
        return [deepcopy(each) for each in found if each and each.get("kind", "").endswith(kind)]

    def _on_loopback(self, configuration, program, port):
        authority = self._sandbox.control_plane.authority.certificate.read_bytes()
        configuration["metadata"] = {"name": program}
        for hook in configuration["webhooks"]:
            url = f"https://127.0.0.1:{port}{hook['clientConfig']['service']['path']}"
            hook["clientConfig"] = {"url": url, "caBundle": base64.b64encode(authority).decode()}
        return configuration


@cache
def _documents_in(file):
    return list(yaml.load_all(file.read_text(), yaml.CSafeLoader))


def configured(sandbox, api_version, port, **settings):
    """Return the flag of a configuration file under which only the webhooks listen."""
    config = {
        "apiVersion": api_version,
        "kind": "Configuration",
        "webhook": {"host": "127.0.0.1", "port": port},
        "metrics": {"bindAddress": "0"},
        "health": {"healthProbeBindAddress": "0"},
        "leaderElection": {"leaderElect": False},
    }
    file = sandbox.directory / f"{api_version.partition('/')[0]}.json"
    file.write_text(json.dumps(config | settings))
    return f"--config={file}"


async def _jobset(sandbox, port):
    config = configured(sandbox, "config.jobset.x-k8s.io/v1alpha1", port, **_OWN_CERTIFICATE)
    return config, "--leader-elect=false", *_QUIET


async def _lws(sandbox, port):
    return [configured(sandbox, "config.lws.x-k8s.io/v1alpha1", port, **_OWN_CERTIFICATE)]


async def _trainer(sandbox, port):
    version = "config.trainer.kubeflow.org/v1alpha1"
    return [configured(sandbox, version, port, certManagement={"enable": False})]


async def _kueue(sandbox, port):
    settings = _OWN_CERTIFICATE | {
        "integrations": {"frameworks": ["batch/job", "jobset.x-k8s.io/jobset", "pod"]},
        "featureGates": {"VisibilityOnDemand": False},  # It would listen on every address.
    }
    return [configured(sandbox, "config.kueue.x-k8s.io/v1beta2", port, **settings)]


async def _training_operator(sandbox, port):
    await sandbox.add_namespace("kubeflow")
    secret = {"metadata": {"name": "training-operator-webhook-cert"}}
    await sandbox.api.post("/api/v1/namespaces/kubeflow/secrets", secret)
    kinds = (f"--enable-scheme={it}" for it in TRAINING_KINDS)
    return f"--webhook-server-port={port}", *kinds, *_QUIET


async def _mpi_operator(sandbox, port):
    return "--lock-namespace=kube-system", "--kube-api-qps=100", "--kube-api-burst=100"


async def _kuberay(sandbox, port):
    return "--metrics-addr=0", "--health-probe-bind-address=0", "--enable-leader-election=false"


_FLAGS = {
    "jobset": _jobset,
    "lws": _lws,
    "trainer": _trainer,
    "kueue": _kueue,
    "training-operator": _training_operator,
    "mpi-operator": _mpi_operator,
    "kuberay-operator": _kuberay,
}
