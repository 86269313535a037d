import os
from itertools import count

import pytest
from hypothesis import HealthCheck, Phase, settings

from gpuyard.kube.translate import cards
from gpuyard.sandbox import dra_driver
from gpuyard.sandbox.cluster import open_sandbox
from gpuyard.sandbox.programs import find_programs
from tests.support import account
from tests.support.chart import Helm, find_helm
from tests.support.forking import fork_controllers
from tests.support.live import Live, or_left_out
from tests.support.postgres import find_postgres, open_postgres
from tests.support.proxy import open_proxy

settings.register_profile(
    "seeded",
    phases=[Phase.explicit, Phase.generate],
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Whatever the machine has, boto3 finds no real account and asks no metadata service.
for name in [each for each in os.environ if each.startswith("AWS_")]:
    del os.environ[name]
os.environ |= dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull)
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

_namespaces = (f"test-{number}" for number in count())


@pytest.fixture(scope="session")
def programs():
    return or_left_out(lambda: find_programs("kube-scheduler"))


@pytest.fixture(scope="session")
def helm(tmp_path_factory):
    return Helm(or_left_out(find_helm), tmp_path_factory.mktemp("helm"))


@pytest.fixture(scope="session")
def postgres():
    with open_postgres(or_left_out(find_postgres)) as opened:
        yield opened


@pytest.fixture(scope="session")
def denials(tmp_path_factory):
    return account.Denials(tmp_path_factory.mktemp("audit"))


@pytest.fixture(scope="session")
async def sandbox(programs, helm, denials):
    async with open_sandbox(programs, denials.api_flags | dra_driver.api_flags(programs)) as opened:
        fork_controllers(opened._processes)
        opened.controller_kubeconfig = await account.create(opened, helm)
        activator = account.NAMESPACE, account.ACTIVATOR
        opened.activator_kubeconfig = await account.kubeconfig_of(opened, *activator)
        yield opened


@pytest.fixture
async def live(sandbox, denials):
    part = Live(sandbox, next(_namespaces))
    await sandbox.add_namespace(part.namespace)
    sandbox.kubelet.refusals.clear()
    yield part
    logs = [each.log.read_text() for each in (*part.activators, *part.controllers)]
    print(*logs[-1:])
    await part.clean_up()
    assert await denials.take(sandbox.api) == set(), "the chart lacks a right"
    assert not any("Traceback" in log for log in logs)
    assert sandbox.kubelet.refusals == []


@pytest.fixture
async def proxy(sandbox, tmp_path):
    async with open_proxy(sandbox.control_plane, tmp_path / "kubeconfig", account.USER) as opened:
        yield opened


@pytest.fixture
def kube_scheduler(live):
    flags = {"kubeconfig": live.sandbox.kubeconfig, "secure-port": 0, "leader-elect": "false"}
    return lambda: live.controllers.append(live.sandbox.control_plane.run("kube-scheduler", flags))


@pytest.fixture
async def cards_cleared(live):
    yield
    for controller in live.controllers:
        controller.kill()
    await live.api.delete(f"/api/v1/namespaces/{cards.NAMESPACE}/pods", {"gracePeriodSeconds": 0})


def pytest_terminal_summary(terminalreporter):
    if skipped := terminalreporter.stats.get("skipped"):
        terminalreporter.section(f"{len(skipped)} tests were left out", yellow=True)
        for report in skipped:
            terminalreporter.line(report.nodeid)
        for reason in {report.longrepr[2].removeprefix("Skipped: ") for report in skipped}:
            terminalreporter.line(reason, bold=True)
