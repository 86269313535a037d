"""Decoding JSON that is nested too deeply for the decoder.

The API server accepts 10,000 levels, and any pod's author can put that many in its
`managedFields`. The decoder recurses even through the fields that it skips.
"""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

T = TypeVar("T")

# No field that we read lies a quarter as deep.
_DEEPEST = 100


def decode_at_any_depth(decode: Callable[[bytes], T], body: bytes) -> T:
    """Return `decode(body)`, with its deepest objects and lists emptied if need be."""
    try:
        return decode(body)
    except RecursionError:
        return decode(_shallow(body))


def _shallow(body: bytes) -> bytes:
    unescaped = np.frombuffer(body.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    is_syntax = ~np.logical_xor.accumulate(unescaped == ord('"'))
    opens = is_syntax & ((unescaped == ord("{")) | (unescaped == ord("[")))
    closes = is_syntax & ((unescaped == ord("}")) | (unescaped == ord("]")))
    enclosing = np.cumsum(opens.astype(np.int8) - closes, dtype=np.int32) - opens
    return bytes(np.frombuffer(body, np.uint8)[enclosing <= _DEEPEST])
