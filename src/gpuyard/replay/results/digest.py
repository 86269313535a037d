"""What the report and the files need of one policy's history, in a small part of its memory."""

import pickle
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from gpuyard.model.arrays import Floats
from gpuyard.replay.model.history import History
from gpuyard.replay.model.runs import Run
from gpuyard.replay.results import timelines
from gpuyard.replay.results.summary import PolicySummary, grouped

_RUNS_A_CHUNK = 1000


class Digest(NamedTuple):
    """A history whose jobs' records are reduced, so that a worker can send it back cheaply."""

    figures: PolicySummary
    history: History
    """It has no `records`."""
    held_by_queue: dict[str, Floats]
    waiting: Floats
    """The spans in which jobs held GPUs, and those in which they waited."""
    pickled_runs: list[bytes]

    def runs(self) -> Iterator[tuple[Run, str]]:
        """Yield each run with its job's name, in order of start."""
        for chunk in self.pickled_runs:
            yield from pickle.loads(chunk)


def digest_of(history: History, figures: PolicySummary) -> Digest:
    records = history.records
    runs = sorted(
        ((run, it.job.name) for it in records for run in it.runs), key=lambda each: each[0].start
    )
    queues = grouped(records, lambda job: job.queue)
    return Digest(
        figures,
        replace(history, records=[]),
        {queue: timelines.gpus_held(own) for queue, own in queues.items()},
        timelines.jobs_waiting(records),
        [pickle.dumps(runs[at : at + _RUNS_A_CHUNK]) for at in range(0, len(runs), _RUNS_A_CHUNK)],
    )
