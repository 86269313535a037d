"""The folder of results, in which a replay replaces an earlier one's files and no others."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

import msgspec

from gpuyard.errors import InputError
from gpuyard.files import replacing
from gpuyard.replay.inputs.observed import ACTUAL
from gpuyard.replay.results.outputs import CURVE, HEADERS, REPORT, SUMMARY, writing_to
from gpuyard.replay.simulation.policies import POLICIES

_FIELDS = {SUMMARY: {"version", "gpus", "policies"}, CURVE: {"version", "field", "points"}}
_TITLE = b"<title>gpuyard replay"
_HEAD_BYTES = 1024


class ResultsFolder:
    """Where results go. `given` is a file of the input, which stays whoever wrote it."""

    def __init__(self, path: Path, given: Path | None = None) -> None:
        self.path, self._given = path, given.resolve() if given else None

    def check(self, names: Iterable[str]) -> None:
        """Raise InputError unless these files can be written, with nobody's work lost."""
        with writing_to(self.path), tempfile.TemporaryFile(dir=self.path):
            for file in (self.path / name for name in names):
                if file.is_file() and not self._is_result(file):
                    whose = "is input" if file.resolve() == self._given else "no replay wrote"
                    raise InputError(
                        f"--out: the results would replace {file}, which {whose}. "
                        "Move it, or name another folder"
                    )

    @contextmanager
    def replacing_results(self) -> Iterator[Callable[[str], TextIO]]:
        """Yield a function that begins a file. All are whole before any earlier result goes."""
        written: list[Path] = []
        with writing_to(self.path):
            earlier = self._earlier_results()
            with ExitStack() as files:

                def begin(name: str) -> TextIO:
                    self.check([name])
                    written.append(file := self.path / name)
                    file.parent.mkdir(exist_ok=True)
                    return files.enter_context(replacing(file))

                yield begin
            for file in (each for each in earlier if each not in written):
                file.unlink()
                with suppress(OSError):  # It stays if anything else is in it.
                    file.parent.rmdir()

    def _earlier_results(self) -> list[Path]:
        """Only a folder with a replay's report has any. Elsewhere such files are copies."""
        if not self._is_result(self.path / REPORT):
            return []
        folders = (self.path / name for name in (*POLICIES, ACTUAL))
        files = [it / name for it in folders if not it.is_symlink() for name in HEADERS]
        files += [self.path / SUMMARY, self.path / CURVE]
        return [file for file in files if not file.is_symlink() and self._is_result(file)]

    def _is_result(self, file: Path) -> bool:
        if not file.is_file() or file.resolve() == self._given:
            return False
        if file.name in _FIELDS:
            return _object_in(file).keys() >= _FIELDS[file.name]
        # Users write what really happened in the same form, so only the summary can tell.
        if file == self.path / ACTUAL / file.name and not self._had_actual():
            return False
        with file.open("rb") as opened:
            head = opened.read(_HEAD_BYTES)
        if file.name == REPORT:
            return _TITLE in head
        return head.startswith(f"{','.join(HEADERS[file.name])}\n".encode())

    def _had_actual(self) -> bool:
        policies = _object_in(self.path / SUMMARY).get("policies")
        return isinstance(policies, dict) and ACTUAL in policies


def _object_in(file: Path) -> dict[str, object]:
    """Return the JSON object in a file, or an empty one if there is none."""
    with suppress(FileNotFoundError, ValueError, msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(file.read_bytes(), type=dict[str, object])
    return {}
