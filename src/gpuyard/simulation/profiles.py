"""The cost of one step of a model server, and the profiles that are shipped."""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Annotated, Literal

import msgspec
import yaml
from msgspec import Meta, Struct

from gpuyard.model.readings import Measure

Milliseconds = Annotated[float, Meta(ge=0, le=1e6)]
Tokens = Annotated[int, Meta(ge=1, lt=2**31)]

MOST_SEQUENCES = 4096

_BUCKETS = {
    Measure.TTFT: "0.001 0.005 0.01 0.02 0.04 0.06 0.08 0.1 0.25 0.5 0.75 1 2.5 5 7.5 10 20 40 80",
    Measure.ITL: "0.01 0.025 0.05 0.075 0.1 0.15 0.2 0.3 0.4 0.5 0.75 1 2.5 5 7.5 10 20 40 80",
    Measure.LATENCY: "0.3 0.5 0.8 1 1.5 2 2.5 5 10 15 20 30 40 50 60 120 240 480 960 1920",
}
BOUNDS = {measure: tuple(map(float, listed.split())) for measure, listed in _BUCKETS.items()}
"""The bucket bounds of vLLM's histograms, in seconds."""


class Profile(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, rename="camel"):
    """The costs and limits of one replica of a model server."""

    server: Literal["vllm", "triton"] = "vllm"
    """Triton answers a whole batch in one step, whatever the tokens."""
    gpus: Annotated[int, Meta(ge=1, le=1024)] = 1
    step_ms: Annotated[float, Meta(ge=0.1, le=1e6)]
    sequence_ms: Milliseconds = 0.0
    resident_ms: Milliseconds = 0.0
    """The cost of each 1,000 tokens in the KV cache."""
    prefill_ms: Milliseconds = 0.0
    """The extra cost of a step that reads any prompt."""
    prompt_ms: Milliseconds = 0.0
    """The cost of reading 1,000 tokens of prompts."""
    attention_ms: Milliseconds = 0.0
    """The cost for the square of a prompt's length in thousands of tokens."""
    kv_tokens: Tokens = 2**31 - 1
    kv_bytes: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    """The size of one token in the KV cache, or 0 if that is not stated."""
    batch_tokens: Tokens = 8192
    max_sequences: Annotated[int, Meta(ge=1, le=MOST_SEQUENCES)] = 256
    speed: Mapping[str, Annotated[float, Meta(ge=0.001, le=1000)]] = {}
    """The relative speed on each GPU model, where it is not 1."""


def step_time(cost: Profile, sequences: int, resident: int, read: int, attended: float) -> float:
    """Return the seconds to give `sequences` a token each, and take in `read` tokens of prompts.

    `attended` is how much that adds to the sum of the squares of the prompts' lengths.
    """
    decode = max(cost.sequence_ms * sequences, cost.resident_ms * resident / 1e3)
    prefill = cost.prefill_ms + cost.prompt_ms * read / 1e3 + cost.attention_ms * attended / 1e6
    return (cost.step_ms + decode + (prefill if read else 0.0)) / 1e3


@cache
def shipped() -> dict[str, Profile]:
    """Return the profiles that come with gpuyard, by name."""
    text = files(__package__).joinpath("profiles.yaml").read_text("utf-8")
    return msgspec.convert(yaml.safe_load(text), dict[str, Profile])
