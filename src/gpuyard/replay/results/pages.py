"""The templates and charts of which replay's pages are made."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jinja2
import pygal
from markupsafe import Markup

TARGET = "target"
"""The name of a line that is no policy's."""

# A chart is scaled to its column, which is about this wide on a phone and on half of A4.
_WIDTH, _FONT_SIZE = 380, 13
# Settings for a tooltip script that the page does not load, and what only that script shows.
_UNUSED = "script", "style", "title", "desc"

Line = Sequence[tuple[float, float | None]]


class Chart(NamedTuple):
    """A figure of a page."""

    caption: str
    drawing: Markup
    lines: list[str]
    """The names in its legend."""
    note: str = ""


def render(template: str, policies: Sequence[str], /, **content: object) -> str:
    """Return a page. Each policy has the colour of its place in `policies`."""
    loader = jinja2.PackageLoader(__package__)
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return pages.get_template(f"{template}.html.jinja").render(compared=policies, **content)


def draw(lines: Mapping[str, Line], height: int, **options: object) -> Markup:
    """Return the SVG of some lines, which the page's style colours. `options` are pygal's."""
    sizes = ("label_font_size", "major_label_font_size", "title_font_size")
    plot = pygal.XY(
        width=_WIDTH,
        height=height,
        style=pygal.style.Style(**dict.fromkeys(sizes, _FONT_SIZE)),
        css=[],
        js=[],
        margin=8,
        margin_right=18,
        spacing=6,
        show_legend=False,
        allow_interruptions=True,
        disable_xml_declaration=True,
        **options,
    )
    names = list(lines)[::-1]  # So that the first lies on top.
    for name in names:
        plot.add(name, lines[name], allow_interruptions=True)
    drawing = plot.render_tree()
    del drawing.attrib["id"]  # It is random, and the same replay should give the same page.
    for parent in drawing.iter():
        parent[:] = [it for it in parent if isinstance(it.tag, str) and it.tag not in _UNUSED]
        if series := re.search(r"\bserie-(\d+)", parent.get("class", "")):
            parent.set("class", f"series of-{names[int(series[1])]}")
        if path := parent.get("d"):
            parent.set("d", re.sub(r"(\.\d\d)\d+", r"\1", path))
    return Markup(pygal.etree.etree.tostring(drawing, encoding="unicode"))
