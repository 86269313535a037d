"""Draw the charts of docs/benchmarks.md from that page's own tables."""

import re
from pathlib import Path
from typing import NamedTuple

import pygal
from pygal.style import Style

DOCS = Path(__file__).parents[1] / "docs"
_STYLE = Style(
    background="white",
    plot_background="white",
    colors=("#0072b2", "#e69f00", "#999999", "#009e73", "#cc79a7", "#dddddd"),
    font_family="sans-serif",
    opacity="1",
)


class Chart(NamedTuple):
    """A bar chart that is drawn from a table of the manual."""

    section: str
    """The table that follows this chart's picture is the one drawn."""
    title: str
    columns: tuple[str, ...]
    labels: int = 1
    """How many of a row's first cells name it."""
    rest_of: float | None = None
    """Draw what each figure leaves of this."""


CHARTS = [
    Chart(
        "Binding",
        "Pods bound a second",
        ("gpuyard", "KAI", "Volcano", "Kueue", "kube-scheduler", "Bare binds"),
    ),
    Chart("Packing", "GPUs left unallocated, %", ("gpuyard", "FGD", "Best-fit"), rest_of=100),
    Chart("Sharing", "Mean delay in seconds with checkpoints, by GPUs a job", ()),
    Chart("Serving", "GPU-hours, where the best keda has 1", ("Of `keda`'s",), labels=2),
]


def table_of(page: str, section: str) -> list[list[str]]:
    found = re.search(rf"charts/{section.lower()}\.svg\)\n\n(\|.*?)\n\n", page, re.DOTALL)
    if not found:
        raise SystemExit(f"docs/benchmarks.md has no table below the chart of {section}")
    head, _, *rows = (line.strip("| ").split(" | ") for line in found[1].splitlines())
    return [head, *rows]


def number_in(cell: str) -> float:
    return float(cell.split()[0].replace(",", ""))


def draw(chart: Chart, page: str) -> str:
    head, *rows = table_of(page, chart.section)
    if not chart.columns:  # The contenders are its rows.
        head, *rows = map(
            list, zip(*(it[: head.index("Lost")] for it in (head, *rows)), strict=True)
        )
    labels = [", ".join(row[: chart.labels]) for row in rows]
    bars = pygal.Bar(
        style=_STYLE, js=[], width=800, height=340, legend_at_bottom=True, no_prefix=True
    )
    bars.config.legend_at_bottom_columns = 3
    bars.config.x_label_rotation = 45 if len(rows) > 8 else 0
    bars.title, bars.x_labels, bars.uuid = chart.title, labels, chart.section
    for name in chart.columns or head[1:]:
        figures = [number_in(row[head.index(name)]) for row in rows]
        if chart.rest_of:
            figures = [round(chart.rest_of - each, 2) for each in figures]
        bars.add(name.replace("`", ""), figures)
    return re.sub(r"<!--.*?-->|<script.*?</script>", "", bars.render(is_unicode=True)) + "\n"


def main() -> None:
    page = (DOCS / "benchmarks.md").read_text()
    for chart in CHARTS:
        (DOCS / "charts" / f"{chart.section.lower()}.svg").write_text(draw(chart, page))


if __name__ == "__main__":
    main()
