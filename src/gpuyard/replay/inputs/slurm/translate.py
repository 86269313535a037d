"""An export's attempts as jobs, with the runs that they really had."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest

from msgspec.structs import replace

from gpuyard.errors import InputError
from gpuyard.model.pods import PodRequirements
from gpuyard.model.resources import Request
from gpuyard.model.units import counted
from gpuyard.replay.inputs.observed import work_in
from gpuyard.replay.inputs.slurm.attempts import Attempt, read_attempts
from gpuyard.replay.inputs.slurm.export import REMEDY, lacking
from gpuyard.replay.inputs.slurm.nodes import Suitability, infer_nodes, shares_of
from gpuyard.replay.inputs.tables import Table
from gpuyard.replay.model.runs import Outcome, Run
from gpuyard.replay.model.trace import DEFAULT_QUEUE, Job, Scenario

log = logging.getLogger(__name__)

Components = list[Attempt]
"""One attempt at all the parts of a job. Most jobs have one part."""

# The states after which a job may run again, and what each makes of the run that it ends.
_INTERRUPTIONS = {
    "PREEMPTED": Outcome.EVICTED,
    "REQUEUED": Outcome.EVICTED,
    "NODE_FAIL": Outcome.FAILED,
    "BOOT_FAIL": Outcome.FAILED,
    "RESIZING": Outcome.FINISHED,
    "": Outcome.EVICTED,
}
_AS_SLURM_PLACES = (("mixed-gpu-models", "true"),)


def with_export(scenario: Scenario, table: Table) -> Scenario:
    """Return the scenario with the export's jobs, and its nodes if the scenario has none."""
    jobs = dict(_by_job(read_attempts(table)))
    attempts = [each for tries in jobs.values() for components in tries for each in components]
    jobs = _usable(table, jobs, {node.name for node in scenario.nodes})
    if not jobs:
        raise InputError(f"{table.path}: there are no jobs in it that can be replayed")
    if not any(each.resources and each.resources.gpus for each in attempts):
        log.warning(
            "%s: no job has GPUs. Slurm counts them only if AccountingStorageTRES lists gres/gpu.",
            table.path,
        )
    if not (scenario.nodes or scenario.pools):
        scenario = _with_inferred_nodes(scenario, table, attempts)
    suitability = Suitability(scenario.nodes, attempts)
    origin = min(tries[0][0].submit for tries in jobs.values())
    actual = {name: list(_runs(tries, origin)) for name, tries in jobs.items()}
    made = [_job(name, tries, actual[name], origin, suitability) for name, tries in jobs.items()]
    moments = (it for each in attempts for it in (each.submit, each.end, each.seen_running) if it)
    return replace(scenario, jobs=made, actual=actual, until=max(moments) - origin, origin=origin)


def _by_job(attempts: Iterable[Attempt]) -> Iterator[tuple[str, list[Components]]]:
    """Group attempts by job. Of repeated rows the last wins, and a reused id is a new job."""
    rows: dict[str, dict[int, dict[tuple[float, float], Attempt]]] = defaultdict(dict)
    for each in attempts:
        started = math.inf if each.start is None else each.start
        rows[each.job].setdefault(each.component, {})[each.submit, started] = each
    for job, components in rows.items():
        in_order = (_in_order(components[number]) for number in sorted(components))
        lives: list[list[Components]] = [[]]
        for together in zip_longest(*in_order):
            if lives[-1] and lives[-1][-1][0].state not in _INTERRUPTIONS:
                lives.append([])
            lives[-1].append(list(filter(None, together)))
        yield from ((f"{job}#{n}" if n > 1 else job, life) for n, life in enumerate(lives, 1))


def _in_order(attempts: dict[tuple[float, float], Attempt]) -> list[Attempt]:
    """Sort attempts, dropping a pending row that a later export shows to have started."""
    ordered = [attempts[key] for key in sorted(attempts)]
    started = {it.submit for it in ordered if it.start and it.state not in _INTERRUPTIONS}
    return [each for each in ordered if each.start is not None or each.submit not in started]


