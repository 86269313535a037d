"""Public traces of teams that share a cluster, as scenarios with a guarantee for each team."""

import csv
import math
import tempfile
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from benchmarks.machines import machines
from gpuyard.model.queues import GPUS, Queue
from gpuyard.model.resources import CARD
from gpuyard.replay.inputs.readers import read_jobs
from gpuyard.replay.model.trace import Job, Scenario, requirements_of

CHECKPOINT_INTERVAL = 1800.0
# Of 640 GPUs, about in proportion to each team's use in September and October.
GUARANTEES = {
    "0e4a51": 64,
    "103959": 16,
    "11cb48": 8,
    "2869ce": 48,
    "6214e9": 64,
    "6c71a0": 56,
    "7f04ca": 136,
    "b436b2": 96,
    "e13805": 8,
    "ed69ec": 8,
    "ee9e8c": 136,
}


def jobs_of(trace: Path, months: list[int]) -> list[Job]:
    """Return the jobs of some months of Philly (Jeon et al., USENIX ATC 2019), as preemptible."""
    with trace.open() as published, tempfile.NamedTemporaryFile("w") as chosen:
        header, *rows = filter(None, csv.reader(published))
        wanted = (row for row in rows if int(row[0][5:7]) in months and row[4] in GUARANTEES)
        csv.writer(chosen).writerows([header, *wanted])
        chosen.flush()
        return [replace(job, preemptible=True) for job in read_jobs(Path(chosen.name))]


def scenario_of(jobs: list[Job], nodes: int) -> Scenario:
    """Return a scenario of Philly's teams, whose guarantees grow and shrink with the cluster."""
    return _shared({team: gpus * nodes // 80 for team, gpus in GUARANTEES.items()}, jobs, nodes)


def helios(trace: Path, months: list[int], nodes: int) -> Scenario:
    """Return a `cluster_log.csv` of Helios (Hu et al., SC 2021), with guarantees by use."""
    with trace.open() as published:
        rows = [row for row in csv.DictReader(published) if int(row["gpu_num"])]
    jobs = [_helios_job(row) for row in rows if int(row["submit_time"][5:7]) in months]
    used, first = Counter[str](), min(job.submit for job in jobs)
    for job in jobs:
        used[job.queue] += round(job.milli_gpu * (job.duration or 0))
    guarantees = {team: 8 * nodes * amount // used.total() for team, amount in used.items()}
    return _shared(guarantees, [replace(it, submit=it.submit - first) for it in jobs], nodes)


def _helios_job(row: dict[str, str]) -> Job:
    gpus = int(row["gpu_num"])
    each = gpus if gpus <= 8 else math.gcd(gpus, 8)
    return Job(
        name=f"job-{row['job_id']}",
        submit=datetime.fromisoformat(row["submit_time"]).replace(tzinfo=UTC).timestamp(),
        duration=float(row["duration"]),
        requirements=requirements_of(each * CARD),
        pods=gpus // each,
        queue=row["vc"],
        user=row["user"],
    )


def _shared(guarantees: dict[str, int], jobs: list[Job], nodes: int) -> Scenario:
    queues = [Queue(name=team, guarantee={GPUS: gpus * CARD}) for team, gpus in guarantees.items()]
    return Scenario(
        nodes=machines(nodes), jobs=jobs, queues=queues, checkpoint_interval=CHECKPOINT_INTERVAL
    )
