"""One bursty load under gpuyard, the real KEDA and the real HPA, live and then in replay."""

import argparse
import asyncio
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from aiohttp import web
from msgspec.structs import replace

from benchmarks.gateway import Gateway
from benchmarks.machines import machines
from benchmarks.plane import PODS
from benchmarks.real_autoscalers import PROGRAMS, RealAutoscalers, aggregation_flags
from benchmarks.tables import Table
from benchmarks.traffic import bursts, service_of
from gpuyard.documents import Manifest
from gpuyard.http_server import listening
from gpuyard.kube.client.tasks import in_background
from gpuyard.model.arrays import Floats
from gpuyard.replay.model.history import ServiceRecord
from gpuyard.replay.model.trace import Scenario, ServiceTrace
from gpuyard.replay.results.service_figures import figures_of
from gpuyard.replay.simulation.services.hindsight import Hindsight
from gpuyard.replay.simulation.services.load_test import load_test
from gpuyard.replay.simulation.simulator import replay
from gpuyard.sandbox.cluster import open_sandbox
from gpuyard.sandbox.kubelet import START_AFTER
from gpuyard.sandbox.machines import gpu_nodes
from gpuyard.sandbox.manifests import container, deployment, pod, scaler
from gpuyard.sandbox.model_server import SERVE
from gpuyard.sandbox.processes import Processes, free_ports
from gpuyard.sandbox.programs import find_programs
from gpuyard.simulation.profiles import shipped

POLICIES = "gpuyard", "keda", "hpa", "fixed"
# A slow model needs few requests and few steps, which leaves the processor nearly idle.
PROFILE, MOST_REPLICAS = "llama-2-70b-4xh100", 16
HPAS = "/apis/autoscaling/v2/namespaces/default/horizontalpodautoscalers"


def tuned_service(seed: int, minutes: float) -> ServiceTrace:
    """Return the service, with the settings of each baseline that do best on its very traffic."""
    traffic = bursts(seed, (60, 240), rates=(3, 9), between=0.5, seconds=60 * minutes)
    service = service_of(traffic, shipped()[PROFILE], ttft=1.0, itl=0.075)
    service = replace(service, scaler=replace(service.scaler, max_replicas=MOST_REPLICAS))
    hindsight, sustained = Hindsight(service, None), load_test(service, None).in_flight

    def badness(target: float) -> tuple[float, float]:
        figures = figures_of(replayed(replace(service, hpa_target=target), "hpa"))
        return max(0.99 - figures.attainment_after_warm_up, 0), figures.gpu_hours

    target = min((sustained * np.geomspace(0.1, 2.5, 24)).round(2).tolist(), key=badness)
    return replace(service, keda=hindsight.keda(), fixed=hindsight.fixed(), hpa_target=target)


