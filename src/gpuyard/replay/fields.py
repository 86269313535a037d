"""Values and file names in a scenario, with any fault given by its line."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from gpuyard.documents import Document, Step
from gpuyard.replay.cells import Notation

T = TypeVar("T")

NOTATION = Notation(",", [])


def beside(document: Document, name: str, *field: Step) -> Path:
    path = document.path.parent / Path(name).expanduser()
    if not path.exists():
        raise document.error(f"there is no file {path}", *field)
    return path


def value(document: Document, parse: Callable[[str], T], given: object, *field: Step) -> T | None:
    try:
        return None if given in (None, "") else parse(str(given).strip())
    except ValueError as error:
        raise document.error(str(error), *field) from None
