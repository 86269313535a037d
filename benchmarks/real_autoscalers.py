"""KEDA and prometheus-adapter on loopback beside the sandbox, and the objects that they act on."""

import json
from pathlib import Path

import yaml

from gpuyard.documents import Manifest
from gpuyard.replay.model.baselines import KedaSettings, ScalingRule
from gpuyard.sandbox.certificates import Authority
from gpuyard.sandbox.cluster import Sandbox
from gpuyard.sandbox.control_plane import answers
from gpuyard.sandbox.processes import Process, Processes, free_ports
from tests.support.real_servers import find_prometheus

PROGRAMS = "keda", "keda-adapter", "prometheus-adapter"

_IN_FLIGHT = "requests_in_flight"
_IN_FLIGHT_RULE = {
    "seriesQuery": "vllm:num_requests_running",
    "resources": {"overrides": {it: {"resource": it} for it in ("namespace", "pod")}},
    "name": {"matches": ".*", "as": _IN_FLIGHT},
    "metricsQuery": "sum by (<<.GroupBy>>) (vllm:num_requests_running{<<.LabelMatchers>>}"
    " + vllm:num_requests_waiting{<<.LabelMatchers>>})",
}


def aggregation_flags(folder: Path) -> dict[str, object]:
    """Return the flags with which the API server can pass requests on to a metrics API."""
    authority = Authority(folder)
    proxy = authority.issue("front-proxy")
    return {
        "requestheader-client-ca-file": authority.certificate,
        "requestheader-allowed-names": "front-proxy",
        "requestheader-username-headers": "X-Remote-User",
        "requestheader-group-headers": "X-Remote-Group",
        "proxy-client-cert-file": proxy.certificate,
        "proxy-client-key-file": proxy.key,
    }


