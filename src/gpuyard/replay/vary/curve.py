"""The figures for each value. `curve.json` holds them as they are here."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from msgspec import Struct

from gpuyard.model.queue_tree import QueueTree
from gpuyard.replay.compare import Options, raise_if_all_failed, split_failures, steps_of
from gpuyard.replay.results.assumptions import assumptions_of, warnings_of
from gpuyard.replay.results.summary import (
    Figures,
    PolicySummary,
    Summary,
    job_figures,
    policy_summary,
    summarise,
)
from gpuyard.replay.results.window import over_one_window
from gpuyard.replay.simulation import simulator
from gpuyard.replay.sources import Sources
from gpuyard.replay.vary.variants import Variant
from gpuyard.replay.workers import Step, Task, Watcher, run_all

FORMAT_VERSION = 1


class Point(Struct, rename="camel", kw_only=True):
    """The figures for one value."""

    value: str
    summary: Summary
    queue: dict[str, Figures]
    other_queues: dict[str, Figures]
    """By policy: the jobs of the varied queue and of those under it, and all the others."""


class Curve(Struct, rename="camel", kw_only=True):
    """The content of `curve.json`."""

    version: int = FORMAT_VERSION
    field: str
    queue: str | None
    warnings: list[str] = []
    """Those of all the points, each once."""
    points: list[Point]

    def told_once(self, sentences: list[list[str]]) -> list[str]:
        """Return each point's sentences, with the values that one holds for unless it is all."""
        values: dict[str, list[str]] = {}
        for point, own in zip(self.points, sentences, strict=True):
            for sentence in own:
                values.setdefault(sentence, []).append(point.value)
        return [
            it if len(own) == len(self.points) else f"With {self.field}={','.join(own)}: {it}"
            for it, own in values.items()
        ]

    @property
    def failure_messages(self) -> list[str]:
        return self.told_once([point.summary.failure_messages for point in self.points])


class _Figures(NamedTuple):
    """All that a worker sends back. Histories would not fit in memory for many values."""

    summary: PolicySummary
    queue: Figures
    other_queues: Figures


def measure(
    sources: Sources, field: str, variants: list[Variant], options: Options, watch: Watcher
) -> Curve:
    """Replay every variant under every policy."""
    policies = options.policies_for(variants[0].scenario)
    tasks = [
        Task(
            f"{name} at {field}={variant.value}",
            steps_of(variant.scenario),
            partial(_replay, variant, name, options.drop_unplaced),
        )
        for variant in variants
        for name in policies
    ]
    results = run_all(tasks, options.workers, watch)
    raise_if_all_failed(results)
    points = []
    for number, (value, scenario, warnings, queue) in enumerate(variants):
        own = results[number * len(policies) : (number + 1) * len(policies)]
        figures, failed = split_failures(policies, own)
        summary = summarise(scenario, {})
        summary.policies = over_one_window(
            {name: each.summary for name, each in figures.items()},
            dict.fromkeys(figures, scenario.mean_gpus),
        )
        logged = (message for result in own for message in result.warnings)
        summary.warnings = list(
            dict.fromkeys([*warnings, *logged, *warnings_of(scenario, summary)])
        )
        summary.input, summary.failed = sources.names, failed
        summary.assumptions = assumptions_of(scenario, policies, options.drop_unplaced)
        split = figures.items() if queue else ()
        queues = {name: it.queue for name, it in split}, {n: it.other_queues for n, it in split}
        points.append(Point(value=value, summary=summary, queue=queues[0], other_queues=queues[1]))
    curve = Curve(field=field, queue=variants[0].queue, points=points)
    curve.warnings = [*curve.told_once([it.summary.warnings for it in points]), *_doubts(curve)]
    return curve


def _replay(variant: Variant, policy: str, drop_unplaced: bool, step: Step) -> _Figures:
    history = simulator.replay(variant.scenario, policy, drop_unplaced, step)
    tree = QueueTree(variant.scenario.queues)
    inside = {
        queue.name
        for queue in variant.scenario.queues
        if any(each.name == variant.queue for each in tree.lineage(queue.name))
    }
    return _Figures(
        policy_summary(history, variant.scenario),
        job_figures([it for it in history.records if it.job.queue in inside], history.end),
        job_figures([it for it in history.records if it.job.queue not in inside], history.end),
    )


def _doubts(curve: Curve) -> Iterator[str]:
    first, *others = (point.summary.policies for point in curve.points)
    if others and all(each == first for each in others):
        yield f"Every value of {curve.field} gives the same figures."
    finished = {it.finished for point in curve.points for it in point.summary.policies.values()}
    if len(finished) > 1:
        yield (
            f"From {min(finished):,} to {max(finished):,} jobs finish. Where some never do, "
            "the delays are less than those jobs would really have."
        )
    elif stuck := next((it for each in first.values() for it in each.stuck.items()), None):
        name, why = stuck
        yield f"With every value some jobs never finish. {name} is left waiting. {why}"
