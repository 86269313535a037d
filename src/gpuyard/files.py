"""Reading the text files that users give us, and writing ours whole."""

import codecs
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from gpuyard.errors import InputError
from gpuyard.limits import GIB, LARGEST_FILE, MIB

_GZIP = b"\x1f\x8b"
_ODD_CONTROLS = bytes([*range(0x01, 0x07), *range(0x0E, 0x1B), *range(0x1C, 0x20)])
_FENCE = re.compile(r"^```\w* *$", re.MULTILINE)


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """Yield a file that takes the place of `path` when the block ends without an error.

    A process that is killed at any instant leaves either the old file or the new one, whole.
    """
    draft = path.with_name(f".{path.name}.new")
    try:
        with draft.open("w", encoding="utf-8", newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_text(path: Path, is_log: bool = False) -> str:
    """The text with Unix line ends, in whichever encoding an editor or spreadsheet saved it."""
    try:
        _check_size(path.stat().st_size, path)
        with path.open("rb") as file:
            return read_stream(file, path, is_log)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_stream(stream: BinaryIO, path: Path, is_log: bool = False) -> str:
    """A pipe does not tell its size, and may never end."""
    data = io.BytesIO()
    while chunk := stream.read(MIB):
        data.write(chunk)
        _check_size(data.tell(), path)
    return decoded(data.getvalue(), path, is_log)


def decoded(data: bytes, path: Path, is_log: bool = False) -> str:
    if data.startswith(_GZIP):
        data = _unpacked(data, path)
    text = _without_zeros(data) if is_log and not _is_binary(data) else _characters(data)
    if "\0" in text:
        raise InputError(f"{path}: this is not a text file. Unpack it, or save it as text")
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").rstrip("\x1a")
    # What is copied from a chat or a wiki brings its fence along. Lines keep their numbers.
    return _FENCE.sub("", text) if "```" in text else text


def _characters(data: bytes) -> str:
    try:
        # JSON's rule suits any text that opens with ASCII: the mark, or else where the zeros are.
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _without_zeros(log: bytes) -> str:
    """A program may print one, and a log that is truncated under its writer opens with many."""
    is_wide = log.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return _characters(log if is_wide else log.replace(b"\0", b"")).replace("\0", "")


def _is_binary(data: bytes) -> bool:
    """In an archive about one byte in ten is a control that no program prints."""
    return sum(map(data.count, _ODD_CONTROLS)) > len(data) / 50


def _unpacked(data: bytes, path: Path) -> bytes:
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
            # Seeking keeps nothing, so that measuring costs no memory.
            _check_size(file.seek(LARGEST_FILE + 1), path, "unpacks to")
            file.rewind()
            return file.read()
    except (OSError, EOFError, zlib.error):
        raise InputError(f"{path}: this gzip file is damaged or cut short") from None


def _check_size(size: int, path: Path, verb: str = "holds") -> None:
    if size > LARGEST_FILE:
        most = f"{LARGEST_FILE / GIB:g} GiB"
        raise InputError(f"{path}: it {verb} more than the {most} that is read. Give a part of it")
