"""The cluster that a history really ran on, which need not be the one that is replayed."""

import math
from collections import defaultdict
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from gpuyard.model.resources import CARD
from gpuyard.replay.model.history import History
from gpuyard.replay.model.trace import Scenario
from gpuyard.replay.results import timelines

# Recorded runs overlap for a moment, so what they hold is taken over intervals, with some slack.
_INTERVALS, _SLACK = 1000, 1.01


class ActualCluster(NamedTuple):
    """The mean number of GPUs that a history had, and whether only its runs tell that."""

    gpus: float
    is_guessed: bool


def cluster_of(history: History, scenario: Scenario) -> ActualCluster:
    """Return the scenario's cluster if the runs can have been on it, and else what they show."""
    peaks = _peaks_by_node(history)
    edges = np.linspace(history.start, max(history.end, history.start + 1), _INTERVALS + 1)
    most_held = timelines.means([timelines.gpus_held(history.records)], edges).max()
    names = {"", *(node.name for node in scenario.nodes)}
    if names >= peaks.keys() and most_held <= _SLACK * scenario.gpus:
        return ActualCluster(scenario.mean_gpus(history.start, history.end), is_guessed=False)
    return ActualCluster(sum(peaks.values()), is_guessed=True)


def _peaks_by_node(history: History) -> dict[str, int]:
    """Return the most GPUs held at once on each node. Runs that name none count as on one."""
    changes: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for record in history.records:
        for run in record.runs:
            for node, _ in run.assignments:
                share = record.milli_gpu // len(run.assignments)
                changes[node].append((run.start, share))
                changes[node].append((math.inf if run.end is None else run.end, -share))
    return {
        node: math.ceil(max(accumulate(change for _, change in sorted(own))) / CARD)
        for node, own in changes.items()
    }
