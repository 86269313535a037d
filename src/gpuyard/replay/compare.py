"""One scenario under several policies."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from gpuyard.errors import GpuyardError
from gpuyard.replay.inputs.observed import ACTUAL, actual_history
from gpuyard.replay.logged import Warnings
from gpuyard.replay.model.trace import Scenario
from gpuyard.replay.results.actual import cluster_of
from gpuyard.replay.results.assumptions import assumptions_of, warnings_of
from gpuyard.replay.results.digest import Digest, digest_of
from gpuyard.replay.results.summary import Summary, policy_summary, summarise
from gpuyard.replay.results.window import MeanGpus, over_one_window
from gpuyard.replay.simulation import simulator
from gpuyard.replay.sources import Sources
from gpuyard.replay.workers import Result, Step, Task, Watcher, run_all

T = TypeVar("T")


class Options(NamedTuple):
    """How to replay. With no policies, gpuyard is compared with the usual baselines."""

    policies: Sequence[str]
    drop_unplaced: bool
    workers: int

    def policies_for(self, scenario: Scenario) -> Sequence[str]:
        return self.policies or ["gpuyard", "stack", *(["backfill"] if scenario.jobs else [])]


def steps_of(scenario: Scenario) -> int:
    """Return the steps of progress that one replay takes."""
    if scenario.services:
        # Loaded before the workers are forked, so that a missing Numba is told once.
        import gpuyard.replay.simulation.services.deployment  # noqa: F401
    return len(scenario.jobs) + simulator.STEPS_A_SERVICE * len(scenario.services)


def compare(
    sources: Sources, scenario: Scenario, options: Options, warnings: Warnings, watch: Watcher
) -> tuple[Summary, dict[str, Digest]]:
    """Replay each policy, and return the summary and the digests of those that did not fail."""
    policies, steps = options.policies_for(scenario), steps_of(scenario)
    tasks = [
        Task(name, steps, partial(_replay, scenario, name, options.drop_unplaced))
        for name in policies
    ]
    results = run_all(tasks, options.workers, watch)
    raise_if_all_failed(results)
    warnings.add(message for result in results for message in result.warnings)
    digests, failed = split_failures(policies, results)
    cluster = None
    owned: dict[str, MeanGpus] = dict.fromkeys(digests, scenario.mean_gpus)
    if scenario.actual is not None:
        recorded = sources.as_recorded() or scenario
        with warnings.collecting():
            history = actual_history(replace(scenario, nodes=recorded.nodes))
        cluster = cluster_of(history, recorded)
        guess = cluster.gpus
        owned[ACTUAL] = (lambda *_: guess) if cluster.is_guessed else recorded.mean_gpus
        digests[ACTUAL] = digest_of(history, policy_summary(history, scenario, cluster))
    summary = summarise(scenario, {})
    figures = {name: each.figures for name, each in digests.items()}
    summary.policies = over_one_window(figures, owned)
    warnings.add(warnings_of(scenario, summary))
    summary.input, summary.failed, summary.warnings = sources.names, failed, list(warnings)
    summary.assumptions = assumptions_of(scenario, policies, options.drop_unplaced, cluster)
    return summary, digests


def _replay(scenario: Scenario, policy: str, drop_unplaced: bool, step: Step) -> Digest:
    history = simulator.replay(scenario, policy, drop_unplaced, step)
    return digest_of(history, policy_summary(history, scenario))


def split_failures(
    policies: Sequence[str], results: Sequence[Result[T]]
) -> tuple[dict[str, T], dict[str, str]]:
    """Return the values of the policies that ran to the end, and why each other did not."""
    values = {name: result.value for name, result in zip(policies, results, strict=True)}
    return (
        {name: it for name, it in values.items() if not isinstance(it, GpuyardError)},
        {name: str(it) for name, it in values.items() if isinstance(it, GpuyardError)},
    )


def raise_if_all_failed(results: Sequence[Result[T]]) -> None:
    errors = [result.value for result in results if isinstance(result.value, GpuyardError)]
    if len(errors) == len(results):
        raise errors[0]
