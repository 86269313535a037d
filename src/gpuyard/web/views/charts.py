"""Charts over time, drawn by pygal.

The page's policy forbids markup and inline styles. So a chart is sent as a tree of elements, which
the page builds and its style sheet colours. A chart holds only figures, and so suits any viewer.
"""

import asyncio
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from cachetools import TTLCache

from gpuyard.model.usage import DAY, HOUR
from gpuyard.web.views.series import Span

_HEIGHT, _LABEL_WIDTH = 190, 76
_TICKS = (
    *(1, 5, 15, 30, 60, 120, 300, 600, 900, 1800),
    *(HOUR * it for it in (1, 2, 3, 6, 12)),
    *(DAY * it for it in (1, 2, 5, 10, 30, 90, 365)),
)
_TAGS = "g", "path", "text"
_ATTRIBUTES = "class", "d", "transform", "x", "y"
_FRESH_FOR, _MOST_KEPT = 5.0, 128

Point = tuple[float, float | None]


class Line(NamedTuple):
    """A figure over time. `look` is its class in the style sheet."""

    name: str
    look: str
    spans: Sequence[Span]


class Chart(NamedTuple):
    """Some lines with one unit, and the moments that are marked across them."""

    title: str
    since: float
    until: float
    lines: Sequence[Line]
    marks: Sequence[float] = ()
    marks_name: str = ""
    counts: bool = False
    """Whether its figures are whole numbers."""


class Screen(NamedTuple):
    """A reader's width in pixels, and the minutes by which their clock is ahead of UTC."""

    width: int
    offset: int


class Painter:
    """Draws on another thread, one view at a time, and reuses a drawing for a few seconds."""

    def __init__(self) -> None:
        self._drawing = asyncio.Lock()
        self._kept: TTLCache[Hashable, list[dict[str, Any]]] = TTLCache(_MOST_KEPT, _FRESH_FOR)

    async def draw(
        self, key: Hashable, screen: Screen, make: Callable[[], Sequence[Chart]]
    ) -> list[dict[str, Any]]:
        """Return the drawings of the charts that `make` returns and `key` stands for."""
        async with self._drawing:
            if (drawn := self._kept.get((key, screen))) is None:
                charts = make()
                drawn = await asyncio.to_thread(lambda: [_drawn(it, screen) for it in charts])
                self._kept[key, screen] = drawn
        return drawn


def _drawn(chart: Chart, screen: Screen) -> dict[str, Any]:
    import pygal  # It takes a while, and most processes never draw.

    highest = max((value for line in chart.lines for *_, value in line.spans), default=0)
    levels = _levels(highest, chart.counts)
    length = chart.until - chart.since
    plot = pygal.XY(
        width=screen.width,
        height=_HEIGHT,
        style=pygal.style.Style(label_font_size=12, major_label_font_size=12),
        js=[],
        css=[],
        margin=10,
        show_legend=False,
        show_dots=False,
        allow_interruptions=True,
        truncate_label=-1,
        xrange=(0, length),
        range=(0, levels[-1]),
        x_labels=list(_ticks(chart, screen)),
        # Labels of one width keep the charts of a view above one another.
        y_labels=[{"value": it, "label": f"{it:,.6g}".rjust(6)} for it in levels],
    )
    lines = [(it.look, list(_steps(it.spans))) for it in chart.lines if it.spans]
    marks = [it for it in chart.marks if chart.since <= it <= chart.until]
    if marks:
        upright = [(at, height) for at in marks for height in (0, levels[-1], None)]
        lines.insert(0, ("mark", upright))
    for look, points in lines:
        plot.add(look, [(at - chart.since, value) for at, value in points])
    looks = {f"serie-{number}": look for number, (look, _) in enumerate(lines)}
    legend = [
        {"name": it.name, "look": it.look, "highest": max((n for *_, n in it.spans), default=None)}
        for it in chart.lines
    ]
    return {
        "title": chart.title,
        "lines": legend,
        "marks": chart.marks_name if marks else None,
        "size": [screen.width, _HEIGHT],
        "elements": _elements(plot.render_tree(), looks) if lines else None,
    }


def _steps(spans: Sequence[Span]) -> Iterator[Point]:
    """Yield level steps, since a slope would show values that did not occur."""
    reached = None
    for start, end, value in spans:
        if reached is not None and start > reached:
            yield reached, None
        yield from ((start, value), (reached := end, value))


def _levels(highest: float, counts: bool) -> list[float]:
    """Return up to five round values, from zero to one that is at least `highest`."""
    least = max((highest or 1) / 4, 1 if counts else 0)
    unit = 10.0 ** math.floor(math.log10(least))
    step = next(unit * it for it in (1, 2, 5, 10) if unit * it >= least)
    return [step * it for it in range(math.ceil((highest or 1) / step) + 1)]


def _ticks(chart: Chart, screen: Screen) -> Iterator[dict[str, Any]]:
    least = (chart.until - chart.since) * _LABEL_WIDTH / (screen.width - _LABEL_WIDTH)
    step = next((it for it in _TICKS if it >= least), math.ceil(least))
    since, until = (it + 60 * screen.offset for it in (chart.since, chart.until))
    for at in range(math.ceil(since / step) * step, math.floor(until) + 1, step):
        words = "%b %d" if at % DAY == 0 or step >= DAY else "%H:%M" if step >= 60 else "%H:%M:%S"
        yield {"value": at - since, "label": datetime.fromtimestamp(at, UTC).strftime(words)}


def _elements(parent: Element, looks: dict[str, str]) -> list[list[Any]]:
    """Return each child that is drawn as its tag, its attributes, and its text or children."""
    found = []
    for each in (it for it in parent if it.tag in _TAGS):
        attributes = {name: each.attrib[name] for name in _ATTRIBUTES if name in each.attrib}
        classes = attributes.get("class", "").split()
        attributes["class"] = " ".join(looks.get(it, it) for it in classes)
        content = (each.text or "").strip() if each.tag == "text" else _elements(each, looks)
        if "tooltip" not in classes and (content or each.tag == "path"):
            found.append([each.tag, attributes, content])
    return found
