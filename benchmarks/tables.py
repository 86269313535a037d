"""Markdown tables, printed a row at a time."""

from collections.abc import Sequence
from statistics import median


class Table:
    """A Markdown table that prints each row as it is added."""

    def __init__(self, *columns: str) -> None:
        print()
        self.add(*columns)
        print("|---" * len(columns) + "|", flush=True)

    def add(self, *cells: object) -> None:
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def with_range(figures: Sequence[float], form: str = ",.0f") -> str:
    """Return the median of some runs, and their least and their most."""
    middle, least, most = (format(it, form) for it in (median(figures), min(figures), max(figures)))
    return middle if least == most else f"{middle} ({least} to {most})"


def ratios(ours: Sequence[float], theirs: Sequence[float], form: str = ".1f") -> str:
    """Return how our figure stands to another's, run by run."""
    return with_range([a / b for a, b in zip(ours, theirs, strict=True)], form)
