"""A service's load, replicas and latency over time, with its scaling decisions."""

import time
from typing import Any, Literal

from aiohttp import web
from msgspec import Struct

from gpuyard.web.loop import Loop
from gpuyard.web.viewer import Viewer
from gpuyard.web.views.charts import Chart, Line, Painter, Screen
from gpuyard.web.views.recorder import (
    MOST_SCALINGS,
    SERVICE_FIGURES,
    SERVICE_PERIODS,
    SERVICES_EVERY,
    Recorder,
)
from gpuyard.web.views.workloads import Words


class ServiceAsked(Struct, frozen=True):
    """An InferenceScaler, and how far back to look."""

    namespace: Words
    name: Words
    period: Literal["hour", "day"] = "hour"


async def service_page(
    loop: Loop,
    recorder: Recorder,
    painter: Painter,
    viewer: Viewer,
    asked: ServiceAsked,
    screen: Screen,
) -> dict[str, Any]:
    key, now, period = f"{asked.namespace}/{asked.name}", time.time(), SERVICE_PERIODS[asked.period]
    service = loop.informers.engine.status.service(key) if viewer.sees(asked.namespace) else None
    if service is None:
        raise web.HTTPNotFound(text="gpuyard knows no service of that name that you may see\n")
    since, slo, kept = now - period.length, service.scaler.slo, recorder.scalings.get(key, ())
    decisions = [each for each in kept if each.time.timestamp() >= since]
    marks = [each.time.timestamp() for each in decisions]

    def line(name: str, look: str, figure: str) -> Line:
        series, column = recorder.services.get(key), SERVICE_FIGURES.index(figure)
        spans = series.spans(asked.period, column, since, 3 * SERVICES_EVERY) if series else []
        return Line(name, look, spans)

    def chart(title: str, *lines: Line, counts: bool = False) -> Chart:
        return Chart(title, since, now, lines, marks, "Scaling decision", counts)

    def charts() -> list[Chart]:
        replicas = line("Ready", "first", "ready"), line("Desired", "second", "desired")
        return [
            chart("Requests a second", line("Load", "first", "load")),
            chart("Replicas", *replicas, counts=True),
            *(
                chart(
                    f"p{slo.percentile:g} {measure}, in seconds",
                    line("Measured", "first", measure),
                    line("Target", "target", f"{measure} target"),
                )
                for measure in slo.targets
            ),
        ]

    return {
        "asOf": now,
        "stepSeconds": period.step,
        "recordedSince": recorder.since,
        "charts": await painter.draw(("service", asked, *marks[-1:]), screen, charts),
        "decisions": [
            {"time": at, "reason": it.reason, "change": it.change}
            | {"message": viewer.text(it.message)}
            for at, it in zip(marks, decisions, strict=True)
        ][::-1],
        "decisionsCut": len(decisions) == MOST_SCALINGS,
    }
