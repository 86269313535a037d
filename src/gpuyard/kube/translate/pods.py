"""Translation of an API pod to the model's pod."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache

from msgspec.structs import replace

from gpuyard.kube.api.keys import PREFIX, SHARE_KEYS, Keys, Source
from gpuyard.kube.api.objects import PodObject, seconds_of
from gpuyard.kube.api.scope import is_daemon
from gpuyard.kube.api.well_known import SAFE_TO_EVICT, is_pinned
from gpuyard.kube.translate import cards, people
from gpuyard.kube.translate.amounts import pod_amounts, within_limit
from gpuyard.kube.translate.constraints import constraints_of
from gpuyard.kube.translate.disruption import choose_queue, disruption_policy_of, within_queue
from gpuyard.kube.translate.gpu_keys import AcceptedGpus, with_gpu_keys
from gpuyard.kube.translate.integrations.compat import Compat, pod_set_of
from gpuyard.kube.translate.integrations.context import Context
from gpuyard.kube.translate.integrations.gangs import gang_of, ray_job_of
from gpuyard.kube.translate.integrations.gpu_shares import adopt_share
from gpuyard.kube.translate.integrations.pod_groups import group_of
from gpuyard.kube.translate.integrations.priorities import Priority
from gpuyard.kube.translate.integrations.survival import Survival, survival_of
from gpuyard.kube.translate.pod_claims import Claimed, PodClaims, may_have_claims
from gpuyard.kube.translate.pod_status import ended_at, phase_of, started_at, stop_of, was_refused
from gpuyard.kube.translate.sizes import excess_in
from gpuyard.model.disruption import DisruptionPolicy
from gpuyard.model.pods import Gang, Pod, PodRequirements
from gpuyard.model.queue_tree import QueueTree
from gpuyard.model.reasons import ClaimsReleasing, Gated, Invalid, Reason
from gpuyard.model.resources import Request

_INDEX_KEYS = (
    "batch.kubernetes.io/job-completion-index",
    "apps.kubernetes.io/pod-index",
)
_JOBSET_INDEX = "jobset.sigs.k8s.io/job-global-index"
_FAULTS_SHOWN = 10


def to_pod(
    pod: PodObject, owners: Sequence[Source], tree: QueueTree, context: Context | None = None
) -> Pod:
    """Return the model's pod. `owners` runs from the pod's own up to the topmost.

    It never raises: a pending pod that is invalid gets an obstacle that says why.
    """
    metadata, spec, context = pod.metadata, pod.spec, context or Context()
    faults: list[str] = []
    is_ours = context.scope.covers(pod)
    lineage = [Source("Pod", metadata), *owners]
    keys = Keys(lineage if is_ours else [], faults)
    amounts, priority, group, named_queue = pod_amounts(pod, faults), Priority.of(spec), None, None
    if is_ours:
        group = group_of(pod, keys, context)
        compat = Compat(pod, owners, group, context)
        compat.add_to(keys, tree)
        adopt_share(pod, keys, amounts, context)
        priority = compat.priority
        named_queue = compat.named_queue() if context.scope.is_read_only else None
    queue, no_queue = choose_queue(tree, metadata.namespace, keys)
    excess = excess_in(pod)
    requirements = _requirements(
        pod, amounts, context, is_refused=bool(excess) and not spec.node_name
    )
    if excess and is_ours:
        faults.insert(0, f"It has {excess}")
    if is_ours:
        keys.add_defaults(queue, tree.pod_defaults(queue))
    claimed = Claimed(requirements.request)
    if may_have_claims(pod, requirements.request, context):
        accepted = AcceptedGpus.of(keys, tree.mig_profiles(queue)) if is_ours else AcceptedGpus()
        claimed = PodClaims(pod, context, accepted).add_to(requirements.request)
        requirements = PodRequirements(claimed.request, requirements.constraints)
    if is_ours:
        _drop_unused_shares(pod, requirements.request, keys, context.scope.is_read_only)
        requirements = PodRequirements(
            requirements.request, within_queue(requirements.constraints, tree, queue)
        )
        requirements = with_gpu_keys(requirements, keys, tree.mig_profiles(queue))
    disruption = _disruption_policy(
        pod, survival_of(pod, owners, context.unpatchable), keys, priority
    )
    gang = gang_of(pod, owners, keys, group, context) if is_ours else None
    if gang and (pod_set := pod_set_of(pod, keys, gang, group)) is not None:
        requirements = _kept_together(requirements, pod_set=pod_set)
    if gang and claimed.has_channel:
        requirements = _kept_together(requirements, in_one_clique=True)
    time_limit = (
        people.time_limit_of(keys, tree.max_time_limit(queue), lineage) if is_ours else None
    )
    topped_at = people.topped_at(lineage, faults)
    obstacle: Reason | None = None
    assignment = None
    if spec.node_name:
        assignment = cards.assignment_of(pod, requirements.request)
        assignment = replace(assignment, claims=claimed.allocations) if claimed.keys else assignment
    elif isinstance(claimed.obstacle, ClaimsReleasing):
        obstacle = claimed.obstacle  # Its devices must be given back, whatever else is wrong.
    else:  # Last, since reading any key can add a fault.
        obstacle = people.hold_on(lineage, keys, faults)
        obstacle = _obstacle(pod, requirements.request, faults, context, obstacle)
        obstacle = obstacle or no_queue or claimed.obstacle
    return Pod(
        uid=metadata.uid,
        name=metadata.name,
        namespace=metadata.namespace,
        requirements=requirements if excess else _interned(requirements),
        created=metadata.created or 0.0,
        labels=metadata.labels,
        volume_claims=_volume_claims(pod),
        claim_keys=claimed.keys,
        priority=priority.value,
        managed=is_ours,
        is_daemon=is_daemon(pod),
        is_pinned=is_pinned(metadata.annotations),
        is_safe_to_evict=metadata.annotations.get(SAFE_TO_EVICT) == "true",
        queue=queue,
        named_queue=named_queue,
        disruption=disruption,
        stamped_user=people.user_of(lineage),
        time_limit=time_limit,
        topped_at=topped_at,
        gang=gang,
        top_owner=people.top_owner_of(lineage),
        owner=_owner(pod, owners, gang),
        index=_index(metadata.labels | metadata.annotations),
        phase=phase_of(pod),
        assignment=assignment,
        started=started_at(pod),
        is_ready=pod.is_ready,
        is_pending=pod.status.phase == "Pending",
        ended=ended_at(pod),
        stop=stop_of(pod),
        nominated=pod.status.nominated_node_name or None,
        leaves_by=seconds_of(metadata.deletion_timestamp),
        obstacle=obstacle,
        was_refused=was_refused(pod),
    )


def _kept_together(requirements: PodRequirements, **changes: object) -> PodRequirements:
    constraints = requirements.constraints
    together = replace(constraints.together, **changes)
    return replace(requirements, constraints=replace(constraints, together=together))


def _requirements(
    pod: PodObject, amounts: Counter[str], context: Context, is_refused: bool
) -> PodRequirements:
    """Return what a pod needs. The engine sees only the CPU, memory and GPUs of a refused one."""
    if is_refused:
        return PodRequirements(replace(Request.of(amounts), other=()))
    return PodRequirements(Request.of(within_limit(amounts, context.offered)), constraints_of(pod))


@lru_cache(maxsize=4096)
def _interned(requirements: PodRequirements) -> PodRequirements:
    """Intern equal requirements, which saves memory and lets caches compare by identity."""
    return requirements


def _drop_unused_shares(pod: PodObject, request: Request, keys: Keys, is_read_only: bool) -> None:
    """Drop the share keys that do not apply to the pod.

    A queue's default applies only to a pod that is wired for it. A running pod keeps what it was
    bound with.
    """
    for key in (each for each in SHARE_KEYS if each in keys):
        if pod.spec.node_name and not is_read_only:
            annotations = pod.metadata.annotations
            is_meant = cards.CARD_TAG in annotations and PREFIX + key in annotations
        else:
            has_own = any(it in keys and keys.source(it).kind != "GpuQueue" for it in SHARE_KEYS)
            takes_default = not (has_own or request.wants_gpu or cards.wiring_fault(pod))
            is_meant = keys.source(key).kind != "GpuQueue" or takes_default
        if not is_meant:
            keys.drop(key)


def _index(stated: Mapping[str, str]) -> str | None:
    """Return the pod's rank as text that sorts. The Jobs of a JobSet each count from 0."""
    index = next((stated[key] for key in _INDEX_KEYS if key in stated), None)
    job = stated.get(_JOBSET_INDEX)
    return index if job is None or index is None else f"{job:0>6}-{index:0>6}"


