"""The command `gpuyard sandbox`."""

import asyncio
import shlex
from typing import Annotated

import typer

from gpuyard.cli.signals import run_interruptibly

_START_TIME = 10.0
_MOST_EXPORTERS = 64


def sandbox(
    nodes: Annotated[
        int, typer.Option(min=0, max=5000, help="How many GPU nodes, each with 96 CPUs and 1 TiB.")
    ] = 4,
    gpus: Annotated[int, typer.Option(min=0, max=1024, help="GPUs on each node.")] = 8,
    controller: Annotated[
        bool, typer.Option(help="Run gpuyard and its activator in it too.")
    ] = True,
    cluster_api: Annotated[
        bool,
        typer.Option(
            "--cluster-api",
            help="Add the MachineDeployment default/burst, for a GpuPool. Its nodes take 10 s.",
        ),
    ] = False,
    dra: Annotated[
        bool,
        typer.Option("--dra", help="Have the nodes offer their GPUs as ResourceSlices alone."),
    ] = False,
) -> None:
    """Start a real control plane with simulated GPU nodes, and leave it running until Ctrl-C."""
    from gpuyard.cli.console import output
    from gpuyard.kube.api.resources.roles import roles
    from gpuyard.model.units import counted
    from gpuyard.sandbox.cluster import open_sandbox
    from gpuyard.sandbox.cluster_api import MachineDeployment
    from gpuyard.sandbox.dra_driver import api_flags
    from gpuyard.sandbox.machines import SimulatedNode, gpu_nodes
    from gpuyard.sandbox.processes import free_ports
    from gpuyard.sandbox.programs import find_programs

    programs = find_programs()

    async def keep_open() -> None:
        async with open_sandbox(programs, api_flags(programs) if dra else None) as box:
            await box.add_nodes(*(machines := gpu_nodes(nodes, gpus, dra)))
            if dra:
                await box.add_device_classes()
            await box.create(*roles())
            flags = await box.add_operator_configs()
            if not dra:  # The simulated exporter knows only the device plugin's GPUs.
                await box.add_exporters(*(each.name for each in machines[:_MOST_EXPORTERS]))
            burst = MachineDeployment(
                box, "default", "burst", SimulatedNode("", gpus, dra=dra), _START_TIME
            )
            if cluster_api:
                await burst.create()
            if controller:
                _, activator = await box.start_activator()
                flags = [*flags, activator, f"--history=sqlite:///{box.directory / 'history.db'}"]
                await box.start_controller(*flags, f"--webhook=127.0.0.1:{free_ports(1)[0]}")
            dashboard = f"The dashboard is at {box.controller_address}/\n" if controller else ""
            output.print(
                f"The sandbox is up, with {counted(nodes, 'node')} of {counted(gpus, 'GPU')}. "
                "In another terminal:\n\n"
                f"  export KUBECONFIG={shlex.quote(str(box.kubeconfig))}\n"
                f"  export PATH={shlex.quote(str(programs['kubectl'].parent))}:$PATH\n"
                "  kubectl get nodes\n\n"
                f"{dashboard}Logs are in {box.directory}. Ctrl-C stops it and removes everything."
            )
            await asyncio.gather(box.until_failure(), *([burst.run()] if cluster_api else []))

    run_interruptibly(keep_open, exit_code=0)
