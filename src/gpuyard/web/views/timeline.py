"""A workload's waits, runs and preemptions, from the runs of its pods."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from gpuyard.kube.executors.audit.audit import Entry
from gpuyard.model.pod_runs import Ending, PodRun
from gpuyard.web.viewer import Viewer
from gpuyard.web.views.charts import Chart, Line
from gpuyard.web.views.series import Span

# Pods that do the same within so many seconds of the first are one event.
_TOGETHER = 10.0
_MOST_NAMED, _MOST_STEPS = 8, 300
_ORDER = {"Created": 0, "Started": 1}


class _Moment(NamedTuple):
    time: float
    what: str
    reason: str | None
    message: str | None
    run: PodRun


def events(
    runs: Sequence[PodRun], evictions: Mapping[str, Entry], viewer: Viewer
) -> list[dict[str, Any]]:
    """Return what happened, the earliest first."""
    moments = (moment for run in runs for moment in _moments(run, evictions.get(run.uid)))
    groups: list[list[_Moment]] = []
    latest: dict[tuple[object, ...], list[_Moment]] = {}
    for moment in sorted(moments, key=lambda it: (it.time, _ORDER.get(it.what, len(_ORDER)))):
        group = latest.get(moment[1:4])
        if group is None or moment.time > group[0].time + _TOGETHER or _is_anew(moment, groups):
            groups.append(group := [])
            latest[moment[1:4]] = group
        group.append(moment)
    return [_event(group, viewer) for group in groups]


def chart(runs: Sequence[PodRun], evictions: Mapping[str, Entry], now: float) -> Chart:
    """Return how many of its pods waited and ran at each time, with the preemptions marked."""
    since = min(each.created for each in runs)
    until = max(since + 10, *(each.ended or now for each in runs))
    waits = [(it.created, it.started or it.ended) for it in runs]
    running = [(it.started, it.ended) for it in runs if it.started]
    moments = (moment for run in runs for moment in _moments(run, evictions.get(run.uid)))
    marks = {round(it.time): it.time for it in moments if it.what == Ending.EVICTED}
    lines = [
        Line("Running", "first", _counts(running, since, until)),
        Line("Waiting", "second", _counts(waits, since, until)),
    ]
    return Chart("Pods", since, until, lines, list(marks.values()), "Preemption", counts=True)


def _moments(run: PodRun, eviction: Entry | None) -> Iterator[_Moment]:
    yield _Moment(run.created, "Created", None, None, run)
    if run.started:
        yield _Moment(max(run.started, run.created), "Started", None, None, run)
    # The audit has it while the pod is still stopping, and names the preemptor.
    if eviction and run.ending is not Ending.TIMED_OUT:
        at = eviction.time.timestamp()
        yield _Moment(at, Ending.EVICTED, eviction.reason, eviction.message, run)
    if run.ending and run.ended and not (eviction and run.ending is Ending.EVICTED):
        yield _Moment(run.ended, run.ending, run.reason, run.message, run)


def _is_anew(moment: _Moment, groups: list[list[_Moment]]) -> bool:
    """Return whether it follows a preemption, and so must not be told with what came before."""
    return moment.what != Ending.EVICTED and groups[-1][0].what == Ending.EVICTED


def _event(group: list[_Moment], viewer: Viewer) -> dict[str, Any]:
    first, runs = group[0], [each.run for each in group]
    preemptor = viewer.preemptor_in(first.message or "") if first.what == Ending.EVICTED else None
    nodes = sorted({it.node for it in runs if it.node}) if first.what != "Created" else []
    is_start = first.what == "Started"
    since = [it.created if is_start else it.started for it in runs if first.what != "Created"]
    began = min(filter(None, since), default=None)
    return {
        "time": first.time,
        "what": first.what,
        "reason": first.reason,
        "message": first.message and viewer.text(first.message),
        "podCount": len(runs),
        "pods": sorted(each.pod for each in runs)[:_MOST_NAMED],
        "nodeCount": len(nodes),
        "nodes": nodes[:_MOST_NAMED],
        "afterSeconds": None if began is None else max(0.0, first.time - began),
        "preemptor": preemptor,
    }


def _counts(stays: Sequence[tuple[float, float | None]], since: float, until: float) -> list[Span]:
    changes = Counter(dict.fromkeys([since], 0))
    for start, end in stays:
        changes[start] += 1
        if end is not None:
            changes[max(start, end)] -= 1
    count, spans = 0, []
    for start, end in pairwise([*sorted(changes), until]):
        spans.append((start, max(start, end), float(count := count + changes[start])))
    return spans if len(spans) <= _MOST_STEPS else _highest_in_each_step(spans)


def _highest_in_each_step(spans: list[Span]) -> list[Span]:
    step, merged = (spans[-1][1] - spans[0][0]) / _MOST_STEPS, [spans[0]]
    for start, end, value in spans[1:-1]:
        first, _, highest = merged[-1]
        if end - first <= step:
            merged[-1] = first, end, max(highest, value)
        else:
            merged.append((start, end, value))
    return [*merged, spans[-1]]
