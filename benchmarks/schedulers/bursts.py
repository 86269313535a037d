"""Bursts of pods of one GPU, and the time in which a scheduler binds them."""

import asyncio
import json
import time
from collections.abc import Callable
from itertools import count

from benchmarks.plane import PODS
from benchmarks.schedulers.binds import watching
from benchmarks.schedulers.scheduler import Scheduler, Work
from gpuyard.documents import Manifest
from gpuyard.kube.api import dra
from gpuyard.model.nodes import ZONE
from gpuyard.model.selectors import HOSTNAME
from gpuyard.sandbox.manifests import claim_spec, container, pod, resource_claim

TEAM, TEMPLATE = "team", "one-gpu"
CLAIMS = f"{dra.API}/namespaces/default/resourceclaims"
REPLICAS, GANG = 20, 8

Burst = Callable[[int], list[Work]]
"""It returns work of so many pods in all."""

_serial = count()


def one_gpu(**more: object) -> Manifest:
    more.setdefault("containers", [container(gpus=1, cpu="4", memory="32Gi")])
    return pod(f"pod-{next(_serial)}", **more)


def plain(pods: int) -> list[Work]:
    return [Work("plain", TEAM, [one_gpu() for _ in range(pods)])]


def in_gangs(pods: int) -> list[Work]:
    gangs = ([one_gpu() for _ in range(GANG)] for _ in range(pods // GANG))
    return [Work(f"gang-{next(_serial)}", TEAM, members, GANG) for members in gangs]


def with_constraints(pods: int) -> list[Work]:
    """Return services that spread over zones, avoid their own nodes, or keep to one zone."""

    def replica(service: int) -> Manifest:
        labels = {"app": f"app-{service}"}
        by_zone = {"labelSelector": {"matchLabels": labels}, "topologyKey": ZONE}
        required = "requiredDuringSchedulingIgnoredDuringExecution"
        spread = by_zone | {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
        constraints = [
            {"topologySpreadConstraints": [spread]},
            {"affinity": {"podAntiAffinity": {required: [by_zone | {"topologyKey": HOSTNAME}]}}},
            {"affinity": {"podAffinity": {required: [by_zone]}}},
        ]
        return one_gpu(labels=labels, **constraints[service % len(constraints)])

    return [Work("services", TEAM, [replica(number // REPLICAS) for number in range(pods)])]


def with_claims(pods: int) -> list[Work]:
    main = container(cpu="4", memory="32Gi")
    main["resources"]["claims"] = [{"name": "gpu"}]
    claims = [{"name": "gpu", "resourceClaimTemplateName": TEMPLATE}]
    made = [one_gpu(containers=[main], resourceClaims=claims) for _ in range(pods)]
    return [Work("claiming", TEAM, made)]


async def create(scheduler: Scheduler, works: list[Work]) -> None:
    """Submit work, and make its pods' claims as Kubernetes' controller would if it ran."""
    api = scheduler.sandbox.api

    async def add_claim(metadata: Manifest) -> None:
        name, uid = metadata["name"], metadata["uid"]
        claim = resource_claim(name, claim_spec())
        owner = {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid, "controller": True}
        claim["metadata"]["ownerReferences"] = [owner]
        await api.post(CLAIMS, claim)
        status = {"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": name}]}
        await api.patch(f"{PODS}/{name}/status", {"status": status})

    stored = await asyncio.gather(*map(scheduler.submit, works))
    claiming = (each for pods in stored for each in pods if b'"resourceClaims"' in each)
    await asyncio.gather(*(add_claim(json.loads(each)["metadata"]) for each in claiming))


async def seconds_to_bind(scheduler: Scheduler, works: list[Work]) -> float:
    """Return the time to the last bind, from the release of a scheduler that was held meanwhile."""
    await scheduler.hold()
    await create(scheduler, works)
    async with watching(scheduler.sandbox) as binds:
        began = time.perf_counter()
        await scheduler.release()
        await binds.until(sum(len(each.pods) for each in works))
        return time.perf_counter() - began


async def warm_up(scheduler: Scheduler, burst: Burst = plain) -> Work:
    """Wait until a scheduler has read the cluster, which shows in its binding the work returned."""
    first = burst(1)[0]._replace(team=scheduler.setup.teams[0].name)
    async with watching(scheduler.sandbox) as binds:
        await create(scheduler, [first])
        await binds.until(1)
    return first
