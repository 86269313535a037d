"""llama.cpp's server, on a model that is made on the spot and writes random letters."""

import string
import struct
from contextlib import asynccontextmanager
from math import prod

from gpuyard.sandbox.control_plane import answers
from gpuyard.sandbox.processes import Processes
from gpuyard.sandbox.programs import conda_environment

_WIDTH, _ALIGNMENT = 32, 32
_TOKENS = ["<unk>", "<s>", "</s>", "<0x0A>", "▁", *string.ascii_lowercase]
_SETTINGS = {
    "general.architecture": "llama",
    "llama.context_length": 4096,
    "llama.embedding_length": _WIDTH,
    "llama.feed_forward_length": _WIDTH,
    "llama.block_count": 1,
    "llama.attention.head_count": 1,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": _TOKENS,
}
_MATRICES = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
_SHAPES = {
    "token_embd": (_WIDTH, len(_TOKENS)),
    **dict.fromkeys(["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"], (_WIDTH,)),
    **{f"blk.0.{name}": (_WIDTH, _WIDTH) for name in _MATRICES},
}
_GGUF_TYPES = {int: 4, float: 6, str: 8, list: 9}


def find_llama_server():
    return conda_environment("llama.cpp-9222", ["llama.cpp=9222=cpu*"]) / "bin/llama-server"


def llama_program(server):
    """Return a program for the sandbox's kubelet that answers one request at a time."""

    @asynccontextmanager
    async def program(pod, address, gpu_model):
        with Processes() as processes:
            (model := processes.directory / "model.gguf").write_bytes(_model())
            flags = ["--model", model, "--host", address, "--port", "8000", "--metrics"]
            flags += ["--parallel", "1", "--threads", "1", "--offline", "--no-ui"]
            process = processes.start("llama-server", "nice", server, *flags)
            await process.until(lambda: answers(f"http://{address}:8000/health"))
            yield

    return program


def _model():
    """Return a GGUF file of one layer, all of whose weights are zero."""
    head = b"GGUF" + struct.pack("<IQQ", 3, len(_SHAPES), len(_SETTINGS))
    for key, value in _SETTINGS.items():
        head += _packed(key) + _packed(_GGUF_TYPES[type(value)]) + _packed(value)
    offset = 0
    for name, shape in _SHAPES.items():
        head += _packed(f"{name}.weight")
        head += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, offset)
        offset += 4 * prod(shape)
    return head + bytes(-len(head) % _ALIGNMENT + offset)


def _packed(value):
    if isinstance(value, list):
        return struct.pack("<IQ", _GGUF_TYPES[str], len(value)) + b"".join(map(_packed, value))
    if isinstance(value, str):
        return struct.pack("<Q", len(value.encode())) + value.encode()
    return struct.pack("<I" if isinstance(value, int) else "<f", value)
