"""The sandbox as a whole."""

import asyncio
import json
import random
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from ipaddress import IPv4Address
from itertools import count
from pathlib import Path
from typing import NoReturn

import yaml

from gpuyard.documents import Manifest
from gpuyard.errors import GpuyardError
from gpuyard.kube.api import dra
from gpuyard.kube.api.objects import Fields, Object, PodObject
from gpuyard.kube.api.operator_configs import MIG_FILE, path_of
from gpuyard.kube.api.resources.crds import definitions
from gpuyard.kube.api.routes import REPORT_PORT
from gpuyard.kube.client.credentials import load_credentials
from gpuyard.kube.client.rest import Api, ApiError
from gpuyard.model.resources import GPU
from gpuyard.sandbox import dra_driver
from gpuyard.sandbox.control_plane import ControlPlane, answers
from gpuyard.sandbox.dcgm_exporter import exporter_pod
from gpuyard.sandbox.gpu_operator import MIG_LAYOUTS, OPERATORS, SHARINGS, GpuOperator
from gpuyard.sandbox.kubelet import Kubelet
from gpuyard.sandbox.machines import SimulatedNode
from gpuyard.sandbox.processes import Process, Processes, free_ports
from gpuyard.sandbox.programs import Programs
from gpuyard.sandbox.service_proxy import ServiceProxy

_FIRST_NODE_ADDRESS = IPv4Address("127.64.0.1")
_FIRST_ACTIVATOR_ADDRESS = IPv4Address("127.66.0.1")


class _Pods(Fields):
    items: list[PodObject]


