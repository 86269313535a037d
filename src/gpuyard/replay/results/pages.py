"""The templates and charts of which replay's pages are made."""

from collections.abc import Mapping, Sequence

import jinja2
import pygal
from markupsafe import Markup

# Okabe and Ito's colours, which stay apart for colour-blind readers, and two more of Tol's.
_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"),
    *("#882255", "#999933"),
)
_GUIDE = "#dde2e8"


def render(template: str, policies: Sequence[str], /, **content: object) -> str:
    """Return a page. Each policy has the colour of its place among a chart's lines."""
    loader = jinja2.PackageLoader(__package__)
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    colours = dict(zip(policies, _COLOURS, strict=False))
    return pages.get_template(f"{template}.html.jinja").render(colours=colours, **content)


def chart(
    name: str,
    lines: Mapping[str, Sequence[tuple[float, float]]],
    size: tuple[int, int],
    **options: object,
) -> Markup:
    """Return the SVG of some lines. `name` is unique in its page, and `options` are pygal's."""
    style = pygal.style.Style(
        background="transparent",
        colors=_COLOURS[: len(lines)][::-1],
        stroke_opacity=1,  # Or lines that overlap blend into a colour that is not in the legend.
        guide_stroke_color=_GUIDE,
        major_guide_stroke_color=_GUIDE,
        font_family="system-ui, sans-serif",
        label_font_size=14,
        major_label_font_size=14,
        title_font_size=14,
    )
    plot = pygal.XY(
        width=size[0],
        height=size[1],
        style=style,
        js=[],
        show_legend=False,
        stroke_style={"width": 2},
        max_scale=size[1] // 36,
        disable_xml_declaration=True,
        **options,
    )
    plot.uuid = name  # Random by default, and the same replay should give the same page.
    for label, points in reversed(list(lines.items())):  # So that the first lies on top.
        plot.add(label, points)
    drawing = plot.render_tree()
    for parent in drawing.iter():
        # Its settings for a tooltip script that the page does not load, and a dated comment.
        parent[:] = [each for each in parent if isinstance(each.tag, str) and each.tag != "script"]
    return Markup(pygal.etree.etree.tostring(drawing, encoding="unicode"))
