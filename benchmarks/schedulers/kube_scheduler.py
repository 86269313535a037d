"""Kubernetes' own scheduler, which knows no queues and no gangs."""

from benchmarks.schedulers.scheduler import NO_RATE_LIMIT, Scheduler, Work
from gpuyard.documents import Manifest
from gpuyard.sandbox.cluster import Sandbox
from gpuyard.sandbox.processes import Process


def start_kube_scheduler(sandbox: Sandbox) -> Process:
    flags = {"kubeconfig": sandbox.kubeconfig, "secure-port": 0, "leader-elect": "false"}
    unlimited = {"kube-api-qps": NO_RATE_LIMIT, "kube-api-burst": NO_RATE_LIMIT}
    return sandbox.control_plane.run("kube-scheduler", flags | unlimited)


class KubeScheduler(Scheduler):
    name, scheduler_name = "kube-scheduler", "default-scheduler"

    async def start(self) -> None:
        self.processes.append(start_kube_scheduler(self.sandbox))

    def metadata(self, work: Work) -> Manifest:
        return {}