def _usable(
    table: Table, jobs: dict[str, list[Components]], nodes: set[str]
) -> dict[str, list[Components]]:
    hosts = {
        name: {it for each in _sized(tries) for it in each.hosts} for name, tries in jobs.items()
    }
    names_agree = any(nodes & each for each in hosts.values())
    exclusions: dict[str, Callable[[str], object]] = {
        "never became eligible to start": lambda name: jobs[name][0][0].is_held,
        f"never started, and the export does not say what was asked for. {REMEDY}": (
            lambda name: not _sized(jobs[name])
        ),
        "ran on other nodes than those given": (
            lambda name: names_agree and hosts[name] and not hosts[name] & nodes
        ),
    }
    for why, applies in exclusions.items():
        kept = {name: tries for name, tries in jobs.items() if not applies(name)}
        if left_out := len(jobs) - len(kept):
            log.warning("%s: left out %s that %s", table.path, counted(left_out, "job"), why)
        jobs = kept
    return jobs


def _with_inferred_nodes(scenario: Scenario, table: Table, attempts: list[Attempt]) -> Scenario:
    if not (nodes := infer_nodes(attempts)):
        raise lacking(table, "the NodeList of jobs that ran, and no --nodes are given")
    scenario = replace(scenario, nodes=nodes)
    log.warning(
        "No nodes were given, so these are the %s that the jobs ran on, each with the most GPUs "
        "held on it at once: %s in all. The real cluster may be larger. To state it, give --nodes.",
        counted(len(nodes), "node"),
        counted(scenario.gpus, "GPU"),
    )
    return scenario


def _sized(tries: Sequence[Components]) -> Components:
    """Return the latest attempt that gives the job's size, preferring one that ran."""
    known = [components for components in tries if all(each.resources for each in components)]
    return max(reversed(known), key=lambda it: it[0].start is not None, default=[])


def _runs(tries: Sequence[Components], origin: float) -> Iterator[Run]:
    for components in tries:
        if (start := components[0].start) is None:
            continue
        assignments = [
            (host, tuple[int, ...]())
            for each in components
            for host in each.hosts or [""] * (each.resources.nodes if each.resources else 1)
        ]
        state, ends = components[0].state, [it.end for it in components if it.end is not None]
        if len(ends) < len(components):
            yield Run(start - origin, assignments)
            return
        is_interrupted = components is not tries[-1] or state in ("PREEMPTED", "REQUEUED")
        outcome = _INTERRUPTIONS[state] if is_interrupted else Outcome.FINISHED
        yield Run(start - origin, assignments, max(ends) - origin, outcome)


def _job(
    name: str, tries: list[Components], runs: list[Run], origin: float, suitability: Suitability
) -> Job:
    first, last, sized = tries[0][0], tries[-1][0], _sized(tries)
    outcome = runs[-1].outcome if runs and last.start is not None else None
    is_given_up = outcome not in (Outcome.FINISHED, Outcome.RUNNING) and last.state != "REQUEUED"
    needs = Counter(
        requirements for each in sized for requirements in _pod_requirements(each, suitability)
    )
    work = work_in(runs, None) if outcome is Outcome.FINISHED else None
    whole, *parts = (
        Job(
            name=name,
            pod_name=first.name and f"{first.name}-{first.job.rpartition('/')[2]}",
            submit=first.submit - origin,
            duration=work,
            requirements=requirements,
            pods=pods,
            queue=first.account or DEFAULT_QUEUE,
            expected=sized[0].limit,
            user=first.user,
            # Slurm ends a job a little late, and gives one that it requeues its whole limit again.
            time_limit=max(sized[0].limit, work or 0) if sized[0].limit else None,
            renews_time_limit=True,
            keys=_AS_SLURM_PLACES if needs.total() > 1 else (),
            cancelled=last.end - origin if is_given_up and last.end is not None else None,
        )
        for requirements, pods in needs.items()
    )
    return replace(whole, parts=tuple(parts))


def _pod_requirements(attempt: Attempt, suitability: Suitability) -> Iterator[PodRequirements]:
    assert attempt.resources is not None
    for gpus, cpu, memory in shares_of(attempt.resources):
        constraints = suitability.constraints(
            attempt.resources.gpu_types if gpus else (), attempt.partitions
        )
        yield PodRequirements(Request(gpus=gpus, cpu=cpu, memory=memory), constraints)
