"""vLLM on the CPU and llm-d's simulator of it, each as the replicas of a scaled service."""

import json
import os
import string
from contextlib import asynccontextmanager

import pytest

from gpuyard.sandbox.control_plane import answers
from gpuyard.sandbox.processes import Processes
from tests.support.language_servers import grows_sleeps_and_wakes
from tests.support.live import eventually

__test__ = bool(os.environ.get("GPUYARD_PEERS"))

_ADDRESS = "CONFORMANCE_ADDRESS"
_ON_LOOPBACK = "VLLM_HOST_IP=127.0.0.1", "GLOO_SOCKET_IFNAME=lo"
_OFFLINE = "VLLM_NO_USAGE_STATS=1", "HF_HUB_OFFLINE=1"
_SMALL = "VLLM_CPU_KVCACHE_SPACE=1", "VLLM_CPU_OMP_THREADS_BIND=nobind", "OMP_NUM_THREADS=1"
_WORDS = ["<s>", "</s>", *string.ascii_letters, *string.digits]
_MODEL = {
    "config.json": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "vocab_size": len(_WORDS),
        "max_position_embeddings": 2048,
    },
    "tokenizer.json": {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {
            "type": "WordLevel",
            "vocab": {word: number for number, word in enumerate(_WORDS)},
            "unk_token": "a",
        },
    },
    "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
}
_TIME_TO_START = 600


def binary_of(peers, program):
    if not (binary := peers.binary(program)).is_file():
        pytest.skip(f"there is no {binary}")
    return binary


def program_of(command):
    """Return a program for the sandbox's kubelet, which runs `command(address)`."""

    @asynccontextmanager
    async def program(pod, address, gpu_model):
        with Processes() as processes:
            server = processes.start("server", "env", *command(address), "--max-num-seqs=1")

            async def is_ready():
                if server.handle.poll() is not None:
                    raise server.failure("has stopped")
                return await answers(f"http://{address}:8000/health")

            await eventually(is_ready, patience=_TIME_TO_START)
            yield

    return program


async def test_llm_ds_simulator_is_scaled_up_to_zero_and_back(peers, live):
    binary = binary_of(peers, "llm-d-inference-sim")
    if _ADDRESS.encode() not in binary.read_bytes():
        pytest.skip(f"{binary} would listen on every address")
    # With any other tokenizer it looks the model up on the hub.
    flags = "--model=tiny", "--force-dummy-tokenizer", "--inter-token-latency=1ms"
    program = program_of(lambda address: [f"{_ADDRESS}={address}", binary, *flags])
    # Unlike vLLM, it leaves the queue out of its time to the first token.
    await grows_sleeps_and_wakes(live, program, "vLLM", {"latency": "500ms"})


async def test_vllm_is_scaled_up_to_zero_and_back(peers, live, tmp_path):
    command = *_ON_LOOPBACK, *_OFFLINE, *_SMALL, binary_of(peers, "vllm"), "serve", tmp_path
    flags = "--served-model-name=tiny", "--load-format=dummy", "--dtype=float32", "--enforce-eager"
    for name, content in _MODEL.items():
        (tmp_path / name).write_text(json.dumps(content))
    program = program_of(lambda address: [*command, f"--host={address}", *flags])
    await grows_sleeps_and_wakes(live, program, "vLLM", {"ttft": "250ms"}, patience=_TIME_TO_START)
