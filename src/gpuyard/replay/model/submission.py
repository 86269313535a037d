"""The pods that a job's owner, or a service's, would create."""

from collections.abc import Sequence
from functools import lru_cache

from msgspec.structs import replace

from gpuyard.kube.api.keys import PREFIX, SHARE_KEYS, Keys, Source
from gpuyard.kube.api.objects import Metadata
from gpuyard.kube.translate.disruption import disruption_policy_of, within_queue
from gpuyard.kube.translate.gpu_keys import with_gpu_keys
from gpuyard.kube.translate.people import time_limit_of
from gpuyard.model.disruption import DisruptionPolicy
from gpuyard.model.jobs import TimeLimit
from gpuyard.model.pods import Gang, Pod, PodRequirements
from gpuyard.model.queue_tree import QueueTree
from gpuyard.model.queues import Queue
from gpuyard.model.reasons import Held, Invalid
from gpuyard.replay.model.trace import Job, Scenario, ServiceTrace

_Stated = tuple[tuple[str, str], ...]

_HELD = Held("It is held, as it was when it was recorded.")


class Submitter:
    """Makes the pods of jobs and services, with their queues' defaults applied."""

    def __init__(self, scenario: Scenario) -> None:
        self._checkpoint_interval = scenario.checkpoint_interval
        self._grace_period = scenario.grace_period
        self.set_queues(scenario.queues)

    def set_queues(self, queues: Sequence[Queue]) -> None:
        self._tree = QueueTree(queues)
        self._requirements = lru_cache(4096)(self._requirements_in_queue)
        self._disruption = lru_cache(4096)(self._disruption_in_queue)
        self._time_limit = lru_cache(4096)(self._time_limit_in_queue)

    def pods(self, job: Job, number: int, attempt: int, now: float, used: float = 0.0) -> list[Pod]:
        """Return the pods of one attempt at a job, part by part.

        `used` is the seconds of its earlier runs, and of restarting for this one.
        """
        needs = [
            each
            for part in job.all_parts
            for requirements in [self._requirements(part.requirements, job.queue, part.keys)]
            for each in [(*requirements, dict(part.labels))] * part.pods
        ]
        name = job.pod_name or job.name
        grace = self._grace_period if job.grace_period is None else job.grace_period
        disruption = self._disruption(job.queue, job.preemptible, job.expected, grace, job.keys)
        if job.is_endless or job.retries is not None or not job.may_preempt:
            stated = {"endless": job.is_endless, "retries": job.retries}
            disruption = replace(disruption, may_evict=job.may_preempt, **stated)
        gang = Gang(str(number), name, len(needs)) if len(needs) > 1 else None
        time_limit, too_long = self._time_limit(job.queue, job.time_limit, job.keys)
        if used and time_limit and job.renews_time_limit:
            time_limit = TimeLimit(time_limit.seconds + used, granted=time_limit.seconds + used)
        return [
            Pod(
                uid=f"{number}/{rank}/{attempt}",
                name=f"{name}-{rank}" if gang else name,
                namespace=job.pod_namespace,
                labels=labels,
                requirements=requirements,
                obstacle=_HELD if job.is_held else obstacle or too_long,
                topped_at=job.topped_at,
                created=now,
                stamped_user=job.user,
                time_limit=time_limit,
                priority=job.priority,
                queue=job.queue,
                disruption=disruption,
                gang=gang,
                owner=str(number),
                index=str(rank),
            )
            for rank, (requirements, obstacle, labels) in enumerate(needs)
        ]

    def template(self, service: ServiceTrace) -> Pod:
        """Return the pod from which a service's replicas are made."""
        name, usual = service.scaler.name, self._disruption(service.queue, None, None, 0.0, ())
        requirements, obstacle = self._requirements(service.requirements, service.queue, ())
        return Pod(
            uid=name,
            name=name,
            namespace=service.queue,
            requirements=requirements,
            obstacle=obstacle,
            created=0.0,
            labels={"app": name},
            priority=service.priority,
            queue=service.queue,
            disruption=DisruptionPolicy(
                preemptible=usual.preemptible, endless=True, grace=service.grace
            ),
            owner=f"service/{name}",
        )

    def _requirements_in_queue(
        self, requirements: PodRequirements, queue: str, stated: _Stated
    ) -> tuple[PodRequirements, Invalid | None]:
        faults: list[str] = []
        keys, defaults = _keys(stated, faults), self._tree.pod_defaults(queue)
        keys.add_defaults(queue, {key: it for key, it in defaults.items() if key not in SHARE_KEYS})
        requirements = PodRequirements(
            requirements.request, within_queue(requirements.constraints, self._tree, queue)
        )
        requirements = with_gpu_keys(requirements, keys, self._tree.mig_profiles(queue))
        return requirements, Invalid("; ".join(faults) + ".") if faults else None

    def _time_limit_in_queue(
        self, queue: str, seconds: float | None, stated: _Stated
    ) -> tuple[TimeLimit | None, Invalid | None]:
        faults: list[str] = []
        keys = _keys((*stated, ("time-limit", f"{seconds:f}s")) if seconds else stated, faults)
        keys.add_defaults(queue, self._tree.pod_defaults(queue))
        found = time_limit_of(keys, self._tree.max_time_limit(queue))
        return found, Invalid("; ".join(faults) + ".") if faults else None

    def _disruption_in_queue(
        self,
        queue: str,
        preemptible: bool | None,
        expected: float | None,
        grace: float,
        stated: _Stated,
    ) -> DisruptionPolicy:
        keys = _keys(stated, [])
        interval = None if "checkpoint-interval" in keys else self._checkpoint_interval
        keys.add_defaults(queue, self._tree.pod_defaults(queue))
        usual = disruption_policy_of(keys)
        return replace(
            usual,
            preemptible=usual.preemptible if preemptible is None else preemptible,
            expected_runtime=expected or usual.expected_runtime,
            checkpoint_interval=interval or usual.checkpoint_interval,
            grace=grace,
        )


def _keys(stated: _Stated, faults: list[str]) -> Keys:
    own = Metadata(annotations={PREFIX + key: text for key, text in stated})
    return Keys([Source("Pod", own)], faults)
