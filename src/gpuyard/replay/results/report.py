"""`report.html`: one page for somebody who was mailed it. It needs nothing from the network."""

from datetime import UTC, datetime

from gpuyard.model.units import format_duration
from gpuyard.replay.results import comparison, pages, terms, time_charts, verdict
from gpuyard.replay.results.assumptions import foremost
from gpuyard.replay.results.digest import Digest
from gpuyard.replay.results.summary import Summary

_QUEUES_CHARTED = 60


def render(summary: Summary, digests: dict[str, Digest]) -> str:
    start, end = time_charts.span_of(each.history for each in digests.values())
    first, last = date_of(summary, start), date_of(summary, end)
    axis = time_charts.TimeAxis(start, end, first or "the first event")
    dates = f"from {first} to {last}" if first else "and the input gives no dates"
    replayed = {name: each for name, each in digests.items() if not each.history.is_actual}
    use = next(iter(summary.policies.values())).by_queue
    busiest = sorted(use, key=lambda queue: -use[queue].gpu_hours) if len(use) > 1 else []
    breakdowns = [comparison.by_size(summary), comparison.by_queue(summary)]
    return pages.render(
        "report",
        list(digests),
        subject=comparison.title_of(summary),
        input=summary.input,
        period=f"The replay covers {format_duration(end - start)}, {dates}.",
        meanings=terms.POLICIES,
        remarks=foremost(summary.assumptions),
        warnings=[*summary.failure_messages, *summary.warnings],
        verdicts=_verdicts(summary),
        has_jobs=bool(summary.jobs),
        overview=comparison.overview(summary),
        charts=[
            *(time_charts.of_jobs(axis, digests) if summary.jobs else ()),
            *time_charts.of_pools(axis, replayed),
            *time_charts.of_services(axis, replayed),
        ],
        breakdowns=breakdowns if summary.jobs else [],
        details=comparison.by_queue_and_size(summary),
        queue_charts=[time_charts.of_queue(axis, digests, it) for it in busiest[:_QUEUES_CHARTED]],
        uncharted=busiest[_QUEUES_CHARTED:],
        policies=summary.policies,
        terms=terms.terms_for(summary.policies.values()),
        assumptions=[each.text for each in summary.assumptions.values()],
    )


def date_of(summary: Summary, moment: float) -> str | None:
    """Return a moment of the input's clock as a date, or None if it has none."""
    if summary.origin is None:
        return None
    try:
        seconds = datetime.fromisoformat(summary.origin).timestamp() + moment
        return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"
    except (ValueError, OverflowError):
        return None


def _verdicts(summary: Summary) -> dict[str, list[str]]:
    """Return the sentences on the first policy against each other, by their heading."""
    (name, first), *others = summary.policies.items()
    if not others:
        return {f"Under {name}, with no other policy to compare": verdict.alone(first)}
    return {
        f"Under {name}, compared with {other}": verdict.differences(it, first)
        for other, it in others
    }
