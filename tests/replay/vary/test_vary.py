"""One scenario over several values."""

import json
import re
from collections import Counter

import pytest

from gpuyard.replay.logged import Warnings
from gpuyard.replay.model.trace import NodeLifetime, Scenario, machine
from gpuyard.replay.sources import Sources
from gpuyard.replay.vary.nodes import resized
from gpuyard.replay.vary.variants import Variation, variants_of
from tests.support.replays import POOL, SERVICE, Replays

QUEUE = "---\n{{kind: GpuQueue, metadata: {{name: {}}}, spec: {{{}}}}}\n"
SCALER = """---
kind: InferenceScaler
metadata: {name: talk}
spec: {scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: talk}, maxReplicas: 4,
       slo: {ttft: 1s, itl: 50ms}}
"""
EVERYTHING = f"""
nodes: [{{count: 2, gpus: 8, model: H100}}, {{gpus: 4, model: L4}}]
jobs: jobs.csv
manifests: all.yaml
failures: [{{node: node-2, gpu: 0, at: 1h}}]
services: [{SERVICE}, {{name: talk, rates: rates.csv, profile: triton-50ms}}]
"""


@pytest.fixture
def replays(tmp_path):
    return Replays(tmp_path)


@pytest.fixture
def everything(replays):
    manifests = POOL + SCALER + QUEUE.format("x", "limit: {gpu: 16, cpu: 9}")
    manifests += QUEUE.format("x.v2", "")
    replays.write({"scenario.yaml": EVERYTHING, "all.yaml": manifests})
    return replays


def along(curve, figure, policy):
    return [figure(point["summary"]["policies"][policy]) for point in curve["points"]]


def test_each_value_has_the_figures_of_a_replay_of_its_own(replays):
    curve = replays.summary(flags=["--vary=nodes=1,3", "--workers=4"])
    assert curve == json.loads((replays.out / "curve.json").read_text())
    assert (curve["field"], [it["value"] for it in curve["points"]]) == ("nodes", ["1", "3"])
    assert along(curve, lambda it: it["delay"]["p95"] < 3600, "backfill") == [False, True]
    alone = replays.summary("{nodes: [{count: 3, gpus: 8}], jobs: jobs.csv}", ["--workers=1"])
    assert curve["points"][1]["summary"] == alone


@pytest.mark.parametrize("nodes", ["name,gpus\ng1,8\n", None])
def test_nodes_of_a_table_or_guessed_ones_are_varied(replays, nodes):
    rows = (f"{n}|1000000000|10000000{n}0|10000000{n + 1}0|gres/gpu=8|g1\n" for n in range(3))
    export = "JobID|Submit|Start|End|AllocTRES|NodeList\n" + "".join(rows)
    replays.write({"sacct.txt": export, "nodes.csv": nodes or ""})
    flags = ["--nodes", replays.folder / "nodes.csv"] if nodes else []
    flags += "--jobs", replays.folder / "sacct.txt", "--vary", "nodes=1,2,3", "--policy=fifo"
    done = replays.run(*flags)
    assert re.findall(r"(\d) +fifo +3 +(\d+) s", done.stdout) == [
        ("1", "10"),
        ("2", "3"),
        ("3", "0"),
    ]
    assert done.stderr.count("No nodes were given") == (0 if nodes else 1)
    assert ("No nodes were given" in replays.report()) == (not nodes)
    assert replays.report().count("<svg") == 4


def test_a_guarantee_shows_the_delay_of_its_queue_and_of_those_under_it(replays):
    queues = QUEUE.format("top", "") + QUEUE.format("y", "parent: top, guarantee: {gpu: 8}")
    scenario = "{nodes: [{count: 2, gpus: 8}], jobs: jobs.csv, manifests: queues.yaml}"
    flags = ["--policy=stack", "--vary=queues.top.guarantee=0,8"]
    curve = replays.summary(scenario, flags, {"queues.yaml": queues})
    assert [it["queue"]["stack"]["delay"]["mean"] for it in curve["points"]] == [3000, 30]
    assert [it["otherQueues"]["stack"]["evictions"] for it in curve["points"]] == [0, 1]
    assert "<h2>Queue top</h2>" in replays.report()


