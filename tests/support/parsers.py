"""Each parser with inputs that it takes, for the property tests and the fuzzer to spoil."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpuyard.documents import objects_in, read_documents
from gpuyard.errors import InputError
from gpuyard.importing import report
from gpuyard.importing.conversion import convert
from gpuyard.kube.api.keys import KNOWN_KEYS
from gpuyard.kube.api.operator_configs import sharings_in
from gpuyard.kube.client.label_selector import parse_selector
from gpuyard.replay.inputs.changes import with_changes
from gpuyard.replay.inputs.manifests import read_manifests
from gpuyard.replay.inputs.observed import read_runs
from gpuyard.replay.inputs.readers import read_jobs, read_nodes
from gpuyard.replay.inputs.scenario import load_scenario
from gpuyard.replay.inputs.traffic_files import read_rates, read_requests
from gpuyard.replay.model.trace import Job, Scenario, machine, requirements_of
from gpuyard.signals import dcgm, metric_mappings
from gpuyard.signals.series import SignalFault, parse_page

EXAMPLES = Path(__file__).parents[2] / "examples"

NODES = """\
name,gpus,model,cpu,memory,mig,time_slices,resources,labels,taints,joins,leaves,example.com/rack
a,8,H100,96,1Ti,1g.10gb,,example.com/rdma=1,zone=a,gpu=true:NoSchedule,0,2h,r1
b,4,A100-40GB,500m,1.5 GiB,,4,,,,,,r2
"""
JOBS = """\
name,submit,duration,gpus,pods,queue,models,node_selector,tolerations,part_of,gpu_kind,min_cuda
a,2025-03-01 14:30:00,1h30m,8,2,nlp,H100|A100,"zone in (a,b),!spot",*:NoSchedule,,whole,12.4
b,3/13/2025 2:30 PM,1-12:00:00,0.5,1,,,,,a,,
"""
SACCT = """\
JobID|JobName|State|Submit|Start|End|Timelimit|ReqTRES|AllocTRES|NodeList
7+0|a|REQUEUED|1740823200|1740823200|1740826800|1-00:00:00||gres/gpu:a100=2,mem=16G,node=2|g[1-2]
7+0|a|COMPLETED|1740826800|1740826900|1740829900|30:00||cpu=4,gres/gpu=2,node=2|g[1,3]
8_[1-3%2]|b|PENDING|2025-03-01T10:00:00|Unknown|Unknown|UNLIMITED|gres/gpu=1||None assigned
"""
CHANGES = """\
{"kind":"GpuQueue","at":1,"name":"q","spec":{"guarantee":{"gpu":8},"minRuntime":"1s"}}
{"kind":"GpuReservation","at":2,"name":"r","spec":{"start":60,"duration":"1h"}}
{"kind":"PodDisruptionBudget","at":0,"name":"a/b","spec":{"selector":{},"minAvailable":"50%"}}
{"kind":"Node","at":3.5,"name":"n","taints":"a=b:NoSchedule","allocatable":{"nvidia.com/gpu":4}}
{"kind":"Job","at":4,"name":"a","priority":9,"checkpointInterval":60,"held":true}
"""
RATES = "time;requests_per_second\n0;1,5\n10 min;1.000,5\n"
SCENARIO = """\
nodes:
  - &usual {count: 2, gpus: 8, model: H100, cpu: 96, memory: 1Ti, labels: {zone: a}}
  - {<<: *usual, mig: 1g.10gb}
jobs: jobs.csv
checkpointInterval: 30m
timeSlicing: [4]
failures: [{node: node-1, gpu: 3, at: 2h, for: 30m}]
services:
  - name: chat
    rates: rates.csv
    tokens: {input: 1000, output: 200}
    profile: llama-3.1-8b-h200
    slo: {ttft: 500ms, itl: 50ms}
"""
QUEUES_OF_PEERS = """\
apiVersion: scheduling.run.ai/v2
kind: Queue
metadata: {name: a}
spec: {parentQueue: b, resources: {gpu: {quota: 8, limit: -1, overQuotaWeight: 2}}}
---
apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata: {name: b}
spec: {weight: 2, deserved: {nvidia.com/gpu: 8, memory: 1Ti}}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata: {name: c}
spec:
  cohortName: all
  resourceGroups:
    - flavors: [{name: f, resources: [{name: nvidia.com/gpu, nominalQuota: 8, borrowingLimit: 4}]}]
"""
SCALERS_OF_PEERS = """\
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: a, namespace: b}
spec: {scaleTargetRef: {kind: Deployment, name: a}, minReplicas: 1, maxReplicas: 4}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: c}
spec:
  scaleTargetRef: {name: c}
  minReplicaCount: 0
  triggers: [{type: prometheus, metadata: {query: up, threshold: "2", activationThreshold: "1"}}]
