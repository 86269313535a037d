"""Saving the state that no pod shows, and restoring it in a new process."""

import math

from msgspec.structs import replace

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.nominations import Nomination, as_nominated
from gpuyard.engine.cache.running_columns import awaited_until
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.model.checkpoints import Checkpoint, WorkloadCheckpoint
from gpuyard.model.pods import Assignment, Phase

# Enough for all that is in flight, and well inside the size of one Kubernetes object.
_WORKLOADS_KEPT, _EVICTION_ACCOUNTS_KEPT = 3000, 100
# A pod's start is by the API server's clock, and a checkpoint's time by ours.
_CLOCK_SKEW = 60.0


def save(cache: Cache, now: float) -> Checkpoint:
    workloads = [
        (_stored_key(each), saved)
        for each in cache.workloads.by_key.values()
        if _may_have_checkpoint(each) and (saved := _checkpoint_of(each, now))
    ]
    if len(workloads) > _WORKLOADS_KEPT:
        workloads.sort(key=lambda each: _importance(each[1]))
    limiter = cache.rate_limiter
    accounts = sorted(limiter.evictions.items(), key=lambda each: len(each[1].spent))
    return Checkpoint(
        as_of=cache.quota.usage_as_of,
        recent_use=cache.quota.recent_use(),
        recent_use_by_user=cache.quota.users.recent_use(),
        runtimes=cache.runtimes.checkpoint(),
        workloads=dict(workloads[-_WORKLOADS_KEPT:]),
        node_removals=list(limiter.removals.spent),
        evictions_by_queue={
            account: list(map(math.floor, limit.spent))
            for account, limit in accounts[-_EVICTION_ACCOUNTS_KEPT:]
        },
    )


def restore(cache: Cache, checkpoint: Checkpoint, now: float) -> None:
    cache.sync(now)
    quota, limiter = cache.quota, cache.rate_limiter
    of_every_queue = dict.fromkeys(quota.leaves, checkpoint.evictions)
    for account, times in (of_every_queue | checkpoint.evictions_by_queue).items():
        limiter.spend_evictions(account, sorted(min(it, now) for it in times))
    limiter.removals.spend(sorted(min(it, now) for it in checkpoint.node_removals))
    borrowing = {each.name: each.borrowed_or_blocked for each in quota.named()}
    quota.restore(checkpoint.recent_use, checkpoint.as_of, borrowing)
    quota.restore_users(checkpoint.recent_use_by_user)
    cache.runtimes.restore(checkpoint.runtimes)
    for workload in cache.workloads.waiting.values() if checkpoint.runtimes else ():
        cache.workloads.touch(workload)  # Its name may be known now.
    for workload in cache.workloads.by_key.values():
        keys = _stored_key(workload), *_earlier_keys(workload)
        saved = next(filter(None, map(checkpoint.workloads.get, keys)), None)
        if saved or workload.allowance.is_fixed:
            cache.workloads.touch(workload)
            workload.allowance.restore(_time_limit_of(workload, saved, checkpoint))
        if saved:
            workload.restore(saved)
    for workload in list(cache.workloads.waiting.values()):
        _restore_nomination(cache, workload)


def _may_have_checkpoint(workload: Workload) -> bool:
    """Return False, quickly, for most work, which has simply run since it came."""
    history = workload.history
    return bool(
        workload.ran_before
        or history.was_evicted
        or history.shielded_until
        or history.backfills
        or workload.is_protected
        or history.was_denied_protection
        or history.blocked_since is not None
        or history.may_preempt_from > 0
        or (workload.whole_with and workload.missing)
        or workload.allowance.saved() is not None
        or workload.held_for
        or workload.is_held
    )


def _checkpoint_of(workload: Workload, now: float) -> WorkloadCheckpoint | None:
    """Return what a new process could not tell from its pods, if there is anything."""
    history = workload.history
    saved = WorkloadCheckpoint(
        submitted=workload.submitted,
        ran_before=round(workload.ran_before),
        was_evicted=history.was_evicted,
        shielded_until=history.shielded_until,
        backfills=tuple(sorted(history.backfills)),
        protected_gpu=None if workload.disruption.protected else history.protected_gpu,
        was_denied_protection=history.was_denied_protection,
        blocked_since=history.blocked_since,
        may_claim_from=history.may_preempt_from if history.may_preempt_from > now else None,
        whole_with=workload.whole_with if workload.missing else None,
        time_limit=workload.allowance.saved(),
        held_for=round(workload.held_for),
        held_since=workload.held_since,
    )
    return (
        saved
        if workload.has_work_left and saved != WorkloadCheckpoint(workload.submitted)
        else None
    )


def _time_limit_of(
    workload: Workload, saved: WorkloadCheckpoint | None, checkpoint: Checkpoint
) -> float | None:
    """Return the limit that it started with: zero if it had none, and None if that is unknown."""
    if saved and saved.time_limit is not None:
        return saved.time_limit
    if workload.running_since is None or checkpoint.as_of is None:
        return None
    ran_before_save = workload.running_since < checkpoint.as_of - _CLOCK_SKEW
    would_be_listed = saved is not None or len(checkpoint.workloads) < _WORKLOADS_KEPT
    return 0 if ran_before_save and would_be_listed else None


def _importance(saved: WorkloadCheckpoint) -> tuple[bool, bool, bool]:
    """Return a key that is lowest for what a full checkpoint can best do without.

    Work that began before its queue had a time limit would be ended. A hold, or a limit alone, can
    mostly be read from the pods again.
    """
    has_only_limit = saved == WorkloadCheckpoint(saved.submitted, time_limit=saved.time_limit)
    return saved.time_limit == 0, saved.held_since is None, not has_only_limit


def _restore_nomination(cache: Cache, workload: Workload) -> None:
    """Nominate pods again to their `nominatedNodeName`, while victims still terminate there."""
    table = cache.node_table
    placed = [
        cache.pods.resolved(replace(pod, assignment=Assignment(pod.nominated)))
        for pod in workload.ready
        if pod.nominated and table.node(pod.nominated)
    ]
    neighbours = (pod for each in placed for pod in table.pods_on(each.node))
    if awaited := {it.uid: awaited_until(it) for it in neighbours if it.phase is Phase.TERMINATING}:
        deadline = max(awaited.values())
        cache.nominations.add(Nomination(workload, as_nominated(placed), deadline, list(awaited)))


def _stored_key(workload: Workload) -> str:
    """A new process knows a pod that inherited its workload only by that pod's own uid."""
    is_inherited = workload.key.startswith("pod/") and workload.pods
    return f"pod/{next(reversed(workload.pods))}" if is_inherited else workload.key


def _earlier_keys(workload: Workload) -> list[str]:
    """The ledger of an earlier release has a RayJob's gang under the uid of its RayCluster."""
    is_owners = workload.gang is not None and workload.gang.is_unique and workload.pods
    return [f"{workload.key.rpartition('/')[0]}/{workload.owner}"] if is_owners else []
