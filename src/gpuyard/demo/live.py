"""The story, with real Jobs on the sandbox. Each step waits until the cluster bears it out."""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from gpuyard.demo.narrator import GPUS, NODES, Holding, Narrator
from gpuyard.errors import GpuyardError
from gpuyard.kube.amounts import pod_amounts
from gpuyard.kube.objects import PodObject
from gpuyard.model.resources import GPU
from gpuyard.sandbox.cluster import Sandbox, open_sandbox
from gpuyard.sandbox.machines import gpu_nodes
from gpuyard.sandbox.manifests import job, pod
from gpuyard.sandbox.programs import Programs

T = TypeVar("T")

_PATIENCE = 45.0
_TIME_TO_READ = 1.0


async def tell(narrator: Narrator, programs: Programs) -> None:
    narrator.aside(f"Starting etcd, Kubernetes and gpuyard, with {NODES} simulated GPU nodes...")
    async with open_sandbox(programs) as sandbox:
        await sandbox.add_nodes(*gpu_nodes(NODES, GPUS))
        await sandbox.start_controller()
        await _gang_scene(narrator, _Stage(sandbox, narrator))
    narrator.say("To try it with your own kubectl: gpuyard sandbox")


async def _gang_scene(narrator: Narrator, stage: "_Stage") -> None:
    sandbox = stage.sandbox
    narrator.scene("A gang starts whole, or not at all")
    narrator.say("A notebook takes one GPU.")
    await sandbox.create(job(pod("notebook", gpus=1)))
    await stage.show(notebook=1)

    narrator.say(
        "Then comes train: a gang of 4 pods with 8 GPUs each. Three would fit. None starts."
    )
    await sandbox.create(job(pod("train", gpus=8, keys={"gang-size": "4"}), pods=4))
    narrator.quote("train", await stage.message("train", "Unschedulable"))

    narrator.say("It holds nothing while it waits, so a sweep can use the room.")
    await sandbox.create(job(pod("sweep", gpus=2), pods=5))
    await stage.show(notebook=1, sweep=5)

    narrator.say("The notebook and the sweep are stopped, and all 4 pods of train start together.")
    await sandbox.kubectl("delete", "job", "notebook", "sweep")
    await stage.show(train=4)


class _Stage:
    def __init__(self, sandbox: Sandbox, narrator: Narrator) -> None:
        self.sandbox, self._narrator = sandbox, narrator

    async def show(self, **running: int) -> None:
        """Wait until just these Jobs run, with this many pods each."""

        def holdings(pods: list[PodObject]) -> list[Holding] | None:
            held = [
                Holding(each.spec.node_name, _job_of(each), pod_amounts(each, [])[GPU])
                for each in pods
                if each.status.phase == "Running"
            ]
            return held if Counter(each.job for each in held) == Counter(running) else None

        self._narrator.show(await self._until(holdings, f"these pods to run: {running}"))
        await asyncio.sleep(_TIME_TO_READ)

    async def message(self, name: str, reason: str) -> str:
        def said(pods: list[PodObject]) -> str | None:
            shown = (each.condition("PodScheduled") for each in pods if _job_of(each) == name)
            return next((each.message for each in shown if each and each.reason == reason), None)

        return await self._until(said, f"{name} to be {reason}")

    async def _until(self, found: Callable[[list[PodObject]], T | None], what: str) -> T:
        try:
            async with asyncio.timeout(_PATIENCE):
                while (result := found(await self.sandbox.all_pods())) is None:  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
        except TimeoutError:
            raise GpuyardError(f"the demo waited in vain for {what}") from None
        return result


def _job_of(pod: PodObject) -> str:
    return pod.metadata.labels["batch.kubernetes.io/job-name"]