def _disruption_policy(
    pod: PodObject, survival: Survival, keys: Keys, priority: Priority
) -> DisruptionPolicy:
    return replace(
        disruption_policy_of(keys),
        may_evict=priority.may_preempt,
        endless=pod.spec.is_endless,
        retries=survival.retries,
        goes_whole=survival.goes_whole,
        grace=pod.grace_period,
    )


def _owner(pod: PodObject, owners: Sequence[Source], gang: Gang | None) -> str | None:
    """Return the uid of what will recreate a pod. A gang is known again by its own key."""
    if gang is None and (ray_job := ray_job_of(owners)):
        return ray_job.metadata.uid
    return pod.metadata.controller.uid if pod.metadata.controller else None


def _volume_claims(pod: PodObject) -> tuple[str, ...]:
    names = (
        claim.claim_name
        if (claim := volume.persistent_volume_claim)
        else f"{pod.metadata.name}-{volume.name}"
        for volume in pod.spec.volumes
        if volume.persistent_volume_claim or volume.ephemeral is not None
    )
    return tuple(f"{pod.metadata.namespace}/{name}" for name in dict.fromkeys(names))


def _obstacle(
    pod: PodObject, request: Request, faults: list[str], context: Context, hold: Reason | None
) -> Reason | None:
    if gates := pod.spec.scheduling_gates:
        return Gated(f"It is held by the scheduling gate {gates[0].name}.")
    if hold:
        return hold
    if faults:
        return Invalid("; ".join(faults[:_FAULTS_SHOWN]) + ".")
    # In read-only mode we assume that our webhook would have wired the pod.
    needs_wiring = (request.fraction or request.gpu_memory) and not context.scope.is_read_only
    return context.obstacle or (cards.wiring_fault(pod) if needs_wiring else None)
