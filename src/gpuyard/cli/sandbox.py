"""`gpuyard sandbox`"""

import shlex
from typing import Annotated

import typer

from gpuyard.cli.signals import run_interruptibly


def sandbox(
    nodes: Annotated[int, typer.Option(min=0, max=5000, help="How many GPU nodes.")] = 4,
    gpus: Annotated[int, typer.Option(min=0, max=1024, help="GPUs on each node.")] = 8,
    controller: Annotated[bool, typer.Option(help="Run gpuyard in it too.")] = True,
) -> None:
    """Start a real control plane with simulated GPU nodes, and leave it running until Ctrl-C."""
    from gpuyard.cli.console import output
    from gpuyard.sandbox.cluster import open_sandbox
    from gpuyard.sandbox.machines import gpu_nodes
    from gpuyard.sandbox.programs import find_programs

    programs = find_programs()

    async def keep_open() -> None:
        async with open_sandbox(programs) as box:
            await box.add_nodes(*gpu_nodes(nodes, gpus))
            if controller:
                await box.start_controller()
            output.print(
                f"The sandbox is up, with {nodes} nodes of {gpus} GPUs. In another terminal:\n\n"
                f"  export KUBECONFIG={shlex.quote(str(box.kubeconfig))}\n"
                f"  export PATH={shlex.quote(str(programs['kubectl'].parent))}:$PATH\n"
                "  kubectl get nodes\n\n"
                f"Logs are in {box.directory}. Ctrl-C stops it and removes everything."
            )
            await box.until_failure()

    run_interruptibly(keep_open, exit_code=0)
