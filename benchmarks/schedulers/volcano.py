"""Volcano, as its guides to capacity, GPU packing and large clusters advise, without webhooks."""

import json

from benchmarks.schedulers.scheduler import NO_RATE_LIMIT, Scheduler, Team, Work
from gpuyard.documents import Manifest
from gpuyard.model.resources import GPU

_API = "scheduling.volcano.sh/v1beta1"


class Volcano(Scheduler):
    name, scheduler_name = "Volcano", "volcano"
    programs = "scheduler", "controller-manager"
    option = "gangreclaim"
    groups = f"/apis/{_API}/namespaces/default/podgroups"

    async def start(self) -> None:
        await self._define()
        await self.sandbox.create(*map(_queue, self.setup.teams))
        (file := self.sandbox.directory / "volcano/scheduler.conf").parent.mkdir()
        file.write_text(json.dumps(self.configuration()))
        both = {
            "kubeconfig": self.sandbox.kubeconfig,
            "kube-api-qps": NO_RATE_LIMIT,
            "kube-api-burst": NO_RATE_LIMIT,
            "leader-elect": "false",
        }
        scheduler = {
            "scheduler-conf": file,
            "cache-dumper": "false",
            "schedule-period": self.setup.real_period,
        }
        self._run("scheduler", both | scheduler)
        # The others only cost time while there is no Volcano Job.
        needed = {"controllers": "+pg-controller,+queue-controller"}
        self._run("controller-manager", both | needed | {"worker-threads-for-podgroup": 50})

    def configuration(self) -> Manifest:
        packing = {"resources": {GPU: {"type": "MostAllocated", "weight": 2}}}
        first: list[Manifest] = [
            {"name": "priority"},
            {"name": "gang", "enablePreemptable": False},
            {"name": "conformance"},
        ]
        second: list[Manifest] = [
            {"name": "drf", "enablePreemptable": False},
            {"name": "predicates"},
            {"name": "resource-strategy-fit", "arguments": packing},
        ]
        if self.setup.uses_option:  # As in its own tests of that action.
            actions, deciding = "allocate, backfill, gangreclaim", first
        else:
            actions, deciding = "enqueue, allocate, backfill, reclaim", second
        deciding.append({"name": "capacity"})
        return {"actions": actions, "tiers": [{"plugins": first}, {"plugins": second}]}

    def metadata(self, work: Work) -> Manifest:
        in_group = {"scheduling.k8s.io/group-name": work.name} if work.minimum else {}
        return {"annotations": {"scheduling.volcano.sh/queue-name": work.team, **in_group}}

    def group(self, work: Work) -> Manifest:
        # As its Job controller states it, so that a gang over its queue's limit costs no search.
        limits = (it["spec"]["containers"][0]["resources"].get("limits", {}) for it in work.pods)
        gpus = sorted(int(each.get(GPU, 0)) for each in limits)[: work.minimum]
        spec = {"minMember": work.minimum, "minResources": {GPU: sum(gpus)}, "queue": work.team}
        metadata = {"name": work.name}
        return {"apiVersion": _API, "kind": "PodGroup", "metadata": metadata, "spec": spec}


def _queue(team: Team) -> Manifest:
    limit = {} if team.limit is None else {"capability": {GPU: team.limit}}
    spec = {"reclaimable": True, "weight": 1, "deserved": {GPU: team.guarantee}, **limit}
    return {"apiVersion": _API, "kind": "Queue", "metadata": {"name": team.name}, "spec": spec}
