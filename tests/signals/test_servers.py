"""Each server's metrics, spelt out here apart from the table that reads them."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gpuyard.engine.autoscaling.quantiles import Quantiles
from gpuyard.model.readings import GpuUse, Measure, Timing
from gpuyard.signals import dcgm
from gpuyard.signals.metric_mappings import NAMES
from gpuyard.signals.series import SignalFault, by_name, parse_page
from gpuyard.signals.servers import read_server


def read(text):
    page = text if isinstance(text, bytes) else text.encode()
    return read_server(by_name(parse_page(page, NAMES)), at=0)


def histogram(name, labels="", fast=90, slow=10):
    return f"""
        {name}_bucket{{{labels}le="0.1"}} {fast}
        {name}_bucket{{{labels}le="0.5"}} {fast + slow}
        {name}_bucket{{{labels}le="+Inf"}} {fast + slow}
        {name}_count{{{labels}}} {fast + slow}
        {name}_sum{{{labels}}} 7.5
    """


TIMED = Timing(100, 7.5, (0.1, 0.5), (90, 100))


def test_vllm_is_summed_over_its_engines_and_aborts_are_not_answers():
    server, reading = read(
        """
        # HELP vllm:num_requests_waiting Number of requests waiting.
        # TYPE vllm:num_requests_waiting gauge
        process_open_fds NaN
        vllm:num_requests_waiting{engine="0",model_name="a \\"b\\" {c}"} 3.0
        vllm:num_requests_waiting{engine="1",model_name="a \\"b\\" {c}"} 4.0
        vllm:num_requests_running{engine="0"} 20.0
        vllm:kv_cache_usage_perc{engine="0"} 0.5
        vllm:kv_cache_usage_perc{engine="1"} 0.7
        vllm:request_success_total{engine="0",finished_reason="stop"} 50.0
        vllm:request_success_total{engine="0",finished_reason="length"} 5.0
        vllm:request_success_total{engine="0",finished_reason="abort"} 2.0
        vllm:admission_rejections_total{reason="max_num_queued_reqs"} 3.0
        vllm:request_success_created{engine="0",finished_reason="stop"} 1.76e+09
        vllm:prompt_tokens_total{engine="0"} 1.5e+04
        vllm:generation_tokens_total{engine="0"} 900.0
        """
        + histogram("vllm:time_to_first_token_seconds", 'engine="0",', 40, 5)
        + histogram("vllm:time_to_first_token_seconds", 'engine="1",', 50, 5)
    )
    assert server == "vLLM"
    assert (reading.waiting, reading.running, reading.kv_cache) == (7, 20, 0.6)
    assert (reading.finished, reading.abandoned) == (55, 5)
    assert (reading.prompt_tokens, reading.output_tokens) == (15_000, 900)
    assert reading.timings == {Measure.TTFT: Timing(100, 15, (0.1, 0.5), (90, 100))}


@pytest.mark.parametrize("with_new_names", [False, True])
def test_vllms_old_names_are_read_and_never_added_to_the_new(with_new_names):
    old = "vllm:gpu_cache_usage_perc 0.4\n" + histogram("vllm:time_per_output_token_seconds")
    new = "vllm:kv_cache_usage_perc 0.4\n" + histogram("vllm:inter_token_latency_seconds")
    shown = old + new if with_new_names else old
    _, reading = read(f"vllm:num_requests_waiting 0\nvllm:num_requests_running 0\n{shown}")
    assert reading.kv_cache == 0.4 and reading.timings[Measure.ITL] == TIMED


@pytest.mark.parametrize("prefix", ["sglang:", "sglang_"])
def test_sglang_ranks_that_repeat_each_other_count_once(prefix):
    server, reading = read(
        """
        sglang:num_queue_reqs{dp_rank="0",tp_rank="0",priority=""} 5
        sglang:num_queue_reqs{dp_rank="0",tp_rank="0",priority="1"} 2
        sglang:num_queue_reqs{dp_rank="0",tp_rank="1",priority=""} 5
        sglang:num_queue_reqs{dp_rank="1",tp_rank="0",priority=""} 1
        sglang:num_decode_transfer_queue_reqs{dp_rank="0",tp_rank="0"} 4
        sglang:token_usage{dp_rank="0"} 0.9
        sglang:prompt_tokens_total{is_streaming="true"} 70
        sglang:prompt_tokens_total{is_streaming="false"} 30
        """.replace("sglang:", prefix)
    )
    assert server == "SGLang"
    assert (reading.waiting, reading.kv_cache, reading.prompt_tokens) == (10, 0.9, 100)


def test_sglang_requests_that_wait_for_a_grammar_are_waiting():
    _, reading = read(
        """
        sglang:num_queue_reqs{tp_rank="0"} 1
        sglang:num_grammar_queue_reqs{tp_rank="0"} 6
        sglang:num_running_reqs{tp_rank="0"} 2
        """
    )
    assert reading.waiting == 7


def test_sglang_is_judged_on_each_requests_mean_and_its_aborts_count():
    _, reading = read(
        "sglang:num_queue_reqs 0\nsglang:num_requests_total 9\nsglang:num_aborted_requests_total 4"
        + histogram("sglang:inter_token_latency_seconds", fast=9000)
        + histogram("sglang:request_time_per_output_token_seconds", 'is_streaming="true",')
    )
    assert (reading.finished, reading.abandoned, reading.timings[Measure.ITL]) == (9, 4, TIMED)


@pytest.mark.parametrize(
    ("queue", "refused"),
    [
        ("request_queue", "rejection_request_total"),
        ("backend_admission_request_queue_count", "backend_admission_rejection_total"),
    ],
)
def test_dynamos_queue_and_refusals_are_added_to_its_engines(queue, refused):
    server, reading = read(
        f"""
        dynamo_component_inflight_requests{{dynamo_endpoint="generate"}} 3
        dynamo_{queue} 40
        dynamo_{refused} 7
        vllm:num_requests_waiting{{engine="0"}} 2
        vllm:num_requests_running{{engine="0"}} 1
        """
        + histogram("vllm:e2e_request_latency_seconds")
    )
    assert server == "vLLM in Dynamo"
    assert (reading.waiting, reading.running) == (42, 1)
    assert (reading.finished, reading.abandoned) == (100, 7)


def test_tensorrt_llm_is_summed_over_its_ranks():
    server, reading = read(
        """
        dynamo_component_inflight_requests{dynamo_endpoint="generate"} 15
        trtllm_num_requests_waiting{dp_rank="0"} 2
        trtllm_num_requests_waiting{dp_rank="1"} 5
        trtllm_num_requests_running{dp_rank="0"} 8
        trtllm_kv_cache_utilization{dp_rank="0"} 0.25
        trtllm_request_success_total{finished_reason="stop"} 100
        trtllm_num_aborted_requests_total 1
        trtllm_prompt_tokens_total 900
        trtllm_generation_tokens_total 300
        """
        + histogram("trtllm_time_to_first_token_seconds")
        + histogram("trtllm_time_per_output_token_seconds")
        + histogram("trtllm_e2e_request_latency_seconds")
    )
    assert server == "TensorRT-LLM in Dynamo"
    assert (reading.waiting, reading.running, reading.kv_cache) == (7, 8, 0.25)
    assert (reading.finished, reading.abandoned) == (100, 1)
    assert (reading.prompt_tokens, reading.output_tokens) == (900, 300)
    assert reading.timings == dict.fromkeys([Measure.TTFT, Measure.ITL, Measure.LATENCY], TIMED)


def test_tgi_is_judged_on_its_queue_time_for_want_of_a_first_token():
    server, reading = read(
        """
        tgi_queue_size 2
        tgi_batch_current_size 8
        tgi_request_success 100
        tgi_request_failure{err="overloaded"} 3
        tgi_request_failure{err="dropped"} 2
        tgi_request_failure{err="validation"} 9
        tgi_request_input_length_sum 5000
        tgi_request_generated_tokens_sum 700
        """
        + histogram("tgi_request_queue_duration")
        + histogram("tgi_request_mean_time_per_token_duration", fast=100, slow=0)
        + histogram("tgi_request_duration", fast=0, slow=100)
    )
    assert server == "TGI"
    assert (reading.finished, reading.abandoned, reading.output_tokens) == (100, 5, 700)
    assert Quantiles.of(Measure.TTFT, reading.timings, 0.01).share_above(0.1) == pytest.approx(0.1)


def test_llama_cpp_gives_a_mean_time_for_a_token():
    server, reading = read(
        "llamacpp:requests_deferred 1\r\nllamacpp:requests_processing 4\r\n"
        "llamacpp:tokens_predicted_total 500\r\nllamacpp:tokens_predicted_seconds_total 10\r\n"
    )
    assert (server, reading.waiting, reading.running) == ("llama.cpp", 1, 4)
    assert Quantiles.of(Measure.ITL, reading.timings, 0.01).percentile() == 0.02


def test_tritons_microseconds_are_seconds_and_its_tail_is_estimated_from_its_queue():
    server, reading = read(
        """
        nv_inference_pending_request_count{model="a",version="1"} 8
        nv_inference_pending_request_count{model="b",version="1"} 1
        nv_inference_request_success{model="a",version="1"} 100
        nv_inference_exec_count{model="a",version="1"} 100
        nv_inference_request_failure{model="a",reason="REJECTED",version="1"} 4
        nv_inference_request_failure{model="a",reason="CANCELED",version="1"} 2
        nv_inference_request_failure{model="a",reason="BACKEND",version="1"} 9
        nv_inference_request_duration_us{model="a",version="1"} 3000000
        nv_inference_queue_duration_us{model="a",version="1"} 1000000
        nv_inference_compute_infer_duration_us{model="a",version="1"} 2000000
        """
    )
    assert (server, reading.waiting, reading.abandoned) == ("Triton", 9, 6)
    tail = Quantiles.of(Measure.LATENCY, reading.timings, 0.01)
    assert tail.percentile() == pytest.approx(0.02 + 4.605 * 0.01, abs=1e-4)
    assert tail.share_above(tail.percentile()) == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("page", "reason", "saying"),
    [
        ("", "UnknownServer", "has no metrics of vLLM, SGLang, TensorRT-LLM, TGI, llama.cpp or"),
        ("dynamo_component_inflight_requests 1", "MetricMissing", "none of its engine's"),
        ("# TYPE up gauge\nup 1\n", "UnknownServer", "has no metrics of"),
        ("vllm:num_requests_running 1", "MetricMissing", "no vllm:num_requests_waiting"),
        ("vllm:num_requests_waiting NaN", "BadValue", "gives NaN for vllm:num_requests_waiting"),
        ("vllm:num_requests_waiting +Inf", "BadValue", "gives inf"),
        ("vllm:num_requests_waiting -1", "BadValue", "gives -1"),
        ("vllm:num_requests_waiting " + "9" * 400, "BadValue", "gives inf"),
        ("vllm:num_requests_waiting 1 " + "9" * 400, "GarbledReply", "not in Prometheus's format"),
        ("vllm:num_requests_waiting{" + 'a="b",' * 9999 + "} 1", "GarbledReply", "a line has over"),
        ("vllm:num_requests_waiting 0", "MetricMissing", "says nothing of the requests"),
        ("vllm:num_requests_waiting many", "GarbledReply", "not in Prometheus's format"),
        ('vllm:num_requests_waiting{a="', "GarbledReply", "not in Prometheus's format"),
        ("<html><body>It works!</body></html>", "GarbledReply", "not in Prometheus's format"),
        (b"\x1f\x8b\x08\xff", "GarbledReply", "it is not text"),
        (
            "tgi_queue_size 0\n" + histogram("tgi_request_duration").replace("0.1", "x"),
            "GarbledReply",
            "bound",
        ),
        ("tgi_queue_size 0\n" * 30_000, "ReplyTooLarge", "more than 5,000 samples"),
        ("\n" * 200_001, "ReplyTooLarge", "more than 200,000 lines"),
        (
            "tgi_queue_size 0\ntgi_request_duration_count 1\n"
            + "".join(f'tgi_request_duration_bucket{{le="{n}"}} 1\n' for n in range(257)),
            "ReplyTooLarge",
            "over 256 buckets",
        ),
        ('tgi_queue_size{a="1",a="2"} 0', "GarbledReply", "not in Prometheus's format"),
    ],
    ids=lambda given: str(given)[:30],
)
def test_page_that_cannot_be_used_names_its_fault(page, reason, saying):
    with pytest.raises(SignalFault, match=saying) as caught:
        read(page)
    assert caught.value.reason == reason


@pytest.mark.parametrize(
    "rest",
    [
        " 7",
        "{} -1.5e-3",
        '{a="1",b_2="",} 2.0',
        '{a="x, y=} z",le="+Inf"} 1E+06',
        r'{a="say \"b\"\n"} 1',
        '{ a = "1" }  +Inf 1700000000',
    ],
)
def test_sample_is_read_as_prometheus_own_library_reads_it(rest):
    (family,) = text_string_to_metric_families(line := f"vllm:x{rest}")
    assert parse_page(line.encode(), ["vllm:x"]) == [family.samples[0][:3]]


def test_gpus_are_tied_to_their_holder_under_either_spelling_of_its_labels():
    exporter = 'namespace="gpu-operator",pod="exporter"'
    page = f"""
        DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{{UUID="a",namespace="nlp",pod="chat"}} 0.2
        DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{{UUID="b",{exporter},exported_namespace="nlp",exported_pod="chat"}} 0.6
        DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{{UUID="c",{exporter}}} 0
        DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{{UUID="d",namespace="other",pod="chat"}} 1
        DCGM_FI_DEV_FB_USED{{UUID="a",namespace="nlp",pod="chat"}} 60000
        DCGM_FI_DEV_FB_FREE{{UUID="a",namespace="nlp",pod="chat"}} 20000
    """  # noqa: E501
    samples = parse_page(page.encode(), dcgm.NAMES)
    assert dcgm.use_of(samples, "nlp", "chat") == GpuUse(0.4, 0.75)
    assert dcgm.use_of(samples, "nlp", "gone") == GpuUse()
