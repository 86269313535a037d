"""What a scheduler costs: processor time and memory as Linux counts them, and API writes."""

import asyncio
import os
import re
import time
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from gpuyard.kube.client.rest import Api
from gpuyard.sandbox.processes import Process

_READS = "GET", "LIST", "WATCH"
# The control plane renews its leases, and a peer that keeps statuses up never falls quite silent.
_QUIET_WRITES_A_SECOND, _LOOK_EVERY = 5, 1.5


def processor_seconds(processes: list[Process]) -> float:
    stats = (_proc(each, "stat").rpartition(")")[2].split() for each in processes)
    return sum(int(stat[11]) + int(stat[12]) for stat in stats) / os.sysconf("SC_CLK_TCK")


def peak_mebibytes(processes: list[Process]) -> float:
    """Return the sum of the most that each process has had resident."""
    found = (re.findall(r"VmHWM:\s+(\d+)", _proc(each, "status")) for each in processes)
    return sum(int(kibibytes) for (kibibytes,) in found) / 1024


async def writes(api: Api) -> int:
    """Return how many writes the API server has answered, from anybody."""
    page = (await api.read("/metrics")).decode()
    counted = "\n".join(re.findall(r"^apiserver_request_total\{.*", page, re.MULTILINE))
    samples = (it for family in text_string_to_metric_families(counted) for it in family.samples)
    return round(sum(it.value for it in samples if it.labels["verb"] not in _READS))


async def until_quiet(api: Api, at_most: float) -> None:
    """Wait until the Events and statuses that follow a burst have been written."""
    deadline, before = time.monotonic() + at_most, await writes(api)
    while time.monotonic() < deadline:
        await asyncio.sleep(_LOOK_EVERY)
        if (now := await writes(api)) - before <= _QUIET_WRITES_A_SECOND * _LOOK_EVERY:
            return
        before = now


def _proc(process: Process, file: str) -> str:
    return Path(f"/proc/{process.handle.pid}/{file}").read_text()
