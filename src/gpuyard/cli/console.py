"""The terminal. Markup is off, since names come from users and must show as they are."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

output = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
errors = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    output.print(title, style="bold")
    output.print(table)
