"""gpuyard, with its defaults. Its rate limit on evictions is lifted, as the peers have none."""

from benchmarks.schedulers.scheduler import Scheduler, Team, Work
from gpuyard.documents import Manifest
from gpuyard.kube.api.keys import PREFIX
from gpuyard.sandbox.manifests import queue


class Gpuyard(Scheduler):
    name = scheduler_name = "gpuyard"

    async def start(self) -> None:
        sandbox, speed = self.sandbox, self.setup.speed
        await sandbox.create(*map(_queue, self.setup.teams))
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


def _queue(team: Team) -> Manifest:
    limit = {} if team.limit is None else {"limit": {"gpu": team.limit}}
    return queue(team.name, namespaces=["default"], guarantee={"gpu": team.guarantee}, **limit)