class RealAutoscalers:
    """Starts the programs of a folder of peers, and the Prometheus that they ask."""

    def __init__(self, peers: Path, sandbox: Sandbox, processes: Processes) -> None:
        self._peers, self._sandbox, self._processes = peers, sandbox, processes
        self._certificates = processes.directory / "certificates"
        self._address = f"127.0.0.1:{free_ports(1)[0]}"

    async def start(self, gateways: str) -> None:
        """Start them all. Prometheus scrapes the ready pods, and the address `gateways`."""
        self._sandbox.control_plane.authority.issue_into(self._certificates, "metrics")
        await self._start_prometheus(gateways)
        await self._start_keda()
        rules = self._written("rules.yaml", {"rules": [_IN_FLIGHT_RULE]})
        flags = f"--config={rules}", f"--prometheus-url=http://{self._address}"
        await self._serve_api(
            "custom", "prometheus-adapter", *flags, "--metrics-relist-interval=15s"
        )

    def hpa(self, name: str, in_flight: float, most: int) -> Manifest:
        """Return an HPA with no `behavior`, on each pod's requests in flight."""
        target = {"type": "AverageValue", "averageValue": f"{in_flight * 1000:.0f}m"}
        spec = {
            "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": name},
            "maxReplicas": most,
            "metrics": [
                {"type": "Pods", "pods": {"metric": {"name": _IN_FLIGHT}, "target": target}}
            ],
        }
        kind = {"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler"}
        return kind | {"metadata": {"name": name}, "spec": spec}

    def scaled_object(self, name: str, settings: KedaSettings, most: int) -> Manifest:
        window = f'{{service="{name}"}}[{settings.window:.0f}s]'
        queries = {
            "requestRate": f"sum(rate(gateway_requests_total{window}))",
            "inFlight": f"sum(avg_over_time(gateway_in_flight{window}))",
        }
        trigger = {
            "serverAddress": f"http://{self._address}",
            "query": queries[settings.metric],
            "threshold": str(settings.threshold),
        }
        behavior = {"scaleUp": _rule(settings.scale_up), "scaleDown": _rule(settings.scale_down)}
        spec = {
            "scaleTargetRef": {"name": name},
            "minReplicaCount": 1,
            "maxReplicaCount": most,
            "advanced": {"horizontalPodAutoscalerConfig": {"name": name, "behavior": behavior}},
            "triggers": [{"type": "prometheus", "metadata": trigger}],
        }
        kind = {"apiVersion": "keda.sh/v1alpha1", "kind": "ScaledObject"}
        return kind | {"metadata": {"name": name}, "spec": spec}

    async def _start_prometheus(self, gateways: str) -> None:
        meta = "__meta_kubernetes_"
        pods = {
            "job_name": "pods",
            "kubernetes_sd_configs": [
                {"role": "pod", "kubeconfig_file": str(self._sandbox.kubeconfig)}
            ],
            "relabel_configs": [
                {"source_labels": [f"{meta}pod_ip"], "regex": r"127\..*", "action": "keep"},
                {"source_labels": [f"{meta}namespace"], "target_label": "namespace"},
                {"source_labels": [f"{meta}pod_name"], "target_label": "pod"},
            ],
        }
        jobs = [pods, {"job_name": "gateways", "static_configs": [{"targets": [gateways]}]}]
        config = {"global": {"scrape_interval": "5s"}, "scrape_configs": jobs}
        server = self._processes.start(
            "prometheus",
            find_prometheus(),
            f"--config.file={self._written('prometheus.yaml', config)}",
            f"--storage.tsdb.path={self._processes.directory / 'data'}",
            f"--web.listen-address={self._address}",
        )
        await server.until(lambda: answers(f"http://{self._address}/-/ready"))

    async def _start_keda(self) -> None:
        files = sorted((self._peers / "keda").glob("*.yaml"))
        await self._sandbox.define(*(yaml.load(it.read_text(), yaml.CSafeLoader) for it in files))
        service, own_metrics = free_ports(2)
        self._run(
            "keda",
            "--enable-prometheus-metrics=false",
            "--health-probe-bind-address=0",
            f"--metrics-service-bind-address=127.0.0.1:{service}",
            f"--cert-dir={self._certificates}",
        )
        flags = f"--metrics-service-address=127.0.0.1:{service}", f"--port={own_metrics}"
        await self._serve_api("external", "keda-adapter", *flags)

    async def _serve_api(self, name: str, program: str, *flags: str) -> None:
        """Run a program that serves a metrics API, and register it with the API server."""
        (port,), group = free_ports(1), f"{name}.metrics.k8s.io"
        uses = "lister", "authentication", "authorization"
        process = self._run(
            program,
            "--bind-address=127.0.0.1",
            f"--secure-port={port}",
            f"--cert-dir={self._certificates}",
            f"--tls-cert-file={self._certificates / 'tls.crt'}",
            f"--tls-private-key-file={self._certificates / 'tls.key'}",
            *(f"--{use}-kubeconfig={self._sandbox.kubeconfig}" for use in uses),
            *flags,
        )
        api, path = self._sandbox.api, "/apis/apiregistration.k8s.io/v1/apiservices"
        spec = {"type": "ExternalName", "externalName": "localhost"}
        await api.post(
            "/api/v1/namespaces/default/services", {"metadata": {"name": name}, "spec": spec}
        )
        spec = {
            "service": {"namespace": "default", "name": name, "port": port},
            "group": group,
            "version": "v1beta1",
            "groupPriorityMinimum": 100,
            "versionPriority": 100,
            "insecureSkipTLSVerify": True,  # Its certificate names loopback, and not the Service.
        }
        await api.post(path, {"metadata": {"name": f"v1beta1.{group}"}, "spec": spec})

        async def is_available() -> bool:
            status = (await api.get(f"{path}/v1beta1.{group}", dict))["status"]
            return any(each["status"] == "True" for each in status.get("conditions", ()))

        await process.until(is_available)

    def _run(self, program: str, *flags: str) -> Process:
        environment = "WATCH_NAMESPACE=", "KEDA_CLUSTER_OBJECT_NAMESPACE=default"
        command = "env", f"KUBECONFIG={self._sandbox.kubeconfig}", *environment
        return self._processes.start(program, *command, self._peers / program / program, *flags)

    def _written(self, name: str, content: object) -> Path:
        (file := self._processes.directory / name).write_text(json.dumps(content))
        return file


def _rule(rule: ScalingRule) -> Manifest:
    policies = [
        {"type": kind, "value": round(value), "periodSeconds": round(rule.period)}
        for kind, value in (("Pods", rule.pods), ("Percent", rule.percent))
        if value
    ]
    return {"stabilizationWindowSeconds": round(rule.stabilization_window), "policies": policies}
