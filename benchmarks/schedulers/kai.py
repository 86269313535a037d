"""KAI, with the settings of its own scale tests and without its webhooks."""

from benchmarks.schedulers.scheduler import NO_RATE_LIMIT, Scheduler, Work
from benchmarks.schedulers.speed import patience_at
from gpuyard.documents import Manifest
from gpuyard.sandbox.processes import free_ports

_ALL = -1
_PARENT = "all-teams"
_STALE_AFTER, _CONSOLIDATED = 60, 16


class Kai(Scheduler):
    name, scheduler_name = "KAI", "kai-scheduler"
    programs = "scheduler", "binder", "podgrouper", "podgroupcontroller", "queuecontroller"
    option = "consolidation"
    groups = "/apis/scheduling.run.ai/v2alpha2/namespaces/default/podgroups"

    async def start(self) -> None:
        await self._define()
        queues = (_queue(*team, parentQueue=_PARENT) for team in self.setup.teams)
        await self.sandbox.create(_queue(_PARENT, _ALL, None), *queues)
        unlimited = {"qps": NO_RATE_LIMIT, "burst": NO_RATE_LIMIT}
        quiet = {"metrics-bind-address": 0, "health-probe-bind-address": 0}
        terse = {"zap-log-level": "error"}
        metrics, plugins = free_ports(2)
        scheduler = {
            "listen-address": f"127.0.0.1:{metrics}",
            "plugin-server-port": plugins,
            "v": 0,
            "max-consolidation-preemptees": _CONSOLIDATED if self.setup.uses_option else 0,
            "schedule-period": self.setup.real_period,
            "default-staleness-grace-period": f"{patience_at(self.setup.speed, _STALE_AFTER):f}s",
        }
        self._run("scheduler", unlimited | scheduler)
        self._run("binder", unlimited | quiet | terse | {"max-concurrent-reconciles": 100})
        self._run("podgrouper", unlimited | quiet | terse | {"max-concurrent-reconciles": 50})
        statuses = {"enable-podgroup-webhook": "false"}
        self._run("podgroupcontroller", unlimited | quiet | terse | statuses)
        statuses = {"enable-webhook": "false", "metrics-listen-address": 0}
        self._run("queuecontroller", unlimited | terse | statuses)

    def metadata(self, work: Work) -> Manifest:
        in_group = {"pod-group-name": work.name, "kai.scheduler/skip-podgrouper": "true"}
        return {
            "labels": {"kai.scheduler/queue": work.team},
            "annotations": in_group if work.minimum else {},
        }

    def group(self, work: Work) -> Manifest:
        return {
            "apiVersion": "scheduling.run.ai/v2alpha2",
            "kind": "PodGroup",
            # Its scheduler cannot patch a PodGroup that has no annotation.
            "metadata": {"name": work.name, "annotations": {"example.com/owner": work.name}},
            "spec": {"minMember": work.minimum, "queue": work.team},
        }


def _queue(name: str, quota: int, limit: int | None, **spec: str) -> Manifest:
    unbounded = {"quota": _ALL, "limit": _ALL, "overQuotaWeight": 1}
    gpus = unbounded | {"quota": quota, "limit": _ALL if limit is None else limit}
    return {
        "apiVersion": "scheduling.run.ai/v2",
        "kind": "Queue",
        "metadata": {"name": name},
        "spec": {"resources": {"gpu": gpus, "cpu": unbounded, "memory": unbounded}, **spec},
    }
