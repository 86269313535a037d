"""A period of the history's database, written as a recording for replay to read."""

import hashlib
import math
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from gpuyard.errors import InputError
from gpuyard.history.database import Database
from gpuyard.model.disruption import DisruptionPolicy
from gpuyard.model.jobs import TimeLimit
from gpuyard.model.pod_runs import Ending, NodeRun, PodRun
from gpuyard.model.pods import Assignment, Gang, Phase, Pod
from gpuyard.model.resources import CPU, GPU, MEMORY
from gpuyard.recording.cluster_history import ClusterHistory
from gpuyard.recording.folder import Folder, entries_of
from gpuyard.recording.job_history import JobHistory
from gpuyard.recording.node_history import NodeRecord
from gpuyard.replay.model.trace import machine, requirements_of
from gpuyard.replay.results.outputs import writing_to

_CHECKSUMS = ".sha256"


def write_recording(url: str, since: float, until: float, path: Path) -> Path:
    """Write the pods that existed in a period, and the nodes. Return the folder."""
    database = Database(url, must_exist=True)
    try:
        pods, nodes = database.pods_between(since, until), database.nodes_between(since)
    finally:
        database.close()
    if not pods:
        raise InputError("--history: it has no pod in that period")
    until = min(until, time.time())
    jobs, names = JobHistory(math.inf), {each.name for each in nodes}
    # Each pod's whole life is noted at once, so that its successor finds its slot free.
    for run in sorted(pods, key=lambda each: (each.created, each.started or math.inf, each.pod)):
        workload = jobs.note(_as_of(run, until), until, run.ending is Ending.EVICTED)
        workload.is_elsewhere |= run.node is not None and run.node not in names
    origin = math.floor(min(each.created for each in pods))
    entries = sorted(entries_of(jobs.open.values(), origin))
    cluster = ClusterHistory(left_out=Counter(history=sum(bool(each.jobs) for each in entries)))
    cluster.nodes.records = {it.node.name: it for it in _node_records(nodes, pods, until)}
    with writing_to(path), tempfile.TemporaryDirectory(dir=path) as fresh:
        Folder(Path(fresh)).save(cluster, entries, jobs.namespaces, origin, until)
        _move_in(sorted(Path(fresh).iterdir()), path)
    return path


def _move_in(files: Sequence[Path], folder: Path) -> None:
    """Replace an earlier replay's files, unless somebody has edited one or put their own there."""
    listing = folder / _CHECKSUMS
    ours = listing.read_bytes().splitlines(keepends=True) if listing.exists() else []
    lines = list(map(_checksum, files))
    for old in (folder / each.name for each in files):
        if old.exists() and _checksum(old) not in (*ours, *lines):
            raise InputError(
                f"--out: the history would replace {old}, which is not as a replay left it. "
                "Move it, or name another folder"
            )
    # The earlier files stay listed until the last is replaced, in case this is interrupted.
    listing.write_bytes(b"".join([*ours, *lines]))
    for file in files:
        file.replace(folder / file.name)
    listing.write_bytes(b"".join(lines))


def _checksum(file: Path) -> bytes:
    with file.open("rb") as opened:
        return f"{hashlib.file_digest(opened, 'sha256').hexdigest()}  {file.name}\n".encode()


def _as_of(run: PodRun, until: float) -> Pod:
    """Return the pod as it was at the end of the period."""
    has_started = run.node is not None and (run.started or math.inf) <= until
    pod = Pod(
        uid=run.uid,
        name=run.pod,
        namespace=run.namespace,
        requirements=requirements_of(run.milli_gpu, run.cpu, run.memory),
        created=run.created,
        priority=run.priority,
        queue=run.queue,
        stamped_user=run.user,
        time_limit=TimeLimit(run.time_limit) if run.time_limit else None,
        disruption=DisruptionPolicy(
            preemptible=run.preemptible,
            serving=run.serving,
            endless=run.serving,
            retries=None if run.owner else 0,
            checkpoint_interval=run.checkpoint_interval,
        ),
        gang=Gang(run.gang, run.name, run.gang_size or 1) if run.gang else None,
        owner=run.owner,
        index=run.index,
        assignment=Assignment(run.node) if run.node and has_started else None,
        started=run.started if has_started else None,
    )
    if run.ended is None or run.ended > until:
        return pod
    phase = Phase.SUCCEEDED if run.ending is Ending.COMPLETED else Phase.FAILED
    was_deleted = run.ending not in (Ending.COMPLETED, Ending.FAILED)
    return replace(pod, phase=phase, ended=run.ended, leaves_by=run.ended if was_deleted else None)


def _node_records(
    nodes: Sequence[NodeRun], pods: Sequence[PodRun], until: float
) -> Iterator[NodeRecord]:
    """A node that the first controller found was there before it, and so was one with a pod."""
    first_seen = min((each.joined for each in nodes), default=0.0)
    starts = sorted(((it.started, it.node) for it in pods if it.started and it.node), reverse=True)
    first_used = {node: started for started, node in starts}
    for each in nodes:
        joins = min(each.joined, first_used.get(each.name, math.inf))
        joins = 0.0 if each.joined == first_seen else joins
        if joins < until:
            node = machine(each.name, each.gpus, each.model, each.cpu, each.memory)
            node = replace(
                node, allocatable={it: node.allocatable[it] for it in (GPU, CPU, MEMORY)}
            )
            is_gone = each.removed is not None and each.removed < until
            yield NodeRecord(node, joins, each.removed if is_gone else None)
