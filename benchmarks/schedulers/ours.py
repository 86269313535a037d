"""gpuyard, with its defaults. Its rate limit on evictions is lifted, as the peers have none."""

import sys

from benchmarks.schedulers.scheduler import Scheduler, Team, Work
from gpuyard.documents import Manifest
from gpuyard.kube.api.keys import PREFIX
from gpuyard.sandbox.control_plane import answers
from gpuyard.sandbox.manifests import queue
from gpuyard.sandbox.processes import free_ports


class Gpuyard(Scheduler):
    name = scheduler_name = "gpuyard"

    async def start(self) -> None:
        sandbox, speed = self.sandbox, self.setup.speed
        await sandbox.create(*map(_queue, self.setup.teams))
        listen = f"127.0.0.1:{free_ports(1)[0]}"
        program = ["gpuyard"] if speed == 1 else ["benchmarks.schedulers.sped_up", str(speed)]
        process = sandbox._processes.start(
            self.name,
            *(sys.executable, "-m", *program, "run", "--no-leader-election"),
            f"--listen={listen}",
            f"--kubeconfig={sandbox.kubeconfig}",
            "--max-evictions-per-hour=unlimited",
        )
        self.processes.append(process)
        await process.until(lambda: answers(f"http://{listen}/readyz"))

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
