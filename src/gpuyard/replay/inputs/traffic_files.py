"""The request and rate files that replay reads: our own, and Azure's and Mooncake's as they are."""

from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct

from gpuyard.errors import InputError
from gpuyard.files import read_text
from gpuyard.model.arrays import Floats
from gpuyard.replay.inputs.columns import at_most, clock
from gpuyard.replay.inputs.parsing import LONGEST
from gpuyard.replay.inputs.tables import Layout, Table, dated, read_table
from gpuyard.replay.model.traffic import MOST_TOKENS, Requests

MOST_REQUESTS_A_SECOND = 100_000

_Tokens = Annotated[int, Meta(ge=0, le=MOST_TOKENS)]
_Request = tuple[float, int, int]


class _MooncakeRequest(Struct):
    timestamp: Annotated[float, Meta(ge=0, le=1000 * LONGEST)]
    """The arrival time in milliseconds."""
    input_length: _Tokens
    output_length: _Tokens


def read_requests(path: Path) -> Requests:
    return read_dated_requests(path)[0]


def read_dated_requests(path: Path) -> tuple[Requests, float | None]:
    """Return also the Unix time of second 0, if the file has timestamps."""
    text = read_text(path)
    if text.lstrip().startswith("{"):
        listed, origin = _mooncake(path, text), None
    else:
        listed, origin = read_table(path, "requests", list(map(dated, _REQUEST_LAYOUTS)), text)
    if not listed:
        raise InputError(f"{path}: there are no requests in it")
    times, prompts, outputs = np.array(sorted(listed, key=lambda each: each[0])).T
    # Even an empty prompt is read, and even an empty answer has its end.
    prompts, outputs = prompts.clip(1).astype(np.int64), outputs.clip(1).astype(np.int64)
    return Requests(times, prompts, outputs), origin


def read_rates(path: Path) -> tuple[Floats, Floats]:
    """Return the times in order, and the requests a second at each."""
    return read_dated_rates(path)[:2]


def read_dated_rates(path: Path) -> tuple[Floats, Floats, float | None]:
    """Return also the Unix time of second 0, if the file has timestamps."""
    layout = dated(Layout(("time", "requests_per_second"), (), _rates))
    listed, origin = read_table(path, "rates", [layout])
    if len({time for time, _ in listed}) < 2:
        raise InputError(f"{path}: a rates file needs at least two times, its first and its last")
    times, rates = np.array(sorted(listed, key=lambda each: each[0])).T
    return times, rates, origin


def _mooncake(path: Path, text: str) -> list[_Request]:
    decode, requests = msgspec.json.Decoder(_MooncakeRequest, strict=False).decode, []
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            if line.strip():
                given = decode(line)
                requests.append((given.timestamp / 1000, given.input_length, given.output_length))
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"{path}:{number}:1: {str(error).replace('`', '')}") from None
    return requests


def _requests_in(time: str, prompt: str, output: str) -> Layout[list[_Request]]:
    def read(table: Table) -> list[_Request]:
        return [
            (moment, at_most(row, prompt, MOST_TOKENS), at_most(row, output, MOST_TOKENS))
            for row, moment in zip(table.rows, clock(table, time), strict=True)
        ]

    return Layout((time, prompt, output), (), read)


def _rates(table: Table) -> list[tuple[float, float]]:
    def a_rate(text: str) -> float:
        if not 0 <= (rate := table.notation.number(text)) <= MOST_REQUESTS_A_SECOND:
            raise ValueError(f"{text!r} is not from 0 to {MOST_REQUESTS_A_SECOND:,}")
        return float(rate)

    rates = [row.required("requests_per_second", a_rate) for row in table.rows]
    return list(zip(clock(table, "time"), rates, strict=True))


_REQUEST_LAYOUTS = [
    _requests_in("time", "input_tokens", "output_tokens"),
    _requests_in("timestamp", "contexttokens", "generatedtokens"),
]
