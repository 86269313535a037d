"""`gpuyard record` beside a scheduler, and a replay of what it wrote."""

import asyncio
import csv
import json
from contextlib import asynccontextmanager

import pytest

from gpuyard.kube.api.resources.gpu_queue import QUEUES
from gpuyard.model.selectors import HOSTNAME
from gpuyard.replay.inputs.scenario import load_scenario
from gpuyard.replay.model.changes import BudgetChange, Drain, JobChange
from gpuyard.replay.model.submission import Submitter
from gpuyard.sandbox.kubelet import RUN_FOR, STOP_AFTER
from gpuyard.sandbox.machines import SimulatedNode
from gpuyard.sandbox.manifests import claim_spec, claim_template, claiming, job, pod, queue
from tests.support.command import COMMAND, environment, gpuyard
from tests.support.live import PATIENCE, eventually, gang, nodes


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
        gpuyard, "replay", tmp_path / "recording", "--policy=gpuyard", "--out", out, "--json"
    )
    assert "6 of 7 jobs had not finished" in done.stderr and done.stderr.count("\n") == 2
    assert "The ResourceClaims of 1 job are recorded as plain GPUs" in done.stderr
    assert len(made) == 7 and placements(out / "actual/runs.csv") == made
    # The replay runs a little ahead, so the others' known work ends in time for the last to start.
    replayed = [it for it in placements(out / "gpuyard/runs.csv") if it[0] != "late"]
    assert replayed == [(*where, how.replace("running", "truncated")) for *where, how in made]
    ours, actual = json.loads(done.stdout)["policies"].values()
    assert (ours["gpuHours"], actual["waiting"]) == (pytest.approx(actual["gpuHours"], abs=1e-3), 1)
    assert {call.method for call in proxy.calls} == {"GET"}


async def test_replay_of_a_run_with_changes_gives_its_delay_and_evictions(live, tmp_path):
    """A guarantee is given on n0, a priority is raised on n1, and n2 is cordoned for a while."""

    def work(name, node, team, gpus, run_for=None):
        marks = {STOP_AFTER: "1h"} | ({RUN_FOR: run_for} if run_for else {})
        spec = {"nodeSelector": {HOSTNAME: node}, "terminationGracePeriodSeconds": 4}
        return job(pod(name, gpus, {"queue": team}, annotations=marks, **spec))

    for team in "lender", "owner", "ranked":
        await live.add_queue(team, minRuntime="1s", maxPriority=1000 * (team == "ranked"))
    await live.start(*nodes(3))
    async with recording(live.sandbox.kubeconfig, tmp_path / "recording"):
        await live.api.patch("/api/v1/nodes/n2", {"spec": {"unschedulable": True}})
        await live.create(*(work(f"low-a{it}", "n0", "lender", 4) for it in range(2)))
        await live.create(*(work(f"low-b{it}", "n1", "ranked", 4) for it in range(2)))
        await live.until_running("low", 4)
        await live.create(
            work("new-owner", "n0", "owner", 8, "7s"),
            work("new-urgent", "n1", "ranked", 8, "7s"),
            work("new-barred", "n2", "lender", 8, "7s"),
        )
        await asyncio.sleep(15)  # The waits must be long beside a busy machine's lags.
        await live.api.patch(f"{QUEUES}/owner", {"spec": {"guarantee": {"gpu": 8}}})
        raised = {"metadata": {"labels": {"priorityClassName": "build"}}}
        await live.api.patch(f"/apis/batch/v1/namespaces/{live.namespace}/jobs/new-urgent", raised)
        await live.until_running("low", 0)
        await live.api.patch("/api/v1/nodes/n2", {"spec": {"unschedulable": False}})
        await live.until_running("low", 4)
        await live.until_running("new", 0)

    given = "--policy=gpuyard", "--out", tmp_path / "report", "--json"
    done = await asyncio.to_thread(gpuyard, "replay", tmp_path / "recording", *given)
    ours, actual = json.loads(done.stdout)["policies"].values()
    assert ours["evictions"] == actual["evictions"] == 4
    assert ours["delay"]["mean"] == pytest.approx(actual["delay"]["mean"], rel=0.1)


async def test_constraints_holds_budgets_and_drains_are_kept_or_counted(live, tmp_path, caplog):
    def term(app):
        return {"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": {"app": app}}}

    required = "requiredDuringSchedulingIgnoredDuringExecution"
    spread = term("own") | {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}
    affinity = {"podAntiAffinity": {required: [term("own")]}}
    affinity["podAffinity"] = {required: [term("cache")]}
    labels = {"app": "own", "tier": "gold", "unused": "x"}
    picky = pod("picky", labels=labels, affinity=affinity, topologySpreadConstraints=[spread])
    picky["spec"]["containers"][0]["ports"] = [{"containerPort": 80, "hostPort": 8080}]
    guard = {"selector": {"matchLabels": {"tier": "gold"}}, "minAvailable": 1}
    await live.sandbox.add_nodes(*nodes(1))
    async with recording(live.sandbox.kubeconfig, tmp_path):
        await live.api.post(
            f"/apis/policy/v1/namespaces/{live.namespace}/poddisruptionbudgets",
            {"metadata": {"name": "guard"}, "spec": guard},
        )
        await live.create(
            pod("cache", 0, labels={"app": "cache"}, schedulerName="other"),
            picky,
            pod("held", keys={"hold": "true"}),
            pod("gated", schedulingGates=[{"name": "example.com/data"}]),
            pod("queued", schedulingGates=[{"name": "kueue.x-k8s.io/admission"}]),
            pod("invalid", keys={"expected-runtime": "soon"}),
            pod("drained", nodeName="n0"),
        )
        await live.until_running("drained")
        await live.api.patch("/api/v1/nodes/n0", {"spec": {"unschedulable": True}})
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "drained"}}
        await live.api.post(f"{live.path}/pods/drained/eviction", eviction)
        await eventually(lambda: "Drain" in (tmp_path / "changes.jsonl").read_text())

    scenario = load_scenario(tmp_path, None, None)
    (found,) = (it for it in scenario.jobs if it.pod_name == "picky")
    (replayed,) = Submitter(scenario).pods(found, 0, 0, 0)
    kept = replayed.constraints
    assert replayed.labels == {"app": "own", "tier": "gold"} and not kept.affinity
    assert [it.peers.namespaces for it in (*kept.anti_affinity, *kept.preferred_spread)] == [
        {replayed.namespace}
    ] * 2
    assert [it.name for it in kept.exclusive_resources] == ["host port 8080/TCP"]

    def names(kind):
        return {it.name.rpartition("/")[2] for it in scenario.changes if isinstance(it, kind)}

    assert names(JobChange) == {"held", "gated"}
    assert (names(BudgetChange), names(Drain)) == ({"guard"}, {"n0"})
    assert "constraints of 1 job are not" in caplog.text and "1 pod with invalid" in caplog.text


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
        gpuyard, "replay", folder, "-f", overrides, "--policy=gpuyard", "--out", tmp_path, "--json"
    )
    replayed, actual = json.loads(done.stdout)["policies"].values()
    assert (set(replayed["byQueue"]), actual["gpusHeldAtEnd"]) == ({"vision", "rest"}, 1)
