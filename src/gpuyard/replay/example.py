"""A made-up week on a small cluster, to try replay on and to copy from."""

import csv
import io
import random
from pathlib import Path
from typing import NamedTuple

from gpuyard.files import replacing
from gpuyard.replay.inputs.scenario import SCENARIO_FILE
from gpuyard.replay.results.outputs import writing_to

_WEEK = 7 * 86_400

_SCENARIO = """\
nodes:
  - {count: 6, gpus: 8, model: H100, cpu: 96, memory: 1Ti}
  - {count: 4, gpus: 4, model: L40S, cpu: 48, memory: 384Gi}
jobs: jobs.csv
manifests: [queues.yaml]
"""

_QUEUE = """\
apiVersion: gpuyard.io/v1alpha1
kind: GpuQueue
metadata: {{name: {0}}}
spec:
  namespaces: [{0}]
  guarantee: {{gpu: {1}}}
"""
_GUARANTEES = {"nlp": 32, "vision": 20, "speech": 12}


class _JobKind(NamedTuple):
    """A kind of job that one team submits."""

    name: str
    queue: str
    a_week: int
    hours: float
    gpus: float
    pods: int = 1
    models: str = ""


_JOB_KINDS = [
    _JobKind("pretrain", "nlp", 5, 16, 8, pods=3, models="H100"),
    _JobKind("finetune", "nlp", 30, 5, 8),
    _JobKind("detector", "vision", 70, 5, 4),
    _JobKind("sweep", "vision", 600, 1.5, 1),
    _JobKind("ablation", "speech", 150, 3, 2),
    _JobKind("notebook", "speech", 120, 4, 0.25),
]


def write_example(directory: Path) -> list[str]:
    """Write the files that a folder lacks, and return the names of those that differ from ours."""
    queues = "---\n".join(_QUEUE.format(*each) for each in _GUARANTEES.items())
    files = {"jobs.csv": _jobs(), "queues.yaml": queues, SCENARIO_FILE: _SCENARIO}
    with writing_to(directory):
        for name, text in files.items():
            if not (directory / name).exists():
                with replacing(directory / name) as file:
                    file.write(text)
        return [it for it, text in files.items() if (directory / it).read_bytes() != text.encode()]


def _jobs() -> str:
    rng = random.Random(1)
    jobs = [
        {
            "name": f"{kind.name}-{number + 1}",
            "submit": submit,
            "duration": round(kind.hours * 3600 * rng.lognormvariate(-0.25, 0.7)),
            "gpus": kind.gpus,
            "pods": kind.pods,
            "cpu": f"{kind.gpus * 8:g}",
            "memory": f"{kind.gpus * 64:g}Gi",
            "queue": kind.queue,
            "models": kind.models,
        }
        for kind in _JOB_KINDS
        for number, submit in enumerate(sorted(rng.sample(range(_WEEK), kind.a_week)))
    ]
    writer = csv.DictWriter(text := io.StringIO(), list(jobs[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(sorted(jobs, key=lambda job: str(job["submit"]).zfill(9)))
    return text.getvalue()