"""
PAGE = """\
# TYPE vllm:num_requests_waiting gauge
vllm:num_requests_waiting{model_name="a \\"b\\""} 3.0
DCGM_FI_DEV_FB_USED{UUID="a",pod="chat"} 6e4 1740823200000
"""
PLUGIN_CONFIG = "version: v1\nsharing: {timeSlicing: {resources: [{name: gpu, replicas: 4}]}}\n"


class Parser(NamedTuple):
    """A reader of one format, with samples that it takes and the error that it refuses with."""

    read: Callable[[Path], object]
    samples: list[str]
    refusal: type[Exception] = InputError

    def feed(self, data, folder):
        """Read the data, and raise any error but the parser's own refusal."""
        with suppress(self.refusal):
            self.take(data, folder)

    def take(self, data, folder):
        (path := folder / "input").write_bytes(data)
        return self.read(path)


def furnished(folder):
    """Return a folder with the files that the scenario names, and nothing else in its parent."""
    (inner := folder / "files").mkdir()
    (inner / "jobs.csv").write_text("name,submit,duration,gpus\na,0,1,1\n")
    (inner / "rates.csv").write_text(RATES)
    return inner


def _scenario(path):
    # A scenario opens the files that it names, so a spoilt one is kept to its folder.
    path.write_bytes(path.read_bytes().translate(None, b"/\\~"))
    return load_scenario(path, None, None)


def _imported(path):
    conversion = convert(objects_in(read_documents(path)))
    return report.as_yaml(conversion), report.as_json(conversion), list(report.summary(conversion))


def _text(path):
    return path.read_bytes().decode(errors="replace")


def _changes(path):
    job = Job(name="a", submit=0, duration=1, requirements=requirements_of(1000))
    return with_changes(Scenario(nodes=[machine("n", 8)], jobs=[job]), path, True, True)


def _pod_key(path):
    key, _, value = _text(path).partition("=")
    return KNOWN_KEYS.get(key, str)(value)


PARSERS = {
    "nodes": Parser(read_nodes, [NODES, "sn,cpu_milli,memory_mib,gpu\nm,32000,1024,2\n"]),
    "jobs": Parser(
        read_jobs,
        [
            JOBS,
            'name,submit,duration,gpus,placement\na,0,1,1,"{""ports"":[{""hostPort"":80}]}"\n',
            "timestamp,duration,num_gpus,cluster\n1 Mar 2025 0:01,66.0,12,t1\n",
            "name,cpu_milli,memory_mib,num_gpu,gpu_milli,deletion_time\np,10,1,1,250,30\n",
        ],
    ),
    "sacct": Parser(lambda path: load_scenario(None, None, path), [SACCT]),
    "changes": Parser(_changes, [CHANGES]),
    "runs": Parser(read_runs, ["job,pod,node,devices,start,end,outcome\na,0,n,0;1,0,9,evicted\n"]),
    "requests": Parser(
        read_requests,
        [
            "time,input_tokens,output_tokens\n0.5,1000,200\n",
            '{"timestamp": 5, "input_length": 10, "output_length": 2}\n',
        ],
    ),
    "rates": Parser(read_rates, [RATES]),
    "scenario": Parser(_scenario, [SCENARIO]),
    "manifests": Parser(
        lambda path: read_manifests([path]),
        [
            (EXAMPLES / name).read_text()
            for name in ("queues.yaml", "pools/burst.yaml", "support/intent.yaml")
        ],
    ),
    "import": Parser(_imported, [QUEUES_OF_PEERS, SCALERS_OF_PEERS]),
    "metrics": Parser(
        lambda path: parse_page(path.read_bytes(), {*metric_mappings.NAMES, *dcgm.NAMES}),
        [PAGE],
        SignalFault,
    ),
    "plugin-config": Parser(lambda path: sharings_in({"any": _text(path)}, []), [PLUGIN_CONFIG]),
    "selector": Parser(
        lambda path: parse_selector(_text(path)), ["a=b,c notin (d,e),!f,g>1"], ValueError
    ),
    "pod-key": Parser(
        _pod_key,
        [
            *("gang-size=8", "expected-runtime=1h30m", "gpu-fraction=0.25", "gpu-memory=10Gi"),
            *("gpu-kind=whole|shared", "mig-profile=1g.10gb+me", "min-cuda=12.4"),
        ],
        ValueError,
    ),
}

TOKENS = [
    *",;|\t\n\r\"' -+=#.:/[]{}()&*!?%@`\\0\x00\ufeff\u0661\u00b2",
    *("1e99", "-1", "9" * 30, ".nan", ".inf", "null", "true", "<<: ", "---\n"),
    *('" "', r'"\ud800"', r'"\0"', "[]", "{}"),
    *("!!int ", "!!float ", "!!set ", "!!binary ", "!!omap ", "0001-01-01", "9999-12-31T23:59-12"),
]
"""What is most likely to upset a parser, put anywhere."""
