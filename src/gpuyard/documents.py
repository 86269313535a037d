"""YAML files, read so that any fault can be given with its line and column."""

import re
from collections.abc import Iterable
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
_DEEPEST = 100
_MOST_VALUES_A_CHARACTER = 20


def field_name(steps: Iterable[Step]) -> str:
    return "".join(f"[{it}]" if isinstance(it, int) else f".{it}" for it in steps).lstrip(".")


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

    def line(self, *steps: Step) -> int:
        """Of a field that is absent, the line of what would hold it."""
        return self._locate(steps)[1].line + 1

    def error(self, problem: str, *steps: Step) -> InputError:
        """A fault in the field that these keys and indexes lead to."""
        mark = self._locate(steps)[1]
        where = f"{self.path}:{mark.line + 1}:{mark.column + 1}"
        return InputError(": ".join(filter(None, [where, field_name(steps), problem])))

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
    return parse_documents(read_text(path), path)


def parse_documents(text: str | bytes, path: Path) -> list[Document]:
    """The documents of a file, less the empty ones."""
    documents = []
    try:
        loader = _Loader(text)
        while root := loader.check_node() and loader.get_node():
            if (data := loader.construct_document(root)) is not None:
                documents.append(document := Document(path, root, data))
                if not is_bounded(data, len(text)):
                    raise document.error("it is nested too deeply, or its aliases repeat too much")
    except yaml.MarkedYAMLError as error:
        at = error.problem_mark
        where = f"{path}:{at.line + 1}:{at.column + 1}" if at else path
        raise InputError(f"{where}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: this is not YAML: {str(error).splitlines()[0]}") from None
    return documents


def manifest_files(paths: Iterable[Path]) -> list[Path]:
    """Each file once. A folder stands for the manifests in it, as with kubectl."""
    files = (file for path in paths for file in _files(path))
    return list({file.resolve(): file for file in files}.values())


def objects_in(documents: Iterable[Document]) -> list[Document]:
    """Kubernetes objects, with a List's items in its place."""
    objects = []
    for document in documents:
        data = document.data
        if not isinstance(data, dict) or not isinstance(kind := data.get("kind"), str):
            raise document.error("a manifest needs a `kind`")
        if kind.endswith("List") and isinstance(items := data.get("items"), list):
            objects += objects_in(document.part("items", index) for index in range(len(items)))
        else:
            objects.append(document)
    return objects


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if files := sorted(
        each for each in path.iterdir() if each.suffix in (".yaml", ".yml", ".json")
    ):
        return files
    raise InputError(f"{path}: there are no manifests in this folder")


def is_bounded(data: object, characters: int) -> bool:
    """Through aliases a value can hold itself, or a few lines can stand for billions."""
    unvisited, most_values = [(data, 0)], _MOST_VALUES_A_CHARACTER * characters
    while unvisited:
        value, depth = unvisited.pop()
        if isinstance(value, dict | list | tuple):
            most_values -= len(value)
            if most_values < 0 or depth > _DEEPEST:
                return False
            inner = value.values() if isinstance(value, dict) else value
            unvisited += ((each, depth + 1) for each in inner)
    return True