def test_checkpoints_save_lost_work_and_each_value_states_its_own_assumption(replays):
    files = {"jobs.csv": "name,submit,duration,gpus,priority\na,0,2h,8,0\nb,1h,1m,8,9\n"}
    curve = replays.summary(
        flags=["--policy=stack", "--vary", "checkpointInterval = never, 25m"], files=files
    )
    never, often = along(curve, lambda it: it["gpuHoursLost"], "stack")
    assert never - often == pytest.approx(8 * 50 / 60, abs=0.01)
    assert re.search("With checkpointInterval=25m: .* every 25 min", replays.report())


def test_services_and_pools_have_tables_of_their_own(replays):
    scenario = f"jobs: jobs.csv\nmanifests: pool.yaml\nservices: [{SERVICE}]"
    replays.write({"scenario.yaml": scenario, "pool.yaml": POOL})
    done = replays.run(replays.folder, "--vary=pools.burst.groups.h100.pricePerHour=0,5")
    assert "Service chat" in done.stdout and "Pool burst" in done.stdout
    assert re.search(r"0 +gpuyard +unknown", done.stdout)
    assert "With pools.burst.groups.h100.pricePerHour=0: The cost of pool" in done.stderr


def test_a_curve_that_misleads_has_a_warning(replays):
    flat = replays.summary(flags=["--policy=fifo", "--vary=restartCost=1s,2s"])
    assert flat["warnings"] == ["Every value of restartCost gives the same figures."]
    partial = replays.summary(flags=["--policy=stack", "--vary=queues.y.limit=4,8"])
    assert partial["warnings"][-1].startswith("From 2 to 3 jobs finish")


def test_recorded_changes_do_not_undo_a_value(replays):
    changes = (
        '{"kind": "GpuQueue", "name": "y", "at": 5, "spec": {"weight": 2}}\n'
        '{"kind": "Node", "name": "node-2", "at": 6, "cordoned": true}\n'
    )
    scenario = "{nodes: [{count: 2, gpus: 8}], jobs: jobs.csv, manifests: y.yaml, changes: changes}"
    replays.write({"scenario.yaml": scenario, "y.yaml": QUEUE.format("y", "weight: 2")})
    replays.write({"changes": changes})
    for text, kept in ("queues.y.weight=3", "node-2"), ("nodes=1", "y"):
        (variant,) = variants_of(Sources(replays.folder), Variation.parse(text), Warnings())
        assert [change.name for change in variant.scenario.changes] == [kept]
        assert any("left out" in each for each in variant.warnings)


def queue(name):
    return lambda scenario: next(each for each in scenario.queues if each.name == name)


