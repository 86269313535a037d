"""What a Job says about the pods that it will replace, and those that it has yet to run."""

from msgspec import field

from gpuyard.kube.objects import Fields, Object


class _OnCondition(Fields):
    type: str
    status: str = "True"


class _FailureRule(Fields):
    action: str
    on_pod_conditions: list[_OnCondition] | None = None


class _FailurePolicy(Fields):
    rules: list[_FailureRule] = []


class _JobSpec(Fields):
    backoff_limit: int = 6
    backoff_limit_per_index: int | None = None
    completions: int | None = None
    parallelism: int = 1
    pod_failure_policy: _FailurePolicy = field(default_factory=_FailurePolicy)


class _JobStatus(Fields):
    failed: int = 0
    succeeded: int = 0


class JobObject(Object):
    spec: _JobSpec = field(default_factory=_JobSpec)
    status: _JobStatus = field(default_factory=_JobStatus)

    def retries(self, index_failures: int = 0) -> int | None:
        """How many more evictions it survives. None is any number."""
        spec = self.spec
        for rule in spec.pod_failure_policy.rules:
            conditions = rule.on_pod_conditions or ()
            if any(it.type == "DisruptionTarget" and it.status == "True" for it in conditions):
                if rule.action != "Count":
                    return None if rule.action == "Ignore" else 0
                break
        if (
            spec.backoff_limit_per_index is not None
            and index_failures >= spec.backoff_limit_per_index
        ):
            return 0
        return max(0, spec.backoff_limit - self.status.failed)

    @property
    def left(self) -> int | None:
        """The most pods that it will still run at once, if it has a number to complete."""
        if self.spec.completions is None:
            return None
        return max(1, min(self.spec.completions - self.status.succeeded, self.spec.parallelism))
