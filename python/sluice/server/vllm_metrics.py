"""vLLM's names, labels and buckets, for the dashboards and routers that read them.

What vLLM calls a request is a sequence here. All ranks together are engine 0.
"""

import json
from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from sluice import _core
from sluice.outputs import FinishReason

# fmt: off
_FIRST_TOKEN_BUCKETS = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40,
    80, 160, 640, 2560,
)
_TOKEN_BUCKETS = (
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80,
)
_LATENCY_BUCKETS = (
    0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680,
)
# fmt: on
_COUNT_BUCKETS = [digit * 10**power for power in range(7) for digit in (1, 2, 5)]

_HISTOGRAMS = {
    "time_to_first_token_seconds": ("From arrival to the first token.", _FIRST_TOKEN_BUCKETS),
    "inter_token_latency_seconds": ("Between the tokens of a sequence.", _TOKEN_BUCKETS),
    "request_time_per_output_token_seconds": ("A sequence's mean gap.", _TOKEN_BUCKETS),
    "e2e_request_latency_seconds": ("From arrival to the last token.", _LATENCY_BUCKETS),
    "request_queue_time_seconds": ("From submission to the first step.", _LATENCY_BUCKETS),
    "request_prefill_time_seconds": ("From there to the first token.", _LATENCY_BUCKETS),
    "request_inference_time_seconds": ("Prefill and decoding together.", _LATENCY_BUCKETS),
    "request_decode_time_seconds": ("From the first token to the last.", _LATENCY_BUCKETS),
    "request_prompt_tokens": ("The length of a prompt.", _COUNT_BUCKETS),
    "request_generation_tokens": ("The length of an output.", _COUNT_BUCKETS),
    "request_max_num_generation_tokens": ("The longest of n outputs.", _COUNT_BUCKETS),
    "request_params_n": ("A request's n.", (1, 2, 5, 10, 20)),
}
# The field of the engine's Stats, and the help, by name. Routers still read the gpu_ names.
_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Tokens in prompts."),
    "prompt_tokens_cached": ("cached_tokens", "Tokens of prompts that were not computed."),
    "generation_tokens": ("generated_tokens", "Tokens sampled."),
    "prefix_cache_queries": ("prompt_tokens", "Tokens looked up in the prefix cache."),
    "prefix_cache_hits": ("cached_tokens", "Tokens found in the prefix cache."),
    "gpu_prefix_cache_queries": ("prompt_tokens", "The former name of prefix_cache_queries."),
    "gpu_prefix_cache_hits": ("cached_tokens", "The former name of prefix_cache_hits."),
    "num_preemptions": ("preemptions", "Times that a sequence gave up its memory to wait."),
    "spec_decode_num_draft_tokens": ("drafted_tokens", "Tokens that speculation guessed."),
    "spec_decode_num_accepted_tokens": ("accepted_tokens", "Guesses that were right."),
}


class VllmMetrics:
    def __init__(self, engine: _core.Engine, model_name: str, registry: CollectorRegistry) -> None:
        self._engine = engine
        self._labels = {"model_name": model_name, "engine": "0"}
        self._histograms = {
            name: Histogram(
                f"vllm:{name}", description, self._labels, buckets=buckets, registry=registry
            ).labels(**self._labels)
            for name, (description, buckets) in _HISTOGRAMS.items()
        }
        finished = Counter(
            "vllm:request_success",
            "Sequences by how they ended.",
            [*self._labels, "finished_reason"],
            registry=registry,
        )
        self.finished = {
            reason: finished.labels(**self._labels, finished_reason=reason)
            for reason in get_args(FinishReason)
        }

    def observe(self, histogram: str, value: float) -> None:
        self._histograms[histogram].observe(value)

    def collect(self, stats: _core.Stats) -> Iterator[Metric]:
        limits = json.loads(self._engine.plan_json())["limits"]
        names, values = list(self._labels), list(self._labels.values())
        usage = stats.used_pages / max(stats.pages, 1)
        for name, description, value in [
            ("num_requests_running", "Sequences that are being computed.", stats.running),
            ("num_requests_waiting", "Sequences in the queue.", stats.waiting),
            ("kv_cache_usage_perc", "The share of KV pages that sequences hold, 0 to 1.", usage),
            ("gpu_cache_usage_perc", "The former name of kv_cache_usage_perc.", usage),
        ]:
            gauge = GaugeMetricFamily(f"vllm:{name}", description, labels=names)
            gauge.add_metric(values, value)
            yield gauge
        for name, (field, description) in _COUNTERS.items():
            counter = CounterMetricFamily(f"vllm:{name}", description, labels=names)
            counter.add_metric(values, getattr(stats, field))
            yield counter

        steps = HistogramMetricFamily(
            "vllm:iteration_tokens_total", "A step's tokens.", labels=names
        )
        steps.add_metric(values, [("+Inf", stats.steps)], stats.computed_tokens)
        yield steps

        cache = self._labels | {
            "block_size": str(limits["page_tokens"]),
            "num_gpu_blocks": str(stats.pages),
            "enable_prefix_caching": str(limits["enable_prefix_caching"]),
        }
        info = GaugeMetricFamily("vllm:cache_config_info", "The KV cache.", labels=list(cache))
        info.add_metric(list(cache.values()), 1)
        yield info

        former = "vllm:time_per_output_token_seconds"
        gaps = Metric(former, "The former name of inter_token_latency_seconds.", "histogram")
        for family in self._histograms["inter_token_latency_seconds"].collect():
            for sample in family.samples:
                name = former + sample.name.removeprefix(family.name)
                gaps.add_sample(name, self._labels | sample.labels, sample.value)
        yield gaps
