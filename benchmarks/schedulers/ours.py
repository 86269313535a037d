"""gpuyard, with its defaults. Its rate limit on evictions is lifted, as the peers have none."""

import json

from benchmarks.schedulers.scheduler import Scheduler, Team, Work
from gpuyard.documents import Manifest
from gpuyard.kube.api.keys import PREFIX
from gpuyard.sandbox.manifests import queue

_CONFIG_MAPS = "/api/v1/namespaces/default/configmaps"


class Gpuyard(Scheduler):
    name = scheduler_name = "gpuyard"

    async def start(self) -> None:
        sandbox, speed = self.sandbox, self.setup.speed
        await sandbox.create(*map(_queue, self.setup.teams))
        stored = await sandbox.api.post(_CONFIG_MAPS, {"metadata": {"generateName": "owner-"}})
        named = {key: json.loads(stored)["metadata"][key] for key in ("name", "uid")}
        self._owner = {"apiVersion": "v1", "kind": "ConfigMap", "controller": True, **named}
        module = ["gpuyard"] if speed == 1 else ["benchmarks.schedulers.sped_up", str(speed)]
        flags = "--no-leader-election", "--max-evictions-per-hour=unlimited"
        self.processes.append(await sandbox.start_controller(*flags, module=module))

    def metadata(self, work: Work) -> Manifest:
        keys = {"queue": work.team}
        if work.minimum:
            keys |= {"gang": work.name, "gang-size": str(work.minimum)}
        if work.checkpoint_interval:
            keys["checkpoint-interval"] = f"{work.checkpoint_interval}s"
        return {"annotations": {PREFIX + key: value for key, value in keys.items()}}

    def adopt(self, work: Work, pod: Manifest) -> Manifest:
        adopted = super().adopt(work, pod)
        if work.is_recreated:  # It would take a pod with no owner for one that is lost for good.
            adopted["metadata"]["ownerReferences"] = [self._owner]
        return adopted


def _queue(team: Team) -> Manifest:
    limit = {} if team.limit is None else {"limit": {"gpu": team.limit}}
    return queue(team.name, namespaces=["default"], guarantee={"gpu": team.guarantee}, **limit)
