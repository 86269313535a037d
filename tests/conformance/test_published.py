"""The examples that each project publishes, from the folder `examples` beside its binary.

Only the real controllers run them. Each pod is given our scheduler's name and one GPU.
"""

import os
import re
from pathlib import Path

import yaml

from gpuyard.model.resources import GPU
from gpuyard.sandbox.kubelet import RUN_FOR
from gpuyard.sandbox.machines import SimulatedNode
from tests.conformance.lifecycle import (
    NEVER_FINISH,
    assert_unharmed,
    our_pods,
    take_everything,
    uids,
    until_finished,
    with_a_guaranteed_team,
)
from tests.support.live import eventually
from tests.support.peers import PROGRAMS

FOLDER = os.environ.get("GPUYARD_PEERS")
NODES, GPUS = 4, 8
LARGE = {"cpu": "1024", "memory": "16Ti", "ephemeral-storage": "16Ti"}
__test__ = bool(FOLDER)


def pytest_generate_tests(metafunc):
    owners = {programs[0] for programs in PROGRAMS.values()}
    files = sorted(it for it in Path(FOLDER).glob("*/examples/*.yaml") if it.parts[-3] in owners)
    metafunc.parametrize("file", files, ids=[f"{it.parts[-3]}/{it.stem}" for it in files])


def send_to_us(part):
    if isinstance(part, dict) and "containers" in (part.get("spec") or {}):
        metadata = part["metadata"] = part.get("metadata") or {}
        metadata["annotations"] = (metadata.get("annotations") or {}) | {RUN_FOR: "never"}
        part["spec"]["schedulerName"] = "gpuyard"
        for amounts in "limits", "requests":
            resources = part["spec"]["containers"][0].setdefault("resources", {})
            resources[amounts] = (resources.get(amounts) or {}) | {GPU: 1}
    elif isinstance(part, dict | list):
        for each in part.values() if isinstance(part, dict) else part:
            send_to_us(each)


async def until_all_run(live, at_least):
    async def verdict():
        seen = [each.status.phase for each in await our_pods(live)]
        return "all run" if len(seen) >= at_least and set(seen) == {"Running"} else seen

    await eventually(verdict, "all run")


async def preempt_and_release(live, other, path, count):
    before = await uids(live)
    preemptors = await take_everything(other)

    async def is_back():
        now = await uids(live)
        return len(now) >= count and now.isdisjoint(before)

    await eventually(is_back)
    await assert_unharmed(live, path)
    await other.delete(*preemptors)
    await until_all_run(live, len(before))


async def test_example_starts_whole_survives_its_preemption_and_finishes(live, submit, file):
    text = file.read_text()
    manifests = [it for it in yaml.safe_load_all(text) if it and it["kind"] in PROGRAMS]
    for each in manifests:
        each["metadata"].pop("namespace", None)
        send_to_us(each)
    path, other = await submit(*manifests), await with_a_guaranteed_team(live, NODES * GPUS)
    await live.start(SimulatedNode("no-gpus", gpus=0))
    said = re.search(r"needs (\d+) pods placed together", await live.until_waiting(""))
    size, count = int(said[1]) if said else 1, len(await our_pods(live))
    if not re.search("minReplicas|LeaderWorkerSet", text):  # Those have elastic pods, or groups.
        assert size == count
    domain = re.search(r"exclusive-topology: (\S+)", text)
    if size > 1 and not domain:
        await live.sandbox.add_nodes(SimulatedNode("small", gpus=size - 1, allocatable=LARGE))
        await live.until_waiting("", saying=f"there is capacity for {size - 1}")
        assert await live.bound() == 0
        await live.sandbox.remove_node("small")

    for name in (f"n{number}" for number in range(NODES)):
        labels = {domain[1]: name} if domain else {}
        await live.sandbox.add_nodes(
            SimulatedNode(name, gpus=GPUS, labels=labels, allocatable=LARGE)
        )
    await until_all_run(live, count)
    kind, spec = manifests[-1]["kind"], manifests[-1]["spec"]
    # KubeRay neither suspends such a RayJob nor replaces its head, so it is the last to be evicted.
    if kind != "RayJob" or spec.get("shutdownAfterJobFinishes"):
        await preempt_and_release(live, other, path, count)
    if kind not in NEVER_FINISH:
        await until_finished(live, path)