class Sandbox:
    """A running control plane, with methods to add simulated nodes, objects and controllers."""

    def __init__(
        self, programs: Programs, processes: Processes, control_plane: ControlPlane, api: Api
    ) -> None:
        self._programs, self._processes = programs, processes
        self.control_plane, self.api = control_plane, api
        self.directory, self.kubeconfig = processes.directory, control_plane.kubeconfig
        self.controller_kubeconfig = self.activator_kubeconfig = self.kubeconfig
        self.kubelet = Kubelet(api)
        self.controller_address: str | None = None
        """The URL of the controller that started last."""
        self._defined: set[str] = set()
        self._addresses = (str(_FIRST_NODE_ADDRESS + number) for number in count())

    async def add_nodes(self, *nodes: SimulatedNode) -> None:
        manifests = [node.manifest(next(self._addresses)) for node in nodes]
        await asyncio.gather(*(self.api.post("/api/v1/nodes", each) for each in manifests))
        if slices := [each for node in nodes if node.dra for each in dra_driver.slices_of(node)]:
            await self.add_device_classes()
            await asyncio.gather(*(self.api.post(dra.SLICES, each) for each in slices))

    async def add_device_classes(self) -> None:
        for each in dra_driver.device_classes():
            with suppress(ApiError):  # It is there already.
                await self.api.post(dra.CLASSES, each)

    async def add_operator_configs(self) -> list[str]:
        """Create the GPU Operator's namespace and ConfigMaps. Return the flags that name them."""
        sliced = {"timeSlicing": {"resources": [{"name": GPU, "replicas": 4}]}}
        flags = {"migStrategy": "none"}  # As in NVIDIA's example. The Operator overrides it.
        data = {
            MIG_LAYOUTS: {MIG_FILE: "version: v1\nmig-configs:\n"},
            SHARINGS: {"four-ways": json.dumps({"flags": flags, "sharing": sliced})},
        }
        with suppress(ApiError):  # They are there already.
            await self.add_namespace(OPERATORS)
            for key, files in data.items():
                path, _, name = path_of(key).rpartition("/")
                await self.api.post(path, {"metadata": {"name": name}, "data": files})
        layouts = f"--mig-config={MIG_LAYOUTS}", "--mig-config-delay=0"
        return [*layouts, f"--sharing-config={SHARINGS}", f"--dcgm-namespace={OPERATORS}"]

    async def add_exporters(self, *nodes: str) -> None:
        path = f"/api/v1/namespaces/{OPERATORS}/pods"
        await asyncio.gather(*(self.api.post(path, exporter_pod(node)) for node in nodes))

    async def annotate_node(self, name: str, key: str, value: str | None) -> None:
        await self.api.patch(f"/api/v1/nodes/{name}", {"metadata": {"annotations": {key: value}}})

    async def remove_node(self, name: str) -> None:
        """Delete a node and its pods, as happens once a cloud has ended the machine."""
        await self.api.delete(f"/api/v1/nodes/{name}")
        with suppress(ApiError):  # An older API server has no DRA.
            await self.api.delete(f"{dra.SLICES}?fieldSelector=spec.nodeName%3D{name}")
        for pod in await self.pods():
            if pod.spec.node_name == name:
                await self.api.delete(pod.path, {"gracePeriodSeconds": 0})

    async def define(self, *definitions: Manifest) -> None:
        if new := [each for each in definitions if each["metadata"]["name"] not in self._defined]:
            await self.create(*new)
            names = [each["metadata"]["name"] for each in new]
            # `kubectl wait` fails on a CRD that has no conditions yet.
            for name in names:
                await self.control_plane.running["kube-apiserver"].until(
                    partial(self._serves, name)
                )
            self._defined.update(names)

    async def _serves(self, definition: str) -> bool:
        path = f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{definition}"
        conditions = (await self.api.get(path, dict))["status"]["conditions"] or ()
        return any(it["type"] == "Established" and it["status"] == "True" for it in conditions)

    async def add_namespace(self, name: str) -> None:
        await self.api.post("/api/v1/namespaces", {"metadata": {"name": name}})
        await self.until_usable(name)

    async def until_usable(self, namespace: str) -> None:
        """Wait for a namespace's default service account, without which pods are refused."""

        async def has_account() -> bool:
            path = f"/api/v1/namespaces/{namespace}/serviceaccounts/default"
            try:
                return bool(await self.api.get(path, Object))
            except ApiError:
                return False

        await self.control_plane.running["kube-controller-manager"].until(has_account)

    async def pods(self, namespace: str | None = None) -> list[PodObject]:
        scope = f"/namespaces/{namespace}" if namespace else ""
        return (await self.api.get(f"/api/v1{scope}/pods", _Pods)).items

    async def expose(self, app: str, namespace: str, port: int = 8000) -> str:
        """Give a Deployment a Service, and return its URL."""
        spec = {"selector": {"app": app}, "ports": [{"port": port}]}
        path = f"/api/v1/namespaces/{namespace}/services"
        made = json.loads(await self.api.post(path, {"metadata": {"name": app}, "spec": spec}))
        return f"http://{made['spec']['clusterIP']}:{port}"

    async def kubectl(self, *arguments: str, given: str = "") -> str:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            self._programs["kubectl"],
            f"--kubeconfig={self.kubeconfig}",
            *arguments,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env=self._processes.environment,
        )
        output, errors = await process.communicate(given.encode())
        if process.returncode:
            raise GpuyardError(f"kubectl {' '.join(arguments)}: {errors.decode().strip()}")
        return output.decode()

    async def create(self, *manifests: Manifest, namespace: str = "default") -> None:
        items = json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
        await self.kubectl("create", "-n", namespace, "-f", "-", given=items)

    def launch_controller(
        self, *flags: str, kubeconfig: Path | None = None, module: Sequence[str] = ("gpuyard",)
    ) -> tuple[Process, str]:
        """Start `gpuyard run` without waiting. Return it, and the URL that it will serve.

        `module` is what follows `python -m`, up to `run`.
        """
        listen = f"127.0.0.1:{free_ports(1)[0]}"
        kubeconfig = kubeconfig or self.controller_kubeconfig
        given = f"--listen={listen}", f"--kubeconfig={kubeconfig}", *flags
        process = self._processes.start("gpuyard", sys.executable, "-m", *module, "run", *given)
        return process, f"http://{listen}"

    async def start_controller(
        self, *flags: str, kubeconfig: Path | None = None, module: Sequence[str] = ("gpuyard",)
    ) -> Process:
        process, address = self.launch_controller(*flags, kubeconfig=kubeconfig, module=module)
        await process.until(lambda: answers(f"{address}/readyz"))
        self.controller_address = address
        return process

    async def start_activator(self, host: str | None = None) -> tuple[Process, str]:
        """Start `gpuyard activator`. Return it, and the flag that tells a controller of it."""
        # An address of its own, so that its ports are free whatever else runs here.
        host = host or str(_FIRST_ACTIVATOR_ADDRESS + random.randrange(2**16 - 2))
        listen = f"{host}:{REPORT_PORT}"
        given = "activator", f"--listen={listen}", f"--kubeconfig={self.activator_kubeconfig}"
        process = self._processes.start("activator", sys.executable, "-m", "gpuyard", *given)
        await process.until(lambda: answers(f"http://{listen}/readyz"))
        return process, f"--activator={listen}"

    async def until_failure(self) -> NoReturn:
        while True:
            for process in self._processes.started:
                if process.handle.poll() is not None:
                    raise process.failure("has stopped")
            await asyncio.sleep(1)


async def _run_machines(sandbox: Sandbox) -> None:
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(sandbox.kubelet.run())
        tasks.create_task(GpuOperator(sandbox.api, sandbox.kubelet.devices).run())
        tasks.create_task(ServiceProxy(sandbox.api, sandbox.kubelet.ready_pods).run())


@asynccontextmanager
async def open_sandbox(
    programs: Programs, api_flags: Mapping[str, object] | None = None
) -> AsyncIterator[Sandbox]:
    with Processes() as processes:
        control_plane = ControlPlane(programs, processes, api_flags)
        await control_plane.start()
        async with Api(load_credentials(control_plane.kubeconfig)) as api:
            sandbox = Sandbox(programs, processes, control_plane, api)
            machines = asyncio.create_task(_run_machines(sandbox))
            try:
                await sandbox.define(*yaml.safe_load_all(definitions()))
                await sandbox.until_usable("default")
                yield sandbox
            finally:
                if not machines.cancel():
                    machines.result()  # It has crashed.
                await asyncio.wait([machines])
