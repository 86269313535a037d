"""Closed loops through Triton, llama.cpp and Prometheus themselves."""

import pytest
from yarl import URL

from gpuyard.sandbox.load_generator import generate_load
from gpuyard.sandbox.manifests import container, deployment, pod, scaler
from gpuyard.sandbox.model_server import SERVE
from gpuyard.signals import dcgm
from gpuyard.signals.collector import Collector, Endpoint, ScrapeConfig
from gpuyard.signals.fetching import Fetcher
from gpuyard.signals.prometheus import Prometheus
from tests.support import real_servers
from tests.support.language_servers import grows_sleeps_and_wakes
from tests.support.live import FAST, eventually, nodes, or_left_out
from tests.support.llama import find_llama_server, llama_program
from tests.support.pages import answering, serving


@pytest.fixture(scope="module")
async def prometheus():
    async with real_servers.open_prometheus(or_left_out(real_servers.find_prometheus)) as opened:
        yield opened


async def test_real_triton_replicas_follow_the_load_and_the_queue_drains(live):
    live.sandbox.kubelet.images["triton"] = real_servers.triton_program(
        or_left_out(real_servers.find_triton)
    )
    await live.start(*nodes(1), flags=["--scrape-interval=1s"])
    replica = pod("triton", containers=[container(gpus=1) | {"image": "triton"}])
    stated = {"slo": {"latency": "400ms"}, "metrics": {"port": 8002}, "scaleDownDelay": "2s"}
    await live.create(deployment(replica, 1), scaler("triton", maxReplicas=5, **stated))
    url = await live.sandbox.expose("triton", live.namespace)

    async def has_drained():
        status = await live.scaler_status("triton")
        return status["readyReplicas"] >= 3 and status["waiting"] < 5

    async with generate_load(f"{url}/v2/models/slow/infer", 4, real_servers.QUESTION) as callers:
        await eventually(lambda: callers.answered > 8, patience=60)
        assert (await live.until_scaler("triton", "server", "Triton"))["currentReplicas"] == 1
        callers.rate = 45
        await eventually(has_drained, patience=60)
        assert "are waiting" in " ".join(await live.events("ScaledUp"))

        callers.rate = 4
        await eventually(lambda: live.running("triton"), 1, patience=60)
    (capacity,) = (await live.scaler_status("triton"))["capacity"].values()
    assert 8 < capacity <= 21


async def test_real_llama_server_is_scaled_up_to_zero_and_back(live):
    program = llama_program(or_left_out(find_llama_server))
    await grows_sleeps_and_wakes(live, program, "llama.cpp", {"ttft": "250ms"})


async def test_service_is_read_through_prometheus_and_wakes_from_zero_on_its_query(
    live, prometheus
):
    await live.start(*nodes(1), flags=[*FAST, "--prometheus", prometheus.url])
    gateway = {"text": "gateway_waiting 0\n"}
    stated = {
        "slo": {"latency": "250ms"},
        "metrics": {"source": "Prometheus", "port": 8000},
        "minReplicas": 0,
        "maxReplicas": 3,
        "wakeQuery": "gateway_waiting",
        "scaleDownDelay": "1s",
        "zeroAfter": "1s",
    }
    await live.create(deployment(pod("chat", annotations={SERVE: "triton-50ms"}), 1))
    await live.create(scaler("chat", **stated))
    await live.until_problem("chat", "EmptyResult")
    url = await live.sandbox.expose("chat", live.namespace)

    async def of_gateway(request):
        return await answering(**gateway)(request)

    async with serving(of_gateway) as port:
        await live.until_running("chat", 1)
        (first,) = await live.pods("chat")
        labels = {"namespace": live.namespace, "pod": first.metadata.name}
        prometheus.scrape({f"{first.status.pod_ip}:8000": labels, f"127.0.0.1:{port}": {}})
        async with generate_load(f"{url}/v2/models/chat/infer", 40):
            await eventually(lambda: live.has_grown("chat", 2))
        assert "requests/s arrive" in (await eventually(lambda: live.events("ScaledUp")))[0]

        await live.api.patch(f"{live.scalers}/chat", {"spec": {"metrics": {"source": "Pods"}}})
        await eventually(live.pods, [])
        gateway["text"] = "gateway_waiting 2\n"
        await live.until_running("chat", 1)
    assert (await live.until_scaler("chat", "currentReplicas", 1))["lastScale"]["from"] == 0


async def ask(prometheus, config, *replicas):
    async with Fetcher() as fetcher:
        collector = Collector(fetcher, Prometheus(fetcher, URL(prometheus.url), None))
        return await collector.collect(config, replicas)


@pytest.mark.parametrize(
    ("query", "reason", "saying"),
    [
        ("sum(", "PrometheusError", "parse error"),
        ("nothing_at_all", "EmptyResult", "matches no series"),
        ("0 / 0", "BadValue", "gives NaN"),
        ("up[1m]", "PrometheusError", "gives a matrix, and not a number"),
    ],
)
async def test_query_that_gives_no_number_says_why(prometheus, query, reason, saying):
    (problem,) = (
        await ask(prometheus, ScrapeConfig("nlp", "None", "/", {"waiting": query}))
    ).problems
    assert problem.reason == reason and saying in problem.message


async def test_dcgm_is_tied_to_pods_through_the_labels_that_prometheus_renames(prometheus):
    holder = '{UUID="a",namespace="nlp",pod="chat.0"}'
    values = zip(dcgm.NAMES, (0.4, 30, 10), strict=True)
    page = "".join(f"{name}{holder} {value}\n" for name, value in values)
    config = ScrapeConfig("nlp", "None", "/", {}, tensor_activity=True, gpu_memory=True)

    async def use():
        found = (await ask(prometheus, config, Endpoint("uid", "chat.0", "", None, 0))).gpus["uid"]
        return found.tensor_activity, found.memory

    async with serving(answering(text=page)) as port:
        prometheus.scrape({f"127.0.0.1:{port}": {"namespace": "gpu-operator", "pod": "exporter"}})
        await eventually(use, (0.4, 0.75))


async def test_an_xid_that_prometheus_has_quarantines_its_node(live, prometheus):
    def page(xid):
        own = f'{{UUID="GPU-a",Hostname="exporter",namespace="{live.namespace}",pod="notebook"}}'
        return f"{dcgm.LAST_XID}{own} {xid}\n{dcgm.DUTY_CYCLE}{own} 0\n"

    async def of_exporter(request):
        return await answering(text=page(shown))(request)

    shown = 0
    await live.add_queue("team", idleTimeout="1s")
    await live.start(*nodes(1), flags=["--scrape-interval=250ms", f"--prometheus={prometheus.url}"])
    await live.create(pod("exporter", 0), pod("notebook"))
    async with serving(of_exporter) as port:
        prometheus.scrape({f"127.0.0.1:{port}": {"namespace": "gpu-operator", "pod": "exporter"}})
        await eventually(lambda: live.events("GpuIdle", "notebook"))
        shown = 48
        assert "XID 48" in (await eventually(lambda: live.events("NodeFaulty", "notebook")))[0]
