"""Collection for a diagnosis: first the objects, then the logs and metrics that they point to."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path

from gpuyard.diagnose.causes.gpu_operator import EXPORTER, part_of
from gpuyard.diagnose.cluster_index import ClusterIndex, Owner
from gpuyard.diagnose.diagnosis import logs_wanted
from gpuyard.diagnose.live import LiveReader
from gpuyard.diagnose.objects import Pod
from gpuyard.diagnose.saved import read_saved
from gpuyard.diagnose.snapshot import Log
from gpuyard.errors import InputError
from gpuyard.files import read_text
from gpuyard.kube.client.rest import Api
from gpuyard.signals.prometheus import Prometheus

Finder = Callable[[ClusterIndex], Owner | None]

# One pod's question must be answered quickly.
_EXPORTERS_FOR_ONE = 16


async def from_cluster(
    api: Api, prometheus: Prometheus | None, namespace: str | None, find: Finder
) -> tuple[ClusterIndex, Owner | None]:
    """Read a live cluster. Return its index, and the subject that `find` picks."""
    reader = LiveReader(api)
    await reader.objects(namespace)
    cluster = ClusterIndex(reader.snapshot)
    subject = find(cluster)
    metrics = (
        reader.history(prometheus) if prometheus else reader.exporters(_exporters(cluster, subject))
    )
    await asyncio.gather(reader.logs(logs_wanted(cluster, subject)), metrics)
    if subject and not cluster.sees_all_capacity:
        waiting = (each for each in cluster.pods_of(subject) if each.is_waiting)
        if any(each.spec.scheduler_name != "default-scheduler" for each in waiting):
            await reader.line(subject.metadata.namespace)
    return cluster, subject


def from_files(paths: Sequence[Path], find: Finder) -> tuple[ClusterIndex, Owner | None]:
    """Read saved files. Return their index, and the subject that `find` picks."""
    snapshot, logs = read_saved(paths)
    cluster = ClusterIndex(snapshot)
    subject = find(cluster)
    for path, log in logs.items():
        name = path.parent.name if path.name == "logs.txt" else path.stem
        _attach(cluster, subject, name, log, path, is_named=False)
    return cluster, subject


def add_logs(cluster: ClusterIndex, subject: Owner | None, given: Sequence[str]) -> None:
    """Attach saved logs to their pods. Each of `given` is FILE or POD=FILE."""
    for each in given:
        is_named = "=" in each and not Path(each).exists()
        name, _, file = each.partition("=") if is_named else (Path(each).stem, "", each)
        log = Log.of(read_text(Path(file), is_log=True))
        _attach(cluster, subject, name, log, Path(file), is_named)


def _attach(
    cluster: ClusterIndex, subject: Owner | None, name: str, log: Log, path: Path, is_named: bool
) -> None:
    """Attach a log to the pod of that name, or else to the pod that is asked about."""
    own = logs_wanted(cluster, subject) if subject else []
    named_pods = (
        it for it in (*own, *cluster.pods.values()) if name in (it.metadata.name, it.metadata.key)
    )
    fallback = None if is_named or path.name == "logs.txt" else next(iter(own), None)
    if not log.text.strip():
        cluster.snapshot.unread.append(f"{path}, which is empty")
    elif pod := next(named_pods, fallback):
        cluster.snapshot.logs[pod.metadata.key].append(log)
    elif is_named:
        raise InputError(f"--logs: there is no pod {name}")
    else:
        cluster.snapshot.unread.append(f"{path}, since no pod that has started is named {name}")


def _exporters(cluster: ClusterIndex, subject: Owner | None) -> list[Pod]:
    running = (it for it in cluster.pods.values() if it.status.phase == "Running")
    exporters = [each for each in running if part_of(each) == EXPORTER]
    if subject is None:
        return exporters
    nodes = {each.spec.node_name for each in cluster.pods_of(subject)}
    chosen = [each for each in exporters if "" in nodes or each.spec.node_name in nodes]
    if len(chosen) > _EXPORTERS_FOR_ONE:
        rest = len(chosen) - _EXPORTERS_FOR_ONE
        cluster.snapshot.unread.append(f"DCGM's metrics of {rest:,} more nodes (give --prometheus)")
    return chosen[:_EXPORTERS_FOR_ONE]
