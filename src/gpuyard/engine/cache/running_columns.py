"""The columns of the table of running pods: what each holds, and the times that they give."""

import math

import numpy as np

from gpuyard.engine.cache.snapshot.queue_usage import QueueUsage
from gpuyard.engine.cache.snapshot.quota_tree import QuotaTree
from gpuyard.engine.cache.snapshot.stranding import topologies_closed_by
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.engine.util import tuning
from gpuyard.engine.util.table import Table
from gpuyard.model.arrays import Floats, Mask
from gpuyard.model.pods import Pod

Record = dict[str, float]

# Each column, with what it holds for a vacant slot. That also gives its type.
VACANT: Record = {
    "row": 0,  # Its node's row in the node table.
    "gpu": 0.0,
    "cpu": 0.0,
    "memory": 0.0,
    "awaited_until": -math.inf,  # For a terminating pod, when it is no longer waited for.
    "is_slow_to_stop": False,  # It is terminating, with a grace period that we could cut short.
    "position": 0,  # Among its workload's pods, the oldest first.
    "repels": False,  # Its anti-affinity keeps other namespaces' plain pods off its node.
    "is_running": False,
    "queue": -1,  # The number of its queue's usage.
    "priority": 0,
    "capped_priority": 0,  # What its priority counts for against other queues.
    "is_evictable": False,
    "is_protected": False,
    "is_serving": False,
    "is_endless": False,
    "is_backfill": False,
    "opts_in": False,
    "goes_alone": False,  # It is in no gang, or its gang can do without it.
    "is_last_choice": False,  # To evict it would fail its Job.
    "spends_retry": False,
    "spans_nodes": False,  # It goes only with a gang that is larger than any node.
    "workload_gpu": 0.0,
    "grace": 0.0,
    "since": 0.0,
    "runs_since": math.inf,  # When it would have started, had all its runs been one.
    "checkpoint_interval": 1.0,
    "min_runtime_ends": math.inf,
    "voluntary_from": math.inf,  # When voluntary preemption may first take it.
    "restartable_from": math.inf,  # The same for work that has not opted in, if it loses little.
    "expected_end": math.inf,
    "deadline": math.inf,  # When it reaches its time limit.
    "loss": 0.0,
}


def pod_columns(pod: Pod, row: int) -> Record:
    request = pod.request
    return {
        "row": row,
        "repels": bool(topologies_closed_by(pod)),
        "gpu": request.milli_gpu,
        "cpu": request.cpu,
        "memory": request.memory,
    }


def workload_columns(workload: Workload, quota: QuotaTree, surplus: int) -> Record:
    disruption, history, queue = workload.disruption, workload.history, quota.leaf(workload.queue)
    since, interval = workload.running_since or 0.0, disruption.checkpoint_interval or math.inf
    goes_alone = surplus > 0 or len(workload.running) == 1
    lost_pods = 1 if goes_alone else len(workload.running)
    opts_in = disruption.opts_in
    voluntary_from = max(since + queue.min_runtime, history.shielded_until)
    if history.was_evicted:  # Not again before it has a checkpoint to show for this run.
        voluntary_from = max(voluntary_from, since + interval + tuning.RESTART_LOSS)
    done = workload.ran_before if disruption.checkpoint_interval else 0.0
    return {
        "is_running": True,
        "queue": queue.number,
        "priority": workload.priority,
        "capped_priority": queue.capped_priority(workload.priority),
        "is_evictable": not (workload.is_protected or workload.is_unevictable),
        "is_protected": workload.is_protected,
        "is_serving": disruption.serving,
        "is_endless": disruption.endless or disruption.serving,
        "is_backfill": bool(history.backfills),
        "opts_in": opts_in,
        "goes_alone": goes_alone,
        "is_last_choice": disruption.retries is not None and disruption.retries < lost_pods,
        "spends_retry": disruption.retries is not None,
        "spans_nodes": not goes_alone and quota.spans_nodes(workload.milli_gpu),
        "workload_gpu": workload.milli_gpu,
        "grace": disruption.grace,
        "since": since,
        "runs_since": since - workload.ran_before,
        "checkpoint_interval": interval,
        "min_runtime_ends": since + queue.min_runtime,
        "voluntary_from": voluntary_from if opts_in else math.inf,
        "restartable_from": _restartable_from(workload, queue),
        "expected_end": since + (disruption.expected_runtime or math.inf) - done,
        "deadline": workload.deadline,
    }


def have_run_for(running: Table, seconds: float, now: float) -> Mask:
    """Return the running pods whose workloads have run for so long, in all their runs together."""
    return running["runs_since"] <= now - seconds


def known_ends(running: Table, now: float) -> Floats:
    """Return when each pod should end, or inf. An expected runtime that it has overrun is void."""
    expected, deadline = running["expected_end"], running["deadline"]
    ends: Floats = np.minimum(np.where(expected > now, expected, math.inf), deadline)
    return np.where(ends > now, ends, math.inf)


def awaited_until(terminating: Pod) -> float:
    """Return when a preemptor stops waiting for a terminating pod to go."""
    if terminating.leaves_by is None:
        return -math.inf
    excess = max(0.0, terminating.disruption.grace - tuning.LONGEST_GRACE)
    return terminating.leaves_by - excess + tuning.OVERDUE_AFTER


def _restartable_from(workload: Workload, queue: QueueUsage) -> float:
    """The less that it has run, the less it loses, so only a stated `minRuntime` counts."""
    disruption, history = workload.disruption, workload.history
    if disruption.opts_in or disruption.serving or disruption.retries is not None:
        return math.inf
    # A victim is cheap again each time that it restarts, so it might otherwise never finish.
    if workload.ran_before >= tuning.LOST_ENOUGH:
        return math.inf
    return max((workload.running_since or 0.0) + queue.stated_min_runtime, history.shielded_until)
