"""How each model server spells its metrics."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpuyard.model.readings import Measure

Names = tuple[str, ...]
"""Spellings of one metric. The first that is there is taken."""


class Mean(NamedTuple):
    """Two counters that make a timing with no buckets."""

    counted: str
    total: str
    unit: float = 1.0


class Labelled(NamedTuple):
    """The samples of a metric that have one value of a label, or with no label all of them."""

    name: str
    label: str = ""
    value: str = ""


class MetricMapping(NamedTuple):
    """The names of one model server's metrics, each without `prefix`."""

    server: str
    prefix: str
    waiting: Names
    """Gauges of queues, which are added up. The server is recognised by the first."""
    running: Names = ()
    kv_cache: Names = ()
    finished: Names = ()
    abandoned: tuple[Labelled, ...] = ()
    """Counters of requests that were refused or given up, which are added up."""
    prompt_tokens: Names = ()
    output_tokens: Names = ()
    histograms: Mapping[Measure, Names] = {}
    means: Mapping[Measure, Mean] = {}

    def names(self) -> Iterator[str]:
        histograms = (name for names in self.histograms.values() for name in names)
        plain = [*self.waiting, *self.running, *self.kv_cache, *self.finished]
        plain += [*self.prompt_tokens, *self.output_tokens, *(it.name for it in self.abandoned)]
        plain += [name for mean in self.means.values() for name in (mean.counted, mean.total)]
        plain += [f"{name}_{part}" for name in histograms for part in ("bucket", "count", "sum")]
        return (self.prefix + name for name in plain)


VLLM = MetricMapping(
    "vLLM",
    "vllm:",
    waiting=("num_requests_waiting",),
    running=("num_requests_running",),
    kv_cache=("kv_cache_usage_perc", "gpu_cache_usage_perc"),
    # Dynamo's simulated engine has only the second.
    finished=("request_success_total", "e2e_request_latency_seconds_count"),
    abandoned=(
        Labelled("request_success_total", "finished_reason", "abort"),
        Labelled("admission_rejections_total"),
    ),
    prompt_tokens=("prompt_tokens_total",),
    output_tokens=("generation_tokens_total",),
    histograms={
        Measure.TTFT: ("time_to_first_token_seconds",),
        # The first has a mean for each request, as the target means it. The others time each token.
        Measure.ITL: (
            "request_time_per_output_token_seconds",
            "inter_token_latency_seconds",
            "time_per_output_token_seconds",
        ),
        Measure.LATENCY: ("e2e_request_latency_seconds",),
    },
)
SGLANG = MetricMapping(
    "SGLang",
    "sglang:",
    waiting=(
        "num_queue_reqs",
        "num_grammar_queue_reqs",  # A request joins the first queue once its grammar is compiled.
        "num_prefill_bootstrap_queue_reqs",
        "num_prefill_inflight_queue_reqs",
        "num_decode_prealloc_queue_reqs",
        "num_decode_transfer_queue_reqs",
    ),
    running=("num_running_reqs",),
    kv_cache=("token_usage",),
    finished=("num_requests_total",),
    abandoned=(Labelled("num_aborted_requests_total"),),
    prompt_tokens=("prompt_tokens_total",),
    output_tokens=("generation_tokens_total",),
    histograms={
        Measure.TTFT: ("time_to_first_token_seconds",),
        Measure.ITL: ("request_time_per_output_token_seconds", "inter_token_latency_seconds"),
        Measure.LATENCY: ("e2e_request_latency_seconds",),
    },
)
TENSORRT_LLM = MetricMapping(
    "TensorRT-LLM",
    "trtllm_",
    waiting=("num_requests_waiting",),
    running=("num_requests_running",),
    kv_cache=("kv_cache_utilization",),
    finished=("request_success_total",),
    abandoned=(Labelled("num_aborted_requests_total"),),  # Dynamo adds it.
    prompt_tokens=("prompt_tokens_total",),
    output_tokens=("generation_tokens_total",),
    histograms={
        Measure.TTFT: ("time_to_first_token_seconds",),
        Measure.ITL: ("time_per_output_token_seconds",),
        Measure.LATENCY: ("e2e_request_latency_seconds",),
    },
)
TGI = MetricMapping(
    "TGI",
    "tgi_",
    waiting=("queue_size",),
    running=("batch_current_size",),
    finished=("request_success",),
    abandoned=tuple(Labelled("request_failure", "err", it) for it in ("overloaded", "dropped")),
    prompt_tokens=("request_input_length_sum",),
    output_tokens=("request_generated_tokens_sum",),
    histograms={
        Measure.QUEUE: ("request_queue_duration",),
        Measure.ITL: ("request_mean_time_per_token_duration",),
        Measure.LATENCY: ("request_duration",),
    },
)
LLAMA_CPP = MetricMapping(
    "llama.cpp",
    "llamacpp:",
    waiting=("requests_deferred",),
    running=("requests_processing",),
    prompt_tokens=("prompt_tokens_total",),
    output_tokens=("tokens_predicted_total",),
    means={Measure.ITL: Mean("tokens_predicted_total", "tokens_predicted_seconds_total")},
)
TRITON = MetricMapping(
    "Triton",
    "nv_inference_",
    waiting=("pending_request_count",),
    finished=("request_success",),
    abandoned=tuple(Labelled("request_failure", "reason", it) for it in ("REJECTED", "CANCELED")),
    means={
        Measure.LATENCY: Mean("request_success", "request_duration_us", 1e-6),
        Measure.QUEUE: Mean("request_success", "queue_duration_us", 1e-6),
        Measure.COMPUTE: Mean("exec_count", "compute_infer_duration_us", 1e-6),
    },
)

DYNAMO = MetricMapping(
    "Dynamo",
    "dynamo_",
    # The first of each pair is 1.6's. Its successor renames them.
    waiting=("request_queue", "backend_admission_request_queue_count"),
    running=("component_inflight_requests",),
    abandoned=(Labelled("rejection_request_total"), Labelled("backend_admission_rejection_total")),
)
"""What a Dynamo worker shows beside its engine's metrics. Its queue comes before the engine's."""

# Some collectors turn a colon into an underscore.
METRIC_MAPPINGS = (
    VLLM,
    VLLM._replace(prefix="vllm_"),
    SGLANG,
    SGLANG._replace(prefix="sglang_"),
    TENSORRT_LLM,
    TGI,
    LLAMA_CPP,
    LLAMA_CPP._replace(prefix="llamacpp_"),
    TRITON,
)
NAMES = frozenset(name for mapping in (*METRIC_MAPPINGS, DYNAMO) for name in mapping.names())
