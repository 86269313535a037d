"""Gathering a case: first the objects, and then the logs and metrics that they make of interest."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path

from gpuyard.diagnose.case import Case, Owner
from gpuyard.diagnose.causes.parts import EXPORTER, part_of
from gpuyard.diagnose.diagnosis import logs_wanted
from gpuyard.diagnose.live import Gatherer
from gpuyard.diagnose.objects import Pod
from gpuyard.diagnose.saved import read_saved
from gpuyard.diagnose.snapshot import Log
from gpuyard.errors import InputError
from gpuyard.files import read_text
from gpuyard.kube.client.api import Api
from gpuyard.signals.prometheus import Prometheus

Finder = Callable[[Case], Owner | None]

# One pod's question must be answered quickly.
_EXPORTERS_FOR_ONE = 16


async def from_cluster(
    api: Api, prometheus: Prometheus | None, namespace: str | None, find: Finder
) -> tuple[Case, Owner | None]:
    gatherer = Gatherer(api)
    await gatherer.objects(namespace)
    case = Case(gatherer.snapshot)
    subject = find(case)
    metrics = (
        gatherer.history(prometheus)
        if prometheus
        else gatherer.exporters(_exporters(case, subject))
    )
    await asyncio.gather(gatherer.logs(logs_wanted(case, subject)), metrics)
    return case, subject


def from_files(paths: Sequence[Path], find: Finder) -> tuple[Case, Owner | None]:
    snapshot, logs = read_saved(paths)
    case = Case(snapshot)
    subject = find(case)
    for path, log in logs.items():
        name = path.parent.name if path.name == "logs.txt" else path.stem
        _attach(case, subject, name, log, path, is_named=False)
    return case, subject


def add_logs(case: Case, subject: Owner | None, given: Sequence[str]) -> None:
    """Each is FILE or POD=FILE."""
    for each in given:
        is_named = "=" in each and not Path(each).exists()
        name, _, file = each.partition("=") if is_named else (Path(each).stem, "", each)
        log = Log.of(read_text(Path(file), is_log=True))
        _attach(case, subject, name, log, Path(file), is_named)


def _attach(
    case: Case, subject: Owner | None, name: str, log: Log, path: Path, is_named: bool
) -> None:
    """A log that bears no pod's name is taken for that of the pod in question."""
    own = logs_wanted(case, subject) if subject else []
    bearers = (
        it for it in (*own, *case.pods.values()) if name in (it.metadata.name, it.metadata.key)
    )
    fallback = None if is_named or path.name == "logs.txt" else next(iter(own), None)
    if not log.text.strip():
        case.snapshot.unread.append(f"{path}, which is empty")
    elif pod := next(bearers, fallback):
        case.snapshot.logs[pod.metadata.key].append(log)
    elif is_named:
        raise InputError(f"--logs: there is no pod {name}")
    else:
        case.snapshot.unread.append(f"{path}, since no pod that has started is named {name}")


def _exporters(case: Case, subject: Owner | None) -> list[Pod]:
    running = (it for it in case.pods.values() if it.status.phase == "Running")
    exporters = [each for each in running if part_of(each) == EXPORTER]
    if subject is None:
        return exporters
    homes = {each.spec.node_name for each in case.pods_of(subject)}
    chosen = [each for each in exporters if "" in homes or each.spec.node_name in homes]
    if len(chosen) > _EXPORTERS_FOR_ONE:
        rest = len(chosen) - _EXPORTERS_FOR_ONE
        case.snapshot.unread.append(f"DCGM's metrics of {rest:,} more nodes (give --prometheus)")
    return chosen[:_EXPORTERS_FOR_ONE]