def replayed(service: ServiceTrace, policy: str) -> ServiceRecord:
    nodes = machines(MOST_REPLICAS * service.profile.gpus // 8)
    return replay(Scenario(nodes=nodes, jobs=[], services=[service]), policy).services[0]


def deployment_of(name: str, service: ServiceTrace) -> Manifest:
    main = container(gpus=service.profile.gpus) | {"ports": [{"containerPort": 8000}]}
    stated = {SERVE: PROFILE, START_AFTER: f"{service.start_time:g}s"}
    grace = {"terminationGracePeriodSeconds": round(service.grace)}
    replica = pod(name, annotations=stated, containers=[main], **grace)
    return deployment(replica, service.fixed.replicas if name == "fixed" else 1)


def metrics_of(gateways: Iterable[Gateway]) -> web.Application:
    async def page(_: web.Request) -> web.Response:
        lines = (
            f'gateway_requests_total{{service="{each.name}"}} {each.arrived}\n'
            f'gateway_in_flight{{service="{each.name}"}} {each.arrived - len(each.answers)}\n'
            for each in gateways
        )
        return web.Response(text="".join(lines))

    application = web.Application()
    application.add_routes([web.get("/metrics", page)])
    return application


async def run_live(service: ServiceTrace, peers: Path) -> tuple[list[Gateway], float]:
    """Run a service under each policy, side by side. Return their gateways, and the start."""
    gateways, (port,) = [Gateway(name, service) for name in POLICIES], free_ports(1)
    with Processes() as processes:
        async with (
            open_sandbox(find_programs(), aggregation_flags(processes.directory)) as sandbox,
            listening(metrics_of(gateways), "the gateways", "127.0.0.1", port),
            in_background(tasks := asyncio.TaskGroup()),
        ):
            await sandbox.add_nodes(*gpu_nodes(len(POLICIES) * MOST_REPLICAS // 2))
            controller = await sandbox.start_controller()
            await sandbox.create(*(deployment_of(name, service) for name in POLICIES))
            for gateway in gateways:
                tasks.create_task(gateway.follow_replicas(sandbox.api, PODS))
            await (theirs := RealAutoscalers(peers, sandbox, processes)).start(f"127.0.0.1:{port}")

            async def are_ready() -> bool:
                return all(0 < len(each.ready) == len(each.held) for each in gateways)

            async def have_metrics() -> bool:
                found = [it["status"] for it in (await sandbox.api.get(HPAS, dict))["items"]]
                conditions = [each for status in found for each in status.get("conditions", ())]
                active = [it["status"] for it in conditions if it["type"] == "ScalingActive"]
                return active == ["True", "True"]

            await controller.until(are_ready)
            slo = {str(it): f"{most:g}s" for it, most in service.scaler.slo.targets.items()}
            await sandbox.create(
                theirs.scaled_object("keda", service.keda, MOST_REPLICAS),
                theirs.hpa("hpa", service.hpa_target, MOST_REPLICAS),
                scaler("gpuyard", slo=slo, maxReplicas=MOST_REPLICAS),
            )
            await controller.until(have_metrics)
            tasks.create_task(sandbox.until_failure())
            begin = asyncio.get_running_loop().time()
            await asyncio.gather(*(each.send_load(begin) for each in gateways))
            await controller.until(have_metrics)
    return gateways, begin


def replicas_at(moments: Floats, spans: Iterable[Sequence[float]]) -> Floats:
    return np.sum([(since <= moments) & (moments < until) for since, until in spans], axis=0)


def report(service: ServiceTrace, gateways: list[Gateway], begin: float) -> None:
    seconds, hours = np.arange(0.5, service.traffic.end), service.profile.gpus / 3600
    columns = "Met", "Met, from the start", "GPU-hours"
    table = Table("Policy", *(f"{it}, live / replay" for it in columns), "Same size", "Settings")
    for gateway in gateways:
        figures = figures_of(record := replayed(service, gateway.name))
        live = replicas_at(begin + seconds, gateway.held.values())
        model = replicas_at(seconds, ((each.start, each.end) for each in record.runs))
        due, _, is_met = np.array(gateway.answers).T
        counted = is_met[due >= service.warm_up] if due.max() >= service.warm_up else is_met
        usual = f"{service.hpa_target:g} in flight" if gateway.name == "hpa" else "Its defaults"
        table.add(
            f"`{gateway.name}`",
            f"{counted.mean():.2%} / {figures.attainment_after_warm_up:.2%}",
            f"{is_met.mean():.2%} / {figures.attainment:.2%}",
            f"{live.sum() * hours:.1f} / {model.sum() * hours:.1f}",
            f"{np.mean(live == model):.0%}",
            figures.settings or usual,
        )
    late = 1000 * np.array([answer.late_by for each in gateways for answer in each.answers])
    print(
        f"\nEach got {gateways[0].arrived:,} requests. They were sent late by "
        f"{np.median(late):.0f} ms at the median, "
        f"{np.percentile(late, 99):.0f} ms at p99, and {late.max():.0f} ms at worst."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peers", required=True, type=Path, help=f"with a folder for each of {', '.join(PROGRAMS)}"
    )
    parser.add_argument("--minutes", type=float, default=35)
    parser.add_argument("--seed", type=int, default=101)
    given = parser.parse_args()
    if lacking := [it for it in PROGRAMS if not (given.peers / it / it).is_file()]:
        parser.error(f"there is no {given.peers / lacking[0] / lacking[0]}")
    service = tuned_service(given.seed, given.minutes)
    report(service, *asyncio.run(run_live(service, given.peers.absolute())))


if __name__ == "__main__":
    main()
