"""`gpuyard record` beside a scheduler, and a replay of what it wrote."""

import asyncio
import csv
import json
from contextlib import asynccontextmanager

import pytest

from gpuyard.sandbox.kubelet import RUN_FOR
from gpuyard.sandbox.machines import SimulatedNode
from gpuyard.sandbox.manifests import claim_spec, claim_template, claiming, pod, queue
from tests.support.command import COMMAND, environment, gpuyard
from tests.support.live import PATIENCE, gang, nodes


@asynccontextmanager
async def recording(kubeconfig, out):
    pipe = asyncio.subprocess.PIPE
    command = *COMMAND, "record", f"--out={out}", f"--kubeconfig={kubeconfig}"
    process = await asyncio.create_subprocess_exec(*command, stderr=pipe, env=environment())
    try:
        assert b"Recording" in await asyncio.wait_for(process.stderr.readline(), PATIENCE)
        yield
    finally:
        process.terminate()
        _, complaints = await process.communicate()
    assert (process.returncode, complaints) == (0, b"")


def placements(path):
    with path.open() as file:
        rows = csv.DictReader(file)
        return sorted((it["job"].split("/")[1], it["node"], it["outcome"]) for it in rows)


async def test_replay_of_a_recording_places_jobs_where_the_live_run_did(live, proxy, tmp_path):
    await live.add_queue("team", guarantee={"gpu": 8})
    await live.start(*nodes(3), SimulatedNode("small", gpus=2, labels={"pool": "small"}))
    await live.sandbox.add_nodes(SimulatedNode("dra", gpus=2, dra=True, labels={"pool": "dra"}))
    await live.create(pod("early", gpus=3))
    await live.until_bound("early")

    async with recording(proxy.kubeconfig, tmp_path / "recording"):
        await live.create(pod("picky", nodeSelector={"pool": "small"}))
        await live.until_bound("picky")
        claimant = claiming("claimant", "two", nodeSelector={"pool": "dra"})
        await live.create(claim_template("two", claim_spec(2)), claimant)
        await live.until_bound("claimant")
        await live.create(pod("short", gpus=8, annotations={RUN_FOR: "2s"}))
        await live.until_bound("short")
        await live.create(*gang("train", 2, gpus=8))
        await live.until_waiting("train")
        await live.create(pod("single", gpus=4))
        await live.until_bound("train", 2)
        await live.create(pod("late", gpus=8))
        await live.until_waiting("late")

    made = sorted(
        (name, each.spec.node_name, "finished" if name == "short" else "running")
        for each in await live.pods()
        if each.spec.node_name and (name := each.metadata.name.split("-")[0])
    )
    out = tmp_path / "report"
    done = await asyncio.to_thread(
        gpuyard, "replay", tmp_path / "recording", "--out", out, "--json"
    )
    assert "6 of 7 jobs had not finished" in done.stderr and done.stderr.count("\n") == 1
    assert len(made) == 7 and placements(out / "actual/runs.csv") == made
    # The replay runs a little ahead, so the others' known work ends in time for the last to start.
    replayed = [it for it in placements(out / "gpuyard/runs.csv") if it[0] != "late"]
    assert replayed == [(*where, how.replace("running", "truncated")) for *where, how in made]
    ours, actual = json.loads(done.stdout)["policies"].values()
    assert (ours["gpuHours"], actual["waiting"]) == (pytest.approx(actual["gpuHours"], abs=1e-3), 1)
    assert {call.method for call in proxy.calls} == {"GET"}


async def test_kais_queue_and_fractions_meet_the_queues_that_are_imported_later(live, tmp_path):
    await live.sandbox.add_nodes(*nodes(1))
    theirs = {"gpus": 0, "nodeName": "n0", "schedulerName": "kai-scheduler"}
    theirs["annotations"] = {"gpu-fraction": "0.5"}
    await live.create(
        pod("a", labels={"kai.scheduler/queue": "vision"}, **theirs), pod("b", **theirs)
    )
    folder, overrides = tmp_path / "recording", tmp_path / "queues.json"
    given = f"--kubeconfig={live.sandbox.kubeconfig}", "--duration=0"
    await asyncio.to_thread(gpuyard, "record", "--out", folder, *given)
    items = [queue("vision"), queue("rest", namespaces=[live.namespace])]
    overrides.write_text(json.dumps({"kind": "List", "items": items}))

    done = await asyncio.to_thread(
        gpuyard, "replay", folder, "-f", overrides, "--out", tmp_path, "--json"
    )
    replayed, actual = json.loads(done.stdout)["policies"].values()
    assert (set(replayed["byQueue"]), actual["gpusHeldAtEnd"]) == ({"vision", "rest"}, 1)