@pytest.mark.parametrize(
    ("text", "read", "expected"),
    [
        ("nodes.L4=0,3", lambda it: it.gpus, [16, 28]),
        ("nodes=1,6", lambda it: it.services[0].scaler.max_replicas, [32, 64]),
        ("nodes=2,3", lambda it: len(it.failures), [0, 1]),
        ("timeSlicing=2,none", lambda it: [each.replicas for each in it.sharings], [[2], []]),
        ("mixedLayouts=true,false", lambda it: it.settings.mixes_layouts, [True, False]),
        ("nodeStartTime=1m,90", lambda it: it.supplies["burst/h100"].start_time, [60, 90]),
        ("queues.x.limit=4,none", lambda it: len(queue("x")(it).limit), [2, 1]),
        ("queues.x.v2.weight=0.5,2", lambda it: queue("x.v2")(it).weight, [0.5, 2]),
        ("queues.y.guarantee=4", lambda it: queue("y")(it).guarantee, [{"gpu": 4000}]),
        ("queues.y.limit.amd.com/gpu=4", lambda it: queue("y")(it).limit, [{"amd.com/gpu": 4}]),
        (
            "queues.x.podDefaults.checkpoint-interval=1h,none",
            lambda it: queue("x")(it).pod_defaults,
            [{"checkpoint-interval": "1h"}, {}],
        ),
        ("services.chat.minReplicas=0,2", lambda it: it.services[0].scaler.min_replicas, [0, 2]),
        (
            "services.talk.slo.ttft=2s",
            lambda it: sorted(it.services[1].scaler.slo.targets.values()),
            [[0.05, 2]],
        ),
        ("pools.burst.groups.h100.maxNodes=1,9", lambda it: it.most_gpus, [28, 92]),
        ("pools.burst.consolidateAfter=1m", lambda it: it.pools[0].consolidate_after, [60]),
    ],
)
def test_a_field_takes_each_value(everything, text, read, expected):
    variants = variants_of(Sources(everything.folder), Variation.parse(text), Warnings())
    assert [read(each.scenario) for each in variants] == expected


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("nodes", "as in nodes=60,70,80"),
        ("nodes=1,,2", "as in nodes=60,70,80"),
        ("nodes=" + ",".join(map(str, range(1, 34))), "33 values are more than 32"),
        ("node=1", "Did you mean nodes?"),
        ("nodes=2,2.5", "'2.5' is not a number of nodes"),
        ("nodes=100001", "to 100,000"),
        ("nodes.H10=2", "Did you mean H100?"),
        ("checkpoint-interval=1h", "Did you mean checkpointInterval?"),
        (
            "checkpointInterval=1h,soon",
            "--vary checkpointInterval=soon: checkpointInterval: 'soon'",
        ),
        ("restartCost.x=1", "restartCost has no fields"),
        ("guarantee=8", "Did you mean queues.NAME.guarantee?"),
        ("queue.x.weight=1", "Did you mean queues.x.weight?"),
        ("queues.xx.weight=1", "there is no queue 'xx'. Did you mean x?"),
        ("queues.x=1", "add one of its fields"),
        ("queues.x.garantee=1", "Did you mean guarantee?"),
        ("queues.x.guarantee=8,17", "=17: spec.guarantee.gpu: it is above the limit of 16"),
        ("queues.x.weight=-1", "spec.weight"),
        ("queues.x.podDefaults.checkpoint=1h", "Did you mean checkpoint-interval?"),
        ("services.chat.slo.latncy=1s", "Did you mean latency?"),
        ("pools.burst.groups.a100.maxNodes=1", "there is no entry of groups 'a100'"),
        ("failures=1", "failures is a list"),
        ("jobs=a.csv", "it is not a setting"),
        ("zzz=1", "Choose from nodes, "),
    ],
)
def test_a_bad_field_or_value_is_refused_before_anything_runs(everything, text, said):
    error = everything.failure_here(f"--vary={text}")
    assert error.exit_code == 2 and said in str(error) and not everything.out.exists()


def test_a_second_field_is_refused(replays):
    assert "one field at a time" in str(replays.failure_here("--vary=nodes=1", "--vary=nodes=2"))


def test_each_kind_of_node_keeps_its_share_and_a_larger_cluster_holds_the_smaller():
    nodes = [machine(f"h{n}", 8, "H100", labels={"zone": "ab"[n // 3]}) for n in range(6)]
    nodes += [machine(f"l{n}", 4, "L4") for n in range(3)]
    scenario = Scenario(nodes=nodes, jobs=[], lifetimes={"l0": NodeLifetime(joins=5)})
    sizes = {total: resized(scenario, total, None) for total in range(1, 19)}
    assert sizes[9] == scenario
    for total, each in sizes.items():
        assert len({node.name for node in each.nodes}) == total
        assert total == 1 or all(node in each.nodes for node in sizes[total - 1].nodes)
    kinds = {
        n: Counter((it.cards, it.labels.get("zone")) for it in sizes[n].nodes) for n in (3, 18)
    }
    assert set(kinds[3].values()) == {1} and set(kinds[18].values()) == {6}
    assert len(sizes[18].lifetimes) == 2
