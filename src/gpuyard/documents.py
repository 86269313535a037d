"""YAML files, read so that any fault can be given with its line and column."""

import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from gpuyard.errors import InputError
from gpuyard.files import read_text

T = TypeVar("T")
Step = str | int

_STEP = re.compile(r"\.([^.\[]+)|\[(\d+)\]")
_UNKNOWN_FIELD = re.compile(r"Object contains unknown field `(.*)`")


class Document:
    def __init__(self, path: Path, root: yaml.Node, data: Any) -> None:
        self.path, self._root, self.data = path, root, data

    def parse(self, into: type[T]) -> T:
        try:
            return msgspec.convert(self.data, into, strict=False)
        except msgspec.ValidationError as error:
            problem, _, where = str(error).partition(" - at `$")
            steps = [name or int(index) for name, index in _STEP.findall(where.rstrip("`"))]
            if unknown := _UNKNOWN_FIELD.fullmatch(problem):
                raise self.error("there is no such field", *steps, unknown[1]) from None
            raise self.error(problem.replace("`", ""), *steps) from None

    def part(self, *steps: Step) -> "Document":
        data = self.data
        for step in steps:
            data = data[step]
        return Document(self.path, self._locate(steps)[0], data)

    def error(self, problem: str, *steps: Step) -> InputError:
        """A fault in the field that these keys and indexes lead to."""
        mark = self._locate(steps)[1]
        field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
        where = f"{self.path}:{mark.line + 1}:{mark.column + 1}"
        return InputError(": ".join(filter(None, [where, field.lstrip("."), problem])))

    def _locate(self, steps: tuple[Step, ...]) -> tuple[yaml.Node, yaml.Mark]:
        node, mark = self._root, self._root.start_mark
        for step in steps:
            if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
                node = node.value[step]
                mark = node.start_mark
            elif isinstance(node, yaml.MappingNode):
                key, node = next((p for p in node.value if p[0].value == step), (node, node))
                mark = key.start_mark
        return node, mark


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f"a second {key.value}", key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


# Kubernetes has no date type, so what looks like one is text.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_documents(path: Path) -> list[Document]:
    """The documents of a file, less the empty ones."""
    documents = []
    try:
        loader = _Loader(read_text(path))
        while root := loader.check_node() and loader.get_node():
            if (data := loader.construct_document(root)) is not None:
                documents.append(Document(path, root, data))
    except yaml.MarkedYAMLError as error:
        at = error.problem_mark
        where = f"{path}:{at.line + 1}:{at.column + 1}" if at else path
        raise InputError(f"{where}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: this is not YAML: {str(error).splitlines()[0]}") from None
    return documents
