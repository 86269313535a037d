"""What a replay takes for granted, and what to beware of in its figures."""

from collections.abc import Iterator, Sequence

from gpuyard.model.pools import group_key
from gpuyard.model.resources import CPU, MEMORY
from gpuyard.model.units import LARGEST_QUANTITY, counted, format_duration, parse_duration, some
from gpuyard.replay.model.trace import Scenario, ServiceTrace, Supply
from gpuyard.replay.results.actual import ActualCluster
from gpuyard.replay.results.summary import Assumption, Summary

_MODELS = {
    "hpa": "Kubernetes' HPA",
    "keda": "KEDA",
    "stack": "a gang scheduler, the HPA and Karpenter",
    "backfill": "Slurm's fair share with EASY backfill",
}
"""The baselines that stand for other programs."""

_Stated = Iterator[tuple[str, float | str | bool | list[int] | None, str]]
"""Each is a name, which is the scenario's field where there is one, a value and a sentence."""


def assumptions_of(
    scenario: Scenario,
    policies: Sequence[str],
    drop_unplaced: bool,
    actual: ActualCluster | None = None,
) -> dict[str, Assumption]:
    """Return the assumptions that bear on a scenario, by name. Times are in seconds."""
    stated = [*_of_policies(policies, actual), *_of_nodes(scenario), *_of_pools(scenario)]
    if scenario.jobs:
        stated += _of_jobs(scenario, drop_unplaced)
    for service in scenario.services:
        stated += _of_service(service, policies)
    return {name: Assumption(value, text) for name, value, text in stated}


def foremost(assumptions: dict[str, Assumption]) -> list[str]:
    """Return the sentences that belong beside any table of the figures."""
    names = "policies.", "actual", "checkpointInterval"
    return [each.text for name, each in assumptions.items() if name.startswith(names)]


def warnings_of(scenario: Scenario, summary: Summary) -> Iterator[str]:
    """Yield a sentence for each figure that is unknown, or that leaves something out."""
    figures = summary.policies.values()
    for pool in scenario.pools:
        if any(it.pools[pool.name].cost is None for it in figures if it.pools):
            groups = some(group.name for group in pool.groups if not group.price)
            yield f"The cost of pool {pool.name} is unknown: {groups} has no pricePerHour."
    for name in (service.scaler.name for service in scenario.services):
        if not any(it.services[name].requests for it in figures if it.services):
            yield f"Service {name} has no requests, so its attainment is unknown."
    if len({it.finished for it in figures}) > 1:
        counts = ", ".join(f"{it.finished:,} under {name}" for name, it in summary.policies.items())
        yield f"The columns do not finish the same jobs: {counts}."


def _of_policies(policies: Sequence[str], actual: ActualCluster | None) -> _Stated:
    yield "simulated", True, "The figures of every policy are simulated."
    for name in (each for each in policies if each in _MODELS):
        yield f"policies.{name}", "model", f"The policy {name} is our model of {_MODELS[name]}."
    if actual:
        gpus = counted(round(actual.gpus), "GPU")
        guess = ": the most that its runs held on each node. It may have been larger"
        yield (
            "actual",
            round(actual.gpus, 3),
            "“actual” is what really happened, among other work and rules that the input may not "
            f"hold. It is measured on its own cluster of {gpus}{guess * actual.is_guessed}.",
        )


def _of_jobs(scenario: Scenario, drop_unplaced: bool) -> _Stated:
    yield (
        "jobs",
        None,
        "A job needs the same time wherever it runs, and is submitted when it was, however long "
        "others waited. No work from before the input is there.",
    )
    interval = scenario.checkpoint_interval
    does = f"checkpoints every {_time(interval)}" if interval else "never checkpoints"
    loses = "the work since its last checkpoint" if interval else "all of its run"
    who = "A job that states no interval" if interval else "Unless it or its queue says so, a job"
    yield "checkpointInterval", interval, f"{who} {does}, and loses {loses} to an eviction."
    grace, stop = scenario.grace_period, scenario.stop_time
    yield "gracePeriod", grace, f"A job that states no grace period has one of {_time(grace)}."
    holds = "all of its grace period" if stop is None else f"{_time(stop)} of its grace period"
    yield "stopTime", stop, f"A job that is told to stop holds its GPUs for {holds}."
    recreate, backoff = scenario.recreate_time, scenario.failure_backoff
    yield "recreateTime", recreate, f"A job's owner takes {_time(recreate)} to make its pods anew."
    yield (
        "failureBackoff",
        backoff,
        f"The owner waits {_time(backoff)} after a job's first failure, and longer after more.",
    )
    restart = scenario.restart_cost
    yield (
        "restartCost",
        restart,
        f"A job that starts again holds its GPUs for {_time(restart)} before its work goes on.",
    )
    if endless := sum(job.duration is None and job.cancelled is None for job in scenario.jobs):
        count = f"{endless:,} of {len(scenario.jobs):,}"
        yield "endlessJobs", endless, f"Jobs with no duration never finish: {count}."
    if scenario.until is not None:
        yield (
            "actualUntil",
            scenario.until,
            f"The history ends {format_duration(scenario.until)} after second 0. A job that had "
            "not finished by then is replayed only as far as it had come.",
        )
    if drop_unplaced:
        yield "dropUnplaced", True, "A job that does not fit on arrival is dropped."


