"""Each page's steps, taken in order on the sandbox.

The manual's own `kubectl wait` lines, and the output that it shows, say what must come of them.
"""

import asyncio
import re
from contextlib import asynccontextmanager, nullcontext
from functools import partial

import pytest
import yaml

from gpuyard.kube.api.operator_configs import path_of
from gpuyard.kube.api.pauses import set_paused
from gpuyard.kube.translate import cards
from gpuyard.model.pause import Pause
from gpuyard.replay.inputs.scenario import load_scenario
from gpuyard.sandbox.cluster_api import MachineDeployment
from gpuyard.sandbox.gpu_operator import MIG_LAYOUTS
from gpuyard.sandbox.machines import SimulatedNode, gpu_nodes
from gpuyard.sandbox.manifests import pod
from tests.docs import manual
from tests.docs.manual import PAGES
from tests.docs.shell import Shell, is_run
from tests.support.live import FAST, Live, eventually

# What the scenarios of the reference suppose that the reader has.
READERS_FILES = {
    "jobs.csv": "name,submit,duration,gpus\na,0,1h,1\n",
    "runs.csv": "job,start,end,outcome\na,0,3600,finished\n",
    "conv.csv": "time,input_tokens,output_tokens\n0,1000,200\n",
    "queues.yaml": "{apiVersion: gpuyard.io/v1alpha1, kind: GpuQueue, metadata: {name: default}}",
}


def has_steps(page):
    has_yaml = any(block.language == "yaml" for block in manual.blocks(page))
    return has_yaml or any(map(is_run, manual.commands(page)))


@pytest.fixture(scope="module")
async def controller(sandbox, tmp_path_factory):
    """One for all the pages, since it takes longer to start than most of them to run."""
    audit = tmp_path_factory.mktemp("controller") / "audit.jsonl"
    flags = await sandbox.add_operator_configs()
    layouts = (await sandbox.api.get(path_of(MIG_LAYOUTS), dict))["data"]
    activator, found_at = await sandbox.start_activator()
    process = await sandbox.start_controller(*flags, *FAST, found_at, f"--audit-log={audit}")
    yield sandbox.controller_address.removeprefix("http://"), audit
    process.kill()
    activator.kill()
    await sandbox.api.patch(path_of(MIG_LAYOUTS), {"data": layouts})
    assert "Traceback" not in process.log.read_text()


@pytest.fixture(scope="module", autouse=True)
async def cluster_api(sandbox):
    """As with `gpuyard sandbox --cluster-api`, though its nodes come at once."""
    burst = MachineDeployment(sandbox, "default", "burst", SimulatedNode(""), start_time=0)

    async def run():  # No page waits for this, since a new CRD takes seconds to accept objects.
        await burst.create()
        await burst.run()

    running = asyncio.create_task(run())
    yield
    running.cancel()
    await sandbox.kubectl("delete", "machinedeployments,machines", "-n", "default", "--all")


@pytest.fixture
async def shell(live, controller, programs, helm, tmp_path):
    address, audit = controller
    (tmp_path / "audit.jsonl").symlink_to(audit)
    tools = {"kubectl": programs["kubectl"], "helm": helm.program}
    yield Shell(live, tmp_path, tools, address)
    await set_paused(live.api, list(Pause), False)
    await live.api.delete(f"/api/v1/namespaces/{cards.NAMESPACE}/pods", {"gracePeriodSeconds": 0})


@asynccontextmanager
async def namespaces(names, live):
    """The page makes these."""
    try:
        yield
    finally:
        for name in names:
            await Live(live.sandbox, name).clean_up()


@asynccontextmanager
async def no_nodes(live):
    """As with `gpuyard sandbox --nodes 0`."""
    await live.api.delete("/api/v1/nodes")
    yield


@asynccontextmanager
async def dra_nodes(live):
    """As with `gpuyard sandbox --dra`."""
    await live.api.delete("/api/v1/nodes")
    await live.sandbox.add_nodes(*gpu_nodes(4, dra=True))
    yield


@asynccontextmanager
async def examples_run(live):
    """The README's steps wait for nothing."""
    yield
    await live.until_running("train", 4)
    for name in "research", "vision", "speech":
        status = await eventually(partial(live.queue_status, name))
        assert {each["status"] for each in status["conditions"]} == {"True"}


@asynccontextmanager
async def old_cluster(live):
    """A team with a quota, and a pod that another scheduler has placed."""
    await live.sandbox.kubectl("delete", "resourcequotas,hpa", "-A", "--all")  # Other tests'.
    await live.sandbox.add_namespace("nlp")
    team = Live(live.sandbox, "nlp")
    await team.create(pod("old", schedulerName="default-scheduler", nodeName="gpu-3"))
    quota = {"metadata": {"name": "gpus"}, "spec": {"hard": {"requests.nvidia.com/gpu": "8"}}}
    await live.api.post(f"{team.path}/resourcequotas", quota)
    try:
        yield
    finally:
        await team.clean_up()
        await live.api.delete(team.path)


SETTINGS = {
    "README.md": examples_run,
    "docs/teams.md": partial(namespaces, ["vision", "speech"]),
    "docs/tenants.md": partial(namespaces, ["lab"]),
    "docs/burst.md": no_nodes,
    "docs/dra.md": dra_nodes,
    "docs/move.md": old_cluster,
}


@pytest.mark.parametrize("page", [page for page in PAGES if has_steps(page)])
async def test_steps_work_as_written(live, shell, page):
    await live.sandbox.add_nodes(*gpu_nodes(4))
    printed = ""
    async with SETTINGS.get(page, nullcontext)(live):
        for block in manual.blocks(page):
            if block.file:
                (shell.folder / block.file).write_text(block.text)
            elif block.language == "yaml":
                await try_aside(shell, block.text)
            elif block.language == "sh":
                run = filter(is_run, manual.commands_in(block))
                printed = "".join([await shell.run(command) for command in run])
            elif block.is_output:
                assert words(block.text) in words(printed)


async def try_aside(shell, text):
    """YAML that no step uses is a manifest that the API server takes, or else a scenario."""
    if "kind" in next(yaml.safe_load_all(text)):
        await shell.run("kubectl apply --dry-run=server --validate=strict -f -", given=text)
        return
    for name, content in (READERS_FILES | {"scenario.yaml": text}).items():
        (shell.folder / name).write_text(content)
    load_scenario(shell.folder / "scenario.yaml", None, None)


def words(text):
    return re.sub(r"test-\d+", "default", " ".join(text.split()))