def _of_nodes(scenario: Scenario) -> _Stated:
    half_life = scenario.settings.usage_half_life
    yield "usageHalfLife", half_life, f"In fair share, past use halves every {_time(half_life)}."
    if changes := len(scenario.changes):
        count = counted(changes, "recorded change")
        yield "changes", changes, f"Every policy meets the {count} at the time that each was made."
    nodes = scenario.nodes
    unbounded = sum(LARGEST_QUANTITY in map(it.allocatable.get, (CPU, MEMORY)) for it in nodes)
    if unbounded:
        count = f"{unbounded:,} of {len(nodes):,}"
        text = f"Nodes that do not state their CPU or memory never run out of it: {count}."
        yield "unboundedNodes", unbounded, text
    failures = len(scenario.failures)
    text = f"GPUs fail only as the scenario states: {counted(failures, 'time')}."
    yield "failures", failures, text if failures else "No GPU fails."
    templates = (group.template for pool in scenario.pools for group in pool.groups)
    if any(node.may_be_repartitioned for node in (*nodes, *filter(None, templates))):
        takes, mixes = scenario.reshape_time, scenario.settings.mixes_layouts
        yield "reshapeTime", takes, f"Repartitioning a node takes {_time(takes)}."
        layouts = "mixed layouts, as with --mig-config" if mixes else "only the stock MIG layouts"
        yield "mixedLayouts", mixes, f"gpuyard uses {layouts}."
        slices = [each.replicas for each in scenario.sharings]
        ways = f"may be time-sliced {' or '.join(map(str, slices))} ways"
        yield "timeSlicing", slices, f"A card {ways if slices else 'is never time-sliced anew'}."


def _of_pools(scenario: Scenario) -> _Stated:
    for key in (group_key(pool.name, it.name) for pool in scenario.pools for it in pool.groups):
        supply = scenario.supplies.get(key, Supply())
        stock = counted(len(supply.stock_outs), "stock-out")
        text = f"A node of {key} takes {_time(supply.start_time)} to start. The group has {stock}."
        yield f"supply.{key}.startTime", supply.start_time, text


def _of_service(service: ServiceTrace, policies: Sequence[str]) -> _Stated:
    name = service.scaler.name
    balance = "random" if service.is_balanced_at_random else "least-requests"
    sent = "at random" if service.is_balanced_at_random else "to the replica that has the fewest"
    first, grace, timeout = service.first_size, service.grace, service.timeout
    stated: dict[str, tuple[float | str | None, str]] = {
        "profile": (None, "its replicas are as fast as its profile says"),
        "replicas": (first, f"it has {counted(first, 'ready replica')} at the first request"),
        "startTime": (service.start_time, f"a replica takes {_time(service.start_time)} to start"),
        "gracePeriod": (grace, f"a replica may drain for {_time(grace)}"),
        "timeout": (timeout, f"a request that is not begun in {_time(timeout)} is dropped"),
        "balance": (balance, f"requests go {sent}"),
        "warmUp": (service.warm_up, f"its warm-up is the first {_time(service.warm_up)}"),
    }
    for baseline, settings in ("keda", service.keda), ("fixed", service.fixed):
        if baseline in policies and settings is None:
            stated[baseline] = "hindsight", f"{baseline} is tuned in hindsight, on this traffic"
    for field, (value, text) in stated.items():
        yield f"services.{name}.{field}", value, f"Service {name}: {text}."


def _time(seconds: float) -> str:
    """Return a duration exactly, since it is a setting and not a measurement."""
    rounded = format_duration(seconds)
    is_exact = parse_duration(rounded.replace(" min", "m").replace(" ", "")) == seconds
    return rounded if is_exact else f"{seconds:,g} s"
